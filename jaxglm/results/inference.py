"""Tables, intervals and tests from coefficients and their covariance.

Arrays have a leading axis of fits.
"""

from typing import Any

import numpy as np

from jaxglm.errors import listing, unknown
from jaxglm.fitting.plan import LARGEST_MATRIX
from jaxglm.results import nesting
from jaxglm.results.record import Record


def check_level(level: float) -> float:
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95, not {level!r}.")
    return level


def quantile(degrees: np.ndarray | None, level: float) -> np.ndarray:
    """Of Student's t for each fit, or without `degrees` of the normal distribution for them all."""
    from scipy import special

    upper = (1 + check_level(level)) / 2
    return special.ndtri([upper]) if degrees is None else special.stdtrit(degrees, upper)


def coefficient_labels(record: Record) -> list[Any]:
    """A label for each flat coefficient: its column's name, with its class for a vector η."""
    names, shape, classes = record.schema.names, record.likelihood.shape, record.schema.classes
    return (
        [
            (name, k)
            for name in names
            for k in (range(shape[0]) if classes is None else classes.tolist())
        ]
        if shape
        else names
    )


def columns(
    record: Record, kind: str | None, clusters: Any, level: float, exponentiate: bool
) -> dict[str, np.ndarray]:
    """The columns of a coefficient table, each (fits, coefficients); the estimates alone where
    errors do not hold.
    """
    from scipy import special

    coef, kind = record.values["coef"].reshape(len(record), -1), record.resolve_kind(kind, clusters)
    table = {"coef": coef}
    if record.textbook.any():
        errors = record.covariance(kind, clusters, diagonal=True)
        with np.errstate(divide="ignore", invalid="ignore"):
            statistic = coef / errors
        tail = -np.abs(statistic)
        degrees = record.degrees(kind, clusters)
        p_value = 2 * (
            special.ndtr(tail) if degrees is None else special.stdtr(degrees[:, None], tail)
        )
        margin = quantile(degrees, level)[:, None] * errors
        table |= {
            "std_error": errors,
            "statistic": statistic,
            "p_value": p_value,
            "lower": coef - margin,
            "upper": coef + margin,
        }
    if exponentiate:
        with np.errstate(over="ignore"):
            table |= {key: np.exp(table[key]) for key in ("coef", "lower", "upper") if key in table}
    return table


def _constraints(record: Record, hypothesis: Any, value: Any) -> tuple[np.ndarray, np.ndarray]:
    """R and r of the hypothesis R·coef = r."""
    schema, size = record.schema, record.values["coef"][0].size
    names, terms = schema.names, ["Intercept"] * schema.intercept + list(schema.terms)
    wanted = (
        names[schema.intercept :]
        if hypothesis is None
        else [hypothesis]
        if isinstance(hypothesis, str)
        else hypothesis
    )
    if not all(isinstance(item, str) for item in wanted):
        matrix = np.atleast_2d(np.asarray(hypothesis, float))
        if matrix.ndim != 2 or matrix.shape[1] != size or not np.isfinite(matrix).all():
            raise ValueError(
                f"A hypothesis matrix needs finite entries and {size} columns, not shape "
                f"{matrix.shape}."
            )
        return matrix, np.broadcast_to(value, len(matrix))
    rows, values = [], []
    for item in wanted:
        if found := [k for k in range(len(names)) if item in (names[k], terms[k])]:
            rows += [np.arange(len(names)) == k for k in found]
            values += [0.0] * len(found)
        elif "=" in item:
            from formulaic.utils.constraints import LinearConstraints

            try:
                parsed = LinearConstraints.from_spec(item, variable_names=names)
            except Exception as error:
                raise ValueError(
                    f"Cannot read the hypothesis {item!r} ({error}). Put odd names in backticks."
                ) from None
            rows, values = [*rows, *parsed.constraint_matrix], [*values, *parsed.constraint_values]
        else:
            raise unknown("column or term", item, dict.fromkeys([*terms, *names]))
    if not rows:
        raise ValueError("The hypothesis names no coefficient.")
    classes = size // len(names)
    return np.kron(np.array(rows, float), np.eye(classes)), np.repeat(
        np.add(values, value), classes
    )


