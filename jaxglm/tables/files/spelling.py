"""Finding a file's columns whatever their letter case."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from jaxglm.errors import listing


def respell(names: Sequence[str], wanted: Iterable[str]) -> list[str]:
    """A file's names, where each that differs only in case from a wanted one is replaced by it.

    A name that is wanted as it stands, or in two other ways, is left alone.
    """
    present = _by_letters(names)
    changes = {}
    for letters, spellings in _by_letters(wanted).items():
        found = present.get(letters, set())
        lacking = sorted(spellings - found)
        if lacking and len(found) > 1:
            raise ValueError(
                f"The column {lacking[0]!r} could be any of {listing(sorted(found))}. "
                "Write it as the file does."
            )
        if len(spellings) == len(found) == 1:
            changes[min(found)] = min(spellings)
    return [changes.get(name, name) for name in names]


def _by_letters(names: Iterable[str]) -> dict[str, set[str]]:
    groups = defaultdict(set)
    for name in names:
        groups[name.casefold()].add(name)
    return groups
