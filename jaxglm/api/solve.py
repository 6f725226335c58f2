"""The pure core, for use inside `jit`, `vmap`, `grad` and `jvp`."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxglm.design.basis import TYPICAL_ROWS, Basis, deviations
from jaxglm.design.design import Dense, Design
from jaxglm.families import Likelihood, Multinomial, as_family, as_likelihood
from jaxglm.fitting import starts
from jaxglm.inputs.penalties import PenaltyTerms, penalty_terms
from jaxglm.objective import passes
from jaxglm.objective.blocking import CACHE_BYTES
from jaxglm.objective.lanes import Common, Lanes
from jaxglm.objective.objective import Objective, Rows
from jaxglm.solvers import compiled
from jaxglm.solvers.start import identify
from jaxglm.solvers.status import Status


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["coef", "status", "n_iter", "objective", "likelihood"],
    meta_fields=["intercept"],
)
@dataclass(frozen=True)
class Solution:
    """`coef` has the intercept first, and 0 for an aliased column.

    `Status.from_code` names the integer `status`.
    """

    coef: Array
    status: Array
    n_iter: Array
    objective: Array
    likelihood: Likelihood
    intercept: bool

    @property
    def converged(self) -> Array:
        return self.status == Status.CONVERGED.code

    def predict(self, X: ArrayLike, kind: str = "mean", offset: ArrayLike | None = None) -> Array:
        """The "mean" or the "link" for each row.

        A solution that came out of `vmap` gives a leading axis.
        """
        if kind not in ("mean", "link"):
            raise ValueError(f'kind must be "mean" or "link", not {kind!r}.')
        if self.status.ndim:
            return jax.vmap(lambda solution: solution.predict(X, kind, offset))(self)
        z = (
            jnp.matmul(jnp.asarray(X), self.coef[self.intercept :], precision="highest")
            + self.intercept * self.coef[0]
        )
        z = z if offset is None else (z.T + jnp.asarray(offset).T).T
        return z if kind == "link" else jax.vmap(self.likelihood.mean)(z)


def solve(
    X: ArrayLike,
    y: ArrayLike,
    family: Any = "gaussian",
    *,
    link: Any = None,
    intercept: bool = True,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    alpha: ArrayLike = 0.0,
    l1_ratio: ArrayLike = 0.0,
    penalty_factor: ArrayLike | None = None,
    standardize: bool = False,
    bounds: tuple | None = None,
    penalty_groups: Any = None,
    solver: str = "auto",
    tol: ArrayLike | None = None,
    max_iter: ArrayLike = 100,
    start: ArrayLike | None = None,
) -> Solution:
    """Fit a model to dense arrays, as a pure JAX function. It follows its inputs' dtype, and raises
    nothing on values.

    Derivatives with respect to the data, the penalty and the family's parameters come from the
    implicit function theorem, with the observed Hessian on the active set.
    """
    X, y, family = (
        jnp.asarray(X),
        jnp.asarray(y) if isinstance(y, jax.Array) else np.asarray(y),
        as_family(family),
    )
    if solver not in ("auto", "newton"):
        raise ValueError(
            "solve uses Newton's method, whose optimum can be differentiated. "
            f"For {solver!r}, use fit."
        )
    if X.ndim != 2 or not X.shape[0] or y.shape[:1] != X.shape[:1]:
        raise ValueError(
            f"X must be (rows, columns) and y must have as many rows, not shapes {X.shape} and "
            f"{y.shape}."
        )
    if missing := [name for name, value in family.params.items() if value is None]:
        raise ValueError(
            f"solve does not estimate {missing[0]}: give the family a value for it, or use fit."
        )
    if family.kind == "multinomial" and family.parts.statistic is None:
        if isinstance(y, jax.core.Tracer):
            raise ValueError(
                "The number of classes cannot be read from a traced y. "
                "Use Multinomial(n_classes=...)."
            )
        family = Multinomial(int(np.max(np.asarray(y))) + 1)
    dtype = (
        jnp.result_type(X.dtype, jnp.float32)
        if jnp.issubdtype(X.dtype, jnp.floating)
        else jnp.result_type(float)
    )
    likelihood = jax.tree.map(
        lambda value: jnp.asarray(value, dtype), as_likelihood(family, link, y.shape[1:])
    )
    columns = {"y": jnp.asarray(y, dtype)}
    for name, values in {"weights": weights, "offset": offset}.items():
        if values is not None:
            columns[name] = (
                jnp.asarray(values, dtype) if np.ndim(values) else jnp.full(len(X), values, dtype)
            )
            if columns[name].shape not in (
                (len(X),),
                (len(X), *likelihood.shape * (name == "offset")),
            ):
                raise ValueError(
                    f"{name} has shape {columns[name].shape}, but X has {len(X)} rows."
                )
    names = [f"x{k}" for k in range(X.shape[1])]
    terms = penalty_terms(penalty_factor, bounds, penalty_groups, names, names, intercept, jnp)
    size = len(terms.factor) * math.prod(likelihood.shape)
    if start is not None and np.shape(start) != (len(terms.factor), *likelihood.shape):
        raise ValueError(
            f"start must have the shape of coef, intercept first, not {np.shape(start)}."
        )
    if np.ndim(alpha) or np.ndim(l1_ratio):
        raise ValueError(
            "alpha and l1_ratio must be scalars. "
            "Use vmap for several, or penalty_factor for one per column."
        )
    groups = None if terms.groups is None else tuple(terms.groups.tolist())
    lasso = isinstance(l1_ratio, jax.core.Tracer) or bool(np.asarray(l1_ratio))
    tol = (1e-8 if dtype == jnp.float64 else 1e-5) if tol is None else tol
    from_responses = start is None and starts.has_two_sides(likelihood)
    start = jnp.full(size, jnp.nan, dtype) if start is None else jnp.asarray(start, dtype).ravel()
    numbers = [jnp.asarray(value, dtype) for value in (alpha, l1_ratio, tol, max_iter)]
    data, terms = (X.astype(dtype), columns), terms._replace(groups=None)
    static = groups, intercept, lasso, standardize
    if from_responses:
        # As in `fit`: the intercept alone would put every row on the same side of the link's pole.
        rough = *data, starts.tangent(likelihood.link), terms, start, *numbers
        first = _solve(*lax.stop_gradient(rough), *static)
        start = jnp.where(first.converged, first.coef, jnp.nan)
    return _solve(*data, likelihood, terms, start, *numbers, *static)


def _possible(likelihood: Likelihood, columns: dict[str, Array]) -> Array:
    """Whether the weights and responses are, give or take the step of a finite difference."""
    family, y, weights = likelihood.family, columns["y"], columns.get("weights", jnp.ones(()))
    possible = (weights > -1e-3).all()
    if likelihood.shape:
        fixed, labels = lax.stop_gradient((likelihood, y))
        possible &= (~fixed.off_the_plane(labels) | (weights == 0)).all()
    if family.parts.support is None:
        return possible
    inside = family.call(family.parts.support, y) | family.call(family.parts.support, y + 1e-3)
    inside |= family.call(family.parts.support, y - 1e-3)
    return possible & (inside.T | (weights == 0)).all()


@functools.partial(jax.jit, static_argnums=(9, 10, 11, 12))
@jax.default_matmul_precision("highest")
def _solve(
    X: Array,
    columns: dict[str, Array],
    likelihood: Likelihood,
    terms: PenaltyTerms,
    start: Array,
    alpha: Array,
    l1_ratio: Array,
    tol: Array,
    max_iter: Array,
    groups: tuple[int, ...] | None,
    intercept: bool,
    lasso: bool,
    standardize: bool,
) -> Solution:
    weights, classes = columns.get("weights"), math.prod(likelihood.shape)
    typical = X
    if weights is not None:
        counted = jnp.cumsum(weights > 0)
        typical = X[
            jnp.searchsorted(
                counted, jnp.arange(TYPICAL_ROWS) / TYPICAL_ROWS * counted[-1], side="right"
            )
        ]
    center, scale = lax.stop_gradient(Basis.of(typical, intercept))
    basis = Basis(
        jnp.pad(center, (intercept, 0)), jnp.pad(scale, (intercept, 0), constant_values=1)
    )
    design = Design((Dense(X, center, 1 / scale, len(X)),) if X.shape[1] else (), None, intercept)
    rows = Rows(
        design,
        columns,
        None,
        len(X),
        X.dtype,
        CACHE_BYTES if jax.default_backend() == "cpu" else 2**28,
    )
    objective = Objective(rows, Lanes(Common(likelihood), {}, -1, {}))

    weight = 1 / basis.scale
    if standardize:
        sums = passes.moments(objective)
        weight = deviations(sums["first"] / sums["weight"], sums["second"] / sums["weight"])
    terms = terms._replace(groups=None if groups is None else np.array(groups))
    penalty = terms.penalty(alpha, l1_ratio, basis.scale, weight, classes, lasso)

    fixed_rows, fixed_lane, *rest = jax.tree.map(
        lax.stop_gradient,
        (
            rows,
            objective.lane,
            basis.from_user(start.reshape(-1, classes)).ravel(),
            penalty,
            tol,
            max_iter,
        ),
    )
    found = compiled.minimise(Objective(fixed_rows, fixed_lane), *rest)
    coef = compiled.differentiable(objective, penalty, found["coef"], found["aliased"])
    value = compiled.loss(objective, coef) + penalty.value(coef)
    if not likelihood.loss_is_deviance:
        saturated = jnp.nan_to_num(jax.vmap(likelihood.family.saturated)(columns["y"]))
        value += jnp.average(saturated, weights=weights)
    user = basis.to_user(coef.reshape(-1, classes))
    if likelihood.shape:
        bounds = [] if terms.lower is None else [terms.lower[:, None], terms.upper[:, None]]
        user = identify(user, found["flat"], penalty.unpenalised.reshape(user.shape), *bounds)
    possible = (alpha >= 0) & (l1_ratio >= 0) & (l1_ratio <= 1) & _possible(likelihood, columns)
    status = jnp.where(possible, found["status"], Status.INVALID_START.code)
    return Solution(
        user.reshape(-1, *likelihood.shape), status, found["n_iter"], value, likelihood, intercept
    )
