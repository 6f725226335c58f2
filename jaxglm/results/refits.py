"""Inference by fitting again, as one batch: the bootstrap and profile intervals."""

from dataclasses import replace

import jax
import numpy as np

from jaxglm.errors import ConvergenceWarning, warn
from jaxglm.fitting.batch import solve_points
from jaxglm.fitting.problem import Members
from jaxglm.fitting.run import fit_points
from jaxglm.inputs.options import Options, check_setting
from jaxglm.objective.sources import Memory
from jaxglm.results.inference import quantile
from jaxglm.results.record import Record
from jaxglm.solvers.status import Status


def bootstrap(record: Record, n: int, seed: int, clusters: object) -> np.ndarray:
    """The coefficients of `n` resamples of the observations, or of whole clusters.

    A draw is a set of weights.
    """
    n, seed = check_setting("n", n), check_setting("seed", seed)
    rows = record.rows("The bootstrap") if clusters is None else record.clustered(clusters)
    problem, source = rows.problem, rows.problem.source
    if not isinstance(source, Memory) or source.layout.devices.across_hosts:
        raise ValueError(
            "The bootstrap needs the rows in one process's memory. "
            "Use HC or cluster errors instead."
        )
    own = {} if problem.members is None else problem.members.columns(rows.points.member)
    weights, repeats, units = (source.column(name) for name in ("weights", "repeats", "clusters"))
    weights = (
        own["weights"][0]
        if "weights" in own
        else np.ones(source.n_rows)
        if weights is None
        else weights
    )
    live = np.flatnonzero(weights > 0)
    pool = live if units is None else np.unique(units[live])

    def multiples(draw: int) -> np.ndarray:
        rng = np.random.default_rng([seed, draw])
        if units is None and repeats is not None:
            counts = repeats * (weights > 0).astype(float)
            return rng.multinomial(round(counts.sum()), counts / counts.sum()) / np.where(
                counts > 0, counts, 1
            )
        drawn = np.bincount(
            pool[rng.integers(len(pool), size=len(pool))],
            minlength=max(len(weights), problem.n_clusters),
        )
        return drawn[: len(weights)] if units is None else drawn[units]

    def columns(draws: np.ndarray) -> dict[str, np.ndarray]:
        times = np.stack([multiples(draw) for draw in draws])
        same = {
            name: np.broadcast_to(values, (len(draws), *values.shape[1:]))
            for name, values in own.items()
        }
        return (
            same
            | {"weights": times * weights}
            | ({"repeats": times * (1 if repeats is None else repeats)} if record.estimated else {})
        )

    copies = np.zeros(n, int)
    basis = problem.members and jax.tree.map(
        lambda values: values[rows.points.member[copies]], problem.members.basis
    )
    options = replace(problem.options, validation=None, patience=None)
    problem = replace(
        problem,
        members=Members(columns, basis),
        options=options,
        validation=None,
        replicas=(),
        n_obs=record.values["n_obs"][0],
    )
    points = rows.points.take(copies)._replace(member=np.arange(n))
    points = points._replace(
        params={name: v for name, v in points.params.items() if name not in record.estimated}
    )
    with jax.enable_x64(True):
        source.check_unchanged()
        start = rows.coef[copies] if record.converged[0] and not options.trains else None
        draws = Record.of(problem, *fit_points(problem, points, start), None, None, [], bare=True)
    failed = np.array(
        [Status.from_code(code).advice is not None for code in draws.values["status"]]
    )
    if failed.any():
        warn(
            f"{failed.sum()} of {n} bootstrap draws did not converge, and their rows are NaN.",
            ConvergenceWarning,
        )
    return np.where(failed, np.nan, draws.values["coef"].T).T


def profile_intervals(record: Record, level: float) -> np.ndarray:
    """Where each coefficient's profile deviance has risen by the chi-squared quantile, as
    (coefficients, 2).

    Tilting the objective along a coefficient moves the optimum along its profile, so each end is an
    ordinary fit.
    """
    errors, rows = (
        record.covariance("model", None, diagonal=True)[0],
        record.rows("A profile interval"),
    )
    problem, dispersion = (
        replace(rows.problem, options=Options(), replicas=()),
        record.error_scale[0],
    )
    free = np.flatnonzero(errors > 0)
    target = quantile(record.df_resid if record.few_samples else None, level)[0]
    intervals = np.repeat(record.values["coef"].reshape(-1, 1), 2, axis=1)
    intervals[np.isnan(errors)] = np.nan
    if not len(free):
        return intervals
    # Every refit of a separated model is separated too, and from so far out it would look aliased.
    limiting = record.limiting[0]
    expected = (Status.SEPARATION if limiting else Status.CONVERGED).code
    which, copies = np.repeat(free, 2), np.zeros(2 * len(free), int)
    identity = np.eye(problem.size).reshape(problem.size, -1, problem.classes)
    to_user = (
        jax.tree.map(np.ravel, problem.basis(rows.points))
        .to_user(identity)
        .reshape(problem.size, -1)
        .T
    )
    contrasts = to_user[which]
    if rows.flat.any():
        # A coefficient of a class is its difference from the reference class.
        reference = np.flatnonzero(np.abs(rows.flat[0]) > 1e-3)[0]
        shares = rows.flat[0][which % problem.classes] / rows.flat[0][reference]
        contrasts = (
            contrasts - shares[:, None] * to_user[which - which % problem.classes + reference]
        )
    unit = (np.tile([-1, 1], len(free)) * dispersion / errors[which] / rows.weight[0])[
        :, None
    ] * contrasts

    strength, coef = np.full(len(which), target), rows.coef[copies]
    low, high, previous = (
        np.zeros(len(which)),
        np.full(len(which), np.inf),
        np.zeros((2, len(which))),
    )
    lanes, tolerance = np.arange(len(which)), np.finfo(problem.dtype).eps ** 0.5 * 10
    with jax.enable_x64(True):
        problem.source.check_unchanged()
        start = np.where(limiting, np.nan, rows.coef)
        base = solve_points(problem, rows.points, start, len(which))["loss"][0]
        for _ in range(60):
            points = rows.points.take(copies[lanes])._replace(
                tilt=strength[lanes, None] * unit[lanes]
            )
            found = solve_points(
                problem, points, np.where(limiting, np.nan, coef[lanes]), len(which)
            )
            good, now = found["status"] == expected, strength[lanes]
            reach = np.where(
                good, np.sqrt(np.maximum(2 * (found["loss"] - base) / dispersion, 0)), np.inf
            )
            coef[lanes[good]] = found["coef"][good]
            low[lanes], high[lanes] = (
                np.where(reach < target, now, low[lanes]),
                np.where(reach < target, high[lanes], now),
            )
            with np.errstate(all="ignore"):
                secant = now + (target - reach) * (now - previous[0, lanes]) / (
                    reach - previous[1, lanes]
                )
            between = np.where(np.isinf(high[lanes]), 2 * now, (low[lanes] + high[lanes]) / 2)
            strength[lanes] = np.where(
                (secant > low[lanes]) & (secant < high[lanes]), secant, between
            )
            previous[:, lanes[good]] = now[good], reach[good]
            if not len(lanes := lanes[~(np.abs(reach - target) < tolerance)]):
                break
    ends = (coef * contrasts).sum(axis=1)
    if len(lanes):
        ends[lanes] = np.nan
        warn(
            f"{len(lanes)} ends of profile intervals could not be found, and are NaN.",
            ConvergenceWarning,
        )
    intervals[free] = ends.reshape(-1, 2)
    return intervals
