"""What a function computes, as a digest by which programs and checkpoints are told apart."""

import hashlib
import re
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def program_text(function: Callable, *args: Any) -> str:
    """A digest of what a function computes on arguments of these shapes and dtypes.

    Two builds of one optimizer or family have the same digest. A function that takes a value from
    a Python callback cannot be read, so its digest equals no other.
    """
    return jaxpr_text(*jax.make_jaxpr(function, return_shape=True)(*args))


def jaxpr_text(traced: ClosedJaxpr, outputs: Any) -> str:
    """`program_text` for a function that is already traced, and returned `outputs`."""
    text = ADDRESS.sub("", f"{traced}{jax.tree.structure(outputs)}")
    digest = hashlib.sha256(text.encode())
    for constant in _constants(traced):
        digest.update(_as_bytes(constant))
    return digest.hexdigest()


def _constants(node: object) -> Iterator[Any]:
    """The values that a printed jaxpr leaves out or shortens, at any depth."""
    if isinstance(node, ClosedJaxpr):
        yield from node.consts
        node = node.jaxpr
    if isinstance(node, Jaxpr):
        yield from _constants(node.outvars)
        for equation in node.eqns:
            yield from _constants([*equation.invars, *equation.params.values()])
            if "callback" in equation.params and equation.outvars:
                yield uuid.uuid4().hex
    elif isinstance(node, Literal):
        yield node.val
    elif isinstance(node, np.ndarray | jax.Array):
        yield node
    elif isinstance(node, list | tuple):
        for item in node:
            yield from _constants(item)


def _as_bytes(constant: Any) -> bytes:
    if isinstance(constant, jax.Array) and jax.dtypes.issubdtype(
        constant.dtype, jax.dtypes.prng_key
    ):
        constant = jax.random.key_data(constant)
    return np.asarray(constant).tobytes()
