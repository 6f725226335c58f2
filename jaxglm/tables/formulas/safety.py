"""What a formula may contain when it comes from a file or the command line, and so runs no code."""

import ast

import numpy as np

from jaxglm.tables.formulas.expressions import columns_in, dotted, function_name
from jaxglm.tables.formulas.syntax import Formula

_UFUNCS = """
    log log2 log10 log1p exp exp2 expm1 sqrt cbrt square power abs sign floor ceil
    sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh minimum maximum
""".split()
# NumPy's functions, with the number of arguments that each takes: one more would be written to.
ELEMENTWISE = {name: getattr(np, name).nin for name in _UFUNCS}
ELEMENTWISE |= {"where": 3, "clip": 3, "round": 2, "isin": 2}

CONTRASTS = {"Treatment", "Sum", "Poly", "Helmert", "Diff"}
CONTRASTS |= {f"contr.{name}" for name in "treatment SAS sum poly helmert diff custom".split()}
STATEFUL = {"bs", "cr", "cs", "cc", "poly", "center", "scale", "standardize"}

_SUMMARIES = {"mean", "sd", "std", "var", "median", "quantile", "rank", "cumsum", "min", "max"}
_CONSTANTS = {"np.pi", "np.e", "np.inf", "np.nan"}
_ARITHMETIC = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow)
_LOGIC = (ast.BitAnd, ast.BitOr, ast.BitXor)
_COMPARISONS = (ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_MAX_EXPONENT = 400  # of a literal; no float is as large as 10 to this power


def check(formula: Formula) -> None:
    """Refuse anything but names, literals, arithmetic, comparisons and known transforms."""
    for text, tree in formula.factors.items():
        node = offender(tree)
        if node is None:
            continue
        culprit = node.func if isinstance(node, ast.Call) else node
        name = dotted(culprit) or getattr(culprit, "attr", "")
        part = f"this use of {name}" if name else "part of it"
        raise ValueError(
            f"The formula's term {text!r} is not trusted: {part} is not a column name, a literal, "
            "plain arithmetic or a known transform. A formula is code. If you trust where this "
            "one came from, pass trust=True in Python, or --trust on the command line."
            + summary_hint(name)
        )


def summary_hint(function: str) -> str:
    """The advice for a refused function, if it is one that summarises a column."""
    if function.rpartition(".")[-1] not in _SUMMARIES:
        return ""
    return " A term cannot depend on other rows: center(...) and scale(...) are learned once."


def offender(tree: ast.expr) -> ast.expr | None:
    """The first part of an expression that needs trust, if there is one."""
    unchecked = [tree]
    while unchecked:
        node = unchecked.pop()
        operands = _operands(node)
        if operands is None:
            return node
        unchecked += reversed(operands)
    return None


def _operands(node: ast.expr) -> list[ast.expr] | None:
    """What is left to check inside an allowed node. None if the node is not allowed."""
    match node:
        case ast.Constant() | ast.Name():
            return []
        case ast.Attribute() if dotted(node) in CONTRASTS | _CONSTANTS:
            return []
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return items
        case ast.Dict(keys=keys, values=values) if None not in keys:
            return [*filter(None, keys), *values]
        case ast.UnaryOp(operand=operand):
            return [operand]
        case ast.BinOp(op=op) if isinstance(op, _ARITHMETIC + _LOGIC) and not _explodes(node):
            return [node.left, node.right]
        case ast.Compare(ops=ops) if all(isinstance(op, _COMPARISONS) for op in ops):
            return [node.left, *node.comparators]
        case ast.Call(args=args, keywords=keywords) if _is_known(node):
            return [*args, *(keyword.value for keyword in keywords)]
    return None


def _is_known(call: ast.Call) -> bool:
    if dotted(call.func) in {"C", "I"} | STATEFUL | CONTRASTS:
        return all(keyword.arg and not keyword.arg.startswith("_") for keyword in call.keywords)
    return not call.keywords and 0 < len(call.args) <= ELEMENTWISE.get(function_name(call), 0)


def _explodes(node: ast.BinOp) -> bool:
    """Whether this is arithmetic on literals that could fill the memory, such as 9**9**9."""
    if _is_sequence(node.left) or _is_sequence(node.right):
        return True
    if not isinstance(node.op, ast.Pow) or columns_in([node]):
        return False
    if any(isinstance(part, ast.Pow) for part in ast.walk(node.left)):
        return True
    match node.right.operand if isinstance(node.right, ast.UnaryOp) else node.right:
        case ast.Constant(value=int(exponent) | float(exponent)):
            return exponent >= _MAX_EXPONENT
    return True


def _is_sequence(node: ast.expr) -> bool:
    """Whether this is literal text or a list, which `*` would repeat."""
    match node:
        case ast.List() | ast.Tuple() | ast.Constant(value=str() | bytes()):
            return True
        case ast.Call(args=args, keywords=keywords) if dotted(node.func) == "I":
            return any(map(_is_sequence, [*args, *(keyword.value for keyword in keywords)]))
    return False
