"""Models of the objective's curvature, ridge included. The gradient is always exact, so a model only sets the pace.

Each has `times`, `solve`, `diagonal`, `aliased` (coefficients that repeat earlier ones), `conditioning` (about the
least eigenvalue at unit diagonal; 0 if the model is unusable) and `stiffness` (the mean curvature of a row).
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxglm.objective.lanes import Common
from jaxglm.objective.passes import Sums
from jaxglm.penalty import Penalty


class Factor(NamedTuple):
    """`root.T @ root` inverts a matrix on the coordinates that are not held, and is zero on the others."""

    root: Array
    held: Array
    conditioning: Array

    def solve(self, vector: Array) -> Array:
        return (self.root @ vector) @ self.root


def factorize(matrix: Array, held: Array, detect: Array | bool = True, ridge: float = 8.0) -> Factor:
    """An inverse Cholesky factor. With `detect`, coordinates that repeat earlier ones are held too, as in R.

    A ridge of a few rounding errors is added. A pivot that owes much of its size to that ridge marks a repeat.
    """
    size, diagonal = len(matrix), jnp.diagonal(matrix)
    scale = lax.rsqrt(jnp.where(diagonal == 0, 1, jnp.abs(diagonal)))
    unit, identity = matrix * scale * scale[:, None], jnp.eye(size, dtype=matrix.dtype)
    least = ridge * jnp.finfo(matrix.dtype).eps * size**0.5

    def attempt(state: tuple) -> tuple:
        _, held, jitter, _, _ = state
        lower = lax.linalg.cholesky(
            jnp.where(held | held[:, None], identity, unit + jitter * identity), symmetrize_input=False
        )
        root = lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)
        growth = (root * root).sum(axis=1)
        failed, repeats = ~jnp.isfinite(growth.sum()), detect & (jitter * growth > 0.05)
        again = jnp.where(failed, jitter < 20 * least, repeats.any())
        conditioning = jnp.where(failed, 0, 1 / growth.max())
        return root, held | (repeats & ~failed), jnp.where(failed, 6 * jitter, jitter), conditioning, again

    zero = jnp.zeros((), matrix.dtype)
    root, held, _, conditioning, _ = lax.while_loop(lambda s: s[4], attempt, (unit, held, zero + least, zero, True))
    return Factor(jnp.where(held[:, None], 0, root * scale), held, conditioning)


def _stiffness(sums: Sums) -> Array:
    return jnp.abs(jnp.trace(sums["stiffness"])) / sums["weight"]


class DenseModel(NamedTuple):
    """The Hessian itself, from all the rows or from a sample. A proximal step needs no factor of it."""

    matrix: Array
    factor: Any
    aliased: Array
    conditioning: Array
    stiffness: Array

    @classmethod
    def build(cls, sums: Sums, penalty: Penalty, pinned: Array, aliased: Array, detect: Array) -> "DenseModel":
        matrix = sums["gram"] / sums["weight"] + jnp.diag(penalty.ridge)
        if not penalty.smooth:
            return cls(matrix, None, aliased, jnp.isfinite(jnp.trace(matrix)).astype(matrix.dtype), _stiffness(sums))
        factor = factorize(matrix, pinned | aliased, detect & (penalty.ridge == 0))
        return cls(matrix, factor, factor.held & ~pinned, factor.conditioning, _stiffness(sums))

    @property
    def diagonal(self) -> Array:
        return jnp.diagonal(self.matrix)

    def times(self, vector: Array) -> Array:
        return self.matrix @ vector

    def solve(self, vector: Array) -> Array:
        return self.factor.solve(vector)


class Columns(NamedTuple):
    """XᵀWX at a mean weight of 1, and axes along which both it and a typical ridge are diagonal."""

    gram: Array
    axes: Any
    lengths: Any
    aliased: Array
    conditioning: Array

    @classmethod
    def build(cls, sums: Sums, ridge: Array, smooth: bool) -> "Columns":
        gram, none = sums["gram"] / jnp.trace(sums["stiffness"]), jnp.zeros(len(ridge), bool)
        if not smooth:
            # The margin covers float32 rounding, which could otherwise make a singular matrix indefinite.
            return cls(gram + jnp.diag(1e-6 * jnp.diagonal(gram)), None, None, none, jnp.ones((), gram.dtype))
        ridge = ridge / _stiffness(sums)
        root, aliased, conditioning = factorize(gram + jnp.diag(ridge), none, ridge == 0)
        _, rotation = jnp.linalg.eigh((root * (ridge + 1e-3 * jnp.diagonal(gram) * (ridge > 0))) @ root.T)
        axes = root.T @ rotation
        return cls(gram, axes, jnp.maximum(((gram @ axes) * axes).sum(axis=0), 0), aliased, conditioning)


class SharedModel(NamedTuple):
    """One Gram matrix for every lane and class, times each lane's mean K × K curvature."""

    columns: Common
    classes: Array
    ridge: Array
    class_axes: Any
    inverse: Any
    stiffness: Array

    @classmethod
    def build(cls, sums: Sums, penalty: Penalty, columns: Common) -> "SharedModel":
        classes, shared = sums["stiffness"] / sums["weight"], columns.value
        if shared.axes is None:
            return cls(columns, classes, penalty.ridge, None, None, _stiffness(sums))
        values, class_axes = jnp.linalg.eigh(classes)
        ridge = penalty.ridge[:: len(classes)] @ shared.axes**2
        total = shared.lengths[:, None] * values + ridge[:, None]
        curved = total > 100 * jnp.finfo(total.dtype).eps * values[-1] * shared.lengths[:, None]
        inverse = jnp.where(curved, 1 / jnp.where(curved, total, 1), 0)
        return cls(columns, classes, penalty.ridge, class_axes, inverse, _stiffness(sums))

    @property
    def aliased(self) -> Array:
        return jnp.repeat(self.columns.value.aliased, len(self.classes))

    @property
    def conditioning(self) -> Array:
        return self.columns.value.conditioning

    @property
    def diagonal(self) -> Array:
        return jnp.outer(jnp.diagonal(self.columns.value.gram), jnp.diagonal(self.classes)).ravel() + self.ridge

    def times(self, vector: Array) -> Array:
        by_class = vector.reshape(-1, len(self.classes)).T
        return _mix(self.classes, by_class @ self.columns.value.gram).T.ravel() + self.ridge * vector

    def solve(self, vector: Array) -> Array:
        axes, by_class = self.columns.value.axes, vector.reshape(-1, len(self.classes)).T
        along = _mix(self.class_axes.T, by_class @ axes) * self.inverse.T
        return (_mix(self.class_axes, along) @ axes.T).T.ravel()


