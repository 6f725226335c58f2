"""An exponential family, p(y | η, φ) = b(y, φ)·exp((η·T(y) − a(η)) / φ), defined by its
log-partition a.
"""

import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxglm.families import inversion
from jaxglm.families.links import in_precision_of


class Parts(NamedTuple):
    """All of a family but its parameters. Families with equal parts share compiled programs."""

    log_partition: Callable
    statistic: Callable | None = None
    log_base: Callable | None = None
    support: Callable | None = None
    support_text: str = "in the family's support"
    domain: Callable | None = None
    start: float | tuple[float, ...] = 0.0
    dispersion: float | None = 1.0
    sampler: Callable | None = None
    link: Any = None
    ranges: tuple[tuple[str, tuple[float, float]], ...] = ()
    natural: Callable | None = None
    saturated: Callable | None = None
    deviance: Callable | None = None
    log_peak: Callable | None = None
    weights_scale_dispersion: bool = False
    pearson_in_likelihood: bool = False
    name: str = "custom"


class Family:
    """An exponential family. Only `log_partition` is required.

    Each function is written for one observation, and receives by keyword the `params` that it
    names.

    Args:
        log_partition: a(η), for a scalar or a vector η.
        params: the family's own parameters. One that is `None` is estimated by maximum likelihood.
        ranges: the open interval of each estimated parameter, by name; (0, ∞) by default.
        statistic: T(y); y itself by default. Its shape is the shape of η.
        log_base: log b(y) or log b(y, φ), for the log-likelihood.
        support: whether each y in an array is possible. `support_text` finishes the sentence "y
            must be …".
        domain: whether η is allowed. Without it, η is allowed where a(η) is a number.
        start: an η inside the domain, where 0 is not.
        dispersion: φ, or `None` to estimate it.
        sampler: (NumPy generator, means, dispersions) → one draw per mean.
        link: the default link; the canonical one if `None`.
        natural: the inverse of ∇a, in closed form.
        saturated: sup η·T(y) − a(η) as a function of y, in closed form.
        deviance: (z, T(y), link) → the unit deviance, in a form that keeps its digits.
        log_peak: (y, φ) → log p(y) when the mean is y; a form of `log_base` that keeps its digits.
        weights_scale_dispersion: in the log-likelihood, a weight divides φ rather than repeating
            the row.
        pearson_in_likelihood: the log-likelihood is taken at the Pearson dispersion, not the mean
            deviance.
        name: what tables and messages call the family. It changes no result.
    """

    # Which built-in family this is. Special cases ask this, since `name` is only a label.
    kind: ClassVar[str] = "custom"
    parts: Parts
    _params: dict[str, Any]

    def __init__(
        self,
        log_partition: Callable,
        *,
        params: Mapping[str, Any] | None = None,
        ranges: Mapping[str, tuple[float, float]] | None = None,
        start: ArrayLike = 0.0,
        **parts: Any,
    ) -> None:
        for key, part in {"log_partition": log_partition, **parts}.items():
            if key not in Parts._fields:
                raise TypeError(
                    f"A family has no part {key!r}. "
                    f"Its parts are params, {', '.join(Parts._fields)}."
                )
            if (
                "Callable" in str(Parts.__annotations__[key])
                and part is not None
                and not callable(part)
            ):
                raise TypeError(f"The family's {key} must be a function, not {part!r}.")
        first = np.asarray(start, float)
        self.parts = Parts(
            log_partition,
            start=tuple(first.tolist()) if first.ndim else float(first),
            ranges=tuple((key, (low, high)) for key, (low, high) in (ranges or {}).items()),
            **parts,
        )
        self._params = dict(params or {})

    def __init_subclass__(cls) -> None:
        _register(cls)

    @property
    def name(self) -> str:
        return self.parts.name

    @property
    def params(self) -> Mapping[str, Any]:
        return MappingProxyType(self._params)

    def with_params(self, **params: Any) -> Self:
        return _assemble(type(self), self.parts, {**self._params, **params})

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Family) or (self.parts, self._params.keys()) != (
            other.parts,
            other._params.keys(),
        ):
            return False
        return all(np.array_equal(value, other._params[key]) for key, value in self._params.items())

    def __hash__(self) -> int:
        return hash(self.parts)

    def __repr__(self) -> str:
        params = ", ".join(f"{key}={value}" for key, value in self._params.items())
        return f"{type(self).__name__}({params})"

    def call(self, function: Callable, *args: Any) -> Any:
        """Call one of the parts with the parameters, and as many of the arguments, as it takes."""
        count, names = _signature(function, tuple(self._params))
        value = function(*args[:count], **{name: self._params[name] for name in names})
        return in_precision_of(value, *args) if self.kind == "custom" else value

    def log_partition(self, eta: ArrayLike) -> Array:
        """a(η), and NaN outside the domain."""
        value = self.call(self.parts.log_partition, eta)
        if self.parts.domain is None:
            return value
        return value + jnp.where(jnp.all(self.call(self.parts.domain, eta)), 0, jnp.nan)

    def statistic(self, y: Array) -> Array:
        """T(y)."""
        if (statistic := self.parts.statistic) is None:
            return y
        labels = not self._params and _wants_integers(statistic, y.shape)
        return jnp.asarray(self.call(statistic, y.astype(jnp.int32) if labels else y), y.dtype)

    def mean(self, eta: ArrayLike) -> Array:
        """E[T(y)] = ∇a(η), for one η or an array of them; NaN outside the domain."""
        return self._each(jax.grad(self.log_partition), eta)

    def variance(self, eta: ArrayLike, dispersion: ArrayLike = 1.0) -> Array:
        """Var[T(y)] = φ·∇²a(η), for one η or an array of them; NaN outside the domain."""
        return self._each(jax.hessian(self.log_partition), eta) * dispersion

    def natural(self, mean: Array) -> Array:
        """The η with this mean."""
        if self.parts.natural is not None:
            return self.call(self.parts.natural, mean)
        return inversion.natural_parameter(self.log_partition, mean, self.start_like(mean))

    def saturated(self, y: Array) -> Array:
        """sup η·T(y) − a(η); NaN where it is infinite or cannot be found."""
        if self.parts.saturated is not None:
            return self.call(self.parts.saturated, y)
        statistic = self.statistic(y)
        return inversion.conjugate(self.log_partition, statistic, self.start_like(statistic))

    def start_like(self, eta: Array) -> Array:
        return jnp.broadcast_to(jnp.asarray(self.parts.start, eta.dtype), eta.shape)

    def for_vectors(self, size: int) -> Self:
        """The family, with a start that says that η is a vector if nothing else does."""
        if self._is_vector(size):
            return self
        start = tuple(np.broadcast_to(self.parts.start, size).tolist())
        return _assemble(type(self), self.parts._replace(start=start), self._params)

    def _is_vector(self, size: int) -> bool:
        """Whether so many numbers are one η, rather than one η each."""
        if isinstance(self.parts.start, tuple):
            return True
        unset = {key: 1.5 for key, value in self._params.items() if value is None}
        family = self.with_params(**unset)
        if self.parts.statistic is not None and _shape_of(family.statistic, ()):
            return True
        if _shape_of(family.log_partition, ()) != ():
            return True
        # A scalar family that sums a series also reduces a vector, but only one of that length.
        return all(_shape_of(family.log_partition, (n,)) == () for n in (size, size + 2))

    def _each(self, function: Callable, eta: ArrayLike) -> Array:
        def inside(eta: Array) -> Array:
            # A derivative's formula may give a number where a(η) itself has none.
            return jnp.where(jnp.isnan(self.log_partition(eta)), jnp.nan, function(eta))

        eta = jnp.asarray(eta) * 1.0
        each: Callable = inside
        for _ in range(eta.ndim and eta.ndim - self._is_vector(eta.shape[-1])):
            each = jax.vmap(each)
        return each(eta)


