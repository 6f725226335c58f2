"""What a column of text cells holds, judged from every cell, and the SQL that converts it.

A sample would miss the one `#DIV/0!` or 1.5 far down a file, so nothing here samples.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jaxglm.tables.files.kinds import Column, Kind

MISSING = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "null", "NULL", r"\N")

# Each decimal mark, with the thousands marks that go with it.
_GROUPING = {".": ",'’ \u00a0\u202f", ",": ".'’ \u00a0\u202f"}
_SIGNS = r"(?:[-+−()%‰'\p{Sc}\pZ]|USD|EUR|GBP|CHF|R\$|kr)*"
_AMOUNT = (
    rf"{_SIGNS}[.,]?\pN+(?:,\d\d)*(?:[.,'’\pZ]\d{{3}})*(?:[.,．]\pN*)?(?:[eE][-+]?\d+)?{_SIGNS}"
)
_MEASURE = (
    r"[-+<>~]?\d+[.,]\d+\pZ?[\pL°/²³]{0,5}"  # 2.5 kg; a whole number with a unit is often a label
)
_PLACEHOLDER = r"#[A-Z/0]+[!?]|[^\pL\pN]+"  # a spreadsheet's error, or a dash or dot for "no value"


@dataclass(frozen=True)
class Options:
    """How to read delimited text. `scan` describes the fields."""

    decimal: str | None = None
    thousands: str | None = None
    encoding: str | None = None
    separator: str | None = None
    skip: int | None = None
    missing: tuple[str, ...] = MISSING

    def __post_init__(self) -> None:
        if not self.marks:
            raise ValueError(
                f"Cannot read numbers with decimal={self.decimal!r} and thousands={self.thousands!r}. decimal is "
                "'.' or ','; thousands is the other one, a space or an apostrophe."
            )
        if self.separator is not None and len(self.separator) != 1:
            raise ValueError(f"separator must be one character, not {self.separator!r}.")
        if self.skip is not None and self.skip < 0:
            raise ValueError(f"skip is the number of rows above the header, not {self.skip!r}.")

    @property
    def marks(self) -> list[str]:
        """The decimal marks that these options allow."""
        return [
            m
            for m, groups in _GROUPING.items()
            if self.decimal in (None, m) and self.thousands in (None, *groups)
        ]


def literal(text: str) -> str:
    """`text` as an SQL string."""
    return "'" + text.replace("'", "''") + "'"


def cleaned(cell: str, options: Options) -> str:
    """SQL for a raw cell without its padding, and NULL where it is missing."""
    missing = ", ".join(map(literal, ("", *options.missing)))
    return f"CASE WHEN trim({cell}) NOT IN ({missing}) THEN trim({cell}) END"


def _converted(cell: str, kind: Kind, mark: str | None) -> str:
    """SQL for a cleaned cell as a value of this kind."""
    if kind in ("integer", "float") and mark:
        cell = f"translate({cell}, {literal(mark + '−' + _GROUPING[mark])}, '.-')"
    sql_type = {"integer": "BIGINT", "boolean": "BOOLEAN", "text": "VARCHAR"}.get(kind, "DOUBLE")
    return f"TRY_CAST({cell} AS {sql_type})"


def value(cell: str, kind: Kind, column: Column, options: Options) -> str:
    """SQL for a raw cell of this column as a value of this kind."""
    careful = _converted(cleaned(cell, options), kind, column.mark)
    if kind == "text" or column.mark or column.has_missing:
        return careful
    return (
        f"coalesce({_converted(cell, kind, None)}, {careful})"  # cleaning costs as much as parsing
    )


def _whole(number: str) -> str:
    return f"bool_and({number} = trunc({number}) AND abs({number}) < 9e18)"


def _fits(cell: str, mark: str) -> str:
    """SQL for whether a cell is a number written with this decimal mark."""
    digits = rf"\d+|[1-9]\d{{0,2}}(?:[{_GROUPING[mark]}]\d{{3}})+"
    if mark == ".":
        digits += r"|[1-9]\d?(?:,\d\d)+,\d{3}"  # lakh and crore
    pattern = rf"[-+−]?(?:(?:(?:{digits})(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?|[iI]nf)"
    return f"regexp_full_match({cell}, {literal(pattern)})"


def plain(cell: str, options: Options) -> str:
    """SQL for a cell's value if it is a number as programs write them, else NULL."""
    unfit = f"contains({cell}, '_')"  # DuckDB would read the label 2020_1 as 20201
    if "." not in options.marks:
        unfit += f" OR contains({cell}, '.')"
    return f"CASE WHEN NOT ({unfit}) THEN TRY_CAST({cell} AS DOUBLE) END"


