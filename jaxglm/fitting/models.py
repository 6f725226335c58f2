"""The host's side of a Newton iteration: passes, and the models of the curvature that are made from
them.
"""

import functools
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxglm.compiling import program
from jaxglm.fitting.monitor import Arrays, Monitor
from jaxglm.fitting.plan import Stage
from jaxglm.fitting.problem import Task
from jaxglm.fitting.whitening import whiten
from jaxglm.objective import passes, statistics
from jaxglm.objective.lanes import Common, Lanes, full_precision, over_lanes
from jaxglm.objective.sources import Source
from jaxglm.penalty import Penalty
from jaxglm.solvers import newton
from jaxglm.solvers.curvature import (
    ArrowModel,
    Columns,
    DenseModel,
    DiagonalModel,
    Factor,
    Model,
    SharedModel,
)
from jaxglm.solvers.start import Null, pinned
from jaxglm.solvers.status import Status

FIRST_ORDER = ("weight", "loss", "spread", "gradient")
WATCHED = (
    "status",
    "decrement",
    "dispersion",
    "rejections",
)  # what the host reads of the state at every step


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


def running(state: newton.State) -> np.ndarray:
    return np.asarray(state.status) == Status.RUNNING.code


@dataclass
class Relay:
    """What one group of a batch leaves for the next: the arrays that it `lent`, and the Gram matrix
    `made` from them.

    The arrays are checkpointed with the group, so that a resumed batch takes the same steps.
    """

    lent: Arrays = field(default_factory=dict)
    made: dict[tuple, Common] = field(default_factory=dict)


