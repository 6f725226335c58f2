"""A family joined to a link: the loss of one observation in terms of its linear predictor z."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxglm.families import inversion
from jaxglm.families.family import Family
from jaxglm.families.links import Link
from jaxglm.linalg import solve_semidefinite


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Likelihood:
    """A method takes one observation unless it says otherwise. `link=None` is canonical, z = η."""

    family: Family
    link: Link | None = field(metadata={"static": True})
    shape: tuple[int, ...] = field(default=(), metadata={"static": True})

    def with_params(self, params: dict[str, Any]) -> Self:
        return replace(self, family=self.family.with_params(**params))

    @property
    def link_name(self) -> str:
        if self.link is None:
            return "softmax" if self.family.kind == "multinomial" else "canonical"
        return self.link.name

    @property
    def loss_is_deviance(self) -> bool:
        """Whether `loss` is half the deviance, rather than that less a term in y alone."""
        return self._stable or self.family.parts.saturated is not None

    @property
    def has_density(self) -> bool:
        return self.family.parts.log_base is not None or self.family.parts.log_peak is not None

    @property
    def quadratic(self) -> bool:
        return self.family.kind == "gaussian" and self._canonical

    @property
    def _stable(self) -> bool:
        return self.family.parts.deviance is not None and self.link is not None

    @property
    def _canonical(self) -> bool:
        pairs = (("gaussian", "identity"), ("binomial", "logit"), ("poisson", "log"))
        return self.link is None or (
            self._stable and (self.family.kind.removeprefix("quasi"), self.link.kind) in pairs
        )

    def mean(self, z: Array) -> Array:
        return jax.grad(self.family.log_partition)(z) if self.link is None else self.link.mean(z)

    def predictor(self, mean: Array) -> Array:
        """The z with this mean."""
        if self.link is None:
            return self.family.natural(mean)
        return (
            self.link.predictor(mean)
            if self.link.predictor
            else inversion.inverse(self.link.mean, mean)
        )

    def _kernel(self, z: Array, statistic: Array) -> Array:
        """a(η) − η·T, give or take a term in T alone."""
        if self.family.parts.deviance is not None and self.link is not None:
            return self.family.call(self.family.parts.deviance, z, statistic, self.link) / 2
        eta = z if self.link is None else self.family.natural(self.link.mean(z))
        return self.family.log_partition(eta) - (eta * statistic).sum()

    def loss(self, z: Array, y: Array) -> Array:
        """What the solvers minimise. It is NaN outside the domain, and infinite on overflow."""
        loss = self._kernel(z, self.family.statistic(y))
        return (
            loss + self.family.saturated(y) if self.loss_is_deviance and not self._stable else loss
        )

    def deviance(self, z: Array, y: Array) -> Array:
        return 2 * (
            self.loss(z, y) if self.loss_is_deviance else self.loss(z, y) + self.family.saturated(y)
        )

    def loss_and_slope(self, z: Array, y: Array) -> tuple[Array, Array]:
        loss = functools.partial(self.loss, y=y)
        # Forward mode fuses into one loop where z is a scalar.
        return (
            jax.value_and_grad(loss)(z) if self.shape else jax.jvp(loss, (z,), (jnp.ones_like(z),))
        )

    def _second_derivative(self, z: Array, statistic: Array) -> Array:
        kernel = functools.partial(self._kernel, statistic=statistic)
        if self.shape:
            return jax.hessian(kernel)(z)
        one = jnp.ones_like(z)
        return jax.jvp(lambda z: jax.jvp(kernel, (z,), (one,))[1], (z,), (one,))[1]

    def curvature(self, z: Array, y: Array, expected: Array | bool) -> Array:
        """The loss's second derivative: observed, or expected (Fisher's), never negative."""
        observed = self._second_derivative(z, self.family.statistic(y))
        if self._canonical or expected is False:
            return observed
        return jnp.where(expected | ~jnp.isfinite(observed), self.information(z), observed)

    def information(self, z: Array) -> Array:
        """Fisher's curvature.

        The loss is linear in T, so this is the observed one at T = μ; if canonical, at any T.
        """
        if self._canonical:
            return self._second_derivative(z, jnp.zeros_like(z))
        return jnp.maximum(self._second_derivative(z, self.mean(z)), 0)

    def pearson(self, z: Array, y: Array) -> Array:
        """(T − μ)² / V(μ), as the squared score over the information, which holds in the tails."""
        slope, information = self.loss_and_slope(z, y)[1], self.information(z)
        if self.shape:
            return slope @ solve_semidefinite(information, slope)
        return jnp.where(slope == 0, 0, slope * (slope / jnp.where(slope == 0, 1, information)))

    def log_density(self, z: Array, y: Array, dispersion: Array, weight: Array) -> Array:
        """The log-likelihood of a row with this prior weight.

        Without `log_base`, b is taken as 1.
        """
        family, parts = self.family, self.family.parts
        dispersion, repeats = (
            (dispersion / weight, 1) if parts.weights_scale_dispersion else (dispersion, weight)
        )
        if parts.log_peak is not None:
            return repeats * (
                family.call(parts.log_peak, y, dispersion) - self.deviance(z, y) / (2 * dispersion)
            )
        base = 0 if parts.log_base is None else family.call(parts.log_base, y, dispersion)
        kernel = self._kernel(z, family.statistic(y)) - (family.saturated(y) if self._stable else 0)
        return repeats * (base - kernel / dispersion)

    def scales(self, z: Array) -> tuple[Array, Array]:
        """The trace of the expected curvature at z, and the change in z that doubles the mean."""
        mean, slope = jax.jvp(self.mean, (z,), (jnp.ones_like(z),))
        stiffness = jnp.trace(jnp.atleast_2d(self._second_derivative(z, mean)))
        return stiffness, jnp.ones_like(stiffness) if self.shape else jnp.nan_to_num(
            jnp.abs(mean / slope), posinf=0
        )

    def bend(self, z: Array) -> Array:
        """μ″/μ′ for a scalar z, or else 0."""
        if self.shape:
            return jnp.zeros((), z.dtype)
        one = jnp.ones_like(z)
        slope, second = jax.jvp(lambda z: jax.jvp(self.mean, (z,), (one,))[1], (z,), (one,))
        return jnp.where(jnp.isfinite(second / slope), second / slope, 0)

    def off_the_plane(self, y: Array) -> Array:
        """For each row, whether T(y) breaks a linear rule that every mean keeps, as those of a
        softmax sum to 1. The loss of such a row falls without limit along a flat direction.
        """
        family = self.family
        if family.kind == "multinomial":
            return jax.vmap(family.statistic)(y).sum(axis=1) != 1
        start = family.start_like(jnp.zeros(self.shape, y.dtype))
        plane = inversion.Plane.of(family.log_partition, start)
        return jax.lax.map(lambda y: plane.misses(family.statistic(y)), y, batch_size=4096)

    def flat_direction(self, dtype: Any) -> Array:
        """The unit vector along which a vector η moves without changing the model, as in softmax;
        else zeros.
        """
        start = self.family.start_like(jnp.zeros(self.shape, dtype))
        values, vectors = jnp.linalg.eigh(jax.hessian(self.family.log_partition)(start))
        return jnp.where(values[0] < 100 * jnp.finfo(dtype).eps * values[-1], vectors[:, 0], 0)
