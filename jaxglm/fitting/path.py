"""The alphas of an "auto" path."""

from dataclasses import replace

import numpy as np

from jaxglm.fitting import screening
from jaxglm.fitting.parameters import unknown_parameters
from jaxglm.fitting.problem import Points, Problem
from jaxglm.fitting.run import fit_points
from jaxglm.objective import passes

RIDGE_SHARE = (
    1e-3  # no alpha zeroes a ridge slope, so its path starts where one with this much lasso would
)


def _penalised_at_zero(problem: Problem, point: Points) -> tuple[Points, np.ndarray]:
    """The fit in which every penalised slope is zero."""
    terms, point = problem.terms, point._replace(alpha=np.zeros(1), training={})
    free, columns = terms.factor == 0, len(terms.factor)
    if (
        free.sum() == problem.schema.intercept
        and "offset" not in problem.schema.given
        and not unknown_parameters(problem, point)
    ):
        return point, problem.task(point).null(columns).coef
    options = replace(problem.options, solver="auto", start=None, max_iter=None, tol=None)
    problem = replace(problem, options=options, replicas=())
    if problem.source.data is None or not free.any():
        lower, upper = (-np.inf, np.inf) if terms.lower is None else (terms.lower, terms.upper)
        terms = terms._replace(lower=np.where(free, lower, 0), upper=np.where(free, upper, 0))
        point, results = fit_points(replace(problem, terms=terms), point)
        return point, results["coef"]
    point, results = fit_points(screening.restricted(problem, np.flatnonzero(free)), point)
    coef = np.zeros((1, problem.size), problem.dtype)
    coef[:, np.repeat(free, problem.classes)] = results["coef"]
    return point, coef


def _lasso_top(problem: Problem, point: Points) -> float:
    """The least alpha at which a pure lasso zeroes every penalised slope."""
    point, coef = _penalised_at_zero(problem, point)
    sums = problem.task(point).total(passes.sums, coef, np.ones(1, bool))
    penalty = problem.penalty(point._replace(alpha=np.ones(1), l1_ratio=np.ones(1)))
    pull = np.asarray(screening.excess(penalty, coef, sums))[penalty.lasso > 0]
    if np.isnan(pull).any():
        problem.check_finite()
    if not len(pull) or not pull.max() > 0:
        raise ValueError(
            'alpha="auto" finds no penalised slope that would leave zero: y or the penalised '
            "columns are constant, or bounds hold the slopes. "
            "Give alphas."
        )
    return float(pull.max()) * (1 + np.finfo(problem.dtype).eps ** 0.5)


def automatic_alphas(problem: Problem, points: Points, places: np.ndarray) -> np.ndarray:
    """`points.alpha`, with log-spaced values wherever a point has a place on a path."""
    alpha, tops = points.alpha.copy(), {}
    depth = 1e-2 if problem.source.n_rows < len(problem.terms.factor) else 1e-4
    for k in np.flatnonzero(~np.isnan(places)):
        family = tuple(values[k] for values in points.params.values())
        if family not in tops:
            tops[family] = _lasso_top(problem, points.take([k]))
        # A ridge path begins far higher, so it must also run further to reach a nearly unpenalised
        # fit.
        share = max(points.l1_ratio[k], RIDGE_SHARE)
        alpha[k] = tops[family] / share * (depth * min(1, 10 * share)) ** places[k]
    return alpha
