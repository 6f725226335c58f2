"""Newton's method, one pass per iteration.

The state holds its next trial point and the line search is part of `update`, so the same function
runs in a compiled loop, under `vmap` with no lane waiting for another's search, and from a host
loop over files.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxglm.objective.passes import Sums
from jaxglm.penalty import Penalty
from jaxglm.solvers import proximal
from jaxglm.solvers.curvature import DenseModel, Model, ProductModel
from jaxglm.solvers.secants import Secants
from jaxglm.solvers.start import Null
from jaxglm.solvers.status import Status

PROBE = (
    1000.0  # how many Newton steps ahead to look when the optimum may be at infinity or on a wall
)
MAX_REJECTIONS = 60
MAX_WALLS = 60
ROUNDING_MARGIN = 8
RESIDUAL_SHARE = 0.01  # which is about the error of a coefficient, in standard errors
EFFECT_SHARE = 1e-4


class State(NamedTuple):
    coef: Any  # the last accepted point
    value: Any  # the objective there; infinite until there is one
    loss: Any  # Σw·loss there
    weight: Any  # Σw
    gradient: Any  # of the smooth terms
    step: Any
    decrement: Any  # twice what the full step should gain
    contraction: Any  # this decrement over the last
    dispersion: Any  # Σw·slope² / Σw·curvature: the decrement of a step as large as the residuals
    trial: Any  # where the next pass is wanted
    fraction: Any  # of the step, that the trial takes
    expected: Any  # whether that pass should give Fisher's curvature
    status: Any
    n_iter: Any
    rejections: Any  # in a row
    crawls: Any  # full steps in a row that converged only linearly
    arrived: Any  # the stopping rule holds
    walls: Any  # steps that left the domain
    aliased: Any
    secants: Secants | None
    history: Any


class Settings(NamedTuple):
    tol: Any
    max_iter: Any
    exact: Any  # the model is the whole Hessian, from the trial or very near it
    fresh: Any  # the model was made at the trial, and needs no correction
    noise: Any = 0.0  # the relative error of a value, where that is more than its dtype's


def init(coef: Any, memory: int = 0, history: int = 0) -> State:
    """The state before the first pass. `coef` may have leading axes, and may be a NumPy array."""
    xp, lanes = coef.__array_namespace__(), coef.shape[:-1]
    zero, count = xp.zeros(lanes, coef.dtype), xp.zeros(lanes, "int32")
    pairs = xp.zeros((*lanes, memory, coef.shape[-1]), coef.dtype)
    return State(
        coef=coef,
        value=zero + xp.inf,
        loss=zero + xp.nan,
        weight=zero,
        gradient=0 * coef,
        step=0 * coef,
        decrement=zero + xp.inf,
        contraction=zero,
        dispersion=zero,
        trial=coef,
        fraction=zero + 1,
        expected=count == 0,
        status=count + Status.RUNNING.code,
        n_iter=count,
        rejections=count,
        crawls=count,
        arrived=count != 0,
        walls=count,
        aliased=xp.zeros(coef.shape, bool),
        secants=Secants(pairs, pairs, xp.zeros((*lanes, memory), coef.dtype)) if memory else None,
        history=xp.full((*lanes, history), xp.nan, coef.dtype),
    )


def _select(condition: Array, chosen: Any, other: Any) -> Any:
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), chosen, other)


def _verdict(*cases: tuple[Array, Status]) -> Array:
    """The code of the first status whose condition holds."""
    code = jnp.int32(Status.RUNNING.code)
    for condition, status in reversed(cases):
        code = jnp.where(condition, jnp.int32(status.code), code)
    return code


def _target(
    coef: Array,
    gradient: Array,
    model: Model,
    secants: Secants | None,
    penalty: Penalty,
    classes: int,
    bar: Array,
) -> Array:
    """The minimiser of the quadratic model. A decrement below `bar` ends the fit."""
    if penalty.smooth and not isinstance(model, ProductModel):
        # An aliased coefficient goes to zero, and the columns that it repeats take over its share.
        drop = jnp.where(model.aliased, -coef, 0)
        pull = gradient + model.times(drop)
        return coef + drop - (model.solve(pull) if secants is None else secants.solve(model, pull))
    times = model.times if secants is None else secants.product(model)
    problem = proximal.Quadratic(coef, gradient, times, model.diagonal, penalty)
    if isinstance(model, DenseModel) and secants is None:
        return proximal.solve_exactly(problem, model.matrix)
    return proximal.approximate(problem, classes, bar / 100)


def drifts(coef: Any, step: Any, penalty: Penalty) -> Any:
    """Whether some sizeable coefficient, with no penalty to hold it, is moving outwards by a
    sizeable share.
    """
    sizeable = (
        abs(coef) > 1e-3 * abs(coef).max(axis=-1, keepdims=True) + jnp.finfo(coef.dtype).eps ** 0.25
    )
    return (penalty.unpenalised & sizeable & (step * coef > 1e-3 * coef**2)).any(axis=-1)


def update(
    state: State, sums: Sums, model: Model, penalty: Penalty, null: Null, settings: Settings
) -> State:
    """Accept or reject the trial that `sums` describes, and choose the next."""
    eps = jnp.finfo(state.coef.dtype).eps
    value = sums["loss"] / sums["weight"] + penalty.value(state.trial)
    gradient = sums["gradient"] / sums["weight"] + penalty.smooth_gradient(state.trial)
    finite, first = jnp.isfinite(value + gradient.sum()), jnp.isinf(state.value)

    # Near the optimum the values cannot rank two points, but the mean slope between them can.
    by_slope = (gradient + state.gradient) @ (state.trial - state.coef) / 2
    by_slope += penalty.kink_change(state.coef, state.trial)
    # A value near zero is a difference of terms about as large as a row's curvature.
    noise = (eps**0.6 + settings.noise) * jnp.abs(value)
    noise += ROUNDING_MARGIN**2 * eps * null.stiffness * null.unit**2
    close = jnp.abs(value - state.value) <= noise
    change = jnp.where(close, by_slope, value - state.value)
    gains = (state.fraction <= 1) & (change <= -1e-4 * state.fraction * state.decrement)

    accepted = _accept(state, value, gradient, sums, model, penalty, null, settings)
    rejected = _reject(state, value, gradient, change, penalty, settings)
    new = _select(finite & (first | gains), accepted, rejected)
    return _select(state.status == Status.RUNNING.code, new, state)


def _accept(
    state: State,
    value: Array,
    gradient: Array,
    sums: Sums,
    model: Model,
    penalty: Penalty,
    null: Null,
    rule: Settings,
) -> State:
    coef, first, eps = state.trial, jnp.isinf(state.value), jnp.finfo(value.dtype).eps
    secants = used = state.secants
    if secants is not None:
        secants = secants.add(coef - state.coef, gradient - state.gradient, ~first)
        used = secants._replace(inverse=jnp.where(rule.fresh, 0, secants.inverse))
    # The rule has no units: the step must be small beside the residuals, or lost in the rounding of
    # z.
    dispersion = sums["spread"] / sums["weight"] / model.stiffness
    bar = rule.tol**2 * dispersion
    target = _target(coef, gradient, model, used, penalty, len(null.flat), bar)
    step = target - coef
    decrement = jnp.abs(gradient @ step + penalty.kink_change(coef, target))
    # The first slopes spread z, which moves the mean of a bent μ. Offsetting that in the intercept
    # saves a pass.
    variance = jnp.maximum(decrement - penalty.ridge @ step**2, 0) / model.stiffness
    shift = null.bend * jnp.minimum(variance / 2, 2 / null.bend**2)
    shift = jnp.where(first & (coef == null.coef).all() & jnp.isfinite(shift), shift, 0) * (
        jnp.arange(len(coef)) == 0
    )
    target, step = target - shift, step - shift
    usable = (model.conditioning > 0) & jnp.isfinite(decrement)

    rounding = (ROUNDING_MARGIN * eps) ** 2 * (
        jnp.abs(model.diagonal) @ coef**2 + model.stiffness * null.unit**2
    )
    contraction = decrement / state.decrement
    crawling = rule.exact & (contraction > 0.1)
    small = (decrement <= bar) & (~crawling | (decrement <= eps**0.9 * dispersion))
    # Where convergence is plainly quadratic, the next decrement is known without a pass to measure
    # it.
    foreseen = (decrement <= jnp.minimum(1e4 * bar, 1e-8 * dispersion)) & (
        decrement * (100 * contraction) ** 2 <= bar
    )
    small |= rule.exact & rule.fresh & ~first & (state.walls == 0) & foreseen
    # Far out along a direction of separation nothing is left to gain, but the steps do not shrink.
    small |= decrement <= rounding
    drifting = small & rule.exact & (state.walls == 0) & drifts(coef, step, penalty)
    negligible = (decrement <= eps**0.9 * dispersion) | (decrement <= rounding)
    arrived = usable & small & ~drifting

    # Newton's method converges quadratically to a finite optimum, and only linearly to one at
    # infinity.
    crawls = jnp.where((crawling | drifting) & (state.fraction == 1), state.crawls + 1, 0)
    spent = (decrement <= eps**0.6 * dispersion) | (
        dispersion <= eps**0.5 * decrement
    )  # the gain, or every residual
    suspect = (crawls >= 3) & spent & ~negligible
    probe = jnp.where(arrived, state.walls > 0, suspect)
    perfect = (model.stiffness <= 1e-11 * null.stiffness) & penalty.unpenalised.all()
    # A column that only seems aliased in float32 keeps a gradient when the step has taken the
    # others' away.
    unexplained = (
        (gradient + model.times(step)) ** 2 > (decrement + rounding) * model.diagonal
        if eps > 1e-10
        else False
    )
    blurred = _blurred(coef, model, null, rounding, dispersion) if eps > 1e-10 else False
    n_iter = state.n_iter + ~first
    status = _verdict(
        (
            null.on_edge | (perfect & ~first) | (drifting & negligible & (crawls >= 4)),
            Status.SEPARATION,
        ),
        (~usable & state.expected & (state.walls > 0), Status.BOUNDARY),
        (~usable & state.expected, Status.STALLED),
        (arrived & ((model.aliased & unexplained).any() | blurred), Status.IMPRECISE),
        (arrived & ~probe, Status.CONVERGED),
        (state.walls >= MAX_WALLS, Status.BOUNDARY),
        (~arrived & (n_iter >= rule.max_iter), Status.MAX_ITER),
    )
    converged = status == Status.CONVERGED.code
    # An observed Hessian that is not positive definite sends the pass round again for Fisher's.
    retry = ~usable & (status == Status.RUNNING.code)
    step = jnp.where(usable, step, 0)
    ahead = penalty.project(coef + PROBE * jnp.where(arrived | penalty.unpenalised, step, 0))
    # The last step is taken without another pass: the quadratic model is exact for so small a step.
    last_gain = jnp.where(converged, decrement / 2, 0)
    last_saving = jnp.where(converged, last_gain + penalty.value(target) - penalty.value(coef), 0)
    return state._replace(
        coef=jnp.where(converged, target, coef),
        value=jnp.where(retry, jnp.inf, value - last_gain),
        weight=sums["weight"],
        loss=sums["loss"] - sums["weight"] * last_saving,
        gradient=gradient,
        step=step,
        decrement=jnp.where(usable, decrement, jnp.inf),
        contraction=contraction,
        dispersion=dispersion,
        trial=jnp.where(retry, coef, jnp.where(probe, ahead, target)),
        fraction=jnp.where(probe, PROBE, 1).astype(value.dtype),
        # Fisher's weights grow towards a wall of the domain, which turns the steps along it.
        expected=retry | ((state.walls > 0) & (state.fraction < 1)),
        status=status,
        n_iter=n_iter,
        rejections=0 * state.rejections,
        crawls=crawls,
        arrived=arrived,
        aliased=model.aliased,
        secants=secants,
        history=jnp.where(jnp.arange(len(state.history)) == n_iter, value, state.history),
    )


def _blurred(coef: Array, model: Model, null: Null, rounding: Array, dispersion: Array) -> Array:
    """Whether the rounding of z shows beside both the residuals and the fitted effects."""
    error = rounding / ROUNDING_MARGIN**2
    effects = jnp.abs(model.diagonal) @ (coef - null.coef) ** 2
    visible = (error > RESIDUAL_SHARE**2 * dispersion) & (error > EFFECT_SHARE**2 * effects)
    return visible & (dispersion > 0)


def _reject(
    state: State, value: Array, gradient: Array, change: Array, penalty: Penalty, rule: Settings
) -> State:
    probing, first, outside = state.fraction > 1, jnp.isinf(state.value), jnp.isnan(value)
    checking_wall = probing & state.arrived
    # The objective is lower a thousand steps on, and level there: the optimum is at infinity.
    slope = gradient @ (state.trial - state.coef) / PROBE
    level = (change <= -0.3 * state.decrement) & (
        jnp.abs(slope) <= jnp.finfo(value.dtype).eps ** 0.25 * state.decrement
    )

    promised = state.fraction * state.decrement
    shrink = jnp.where(
        outside, 0.3, jnp.clip(jnp.nan_to_num(promised / (2 * (change + promised))), 0.1, 0.5)
    )
    fraction = jnp.where(probing, 1, shrink * state.fraction)
    trial = penalty.project(state.coef + fraction * state.step)
    stuck = (state.rejections >= MAX_REJECTIONS) | (trial == state.coef).all()
    lost_in_noise = (
        ~probing & jnp.isfinite(value) & (state.decrement <= 100 * rule.tol**2 * state.dispersion)
    )
    walls = state.walls + (outside & ~probing & (state.fraction == 1))
    settled = lost_in_noise & (state.rejections >= 1) & (walls == 0)
    status = _verdict(
        (first, Status.INVALID_START),
        (checking_wall & outside, Status.BOUNDARY),
        (checking_wall | settled, Status.CONVERGED),
        (probing & level, Status.SEPARATION),
        (stuck & (walls > 0), Status.BOUNDARY),
        (stuck, Status.STALLED),
    )
    return state._replace(
        # A step too small to judge is still taken: it may be the one that sends an aliased
        # coefficient to zero.
        coef=jnp.where(settled & ~first, penalty.project(state.coef + state.step), state.coef),
        trial=trial,
        fraction=fraction,
        status=status,
        rejections=state.rejections + 1,
        crawls=jnp.where(probing, 0, state.crawls),
        walls=walls,
        expected=state.expected | (walls > state.walls),
    )


def restart(state: State, lanes: Any, coef: Any) -> State:
    """Have these lanes start afresh from `coef`, for a new kind of model. Works on NumPy arrays."""
    fresh = init(
        coef,
        0 if state.secants is None else state.secants.inverse.shape[-1],
        state.history.shape[-1],
    )
    fresh = fresh._replace(
        n_iter=state.n_iter, history=state.history, loss=state.loss, weight=state.weight
    )
    where = state.coef.__array_namespace__().where
    return jax.tree.map(
        lambda new, old: where(lanes.reshape(-1, *[1] * (old.ndim - 1)), new, old), fresh, state
    )


def outcome(state: State, null: Null) -> dict[str, Any]:
    """What is kept of a finished state."""
    kept = ("coef", "value", "loss", "weight", "step", "status", "n_iter", "aliased", "history")
    return {name: getattr(state, name) for name in kept} | {"flat": null.flat}
