"""What `solver=` may be when it is an optax optimizer: one, its name, or a function that builds one."""

import functools
import hashlib
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
import optax

from jaxglm.errors import unknown

NAMES = (
    "adabelief adadelta adafactor adagrad adam adamax adamaxw adamw adan amsgrad lamb lars lion nadam nadamw novograd "
    "polyak_sgd radam rmsprop rprop sgd sign_sgd yogi"
).split()
DEFAULT_RATE = 0.05
REQUIRED = inspect.Parameter.empty
RUN_SETTINGS = ("seed", "batch_size", "epochs", "patience")


def program_text(function: Callable, *args: Any) -> str:
    """A digest of what a function computes, which is the same for two builds of one optimizer or family."""
    traced = jax.make_jaxpr(function)(*args)
    digest = hashlib.sha256(re.sub(r"0x[0-9a-f]+", "", str(traced)).encode())
    for constant in traced.consts:
        digest.update(np.asarray(constant).tobytes())
    return digest.hexdigest()


def as_builder(solver: Any) -> Callable:
    if isinstance(solver, str):
        if solver.lower() not in NAMES:
            raise unknown("solver", solver, ["auto", "newton", "lbfgs", *NAMES])
        return getattr(optax, solver.lower())
    if isinstance(solver, optax.GradientTransformation):
        return lambda: solver
    if not callable(solver):
        raise TypeError(
            f"solver must be a name, an optax optimizer or a function that builds one, not {solver!r}."
        )
    return solver


def hyperparameters(builder: Callable) -> dict[str, Any]:
    """The arguments that a user may set, with their defaults: `REQUIRED` for one that has none."""
    named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    taken = inspect.signature(builder).parameters.values()
    return {
        p.name: None if p.name == "learning_rate" and p.default is p.empty else p.default
        for p in taken
        if p.kind in named and p.name != "steps"
    }


def can_trace(builder: Callable, settings: dict[str, Any], key: str, steps: int) -> bool:
    """Whether the builder can do without this argument's actual value, so that one program serves all values."""
    try:
        Optimizer.of(
            builder, {name: value for name, value in settings.items() if name != key}, [key], steps
        )
    except (jax.errors.JAXTypeError, TypeError):
        return False
    return True


@dataclass(frozen=True)
class Optimizer:
    """A builder with its fixed arguments. Two are equal when they compute the same thing, and then share a program."""

    text: str
    build: Callable[[dict[str, Any]], optax.GradientTransformationExtraArgs] = field(compare=False)
    searches: bool = field(compare=False)  # it has a line search
    tracks_parameters: bool = field(
        compare=False
    )  # it keeps iterates of its own, so it must be shown the true ones

    @classmethod
    def of(
        cls, builder: Callable, fixed: dict[str, Any], traced: list[str], steps: int
    ) -> "Optimizer":
        taken = inspect.signature(builder).parameters
        fixed = fixed | ({"steps": steps} if "steps" in taken else {})
        rate = taken.get("learning_rate")
        if (
            rate is not None
            and rate.default is rate.empty
            and "learning_rate" not in {*fixed, *traced}
        ):
            decaying = getattr(builder, "__module__", "").startswith("optax")
            fixed["learning_rate"] = (
                optax.cosine_decay_schedule(DEFAULT_RATE, steps) if decaying else DEFAULT_RATE
            )

        def build(values: dict[str, Any]) -> optax.GradientTransformationExtraArgs:
            optimizer = builder(**fixed, **values)
            if not isinstance(optimizer, optax.GradientTransformation):
                raise TypeError(
                    f"The solver function must return an optax optimizer, not {optimizer!r}."
                )
            return optax.with_extra_args_support(optimizer)

        def one_step(values: dict[str, Any], params: Any) -> Any:
            optimizer, value_fn = build(values), functools.partial(optax.tree.norm, squared=True)
            state = optimizer.init(params)
            states.append(repr(jax.tree.structure(state)))
            return optimizer.update(
                params, state, params, value=value_fn(params), grad=params, value_fn=value_fn
            )

        states: list[str] = []
        text = program_text(
            one_step, dict.fromkeys(traced, 0.1), {"intercept": np.ones(()), "slopes": np.ones(2)}
        )
        return cls(
            text,
            build,
            "Linesearch" in states[0] or "LBFGS" in states[0],
            "ScheduleFree" in states[0],
        )
