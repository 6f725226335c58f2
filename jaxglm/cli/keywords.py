"""A config's plain values as the Python keywords: families, optimizers and schedules by name."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from typing import Any

import jax
from jax.typing import ArrayLike

from jaxglm.cli.configs import BATCH, FAMILY, FIT, SWEEP, Config
from jaxglm.errors import unknown
from jaxglm.families import Family, as_family, as_link
from jaxglm.inputs.grid import expand
from jaxglm.inputs.options import SECOND_ORDER, Options


def _check_names(what: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise unknown(what, name, known)


def _schedules() -> dict[str, Callable[..., Any]]:
    import optax

    return {
        name.removesuffix("_schedule"): function
        for name, function in vars(optax.schedules).items()
        if inspect.isfunction(function) and not name.startswith("inject")
    }


class Schedule:
    """An optax schedule from a table, which shows as that table's contents in a sweep's results."""

    def __init__(self, schedule: object, **arguments: object) -> None:
        known = _schedules()
        name = str(schedule).removesuffix("_schedule")
        _check_names("schedule", [name], known)
        _check_names(f"argument of {name}:", arguments, inspect.signature(known[name]).parameters)
        self._function = known[name](**arguments)
        settings = ", ".join(f"{key}={value}" for key, value in arguments.items())
        self._text = f"{name}({settings})"

    def __call__(self, step: ArrayLike) -> jax.Array:
        return self._function(step)

    def __repr__(self) -> str:
        return self._text


def _built(value: Any) -> Any:
    """The value with each table that has a `schedule` made into one."""
    if isinstance(value, list):
        return list(map(_built, value))
    if not isinstance(value, dict):
        return value
    # TOML's keys are text, but a piecewise schedule's are steps.
    table: dict[Any, Any] = {
        int(key) if key.isdecimal() else key: _built(item) for key, item in value.items()
    }
    return Schedule(**table) if "schedule" in table else table


def _family(config: Config) -> Family:
    family = as_family(config["family"])
    params = {key: config[key] for key in FAMILY if key in config}
    if idle := [key for key in params if key not in family.params]:
        raise ValueError(
            f"The {family.name} family has no {idle[0]}. Leave it out, or choose another family."
        )
    return type(family)(**params)


def _solver(name: str, arguments: dict[str, Any]) -> str | Callable[..., Any]:
    if name.lower() in SECOND_ORDER:
        if arguments:
            raise ValueError(
                f"solver_args are for optax solvers such as 'adamw', not for solver={name!r}."
            )
        return name
    from jaxglm.solvers.optimizers import as_builder, hyperparameters

    builder = as_builder(name)
    taken = [key for key in hyperparameters(builder) if key != "learning_rate"]
    _check_names(f"key in solver_args for {name}:", arguments, taken)
    # It keeps the builder's identity, and so the default learning rate that the bare name gets.
    return functools.wraps(builder)(functools.partial(builder, **arguments)) if arguments else name


def keywords(config: Config, trust: bool) -> dict[str, Any]:
    """The keywords of `fit`, `sweep` or `fit_many`, checked as far as they can be without data."""
    shared = {key: config[key] for key in FIT if key in config}
    shared |= {
        "family": _family(config),
        "solver": _solver(config["solver"], _built(config.get("solver_args", {}))),
        "learning_rate": _built(config.get("learning_rate")),
        "trust": trust,
        "context": {},
    }
    options = Options.of(shared)
    own = {key: _built(config[key]) for key in (*SWEEP, *BATCH) if key in config}
    if "grid" in own:
        expand(own["grid"], options, options.family)
    if options.link is not None and options.link.lower() not in ("canonical", "softmax"):
        as_link(options.link)
    return shared | own
