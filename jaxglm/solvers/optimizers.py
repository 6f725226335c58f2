"""What `solver=` may be for optax: an optimizer, its name, or a function that builds one.

Importing this module does not import optax. Using a name or an optimizer does.
"""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxglm.errors import unknown
from jaxglm.solvers.fingerprint import program_text as program_text
from jaxglm.solvers.iterates import Shapes, View

if TYPE_CHECKING:
    from jaxglm.solvers.inspection import Traits
    from jaxglm.solvers.stepping import Stepper

NAMES = (
    "adabelief adadelta adafactor adagrad adam adamax adamaxw adamw adan amsgrad lamb lars lion "
    "nadam nadamw novograd polyak_sgd radam rmsprop rprop sgd sign_sgd yogi"
).split()
DEFAULT_RATE = 0.05
ADADELTA_RATE = 1.0  # it finds the size of its own steps
WITHOUT_SCHEDULES = ("optimistic_adam", "rprop", "sm3")
# At their default rate of None, adadelta climbs the loss and adafactor never comes to rest.
WITHOUT_USABLE_RATE = ("adadelta", "adafactor")
REQUIRED = inspect.Parameter.empty
RUN_SETTINGS = ("seed", "batch_size", "epochs", "patience")

Builder = Callable[..., Any]


def as_builder(solver: object) -> Builder:
    """The function that builds the optimizer which `solver` names, is or builds."""
    if isinstance(solver, str):
        if solver.lower() not in NAMES:
            raise unknown("solver", solver, ["auto", "newton", "lbfgs", *NAMES])
        import optax

        return getattr(optax, solver.lower())
    if _is_optimizer(solver):
        return lambda: solver
    if not callable(solver):
        raise TypeError(
            "solver must be a name, an optax optimizer or a function that builds one, "
            f"not {solver!r}."
        )
    return solver


def hyperparameters(builder: Builder) -> dict[str, Any]:
    """The arguments that a user may set, with their defaults: `REQUIRED` for one that has none."""
    named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    defaults = {
        name: parameter.default
        for name, parameter in inspect.signature(builder).parameters.items()
        if parameter.kind in named and name != "steps"
    }
    if defaults.get("learning_rate") is REQUIRED:
        defaults["learning_rate"] = None
    return defaults


def check_arguments(builder: Builder, given: Collection[str]) -> None:
    """Refuse settings that the builder does not take, and a builder that needs more."""
    takes = hyperparameters(builder)
    if unused := sorted(name for name in given if name not in takes):
        raise ValueError(
            f"{unused[0]} is set, but the solver does not take it: an optimizer that is already "
            "built has its own. Pass the function that builds it, such as optax.adam, or its name."
        )
    required = [name for name, default in takes.items() if default is REQUIRED]
    if missing := [name for name in required if name not in given]:
        raise ValueError(
            f"The solver function {_name(builder) or '<lambda>'} needs {missing[0]}. "
            "Pass the optimizer built, give the argument a default, or put it in a sweep's grid."
        )


def parameter_shapes(columns: int, classes: tuple[int, ...], dtype: Any, split: bool) -> Shapes:
    """What an optimizer sees. `split` slopes are a positive and a negative part."""
    parts = (2,) if split else ()
    return {
        "intercept": jax.ShapeDtypeStruct(classes, dtype),
        "slopes": jax.ShapeDtypeStruct((*parts, columns, *classes), dtype),
    }


def can_trace(
    builder: Builder, settings: Mapping[str, Any], key: str, steps: int, shapes: Shapes
) -> bool:
    """Whether the builder can do without this argument's value, so that one program serves all."""
    others = {name: value for name, value in settings.items() if name != key}
    try:
        Optimizer.of(builder, others, [key], steps, shapes)
    except (TypeError, ValueError):  # if tracing was not the cause, the run itself will say so
        return False
    return True


