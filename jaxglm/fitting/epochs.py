"""Optax runs driven from the host: grouping them, feeding them rows, and judging how they ended."""

import copy
import functools
import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxglm.compiling import Effort, program
from jaxglm.design.basis import Basis, deviations
from jaxglm.fitting.batch import solve_points
from jaxglm.fitting.monitor import Arrays
from jaxglm.fitting.problem import Points, Problem, Task, groups, put
from jaxglm.objective import passes
from jaxglm.objective.devices import CORES, concurrently
from jaxglm.objective.lanes import Lanes, over_lanes
from jaxglm.objective.objective import Objective
from jaxglm.objective.sources import Memory
from jaxglm.objective.stream import Stream
from jaxglm.solvers.iterates import Shapes
from jaxglm.solvers.optimizers import (
    RUN_SETTINGS,
    Optimizer,
    as_builder,
    can_trace,
    check_arguments,
    parameter_shapes,
)
from jaxglm.solvers.status import Status
from jaxglm.solvers.training import Recipe, Setup, State, Trainer, Window

FULL_BATCH_EPOCHS, MINIBATCH_EPOCHS = 2000, 10
ROUND_SECONDS = (
    1.0  # between chances for the host to show progress, save a checkpoint, or see Ctrl-C
)


@program(0, 1)
def _init(recipe: Recipe, epochs: int, setup: Setup, start: Any) -> State:
    return over_lanes(
        lambda setup, start: Trainer(recipe, setup).init(start, epochs), len(start), setup, start
    )


@program(0)
def _coef(recipe: Recipe, setup: Setup, state: State) -> tuple[Any, Any]:
    def one(setup: Setup, state: State) -> tuple[Any, Any]:
        coef = Trainer(recipe, setup).coef(state.best)
        return coef, setup.penalty.value(coef)

    return over_lanes(one, len(state.status), setup, state)


@program(0, 1)
def _run(
    recipe: Recipe,
    mesh: Mesh | None,
    placed: Any,
    lanes: Lanes,
    setup: Setup,
    state: State,
    window: Window,
) -> State:
    def local(placed: Any, lanes: Lanes, setup: Setup, state: State, window: Window) -> State:
        (rows, origin), held_out = placed
        meet, width = (
            functools.partial(lax.psum, axis_name="rows") if mesh else lambda sums: sums,
            len(lanes.fold),
        )

        def one(lane: Lanes, setup: Setup, state: State) -> State:
            validation = held_out and Objective(held_out[0], lane._replace(own={}), width)
            return Trainer(recipe, setup).run(
                state, Objective(rows, lane, width), validation, window, origin[0], meet
            )

        return over_lanes(one, width, lanes, setup, state)

    if mesh is not None:
        specs = (PartitionSpec("rows"), *[PartitionSpec()] * 4)
        local = jax.shard_map(
            local, mesh=mesh, in_specs=specs, out_specs=PartitionSpec(), check_vma=False
        )
    return local(placed, lanes, setup, state, window)


def _placed(source: Memory) -> tuple[Any, np.ndarray]:
    """The pieces as one array per leaf, sharded by rows, each with the number of its first row; and
    their sizes.
    """
    devices, sizes = (
        source.layout.devices,
        [piece.where.stop - piece.where.start for piece in source.pieces],
    )
    everyone = devices.gather(sizes)
    before = sum(map(sum, everyone[: jax.process_index()])) if devices.across_hosts else 0
    trees = [(piece.rows, np.array([before + piece.where.start])) for piece in source.pieces]

    def join(*leaves: Any) -> Any:
        shape = (len(devices.all) * len(leaves[0]), *leaves[0].shape[1:])
        shards = [
            jax.device_put(leaf, piece.device)
            for leaf, piece in zip(leaves, source.pieces, strict=True)
        ]
        return jax.make_array_from_single_device_arrays(
            shape, NamedSharding(devices.mesh, PartitionSpec("rows")), shards
        )

    return trees[0] if len(devices.all) == 1 else jax.tree.map(join, *trees), np.concatenate(
        everyone
    )


