"""A categorical term, as integer codes."""

from typing import NamedTuple

import numpy as np


class Coded(NamedTuple):
    """`width` columns, of which each row sets at most one: column `codes[i]`, or none where that is
    -1.

    The entry is 1, or `values[i]` in an interaction with a number.
    """

    codes: np.ndarray
    width: int
    values: np.ndarray | None = None
