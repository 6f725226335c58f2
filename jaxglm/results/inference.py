"""Tables, intervals and tests from coefficients and their covariance.

Arrays have a leading axis of fits.
"""

from typing import Any

import numpy as np

from jaxglm.errors import listing, unknown
from jaxglm.results.record import Record


def check_level(level: float) -> float:
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95, not {level!r}.")
    return level


def _degrees(record: Record) -> np.ndarray:
    """Of Student's t, which stands in for the normal distribution where the dispersion is
    estimated.
    """
    return record.df_resid if record.estimates_dispersion else np.full(len(record), np.inf)


def quantile(record: Record, level: float) -> np.ndarray:
    from scipy import special

    upper = (1 + check_level(level)) / 2
    return (
        special.stdtrit(_degrees(record), upper)
        if record.estimates_dispersion
        else np.full(len(record), special.ndtri(upper))
    )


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
        p_value = 2 * (
            special.stdtr(_degrees(record)[:, None], tail)
            if record.estimates_dispersion
            else special.ndtr(tail)
        )
        margin = quantile(record, level)[:, None] * errors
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
    return _test(
        statistic, kept.sum(axis=1), record.df_resid if record.estimates_dispersion else None
    )


def compare(small: Record, large: Record, test: str | None) -> dict[str, np.ndarray]:
    """The likelihood-ratio test of nested models, or F where the dispersion is estimated."""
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
    # Deviances at different θ cannot be compared; likelihoods can.
    statistic = 2 * (large.loglik - small.loglik) if large.estimated else drop / large.dispersion
    valid = small.converged & large.converged
    if not df.any() or (statistic[valid] < -1e-3).any():
        extra = listing(set(small.schema.names) - set(large.schema.names))
        raise ValueError(
            "The models are not nested: "
            f"the larger must add columns to the smaller{extra and ', and lacks '}{extra}."
        )
    f_test = (
        large.estimates_dispersion and not large.estimated if test is None else test.lower() == "f"
    )
    if f_test and not large.estimates_dispersion:
        statistic = drop / (large.values["deviance"] / large.df_resid)
    found = _test(
        np.where(valid, np.maximum(statistic, 0), np.nan), df, large.df_resid if f_test else None
    )
    return found | {"deviance": drop}
