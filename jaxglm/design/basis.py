"""The centred and scaled coordinates in which the solvers work. They never move the optimum."""

from typing import Any, NamedTuple

import numpy as np

TYPICAL_ROWS = 48  # enough to find a column's rough centre and size


class Basis(NamedTuple):
    """Column j is (x − center[j]) / scale[j]. Column 0 is the intercept, or else every centre is 0.

    Coefficients are (..., p, K), with K = 1 for a scalar η; NumPy and JAX arrays both work.
    """

    center: Any
    scale: Any

    @classmethod
    def of(cls, x: Any, intercept: bool) -> "Basis":
        """From a few rows. A median resists outliers and centres a constant exactly; a power of 2
        scales exactly.
        """
        xp = x.__array_namespace__()
        x = x[:: max(len(x) // TYPICAL_ROWS, 1)]
        center = xp.sort(x, axis=0)[len(x) // 2] if intercept else xp.zeros_like(x[0])
        spread = xp.abs(x - center).mean(axis=0)
        return cls(center, xp.ldexp(xp.ones_like(spread), xp.frexp(spread)[1]))

    def to_user(self, coef: Any) -> Any:
        return self._shifted(coef / self.scale[..., None], -1)

    def from_user(self, coef: Any) -> Any:
        return self._shifted(coef + 0 * self.scale[..., None], 1) * self.scale[..., None]

    def _shifted(self, coef: Any, sign: int) -> Any:
        """Move the intercept by the centres' share.

        A NumPy array, which may be large, is changed in place.
        """
        if isinstance(coef, np.ndarray):
            coef[..., 0, :] += sign * np.einsum("...p,...pk->...k", self.center, coef)
            return coef
        return coef.at[..., 0, :].add(sign * (self.center[..., None] * coef).sum(axis=-2))


def deviations(mean: Any, square: Any) -> Any:
    """Standard deviations from means and mean squares, and 1 for a constant column."""
    xp, variance = square.__array_namespace__(), square - mean**2
    return xp.sqrt(xp.where(variance > 100 * xp.finfo(square.dtype).eps * square, variance, 1))