def _test(
    statistic: np.ndarray, df: np.ndarray, degrees: np.ndarray | None
) -> dict[str, np.ndarray]:
    """A chi-squared test, or an F test where there are residual `degrees` of freedom."""
    from scipy import special

    df = np.where(df > 0, df, np.nan)
    if degrees is None:
        return {"statistic": statistic, "df": df, "p_value": special.chdtrc(df, statistic)}
    return {
        "statistic": statistic / df,
        "df": df,
        "df_resid": degrees,
        "p_value": special.fdtrc(df, degrees, statistic / df),
    }


def wald_test(
    record: Record, hypothesis: Any, value: Any, kind: str | None, clusters: Any
) -> dict[str, np.ndarray]:
    matrix, target = _constraints(record, hypothesis, value)
    coef, root = record.values["coef"].reshape(len(record), -1), record.covariance(kind, clusters)
    # A constraint on aliased coefficients alone drops out, like one that repeats another.
    gap = np.nan_to_num(coef) @ matrix.T - target
    spread = np.nan_to_num(root) @ matrix.T
    norms = np.linalg.norm(spread, axis=1)
    scale = np.divide(1, norms, out=np.zeros_like(norms), where=norms > 0)
    _, values, axes = np.linalg.svd(spread * scale[:, None], full_matrices=False)
    kept = values > 1e-7 * values[:, :1]
    along = np.einsum("lij,lj->li", axes, gap * scale) / np.where(kept, values, np.inf)
    statistic = np.where(record.textbook & kept.any(axis=1), (along**2).sum(axis=1), np.nan)
    degrees = record.degrees(kind, clusters)
    if record.resolve_kind(kind, clusters) == "cluster" and record.n_clusters(clusters) is not None:
        assert degrees is not None
        # The covariance has rank G − 1 at most, so its own rank cannot count the constraints.
        estimable = matrix * ~np.isnan(coef)[:, None]
        lengths = np.linalg.norm(estimable, axis=2, keepdims=True)
        asked = np.linalg.matrix_rank(estimable / np.where(lengths > 0, lengths, 1))
        statistic = np.where(_enough_clusters(asked, degrees), statistic, np.nan)
    return _test(statistic, kept.sum(axis=1), degrees)


