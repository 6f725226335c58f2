"""How to reach the optimum fastest, for a given shape and device.

Costs are rough nanoseconds on two CPU cores. They choose among methods that all give the same answer.
"""

from typing import NamedTuple

import numpy as np

from jaxglm.design.placement import bucket
from jaxglm.fitting.problem import Points, Problem
from jaxglm.objective.sources import Memory
from jaxglm.solvers.compiled import LARGEST_HESSIAN

LARGEST_MATRIX = 8192  # coefficients, above which no p × p matrix is formed
ACCELERATOR_SPEEDUP = 100
SHORT_PASS = 3e6  # a loop of passes this quick is compiled whole; a longer one can afford the host's attention


class Stage(NamedTuple):
    """One kind of curvature. A stage that fails or runs out of passes hands its lanes to the next."""

    model: str  # "dense", "shared" or "diagonal"
    passes: float = np.inf
    sampled: bool = False
    rough: bool = False  # the Gram matrix is float32
    refresh: tuple[int, ...] = (0, 2, 6, 14, 30, 62, 126, 254, 510)  # passes on which a stale model is rebuilt
    confirms: bool = False  # it looks again at lanes that have converged

    @property
    def exact(self) -> bool:
        return self.model == "dense" and not self.sampled


class Plan(NamedTuple):
    """No stages means one compiled loop of Newton steps."""

    stages: tuple[Stage, ...]
    width: int
    tol: float
    sample: int = 0  # rows, for sampled curvature and for a pilot fit
    pilot: bool = False
    screens: bool = False  # solve on a working set of columns


def choose(problem: Problem, points: Points, count: int, screen: bool = True) -> Plan:
    """The plan for points that are alike in their kind of penalty, out of a batch of `count`."""
    source, options, size, classes = problem.source, problem.options, problem.size, problem.classes
    columns, n, d, k = size // classes, source.n_rows, source.shape.n_dense + 1, source.shape.entries_per_row
    devices, in_memory = source.layout.devices, isinstance(source, Memory)
    k = max(devices.gather(k))
    lasso, penalised = (points.alpha * points.l1_ratio).any(), points.alpha.all() and problem.terms.factor[1:].all()
    smooth = not lasso and problem.terms.lower is None
    single = problem.dtype == np.float32

    speed = 1 if devices.on_cpu else ACCELERATOR_SPEEDUP
    gradient = (0.2 * d + 0.03 * d * classes + (1.2 * k + 4) * classes) / speed
    gram = (0.015 * d**2 + min(0.6 * k**2, 0.015 * columns**2) + 0.5 * k * d) / speed
    hessian, factor = classes**2 * gram, 0.015 * size**3 / speed + (0 if smooth else 100 * size**2 / speed)
    newton = n * (gradient + hessian) + factor

    def plan(stages: list[Stage], width: int, tol: float, **more: int) -> Plan:
        tol = max(tol, 1e-5) if single else tol
        return Plan(tuple(stages), width, tol if options.tol is None else options.tol, **more)  # type: ignore[arg-type]

    matrices = size**2 * 8
    whole = isinstance(source, Memory) and len(source.pieces) == 1 and not devices.across_hosts
    if (
        screen
        and lasso
        and whole
        and source.data is not None
        and problem.members is None
        and columns > min(max(n, 256), 1024)
    ):
        return plan([], problem.width(count, 40 * size, 8), 1e-5, screens=True)
    apart = count == 1 or problem.members is not None or options.solver == "newton"
    cheap = newton <= SHORT_PASS and (apart or hessian <= 2 * gradient or newton * count <= 10 * SHORT_PASS)
    if whole and cheap and size <= LARGEST_HESSIAN and options.solver != "lbfgs":
        return plan([], problem.width(count, matrices, int(np.clip(20 * SHORT_PASS / newton, 8, 256))), 1e-8)

    if options.solver == "newton" and size > LARGEST_MATRIX:
        raise ValueError(
            f"solver='newton' forms a {size} × {size} matrix, and its limit is {LARGEST_MATRIX}. Use solver='auto'."
        )
    exact = [Stage("dense")] if size <= (LARGEST_MATRIX if smooth else LARGEST_HESSIAN) else []
    quick = newton < 100 * n * gradient + 1e9
    sample = bucket(int(max(np.clip(2.5 * n * gradient / (gram / 2), 10 * columns, 300 * columns), n / 64) / 1.5))
    sampled = 5 * sample <= n and problem.members is None and gram > gradient / 2

    # Only a full Hessian reveals aliasing and separation, so an unpenalised fit ends on one where it can.
    last = [stage._replace(confirms=not penalised and smooth) for stage in exact if quick or not penalised]
    if options.solver == "lbfgs" or (
        options.solver == "auto" and ((k and columns > 1024 and penalised) or (not exact and columns > LARGEST_HESSIAN))
    ):
        last = [stage._replace(confirms=not penalised) for stage in last if quick]
        return plan([Stage("diagonal", 1000 if last else np.inf), *last], problem.width(count, 60 * size, 32), 1e-7)
    if options.solver == "auto" and (not exact or (not apart and hessian > gradient) or (classes > 1 and size > 300)):
        shared = Stage("shared", (40 if classes == 1 else 300) if last else np.inf, sampled, rough=not single)
        last = [stage for stage in last if quick or size <= LARGEST_HESSIAN]
        stages = [shared._replace(passes=shared.passes if last else np.inf), *last]
        stages[1:1] = [] if last else [shared._replace(rough=False, sampled=False, passes=np.inf)]
        return plan(stages, problem.width(count, 60 * size, 32), 1e-6 if count == 1 else 1e-5, sample=sample * sampled)

    stages = exact
    pilot = count == 1 and problem.members is None and 16 * sample <= n and sample * hessian < n * gradient
    if options.solver == "auto" and smooth and not single and d > 16:
        stages = [Stage("dense", rough=True), *stages]
    if options.solver == "auto" and sampled and count == 1 and (in_memory or hessian > 10 * gradient):
        budget = min(8 + 2 * hessian / gradient, 40)
        stages = [Stage("dense", budget, True, smooth and not single, (0,)), *stages]
    tol = 1e-7 if pilot or not stages[0].sampled else 1e-6
    return plan(
        stages, problem.width(count, matrices, 32), tol, sample=sample * (pilot or stages[0].sampled), pilot=pilot
    )
