"""The keywords that `fit`, `sweep` and `fit_many` share, and the checks on them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, Self

import numpy as np

from jaxglm.errors import unknown
from jaxglm.inputs.schema import PER_ROW

SECOND_ORDER = ("auto", "newton", "lbfgs")
TRAINING = ("learning_rate", "batch_size", "epochs", "patience")

_COUNT = (Integral, lambda value: value >= 1, "a whole number, 1 or more")
_RULES: dict[str, tuple[type, Callable[[Any], bool], str]] = {
    "alpha": (
        Real,
        lambda value: 0 <= value < np.inf,
        "a finite number, 0 or more (for several values, use sweep)",
    ),
    "l1_ratio": (Real, lambda value: 0 <= value <= 1, "between 0 (ridge) and 1 (lasso)"),
    "tol": (Real, lambda value: 0 <= value < np.inf, "a finite number, 0 or more"),
    "learning_rate": (
        Real,
        lambda value: 0 < value < np.inf,
        "a positive number or an optax schedule",
    ),
    "seed": (Integral, lambda value: 0 <= value < 2**32, "a whole number from 0 to 2**32 - 1"),
    "n": _COUNT,
    "max_iter": _COUNT,
    "batch_size": _COUNT,
    "epochs": _COUNT,
    "patience": _COUNT,
}


def check_setting(name: str, value: Any) -> Any:
    """A numeric setting as a Python number, or an error that says what it may be."""
    if name not in _RULES or (name == "learning_rate" and callable(value)):
        return value
    kind, allowed, rule = _RULES[name]
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(number, bool) or not isinstance(number, kind) or not allowed(number):
        raise ValueError(f"{name} must be {rule}, not {value!r}.")
    return number


@dataclass
class Options:
    """See docs/api.md for each keyword."""

    family: Any = "gaussian"
    link: Any = None
    intercept: bool = True
    offset: Any = None
    drop_first: bool | None = None
    weights: Any = None
    freq_weights: Any = None
    clusters: Any = None

    alpha: float = 0.0
    l1_ratio: float = 0.0
    penalty_factor: Any = None
    standardize: bool = False
    bounds: Any = None
    penalty_groups: Any = None

    solver: Any = "auto"
    tol: float | None = None
    max_iter: int | None = None
    start: Any = None
    learning_rate: Any = None
    batch_size: int | None = None
    epochs: int | None = None
    seed: int = 0
    validation: Any = None
    patience: int | None = None

    dtype: Any = None
    devices: Any = None
    checkpoint: Any = None
    progress: bool | None = None
    trust: bool = True
    context: Mapping[str, Any] | None = None

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        for name in keywords.keys() - cls.__dataclass_fields__.keys():
            raise TypeError(*unknown("keyword", name, [f.name for f in fields(cls)]).args)
        given = {
            name: check_setting(name, value)
            for name, value in keywords.items()
            if value is not None
        }
        for name in given.keys() & {"intercept", "drop_first", "standardize", "progress", "trust"}:
            if not isinstance(given[name], bool | np.bool_):
                raise TypeError(f"{name} must be True or False, not {given[name]!r}.")
            given[name] = bool(given[name])
        if isinstance(given.get("solver"), str):
            given["solver"] = given["solver"].lower()
        options = cls(**given)
        for name in TRAINING if not options.trains else ():
            if name in given:
                raise ValueError(
                    f"{name} is a setting of optax solvers, and solver={options.solver!r} takes "
                    "full passes. "
                    f"Leave {name} out, or choose a solver such as 'adam'."
                )
        if options.patience is not None and options.validation is None:
            raise ValueError(
                "patience stops on the validation loss, so it needs validation=(X, y)."
            )
        return options

    @property
    def trains(self) -> bool:
        """Whether the solver is an optax optimizer."""
        return not (isinstance(self.solver, str) and self.solver in SECOND_ORDER)

    @property
    def per_row(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in PER_ROW if getattr(self, key) is not None}

    @property
    def coding(self) -> dict[str, Any]:
        coding = {
            key: getattr(self, key) for key in ("intercept", "drop_first", "trust", "context")
        }
        if self.drop_first is None:
            # A penalty would shrink the other levels toward whichever one sorts first.
            coding["drop_first"] = "named" if self.alpha else True
        return coding
