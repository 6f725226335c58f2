"""Finding weight decay by what it does, and choosing a view of the intercept that it cannot reach.

A trial holds the parameters still, gives the optimizer a constant gradient, and adds up the steps
that it proposes for the intercept. Decay is a drift that depends on where the intercept stands.
"""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxglm.solvers.iterates import Iterate, Params, View
from jaxglm.solvers.stepping import unit_slope

if TYPE_CHECKING:
    from jaxglm.solvers.optimizers import Optimizer

LEVEL = 2.0  # where a trial holds the intercept; at 1, its size would not show in a step
SLOPES_GRADIENT = 1e-3  # some optimizers divide by the gradient's norm, and some skip a large one
FIRST_LOSS = 1e9  # so far above any lower bound that Polyak's steps take their greatest rate
FIRST_HORIZON = 8  # steps; a schedule or an accumulator may keep an optimizer still for longer
GROWTH = 8
LAST_HORIZON = 2**21  # a longer run is taken to decay
ROUNDING = 1e-13  # of one step in float64
TOLERANCE = 1e-6
REMEMBERED = 32  # optimizers
STALLED = 0.01  # the share of its steps below which the intercept would not arrive

# The sum of the intercept's steps, given its value, its gradient, and the number of steps.
Trial = Callable[[float, float, int], float]


def choose_views(optimizer: "Optimizer", values: list[dict[str, float]], steps: int) -> list[View]:
    """For each run, given its traced arguments, a view in which nothing decays the intercept."""
    if not _reads_intercept(optimizer, tuple(values[0])):
        return [View.TRUE] * len(values)
    settings = [tuple(run.items()) for run in values]
    trials = {setting: _trial(optimizer, dict(setting)) for setting in settings}
    onsets = {setting: _onset(trial, steps) for setting, trial in trials.items()}
    latest = max(onset or 0 for onset in onsets.values())
    if not latest:
        return [View.TRUE] * len(values)
    if optimizer.traits.searches:
        raise ValueError(
            f"{optimizer.name} decays weights, which L-BFGS and line searches know nothing of. "
            "Use alpha for a ridge penalty."
        )
    # A run without decay gets a view too, so that it can share the others' program.
    views = {
        setting: _view(trial, onsets[setting] or latest, optimizer.name)
        for setting, trial in trials.items()
    }
    return [views[setting] for setting in settings]


def _onset(trial: Trial, steps: int) -> int | None:
    """A number of steps within which the intercept decays, or None if it never does."""
    horizon = FIRST_HORIZON
    while True:
        # Noise moves an intercept too, but equally wherever it stands.
        if not _same(trial(LEVEL, 0, horizon), trial(0, 0, horizon), horizon, TOLERANCE**2):
            return horizon
        if horizon >= steps:
            return None
        if horizon >= LAST_HORIZON:
            return horizon
        horizon = min(GROWTH * horizon, steps)


def _view(trial: Trial, horizon: int, name: str) -> View:
    """The view for an optimizer that decays: zero, unless its steps scale with the intercept."""
    above = trial(LEVEL, 1, horizon)
    below = trial(-LEVEL, 1, horizon)
    at_zero = trial(0, 1, horizon)
    if _same(above + below, 2 * at_zero, horizon):
        return View.ZERO
    # Mirroring cancels only a decay that is added to the step, whatever the gradient.
    drift_above = trial(LEVEL, 0, horizon)
    drift_below = trial(-LEVEL, 0, horizon)
    cancels = _same(drift_above + drift_below, 2 * trial(0, 0, horizon), horizon)
    if cancels and _same(above - drift_above, below - drift_below, horizon):
        return View.MIRRORED
    if abs(at_zero) < STALLED * abs(above):
        raise ValueError(
            f"{name} decays the intercept, and also needs its value to move it. Spare it with "
            "the decay's mask={'intercept': False, 'slopes': True}."
        )
    return View.ZERO


def _same(first: float, second: float, steps: int, tolerance: float = TOLERANCE) -> bool:
    return bool(np.isclose(first, second, tolerance, steps * ROUNDING, equal_nan=True))


@functools.lru_cache(REMEMBERED)
def _reads_intercept(optimizer: "Optimizer", traced: tuple[str, ...]) -> bool:
    """Whether a step uses the intercept's value at all. Adam's does not, and needs no trial."""

    def update(intercept: Array, values: Mapping[str, Array], params: Params) -> object:
        stepper = optimizer.stepper(values)
        iterate = stepper.init(params)
        shown = iterate.params | {"intercept": intercept}
        return stepper.update(iterate._replace(params=shown), unit_slope(iterate.params))

    def start(values: Mapping[str, Array], params: Params) -> Iterate:
        return optimizer.stepper(values).init(params)

    values = dict.fromkeys(traced, 0.0)
    intercept = jax.eval_shape(start, values, optimizer.shapes).params["intercept"]
    jaxpr = jax.make_jaxpr(update)(intercept, values, optimizer.shapes).jaxpr
    used = [*jaxpr.outvars, *(variable for equation in jaxpr.eqns for variable in equation.invars)]
    return any(variable is jaxpr.invars[0] for variable in used)


def _host() -> "jax.Device | None":
    """The CPU, which is quickest at a long loop of tiny steps, unless JAX may not use it."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


def _trial(optimizer: "Optimizer", values: Mapping[str, float]) -> Trial:
    @functools.cache
    def trial(level: float, push: float, steps: int) -> float:
        with jax.enable_x64(True), jax.default_device(_host()):
            return float(_drift(optimizer, values, float(level), float(push), steps))

    return trial


@functools.partial(jax.jit, static_argnums=0)
def _drift(
    optimizer: "Optimizer", values: Mapping[str, Array], level: Array, push: Array, steps: Array
) -> Array:
    stepper = optimizer.stepper(values)
    params = {
        "intercept": jnp.full(optimizer.shapes["intercept"].shape, level, jnp.float64),
        "slopes": jnp.ones(optimizer.shapes["slopes"].shape, jnp.float64),
    }
    start = stepper.settle(stepper.init(params))
    gradient = optax.tree.full_like(start.params, SLOPES_GRADIENT)
    gradient["intercept"] = jnp.full_like(gradient["intercept"], push)

    def step(number: Array, carry: tuple[optax.OptState, Array]) -> tuple[optax.OptState, Array]:
        inner, total = carry
        # The loss falls, or else a schedule that waits for a plateau would stop the optimizer.
        value = FIRST_LOSS / (1.0 + number)
        slope = unit_slope(start.params)._replace(value=value, gradient=gradient)
        stepped = stepper.step(start._replace(inner=inner), slope)
        return stepped.inner, total + (stepped.params["intercept"] - level).mean()

    _, total = lax.fori_loop(0, steps, step, (start.inner, jnp.zeros(())))
    return total
