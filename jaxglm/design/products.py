"""Quicker forms of a block's dense parts. They have `matvec` and `rmatvec` alone."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxglm.design.blocks import Block, DenseBlock


def _converted(block: Block, convert: Callable[[DenseBlock], Any]) -> Block:
    return Block(
        tuple(convert(p) if isinstance(p, DenseBlock) and p.width > 1 else p for p in block.parts)
    )


class _Single(NamedTuple):
    part: DenseBlock

    def matvec(self, coef: Array) -> Array:
        return _at_unit_size(self.part.matvec, coef)

    def rmatvec(self, residual: Array) -> Array:
        return _at_unit_size(self.part.rmatvec, residual)


def _at_unit_size(product: Callable[[Array], Array], vector: Array) -> Array:
    unit = jnp.maximum(jnp.abs(vector).max(), 1e-300)  # the vector may be beyond float32's range
    return unit * product((vector * (1 / unit)).astype(jnp.float32)).astype(vector.dtype)


def in_float32(block: Block) -> Block:
    """Its products take and give float64, but are twice as quick and good to seven digits."""
    return _converted(
        block, lambda part: _Single(DenseBlock(part.values.astype(jnp.float32), part.transposed))
    )


@custom_vmap
def _product(matrix: Array, vectors: Array) -> Array:
    return jnp.tensordot(matrix, vectors, 1)


@_product.def_vmap
def _lanes_last(
    size: int, batched: list[bool], matrix: Array, vectors: Array
) -> tuple[Array, bool]:
    """A CPU repacks the right-hand side of every product, so the lanes go there.

    The barriers keep them there.
    """
    if batched[0]:
        return jax.vmap(_product.fun, (0, 0 if batched[1] else None))(matrix, vectors), True
    found = _product(matrix, lax.optimization_barrier(jnp.moveaxis(vectors, 0, -1)))
    return jnp.moveaxis(lax.optimization_barrier(found), -1, 0), True


class _TwoWay(NamedTuple):
    values: Array
    turned: Array

    def matvec(self, coef: Array) -> Array:
        return _product(self.values, coef)

    def rmatvec(self, residual: Array) -> Array:
        return _product(self.turned, residual)


def both_ways(block: Block) -> Block:
    """Held with its transpose, which pays over a long run of products with a few lanes."""
    return _converted(
        block, lambda part: _TwoWay(*lax.optimization_barrier((part.array(), part.array().T)))
    )
