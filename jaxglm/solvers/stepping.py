"""One step of any optax optimizer, called and read as its own documentation says.

An optimizer is known by the types in its state, however deep a wrapper or a chain has put them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree
from optax import contrib

from jaxglm.solvers.iterates import Iterate, Params, Slope, View

# The further arguments of `update` to offer, in turn: some optimizers reject any they do not use.
KEYWORDS = (
    ("value", "grad", "value_fn", "grad_fn", "obj_fn"),
    ("value", "grad", "value_fn"),
    ("value",),
    ("grad_fn",),
    (),
)
# These are judged at another point than the one where they take the gradient.
EVALUATED_ELSEWHERE = (optax.LookaheadState, contrib.SAMState, contrib.ScheduleFreeState)
# These leave the result as it is for some steps at a time.
PAUSING = (optax.LookaheadState, contrib.SAMState, optax.MultiStepsState, optax.ApplyEvery)
SEARCHING = (
    optax.ScaleByLBFGSState,
    optax.ScaleByZoomLinesearchState,
    optax.ScaleByBacktrackingLinesearchState,
)
# These add up their own steps, and would not learn that a projection has cut one short.
KEEPING_ACCOUNT = (contrib.ScheduleFreeState, contrib.DAdaptAdamWState)
# These mix the entries of a matrix. GaLore is newer than the oldest optax that is supported.
ROTATING = (contrib.MuonState, getattr(contrib, "GaLoreState", contrib.MuonState))


class _Fast(dict):
    """Plain parameters with the attribute that lookahead's `init` looks for, or else logs."""

    @property
    def fast(self) -> Params:
        return dict(self)


jax.tree_util.register_pytree_node(
    _Fast, lambda params: ((dict(params),), None), lambda _, children: children[0]
)


def state_types(transformation: optax.GradientTransformation, params: Params) -> tuple[type, ...]:
    """The types of the states inside an optimizer's state, from the outside in."""

    def types_at(start: Params) -> tuple[type, ...]:
        return tuple(type(state) for state in _states(transformation.init(start)))

    try:
        return types_at(_Fast(params))
    except (TypeError, ValueError):  # a mask has the structure of a plain dict
        return types_at(params)


def includes(types: tuple[type, ...], kinds: type | tuple[type, ...]) -> bool:
    """Whether any of a state's types is of one of these kinds."""
    return any(issubclass(found, kinds) for found in types)


@dataclass(frozen=True)
class Stepper:
    """A built optimizer, and the way to call it."""

    transformation: optax.GradientTransformation
    types: tuple[type, ...]
    keywords: tuple[str, ...]
    view: View

    def init(self, params: Params) -> Iterate:
        """The iterate before the first step."""
        if includes(self.types, optax.ScaleBySM3State):  # it cannot take a scalar
            params = params | {"intercept": jnp.atleast_1d(params["intercept"])}
        slow = params if self._looks_ahead else None
        return Iterate(params, slow, _without_keys(self._fresh(params)))

    def settle(self, iterate: Iterate) -> Iterate:
        """A first iterate with the dtypes that its steps give it, since a loop must keep them."""
        stepped = jax.eval_shape(lambda: self.update(iterate, unit_slope(iterate.params))[1])
        inner = jax.tree.map(lambda old, new: old.astype(new.dtype), iterate.inner, stepped)
        return iterate._replace(inner=inner)

    def step(self, iterate: Iterate, slope: Slope) -> Iterate:
        """The next iterate."""
        updates, inner = self.update(iterate, slope)
        inner = jax.tree.map(lambda old, new: new.astype(old.dtype), iterate.inner, inner)
        if iterate.slow is None:
            return Iterate(optax.apply_updates(iterate.params, updates), None, inner)
        fast = optax.apply_updates(iterate.params, updates.fast)
        return Iterate(fast, optax.apply_updates(iterate.slow, updates.slow), inner)

    def update(self, iterate: Iterate, slope: Slope) -> tuple[optax.Updates, optax.OptState]:
        """What optax's `update` returns, with the intercept shown as the view says."""
        if self.view is View.TRUE:
            return self._update(iterate, slope)
        intercept = _between_ascents(iterate.inner, iterate.params)["intercept"]
        if self.view is View.ZERO:
            return self._update_shifted(iterate, slope, -intercept)
        mirrored = self._update_shifted(iterate, slope, -2 * intercept)
        return jax.tree.map(_midpoint, self._update(iterate, slope), mirrored)

    def result(self, iterate: Iterate) -> Params:
        """The evaluation point: the parameters that the optimizer means a model to use."""
        params = iterate.params if iterate.slow is None else iterate.slow
        params = _between_ascents(iterate.inner, params)
        for state in _states(iterate.inner):
            if isinstance(state, contrib.ScheduleFreeState):
                state = state._replace(z=_filled(state.z, params))
                averaged = contrib.schedule_free_eval_params(state, params)
                params = optax.tree.cast(averaged, params["slopes"].dtype)
        return params

    @property
    def _looks_ahead(self) -> bool:
        return includes(self.types, optax.LookaheadState)

    def _fresh(self, params: Params) -> optax.OptState:
        return self.transformation.init(_Fast(params) if self._looks_ahead else params)

    def _update(self, iterate: Iterate, slope: Slope) -> tuple[optax.Updates, optax.OptState]:
        offered = {
            "value": slope.value,
            "grad": slope.gradient,
            "value_fn": slope.loss,
            "obj_fn": slope.loss,
            "grad_fn": lambda params, _: jax.grad(slope.loss)(params),
        }
        extra = {name: offered[name] for name in self.keywords}
        params = iterate.params
        shown = params if iterate.slow is None else optax.LookaheadParams(params, iterate.slow)
        inner = jax.tree.map(_like_key, iterate.inner, self._fresh(params))
        updates, inner = self.transformation.update(slope.gradient, inner, shown, **extra)
        return updates, _without_keys(inner)

    def _update_shifted(
        self, iterate: Iterate, slope: Slope, shift: Array
    ) -> tuple[optax.Updates, optax.OptState]:
        """`_update` in coordinates where `shift` is added to the intercept, past and present."""
        offset = optax.tree.zeros_like(iterate.params) | {"intercept": shift}
        back = offset | {"intercept": -shift}
        shifted = Iterate(
            _add_to_intercept(iterate.params, shift),
            None if iterate.slow is None else _add_to_intercept(iterate.slow, shift),
            self._shifted_state(iterate.inner, offset, back),
        )
        slope_there = slope._replace(loss=lambda at: slope.loss(_add_to_intercept(at, -shift)))
        updates, inner = self._update(shifted, slope_there)
        return updates, self._shifted_state(inner, back, offset)

    def _shifted_state(self, inner: optax.OptState, offset: Params, back: Params) -> optax.OptState:
        """The state, with `offset` added to its copies of the parameters. `back` is −`offset`."""

        def shift_copy(leaf: Array, plus: Array, minus: Array) -> Array:
            # A copy is the part of a fresh state that changes sign with the parameters.
            if plus is minus or not jnp.issubdtype(jnp.result_type(plus), jnp.floating):
                return leaf
            return leaf + jnp.where(plus == minus, 0, (plus - minus) / 2).astype(leaf.dtype)

        return _shift_momo(
            jax.tree.map(shift_copy, inner, self._fresh(offset), self._fresh(back)), offset
        )


