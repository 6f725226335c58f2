"""The user's penalty settings, column by column."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxglm.errors import unknown
from jaxglm.objective.lanes import Common
from jaxglm.penalty import Penalty


class PenaltyTerms(NamedTuple):
    """Arrays with an entry per column, the intercept included, in the user's units."""

    factor: Any
    lower: Any = None
    upper: Any = None
    groups: np.ndarray | None = None

    def penalty(
        self, alpha: Any, l1_ratio: Any, scale: Any, weight: Any, classes: int, lasso: bool
    ) -> Penalty:
        """The penalty on coefficients that are `scale` times the user's.

        It sees them multiplied by `weight`.
        """
        xp = (alpha * self.factor * weight).__array_namespace__()

        def flat(values: Any) -> Any:
            return (values if classes == 1 else xp.repeat(values, classes, axis=-1)).astype(
                scale.dtype
            )

        penalty = Penalty(flat(alpha * (1 - l1_ratio) * self.factor * weight**2))
        if lasso:
            sizes = 1 if self.groups is None else np.sqrt(np.bincount(self.groups))[self.groups]
            groups = (
                None
                if self.groups is None
                else Common(np.repeat(self.groups, classes).astype(np.int32))
            )
            penalty = penalty._replace(
                lasso=flat(alpha * l1_ratio * self.factor * sizes * weight), groups=groups
            )
        if self.lower is not None:
            everywhere = xp.ones_like(alpha) * scale
            penalty = penalty._replace(
                lower=flat(self.lower * everywhere), upper=flat(self.upper * everywhere)
            )
        return penalty


def _per_column(value: Any, argument: str, names: Sequence[str], default: float, xp: Any) -> Any:
    """A number, a sequence or a dict by column name, as an entry for each column."""
    if isinstance(value, Mapping):
        for name in value.keys() - set(names):
            raise unknown(f"column in {argument}:", name, names)
        value = [value.get(name, default) for name in names]
    values = xp.asarray(default if value is None else value) * 1.0
    if values.shape not in ((), (len(names),)):
        raise ValueError(
            f"{argument} has shape {values.shape}, but the design has {len(names)} columns "
            "besides the intercept. "
            "Give one value per column, or a dict by column name."
        )
    return xp.broadcast_to(values, (len(names),))


def penalty_terms(
    factor: Any,
    bounds: Any,
    groups: Any,
    names: Sequence[str],
    terms: Sequence[str],
    intercept: bool,
    xp: Any = np,
) -> PenaltyTerms:
    """Check the settings.

    With `xp=jax.numpy` their values may be traced, and only their shapes are checked.
    """

    def with_intercept(values: Any, first: float) -> Any:
        return xp.concatenate([xp.full(int(intercept), first, values.dtype), values])

    if factor is None and bounds is None and groups is None:
        return PenaltyTerms(1.0 * (np.arange(len(names) + intercept) >= intercept))
    found = PenaltyTerms(with_intercept(_per_column(factor, "penalty_factor", names, 1, xp), 0))
    if bounds is not None:
        if not isinstance(bounds, tuple | list) or len(bounds) != 2:
            raise ValueError(
                "bounds must be a pair (lower, upper), each a number, one per column, or None."
            )
        lower = with_intercept(_per_column(bounds[0], "bounds", names, -np.inf, xp), -np.inf)
        found = found._replace(
            lower=lower,
            upper=with_intercept(_per_column(bounds[1], "bounds", names, np.inf, xp), np.inf),
        )
    if groups is not None:
        if isinstance(groups, str) and groups != "terms":
            raise ValueError(
                f'penalty_groups must be "terms" or a label per column, not {groups!r}.'
            )
        labels = list(terms if isinstance(groups, str) else np.asarray(groups, object))
        if len(labels) != len(names):
            raise ValueError(
                f"penalty_groups has {len(labels)} labels, but the design has {len(names)} columns."
            )
        numbers: dict[Any, int] = {}
        codes = [numbers.setdefault(label, len(numbers) + intercept) for label in labels]
        found = found._replace(groups=np.array([0] * intercept + codes))
    if xp is np:
        _check_values(found, ["Intercept"] * intercept + list(names))
    return found


def _check_values(terms: PenaltyTerms, names: Sequence[str]) -> None:
    rules = {
        "penalty_factor must be finite, and zero or positive": (terms.factor >= 0)
        & (terms.factor < np.inf)
    }
    if terms.lower is not None:
        ordered = (terms.lower <= terms.upper) & (terms.lower < np.inf) & (terms.upper > -np.inf)
        rules["bounds must have lower <= upper, and no NaN"] = ordered
        if terms.groups is not None:
            signs = np.isin(terms.lower, (0, -np.inf)) & np.isin(terms.upper, (0, np.inf))
            rules["with penalty_groups, bounds may only fix a sign (be 0 or infinite)"] = signs
    for rule, holds in rules.items():
        if not holds.all():
            raise ValueError(f"{rule}, but not so for column {names[holds.argmin()]!r}.")
