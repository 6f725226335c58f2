"""The response: labels become codes, and numbers must lie in the family's support."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.errors import listing
from jaxglm.families import Family, Likelihood, as_likelihood
from jaxglm.families.builtin import BuiltIn
from jaxglm.inputs.arrays import check_length, finite_range, locate, per_row
from jaxglm.tables.frames import Gather, Labels, as_levels, labels, recode

MOST_CLASSES = 2048  # the solvers hold a K × K matrix for each row of a block


def takes_labels(family: Family) -> bool:
    return family.kind in ("multinomial", "binomial", "quasibinomial")


def _as_labels(y: Any) -> Labels:
    if isinstance(y, Labels):
        return y
    if isinstance(y, jax.Array) or getattr(y, "ndim", 1) == 2:
        y = np.asarray(y)
        y = y[:, 0] if y.shape[1:] == (1,) else y
    coded = labels(y)
    if (coded.codes < 0).any():
        raise ValueError(
            f"y has NaN (a missing value) in row {coded.codes.argmin()}. "
            "Drop that row or give it a label."
        )
    return coded


def _is_text(y: Any) -> bool:
    if isinstance(y, Labels) or str(getattr(y, "dtype", "")) == "category":
        return True
    array: Any = y if isinstance(y, np.ndarray | jax.Array) else np.asarray(y)
    return array.dtype.kind in "US" or (
        array.dtype.kind == "O" and any(isinstance(v, str) for v in array.flat[:100])
    )


def find_classes(
    y: Any, family: Family, weighted: bool, gather: Gather
) -> tuple[Any, np.ndarray | None]:
    """y, as `Labels` if it holds labels, and the classes that all processes agree on."""
    text = _is_text(y)
    if text and not takes_labels(family):
        raise ValueError(
            f"y holds labels, but the {family.name} family needs numbers. "
            "Convert y, or use the binomial or the "
            "multinomial family."
        )
    if family.kind != "multinomial" and not text:
        array = y if isinstance(y, jax.Array) else np.asarray(y)
        if array.dtype.kind == "b" and takes_labels(family):
            return array, np.array([False, True])
        if weighted or not takes_labels(family) or array.dtype.kind not in "fiu":
            return y, None
        # Two numbers such as −1 and 1 are labels. With weights they might be counts, which are
        # refused.
        ranges = gather(
            [array.min().item(), array.max().item()] if array.size else [np.inf, -np.inf]
        )
        low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
        if (
            not (low < 0 or high > 1)
            or low == high
            or not all(gather(bool(((array == low) | (array == high)).all())))
        ):
            return y, None
    coded = _as_labels(y)
    found = gather(as_levels(coded.classes))
    classes = (
        coded.classes
        if all(one == found[0] for one in found)
        else np.array(sorted(set().union(*found)))
    )
    return coded, classes


def check_classes(classes: np.ndarray, family: Family) -> None:
    if len(classes) < 2:
        raise ValueError(
            f"y has only one class, {listing(classes)}. A {family.name} model needs at least two."
        )
    if family.kind != "multinomial" and len(classes) > 2:
        raise ValueError(
            f"y has {len(classes)} labels ({listing(classes)}), not two. "
            "Use the multinomial family."
        )
    if len(classes) > MOST_CLASSES:
        raise ValueError(
            f"y has {len(classes):,} classes, and the limit is {MOST_CLASSES:,}. "
            "Merge the rare ones."
        )
    if classes.dtype.kind == "f" and (classes != np.round(classes)).any() and len(classes) > 20:
        raise ValueError(
            "y holds continuous numbers, but the multinomial family needs labels. "
            "Use another family."
        )


def as_response(y: Any, family: Family, classes: np.ndarray | None, n_rows: int) -> Any:
    """y as numbers: the position of each label among `classes`, if there are classes."""
    if classes is None or (classes.dtype.kind == "b" and not _is_text(y)):
        return per_row(
            y, "y", n_rows, wide=not isinstance(family, BuiltIn) and np.shape(y)[1:] != (1,)
        )
    coded = _as_labels(y)
    check_length(len(coded.codes), "y", n_rows)
    return coded.codes if coded.classes is classes else recode(coded, as_levels(classes), "y", None)


def check_response(
    y: Any,
    family: Family,
    weights: Any,
    rows: np.ndarray | range | None,
    argument: str = "y",
    scalar: bool = False,
) -> None:
    """Refuse a y that the family cannot produce, unless its row has no weight."""
    ends, parts = np.array(finite_range(y, argument, rows)), family.parts
    if not y.size:
        return
    if parts.support is not None:
        if isinstance(family, BuiltIn) and np.all(family.call(parts.support, ends)):
            return
        bad, rule = ~np.asarray(family.call(parts.support, y)), parts.support_text
    elif not scalar and (vector := _own_vector(family, y.shape[1:])) is not None:
        bad = np.asarray(_off_the_plane(vector, y))
        if weights is not None:
            bad = bad & (np.asarray(weights) > 0)
        if bad.any():
            place, _ = locate(bad, bad, rows)
            raise ValueError(
                f"{argument} in {place} is outside the support of the {family.name} family: its "
                "statistic breaks a linear rule that every mean keeps, as those of a softmax sum "
                "to 1. Check the labels; for counts, pass proportions with the totals as weights."
            )
        return
    elif (
        parts.saturated is None
        and parts.deviance is None
        and parts.statistic is None
        and (scalar or y.ndim == 1)
    ):
        # The means of a family fill an interval, so its two ends tell whether every y is in or on
        # it.
        if any(value is None for value in family.params.values()):
            return
        bad = np.isin(y, ends[np.isnan(_saturated(family, ends))])
        rule = (
            "where the family's saturated term can be found; "
            "if this y is valid, give the family `saturated`"
        )
    else:
        return
    if weights is not None:
        bad = (bad.T & (np.asarray(weights).T > 0)).T
    if bad.any():
        place, value = locate(bad, y, rows)
        raise ValueError(
            f"{argument} is {value:g} in {place}, outside the support of the "
            f"{family.name} family: it must be {rule}."
        )


def _own_vector(family: Family, y_shape: tuple[int, ...]) -> Likelihood | None:
    """The likelihood of a user's family, if its η is a vector and its parameters are all given."""
    if family.kind != "custom" or any(value is None for value in family.params.values()):
        return None
    likelihood = as_likelihood(family, None, y_shape)
    return likelihood if likelihood.shape else None


_off_the_plane = jax.jit(lambda likelihood, y: likelihood.off_the_plane(jnp.asarray(y, float)))
_saturated = jax.jit(lambda family, y: jax.vmap(family.saturated)(y))
