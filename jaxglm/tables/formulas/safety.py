"""What a formula may contain when it comes from a file or the command line, and so must not run arbitrary code."""

import ast

import numpy as np

from jaxglm.tables.formulas.syntax import Column, Formula, dotted

# Functions of one row at a time, with the number of arguments that each takes: a further one would be written to.
_UFUNCS = (
    *(
        "log",
        "log2",
        "log10",
        "log1p",
        "exp",
        "exp2",
        "expm1",
        "sqrt",
        "cbrt",
        "square",
        "power",
        "abs",
        "sign",
    ),
    *(
        "floor",
        "ceil",
        "sin",
        "cos",
        "tan",
        "arcsin",
        "arccos",
        "arctan",
        "sinh",
        "cosh",
        "tanh",
        "arcsinh",
    ),
    *("minimum", "maximum"),
)
ELEMENTWISE = {name: getattr(np, name).nin for name in _UFUNCS} | {
    "where": 3,
    "clip": 3,
    "round": 2,
    "isin": 2,
}
CONTRASTS = {"Treatment", "Sum", "Poly", "Helmert", "Diff"} | {
    f"contr.{name}" for name in ("treatment", "SAS", "sum", "poly", "helmert", "diff", "custom")
}
TRANSFORMS = {"C", "I", "bs", "cr", "cs", "cc", "poly", "center", "scale", "standardize"}

_ARITHMETIC = (
    ast.Add,
    ast.Sub,
    ast.Mult,
    ast.Div,
    ast.FloorDiv,
    ast.Mod,
    ast.Pow,
    ast.BitAnd,
    ast.BitOr,
    ast.BitXor,
)
_COMPARISONS = (ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE)


def check(formula: Formula) -> None:
    """Refuse anything but names, literals, arithmetic, comparisons and known transforms."""
    for text, tree in formula.factors.items():
        if (node := offender(tree)) is not None:
            name = dotted(node.func if isinstance(node, ast.Call) else node)
            part = f"this use of {name}" if name else "part of it"
            raise ValueError(
                f"The formula's term {text!r} is not trusted: {part} is not a column name, a literal, "
                "plain arithmetic or a known transform. A formula is code. If you trust where this one came from, "
                "pass trust=True in Python, or --trust on the command line."
            )


def offender(node: ast.expr) -> ast.expr | None:
    """The first part of an expression that needs trust, if there is one."""
    operands = _operands(node)
    return node if operands is None else next(filter(None, map(offender, operands)), None)


def _operands(node: ast.expr) -> list[ast.expr] | None:
    """What is left to check inside an allowed node. None if the node is not allowed."""
    match node:
        case ast.Constant() | ast.Name():
            return []
        case ast.Attribute() if dotted(node) in CONTRASTS or dotted(node) in (
            "np.pi",
            "np.e",
            "np.inf",
            "np.nan",
        ):
            return []
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return items
        case ast.Dict(keys=keys, values=values) if None not in keys:
            return [*filter(None, keys), *values]
        case ast.UnaryOp(operand=operand):
            return [operand]
        case ast.BinOp(left=left, op=op, right=right) if isinstance(
            op, _ARITHMETIC
        ) and not _explodes(node):
            return [left, right]
        case ast.Compare(left=left, ops=ops, comparators=others) if all(
            isinstance(op, _COMPARISONS) for op in ops
        ):
            return [left, *others]
        case ast.Call(args=args, keywords=keywords) if _is_known(node):
            return [*args, *(keyword.value for keyword in keywords)]
    return None


def _is_known(call: ast.Call) -> bool:
    name = dotted(call.func)
    if name in TRANSFORMS or name in CONTRASTS:
        return all(keyword.arg and not keyword.arg.startswith("_") for keyword in call.keywords)
    return not call.keywords and 0 < len(call.args) <= ELEMENTWISE.get(name.removeprefix("np."), 0)


def _explodes(node: ast.BinOp) -> bool:
    """Whether this is arithmetic on literals that could fill the memory, such as 9**9**9 or "a" * 10**12."""
    for side in (node.left, node.right):
        if isinstance(side, ast.List | ast.Tuple) or isinstance(
            getattr(side, "value", None), str | bytes
        ):
            return True
    if not isinstance(node.op, ast.Pow) or any(isinstance(part, Column) for part in ast.walk(node)):
        return False
    inner = [part for side in (node.left, node.right) for part in ast.walk(side)]
    if any(isinstance(part, ast.Pow) for part in inner):
        return True
    exponent = node.right.operand if isinstance(node.right, ast.UnaryOp) else node.right
    return not (
        isinstance(exponent, ast.Constant)
        and isinstance(exponent.value, int | float)
        and exponent.value < 400
    )