def unit_slope(params: Params) -> Slope:
    """A stand-in for the data, where only shapes matter."""
    return Slope(_squared_norm(params), params, _squared_norm)


def _squared_norm(params: Params) -> Array:
    return optax.tree.norm(params, squared=True)


def _states(node: object) -> Iterator[Any]:
    """Every container in a state, from the outside in."""
    children = jax.tree.leaves(node, is_leaf=lambda child: child is not node)
    if all(child is not node for child in children):
        yield node
        for child in children:
            yield from _states(child)


def _filled(part: Any, params: Params) -> Params:
    """A state's entry for each parameter, taken from `params` where a mask has left one out."""
    if isinstance(part, dict):
        return {
            name: params[name] if isinstance(entry, optax.MaskedNode) else entry
            for name, entry in part.items()
        }
    flat, unravel = ravel_pytree(params)  # it is inside optax.flatten
    return unravel(part.astype(flat.dtype))


def _between_ascents(inner: optax.OptState, params: Params) -> Params:
    """The parameters without the adversarial steps that SAM has taken and will take back."""
    for state in _states(inner):
        if isinstance(state, contrib.SAMState) and state.cache is not None:
            cached = optax.tree.cast(_filled(state.cache, params), params["slopes"].dtype)
            params = optax.tree.where(state.steps_since_sync > 0, cached, params)
    return params


def _shift_momo(inner: optax.OptState, offset: Params) -> optax.OptState:
    """MoMo keeps no copy of the parameters, but their mean product with the gradient."""

    def is_momo(state: object) -> bool:
        return isinstance(state, contrib.MomoState | contrib.MomoAdamState)

    def shift(state: Any) -> Any:
        if not is_momo(state):
            return state
        gradient = _filled(state.exp_avg, optax.tree.zeros_like(offset))
        return state._replace(gamma=state.gamma + optax.tree.vdot(gradient, offset))

    return jax.tree.map(shift, inner, is_leaf=is_momo)


def _add_to_intercept(params: Params, shift: Array) -> Params:
    return params | {"intercept": params["intercept"] + shift}


def _midpoint(first: Array, second: Array) -> Array:
    return (first + second) / 2 if jnp.issubdtype(first.dtype, jnp.floating) else first


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _without_keys(inner: optax.OptState) -> optax.OptState:
    """The state as plain arrays, with the bits of each typed PRNG key in its place."""
    return jax.tree.map(
        lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else jnp.asarray(leaf), inner
    )


def _like_key(leaf: Array, fresh: Any) -> Array:
    """Undo `_without_keys` for one leaf, given the same leaf of a fresh state."""
    if not _is_key(fresh):
        return leaf
    return jax.random.wrap_key_data(leaf, impl=jax.random.key_impl(fresh))