def run_length(problem: Problem, settings: dict[str, Any]) -> tuple[int | None, int, int]:
    """The batch size (None for the full batch), the epochs and the steps, given any settings from a
    grid.
    """
    options, n_rows = problem.options, problem.source.n_rows
    size, epochs = (settings.get(key, getattr(options, key)) for key in ("batch_size", "epochs"))
    size = None if size is None or size >= n_rows else size
    epochs = epochs or options.max_iter or (MINIBATCH_EPOCHS if size else FULL_BATCH_EPOCHS)
    return size, epochs, epochs * (math.ceil(n_rows / size) if size else 1)


def _shapes(problem: Problem, lasso: bool) -> Shapes:
    columns = len(problem.terms.factor) - problem.source.layout.intercept
    return parameter_shapes(columns, problem.likelihood.shape, problem.dtype, split=lasso)


class _Runs:
    """Runs that differ only in traced numbers.

    They see the same minibatches, so X·β is one matrix product.
    """

    def __init__(
        self, problem: Problem, fixed: dict[str, Any], traced: list[str], lasso: bool
    ) -> None:
        self.problem, options, source = problem, problem.options, problem.source
        size, self.epochs, self.steps = run_length(problem, fixed)
        self.seed, _, epochs, self.patience = (
            fixed.pop(key, getattr(options, key)) for key in RUN_SETTINGS
        )
        self.open_ended = epochs is None and size is None
        builder = as_builder(options.solver)
        if options.learning_rate is not None and "learning_rate" not in {*fixed, *traced}:
            fixed["learning_rate"] = options.learning_rate
        check_arguments(builder, {*fixed, *traced})
        optimizer = Optimizer.of(builder, fixed, traced, self.steps, _shapes(problem, lasso))
        _check_pairing(problem, optimizer, size)
        self.recipe = Recipe(
            optimizer, size, None, source.layout.intercept, problem.likelihood.shape
        )
        self.traced, self.tol = (
            traced,
            options.tol or (1e-8 if problem.dtype == np.float64 else 1e-5),
        )

    def sparing_intercept(
        self, points: Points, lanes: np.ndarray
    ) -> Iterator[tuple["_Runs", np.ndarray]]:
        """These runs with weight decay kept from the intercept, which may part their lanes."""
        if not self.recipe.intercept:
            yield self, lanes
            return
        values = [{key: float(points.training[key][k]) for key in self.traced} for k in lanes]
        for optimizer, index in self.recipe.optimizer.sparing_intercept(values, self.steps).items():
            runs = copy.copy(self)
            runs.recipe = self.recipe._replace(optimizer=optimizer)
            yield runs, lanes[index]

    def _windows(self, task: Task, epoch: int) -> Iterator[tuple[Memory, bool]]:
        """The epoch's windows, and whether each is the last.

        A process that runs out of rows brings empty ones.
        """
        source, size = task.source, self.recipe.batch_size
        if isinstance(source, Memory):
            yield source, True
            return
        assert isinstance(source, Stream)
        windows = source.windows(None if size is None else self.seed * 2**20 + epoch, size or 0)
        window, empty = next(windows), None
        for following in itertools.chain(windows, itertools.repeat(None)):
            more = any(source.layout.devices.gather(following is not None))
            yield window, not more
            if not more:
                return
            window = following or (
                empty := empty or source.window(source.kept.take(slice(0)), size or 0)
            )

    def _advance(self, task: Task, setup: Setup, state: State, first: int, stop: int) -> State:
        problem, devices, size = self.problem, task.source.layout.devices, self.recipe.batch_size
        mesh, validation = devices.mesh if len(devices.all) > 1 else None, problem.validation
        held_out = _placed(validation)[0] if isinstance(validation, Memory) else None
        effort: Effort = "full" if task.source.n_rows * task.points.size > 2**15 else "some"
        for number, (source, closes) in enumerate(self._windows(task, first)):
            (placed, sizes), recipe = _placed(source), self.recipe
            if mesh is not None and size is not None:
                # A device's share of a minibatch is random; eight deviations above its mean are
                # never reached.
                mean = size * sizes.max() / max(sizes.sum(), 1)
                recipe = recipe._replace(
                    device_rows=min(size, 64 * math.ceil((mean + 8 * mean**0.5 + 8) / 64))
                )
            window = Window(
                first, stop, number, closes, np.uint32(self.seed), sizes.sum(), task.source.n_rows
            )
            lanes = task.lanes._replace(own=source.pieces[0].own)
            state = jax.block_until_ready(
                _run(recipe, mesh, (placed, held_out), lanes, setup, state, window, effort=effort)
            )
        return state

    def train(self, points: Points, start: np.ndarray, name: str) -> Arrays:
        problem, width, monitor = self.problem, points.size, self.problem.monitor
        task, dtype, (mean, square) = problem.task(points), problem.dtype, problem.moments(points)
        center = mean * (np.arange(mean.shape[1]) > 0) * self.recipe.intercept
        basis = Basis(center.astype(dtype), deviations(center, square).astype(dtype))
        hyper = {key: points.training[key].astype(dtype) for key in self.traced}
        limits = np.full(width, self.tol, dtype), np.full(width, self.patience or 2**30)
        setup = Setup(hyper, basis, problem.penalty(points), task.null(mean.shape[1]), *limits)
        state = _init(self.recipe, self.epochs, setup, start)
        alike = (
            problem.members is None and not points.params and (points.fold == points.fold[0]).all()
        )
        coef = np.asarray(_coef(self.recipe, setup, state)[0])[: 1 if alike else width]
        initial = problem.task(points.take(slice(len(coef)))).total(
            passes.sums, coef, np.ones(len(coef), bool)
        )

        epoch, state = monitor.resume(name, state)
        stride = 1
        monitor.expect(self.epochs - epoch, "epoch")
        while epoch < self.epochs and (np.asarray(state.status) == Status.RUNNING.code).any():
            began, stop = time.monotonic(), min(epoch + stride, self.epochs)
            state = self._advance(task, setup, state, epoch, stop)
            monitor.advance(stop - epoch, "epoch")
            monitor.keep(name, epoch := stop, state)
            if isinstance(task.source, Memory):
                quick = min(
                    task.source.layout.devices.gather(
                        ROUND_SECONDS / (time.monotonic() - began + 1e-6)
                    )
                )
                stride = max(int(stride * min(quick, 8)), 1)
        return self._judge(task, setup, jax.tree.map(np.asarray, state), initial)

    def _judge(self, task: Task, setup: Setup, state: State, initial: passes.Sums) -> Arrays:
        problem, points = self.problem, task.points
        coef, penalty = map(np.array, _coef(self.recipe, setup, state))
        sums, initial = jax.tree.map(
            np.array, (task.total(passes.sums, coef, np.ones(points.size, bool)), initial)
        )
        results = {
            "coef": coef,
            "step": 0 * coef,
            "aliased": np.zeros(coef.shape, bool),
            "flat": np.array(setup.null.flat),
        }
        results |= {
            "loss": sums["loss"],
            "weight": sums["weight"],
            "value": sums["loss"] / sums["weight"] + penalty,
        }
        unfinished = Status.MAX_ITER if self.open_ended else Status.FINISHED
        status = np.where(
            state.status == Status.RUNNING.code, np.int32(unfinished.code), state.status
        )
        # A run that stayed finite has still diverged if it ends worse than it began by more than
        # all the noise.
        blown = ~(sums["loss"] - initial["loss"] <= initial["spread"] / setup.null.stiffness)
        status[blown] = Status.DIVERGED.code
        # A small gradient proves nothing on collinear columns, so the Newton decrement has the last
        # word.
        near = np.flatnonzero(np.isin(status, [Status.CONVERGED.code, unfinished.code]))
        if self.recipe.batch_size is None and len(near):
            options = replace(
                problem.options, solver="auto", max_iter=0, tol=max(30 * self.tol, 1e-5)
            )
            checked = solve_points(
                replace(problem, options=options), points.take(near), coef[near], points.size
            )
            good = checked.pop("status") == Status.CONVERGED.code
            put(results, near[good], {key: checked[key][good] for key in results}, points.size)
            status[status == Status.CONVERGED.code] = Status.STALLED.code
            status[near[good]] = Status.CONVERGED.code
        return results | {"status": status, "n_iter": state.n_iter, "history": state.history}


