"""Newton's method driven from the host, a pass at a time, through a plan's stages of ever better curvature."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from jaxglm.compiling import program
from jaxglm.fitting.monitor import Arrays, Monitor
from jaxglm.fitting.plan import Plan, Stage
from jaxglm.fitting.problem import Task
from jaxglm.objective import passes
from jaxglm.objective.lanes import Common, Lanes, full_precision, over_lanes
from jaxglm.objective.sources import Memory, Source
from jaxglm.objective.stream import Stream
from jaxglm.penalty import Penalty
from jaxglm.solvers import newton
from jaxglm.solvers.compiled import MEMORY
from jaxglm.solvers.curvature import ArrowModel, Columns, DenseModel, DiagonalModel, Model, SharedModel
from jaxglm.solvers.start import Null, null_model, pinned
from jaxglm.solvers.status import Status

RUNNING, CONVERGED = Status.RUNNING.code, Status.CONVERGED.code
FIRST_ORDER = ("weight", "loss", "spread", "gradient")
HISTORY = 128  # iterations of a single fit whose objective is kept
RARE_ROWS = 10
ROUGH_LIMIT = 1e-5  # a float32 Gram matrix says nothing of eigenvalues below this


@program(2, 3)
def _null(lanes: Lanes, survey: passes.Sums, width: int, intercept: bool) -> Null:
    def one(lane: Lanes, survey: passes.Sums) -> Null:
        return null_model(lane.likelihood.value.with_params(lane.params), survey, width, intercept)

    return over_lanes(one, len(lanes.fold), lanes, survey)


def null_of(task: Task, width: int, source: Source | None = None) -> Null:
    survey = (source or task.source).total(passes.survey, task.lanes)
    return jax.tree.map(np.asarray, _null(task.lanes, survey, width, task.source.layout.intercept, effort="none"))


@program(0)
def _mapped(function: Any, sums: passes.Sums, *args: Any) -> Any:
    return over_lanes(function, len(sums["weight"]), sums, *args)


def _update(sums: passes.Sums, state: newton.State, *rest: Any) -> newton.State:
    return newton.update(state, sums, *rest)


def _shared(sums: passes.Sums, penalty: Penalty, columns: Common) -> SharedModel:
    return SharedModel.build(sums, penalty, columns)._replace(columns=Common(None))


@program(2, 3)
def _columns(sums: passes.Sums, ridge: Any, smooth: bool, rough: bool) -> Columns:
    with full_precision():
        return Columns.build(jax.tree.map(lambda array: array[0], sums), ridge, smooth, rough)


def _running(state: newton.State) -> np.ndarray:
    return np.asarray(state.status) == RUNNING


def _too_slow(trail: list[np.ndarray], running: np.ndarray, passes: float) -> bool:
    """Whether, at the recent pace, more than so many passes remain. `trail` holds the log distance to go at each."""
    if len(trail) < max(5, passes / 2):
        return False
    back = len(trail) // 2
    with np.errstate(invalid="ignore"):
        hopeful = trail[-1] * back <= (trail[-1 - back] - trail[-1]) * passes
    return len(trail) > 4 * passes or not hopeful[running].all()


@dataclass
class Relay:
    """The shared Gram matrix that one group of a batch leaves for the next, and the arrays from which it was `made`.

    Those arrays are checkpointed with the group, so that a resumed batch makes the same matrix.
    """

    lent: Arrays = field(default_factory=dict)
    made: dict[tuple, Common] = field(default_factory=dict)


@dataclass
class Descent:
    task: Task
    penalty: Penalty
    null: Null
    plan: Plan
    max_iter: int
    monitor: Monitor
    name: str  # under which its passes are filed in a checkpoint
    sample: Source | None
    relay: Relay
    warm: bool  # the start is near the optimum, so the first curvature will last
    ceiling: float = np.inf  # a first value above this means that the start is worse than none
    latest: Any = None  # the last model

    def _each(self, value: Any) -> np.ndarray:
        return np.full(self.task.points.size, value)

    def _mapped(self, function: Any, *args: Any) -> Any:
        if self.penalty.smooth and self.null.coef.size <= 256:
            return _mapped(function, *args, effort="none")
        return _mapped(function, *args, effort="some" if self.task.points.size == 1 else "full")

    def _pass(self, source: Source, lanes: Lanes, coef: Any, expected: Any, **request: Any) -> passes.Sums:
        request |= {"convex": not self.penalty.smooth} if request else {}
        inputs = (coef, expected, request, source.n_rows)
        sums = self.monitor.recall(
            self.name, inputs, lambda _: source.total(passes.sums, lanes, coef, expected, **request)
        )
        self.monitor.advance(source is self.task.source, "pass")
        return sums

    def _request(self, stage: Stage, rebuild: bool) -> dict[str, Any]:
        """The curvature that a pass over all the rows should bring with its gradient."""
        if stage.model == "shared":
            return {"curvature": "stiffness"} if self.null.flat.shape[1] == 1 else {}
        return {"curvature": stage.model, "rough": stage.rough} if rebuild and not stage.sampled else {}

    def _model(self, stage: Stage, state: newton.State, sums: passes.Sums, first: bool) -> Model:
        """The stage's model at the trial, from `sums` and from any further pass that it needs."""
        lanes, yes = self.task.lanes, self._each(True)
        source = self.sample if stage.sampled and self.sample else self.task.source
        if stage.model == "shared":
            if not (first and self.warm and self.relay.lent):
                self.relay.lent = self._lender(state)
            if "stiffness" not in sums:
                # A K × K matrix for every row would cost K passes, and a few thousand rows give its mean.
                few = self.task.source.sample(max(6000, 20 * self.null.flat.shape[1]))
                sums = self._pass(few, lanes, state.trial, yes, curvature="stiffness")
            columns = self._shared_columns(stage, source)
            return self._mapped(_shared, sums, self.penalty, columns)._replace(columns=columns)
        if "stiffness" not in sums:
            sums = self._pass(source, lanes, state.trial, yes, curvature=stage.model, rough=stage.rough)
        if stage.model == "diagonal":
            return self._mapped(DiagonalModel.build, sums, self.penalty, self._each(source.layout.intercept))
        if stage.model == "arrow":
            order = np.append(np.arange(source.layout.intercept), source.layout.intercept + source.shape.positions)
            return self._mapped(
                ArrowModel.build, sums, self.penalty, np.tile(order, (len(yes), 1)), state.aliased, yes & first
            )
        held = pinned(self.null.flat, self.penalty.unpenalised)
        return self._mapped(DenseModel.build, sums, self.penalty, held, state.aliased, yes & first)

    def _lender(self, state: newton.State) -> Arrays:
        """One lane, from the middle of those still running, lends its weights to the Gram matrix that all share."""
        running = np.flatnonzero(_running(state))
        middle, classes = running[len(running) // 2 :][:1], self.null.flat.shape[1]
        params = {f"lent.{name}": values[middle] for name, values in self.task.lanes.params.items()}
        return params | {
            "lent_lane": middle,
            "lent_coef": np.asarray(state.trial)[middle],
            "lent_ridge": self.penalty.ridge[middle, ::classes],
        }

    def _shared_columns(self, stage: Stage, source: Source) -> Common:
        """At the lender's weights, on the rows of every fold."""
        lent, made = self.relay.lent, self.relay.made
        if (key := (stage, lent["lent_coef"].tobytes())) not in made:
            params = {name: lent[f"lent.{name}"] for name in self.task.lanes.params}
            lane = self.task.lanes._replace(params=params, fold=np.array([-1]))
            gram = self._pass(
                source.for_lane(lent["lent_lane"]),
                lane,
                lent["lent_coef"],
                np.ones(1, bool),
                curvature="columns",
                rough=stage.rough,
            )
            made.clear()
            made[key] = Common(_columns(gram, lent["lent_ridge"][0], self.penalty.smooth, stage.rough))
        return made[key]

    def _trusts(self, stage: Stage, model: Any) -> bool:
        """A sample or float32 may see a dependence that is not there, and only the full Hessian sees one as R does."""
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
            running, bar = _running(state), 0.05 if self.plan.thrifty else 1e-3
            near = (np.asarray(state.decrement) < bar**2 * np.asarray(state.dispersion))[running].all()
            known = count > 1 or near or self.task.lanes.likelihood.value.quadratic
            quick = known and (np.asarray(state.contraction)[running] < bar).all()
            return not quick or bool(np.asarray(state.expected)[running].any())
        doubling = not (count + 2) & (count + 1)  # passes 2, 6, 14, 30, …
        if stage.model == "dense" or not doubling or count == 6:
            return False
        # An early refresh pays where it is cheap beside a pass: a diagonal, or one Gram matrix for a whole cold batch.
        return count > 2 or stage.model == "diagonal" or (self.task.points.size > 1 and not self.warm)

    def _step(self, stage: Stage, state: newton.State, sums: passes.Sums, model: Model, tol: Any, fresh: bool) -> Any:
        limits = np.asarray(tol, self.null.coef.dtype), np.int32(self.max_iter)
        flags = stage.exact, fresh and stage.model in ("dense", "arrow")
        settings = newton.Settings(*map(self._each, limits + flags))
        return self._mapped(
            _update, {key: sums[key] for key in FIRST_ORDER}, state, model, self.penalty, self.null, settings
        )

    def run_stage(self, stage: Stage, state: newton.State, tol: Any) -> newton.State:
        if stage.exact and not self.penalty.smooth:
            state = state._replace(secants=None)
        models: list[Any] = []  # the first and the latest
        count, redo = 0, False
        trail: list[np.ndarray] = []
        while (running := _running(state)).any() and not _too_slow(trail, running, stage.passes):
            rebuild = redo or self._is_stale(stage, state, count)
            expected = state.expected if stage.exact else self._each(True)
            sums = self._pass(self.task.source, self.task.lanes, state.trial, expected, **self._request(stage, rebuild))
            values = np.asarray(sums["loss"]) / np.asarray(sums["weight"])
            if self.ceiling < np.inf and not values[0] <= self.ceiling:
                state, self.ceiling = newton.init(self._feasible(self.null.coef), MEMORY, HISTORY), np.inf
                continue
            self.ceiling = np.inf
            if rebuild and (not models or np.isfinite(values[running]).any()):
                models[1:] = [self._model(stage, state, sums, count == 0)]
                if not self._trusts(stage, models[-1]) and np.isfinite(values).all():
                    break
            new = self._step(stage, state, sums, models[-1], tol, rebuild)
            stopping = (np.asarray(new.status)[running] == CONVERGED).any()
            doubtful = stage.model == "dense" if self.penalty.ridge[:, 1:].all() else stage.model != "shared"
            if stopping and not rebuild and not stage.exact and doubtful:
                # Only curvature from this very point may end the fit. The slack allows for a sample's own noise.
                models[1:] = [self._model(stage, state, sums, False)]
                if not self._trusts(stage, models[-1]):
                    break
                new = self._step(stage, state, sums, models[-1], 3 * tol, True)
                step = np.where(np.abs(np.asarray(new.step)) > 1e-3, new.step, 0)
                if stage.sampled and newton.drifts(np.asarray(new.coef), step, self.penalty).any():
                    break  # this may be separation, which only the full Hessian can tell
            # A model that was made at a rejected trial is of no use.
            redo = rebuild and bool(np.asarray(new.rejections)[running].any())
            state, count = new, count + 1
            with np.errstate(all="ignore"):
                trail.append(np.log(np.asarray(state.decrement) / np.asarray(state.dispersion) / tol**2))
        self.latest = models[-1] if models else None
        return self._unbounded(state, models[0], models[-1]) if stage.model == "diagonal" and models else state

    def _unbounded(self, state: newton.State, initial: DiagonalModel, last: DiagonalModel) -> newton.State:
        """Without a Hessian, separation shows as a column whose curvature has vanished while its slope has not."""
        state = jax.tree.map(np.asarray, state)
        before, after = (np.asarray(model.spread).reshape(state.coef.shape) for model in (initial, last))
        running_off = self.penalty.unpenalised & (after < 1e-4 * before) & (np.abs(state.gradient) > 0.1 * after)
        found = running_off.any(axis=1)
        step = np.where(found[:, None], running_off * -np.sign(state.gradient), state.step)
        return state._replace(step=step, status=np.where(found, np.int32(Status.SEPARATION.code), state.status))

    def _feasible(self, coef: np.ndarray) -> np.ndarray:
        return coef if self.penalty.lower is None else np.clip(coef, self.penalty.lower, self.penalty.upper)

    def _piloted(self, start: np.ndarray, sample: Source) -> np.ndarray:
        """A start from a quick fit to the sample, which stops well within its own noise."""
        stage = Stage("dense", 2, rough=self.plan.stages[0].rough)
        pilot = replace(
            self,
            task=self.task._replace(source=sample),
            plan=self.plan._replace(stages=(stage,), thrifty=False),
            max_iter=5,
        )
        state = pilot.run_stage(stage, newton.init(start, MEMORY, HISTORY), (start.shape[1] / sample.n_rows) ** 0.5)
        at_null = float(np.asarray(state.history)[0, 0])
        self.ceiling = at_null + abs(at_null) / 2 if np.isfinite(at_null) else np.inf
        if pilot.latest is None:
            return start
        # A sample knows little of a column that only a few of its rows have: neither its effect nor its curvature.
        diagonal = np.diagonal(np.asarray(pilot.latest.matrix), axis1=1, axis2=2)
        rare = diagonal * sample.n_rows < RARE_ROWS * np.asarray(pilot.latest.stiffness) / self.null.flat.shape[1]
        if rare.any():
            self.plan = self.plan._replace(stages=tuple(stage for stage in self.plan.stages if not stage.sampled))
        return np.where(rare, start, state.coef)

    def run(self, start: np.ndarray) -> Arrays:
        cold = np.isnan(start[:, :1])
        start = self._feasible(np.where(cold, self.null.coef, start))
        if self.plan.pilot and self.sample is not None and cold.all() and not self.null.on_edge.any():
            start = self._piloted(start, self.sample)
        state, stages = newton.init(start, MEMORY, HISTORY if len(start) == 1 else 0), self.plan.stages
        tol = self.plan.tol * np.where(self.task.points.fold < 0, 1, self.plan.fold_slack)
        for stage, following in zip(stages, (*stages[1:], None), strict=True):
            # A stage that Newton's method will follow stops short, where separation is still plain to see.
            ending = np.maximum(tol, 1e-5) if following and following.confirms else tol
            state = jax.tree.map(np.asarray, self.run_stage(stage, state, ending))
            if stage.confirms and (again := state.aliased.any(axis=1)).any():
                # So far out, a separated column looks aliased. From the start it does not.
                state = jax.tree.map(np.asarray, self.run_stage(stage, self._restart(state, again, again), ending))
            if following:
                settled = [Status.MAX_ITER.code, Status.INVALID_START.code] + [CONVERGED] * (not following.confirms)
                settled += [Status.SEPARATION.code, Status.BOUNDARY.code] * stage.exact
                state = self._restart(state, ~np.isin(state.status, settled), state.status == Status.SEPARATION.code)
        return newton.outcome(state, self.null)

    def _restart(self, state: newton.State, lanes: np.ndarray, from_null: np.ndarray) -> newton.State:
        return newton.restart(state, lanes, np.where(from_null[:, None], self._feasible(self.null.coef), state.coef))


def descend(
    task: Task,
    penalty: Penalty,
    start: np.ndarray,
    plan: Plan,
    max_iter: int,
    monitor: Monitor,
    name: str,
    relay: Relay,
) -> Arrays:
    source, first, yes = task.source, plan.stages[0], np.ones(len(start), bool)
    sample = source.sample(plan.sample) if plan.sample else None
    if isinstance(source, Memory) and isinstance(sample, Memory) and first.model == "dense" and first.sampled:
        sample.compile_ahead(
            passes.sums, task.lanes, start, yes, curvature="dense", rough=first.rough, convex=not penalty.smooth
        )
        source.compile_ahead(passes.sums, task.lanes, start, yes)
    width = start.shape[1] // int(np.prod(task.lanes.likelihood.value.shape))
    # A stream's sample gives a good enough start, unless it has missed every one of some rare response.
    null = null_of(task, width, source.sample(2**16)) if isinstance(source, Stream) else None
    null = null_of(task, width) if null is None or null.on_edge.any() or not null.weight.all() else null
    warm = not np.isnan(start).any()
    return Descent(task, penalty, null, plan, max_iter, monitor, name, sample, relay, warm).run(start)
