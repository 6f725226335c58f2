"""Tables, intervals and tests from coefficients and their covariance.

Arrays have a leading axis of fits.
"""

from typing import Any

import numpy as np

from jaxglm.errors import unknown
from jaxglm.results import directions
from jaxglm.results.record import Record

REPEATED = 1e-7  # a constraint within this share of the others adds nothing
SINGULAR = 1e-13  # the least share of the largest error that is more than rounding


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


def chi_squared_or_f(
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
    if "runaway" in record.values:
        # Under separation, the test is of all that the hypothesis implies for the limiting fit.
        finite = directions.unaffected(matrix, record.values["runaway"])
        matrix, gap = finite @ matrix, (finite @ gap[..., None])[..., 0]
    root = np.nan_to_num(root)
    # The constraints are counted apart from the covariance, which may be nearly singular.
    sized = matrix * np.linalg.norm(root, axis=1)[:, None]
    asked = np.linalg.matrix_rank(sized * _inverse_lengths(sized, 2)[..., None], rtol=REPEATED)
    spread = root @ matrix.mT
    scale = _inverse_lengths(spread, 1)
    _, values, axes = np.linalg.svd(spread * scale[:, None], full_matrices=False)
    kept = (np.arange(values.shape[1]) < asked[:, None]) & (values > SINGULAR * values[:, :1])
    along = np.einsum("lij,lj->li", axes, gap * scale) / np.where(kept, values, np.inf)
    valid, degrees = record.textbook & (asked > 0), record.degrees(kind, clusters)
    if record.resolve_kind(kind, clusters) == "cluster" and record.n_clusters(clusters) is not None:
        assert degrees is not None
        valid &= enough_clusters(asked, degrees)
    singular = kept.sum(axis=1) < asked
    if singular.all():
        raise ValueError(
            "The hypothesis cannot be tested with these errors: its covariance is singular, as "
            "it is for an effect of each cluster. Test fewer constraints."
        )
    statistic = np.where(valid & ~singular, (along**2).sum(axis=1), np.nan)
    return chi_squared_or_f(statistic, asked, degrees)


def _inverse_lengths(values: np.ndarray, axis: int) -> np.ndarray:
    lengths = np.linalg.norm(values, axis=axis)
    return np.divide(1, lengths, out=np.zeros_like(lengths), where=lengths > 0)


def enough_clusters(constraints: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    """Which fits of a batch can be tested. It is an error if none can."""
    if (constraints > degrees).all():
        raise ValueError(
            f"{degrees[0] + 1:.0f} clusters can test at most {degrees[0]:.0f} constraints at once, "
            f"not {constraints[0]}. Test fewer, or use finer clusters."
        )
    return constraints <= degrees
