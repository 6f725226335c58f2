"""`anova`: the test of one fit against a larger one. Arrays have a leading axis of fits."""

import contextlib

import jax
import numpy as np

from jaxglm.errors import listing, unknown, warn
from jaxglm.families import Likelihood
from jaxglm.fitting.checkpoint import model_identity
from jaxglm.fitting.plan import LARGEST_MATRIX
from jaxglm.results import nesting, small_samples
from jaxglm.results.inference import chi_squared_or_f, enough_clusters, wald_test
from jaxglm.results.record import Record

TESTS = ("F", "LRT", "chisq")


def _response_like(likelihood: Likelihood) -> np.ndarray:
    """A response that the family takes. A loaded fit has no row to show its shape."""
    for length in range(1, max(likelihood.shape, default=0) + 1):
        for y in np.zeros(()), np.zeros(length):
            with contextlib.suppress(TypeError, ValueError, IndexError):
                if jax.eval_shape(likelihood.family.statistic, y).shape == likelihood.shape:
                    return y
    return np.zeros(())


def _computation(record: Record) -> tuple[object, ...]:
    """What the family and link compute, whatever the values of their scalar parameters."""
    params = record.likelihood.family.params
    scalars = [name for name, value in params.items() if not np.ndim(value)]
    likelihood = record.likelihood.with_params(dict.fromkeys(scalars))
    with jax.enable_x64(True):
        kind, _, link, program = model_identity(likelihood, _response_like(record.likelihood))
    return kind, link, program


def _check_one_family(small: Record, large: Record) -> None:
    def parts(record: Record) -> tuple[object, ...]:
        return record.likelihood.family.parts, record.likelihood.link

    def fixed(record: Record) -> dict[str, object]:
        params = {**record.likelihood.family.params, **record.params}
        return {name: value for name, value in params.items() if name not in record.estimated}

    first, second = fixed(small), fixed(large)
    if (
        (small.estimated, first.keys()) != (large.estimated, second.keys())
        or any(np.any(first[name] != second[name]) for name in first)
        or (parts(small) != parts(large) and _computation(small) != _computation(large))
    ):
        raise ValueError(
            "anova needs fits of one family, with the same link and parameters. "
            "Compare others by aic."
        )


def _added(small: Record, large: Record, clustered: bool) -> np.ndarray:
    """The degrees of freedom.

    Columns count for nothing on rows that the smaller fit already predicts perfectly. Wald's test
    sees only the rows that remain.
    """
    alike = small.values.get("vanished", 0) == large.values.get("vanished", 0)
    full = large.values["rank"] - small.values["rank"]
    return np.where(alike | clustered, large.limit_rank - small.limit_rank, full)


def _check_by_name(small: Record, large: Record) -> None:
    """Without the rows, nesting is judged by names, and the data by the null deviance."""
    if lacking := sorted(set(small.schema.names) - set(large.schema.names)):
        raise ValueError(
            f"The models are not nested by name: the larger lacks {listing(lacking)}. Columns "
            "are compared by value only for fits that have their rows and at most "
            f"{LARGEST_MATRIX:,} coefficients."
        )
    # Each null deviance is at its own fit's estimate of a parameter, so those cannot be compared.
    if small.schema.intercept != large.schema.intercept or large.estimated:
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
        valid = small.textbook & large.textbook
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


def _check_finite_part(tested: np.ndarray, added: np.ndarray) -> None:
    cause = "A cluster-robust test cannot weigh the evidence of an infinite coefficient"
    if not (tested > 0).any():
        raise ValueError(f"{cause}, and no finite one is added. Merge the level concerned.")
    if (tested < added).any():
        warn(f"{cause}, so only the finite ones are tested.")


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
        if record.values["shrunk"].any() or (len(record) == 1 and not record.textbook[0]):
            raise ValueError(
                "anova needs converged fits with no penalty. Refit without it, or compare by aic."
            )
    if (small.values["n_obs"] != large.values["n_obs"]).any():
        counts = small.values["n_obs"][0], large.values["n_obs"][0]
        raise ValueError(
            f"The fits use different rows ({counts[0]} and {counts[1]}). "
            "Drop incomplete rows first."
        )
    _check_one_family(small, large)
    if test is not None and test.lower() not in map(str.lower, TESTS):
        raise unknown("test", test, TESTS)
    clustered = _is_clustered(small, large, test)
    df = _added(small, large, clustered)
    drop = small.values["deviance"] - large.values["deviance"]
    wald = _check_nested(small, large, clustered)
    valid = small.textbook & large.textbook
    if (large.values["rank"] == small.values["rank"]).all():
        raise ValueError("The models are not nested: the larger must add columns to the smaller.")
    if wald is not None:
        degrees = large.degrees("cluster", None)
        if degrees is not None:
            valid &= enough_clusters(df, degrees)
        _check_finite_part(df, large.values["rank"] - small.values["rank"])
        if len(large) == 1 and np.isnan(wald[0]):
            raise ValueError(
                "The added columns cannot be tested with these clusters: their cluster "
                "covariance is singular, as it is for an effect of each cluster."
            )
        return chi_squared_or_f(np.where(valid, wald, np.nan), df, degrees) | {"deviance": drop}
    if large.estimates_dispersion or (test or "").lower() == "f":
        large.require_observations()
    # Deviances at different θ cannot be compared; likelihoods can.
    statistic = 2 * (large.loglik - small.loglik) if large.estimated else drop / large.dispersion
    if (statistic[valid] < -1e-3).any():
        raise ValueError("The models are not nested: the larger fits worse than the smaller.")
    f_test = large.few_samples or (large.estimates_dispersion and not large.estimated)
    f_test = f_test if test is None else test.lower() == "f"
    if f_test and large.few_samples:
        statistic = small_samples.scaled_drop(large, statistic)
    elif f_test and not large.estimates_dispersion:
        statistic = drop / (large.values["deviance"] / large.df_resid)
    found = chi_squared_or_f(
        np.where(valid, np.maximum(statistic, 0), np.nan), df, large.df_resid if f_test else None
    )
    return found | {"deviance": drop}
