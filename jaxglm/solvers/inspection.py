"""What tracing one step tells of an optimizer: how to call it, and whether it can run at all."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from optax import contrib

from jaxglm.errors import listing
from jaxglm.solvers import stepping
from jaxglm.solvers.fingerprint import jaxpr_text
from jaxglm.solvers.iterates import Iterate, Params, Shapes, Slope, View
from jaxglm.solvers.stepping import Stepper, includes

Build = Callable[[Mapping[str, Any]], optax.GradientTransformation]


class Traits(NamedTuple):
    """What is known of an optimizer before it has seen data."""

    text: str  # a digest of what it computes
    token: object  # unique to one with side effects, which another's program would not have
    types: tuple[type, ...]  # of the states in its state
    keywords: tuple[str, ...]  # that its `update` is given
    calls_loss: bool  # it evaluates the objective at points of its own
    searches: bool  # it is L-BFGS, or has a line search
    can_be_projected: bool

    @property
    def evaluated_elsewhere(self) -> bool:
        """Whether its result is another point than the one where it takes the gradient."""
        return includes(self.types, stepping.EVALUATED_ELSEWHERE)

    @property
    def pauses(self) -> bool:
        """Whether its result moves only once in several steps."""
        return includes(self.types, stepping.PAUSING)


def examine(
    build: Build, traced: Collection[str], shapes: Shapes, name: str | None
) -> tuple[Traits, str]:
    """An optimizer's traits, and what to call it. One that cannot take a step is refused."""
    values = dict.fromkeys(traced, jax.ShapeDtypeStruct((), shapes["slopes"].dtype))
    types = _state_types(build, values, shapes, name)
    name = _description(name, types)
    if includes(types, contrib.DifferentiallyPrivateAggregateState):
        raise ValueError(
            f"{name} cannot be used: dpsgd and differentially_private_aggregate need each row's "
            "own gradient, and the fit's start and scaling would not be private."
        )
    failures = []
    for keywords in stepping.KEYWORDS:
        try:
            return _traits(build, values, shapes, types, keywords), name
        except Exception as failure:  # an optimizer is a user's code, which may raise anything
            failures.append(failure)
    # That an optimizer has no use for an argument is not the reason why it fails without it.
    causes = [failure for failure in failures if "unexpected keyword" not in str(failure)]
    cause = (causes or failures)[0]
    raise _refusal(name, cause) from cause


def _description(name: str | None, types: tuple[type, ...]) -> str:
    if name:
        return f"The optimizer {name}"
    named = [kind.__name__ for kind in types if hasattr(kind, "_fields")]
    return f"The optimizer with {listing(dict.fromkeys(named))}" if named else "The optimizer"


def _refusal(name: str, cause: Exception) -> ValueError:
    reason = str(cause).strip().partition("\n")[0]
    return ValueError(
        f"{name} cannot take a compiled step on the parameters {{'intercept', 'slopes'}}. "
        f"It raised {type(cause).__name__}: {reason}"
    )


def _state_types(
    build: Build, values: Shapes, shapes: Shapes, name: str | None
) -> tuple[type, ...]:
    found: list[type] = []

    def look(values: Mapping[str, Array], params: Params) -> None:
        transformation = build(values)
        try:
            found.extend(stepping.state_types(transformation, params))
        except Exception as failure:
            maker = getattr(transformation.init, "__qualname__", "").partition(".")[0]
            raise _refusal(_description(name or maker, ()), failure) from failure

    jax.eval_shape(look, values, shapes)
    return tuple(found)


def _traits(
    build: Build,
    values: Shapes,
    shapes: Shapes,
    types: tuple[type, ...],
    keywords: tuple[str, ...],
) -> Traits:
    """The traits that a first step shows, if it can be taken with these keywords."""
    calls_loss = False

    def loss(params: Params) -> Array:
        nonlocal calls_loss
        calls_loss = True
        return stepping.unit_slope(params).value

    def first_step(values: Mapping[str, Array], params: Params) -> tuple[Iterate, Iterate, Params]:
        stepper = Stepper(build(values), types, keywords, View.TRUE)
        start = stepper.init(params)
        # The barrier makes each input a value of its own, of which nothing is known.
        inputs = (start, start.params, stepping.unit_slope(start.params).value)
        iterate, gradient, value = lax.optimization_barrier(inputs)
        stepped = stepper.step(iterate, Slope(value, gradient, loss))
        if jax.tree.map(jnp.shape, stepped) != jax.tree.map(jnp.shape, start):
            raise ValueError("a step changes the shape of its state or of the parameters.")
        return start, stepped, stepper.result(stepped)

    traced, outputs = jax.make_jaxpr(first_step, return_shape=True)(values, shapes)
    searches = includes(types, stepping.SEARCHING)
    rotates = includes(types, stepping.ROTATING) and shapes["slopes"].ndim > 1
    keeps_account = includes(types, stepping.KEEPING_ACCOUNT)
    return Traits(
        text=jaxpr_text(traced, (values, outputs)),
        token=object() if traced.effects else None,
        types=types,
        keywords=keywords,
        calls_loss=calls_loss,
        searches=searches,
        can_be_projected=not (searches or rotates or keeps_account),
    )
