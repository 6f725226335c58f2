"""Newton's method driven from the host, a pass at a time, through a plan's stages of ever better
curvature.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxglm.fitting.models import Modeller, Relay, running
from jaxglm.fitting.monitor import Arrays, Monitor
from jaxglm.fitting.plan import Plan, Stage
from jaxglm.fitting.problem import Task
from jaxglm.objective import passes
from jaxglm.objective.sources import Memory, Source
from jaxglm.objective.stream import Stream
from jaxglm.penalty import Penalty
from jaxglm.solvers import newton
from jaxglm.solvers.compiled import MEMORY
from jaxglm.solvers.curvature import DiagonalModel, SharedModel
from jaxglm.solvers.status import Status

CONVERGED = Status.CONVERGED.code
RARE_ROWS = 10
WARM_UP_TOL = 0.01
ROUGH_LIMIT = 1e-5  # a float32 Gram matrix says nothing of eigenvalues below this


def _too_slow(trail: list[np.ndarray], lanes: np.ndarray, passes: float) -> bool:
    """Whether, at the recent pace, more than so many passes remain.

    `trail` holds the log distance to go at each.
    """
    if len(trail) < max(5, passes / 2):
        return False
    back = len(trail) // 2
    with np.errstate(invalid="ignore"):
        hopeful = trail[-1] * back <= (trail[-1 - back] - trail[-1]) * passes
    return len(trail) > 4 * passes or not hopeful[lanes].all()


def _unbounded(
    state: newton.State, initial: DiagonalModel, last: DiagonalModel, penalty: Penalty
) -> newton.State:
    """Without a Hessian, separation shows as a column whose curvature has vanished while its slope
    has not.
    """
    before, after = (
        np.asarray(model.spread).reshape(state.coef.shape) for model in (initial, last)
    )
    # The curvatures are those of centred columns, so the slopes must be too.
    slope = np.asarray(state.gradient).reshape(np.shape(last.center))
    slope = (slope - np.asarray(last.center) * slope[:, :1]).reshape(state.coef.shape)
    running_off = penalty.unpenalised & (after < 1e-4 * before) & (np.abs(slope) > 0.1 * after)
    found = running_off.any(axis=1)
    step = np.where(found[:, None], running_off * -np.sign(slope), state.step)
    return state._replace(
        step=step, status=np.where(found, np.int32(Status.SEPARATION.code), state.status)
    )


@dataclass
class Descent:
    modeller: Modeller
    plan: Plan
    ceiling: float = np.inf  # a first value above this means that the start is worse than none
    latest: Any = None  # the last model

    def __post_init__(self) -> None:
        self.task, self.penalty, self.null = (
            self.modeller.task,
            self.modeller.penalty,
            self.modeller.null,
        )

    def _trusts(self, stage: Stage, model: Any) -> bool:
        """A sample or float32 may see a dependence that is not there, and only the full Hessian
        sees one as R does.
        """
        if stage is self.plan.stages[-1] or stage.model == "diagonal":
            return True
        model = model.columns.value if isinstance(model, SharedModel) else model
        sound = (np.asarray(model.conditioning) > ROUGH_LIMIT * stage.rough).all()
        return bool(sound and not np.asarray(model.aliased).any())

    def _is_stale(self, stage: Stage, state: newton.State, count: int) -> bool:
        if count == 0:
            return True
        if stage.exact:
            # Once Newton's steps shrink quickly, the last Hessian is nearly as good as a new one.
            lanes, bar = running(state), 0.05 if self.plan.thrifty else 1e-3
            near = (np.asarray(state.decrement) < bar**2 * np.asarray(state.dispersion))[
                lanes
            ].all()
            known = count > 1 or near or self.task.lanes.likelihood.value.quadratic
            quick = known and (np.asarray(state.contraction)[lanes] < bar).all()
            return not quick or bool(np.asarray(state.expected)[lanes].any())
        doubling = not (count + 2) & (count + 1)  # passes 2, 6, 14, 30, …
        if stage.model == "dense" or stage.warms_up or not doubling or count == 6:
            return False
        # An early refresh pays where it is cheap beside a pass: a diagonal, or one Gram matrix for
        # a whole cold batch.
        return (
            count > 2
            or stage.model == "diagonal"
            or (self.task.points.size > 1 and not self.modeller.warm)
        )

    def _needs_last_look(self, stage: Stage, made_at: Any, trial: Any) -> bool:
        """Whether the model is too old to end the stage."""
        if stage.exact or stage.warms_up or stage.model == "shared":
            return False
        if stage.model == "diagonal":
            return not self.penalty.ridge[:, 1:].all()
        return not (
            self.plan.stages[0].warms_up and self.modeller.still_holds(stage, made_at, trial)
        )

    def _may_be_separated(self, state: newton.State) -> bool:
        step = np.where(np.abs(np.asarray(state.step)) > 1e-3, state.step, 0)
        return bool(newton.drifts(np.asarray(state.coef), step, self.penalty).any())

    def run_stage(self, stage: Stage, state: newton.State, tol: Any) -> newton.State:
        if stage.exact and not self.penalty.smooth:
            state = state._replace(secants=None)
        modeller, max_iter, count, redo = self.modeller, self.plan.max_iter, 0, False
        models: list[Any] = []  # the first and the latest
        made_at = state.trial
        trail: list[np.ndarray] = []
        while (lanes := running(state)).any() and not _too_slow(trail, lanes, stage.passes):
            rebuild = redo or self._is_stale(stage, state, count)
            sums = modeller.sums(stage, state, rebuild)
            if rebuild:
                values, ceiling, self.ceiling = (
                    np.asarray(sums["loss"]) / np.asarray(sums["weight"]),
                    self.ceiling,
                    np.inf,
                )
                if ceiling < np.inf and not values[0] <= ceiling:
                    state = self._init(self.null.coef)
                    continue
                if not models or np.isfinite(values[lanes]).any():
                    models[1:], made_at = (
                        [modeller.model(stage, state, sums, count == 0)],
                        state.trial,
                    )
                    if not self._trusts(stage, models[-1]) and np.isfinite(values).all():
                        break
            new = modeller.step(stage, state, sums, models[-1], tol, max_iter, rebuild)
            stopping = (np.asarray(new.status)[lanes] == CONVERGED).any()
            if stopping and not rebuild and self._needs_last_look(stage, made_at, state.trial):
                models[1:] = [modeller.model(stage, state, sums, False)]
                if not self._trusts(stage, models[-1]):
                    break
                new = modeller.step(
                    stage, state, sums, models[-1], 3 * tol, max_iter, True
                )  # a sample has noise
            if (
                stopping
                and stage.sampled
                and stage.model == "dense"
                and self._may_be_separated(new)
            ):
                break  # only the full Hessian can tell
            # A model that was made at a rejected trial is of no use.
            redo = rebuild and bool(np.asarray(new.rejections)[lanes].any())
            state, count = new, count + 1
            with np.errstate(all="ignore"):
                trail.append(
                    np.log(np.asarray(state.decrement) / np.asarray(state.dispersion) / tol**2)
                )
        self.latest = models[-1] if models else None
        state = self.task.source.layout.devices.fetch(state)
        return (
            _unbounded(state, models[0], models[-1], self.penalty)
            if stage.model == "diagonal" and models
            else state
        )

    def _feasible(self, coef: np.ndarray) -> np.ndarray:
        return (
            coef
            if self.penalty.lower is None
            else np.clip(coef, self.penalty.lower, self.penalty.upper)
        )

    def _init(self, coef: np.ndarray) -> newton.State:
        return newton.init(self._feasible(coef), MEMORY, self.plan.history)

    def _restart(
        self, state: newton.State, lanes: np.ndarray, from_null: np.ndarray
    ) -> newton.State:
        return newton.restart(
            state, lanes, np.where(from_null[:, None], self._feasible(self.null.coef), state.coef)
        )

    def _piloted(self, start: np.ndarray, sample: Source) -> np.ndarray:
        """A start from a quick fit to the sample, which stops well within its own noise."""
        stage = Stage("dense", 2, rough=self.plan.stages[0].rough)
        plan = self.plan._replace(
            stages=(stage,), thrifty=False, max_iter=5, history=self.plan.history or 1
        )
        pilot = Descent(replace(self.modeller, task=self.task._replace(source=sample)), plan)
        state = pilot.run_stage(stage, pilot._init(start), (start.shape[1] / sample.n_rows) ** 0.5)
        at_null = float(state.history[0, 0])
        self.ceiling = at_null + abs(at_null) / 2 if np.isfinite(at_null) else np.inf
        if pilot.latest is None:
            return start
        # A sample knows little of a column that only a few of its rows have: neither its effect nor
        # its curvature.
        diagonal = np.diagonal(np.asarray(pilot.latest.matrix), axis1=1, axis2=2)
        rare = (
            diagonal * sample.n_rows
            < RARE_ROWS * np.asarray(pilot.latest.stiffness) / self.modeller.classes
        )
        if rare.any():
            self.plan = self.plan._replace(
                stages=tuple(stage for stage in self.plan.stages if not stage.sampled)
            )
        return np.where(rare, start, state.coef)

    def run(self, start: np.ndarray) -> Arrays:
        cold, sample = np.isnan(start[:, :1]), self.modeller.sample
        start = self._feasible(np.where(cold, self.null.coef, start))
        if self.plan.pilot and sample is not None and cold.all() and not self.null.on_edge.any():
            start = self._piloted(start, sample)
        state, stages = self._init(start), self.plan.stages
        tol = self.plan.tol * np.where(self.task.points.fold < 0, 1, self.plan.fold_slack)
        for stage, following in zip(stages, (*stages[1:], None), strict=True):
            # A stage that Newton's method will follow stops short, where separation is still plain
            # to see.
            ending = np.maximum(tol, 1e-5) if following and following.confirms else tol
            state = self.run_stage(
                stage, state, np.maximum(tol, WARM_UP_TOL) if stage.warms_up else ending
            )
            if stage.confirms and (again := state.aliased.any(axis=1)).any():
                # So far out, a separated column looks aliased. From the start it does not.
                state = self.run_stage(stage, self._restart(state, again, again), ending)
            if following:
                settled = [Status.MAX_ITER.code, Status.INVALID_START.code]
                settled += [CONVERGED] * (not following.confirms and not stage.warms_up)
                settled += [Status.SEPARATION.code, Status.BOUNDARY.code] * stage.exact
                if not (again := ~np.isin(state.status, settled)).any():
                    break
                state = self._restart(state, again, state.status == Status.SEPARATION.code)
        if stage.model == "shared" and self.penalty.unpenalised[:, self.modeller.classes :].any():
            # A shared Gram matrix cannot see that one fit's or one class's curvature has vanished.
            initial, last = map(self.modeller.diagonal, (self.null.coef, state.coef))
            state = _unbounded(state, initial, last, self.penalty)
        return newton.outcome(state, self.null)


def descend(
    task: Task,
    penalty: Penalty,
    start: np.ndarray,
    plan: Plan,
    monitor: Monitor,
    name: str,
    relay: Relay,
) -> Arrays:
    source, first, yes = task.source, plan.stages[0], np.ones(len(start), bool)
    sample = source.sample(plan.sample) if plan.sample else None
    if (
        isinstance(source, Memory)
        and isinstance(sample, Memory)
        and first.model == "dense"
        and first.sampled
    ):
        sample.compile_ahead(
            passes.sums,
            task.lanes,
            start,
            yes,
            curvature="dense",
            rough=first.rough,
            convex=not penalty.smooth,
        )
        source.compile_ahead(passes.sums, task.lanes, start, yes)
    width = start.shape[1] // int(np.prod(task.lanes.likelihood.value.shape))
    # A stream's sample gives a good enough start, unless it has missed every one of some rare
    # response.
    null = (
        task._replace(source=source.sample(2**16)).null(width)
        if isinstance(source, Stream)
        else None
    )
    null = task.null(width) if null is None or null.on_edge.any() or not null.weight.all() else null
    warm = not np.isnan(start).any()
    return Descent(Modeller(task, penalty, null, monitor, name, sample, relay, warm), plan).run(
        start
    )
