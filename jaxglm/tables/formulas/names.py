"""What the names in a formula stand for, when they are not columns: its own functions, or the caller's variables."""

import ast
import builtins
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from formulaic.transforms import TRANSFORMS

from jaxglm.errors import unknown
from jaxglm.tables.formulas import safety
from jaxglm.tables.formulas.factors import categorical
from jaxglm.tables.formulas.syntax import Column, Formula, local_names

# `lag` would step over dropped rows, and `hashed` builds an indicator matrix.
FUNCTIONS: dict[str, Any] = (
    {name: getattr(np, name) for name in safety.ELEMENTWISE}
    | {name: value for name, value in TRANSFORMS.items() if name not in ("lag", "hashed", "Q")}
    | {"C": categorical, "exp10": lambda x: 10.0**x}
)


def outside_names(
    formula: Formula, columns: Iterable[str], context: Mapping[str, Any], trust: bool
) -> dict[str, Any]:
    """What the formula takes from `context`. A name that is found nowhere is an error."""
    used = {}
    for text, tree in formula.factors.items():
        nodes, local = list(ast.walk(tree)), local_names(tree)
        called = {node.func for node in nodes if isinstance(node, ast.Call)}
        namespaces = {node.value for node in nodes if isinstance(node, ast.Attribute)}
        for node in nodes:
            if type(node) is not ast.Name or node.id in local:
                continue
            name = node.id
            if (
                node is not tree
                and name in context
                and (node not in called or callable(context[name]))
            ):
                if context[name] is not FUNCTIONS.get(name, tree) and context[
                    name
                ] is not TRANSFORMS.get(name, tree):
                    used[name] = context[name]
            elif node in called:
                if name not in FUNCTIONS and not hasattr(builtins, name):
                    hint = " Pass it as `offset=`." if name == "offset" else ""
                    raise ValueError(f"{unknown('function', name, sorted(FUNCTIONS))}{hint}")
            else:
                given = name in safety.CONTRASTS or (name in FUNCTIONS and node in namespaces)
                is_type = (
                    trust
                    and isinstance(getattr(builtins, name, None), type)
                    and name not in ("type", "range")
                )
                if node is tree or not (given or is_type):
                    raise unknown("column", name, columns)
        if not any(isinstance(node, Column) for node in nodes):
            raise ValueError(
                f"The term {text!r} reads no column of the frame, so it could not be found for new rows."
            )
    return used
