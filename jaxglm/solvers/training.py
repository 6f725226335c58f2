"""Epochs of any optax optimizer, as one compiled loop."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxglm.design.basis import Basis
from jaxglm.objective import passes
from jaxglm.objective.objective import Batch, Objective
from jaxglm.objective.passes import Sums
from jaxglm.penalty import Penalty
from jaxglm.solvers.iterates import Iterate, Params, Slope
from jaxglm.solvers.optimizers import Optimizer
from jaxglm.solvers.shuffle import shuffled
from jaxglm.solvers.start import Null
from jaxglm.solvers.status import Status

if TYPE_CHECKING:
    from jaxglm.solvers.stepping import Stepper

Measure = Callable[[Params], Sums]  # the sums over some rows, on all devices, at given parameters

VALIDATION = 1  # its row in a history


class Recipe(NamedTuple):
    """The part of a run that is compiled in."""

    optimizer: Optimizer
    batch_size: int | None  # None for the full batch
    device_rows: int | None  # with several devices, the most rows of a minibatch that one may hold
    intercept: bool
    shape: tuple[int, ...]  # of the linear predictor


class Setup(NamedTuple):
    """One lane's inputs."""

    hyper: Mapping[str, ArrayLike]  # the optimizer's traced arguments
    basis: Basis  # the columns' exact moments, in the design's coordinates
    penalty: Penalty
    null: Null
    tol: ArrayLike
    patience: ArrayLike


class Window(NamedTuple):
    """Which epochs to run on the rows at hand. The host's numbers become arrays on the way in."""

    first_epoch: Any
    stop_epoch: Any
    number: Any  # a stream has several windows an epoch
    closes: Any  # whether it is the epoch's last
    seed: Any
    rows: Any  # in this window, on all devices
    all_rows: Any


class State(NamedTuple):
    """A run between two windows."""

    iterate: Iterate
    best: Params  # by validation loss; without validation, the last that were finite
    best_score: Array
    waited: Array  # epochs since the best
    sums: Sums  # of the epoch so far, at the evaluation point
    step_sums: Sums | None  # of the full batch, where the gradient is taken, if that is elsewhere
    status: Array
    n_iter: Array
    history: Array  # (2, epochs): the objective and the validation deviance


@dataclass(frozen=True)
class Coordinates:
    """What the optimizer sees: an intercept, and the slopes of centred and scaled columns.

    Under L1 the slopes are a positive and a negative part, each kept in bounds by projection:
    thresholding after an adaptive step would solve another problem.
    """

    recipe: Recipe
    basis: Basis
    penalty: Penalty

    def coef(self, params: Params) -> Array:
        """The flat coefficients of the design."""
        stacked = params["slopes"]
        if self._split:
            stacked = stacked[0] - stacked[1]
        if self.recipe.intercept:
            intercept = params["intercept"].reshape(1, *self.recipe.shape)
            stacked = jnp.concatenate([intercept, stacked])
        return self.basis.to_user(self._by_column(stacked)).ravel()

    def params(self, coef: Array) -> Params:
        """The feasible parameters nearest to these coefficients."""
        by_column = self.basis.from_user(self._by_column(coef))
        intercept = by_column[0].reshape(self.recipe.shape) * self.recipe.intercept
        slopes = self._slopes(by_column)
        if self._split:
            slopes = jnp.stack([slopes, -slopes])
        return self.project({"intercept": intercept, "slopes": slopes})

    def project(self, params: Params) -> Params:
        """The nearest parameters within the bounds."""
        lower = jnp.array(-jnp.inf)
        upper = jnp.array(jnp.inf)
        if self.penalty.lower is not None:
            lower = self._scaled_slopes(self.penalty.lower, 1)
            upper = self._scaled_slopes(self.penalty.upper, 1)
        slopes = params["slopes"]
        if not self._split:
            return params | {"slopes": jnp.clip(slopes, lower, upper)}
        positive = jnp.clip(slopes[0], jnp.maximum(lower, 0), jnp.maximum(upper, 0))
        negative = jnp.clip(slopes[1], jnp.maximum(-upper, 0), jnp.maximum(-lower, 0))
        return params | {"slopes": jnp.stack([positive, negative])}

    def objective(self, params: Params, sums: Sums, weight: Array) -> Array:
        """The objective where `sums` were taken, with the derivative that they imply."""
        coef = self.coef(params)
        loss = sums["loss"] + sums["gradient"] @ (coef - lax.stop_gradient(coef))
        value = loss / weight + self.penalty._replace(lasso=None).value(coef)
        if self._split:
            value += (self._scaled_slopes(self.penalty.lasso, -1) * params["slopes"]).sum()
        return value

    def objective_function(self, measure: Measure, weight: Array) -> Callable[[Params], Array]:
        """The objective anywhere, with first and second derivatives."""

        @jax.custom_jvp
        def objective(params: Params) -> Array:
            return self.objective(params, measure(params), weight)

        # A pass is a loop that cannot be differentiated in reverse, but it gives the gradient.
        @objective.defjvp
        def derivative(primals: tuple[Params], tangents: tuple[Params]) -> tuple[Array, Array]:
            params = primals[0]
            value, gradient = jax.value_and_grad(self.objective)(params, measure(params), weight)
            return value, _dot(gradient, tangents[0])

        return objective

    @property
    def _split(self) -> bool:
        return self.penalty.lasso is not None

    def _by_column(self, flat: Array) -> Array:
        return flat.reshape(len(self.basis.scale), -1)

    def _slopes(self, by_column: Array) -> Array:
        return by_column[self.recipe.intercept :].reshape(-1, *self.recipe.shape)

    def _scaled_slopes(self, flat: Array, power: int) -> Array:
        """The slopes' part of a per-coefficient array, times their columns' scale to a power."""
        return self._slopes(self._by_column(flat) * self.basis.scale[:, None] ** power)


