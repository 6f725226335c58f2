"""Statistics that need the training rows, for a batch of fits at once."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import numpy as np

from jaxglm.compiling import program
from jaxglm.design.basis import Basis
from jaxglm.fitting.batch import solve_points
from jaxglm.fitting.monitor import Arrays
from jaxglm.fitting.parameters import estimate
from jaxglm.fitting.plan import LARGEST_MATRIX
from jaxglm.fitting.problem import Members, Points, Problem, Task
from jaxglm.fitting.whitening import WELL_CONDITIONED, whiten
from jaxglm.inputs.options import Options
from jaxglm.inputs.penalties import PenaltyTerms
from jaxglm.objective import statistics
from jaxglm.objective.lanes import over_lanes
from jaxglm.objective.objective import Batch, Objective
from jaxglm.objective.sources import Memory
from jaxglm.penalty import Penalty
from jaxglm.results import joint
from jaxglm.results.separation import Limit, set_aside
from jaxglm.solvers.curvature import factorize
from jaxglm.solvers.start import pinned
from jaxglm.solvers.status import Status

NO_VARIANCE = 1e-12  # of the largest whitened variance; what is left of it is rounding
CLUSTER_NUMBERS = 2**24  # the most cluster scores held at once


@program(2, 3)
def _in_user_units(root: Any, basis: Basis, classes: int, diagonal: bool) -> Any:
    basis = jax.tree.map(lambda values: values[..., None, :], basis)
    root = basis.to_user(root.reshape(*root.shape[:2], -1, classes)).reshape(root.shape)
    return (root**2).sum(axis=1) ** 0.5 if diagonal else root


@program()
def _effective(gram: Any, penalty: Penalty, coef: Any, held: Any) -> Any:
    def one(gram: Any, penalty: Penalty, coef: Any, held: Any) -> Any:
        curvature = jax.numpy.diag(penalty.ridge) + jax.jacfwd(penalty.kink_gradient)(coef)
        root = factorize(gram + curvature, held | ~penalty.free(coef), penalty.ridge == 0).root
        return ((root @ gram) * root).sum()

    return over_lanes(one, len(coef), gram, penalty, coef, held)


def _cluster_weights(
    objective: Objective, coef: jax.Array, limit: Limit | None, count: int
) -> jax.Array:
    def add(sums: jax.Array, batch: Batch) -> jax.Array:
        weights = batch.weights
        if limit is not None:
            weights *= ~set_aside(objective, batch, coef, limit).all(axis=1)
        return sums.at[batch.columns["clusters"]].add(weights, mode="drop")

    zeros = jax.numpy.zeros(count, objective.rows.dtype)
    return objective.fold(add, zeros, objective.block_rows())


@dataclass(frozen=True)
class Training:
    """Fits with their data.

    Coefficients are in the design's coordinates, which keep the digits for inference.
    """

    problem: Problem
    points: Points
    coef: np.ndarray
    aliased: np.ndarray
    flat: np.ndarray
    weight: np.ndarray
    frame: Any = None  # a formula's frame, in which clusters may be named later
    kept: np.ndarray | None = None
    n_given: int | None = None
    coupled: tuple[
        str, ...
    ] = ()  # estimated parameters that are not orthogonal to the coefficients
    limit: Limit | None = None  # if any of the fits is separated

    def take(self, index: Any) -> Self:
        arrays = {
            name: getattr(self, name)[index] for name in ("coef", "aliased", "flat", "weight")
        }
        limit = jax.tree.map(lambda values: values[index], self.limit)
        return replace(self, points=self.points.take(index), limit=limit, **arrays)

    @property
    def limiting(self) -> np.ndarray:
        return np.zeros(self.points.size, bool) if self.limit is None else self.limit.floor > 0

    def with_every_row(self) -> Self:
        """The same models, with a separated one back at its start, where no row has dropped out."""
        if self.limit is None:
            return self
        start = self.task.null(self.problem.size // self.problem.classes).coef
        return replace(self, coef=np.where(self.limiting[:, None], start, self.coef), limit=None)

    @functools.cached_property
    def task(self) -> Task:
        return self.problem.task(self.points)

    def by_group(
        self, function: Callable[..., Arrays], numbers: float, *per_lane: np.ndarray
    ) -> Arrays:
        """Apply a function to as many fits at a time as memory allows, if each needs this many
        numbers.
        """
        problem, count = self.problem, self.points.size
        with jax.enable_x64(True):
            problem.source.check_unchanged()
            width = problem.width(count, numbers)
            return problem.in_groups(
                lambda at: function(self.take(at), *(a[at] for a in per_lane)), count, width
            )

    def measures(self, *names: str, dispersion: np.ndarray | None = None, **how: Any) -> Arrays:
        def total(some: Training, dispersion: np.ndarray) -> Arrays:
            return some.task.total(statistics.measures, some.coef, dispersion, names=names, **how)

        dispersion = np.ones(self.points.size) if dispersion is None else dispersion
        return self.by_group(total, 4 * self.problem.size, dispersion.astype(self.problem.dtype))

    def best_dispersion(self, deviance: np.ndarray, n_obs: np.ndarray) -> np.ndarray:
        """The dispersion that maximises the likelihood at these coefficients and parameters."""
        status = np.full(self.points.size, Status.CONVERGED.code)
        fitted = {"coef": self.coef, "loss": deviance / 2, "status": status}
        problem = replace(self.problem, n_obs=n_obs)
        with jax.enable_x64(True):
            problem.source.check_unchanged()
            return estimate(problem, self.points, lambda *_: fitted, self.coef)[1]["dispersion"]

    def rows(self, kind: str) -> np.ndarray:
        """A value of `statistics.row_values` for each fit and training row."""

        def each(some: Training) -> Arrays:
            root = [some.inverse_root()] if kind == "leverage" else []
            return {"values": some.task.each(statistics.row_values, some.coef, *root, kind=kind)}

        return self.by_group(each, self.problem.source.n_rows * self.problem.classes)["values"]

    def null_deviance(self) -> np.ndarray:
        """Of the intercept alone, refitted if there is an offset; or of the offset alone."""
        problem = self.problem
        members = problem.members and Members(problem.members.columns)
        source, terms = problem.source.without_columns(), PenaltyTerms(np.zeros(1))
        null = replace(
            problem,
            source=source,
            terms=terms,
            options=Options(),
            members=members,
            known_moments={},
        )
        points = self.points._replace(alpha=0 * self.points.alpha)
        fits = replace(
            self,
            problem=null,
            points=points,
            coef=np.zeros((points.size, null.size), problem.dtype),
        )
        if problem.schema.intercept and "offset" in problem.schema.given:
            with jax.enable_x64(True):
                fits = replace(
                    fits, coef=solve_points(null, points, np.full_like(fits.coef, np.nan))["coef"]
                )
        elif problem.schema.intercept:
            fits = replace(
                fits, coef=fits.by_group(lambda some: {"coef": some.task.null(1).coef}, 8)["coef"]
            )
        return fits.measures("deviance")["deviance"]

    @property
    def held(self) -> np.ndarray:
        """The coefficients that are not estimated: aliased ones, the reference class, and one for
        each direction in which a separated fit runs off.
        """
        free = (self.problem.terms.factor == 0) | (self.points.alpha[:, None] == 0)
        if self.problem.likelihood.shape and (terms := self.problem.terms).lower is not None:
            # A class that sits on a bound serves as its column's reference.
            slopes = (
                self.coef.reshape(*free.shape, -1)
                / self.problem.basis(self.points).scale[..., None]
            )
            free &= ((slopes > terms.lower[:, None]) & (slopes < terms.upper[:, None])).all(axis=-1)
        held = self.aliased | pinned(self.flat, np.repeat(free, self.problem.classes, axis=1))
        return held if self.limit is None else held | self.limit.held

    def _information(self) -> np.ndarray:
        if (size := self.problem.size) > LARGEST_MATRIX:
            raise ValueError(
                f"This statistic needs a {size} × {size} matrix, and the limit is "
                f"{LARGEST_MATRIX}. Use the bootstrap."
            )
        return self.problem.task(self.points, without="y").total(statistics.information, self.coef)[
            "gram"
        ]

    def effective_rank(self) -> np.ndarray:
        """The trace of the hat matrix on the active set: the rank, less what the penalty shrinks
        away.
        """

        def trace(some: Training) -> Arrays:
            some = some.with_every_row()
            penalty = some.problem.penalty(some.points)
            if not penalty.ridge.any() and penalty.groups is None:
                free = jax.vmap(Penalty.free)(penalty, jax.numpy.asarray(some.coef))
                return {"rank": (np.asarray(free) & ~some.held).sum(axis=1).astype(float)}
            return {
                "rank": _effective(
                    some._information() / some.weight[:, None, None], penalty, some.coef, some.held
                )
            }

        return self.by_group(trace, 6 * self.problem.size**2)["rank"]

    def inverse_root(self) -> Any:
        """R with RᵀR the inverse of Fisher's information at unit dispersion."""
        root, _, sound = whiten(self.task, self.coef, self._information(), self.held)
        return root if sound.all() else np.where(sound[:, None, None], root, np.nan)

    def covariance_root(self, kind: str, diagonal: bool) -> np.ndarray:
        """R with RᵀR the covariance of the user's coefficients, or with `diagonal` their standard
        errors.

        Any dispersion or small-sample factor is still to be applied.
        """
        root = self.inverse_root()
        if kind != "model" or self.coupled:
            root = np.asarray(root)
            white = self.whitened_covariance(kind, root)
            values, axes = np.linalg.eigh(np.nan_to_num(white))
            values = np.where(values > NO_VARIANCE * values[:, -1:], values, 0)
            root = np.sqrt(values)[..., None] * (axes.mT @ root)
            root[np.isnan(white).any(axis=(1, 2))] = np.nan
        how = self.problem.basis(self.points), self.problem.classes, diagonal
        # The roots of a large batch stay on their device, since only a sliver of them may be
        # wanted.
        stays = len(root) > 64 and self.problem.source.layout.devices.has_float64
        return (
            np.asarray(_in_user_units(root, *how))
            if stays
            else _in_user_units.function(np.asarray(root), *how)
        )

    def whitened_covariance(self, kind: str, root: np.ndarray) -> np.ndarray:
        """In the coordinates that `inverse_root` gives."""
        if self.coupled:
            return self._joint_covariance(kind, root)
        if kind == "cluster":
            return self._cluster_meat(root)
        power = {"HC2": 1, "HC3": 2}.get(kind, 0)
        meat = np.asarray(self.task.total(statistics.meat, self.coef, root, power=power)["gram"])
        white = root @ meat @ root.mT
        terms = (root**2 * np.diagonal(meat, axis1=1, axis2=2)[:, None]).sum(axis=2)
        # Nearly collinear columns cancel in that product, so the rows are whitened first.
        cancels = np.diagonal(white, axis1=1, axis2=2) < WELL_CONDITIONED[root.dtype.name] * terms
        if cancels.any():
            return np.asarray(
                self.task.total(statistics.whitened_meat, self.coef, root, power=power)
            )
        return white

    def _likeliest_dispersion(self) -> np.ndarray:
        if (fixed := self.problem.likelihood.family.parts.dispersion) is not None:
            return np.full(self.points.size, fixed)
        sums = self.measures("deviance")
        return self.best_dispersion(sums["deviance"], sums["count"])

    def parameter_errors(self, names: tuple[str, ...]) -> np.ndarray:
        """The standard errors of the estimated family parameters, as (fits, names)."""

        def errors(some: Training) -> Arrays:
            root = np.asarray(some.inverse_root()) if some.coupled else None
            dispersion = some._likeliest_dispersion()
            return {"errors": joint.parameter_errors(some.task, some.coef, root, names, dispersion)}

        return self.by_group(errors, 8 * self.problem.size ** (2 if self.coupled else 1))["errors"]

    def _joint_covariance(self, kind: str, root: np.ndarray) -> np.ndarray:
        dispersion = self._likeliest_dispersion()
        found = joint.covariance(
            self.task, self.coef, root, self.coupled, dispersion, kind, self.problem.n_clusters
        )
        return found * self._cluster_factor(self.count_clusters()) if kind == "cluster" else found

    def _cluster_factor(self, seen: np.ndarray) -> np.ndarray:
        """G/(G − 1), and NaN where separation has left fewer than two clusters."""
        if ((seen < 2) & ~self.limiting).any():
            raise ValueError(
                "Cluster errors need at least two clusters, but all the rows are in one."
            )
        return (seen / np.where(seen < 2, np.nan, seen - 1))[:, None, None]

    def count_clusters(self) -> np.ndarray:
        """G: how many clusters have any weight in each fit, on rows that are not set aside."""
        count = 1 << self.problem.n_clusters.bit_length()

        def seen(some: Training) -> Arrays:
            weights = np.asarray(
                some.task.total(_cluster_weights, some.coef, some.limit, count=count)
            )
            return {"seen": (weights > 0).sum(axis=1)}

        return self.by_group(seen, count)["seen"]

    def _cluster_meat(self, root: np.ndarray) -> np.ndarray:
        """Whitened, and with the factor G/(G − 1)."""
        n_clusters = self.problem.n_clusters
        count = min(1 << n_clusters.bit_length(), max(CLUSTER_NUMBERS // self.coef.size, 1))
        meat, seen = np.zeros(root.shape), np.zeros(len(root))
        for first in range(0, n_clusters, count):
            sums = self.task.total(
                statistics.cluster_scores, self.coef, np.full(len(root), first), count=count
            )
            white = np.asarray(sums["scores"]) @ root.mT
            meat, seen = (
                meat + white.mT @ white,
                seen + (np.asarray(sums["weight"]) > 0).sum(axis=1),
            )
        return meat * self._cluster_factor(seen if self.limit is None else self.count_clusters())

    def with_clusters(self, codes: np.ndarray) -> Self:
        source = self.problem.source
        if not isinstance(source, Memory) or source.layout.devices.across_hosts:
            raise ValueError("For files, and across hosts, give clusters= to the fit itself.")
        with jax.enable_x64(True):
            source = source.having("clusters", codes)
        return replace(
            self, problem=replace(self.problem, source=source, n_clusters=int(codes.max()) + 1)
        )
