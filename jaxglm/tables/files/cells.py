"""What a column of text cells holds, judged from every cell, and the SQL that converts it.

A sample would miss the one `#DIV/0!` or 1.5 far down a file, so nothing here samples.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxglm.tables.files.kinds import Column, Kind
from jaxglm.tables.files.options import GROUPING, Options
from jaxglm.tables.frames.series import LONG_DIGITS

# Evaluates an SQL aggregate over a column's cleaned cells `v` and their row numbers `n`.
Ask = Callable[[str], Any]

_SIGNS = r"(?:[-+−()%‰'\p{Sc}\pZ]|USD|EUR|GBP|CHF|R\$|kr)*"
_DIGITS = r"[.,]?\pN+(?:,\d\d)*(?:[.,'’\pZ]\d{3})*(?:[.,．]\pN*)?(?:[eE][-+]?\d+)?"
_MEASURE = r"[-+<>~]?\d+[.,]\d+\pZ?[\pL°/²³]{0,5}"  # 2.5 kg; but 2 kg is often a label
_DRESSED = f"{_SIGNS}{_DIGITS}{_SIGNS}|{_MEASURE}"
_PLACEHOLDER = r"#[A-Z/0]+[!?]|[^\pL\pN]+"  # a spreadsheet's error, or a dash or dot for "no value"
_LONG = rf"[-+]?\d{{1,{LONG_DIGITS}}}"
_HAS_MARK = "regexp_matches(v, '[.,]')"

_PADDING = " \t\r\n\u00a0\u202f"
_LARGEST_INTEGER = "9e18"  # which is safely below 2**63
_SQL_TYPES = {"integer": "BIGINT", "boolean": "BOOLEAN", "text": "VARCHAR", "long": "VARCHAR"}


class Counts(NamedTuple):
    """What `tally` finds in a column."""

    rows: int = 0
    filled: int = 0
    plain: int = 0  # numbers as programs write them
    whole: bool = False  # whether those all fit an integer
    huge: bool = False  # whether any is too large for one
    boolean: int = 0
    dressed: int = 0  # numbers with marks, signs or units
    placeholder: int = 0
    one_word: bool = False  # whether the cells that are not plain are all the same


def literal(text: str) -> str:
    """`text` as an SQL string."""
    return "'" + text.replace("'", "''") + "'"


def trimmed(cell: str) -> str:
    """SQL for a raw cell without its padding."""
    # DuckDB trims only spaces unless it is given characters, and then it is much slower.
    unusual = f"contains({cell}, chr(9)) OR contains({cell}, chr(10))"
    return f"CASE WHEN {unusual} THEN trim({cell}, {literal(_PADDING)}) ELSE trim({cell}) END"


def cleaned(cell: str, options: Options) -> str:
    """SQL for a raw cell without its padding, and NULL where it is missing."""
    missing = ", ".join(map(literal, ("", *options.missing)))
    return f"CASE WHEN {trimmed(cell)} NOT IN ({missing}) THEN {trimmed(cell)} END"


def _converted(cell: str, kind: Kind, mark: str | None) -> str:
    """SQL for a cleaned cell as a value of this kind. Long numbers are left for Arrow to parse."""
    if kind in ("integer", "long", "float") and mark:
        cell = f"translate({cell}, {literal(mark + '−' + GROUPING[mark])}, '.-')"
    return f"TRY_CAST({cell} AS {_SQL_TYPES.get(kind, 'DOUBLE')})"


def value(cell: str, kind: Kind, column: Column, options: Options) -> str:
    """SQL for a raw cell of this column as a value of this kind."""
    careful = _converted(cleaned(cell, options), kind, column.mark)
    if kind in ("text", "long") or column.mark or column.has_missing:
        return careful
    quick = _converted(cell, kind, None)  # cleaning costs as much as parsing
    return f"coalesce({quick}, {careful})"


def _whole(number: str) -> str:
    return f"bool_and({number} = trunc({number}) AND abs({number}) < {_LARGEST_INTEGER})"


def _matches(cell: str, pattern: str) -> str:
    return f"regexp_full_match({cell}, {literal(pattern)})"


def _fits(cell: str, mark: str) -> str:
    """SQL for whether a cell is a number written with this decimal mark."""
    digits = rf"\d+|[1-9]\d{{0,2}}(?:[{GROUPING[mark]}]\d{{3}})+"
    if mark == ".":
        digits += r"|[1-9]\d?(?:,\d\d)+,\d{3}"  # lakh and crore
    mantissa = rf"(?:{digits})(?:[{mark}]\d*)?|[{mark}]\d+"
    return _matches(cell, rf"[-+−]?(?:(?:{mantissa})(?:[eE][-+]?\d+)?|[iI]nf)")


def plain(cell: str, options: Options) -> str:
    """SQL for a cell's value if it is a number as programs write them, else NULL."""
    unfit = f"contains({cell}, '_')"  # DuckDB would read the label 2020_1 as 20201
    if "." not in options.marks:
        unfit += f" OR contains({cell}, '.')"
    return f"CASE WHEN NOT ({unfit}) THEN TRY_CAST({cell} AS DOUBLE) END"


