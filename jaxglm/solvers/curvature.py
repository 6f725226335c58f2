"""Models of the objective's curvature, ridge included. The gradient fixes the optimum, so a model
only sets the pace.

Each has `times`, `diagonal`, `aliased` (coefficients that repeat earlier ones), `conditioning`
(about the least eigenvalue at unit diagonal; 0 if the model is unusable) and `stiffness` (the mean
curvature of a row). Those that serve a smooth penalty have `solve`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxglm.linalg import inverse_root
from jaxglm.objective.lanes import Common
from jaxglm.objective.passes import Sums
from jaxglm.penalty import Penalty

RIDGE = 8.0  # in rounding errors


class Factor(NamedTuple):
    """`root.T @ root` inverts a matrix on the coordinates that are not held, and is zero on the
    others.
    """

    root: Array
    held: Array
    conditioning: Array

    def solve(self, vector: Array) -> Array:
        return (self.root @ vector) @ self.root


def factorize(
    matrix: Array,
    held: Array,
    detect: Array | bool = True,
    ridge: float = RIDGE,
    diagonal: Any = None,
) -> Factor:
    """An inverse Cholesky factor. With `detect`, coordinates that repeat earlier ones are held too,
    as in R.

    A ridge of a few rounding errors is added. A pivot that owes much of its size to that ridge
    marks a repeat. `diagonal` sets the scale of those errors, where the matrix is a difference of
    larger ones.
    """
    size, diagonal = len(matrix), jnp.diagonal(matrix) if diagonal is None else diagonal
    scale = lax.rsqrt(jnp.where(diagonal == 0, 1, jnp.abs(diagonal)))
    unit, identity = matrix * scale * scale[:, None], jnp.eye(size, dtype=matrix.dtype)
    least = ridge * jnp.finfo(matrix.dtype).eps * size**0.5

    def attempt(state: tuple) -> tuple:
        _, held, jitter, _, _ = state
        root = inverse_root(jnp.where(held | held[:, None], identity, unit + jitter * identity))
        growth = (root * root).sum(axis=1)
        failed, repeats = ~jnp.isfinite(growth.sum()), detect & (jitter * growth > 0.05)
        again = jnp.where(failed, jitter < 20 * least, repeats.any())
        conditioning = jnp.where(failed, 0, 1 / growth.max())
        return (
            root,
            held | (repeats & ~failed),
            jnp.where(failed, 6 * jitter, jitter),
            conditioning,
            again,
        )

    zero = jnp.zeros((), matrix.dtype)
    root, held, _, conditioning, _ = lax.while_loop(
        lambda s: s[4], attempt, (unit, held, zero + least, zero, True)
    )
    return Factor(jnp.where(held[:, None], 0, root * scale), held, conditioning)


def _stiffness(sums: Sums) -> Array:
    return jnp.abs(jnp.trace(sums["stiffness"])) / sums["weight"]


class DenseModel(NamedTuple):
    """The Hessian itself, from all the rows or from a sample.

    A proximal step needs no factor of it.
    """

    matrix: Array
    factor: Any
    aliased: Array
    conditioning: Array
    stiffness: Array

    @classmethod
    def build(
        cls, sums: Sums, penalty: Penalty, pinned: Array, aliased: Array, detect: Array
    ) -> "DenseModel":
        matrix = sums["gram"] / sums["weight"] + jnp.diag(penalty.ridge)
        if not penalty.smooth:
            return cls(
                matrix,
                None,
                aliased,
                jnp.isfinite(jnp.trace(matrix)).astype(matrix.dtype),
                _stiffness(sums),
            )
        factor = factorize(matrix, pinned | aliased, detect & (penalty.ridge == 0))
        return cls(matrix, factor, factor.held & ~pinned, factor.conditioning, _stiffness(sums))

    @property
    def diagonal(self) -> Array:
        return jnp.diagonal(self.matrix)

    def times(self, vector: Array) -> Array:
        return self.matrix @ vector

    def solve(self, vector: Array) -> Array:
        return self.factor.solve(vector)


class ArrowModel(NamedTuple):
    """The Hessian, with one categorical's diagonal block eliminated rather than factorised.

    Its arrays are in stored order: `order` lists the other coefficients, and then that
    categorical's.
    """

    order: Array
    rest: Array
    border: Array
    levels: Array
    factor: Factor
    aliased: Array
    conditioning: Array
    stiffness: Array

    @classmethod
    def build(
        cls, sums: Sums, penalty: Penalty, order: Array, aliased: Array, detect: Array
    ) -> "ArrowModel":
        rest, border, levels = (sums[key] / sums["weight"] for key in ("rest", "border", "levels"))
        size, ridge = len(rest), penalty.ridge[order]
        rest, levels = rest + jnp.diag(ridge[:size]), levels + ridge[size:]
        schur = rest - (border.T / jnp.where(levels == 0, jnp.inf, levels)) @ border
        factor = factorize(
            schur, aliased[order[:size]], detect & (ridge[:size] == 0), 32, jnp.diagonal(rest)
        )
        aliased = aliased.at[order].set(
            jnp.append(factor.held, aliased[order[size:]] | (detect & (levels == 0)))
        )
        conditioning = jnp.where((levels >= 0).all(), factor.conditioning, 0)
        return cls(order, rest, border, levels, factor, aliased, conditioning, _stiffness(sums))

    def _split(self, vector: Array) -> list[Array]:
        return jnp.split(vector[self.order], [len(self.rest)])

    def _join(self, others: Array, last: Array) -> Array:
        return jnp.zeros(len(self.order), others.dtype).at[self.order].set(jnp.append(others, last))

    @property
    def diagonal(self) -> Array:
        return self._join(jnp.diagonal(self.rest), self.levels)

    def times(self, vector: Array) -> Array:
        others, last = self._split(vector)
        return self._join(
            self.rest @ others + last @ self.border, self.border @ others + self.levels * last
        )

    def solve(self, vector: Array) -> Array:
        (others, last), levels = (
            self._split(vector),
            jnp.where(self.levels == 0, jnp.inf, self.levels),
        )
        others = self.factor.solve(others - (last / levels) @ self.border)
        return self._join(others, (last - self.border @ others) / levels)


class Columns(NamedTuple):
    """XᵀWX at a mean weight of 1, and axes along which both it and a typical ridge are diagonal."""

    gram: Array
    axes: Any
    lengths: Any
    aliased: Array
    conditioning: Array

    @classmethod
    def build(cls, sums: Sums, ridge: Array, smooth: bool, rough: bool) -> "Columns":
        gram, none = sums["gram"] / jnp.trace(sums["stiffness"]), jnp.zeros(len(ridge), bool)
        if not smooth:
            # The margin covers float32 rounding, which could otherwise make a singular matrix
            # indefinite.
            return cls(
                (gram + jnp.diag(1e-6 * jnp.diagonal(gram))).astype(
                    jnp.float32 if rough else gram.dtype
                ),
                None,
                None,
                none,
                jnp.ones((), gram.dtype),
            )
        ridge = ridge / _stiffness(sums)
        root, aliased, conditioning = factorize(gram + jnp.diag(ridge), none, ridge == 0)
        _, rotation = jnp.linalg.eigh(
            (root * (ridge + 1e-3 * jnp.diagonal(gram) * (ridge > 0))) @ root.T
        )
        axes = root.T @ rotation
        return cls(
            gram, axes, jnp.maximum(((gram @ axes) * axes).sum(axis=0), 0), aliased, conditioning
        )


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
        return (
            jnp.outer(jnp.diagonal(self.columns.value.gram), jnp.diagonal(self.classes)).ravel()
            + self.ridge
        )

    def times(self, vector: Array) -> Array:
        gram, by_class = self.columns.value.gram, vector.reshape(-1, len(self.classes)).T
        return (
            _mix(self.classes, by_class.astype(gram.dtype) @ gram).T.ravel() + self.ridge * vector
        )

    def solve(self, vector: Array) -> Array:
        axes, by_class = self.columns.value.axes, vector.reshape(-1, len(self.classes)).T
        along = _mix(self.class_axes.T, by_class @ axes) * self.inverse.T
        return (_mix(self.class_axes, along) @ axes.T).T.ravel()


def _mix(classes: Array, by_class: Array) -> Array:
    return classes * by_class if len(classes) == 1 else classes @ by_class


class DiagonalModel(NamedTuple):
    """The Hessian's diagonal, after centring each column against the intercept.

    It needs no p × p matrix.
    """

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
        return cls(
            spread, center, (spread.ravel() == 0) & penalty.unpenalised, usable, _stiffness(sums)
        )

    @property
    def diagonal(self) -> Array:
        return (self.spread + self.center**2 * self.spread[0]).ravel()

    def times(self, vector: Array) -> Array:
        vector = vector.reshape(self.spread.shape)
        scaled = self.spread * vector.at[0].add((self.center * vector).sum(axis=0))
        return (scaled + self.center * scaled[0]).ravel()

    def solve(self, vector: Array) -> Array:
        vector = vector.reshape(self.spread.shape)
        scaled = (vector - self.center * vector[0]) / jnp.where(
            self.spread > 0, self.spread, jnp.inf
        )
        return scaled.at[0].add(-(self.center * scaled).sum(axis=0)).ravel()


class ProductModel(NamedTuple):
    """The Hessian as products with X and Xᵀ, for a proximal step.

    With few rows, that is quicker than forming it.
    """

    times: Callable[[Array], Array]
    diagonal: Array
    aliased: Array
    conditioning: Array
    stiffness: Array

    @classmethod
    def build(cls, sums: Sums, penalty: Penalty) -> "ProductModel":
        diagonal = sums["second"] / sums["weight"] + penalty.ridge
        usable = jnp.isfinite(diagonal.sum()).astype(diagonal.dtype)

        def times(vector: Array) -> Array:
            return sums["times"](vector) / sums["weight"] + penalty.ridge * vector

        return cls(times, diagonal, jnp.zeros(len(diagonal), bool), usable, _stiffness(sums))


Solvable = DenseModel | ArrowModel | SharedModel | DiagonalModel
Model = Solvable | ProductModel