@dataclass
class Modeller:
    task: Task
    penalty: Penalty
    null: Null
    monitor: Monitor
    name: str  # under which its passes are filed in a checkpoint
    sample: Source | None
    relay: Relay
    warm: bool  # the start is near the optimum, so the first curvature will last

    @property
    def classes(self) -> int:
        return self.null.flat.shape[1]

    def _each(self, value: Any) -> np.ndarray:
        return np.full(self.task.points.size, value)

    def _mapped(self, function: Any, *args: Any) -> Any:
        if self.penalty.smooth and self.null.coef.size <= 256:
            return _mapped(function, *args, effort="none")
        return _mapped(function, *args, effort="some" if self.task.points.size == 1 else "full")

    def _pass(
        self, source: Source, lanes: Lanes, coef: Any, expected: Any, **request: Any
    ) -> passes.Sums:
        request |= {"convex": not self.penalty.smooth} if request else {}
        inputs = (coef, expected, request, source.n_rows)
        sums = self.monitor.recall(
            self.name, inputs, lambda _: source.total(passes.sums, lanes, coef, expected, **request)
        )
        self.monitor.advance(source is self.task.source, "pass")
        return sums

    def sums(self, stage: Stage, state: newton.State, rebuild: bool) -> passes.Sums:
        """A pass over all the rows at the trial, with whatever curvature it can usefully bring
        along.
        """
        request: dict[str, Any] = {}
        if stage.model == "shared":
            request = {"curvature": "stiffness"} if self.classes == 1 else {}
            request |= {"single": True} if stage.single and self._can_round(state) else {}
        elif rebuild and not stage.sampled:
            request = {"curvature": stage.model, "rough": stage.rough}
        expected = state.expected if stage.exact else self._each(True)
        return self._pass(self.task.source, self.task.lanes, state.trial, expected, **request)

    def _can_round(self, state: newton.State) -> bool:
        """Whether float32's error in X·β is lost beside the residuals.

        A first pass cannot know, and does no harm.
        """
        slopes = np.asarray(state.trial)[:, self.classes * self.task.source.layout.intercept :]
        hidden = (slopes**2).sum(axis=1) <= 1e3 * np.asarray(state.dispersion)
        return bool((hidden | np.isinf(state.decrement))[running(state)].all())

    def model(self, stage: Stage, state: newton.State, sums: passes.Sums, first: bool) -> Model:
        """The stage's model at the trial, from `sums` and from any further pass that it needs."""
        lanes, yes = self.task.lanes, self._each(True)
        source = self.sample if stage.sampled and self.sample else self.task.source
        if stage.model == "shared":
            if not (first and self.warm and self.relay.lent):
                self.relay.lent = self._lender(state)
            if "stiffness" not in sums:
                # A K × K matrix for every row would cost K passes, and a few thousand rows give its
                # mean.
                few = self.task.source.sample(max(6000, 20 * self.classes))
                sums = self._pass(few, lanes, state.trial, yes, curvature="stiffness")
            columns = self._shared_columns(stage, source)
            return self._mapped(_shared, sums, self.penalty, columns)._replace(columns=columns)
        if "stiffness" not in sums:
            sums = self._pass(
                source, lanes, state.trial, yes, curvature=stage.model, rough=stage.rough
            )
        if stage.model == "diagonal":
            return self._mapped(
                DiagonalModel.build, sums, self.penalty, self._each(source.layout.intercept)
            )
        if stage.model == "arrow":
            order = np.append(
                np.arange(source.layout.intercept), source.layout.intercept + source.shape.positions
            )
            orders = np.tile(order, (len(yes), 1))
            return self._mapped(
                ArrowModel.build, sums, self.penalty, orders, state.aliased, yes & first
            )
        held = pinned(self.null.flat, self.penalty.unpenalised)
        model = self._mapped(DenseModel.build, sums, self.penalty, held, state.aliased, yes & first)
        return self._whitened(model, state, sums, held, first) if stage.whitened else model

    def _whitened(
        self,
        model: DenseModel,
        state: newton.State,
        sums: passes.Sums,
        reference: np.ndarray,
        first: bool,
    ) -> DenseModel:
        """With a factor, and aliased columns, that are judged on the rows themselves."""
        coef = np.asarray(state.trial)
        gram = np.asarray(self.task.total(statistics.information, coef)["gram"])
        root, held, sound = whiten(
            self.task, coef, gram, reference | np.asarray(state.aliased), first
        )
        root = root * np.sqrt(np.asarray(sums["weight"]))[:, None, None]
        factor = Factor._make((root, held, sound.astype(root.dtype)))
        aliased = factor.held & ~reference
        return model._replace(factor=factor, aliased=aliased, conditioning=factor.conditioning)

    def diagonal(self, coef: np.ndarray) -> DiagonalModel:
        """The Hessian's diagonal over all the rows."""
        source, yes = self.task.source, self._each(True)
        sums = source.total(passes.sums, self.task.lanes, coef, yes, curvature="diagonal")
        intercept = self._each(source.layout.intercept)
        return self._mapped(DiagonalModel.build, sums, self.penalty, intercept)

    def still_holds(self, stage: Stage, made_at: Any, coef: Any) -> bool:
        """Whether the Hessian of the stage's rows is everywhere at least a quarter of one made
        earlier.
        """
        source = self.sample if stage.sampled and self.sample else self.task.source
        return self.classes == 1 and not np.any(
            source.total(passes.softened, self.task.lanes, coef, made_at)["weight"]
        )

    def _lender(self, state: newton.State) -> Arrays:
        """One lane, from the middle of those still running, lends its weights to the Gram matrix
        that all share.
        """
        lanes = np.flatnonzero(running(state))
        middle = lanes[len(lanes) // 2 :][:1]
        params = {f"lent.{name}": values[middle] for name, values in self.task.lanes.params.items()}
        return params | {
            "lent_lane": middle,
            "lent_coef": np.asarray(state.trial)[middle],
            "lent_ridge": self.penalty.ridge[middle, :: self.classes],
        }

    def _shared_columns(self, stage: Stage, source: Source) -> Common:
        """At the lender's weights, on the rows of every fold."""
        lent, made = self.relay.lent, self.relay.made
        if (key := (stage, lent["lent_coef"].tobytes())) not in made:
            params = {name: lent[f"lent.{name}"] for name in self.task.lanes.params}
            source, lane = (
                source.for_lane(lent["lent_lane"]),
                self.task.lanes._replace(params=params, fold=np.array([-1])),
            )
            gram = self._pass(
                source,
                lane,
                lent["lent_coef"],
                np.ones(1, bool),
                curvature="columns",
                rough=stage.rough,
            )
            made.clear()
            made[key] = Common(
                _columns(gram, lent["lent_ridge"][0], self.penalty.smooth, stage.rough)
            )
        return made[key]

    def step(
        self,
        stage: Stage,
        state: newton.State,
        sums: passes.Sums,
        model: Model,
        tol: Any,
        max_iter: int,
        fresh: bool,
    ) -> newton.State:
        """`newton.update` for each lane. A `fresh` model was made at the trial."""
        limits = np.asarray(tol, self.null.coef.dtype), np.int32(max_iter)
        flags = stage.exact, fresh and stage.model in ("dense", "arrow")
        noise = self.null.coef.dtype.type(1e-7 * (stage.single or stage.whitened))
        settings = newton.Settings(*map(self._each, (*limits, *flags, noise)))
        first_order = {key: sums[key] for key in FIRST_ORDER}
        state = self._mapped(_update, first_order, state, model, *self._constants, settings)
        return state._replace(
            **self.task.source.layout.devices.fetch(
                {name: getattr(state, name) for name in WATCHED}
            )
        )

    @functools.cached_property
    def _constants(self) -> tuple[Penalty, Null]:
        """An accelerator is sent these once, rather than with each step."""
        devices = self.task.source.layout.devices
        stay = devices.on_cpu or len(devices.all) > 1
        return (
            (self.penalty, self.null)
            if stay
            else jax.device_put((self.penalty, self.null), devices.all[0])
        )