@dataclass(frozen=True)
class Rows:
    """The rows of a window that one device holds."""

    train: Objective
    validation: Objective | None
    window: Window
    origin: Array  # the number of this device's first row
    meet: Callable[[Sums], Sums]  # sums across devices

    def minibatch(self, key: Array, number: Array, size: int, most: int | None) -> Batch:
        """This device's rows of a minibatch, in an array of `most` if that is given."""
        positions = number * size + jnp.arange(size)
        count = self.window.rows
        rows = shuffled(jnp.minimum(positions, count - 1), count, key)
        rows = rows.astype(self.origin.dtype) - self.origin
        here = (positions < count) & (rows >= 0) & (rows < self.train.rows.span[1])
        if most is not None:
            rows = rows[jnp.nonzero(here, size=most)[0]]
            here = jnp.arange(most) < here.sum()
        return self.train.batch(jnp.where(here, rows, 0), here)


@dataclass(frozen=True)
class Trainer:
    """One lane's run."""

    recipe: Recipe
    setup: Setup

    def coef(self, params: Params) -> Array:
        """The flat coefficients of the design."""
        return self._coordinates.coef(params)

    def init(self, start: Array, epochs: int) -> State:
        """The state before the first epoch. A `start` of NaN stands for the intercept alone."""
        coef = jnp.where(jnp.isnan(start[0]), self.setup.null.coef, start)
        iterate = self._stepper.settle(self._stepper.init(self._coordinates.params(coef)))
        zero = jnp.zeros((), start.dtype)
        sums = {"weight": zero, "loss": zero, "spread": zero, "gradient": jnp.zeros_like(start)}
        two_passes = self._evaluated_elsewhere and self.recipe.batch_size is None
        return State(
            iterate=iterate,
            best=iterate.params,
            best_score=zero + jnp.inf,
            waited=jnp.int32(0),
            sums=sums,
            step_sums=sums if two_passes else None,
            status=jnp.int32(Status.RUNNING.code),
            n_iter=jnp.int32(0),
            history=jnp.full((2, epochs), jnp.nan, start.dtype),
        )

    def run(
        self,
        state: State,
        train: Objective,
        validation: Objective | None,
        window: Window,
        origin: Array,
        meet: Callable[[Sums], Sums],
    ) -> State:
        """Run the window's epochs. `Rows` describes the arguments."""
        rows = Rows(train, validation, window, origin, meet)

        def run_epoch(epoch: Array, state: State) -> State:
            running = state.status == Status.RUNNING.code
            if train.width == 1:
                return lax.cond(running, lambda: self._advance(rows, epoch, state), lambda: state)
            return _where(running, self._advance(rows, epoch, state), state)

        return lax.fori_loop(window.first_epoch, window.stop_epoch, run_epoch, state)

    @cached_property
    def _stepper(self) -> "Stepper":
        return self.recipe.optimizer.stepper(self.setup.hyper)

    @property
    def _coordinates(self) -> Coordinates:
        return Coordinates(self.recipe, self.setup.basis, self.setup.penalty)

    @property
    def _evaluated_elsewhere(self) -> bool:
        return self.recipe.optimizer.traits.evaluated_elsewhere

    def _full_pass(self, rows: Rows, objective: Objective, params: Params) -> Sums:
        return rows.meet(passes.sums(objective, self.coef(params)))

    def _advance(self, rows: Rows, epoch: Array, state: State) -> State:
        """Go through the window's rows, and close the epoch if they are its last."""
        if self.recipe.batch_size is None:
            state = self._add_full_batch(rows, state)
        else:
            state = self._run_minibatches(rows, epoch, state, self.recipe.batch_size)
        return lax.cond(rows.window.closes, lambda: self._close(rows, epoch, state), lambda: state)

    def _add_full_batch(self, rows: Rows, state: State) -> State:
        measure = partial(self._full_pass, rows, rows.train)
        if state.step_sums is not None:
            state = state._replace(step_sums=_add(state.step_sums, measure(state.iterate.params)))
        return state._replace(sums=_add(state.sums, measure(self._stepper.result(state.iterate))))

    def _run_minibatches(self, rows: Rows, epoch: Array, state: State, size: int) -> State:
        train = rows.train
        window = rows.window
        key = jax.random.fold_in(jax.random.key(window.seed), epoch)
        key = jax.random.fold_in(key, window.number)
        # Dividing by the expected weight, not the batch's own, keeps the gradient unbiased.
        weight = self.setup.null.weight * size / window.all_rows

        def step(number: Array, state: State) -> State:
            batch = rows.minibatch(key, number, size, self.recipe.device_rows)

            def measure(params: Params) -> Sums:
                sums = passes.batch_sums(train, batch, train.split(self.coef(params)))
                return rows.meet(passes.join(train, sums))

            sums = measure(state.iterate.params)
            iterate = self._step(state.iterate, sums, weight, measure)
            if self._evaluated_elsewhere:
                sums = measure(self._stepper.result(state.iterate))
            return state._replace(iterate=iterate, sums=_add(state.sums, sums))

        return lax.fori_loop(0, (window.rows + size - 1) // size, step, state)

    def _step(self, iterate: Iterate, sums: Sums, weight: Array, measure: Measure) -> Iterate:
        """One step, given the sums that `measure` found at the iterate."""
        coordinates = self._coordinates
        value, gradient = jax.value_and_grad(coordinates.objective)(iterate.params, sums, weight)
        loss = coordinates.objective_function(measure, weight)
        iterate = self._stepper.step(iterate, Slope(value, gradient, loss))
        slow = None if iterate.slow is None else coordinates.project(iterate.slow)
        return iterate._replace(params=coordinates.project(iterate.params), slow=slow)

    def _close(self, rows: Rows, epoch: Array, state: State) -> State:
        """End an epoch: take the full batch's step, and score the result."""
        weight = state.sums["weight"]
        result = self._stepper.result(state.iterate)
        objective = jax.value_and_grad(self._coordinates.objective)
        value, gradient = objective(result, state.sums, weight)
        settled = jnp.array(False)
        if self.recipe.batch_size is None:
            settled = self._is_settled(result, gradient, state.sums)
            sums = state.sums if state.step_sums is None else state.step_sums
            measure = partial(self._full_pass, rows, rows.train)
            state = state._replace(iterate=self._step(state.iterate, sums, weight, measure))
            result = _where(settled, result, self._stepper.result(state.iterate))
        score = None
        if rows.validation is not None:
            held_out = self._full_pass(rows, rows.validation, result)
            score = 2 * held_out["loss"] / held_out["weight"]
        return self._review(state, epoch, result, value, score, settled)

    def _is_settled(self, params: Params, gradient: Params, sums: Sums) -> Array:
        """Whether a projected gradient step is negligible beside the residuals."""
        stiffness = self.setup.null.stiffness
        descended = jax.tree.map(lambda at, slope: at - slope / stiffness, params, gradient)
        step = jax.tree.map(jnp.subtract, self._coordinates.project(descended), params)
        mean_square = sums["spread"] / sums["weight"]
        return _dot(step, step) * stiffness**2 <= self.setup.tol**2 * mean_square

    def _review(
        self,
        state: State,
        epoch: Array,
        result: Params,
        value: Array,
        score: Array | None,
        settled: Array,
    ) -> State:
        """Record an epoch, keep its result if that is the best, and decide whether to go on."""
        finite = jnp.isfinite(value + _dot(result, result))
        better = finite
        waited = state.waited
        if score is None:
            score = jnp.full_like(value, jnp.nan)
        else:
            better &= score < state.best_score
            waited = jnp.where(better, 0, waited + self._tries_patience(state, epoch, score))
        status = jnp.where(waited >= self.setup.patience, Status.EARLY_STOPPED.code, state.status)
        status = jnp.where(settled, Status.CONVERGED.code, status)
        status = jnp.where(finite, status, Status.DIVERGED.code)
        return State(
            iterate=state.iterate,
            best=_where(better, result, state.best),
            best_score=jnp.where(better, score, state.best_score),
            waited=waited,
            sums=jax.tree.map(jnp.zeros_like, state.sums),
            step_sums=jax.tree.map(jnp.zeros_like, state.step_sums),
            status=status,
            n_iter=state.n_iter + 1,
            history=state.history.at[:, epoch].set(jnp.stack([value, score])),
        )

    def _tries_patience(self, state: State, epoch: Array, score: Array) -> Array:
        """Whether an epoch counts against patience. One within an optimizer's pause does not."""
        if not self.recipe.optimizer.traits.pauses:
            return jnp.array(True)
        return score != state.history[VALIDATION, epoch - 1]


def _add(first: Sums, second: Sums) -> Sums:
    return jax.tree.map(jnp.add, first, second)


def _dot(first: Params, second: Params) -> Array:
    intercept = (first["intercept"] * second["intercept"]).sum()
    return intercept + (first["slopes"] * second["slopes"]).sum()


def _where[Tree](condition: Array, chosen: Tree, otherwise: Tree) -> Tree:
    return jax.tree.map(partial(jnp.where, condition), chosen, otherwise)