def _mix(classes: Array, by_class: Array) -> Array:
    return classes * by_class if len(classes) == 1 else classes @ by_class


class DiagonalModel(NamedTuple):
    """The Hessian's diagonal, after centring each column against the intercept. It needs no p × p matrix."""

    spread: Array
    center: Array
    aliased: Array
    conditioning: Array
    stiffness: Array

    @classmethod
    def build(cls, sums: Sums, penalty: Penalty, intercept: Any) -> "DiagonalModel":
        shape = (-1, len(sums["stiffness"]))
        first, second = (sums[key].reshape(shape) / sums["weight"] for key in ("first", "second"))
        center = jnp.where(intercept & (first[0] > 0), first / first[0], 0).at[0].set(0)
        spread = jnp.maximum(second - center * first, 1e-6 * second) + penalty.ridge.reshape(shape)
        usable = jnp.isfinite(spread.sum()).astype(spread.dtype)
        return cls(spread, center, (spread.ravel() == 0) & penalty.unpenalised, usable, _stiffness(sums))

    @property
    def diagonal(self) -> Array:
        return (self.spread + self.center**2 * self.spread[0]).ravel()

    def times(self, vector: Array) -> Array:
        vector = vector.reshape(self.spread.shape)
        scaled = self.spread * vector.at[0].add((self.center * vector).sum(axis=0))
        return (scaled + self.center * scaled[0]).ravel()

    def solve(self, vector: Array) -> Array:
        vector = vector.reshape(self.spread.shape)
        scaled = (vector - self.center * vector[0]) / jnp.where(self.spread > 0, self.spread, jnp.inf)
        return scaled.at[0].add(-(self.center * scaled).sum(axis=0)).ravel()


Model = DenseModel | SharedModel | DiagonalModel
