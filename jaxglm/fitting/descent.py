"""Newton's method driven from the host, a pass at a time, through a plan's stages of ever better curvature."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxglm.fitting.monitor import Arrays, Monitor
from jaxglm.fitting.plan import Plan, Stage
from jaxglm.fitting.problem import Task
from jaxglm.objective import passes
from jaxglm.objective.lanes import Common, Lanes, map_lanes, over_lanes
from jaxglm.objective.sources import Source, Stream
from jaxglm.penalty import Penalty
from jaxglm.solvers import newton
from jaxglm.solvers.compiled import MEMORY
from jaxglm.solvers.curvature import Columns, DenseModel, DiagonalModel, Model, SharedModel
from jaxglm.solvers.start import Null, null_model, pinned
from jaxglm.solvers.status import Status

RUNNING, CONVERGED = Status.RUNNING.code, Status.CONVERGED.code
FIRST_ORDER = ("weight", "loss", "spread", "gradient")
HISTORY = 128  # iterations of a single fit whose objective is kept
ROUGH_LIMIT = 1e-5  # a float32 Gram matrix says nothing of eigenvalues below this


@functools.partial(jax.jit, static_argnums=(2, 3))
def _null(lanes: Lanes, survey: passes.Sums, width: int, intercept: bool) -> Null:
    def one(lane: Lanes, survey: passes.Sums) -> Null:
        return null_model(lane.likelihood.value.with_params(lane.params), survey, width, intercept)

    return over_lanes(one, len(lanes.fold), lanes, survey)


def null_of(task: Task, width: int, source: Source | None = None) -> Null:
    survey = (source or task.source).total(passes.survey, task.lanes)
    return jax.tree.map(np.asarray, _null(task.lanes, survey, width, task.source.layout.intercept))


@functools.partial(jax.jit, static_argnums=0)
def _mapped(function: Any, *args: Any) -> Any:
    return over_lanes(function, len(args[0]["weight"]), *args)


def _update(sums: passes.Sums, state: newton.State, *rest: Any) -> newton.State:
    return newton.update(state, sums, *rest)


def _shared(sums: passes.Sums, penalty: Penalty, columns: Common) -> SharedModel:
    return SharedModel.build(sums, penalty, columns)._replace(columns=Common(None))


@functools.partial(jax.jit, static_argnums=2)
def _columns(sums: passes.Sums, ridge: Any, smooth: bool) -> Columns:
    with jax.default_matmul_precision("highest"):
        return Columns.build(jax.tree.map(lambda array: array[0], sums), ridge, smooth)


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

    @property
    def _width(self) -> int:
        return self.task.points.size

    def _pass(self, source: Source, lanes: Lanes, coef: Any, expected: Any, **request: Any) -> passes.Sums:
        if request.get("curvature"):
            request["convex"] = not self.penalty.smooth
        inputs = (coef, expected, request, source.n_rows)
        sums = self.monitor.recall(
            self.name, inputs, lambda _: source.total(passes.sums, lanes, coef, expected, **request)
        )
        self.monitor.advance(source is self.task.source, "pass")
        return sums

    def _model(self, stage: Stage, state: newton.State, sums: passes.Sums, detect: bool) -> Model:
        """Build the stage's model at the trial, making any pass that it needs beyond `sums`."""
        lanes, source = self.task.lanes, self.sample if stage.sampled and self.sample else self.task.source
        everywhere = np.ones(self._width, bool)
        if stage.model == "diagonal":
            return _mapped(DiagonalModel.build, sums, self.penalty, everywhere & source.layout.intercept)
        if stage.model == "dense":
            if "gram" not in sums:
                sums = self._pass(source, lanes, state.trial, everywhere, curvature="dense", rough=stage.rough)
            held = pinned(self.null.flat, self.penalty.unpenalised)
            return _mapped(DenseModel.build, sums, self.penalty, held, state.aliased, everywhere & detect)
        # One lane in the middle of those still running lends its weights to all, on the rows of every fold.
        running = np.flatnonzero(np.asarray(state.status) == RUNNING)
        middle = running[len(running) // 2 :][:1]
        lane = map_lanes(lambda values: values[middle], lanes)._replace(fold=np.array([-1]))
        gram = self._pass(
            source, lane, np.asarray(state.trial)[middle], everywhere[:1], curvature="columns", rough=stage.rough
        )
        columns = Common(_columns(gram, self.penalty.ridge[middle[0], :: self.null.flat.shape[1]], self.penalty.smooth))
        if "stiffness" not in sums:
            sums = self._pass(self.task.source, lanes, state.trial, everywhere, curvature="stiffness")
        return _mapped(_shared, {key: sums[key] for key in ("weight", "stiffness")}, self.penalty, columns)._replace(
            columns=columns
        )

    def _trusts(self, stage: Stage, model: Model, state: newton.State) -> bool:
        """Whether a model made cheaply is sound: a sample or float32 may see a dependence that is not there."""
        if not (stage.sampled or stage.rough):
            return True
        model = model.columns.value if isinstance(model, SharedModel) else model  # type: ignore[assignment]
        conditioning, aliased = np.asarray(model.conditioning), np.asarray(model.aliased)
        return bool((conditioning > (ROUGH_LIMIT if stage.rough else 0)).all() and not aliased.any())

    def run_stage(self, stage: Stage, state: newton.State, tol: float) -> newton.State:
        lanes, source, dtype = self.task.lanes, self.task.source, self.null.coef.dtype
        scalar = self.null.flat.shape[1] == 1
        model: Any = None
        initial: Any = None
        count, redo = 0, False
        if stage.exact and not self.penalty.smooth:
            state = state._replace(secants=None)

        def update(sums: passes.Sums, fresh: bool) -> newton.State:
            # A sample's own noise must not undo, at the last moment, what the corrected model had found.
            slack = 3 if fresh and count and stage.sampled and stage.model == "dense" else 1
            values = (
                dtype.type(slack * tol),
                np.int32(self.max_iter),
                stage.exact and fresh,
                fresh and stage.model == "dense",
            )
            settings = newton.Settings(*(np.full(self._width, value) for value in values))
            return _mapped(
                _update, {key: sums[key] for key in FIRST_ORDER}, state, model, self.penalty, self.null, settings
            )

        while (running := np.asarray(state.status) == RUNNING).any() and count < stage.passes:
            rebuild = redo or count in stage.refresh
            if stage.exact and count:
                # Once Newton's steps shrink quickly, the last Hessian is as good as a new one.
                contraction = np.asarray(state.contraction)[running]
                quick = (contraction < 1e-3).all() and (lanes.likelihood.value.quadratic or count > 1)
                rebuild = redo or not quick or bool(np.asarray(state.expected)[running].any() and count > 1)
            request: dict[str, Any] = {}
            if stage.model == "shared" and (scalar or rebuild):
                request = {"curvature": "stiffness"}
            elif rebuild and not stage.sampled:
                request = {"curvature": stage.model, "rough": stage.rough}
            expected = state.expected if stage.exact else np.ones(self._width, bool)
            sums = self._pass(source, lanes, state.trial, expected, **request)
            if rebuild and (model is None or np.isfinite(np.asarray(sums["loss"])[running]).any()):
                model = self._model(stage, state, sums, count == 0)
                if not self._trusts(stage, model, state) and np.isfinite(np.asarray(sums["loss"])).all():
                    break
            initial = initial or model
            new = update(sums, rebuild)
            status = np.asarray(new.status)
            if stage.model != "shared" and not stage.exact and not rebuild and (status[running] == CONVERGED).any():
                # Only curvature from this very point may end a fit. A sample's is at most 64 times too great.
                if stage.model == "diagonal":
                    sums = self._pass(source, lanes, state.trial, expected, curvature="diagonal", rough=False)
                model = self._model(stage, state, sums, False)
                if not self._trusts(stage, model, state):
                    break
                new = update(sums, True)
            redo = rebuild and bool(np.asarray(new.rejections)[running].any())
            state, count = new, count + 1
        return self._unbounded(state, initial, model) if stage.model == "diagonal" and count else state

    def _unbounded(self, state: newton.State, initial: DiagonalModel, last: DiagonalModel) -> newton.State:
        """Without a Hessian, separation shows as a column whose curvature has vanished while its slope has not."""
        state = jax.tree.map(np.asarray, state)
        before, after = (np.asarray(model.spread).reshape(state.coef.shape) for model in (initial, last))
        running_off = self.penalty.unpenalised & (after < 1e-6 * before) & (np.abs(state.gradient) > 0.01 * after)
        found = running_off.any(axis=1)
        step = np.where(found[:, None], running_off * -np.sign(state.gradient), state.step)
        return state._replace(step=step, status=np.where(found, np.int32(Status.SEPARATION.code), state.status))

    def _piloted(self, start: np.ndarray) -> np.ndarray:
        """A start from a quick fit to the sample, which stops well within its own noise."""
        assert self.sample is not None
        pilot = replace(self, task=self.task._replace(source=self.sample), max_iter=6)
        stage = Stage("dense", 8, rough=self.plan.stages[0].rough)
        tol = 0.3 * (start.shape[1] / self.sample.n_rows) ** 0.5
        return np.asarray(pilot.run_stage(stage, newton.init(start, MEMORY, HISTORY), tol).coef)

    def run(self, start: np.ndarray, history: int) -> Arrays:
        cold = np.isnan(start[:, :1])
        start = np.where(cold, self.null.coef, start)
        start = start if self.penalty.lower is None else np.clip(start, self.penalty.lower, self.penalty.upper)
        if self.plan.pilot and self.sample is not None and cold.all() and not self.null.on_edge.any():
            start = self._piloted(start)
        state = newton.init(start, MEMORY, history)
        stages = [stage for stage in self.plan.stages if self.sample or not (stage.sampled and stage.model == "dense")]
        for number, stage in enumerate(stages):
            if number:
                state = jax.tree.map(np.asarray, state)
                settled = [Status.MAX_ITER.code, Status.INVALID_START.code] + [CONVERGED] * (not stage.confirms)
                settled += [Status.SEPARATION.code, Status.BOUNDARY.code] * stages[number - 1].exact
                state = newton.restart(state, ~np.isin(state.status, settled))
            state = self.run_stage(stage, state, self.plan.tol)
        return jax.tree.map(np.asarray, newton.outcome(state, self.null))


def descend(
    task: Task, penalty: Penalty, start: np.ndarray, plan: Plan, max_iter: int, monitor: Monitor, name: str
) -> Arrays:
    sample = task.source.sample(plan.sample) if plan.sample else None
    width = start.shape[1] // int(np.prod(task.lanes.likelihood.value.shape))
    # A stream's sample gives a good enough start, unless it has missed every one of some rare response.
    null = null_of(task, width, task.source.sample(2**16)) if isinstance(task.source, Stream) else None
    null = null_of(task, width) if null is None or null.on_edge.any() or not null.weight.all() else null
    descent = Descent(task, penalty, null, plan, max_iter, monitor, name, sample)
    return descent.run(start, HISTORY if task.points.size == 1 else 0)