def tally(cell: str, number: str) -> str:
    """SQL for the fields of `Counts`, from a cleaned cell and its `plain` value."""
    other = f"CASE WHEN {number} IS NULL THEN {cell} END"
    return f"""{{
        rows: count(*),
        filled: count({cell}),
        plain: count({number}),
        whole: {_whole(number)},
        huge: bool_or(abs({number}) >= {_LARGEST_INTEGER}),
        boolean: count(CASE WHEN lower({other}) IN ('true', 'false') THEN 1 END),
        dressed: count(CASE WHEN {_matches(other, _DRESSED)} THEN 1 END),
        placeholder: count(CASE WHEN {_matches(other, _PLACEHOLDER)} THEN 1 END),
        one_word: min({other}) = max({other})
    }}"""


def judge(counts: Counts, ask: Ask, options: Options, decimal_commas: bool) -> Column:
    """Decide what a column holds. `ask` costs a pass, so it is never called for a clean column.

    `decimal_commas` says that the file has some, which makes 1.234 ambiguous.
    """
    has_missing = counts.filled < counts.rows
    if not counts.filled:
        return Column("empty", has_missing)
    if counts.boolean == counts.filled:
        return Column("boolean", has_missing)
    if counts.plain == counts.filled:
        if counts.huge and ask(f"bool_and({_matches('v', _LONG)})"):
            return Column("long", has_missing)
        if not (decimal_commas and len(options.marks) > 1):
            return Column(_number_kind(counts.whole), has_missing)
    numbers = counts.plain + counts.dressed
    mostly_words = 2 * (numbers + counts.placeholder) < counts.filled
    if not numbers or (mostly_words and not counts.one_word):
        return Column("text", has_missing)
    return _judge_marks(counts, ask, options)


def _number_kind(whole: bool) -> Kind:
    return "integer" if whole else "float"


def _judge_marks(counts: Counts, ask: Ask, options: Options) -> Column:
    """Decide on a column that looks numeric, by the decimal marks that fit all its cells."""
    has_missing = counts.filled < counts.rows
    fitting = ", ".join(f"count(v) FILTER ({_fits('v', mark)})" for mark in options.marks)
    whole = ", ".join(_whole(_converted("v", "float", mark)) for mark in options.marks)
    n_fitting, are_whole, is_marked = ask(f"([{fitting}], [{whole}], bool_or({_HAS_MARK}))")
    best = n_fitting.index(max(n_fitting))
    mark = options.marks[best]
    if n_fitting.count(counts.filled) > 1 and is_marked:
        cause = "where the mark is ambiguous. Pass decimal='.' or decimal=','."
        return Column("text", has_missing, fault=_fault(ask, _HAS_MARK, cause))
    if n_fitting[best] == counts.filled:
        return Column(_number_kind(are_whole[best]), has_missing, mark)
    if counts.plain == counts.filled:
        return Column(_number_kind(counts.whole), has_missing)
    cause = (
        "which is not a number although the column looks numeric. Correct the cell (no units, $ or "
        "% signs), name its marks with decimal= and thousands=, or list it in missing=."
    )
    return Column("text", has_missing, fault=_fault(ask, f"NOT {_fits('v', mark)}", cause))


def _fault(ask: Ask, condition: str, cause: str) -> Callable[[], str]:
    def describe() -> str:
        row, cell = ask(f"arg_min((n, v), n) FILTER ({condition})")
        return (
            f"has {cell!r} in data row {row}, {cause} "
            "If the column holds categories, write it in C(...)."
        )

    return describe
