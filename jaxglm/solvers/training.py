"""Epochs of any optax optimizer, as one compiled loop."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxglm.design.basis import Basis
from jaxglm.objective import passes
from jaxglm.objective.objective import Objective
from jaxglm.penalty import Penalty
from jaxglm.solvers.optimizers import Optimizer
from jaxglm.solvers.shuffle import shuffled
from jaxglm.solvers.start import Null
from jaxglm.solvers.status import Status

Params = dict[str, Array]


class Recipe(NamedTuple):
    """The part of a run that is compiled in."""

    optimizer: Optimizer
    batch_size: int | None  # None for the full batch
    device_rows: int | None  # with several devices, the most rows of a minibatch that one may hold
    intercept: bool
    shape: tuple[int, ...]


class Setup(NamedTuple):
    """One lane's inputs."""

    hyper: dict[str, Any]
    basis: Basis  # the columns' exact moments, in the design's coordinates
    penalty: Penalty
    null: Null
    tol: Any
    patience: Any


class Window(NamedTuple):
    """Which epochs to run on the rows at hand. A stream has several windows an epoch, of which the last `closes` it."""

    first_epoch: Any
    stop_epoch: Any
    number: Any
    closes: Any
    seed: Any
    rows: Any  # in this window, on all devices
    all_rows: Any


class State(NamedTuple):
    params: Params
    inner: Any
    best: Params  # by validation loss; without validation, the last that were finite
    best_score: Any
    waited: Any
    sums: dict[str, Any]  # of the epoch so far
    status: Any
    n_iter: Any
    history: Any  # (2, epochs): the objective and the validation deviance