def _enough_clusters(constraints: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    """Which fits of a batch can be tested. It is an error if none can."""
    if (constraints > degrees).all():
        raise ValueError(
            f"{degrees[0] + 1:.0f} clusters can test at most {degrees[0]:.0f} constraints at once, "
            f"not {constraints[0]}. Test fewer, or use finer clusters."
        )
    return constraints <= degrees


def _check_by_name(small: Record, large: Record) -> None:
    """Without the rows, nesting is judged by names, and the data by the null deviance."""
    if lacking := sorted(set(small.schema.names) - set(large.schema.names)):
        raise ValueError(
            f"The models are not nested by name: the larger lacks {listing(lacking)}. Columns "
            "are compared by value only for fits that have their rows and at most "
            f"{LARGEST_MATRIX:,} coefficients."
        )
    if small.schema.intercept != large.schema.intercept:
        return
    if all(r.training or "null_deviance" in r.values for r in (small, large)) and not np.allclose(
        small.null_deviance, large.null_deviance, rtol=1e-5, equal_nan=True
    ):
        raise ValueError(
            "The fits have different responses, weights, offsets or rows: "
            "their null deviances differ."
        )


def _check_nested(small: Record, large: Record, clustered: bool) -> np.ndarray | None:
    """Refuse fits that are not nested. If `clustered`, return Wald's statistic between them."""
    if small.training and large.training and large.training.problem.size <= LARGEST_MATRIX:
        valid = small.converged & large.converged
        statistic = nesting.check(small.training, large.training, valid, clustered)
        return statistic if clustered else None
    _check_by_name(small, large)
    if not clustered:
        return None
    if np.isnan(large.values["coef"]).any():
        large.rows("A cluster test of fits with aliased columns")
    added = [name for name in large.schema.names if name not in small.schema.names]
    found = wald_test(large, added, 0.0, "cluster", None)
    return found["statistic"] * (found["df"] if "df_resid" in found else 1)


def _is_clustered(small: Record, large: Record, test: str | None) -> bool:
    if "clusters" not in large.schema.given:
        if "clusters" in small.schema.given:
            raise ValueError("Only the smaller fit has clusters. Give them to the larger one too.")
        return False
    if test is not None and test.lower() != "f":
        raise ValueError(
            f"test={test!r} takes the rows to be independent, but the fits have clusters. "
            "Leave test out for the cluster-robust F test."
        )
    return True


def compare(small: Record, large: Record, test: str | None) -> dict[str, np.ndarray]:
    """The likelihood-ratio test of nested models, or F where the dispersion is estimated.

    With clusters it is Wald's F test, on the larger fit's cluster covariance.
    """
    if small.values["rank"].mean() > large.values["rank"].mean():
        small, large = large, small
    if len(small) not in (1, len(large)):
        raise ValueError(
            f"anova needs batches of one size, but they hold {len(small)} and {len(large)} fits."
        )
    for record in (small, large):
        if record.values["shrunk"].any() or (len(record) == 1 and not record.converged[0]):
            raise ValueError(
                "anova needs converged fits with no penalty. Refit without it, or compare by aic."
            )
    if (small.values["n_obs"] != large.values["n_obs"]).any():
        counts = small.values["n_obs"][0], large.values["n_obs"][0]
        raise ValueError(
            f"The fits use different rows ({counts[0]} and {counts[1]}). "
            "Drop incomplete rows first."
        )
    kinds = [
        (r.likelihood.family.name, r.likelihood.link_name, r.estimated) for r in (small, large)
    ]
    fixed = [
        {
            k: v
            for k, v in {**r.likelihood.family.params, **r.params}.items()
            if k not in r.estimated
        }
        for r in (small, large)
    ]
    if kinds[0] != kinds[1] or any(np.any(fixed[0][key] != fixed[1][key]) for key in fixed[0]):
        raise ValueError(
            "anova needs fits of one family, with the same link and parameters. "
            "Compare others by aic."
        )
    tests = ("F", "LRT", "chisq")
    if test is not None and test.lower() not in map(str.lower, tests):
        raise unknown("test", test, tests)
    df, drop = (
        large.values["rank"] - small.values["rank"],
        small.values["deviance"] - large.values["deviance"],
    )
    clustered = _is_clustered(small, large, test)
    wald = _check_nested(small, large, clustered)
    valid = small.converged & large.converged
    if not df.any():
        raise ValueError("The models are not nested: the larger must add columns to the smaller.")
    if wald is not None:
        degrees = large.degrees("cluster", None)
        if degrees is not None:
            valid &= _enough_clusters(df, degrees)
        if len(large) == 1 and np.isnan(wald[0]):
            raise ValueError(
                "The added columns cannot be tested with these clusters: their cluster "
                "covariance is singular, as it is for an effect of each cluster."
            )
        return _test(np.where(valid, wald, np.nan), df, degrees) | {"deviance": drop}
    if large.estimates_dispersion or (test or "").lower() == "f":
        large.require_observations()
    # Deviances at different θ cannot be compared; likelihoods can.
    statistic = 2 * (large.loglik - small.loglik) if large.estimated else drop / large.dispersion
    if (statistic[valid] < -1e-3).any():
        raise ValueError("The models are not nested: the larger fits worse than the smaller.")
    f_test = (
        large.estimates_dispersion and not large.estimated if test is None else test.lower() == "f"
    )
    if f_test and not large.estimates_dispersion:
        statistic = drop / (large.values["deviance"] / large.df_resid)
    found = _test(
        np.where(valid, np.maximum(statistic, 0), np.nan), df, large.df_resid if f_test else None
    )
    return found | {"deviance": drop}