@dataclass(frozen=True)
class Optimizer:
    """A builder with its fixed arguments, for parameters of one shape.

    Two are equal when they compute the same thing, and then they share a compiled program.
    """

    traits: "Traits"
    view: View
    build: Callable[[Mapping[str, Any]], Any] = field(compare=False)  # from the traced arguments
    shapes: Shapes = field(compare=False)
    name: str = field(compare=False)

    @classmethod
    def of(
        cls,
        builder: Builder,
        fixed: Mapping[str, Any],
        traced: Collection[str],
        steps: int,
        shapes: Shapes | None = None,
    ) -> "Optimizer":
        """The optimizer for a run of `steps` steps, or a ValueError that says why it cannot run.

        `traced` names the arguments whose values come later. Without `shapes` there are two slopes.
        """
        from jaxglm.solvers.inspection import examine

        arguments = {**_implied_arguments(builder, {*fixed, *traced}, steps), **fixed}

        def build(values: Mapping[str, Any]) -> Any:
            optimizer = builder(**arguments, **values)
            if not _is_optimizer(optimizer):
                raise TypeError(
                    f"The solver function must return an optax optimizer, not {optimizer!r}."
                )
            return optimizer

        shapes = shapes or parameter_shapes(2, (), float, split=False)
        traits, name = examine(build, traced, shapes, _name(builder))
        return cls(traits, View.TRUE, build, shapes, name)

    @property
    def text(self) -> str:
        """A digest of what the optimizer computes."""
        return self.traits.text

    def stepper(self, values: Mapping[str, Any]) -> "Stepper":
        """The optimizer at these values of its traced arguments."""
        from jaxglm.solvers.stepping import Stepper

        return Stepper(self.build(values), self.traits.types, self.traits.keywords, self.view)

    def sparing_intercept(
        self, values: list[dict[str, float]], steps: int
    ) -> dict["Optimizer", np.ndarray]:
        """The optimizer in forms whose weight decay spares the intercept, and the runs of each.

        `values` has the traced arguments of each run.
        """
        from jaxglm.solvers.decay import choose_views

        runs: dict[Optimizer, list[int]] = {}
        for run, view in enumerate(choose_views(self, values, steps)):
            runs.setdefault(replace(self, view=view), []).append(run)
        return {optimizer: np.array(numbers) for optimizer, numbers in runs.items()}

    def check_rows(self, minibatches: bool, streamed: bool) -> None:
        """Refuse rows that come in a way that the optimizer cannot use."""
        if self.traits.searches and (minibatches or streamed):
            raise ValueError(
                f"{self.name} cannot be used here. L-BFGS and line searches need the full batch "
                "in memory: on minibatches they would chase noise. Leave batch_size out, or use "
                "solver='lbfgs' or a stochastic optimizer such as 'adam'."
            )
        if self.traits.calls_loss and streamed and not minibatches:
            raise ValueError(
                f"{self.name} reads a step's rows more than once, so they must be in memory. "
                "Give a batch_size."
            )

    def check_constraints(self) -> None:
        """Refuse L1 or bounds where projecting after each step would solve another problem."""
        if not self.traits.can_be_projected:
            raise ValueError(
                f"{self.name} knows nothing of an L1 penalty or of bounds. "
                "Use solver='lbfgs', 'auto' or 'adam'."
            )


def _is_optimizer(value: object) -> bool:
    """Some optimizers, such as `optax.MultiSteps`, have these two methods but no common type."""
    methods = (getattr(value, name, None) for name in ("init", "update"))
    return not isinstance(value, type) and all(map(callable, methods))


def _name_in_optax(builder: Builder) -> str | None:
    """The builder's name, if it is one of optax's own, or wraps one."""
    import optax

    original = inspect.unwrap(builder)
    members = [*vars(optax).items(), *vars(optax.contrib).items()]
    return next((name for name, member in members if member is original), None)


def _name(builder: Builder) -> str | None:
    """What to call the builder in a message, unless it is anonymous."""
    name = _name_in_optax(builder) or getattr(builder, "__name__", "")
    return name if name.isidentifier() else None


def _implied_arguments(builder: Builder, given: Collection[str], steps: int) -> dict[str, Any]:
    """The number of steps, and a learning rate where the builder needs one and has none."""
    taken = inspect.signature(builder).parameters
    arguments: dict[str, Any] = {"steps": steps} if "steps" in taken else {}
    rate = taken.get("learning_rate")
    if rate is None or "learning_rate" in given:
        return arguments
    if rate.default is REQUIRED or _name_in_optax(builder) in WITHOUT_USABLE_RATE:
        arguments["learning_rate"] = _default_rate(builder, steps)
    return arguments


def _default_rate(builder: Builder, steps: int) -> float | Callable:
    """A cosine decay for those of optax's own builders that take a schedule, or else a constant."""
    import optax

    name = _name_in_optax(builder)
    if name is None or name in WITHOUT_SCHEDULES:
        return DEFAULT_RATE
    return optax.cosine_decay_schedule(ADADELTA_RATE if name == "adadelta" else DEFAULT_RATE, steps)