def tally(cell: str, number: str) -> str:
    """SQL for the counts that `judge` needs, from a cleaned cell and its `plain` value."""
    other = f"CASE WHEN {number} IS NULL THEN {cell} END"
    return f"""{{
        rows: count(*), filled: count({cell}), plain: count({number}), whole: {_whole(number)},
        boolean: count(CASE WHEN lower({other}) IN ('true', 'false') THEN 1 END),
        dressed: count(CASE WHEN regexp_full_match({other}, {literal(_AMOUNT + "|" + _MEASURE)}) THEN 1 END),
        placeholder: count(CASE WHEN regexp_full_match({other}, {literal(_PLACEHOLDER)}) THEN 1 END),
        one_word: min({other}) = max({other})
    }}"""


def judge(
    counts: dict[str, Any], ask: Callable[[str], Any], options: Options, decimal_commas: bool
) -> Column:
    """Decide a column's kind from its `tally`.

    `ask` evaluates an aggregate over the column's cells `v` and their row numbers `n`; it costs a pass, so clean
    columns never call it. `decimal_commas` says that the file has some, which makes 1.234 ambiguous.
    """
    filled = counts["filled"]
    has_missing = filled < counts["rows"]
    if not filled:
        return Column("empty", has_missing)
    if counts["boolean"] == filled:
        return Column("boolean", has_missing)
    if counts["plain"] == filled and not (decimal_commas and len(options.marks) > 1):
        return Column("integer" if counts["whole"] else "float", has_missing)
    numbers = counts["plain"] + counts["dressed"]
    if not numbers or (2 * (numbers + counts["placeholder"]) < filled and not counts["one_word"]):
        return Column("text", has_missing)

    def faulty(condition: str, cause: str) -> Column:
        def fault() -> str:
            row, cell = ask(f"arg_min((n, v), n) FILTER ({condition})")
            return f"has {cell!r} in data row {row}, {cause} If the column holds categories, write it in C(...)."

        return Column("text", has_missing, fault=fault)

    values = {mark: _converted("v", "float", mark) for mark in options.marks}
    readings = ", ".join(
        f"(count(v) FILTER ({_fits('v', m)}), {_whole(values[m])})" for m in options.marks
    )
    found, marked = ask(f"([{readings}], bool_or(regexp_matches(v, '[.,]')))")
    fitting = [
        (m, whole)
        for m, (count, whole) in zip(options.marks, found, strict=True)
        if count == filled
    ]
    if len(fitting) > 1 and marked:
        return faulty(
            "regexp_matches(v, '[.,]')",
            "where the mark is ambiguous. Pass decimal='.' or decimal=','.",
        )
    if fitting:
        mark, whole = fitting[0]
        return Column("integer" if whole else "float", has_missing, mark)
    if counts["plain"] == filled:
        return Column("integer" if counts["whole"] else "float", has_missing)
    likeliest = max(options.marks, key=lambda m: found[options.marks.index(m)][0])
    return faulty(
        f"NOT {_fits('v', likeliest)}",
        "which is not a number although the column looks numeric. Correct the cell (no units, $ or % signs), "
        "name its marks with decimal= and thousands=, or list it in missing=.",
    )
