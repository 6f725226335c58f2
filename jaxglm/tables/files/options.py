"""The options for reading delimited text."""

from dataclasses import dataclass

MISSING = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "null", "NULL", r"\N")

# Each decimal mark, with the thousands marks that go with it.
GROUPING = {".": ",'’ \u00a0\u202f", ",": ".'’ \u00a0\u202f"}


@dataclass(frozen=True)
class Options:
    """`scan` describes the fields."""

    decimal: str | None = None
    thousands: str | None = None
    encoding: str | None = None
    separator: str | None = None
    skip: int | None = None
    missing: tuple[str, ...] = MISSING

    def __post_init__(self) -> None:
        if not self.marks:
            raise ValueError(
                f"Cannot read numbers with decimal={self.decimal!r} and "
                f"thousands={self.thousands!r}. decimal is '.' or ','; thousands is the other one, "
                "a space or an apostrophe."
            )
        if self.separator is not None and len(self.separator) != 1:
            raise ValueError(f"separator must be one character, not {self.separator!r}.")
        if self.skip is not None and self.skip < 0:
            raise ValueError(f"skip is the number of rows above the header, not {self.skip!r}.")

    @property
    def marks(self) -> list[str]:
        """The decimal marks that these options allow."""
        return [
            mark
            for mark, groups in GROUPING.items()
            if self.decimal in (None, mark) and self.thousands in (None, *groups)
        ]
