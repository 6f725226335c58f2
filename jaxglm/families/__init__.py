"""Families and links. They know nothing of data layout or of solvers."""

import jax
import numpy as np

from jaxglm.errors import unknown
from jaxglm.families.builtin import (
    Binomial,
    Gamma,
    Gaussian,
    InverseGaussian,
    Multinomial,
    NegativeBinomial,
    Poisson,
    QuasiBinomial,
    QuasiPoisson,
)
from jaxglm.families.family import Family
from jaxglm.families.likelihood import Likelihood
from jaxglm.families.links import LINKS, Function, Link, as_link
from jaxglm.families.tweedie import Tweedie

__all__ = [
    "FAMILIES",
    "LINKS",
    "Binomial",
    "Family",
    "Gamma",
    "Gaussian",
    "InverseGaussian",
    "Likelihood",
    "Link",
    "Multinomial",
    "NegativeBinomial",
    "Poisson",
    "QuasiBinomial",
    "QuasiPoisson",
    "Tweedie",
    "as_family",
    "as_likelihood",
]

FAMILIES: dict[str, type] = {
    "gaussian": Gaussian,
    "binomial": Binomial,
    "bernoulli": Binomial,
    "poisson": Poisson,
    "gamma": Gamma,
    "inverse_gaussian": InverseGaussian,
    "tweedie": Tweedie,
    "negative_binomial": NegativeBinomial,
    "quasipoisson": QuasiPoisson,
    "quasibinomial": QuasiBinomial,
    "multinomial": Multinomial,
}


def as_family(family: str | Family | type) -> Family:
    """The family with this name, of this built-in class, or itself."""
    if isinstance(family, Family):
        return family
    if isinstance(family, str):
        if family.lower() not in FAMILIES:
            raise unknown("family", family, FAMILIES)
        return FAMILIES[family.lower()]()
    if isinstance(family, type) and family in FAMILIES.values():
        return family()
    raise TypeError(
        f"family must be a name or a Family, not {family!r}. "
        "For a function, use Family(log_partition=f)."
    )


def as_likelihood(
    family: Family, link: str | Function | Link | None, y_shape: tuple[int, ...] = ()
) -> Likelihood:
    """Join a family to a link, or to its default one, for observations of this shape."""
    shape = y_shape
    if family.parts.statistic is not None:
        unset = {key: 1.0 for key, value in family.params.items() if value is None}
        shape = jax.eval_shape(
            family.with_params(**unset).statistic, np.zeros(y_shape, np.float32)
        ).shape
    if len(shape) > 1:
        raise ValueError(
            f"The family's statistic must give a scalar or a vector for one row, not shape {shape}."
        )
    if (
        isinstance(link, str)
        and link.lower() in ("canonical", "softmax")
        and family.parts.link is None
    ):
        link = None
    link = family.parts.link if link is None else link
    if shape and link is not None:
        raise ValueError(
            "A family with a vector natural parameter takes only its canonical link: "
            "leave link out."
        )
    if shape:
        family = family.for_vectors(shape[0])
    return Likelihood(family, None if link is None else as_link(link), shape)
