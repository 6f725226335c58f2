"""How to reach the optimum fastest, for a given shape and device.

Every plan gives the same answer.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxglm.design.matrix import MANY_LEVELS
from jaxglm.design.placement import RUN_ROWS, bucket
from jaxglm.fitting.problem import Points, Problem
from jaxglm.objective.sources import Memory
from jaxglm.solvers.compiled import LARGEST_HESSIAN

LARGEST_MATRIX = 8192  # coefficients, above which no p × p matrix is formed
MAX_ITER, MAX_INEXACT_ITER = 100, 2000
HISTORY = 128  # of a single fit. A batch keeps none
ACCELERATOR_SPEEDUP = 100
# A loop of short passes is compiled whole; longer ones can afford the host's attention.
SHORT_PASS = 3e6  # nanoseconds


class Stage(NamedTuple):
    """One kind of curvature. A stage that fails, or is too slow, hands its lanes to the next."""

    model: str  # "dense", "arrow", "shared" or "diagonal"
    passes: float = np.inf  # what the next stage would cost, in gradient passes
    sampled: bool = False
    rough: bool = False  # the Gram matrix is float32
    single: bool = (
        False  # so are the products with X, wherever the tolerance is far above their rounding
    )
    whitened: bool = False  # the Hessian's root is refined on the rows
    warms_up: bool = False  # it only brings the next stage's start near the optimum
    confirms: bool = False  # it looks again at lanes that have converged

    @property
    def exact(self) -> bool:
        return self.model in ("dense", "arrow") and not self.sampled


class Plan(NamedTuple):
    """No stages means one compiled loop of Newton steps."""

    stages: tuple[Stage, ...]
    width: int
    tol: float
    max_iter: int
    history: int  # iterations whose objective is kept
    sample: int = 0  # rows, for sampled curvature and for a pilot fit
    pilot: bool = False
    screens: bool = False  # solve on a working set of columns
    products: bool = (
        False  # before any stage, a compiled loop that multiplies by the Hessian without forming it
    )
    thrifty: bool = False  # a Hessian costs several passes, so it is kept for longer
    fold_slack: float = 1  # times the tolerance, for fits that give only a held-out score


class Costs(NamedTuple):
    """Rough nanoseconds for one fit, on two CPU cores or on an accelerator."""

    gradient: float  # a pass
    gram: float  # XᵀWX with one weight a row
    hessian: float
    factor: float

    @classmethod
    def of(cls, problem: Problem, smooth: bool) -> "Costs":
        source, classes, size = problem.source, problem.classes, problem.size
        dense, entries = (
            source.shape.n_dense + 1,
            max(source.layout.devices.gather(source.shape.entries_per_row)),
        )
        speed = 1 if source.layout.devices.on_cpu else ACCELERATOR_SPEEDUP
        gradient = 0.2 * dense + (0.03 * dense + 1.2 * entries + 4) * classes
        gram = (
            0.015 * dense**2
            + min(0.6 * entries**2, 0.015 * (size / classes) ** 2)
            + 0.5 * entries * dense
        )
        factor = 0.015 * size**3 + (0 if smooth else 100 * size**2)
        rows = source.n_rows / speed
        return cls(rows * gradient, rows * gram, rows * gram * classes**2, factor / speed)

    @property
    def newton(self) -> float:
        return self.gradient + self.hessian + self.factor


@dataclass
class _Planner:
    problem: Problem
    points: Points
    count: int

    def __post_init__(self) -> None:
        problem, points, source = self.problem, self.points, self.problem.source
        self.size, self.columns, self.n_rows = (
            problem.size,
            problem.size // problem.classes,
            source.n_rows,
        )
        self.lasso = bool((points.alpha * points.l1_ratio).any())
        self.penalised = bool(
            points.alpha.all() and problem.terms.factor[problem.schema.intercept :].all()
        )
        self.smooth = not self.lasso and problem.terms.lower is None
        self.rough = problem.dtype == np.float64
        self.costs = Costs.of(problem, self.smooth)
        self.one_piece = isinstance(source, Memory) and len(source.layout.devices.all) == 1
        self.exact = (
            [Stage("dense")]
            if self.size <= (LARGEST_MATRIX if self.smooth else LARGEST_HESSIAN)
            else []
        )

    def _plan(
        self, stages: list[Stage], numbers: float, most: int, tol: float, **more: bool | int
    ) -> Plan:
        """`numbers` is what a lane holds in memory, and `most` the lanes that a CPU runs side by
        side.
        """
        options, limit = (
            self.problem.options,
            MAX_ITER if all(stage.exact for stage in stages) else MAX_INEXACT_ITER,
        )
        tol = max(tol, 0 if self.rough else 1e-5) if options.tol is None else options.tol
        width, history = self.problem.width(self.count, numbers, most), HISTORY * (self.count == 1)
        plan = Plan(
            tuple(stages),
            width,
            tol,
            limit if options.max_iter is None else options.max_iter,
            history,
        )
        return plan._replace(**more)  # type: ignore[arg-type]

    @property
    def _tol(self) -> float:
        """For methods that gain a digit or so a pass.

        More digits than any statistic needs are bought only if cheap.
        """
        work = self.costs.gradient * max(self.count / 8, 1)
        if work < 1e7 and self.costs.hessian * (self.count == 1) < 1e7:
            return 1e-8 if work < 1e6 else 1e-7
        return (
            min(2e-7 * self.size**0.5, 1e-5) if self.count == 1 else 1e-5
        )  # the error is spread over the coefficients

    @property
    def _sample(self) -> int:
        """Enough rows for a fair Hessian, which should cost about two passes; 0 if that is too
        many.
        """
        costs, n_rows = self.costs, self.n_rows
        rows = np.clip(
            5 * n_rows * costs.gradient / costs.gram, 10 * self.columns, 300 * self.columns
        )
        rows = bucket(int(max(rows / 1.5, n_rows / 64, 3000)))
        return rows if 5 * rows <= n_rows and self.problem.members is None else 0

    @property
    def _handover(self) -> float:
        return 1 + 1.5 * self.costs.newton / self.costs.gradient

    def _last(self) -> list[Stage]:
        """Only a full Hessian shows all aliasing and separation, so an unpenalised fit ends on one
        where it can.
        """
        affordable = (
            self.costs.newton < 100 * self.costs.gradient + 3e9
            and min(self.count, 32) * self.size**2 <= 2**26
        )
        return [stage._replace(confirms=not self.penalised) for stage in self.exact if affordable]

    def choose(self, screen: bool) -> Plan:
        problem, solver, source = self.problem, self.problem.options.solver, self.problem.source
        if solver == "newton" and not self.exact:
            raise ValueError(
                f"solver='newton' cannot form a {self.size} × {self.size} matrix. "
                "Use solver='auto'."
            )
        if not (
            self.lasso and self.one_piece and problem.members is None and source.data is not None
        ):
            return self._on_all_columns()
        # With so few rows, multiplying by X and Xᵀ costs little more than multiplying by XᵀX.
        squat = self.n_rows <= 4 * source.shape.n_dense and bucket(self.n_rows) <= RUN_ROWS
        # The inner solves are then most of a large path's work. This leaves each objective within
        # about 1e-9.
        tol = 3e-4 if squat and self.count > 8 and self.n_rows * self.columns >= 1e6 else self._tol
        if screen and self.columns > np.clip(self.n_rows, 256, 1024):
            return self._plan([], 40 * self.size, 16, tol, screens=True)
        plan = self._on_all_columns()
        plan = (
            plan._replace(tol=max(plan.tol, tol))
            if plan.stages and problem.options.tol is None
            else plan
        )
        return plan._replace(products=not screen and squat and self.penalised and solver == "auto")

    def _on_all_columns(self) -> Plan:
        problem, costs, solver, source = (
            self.problem,
            self.costs,
            self.problem.options.solver,
            self.problem.source,
        )
        alone = self.count == 1 or problem.members is not None
        if solver == "lbfgs":
            return self._diagonal()
        few = (
            alone
            or solver == "newton"
            or costs.hessian <= 2 * costs.gradient
            or costs.newton * self.count <= 1e7
        )
        # One fit whose Hessian is most of its work gains from the host's threads and float32
        # sooner.
        short = SHORT_PASS / (
            4 if self.count == 1 and costs.hessian > 2 * costs.gradient and self.smooth else 1
        )
        if self.one_piece and few and costs.newton <= short and self.size <= LARGEST_HESSIAN:
            tol = 1e-8 if self.count <= 256 else 1e-7 if self.count <= 4096 else 1e-6
            return self._plan(
                [],
                8 * self.size**2,
                int(np.clip(20 * SHORT_PASS / costs.newton, 8, 256)),
                tol,
            )
        if solver == "newton":
            return self._newton([])
        if self._has_arrow:
            return self._newton(
                [Stage("arrow")], 8 * self.size * (self.size - source.shape.last_factor)
            )
        if (source.shape.indexed is not None and self.columns > 1024 and self.penalised) or (
            self.columns > LARGEST_HESSIAN and (self.penalised or not self.exact)
        ):
            return self._diagonal()
        if (
            not self.exact
            or (not alone and costs.hessian > costs.gradient)
            or (problem.classes > 1 and self.size > 300)
        ):
            return self._shared()
        stages = (
            [Stage("dense", rough=True)]
            if self.rough and self.smooth and source.shape.n_dense > 16
            else []
        )
        # A pass over files costs its reading, so it may as well bring a Hessian.
        worthwhile = costs.hessian > costs.gradient and isinstance(source, Memory)
        if self.count > 1 or not worthwhile or source.shape.n_dense <= 16:
            return self._newton(stages)
        sampled = Stage("dense", self._handover, sampled=True, rough=self.rough and self.smooth)
        rows = self._sample or self.n_rows
        if (
            self.smooth
            and problem.classes == 1
            and rows * costs.hessian > 10 * self.n_rows * costs.gradient
        ):
            # So costly a Hessian is formed once, after cheap steps have come near enough for it to
            # hold to the end.
            plan = self._newton([Stage("diagonal", 10, warms_up=True), sampled, *stages])
            return plan._replace(sample=self._wide_sample, pilot=False)
        # With too few rows for a sample, one Hessian of them all serves in its place.
        return self._newton(
            [sampled] * bool(self._sample or costs.hessian > 5 * costs.gradient) + stages
        )

    @property
    def _wide_sample(self) -> int:
        """The rows that best trade the Hessian's cost against passes, which each gain a factor of
        rows / columns.
        """
        rows = 4096 * np.ceil(self.columns * np.geomspace(4, 32, 12) / 4096)  # whole blocks
        work = (
            rows / self.n_rows * self.costs.hessian / 3
            + 16 / np.log(rows / self.columns) * self.costs.gradient
        )
        best = int(rows[work.argmin()])
        return best if work.min() < self.costs.hessian / 3 + 3 * self.costs.gradient else 0

    @property
    def _has_arrow(self) -> bool:
        """One categorical has most of the columns, and its diagonal block can be eliminated."""
        problem, levels = self.problem, self.problem.source.shape.last_factor
        rest = self.size - levels
        simple = self.smooth and problem.classes == 1 and not problem.source.layout.own_column
        return (
            simple
            and levels > max(rest, MANY_LEVELS)
            and 0 < rest <= LARGEST_HESSIAN
            and levels * rest <= 2**26
        )

    def _newton(self, stages: list[Stage], numbers: float | None = None) -> Plan:
        """These stages, and then the Hessian in full."""
        sample, costs, first = self._sample, self.costs, (stages + self.exact)[0]
        cheap = sample * costs.hessian < self.n_rows * costs.gradient and 16 * sample <= self.n_rows
        pilot = self.count == 1 and sample > 0 and cheap and first.model == "dense"
        stages = stages + self.exact
        thrifty = costs.hessian > 1.5 * costs.gradient and isinstance(self.problem.source, Memory)
        tol = 1e-7 if first.exact else self._tol
        return self._plan(
            stages,
            numbers or 8 * self.size**2,
            32,
            tol,
            sample=sample * (pilot or first.sampled),
            pilot=pilot,
            thrifty=thrifty,
        )

    def _diagonal(self) -> Plan:
        last = self._last()
        return self._plan(
            [Stage("diagonal", max(self._handover, 200) if last else np.inf), *last],
            60 * self.size,
            32,
            self._tol / 10,
        )

    def _shared(self) -> Plan:
        last = self._last()
        passes = self._handover * min(self.count, 4) if last else np.inf
        sample = self._sample if self.costs.gram > self.costs.gradient * self.count / 4 else 0
        # Unpenalised fits keep every digit of their deviance, since tests and profiles take
        # differences of it.
        loose = (
            self._tol >= 1e-5 and self.problem.options.tol is None and bool(self.points.alpha.all())
        )
        source = self.problem.source
        single = (
            self.rough
            and loose
            and self.count > 1
            and source.shape.n_dense > 16
            and source.layout.devices.on_cpu
        )
        first = Stage("shared", passes, bool(sample), self.rough, single)
        plan = self._plan(
            [first, *(last or [Stage("shared")])], 60 * self.size, 32, self._tol, sample=sample
        )
        return plan._replace(fold_slack=20 if self.problem.options.tol is None else 1)


def choose(problem: Problem, points: Points, count: int, screen: bool = True) -> Plan:
    """The plan for points that are alike in their kind of penalty, out of a batch of `count`."""
    return _Planner(problem, points, count).choose(screen)