def _check_pairing(problem: Problem, optimizer: Optimizer, batch_size: int | None) -> None:
    source = problem.source
    if problem.members is not None and len(source.layout.devices.all) > 1:
        raise ValueError(
            "With an optax solver, the bootstrap and fit_many need all the rows on one device."
        )
    optimizer.check_rows(batch_size is not None, isinstance(source, Stream))


def _check_penalty(problem: Problem, points: Points, optimizer: Optimizer) -> None:
    lasso = (points.alpha * points.l1_ratio).any()
    if lasso and problem.terms.groups is not None:
        raise ValueError(
            "An optax optimizer cannot solve a group lasso exactly. Use solver='auto' or 'lbfgs'."
        )
    if lasso or problem.terms.lower is not None:
        optimizer.check_constraints()


def train_points(problem: Problem, points: Points, start: np.ndarray) -> Arrays:
    """Run the optimizer at each point.

    Floats are traced where they can be; any other value makes a group.
    """
    builder = as_builder(problem.options.solver)
    first = {key: values.tolist()[0] for key, values in points.training.items()}
    steps = run_length(problem, first)[2]
    first = {key: value for key, value in first.items() if key not in RUN_SETTINGS}
    shapes = _shapes(problem, bool(points.alpha[0] * points.l1_ratio[0]))
    traced = [
        key
        for key in first
        if points.training[key].dtype.kind == "f" and can_trace(builder, first, key, steps, shapes)
    ]
    fixed = {key: values.tolist() for key, values in points.training.items() if key not in traced}
    alike: dict[tuple, list[int]] = {}
    for k, lasso in enumerate(points.alpha * points.l1_ratio > 0):
        alike.setdefault((lasso, *(values[k] for values in fixed.values())), []).append(k)
    work = [
        (_Runs(problem, dict(zip(fixed, key[1:], strict=True)), traced, key[0]), np.array(ks))
        for key, ks in alike.items()
    ]
    for runs, lanes in work:
        _check_penalty(problem, points.take(lanes), runs.recipe.optimizer)
    work = [part for runs, lanes in work for part in runs.sparing_intercept(points, lanes)]

    def train(item: tuple[_Runs, np.ndarray]) -> Arrays:
        runs, index = item
        group = points.take(index)
        key = (
            group._replace(training={k: group.training[k] for k in traced}),
            runs.recipe.optimizer.text,
            index,
        )
        part = problem.monitor.recall(
            "runs", key, functools.partial(runs.train, group, start[index])
        )
        margins = [(0, 0), (0, 0), (0, max(runs.epochs for runs, _ in work) - runs.epochs)]
        return part | {"history": np.pad(part["history"], margins, constant_values=np.nan)}

    # A compiled loop of small steps uses one core, so each core gets a group.
    threaded = isinstance(problem.source, Memory) and problem.source.layout.devices.one_cpu
    items = []
    for runs, lanes in work:
        numbers = 12 * problem.size + 6 * (runs.recipe.batch_size or 0) * problem.classes
        most = int(np.clip(-(-points.size // CORES), 16, 128)) if threaded else 128
        items += [
            (runs, index) for index in groups(lanes, problem.width(len(lanes), numbers, most))
        ]
    results: Arrays = {}
    for (_, index), part in zip(
        items, (concurrently if threaded else map)(train, items), strict=True
    ):
        put(results, index, part, points.size)
    return results
