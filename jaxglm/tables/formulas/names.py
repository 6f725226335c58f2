"""What a name in a formula stands for, if not a column: a function, or the caller's variable."""

import ast
import builtins
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxglm.errors import unknown
from jaxglm.tables.formulas import safety
from jaxglm.tables.formulas.expressions import Column, columns_in, dotted, local_names
from jaxglm.tables.formulas.factors import categorical
from jaxglm.tables.formulas.syntax import Formula, parse
from jaxglm.tables.frames.series import is_vector

Context = Mapping[str, Any]


def _identity(data: object) -> object:
    return data


def _exp10(x: np.ndarray) -> np.ndarray:
    return 10.0**x


_OWN: dict[str, Any] = {name: getattr(np, name) for name in safety.ELEMENTWISE}
_OWN |= {"np": np, "C": categorical, "I": _identity, "exp10": _exp10}
# Not `lag`, which would step over dropped rows, nor `hashed`, which builds an indicator matrix.
_FORMULAIC = safety.STATEFUL | {name.partition(".")[0] for name in safety.CONTRASTS}
FUNCTIONS = _OWN.keys() | _FORMULAIC


class _Use(NamedTuple):
    """One place where an expression has a name that is not a column."""

    name: str
    role: Literal["factor", "function", "namespace", "value"]


def function(name: str) -> Any:
    """What one of the names in `FUNCTIONS` stands for."""
    if name in _OWN:
        return _OWN[name]
    from formulaic.transforms import TRANSFORMS

    return TRANSFORMS[name]


def standard_name(value: object) -> str | None:
    """The name that formulaic has for this transform, if it is one of its own."""
    transforms = getattr(sys.modules.get("formulaic.transforms"), "TRANSFORMS", {})
    return next((name for name in sorted(safety.STATEFUL) if transforms.get(name) is value), None)


def names_in(tree: ast.expr) -> set[str]:
    """The names that an expression takes from outside itself, other than columns."""
    return {use.name for use in _uses(tree)}


def _uses(tree: ast.expr) -> Iterator[_Use]:
    if isinstance(tree, ast.Name):
        if not isinstance(tree, Column):
            yield _Use(tree.id, "factor")
        return
    local = local_names(tree)
    for parent in ast.walk(tree):
        for node in ast.iter_child_nodes(parent):
            if type(node) is not ast.Name or node.id in local:
                continue
            if isinstance(parent, ast.Call) and parent.func is node:
                yield _Use(node.id, "function")
            else:
                yield _Use(node.id, "namespace" if isinstance(parent, ast.Attribute) else "value")


def _is_callers(use: _Use, context: Context) -> bool:
    if use.role == "factor" or use.name not in context:
        return False
    return use.role != "function" or callable(context[use.name])


def _is_standard(use: _Use, trust: bool) -> bool:
    """Whether the name means something in any formula."""
    if use.role == "function":
        return use.name in FUNCTIONS or hasattr(builtins, use.name)
    if use.role == "factor" or use.name in ("type", "range"):  # likelier to be mistyped columns
        return False
    if use.name in safety.CONTRASTS or (use.role == "namespace" and use.name in FUNCTIONS):
        return True
    return trust and isinstance(getattr(builtins, use.name, None), type)


def _is_imported(name: str, value: object) -> bool:
    """Whether the caller's variable is only the usual function, imported under its usual name."""
    transforms = getattr(sys.modules.get("formulaic.transforms"), "TRANSFORMS", {})
    return any(name in table and table[name] is value for table in (_OWN, transforms))


def outside_names(
    formula: Formula, columns: Sequence[str], context: Context, trust: bool
) -> dict[str, Any]:
    """What the formula takes from `context`. A name that is found nowhere is an error."""
    used = {}
    for text, tree in formula.factors.items():
        for use in _uses(tree):
            if _is_callers(use, context):
                used[use.name] = context[use.name]
            elif not _is_standard(use, trust):
                raise _unknown(use, text, columns)
        if not columns_in([tree]):
            raise ValueError(
                f"The term {text!r} reads no column of the frame, so it could not be found for "
                "new rows."
            )
    return {name: value for name, value in used.items() if not _is_imported(name, value)}


def check_subtracted(formula: Formula, columns: Sequence[str]) -> None:
    """Refuse `y ~ . - typo`, which would leave in the column that was meant."""
    for tree in formula.written:
        if type(tree) is ast.Name:
            raise unknown("column", tree.id, columns)


def _unknown(use: _Use, factor: str, columns: Sequence[str]) -> ValueError:
    if use.role != "function":
        return unknown("column", use.name, columns)
    hint = " Pass it as `offset=`." if use.name == "offset" else safety.summary_hint(use.name)
    return ValueError(f"In {factor!r}: {unknown('function', use.name, sorted(FUNCTIONS))}{hint}")


def possible_columns(formula: str, trust: bool, context: Context | None) -> list[str]:
    """The names in a formula that could only be meant as columns of a file."""
    context = context if trust and context else {}
    names = []
    for tree in parse(formula, ()).written:
        names += [dotted(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
        for use in _uses(tree):
            # The caller's own vectors cannot be matched with the rows of a file.
            is_taken = _is_callers(use, context) and not is_vector(context[use.name])
            if not is_taken and use.role != "function" and not _is_standard(use, trust):
                names.append(use.name)
    return list(dict.fromkeys(filter(None, names)))
