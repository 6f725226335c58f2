"""The penalty: its value, its proximal step, and the face of it on which a point lies."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxglm.objective.lanes import Common


class Penalty(NamedTuple):
    """½Σ ridge·x² − tilt·x + Σ over groups of ‖lasso∘x‖₂, with lower ≤ x ≤ upper.

    Each array has an entry per coefficient, in the solver's coordinates. Without `groups`, each is
    its own group.
    """

    ridge: Any
    lasso: Any = None
    lower: Any = None
    upper: Any = None
    groups: Common | None = None
    tilt: Any = None

    @property
    def smooth(self) -> bool:
        return self.lasso is None and self.lower is None

    @property
    def unpenalised(self) -> Any:
        return (self.ridge == 0) if self.lasso is None else (self.ridge == 0) & (self.lasso == 0)

    def _group_sum(self, values: Array) -> Array:
        """For each coefficient, the sum over its group."""
        if self.groups is None:
            return values
        return jax.ops.segment_sum(values, self.groups.value, len(values))[self.groups.value]

    def _norm(self, x: Array) -> Array:
        """For each coefficient, its group's ‖lasso∘x‖₂, with a zero derivative at zero."""
        square = self._group_sum((self.lasso * x) ** 2)
        return jnp.where(square > 0, jnp.sqrt(jnp.where(square > 0, square, 1)), 0)

    def value(self, x: Array) -> Array:
        smooth = (self.ridge * x) @ x / 2 - (0 if self.tilt is None else self.tilt @ x)
        return smooth + self.kink_change(jnp.zeros_like(x), x)

    def smooth_gradient(self, x: Array) -> Array:
        return self.ridge * x - (0 if self.tilt is None else self.tilt)

    def kink_change(self, old: Array, new: Array) -> Array:
        """The change in the lasso term, without the cancellation of subtracting two values."""
        if self.lasso is None:
            return jnp.zeros((), new.dtype)
        if self.groups is None:
            return self.lasso @ (jnp.abs(new) - jnp.abs(old))
        both = self._norm(old) + self._norm(new)
        return (self.lasso**2 * (new - old) * (new + old) / jnp.where(both > 0, both, 1)).sum()

    def kink_gradient(self, x: Array) -> Array:
        """The lasso term's gradient along the face on which x lies."""
        if self.lasso is None or self.groups is None:
            return jnp.zeros_like(x) if self.lasso is None else self.lasso * jnp.sign(x)
        norm = self._norm(x)
        return self.lasso**2 * x / jnp.where(norm > 0, norm, 1)

    def free(self, x: Array) -> Array:
        """Which coefficients can move a little without leaving the face."""
        free = (
            jnp.ones(x.shape, bool) if self.lower is None else (x > self.lower) & (x < self.upper)
        )
        return (
            free
            if self.lasso is None
            else free & ((self.lasso == 0) | (self._group_sum(jnp.abs(x)) > 0))
        )

    def project(self, x: Array) -> Array:
        return x if self.lower is None else jnp.clip(x, self.lower, self.upper)

    def prox(self, x: Array, steps: Array) -> Array:
        """The minimiser of Σ(new − x)²/(2·steps) plus the lasso term, within the bounds."""
        if self.lasso is None:
            return self.project(x)
        if self.groups is None:
            return self.project(x - jnp.clip(x, -steps * self.lasso, steps * self.lasso))
        # Each entry shrinks by r/(r + pull), where r is the group's new norm. Bounds here are only
        # 0 or infinite.
        x = self.project(x)
        pull, size = jnp.where(self.lasso > 0, steps * self.lasso**2, 1), (self.lasso * x) ** 2

        def newton(_: int, norm: Array) -> Array:
            terms = size / (norm + pull) ** 2
            total, slope = self._group_sum(terms), self._group_sum(terms / (norm + pull))
            return jnp.maximum(
                norm + total * (jnp.sqrt(total) - 1) / jnp.where(slope > 0, slope, 1), 0
            )

        norm = jax.lax.fori_loop(0, 8, newton, jnp.zeros_like(x))
        return jnp.where(self.lasso > 0, x * norm / (norm + pull), x)

    def excess(self, x: Array, gradient: Array) -> Array:
        """The pull on each group that sits at zero, as a multiple of the pull that its penalty can
        hold.
        """
        if self.lower is not None:
            blocked = ((x <= self.lower) & (gradient > 0)) | ((x >= self.upper) & (gradient < 0))
            gradient = jnp.where(blocked, 0, gradient)
        ratio = jnp.where(self.lasso > 0, gradient / jnp.where(self.lasso > 0, self.lasso, 1), 0)
        return jnp.sqrt(self._group_sum(ratio**2))