def _shape_of(function: Callable, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """The shape of the result for an argument of this shape, or `None` if it takes no such one."""
    try:
        return jax.eval_shape(function, np.zeros(shape, np.float32)).shape
    except (TypeError, ValueError, IndexError):
        return None


@functools.lru_cache(maxsize=512)
def _signature(function: Callable, params: tuple[str, ...]) -> tuple[int | None, tuple[str, ...]]:
    """How many positional arguments a function needs, and which of these parameters it takes."""
    try:
        taken = inspect.signature(function).parameters.values()
    except ValueError:
        return 1, ()
    kinds, positional = {p.kind for p in taken}, inspect.Parameter.KEYWORD_ONLY
    names = (
        params
        if inspect.Parameter.VAR_KEYWORD in kinds
        else tuple(p.name for p in taken if p.name in params)
    )
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        return None, names
    needed = [p for p in taken if p.kind < positional and p.name not in params]
    return max(
        sum(p.default is p.empty or p.name in ("dispersion", "phi") for p in needed), 1
    ), names


@functools.lru_cache(maxsize=512)
def _wants_integers(statistic: Callable, shape: tuple[int, ...]) -> bool:
    """Whether a statistic objects to a float y, as `one_hot` and indexing do."""
    try:
        with warnings.catch_warnings(action="error", category=DeprecationWarning):
            jax.eval_shape(statistic, np.zeros(shape, np.float32))
    except (DeprecationWarning, TypeError, IndexError):
        return True
    return False


def _assemble(cls: type, parts: Parts, params: dict[str, Any]) -> Any:
    family: Any = object.__new__(cls)
    family.parts, family._params = parts, params
    return family


def _register(cls: type) -> None:
    """Make a family a pytree whose leaves are its parameters."""
    jax.tree_util.register_pytree_node(
        cls,
        lambda family: ((family._params,), family.parts),
        lambda parts, leaves: _assemble(cls, parts, *leaves),
    )


_register(Family)