@dataclass(frozen=True)
class Trainer:
    """The optimizer sees an intercept and the slopes of centred and scaled columns.

    Under L1 the slopes are a positive and a negative part, each kept in bounds by projection: thresholding after an
    adaptive step would solve another problem.
    """

    recipe: Recipe
    setup: Setup

    @cached_property
    def optimizer(self) -> optax.GradientTransformationExtraArgs:
        return self.recipe.optimizer.build(self.setup.hyper)

    @property
    def _split(self) -> bool:
        return self.setup.penalty.lasso is not None

    def _rows(self, flat: Array) -> Array:
        return flat.reshape(len(self.setup.basis.scale), -1)

    def _slopes(self, flat: Array, power: int) -> Array:
        """The slopes' part of a per-coefficient array, times their columns' scale to a power."""
        scaled = self._rows(flat) * self.setup.basis.scale[:, None] ** power
        return scaled[self.recipe.intercept :].reshape(-1, *self.recipe.shape)

    def coef(self, params: Params) -> Array:
        slopes = params["slopes"][0] - params["slopes"][1] if self._split else params["slopes"]
        stacked = (
            jnp.concatenate([params["intercept"][None], slopes])
            if self.recipe.intercept
            else slopes
        )
        return self.setup.basis.to_user(self._rows(stacked)).ravel()

    def _project(self, params: Params) -> Params:
        penalty, slopes = self.setup.penalty, params["slopes"]
        lower, upper = jnp.array(-jnp.inf), jnp.array(jnp.inf)
        if penalty.lower is not None:
            lower, upper = self._slopes(penalty.lower, 1), self._slopes(penalty.upper, 1)
        if self._split:
            parts = zip(slopes, (lower, -upper), (upper, -lower), strict=True)
            return params | {
                "slopes": jnp.stack(
                    [jnp.clip(s, jnp.maximum(a, 0), jnp.maximum(b, 0)) for s, a, b in parts]
                )
            }
        return params | {"slopes": jnp.clip(slopes, lower, upper)}

    def init(self, start: Array, epochs: int) -> State:
        coef = self.setup.basis.from_user(
            self._rows(jnp.where(jnp.isnan(start[0]), self.setup.null.coef, start))
        )
        slopes = coef[self.recipe.intercept :].reshape(-1, *self.recipe.shape)
        intercept = coef[0].reshape(self.recipe.shape) * self.recipe.intercept
        params = self._project(
            {
                "intercept": intercept,
                "slopes": jnp.stack([slopes, -slopes]) if self._split else slopes,
            }
        )
        zero, count = jnp.zeros((), start.dtype), jnp.int32(0)
        sums = {"weight": zero, "loss": zero, "spread": zero, "gradient": jnp.zeros_like(start)}
        history, running = jnp.full((2, epochs), jnp.nan, start.dtype), count + Status.RUNNING.code
        return State(
            params,
            self.optimizer.init(params),
            params,
            zero + jnp.inf,
            count,
            sums,
            running,
            count,
            history,
        )

    def _objective(self, params: Params, sums: passes.Sums, weight: Array) -> Array:
        """The objective where `sums` were taken, with the derivative that they imply."""
        coef, penalty = self.coef(params), self.setup.penalty
        value = (sums["loss"] + sums["gradient"] @ (coef - lax.stop_gradient(coef))) / weight
        value += penalty._replace(lasso=None).value(coef)
        return (
            value + (self._slopes(penalty.lasso, -1) * params["slopes"]).sum()
            if self._split
            else value
        )

    def _spare_intercept(self, params: Params) -> Array:
        """Whether the optimizer decays weights: it would move ones that have no gradient."""
        if self.recipe.optimizer.searches or self.recipe.optimizer.tracks_parameters:
            return jnp.array(False)
        ones, zeros = optax.tree.ones_like(params), optax.tree.zeros_like(params)
        state, moved = self.optimizer.init(ones), jnp.array(False)
        for _ in range(2):  # a schedule may start at zero
            updates, state = self.optimizer.update(
                zeros, state, ones, value=jnp.ones(()), grad=zeros
            )
            moved |= jnp.any(updates["intercept"] != 0)
        return moved

    def _step(
        self, state: State, sums: passes.Sums, weight: Array, spare: Array, **search: Any
    ) -> tuple[State, Params]:
        value, gradient = jax.value_and_grad(self._objective)(state.params, sums, weight)
        shown = state.params | {"intercept": jnp.where(spare, 0, state.params["intercept"])}
        updates, inner = self.optimizer.update(
            gradient, state.inner, shown, value=value, grad=gradient, **search
        )
        inner = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), inner, state.inner)
        return state._replace(
            params=self._project(optax.apply_updates(state.params, updates)), inner=inner
        ), gradient

    def run(
        self,
        state: State,
        train: Objective,
        validation: Objective | None,
        window: Window,
        origin: Array,
        meet: Callable,
    ) -> State:
        """Run the window's epochs. `origin` numbers this device's first row, and `meet` sums across devices."""
        spare, size = self._spare_intercept(state.params), self.recipe.batch_size

        def full_pass(objective: Objective, params: Params) -> passes.Sums:
            return meet(passes.sums(objective, lax.stop_gradient(self.coef(params))))

        def tally(state: State, sums: passes.Sums) -> State:
            return state._replace(sums=jax.tree.map(jnp.add, state.sums, sums))

        def minibatch(key: Array, number: Array, state: State) -> State:
            assert size is not None
            positions, held = number * size + jnp.arange(size), train.rows.span[1]
            rows = (
                shuffled(jnp.minimum(positions, window.rows - 1), window.rows, key).astype(
                    origin.dtype
                )
                - origin
            )
            counts = (positions < window.rows) & (rows >= 0) & (rows < held)
            if (most := self.recipe.device_rows) is not None:
                rows, counts = (
                    rows[jnp.nonzero(counts, size=most)[0]],
                    jnp.arange(most) < counts.sum(),
                )
            batch = train.batch(jnp.where(counts, rows, 0), counts)
            sums = meet(
                passes.join(
                    train, passes.batch_sums(train, batch, train.split(self.coef(state.params)))
                )
            )
            # Dividing by the expected weight, not the batch's own, keeps the gradient unbiased.
            return tally(
                self._step(state, sums, self.setup.null.weight * size / window.all_rows, spare)[0],
                sums,
            )

        def close(epoch: Array, state: State) -> State:
            sums, before, settled = state.sums, state.params, jnp.array(False)
            value = self._objective(before, sums, sums["weight"])
            if size is None:
                search = {
                    "value_fn": lambda params: self._objective(
                        params, full_pass(train, params), sums["weight"]
                    )
                }
                state, gradient = self._step(state, sums, sums["weight"], spare, **search)
                settled = self._settled(before, gradient, sums)
                state = state._replace(params=optax.tree.where(settled, before, state.params))
            held_out = None if validation is None else full_pass(validation, state.params)
            score = None if held_out is None else 2 * held_out["loss"] / held_out["weight"]
            return self._review(state, epoch, value, score, settled)

        def advance(epoch: Array, state: State) -> State:
            if size is None:
                state = tally(state, full_pass(train, state.params))
            else:
                key = jax.random.fold_in(
                    jax.random.fold_in(jax.random.key(window.seed), epoch), window.number
                )
                state = lax.fori_loop(
                    0, -(-window.rows // size), lambda k, state: minibatch(key, k, state), state
                )
            return lax.cond(window.closes, lambda: close(epoch, state), lambda: state)

        def epoch(number: Array, state: State) -> State:
            running = state.status == Status.RUNNING.code
            if train.width == 1:
                return lax.cond(running, lambda: advance(number, state), lambda: state)
            return optax.tree.where(running, advance(number, state), state)

        return lax.fori_loop(window.first_epoch, window.stop_epoch, epoch, state)

    def _settled(self, params: Params, gradient: Params, sums: passes.Sums) -> Array:
        """Whether a projected gradient step is negligible beside the residuals."""
        stiffness = self.setup.null.stiffness
        moved = self._project(optax.tree.add_scale(params, -1 / stiffness, gradient))
        length = optax.tree.norm(optax.tree.sub(moved, params), squared=True)
        return length * stiffness**2 <= self.setup.tol**2 * sums["spread"] / sums["weight"]

    def _review(
        self, state: State, epoch: Array, value: Array, score: Array | None, settled: Array
    ) -> State:
        finite = jnp.isfinite(value + optax.tree.norm(state.params))
        better = finite if score is None else finite & (score < state.best_score)
        waited = jnp.where(better, 0, state.waited + 1)
        endings = {
            Status.DIVERGED: ~finite,
            Status.CONVERGED: settled,
            Status.EARLY_STOPPED: waited >= self.setup.patience,
        }
        return state._replace(
            best=optax.tree.where(better, state.params, state.best),
            best_score=state.best_score
            if score is None
            else jnp.where(better, score, state.best_score),
            waited=waited,
            sums=optax.tree.zeros_like(state.sums),
            status=jnp.select(
                list(endings.values()), [jnp.int32(s.code) for s in endings], state.status
            ),
            n_iter=state.n_iter + 1,
            history=state.history.at[:, epoch].set(
                jnp.stack([value, jnp.nan * value if score is None else score])
            ),
        )
