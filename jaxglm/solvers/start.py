"""Where a fit starts: the intercept alone, and the scales against which its progress is judged."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxglm.families import Likelihood
from jaxglm.objective.passes import Sums


class Null(NamedTuple):
    weight: Any  # Σw
    coef: Any
    level: Any  # the linear predictor that gives the mean response
    stiffness: Any  # a row's curvature there
    unit: Any  # the change in z that doubles the mean, to first order: z is known to ε times this
    bend: Any  # see `Likelihood.bend`; 0 without an intercept
    on_edge: Any  # every y is at the same edge of the support, so no finite intercept fits
    flat: Any  # (K,): see `Likelihood.flat_direction`


def null_model(likelihood: Likelihood, survey: Sums, width: int, intercept: bool) -> Null:
    """The start for a design with `width` columns."""
    family, mean = likelihood.family, survey["statistic"] / survey["weight"]
    inner = family.mean(family.start_like(mean))
    on_edge = ~jnp.isfinite(family.natural(mean)).all() & jnp.isfinite(mean).all()
    mean = jnp.where(on_edge, mean + jnp.finfo(mean.dtype).eps ** 0.6 * (inner - mean), mean)
    z = likelihood.predictor(mean)
    # A link may not reach the mean, as the log does not reach a negative one.
    z = jnp.where(jnp.isfinite(z).all(), z, family.start_like(z) if likelihood.link is None else 1)
    level, (stiffness, unit) = z, likelihood.scales(z)
    if "offset" in survey:
        shift = survey["offset"] / survey["weight"]
        if likelihood.link_name == "log":
            exposure = jnp.log(survey["exposure"] / survey["weight"])
            shift = jnp.where(jnp.isfinite(exposure), exposure, shift)
        z -= shift
    flat: Array = likelihood.flat_direction(z.dtype) if likelihood.shape else jnp.zeros(1, z.dtype)
    coef = jnp.pad(
        z.ravel() if intercept else jnp.zeros(z.size, z.dtype), (0, (width - 1) * z.size)
    )
    certain = intercept and not likelihood.shape and family.parts.natural is not None
    return Null(
        survey["weight"],
        coef,
        level,
        stiffness,
        unit,
        intercept * likelihood.bend(level),
        on_edge & certain,
        flat,
    )


def pinned(flat: Any, unpenalised: Any) -> Any:
    """The coefficients to hold still so that a flat direction leaves the Hessian invertible: one
    class of a column.
    """
    if flat.shape[-1] == 1:
        return unpenalised & False
    first = (abs(flat) > 1e-3) & ((abs(flat) > 1e-3).cumsum(axis=-1) == 1)
    by_class = unpenalised.reshape(*unpenalised.shape[:-1], -1, flat.shape[-1])
    return (by_class & first[..., None, :]).reshape(unpenalised.shape)


def identify(coef: Any, flat: Any, unpenalised: Any, lower: Any = None, upper: Any = None) -> Any:
    """Fix (..., p, K) coefficients along the flat direction, wherever no penalty has.

    With no penalty at all the first class is zero, as in R. Otherwise the classes are treated
    alike. Bounds may stop the coefficients short of that.
    """
    xp = coef.__array_namespace__()
    first = pinned(flat, xp.ones(flat.shape, bool))
    reference = xp.where(unpenalised.all(axis=(-1, -2))[..., None], first, flat)[..., None, :]
    along = (flat[..., None, :] * reference).sum(axis=-1, keepdims=True)
    move = -(unpenalised * flat[..., None, :] / xp.where(along == 0, 1, along))
    move = move * (coef * reference).sum(axis=-1, keepdims=True)
    if lower is None:
        return coef + move
    reached = xp.clip(coef + move, lower, upper)
    share = xp.where(reached == coef + move, 1, (reached - coef) / xp.where(move == 0, 1, move))
    least = share.min(axis=-1, keepdims=True)
    return xp.where(share == least, reached, xp.clip(coef + least * move, lower, upper))
