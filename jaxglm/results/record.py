"""The numbers behind `Fit`, `Fits` and `Sweep`. Every array has a leading axis of fits."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from jaxglm.errors import unknown, warn
from jaxglm.families import Likelihood, Tweedie
from jaxglm.fitting.monitor import Arrays
from jaxglm.fitting.problem import Points, Problem
from jaxglm.inputs.schema import Schema, Table, check_clusters, resolve
from jaxglm.results import aliases, separation
from jaxglm.results.training import Training
from jaxglm.solvers.start import identify
from jaxglm.solvers.status import Status

KINDS = ("model", "HC0", "HC1", "HC2", "HC3", "cluster")


def _frozen(values: Any) -> np.ndarray:
    array = np.asarray(values)
    array.flags.writeable = False
    return array


@dataclass(frozen=True)
class Record:
    """`values` holds what fitting found, and gains each costly statistic once it is computed."""

    schema: Schema
    likelihood: Likelihood
    values: Arrays
    estimated: tuple[str, ...] = ()  # the family parameters that were estimated
    device: str = "cpu"
    training: Training | None = field(default=None, repr=False)

    @classmethod
    def of(
        cls,
        problem: Problem,
        points: Points,
        results: Arrays,
        table: Table | None,
        frame: Any,
        estimated: list[str],
        bare: bool = False,
    ) -> Self:
        """A `bare` record serves for its estimates alone, not for tests or predictions."""
        limit, extras = None, Arrays()
        if not bare:
            results, limit, extras = separation.settle(problem, points, results)
        shape, likelihood, terms = (
            (points.size, -1, problem.classes),
            problem.likelihood,
            problem.terms,
        )
        unpenalised = ((terms.factor == 0) | (points.alpha[:, None] == 0))[..., None]
        coef, aliased = results["coef"].reshape(shape), results["aliased"].reshape(shape)
        basis, bounds = (
            problem.basis(points),
            [] if terms.lower is None else [terms.lower, terms.upper],
        )
        if likelihood.shape:
            scaled = ((bound * basis.scale)[..., None].astype(coef.dtype) for bound in bounds)
            coef = identify(coef, results["flat"], unpenalised, *scaled)
            aliased = (
                aliased
                | (aliased.sum(axis=2, keepdims=True) >= problem.classes - 1)
                & results["flat"].any()
            )
        user = basis.to_user(coef)
        if likelihood.shape and problem.schema.intercept:
            user = identify(
                user, results["flat"], unpenalised, *(bound[:, None] for bound in bounds)
            )
        shrunk = ~unpenalised.all(axis=(1, 2))
        if terms.lower is not None:
            shrunk |= ((user <= terms.lower[:, None]) | (user >= terms.upper[:, None])).any(
                axis=(1, 2)
            )
        kept, n_given = (table.kept, table.n_given) if table else (None, None)
        theta, held = coef.reshape(points.size, -1), aliased.reshape(points.size, -1)
        training = Training(
            problem, points, theta, held, results["flat"], results["weight"], frame, kept, n_given
        )
        if likelihood.link is None:
            training = replace(training, coupled=tuple(estimated))
        deviance, objective = 2.0 * results["loss"].astype(float), results["value"].astype(float)
        if not likelihood.loss_is_deviance:
            exact = training.measures("deviance")["deviance"]
            objective, deviance = (
                objective + np.nan_to_num(exact - deviance) / (2 * results["weight"]),
                exact,
            )
        n_obs = np.asarray(problem.n_obs)
        user[aliased] = np.nan
        values = {
            "coef": user.reshape(points.size, -1, *likelihood.shape),
            "status": results["status"],
            "n_iter": results["n_iter"],
            "history": results["history"],
            "objective": objective,
            "deviance": np.maximum(deviance, 0),
            "n_obs": n_obs[points.member] if n_obs.ndim else np.full(points.size, n_obs),
            "rank": (~training.held).sum(axis=1)
            if likelihood.shape
            else problem.size - np.count_nonzero(held, axis=1),
            "shrunk": shrunk,
            "alpha": points.alpha,
            "l1_ratio": points.l1_ratio,
        } | {f"params.{name}": values for name, values in points.params.items()}
        if not bare and aliased.any():
            predicts = ~shrunk & (points.fold < 0)
            extras |= aliases.describe(problem, points, aliased.all(axis=2) & predicts[:, None])
        device = problem.source.layout.devices.describe()
        return cls(
            problem.schema,
            likelihood,
            {k: _frozen(v) for k, v in (values | extras).items()},
            tuple(estimated),
            device,
            replace(training, limit=limit),
        )

    def __len__(self) -> int:
        return len(self.values["status"])

    def __getstate__(self) -> dict[str, Any]:
        """A pickle, like a saved file, leaves the training rows behind."""
        return vars(self) | {"training": None}

    def take(self, index: Any) -> Self:
        values = {key: _frozen(array[index]) for key, array in self.values.items()}
        return replace(self, values=values, training=self.training and self.training.take(index))

    @property
    def params(self) -> Arrays:
        """The family parameters that are held fit by fit."""
        return {
            key.removeprefix("params."): array
            for key, array in self.values.items()
            if key.startswith("params.")
        }

    @property
    def converged(self) -> np.ndarray:
        return self.values["status"] == Status.CONVERGED.code

    @property
    def limiting(self) -> np.ndarray:
        """Which fits are separated, and have the statistics of their limit."""
        return self.values.get("limiting", np.zeros(len(self), bool))

    @property
    def textbook(self) -> np.ndarray:
        """Which fits the usual errors and p-values hold for."""
        return (self.converged | self.limiting) & ~self.values["shrunk"]

    @property
    def infinite(self) -> np.ndarray:
        """Which of the flat coefficients run off under separation."""
        shape = len(self), self.values["coef"][0].size
        return self.values.get("infinite", np.zeros(shape, bool))

    @property
    def all_infinite(self) -> np.ndarray:
        """Which fits have no row left to estimate anything from."""
        return self.limiting & (self.values.get("limit_rank", 0) == 0)

    @property
    def without_error(self) -> np.ndarray:
        """The flat coefficients that are aliased or infinite."""
        return np.isnan(self.values["coef"]).reshape(len(self), -1) | self.infinite

    @property
    def n_informative(self) -> np.ndarray:
        """The observations, less those that a separated fit predicts perfectly."""
        return self.values["n_obs"] - self.values.get("set_aside", 0)

    @property
    def limit_rank(self) -> np.ndarray:
        """How many coefficients those observations determine."""
        return np.where(self.limiting, self.values.get("limit_rank", 0), self.values["rank"])

    def rows(self, purpose: str) -> Training:
        if self.training is None:
            raise ValueError(
                f"{purpose} needs the training rows, which a saved model does not keep. "
                "Fit it again."
            )
        return self.training

    def _once(self, key: str, purpose: str, compute: Callable[[Training], Any]) -> np.ndarray:
        if key not in self.values:
            self.values[key] = _frozen(compute(self.rows(purpose)))
        return self.values[key]

    @property
    def null_deviance(self) -> np.ndarray:
        return self._once("null_deviance", "The null deviance", Training.null_deviance)

    @property
    def df_model(self) -> np.ndarray:
        if not self.values["shrunk"].any():
            return self.values["rank"]
        return self._once(
            "df_model", "The effective number of coefficients", Training.effective_rank
        )

    @property
    def df_resid(self) -> np.ndarray:
        return self.n_informative - np.where(self.limiting, self.limit_rank, self.df_model)

    @property
    def estimates_dispersion(self) -> bool:
        return self.likelihood.family.parts.dispersion is None

    @property
    def dispersion(self) -> np.ndarray:
        if not self.estimates_dispersion:
            return np.full(len(self), self.likelihood.family.parts.dispersion, float)
        pearson = self.values["deviance"]
        if not self.likelihood.quadratic:
            pearson = self._once(
                "pearson", "The dispersion", lambda rows: rows.measures("pearson")["pearson"]
            )
        return pearson / np.where(self.df_resid > 0, self.df_resid, np.nan)

    @property
    def few_samples(self) -> bool:
        """Whether tests allow for a θ that each fit of a batch estimated from few samples."""
        return "scale" in self.values

    @property
    def error_scale(self) -> np.ndarray:
        """What the inverse information is multiplied by."""
        return self.dispersion * self.values.get("scale", 1)

    @property
    def parameter_errors(self) -> Arrays:
        """The standard error of each estimated family parameter; NaN where there is none."""
        if not self.estimated:
            return {}

        def compute(rows: Training) -> np.ndarray:
            errors = np.full((len(self), len(self.estimated)), np.nan)
            if len(lanes := np.flatnonzero(self.textbook & ~self.all_infinite)):
                errors[lanes] = rows.take(lanes).parameter_errors(self.estimated)
            return errors

        errors = self._once("parameter_errors", f"The error of {self.estimated[0]}", compute)
        return dict(zip(self.estimated, errors.T, strict=True))

    @property
    def loglik(self) -> np.ndarray:
        def compute(rows: Training) -> np.ndarray:
            parts, dispersion = self.likelihood.family.parts, None
            if isinstance(self.likelihood.family, Tweedie):
                # Neither Pearson's estimate nor the mean deviance is near the maximum.
                dispersion = rows.best_dispersion(self.values["deviance"], self.values["n_obs"])
                # At power 1 the response lies on multiples of φ, so there is no smooth maximum.
                power = {**self.likelihood.family.params, **self.params}["power"]
                dispersion = np.where(power == 1, self.dispersion, dispersion)
            elif self.estimates_dispersion and not parts.pearson_in_likelihood:
                dispersion = self.values["deviance"] / (
                    self.values["n_obs"] if parts.weights_scale_dispersion else rows.weight
                )
            return rows.measures(
                "loglik", dispersion=self.dispersion if dispersion is None else dispersion
            )["loglik"]

        if not self.likelihood.has_density:
            return np.full(len(self), np.nan)
        return self._once("loglik", "The log-likelihood", compute)

    @property
    def n_parameters(self) -> np.ndarray:
        return self.df_model + self.estimates_dispersion + len(self.estimated)

    def resolve_kind(self, kind: str | None, clusters: Any) -> str:
        if kind is None:
            return "cluster" if clusters is not None or "clusters" in self.schema.given else "model"
        if (found := {name.lower(): name for name in KINDS}.get(str(kind).lower())) is None:
            raise unknown("kind of standard error", kind, KINDS)
        if clusters is not None and found != "cluster":
            raise ValueError(f'clusters is used only by kind="cluster", not by kind={kind!r}.')
        if found == "cluster" and clusters is None and "clusters" not in self.schema.given:
            raise ValueError(
                'kind="cluster" needs clusters: a label for each row, or the name of a column.'
            )
        if found in ("HC2", "HC3") and self.likelihood.shape:
            raise ValueError(f"{found} is defined for a scalar linear predictor. Use HC0 or HC1.")
        return found

    def clustered(self, clusters: Any) -> Training:
        """The training rows, with these clusters in place of any that they had."""
        rows = self.rows("Cluster errors")
        if clusters is None:
            return rows
        if rows.n_given is None:
            return rows.with_clusters(np.zeros(1))
        already_aligned = (
            rows.kept is not None
            and not isinstance(clusters, str)
            and len(clusters) == len(rows.kept)
        )
        codes = resolve(
            rows.frame, {"clusters": clusters}, len(clusters) if already_aligned else rows.n_given
        )["clusters"]
        codes = codes if rows.kept is None or already_aligned else codes[rows.kept]
        check_clusters(codes, rows.kept)
        return rows.with_clusters(codes)

    def n_clusters(self, clusters: Any = None) -> np.ndarray | None:
        """G for each fit. `None` for a model from a file that is too old to hold it."""
        if clusters is not None:
            return self.clustered(clusters).count_clusters()
        if self.training is None:
            return self.values.get("n_clusters")
        return self._once("n_clusters", "The number of clusters", Training.count_clusters)

    def degrees(self, kind: str | None, clusters: Any) -> np.ndarray | None:
        """Of the t and F distributions that go with a kind of error; `None` for z and χ²."""
        if self.resolve_kind(kind, clusters) == "cluster":
            if (count := self.n_clusters(clusters)) is not None:
                return count - 1.0
            warn(
                "This model was saved without its number of clusters, so its p-values and "
                "intervals are too small if there are few. Fit it again."
            )
        return self.df_resid if self.estimates_dispersion or self.few_samples else None

    def covariance(self, kind: str | None, clusters: Any, diagonal: bool = False) -> np.ndarray:
        """R with RᵀR each fit's covariance, or with `diagonal` the standard errors.

        NaN where there are none.
        """
        kind = self.resolve_kind(kind, clusters)
        self._require_textbook()
        if kind == "HC1" or (kind == "model" and (self.estimates_dispersion or self.few_samples)):
            self.require_observations()
        if diagonal and (len(self) == 1 or (f"root.{kind}" in self.values and clusters is None)):
            return np.where(
                self.without_error, np.nan, np.linalg.norm(self.covariance(kind, clusters), axis=1)
            )

        def compute(rows: Training) -> np.ndarray:
            factor = self.error_scale if kind == "model" else np.ones(len(self))
            if kind == "HC1":
                factor = self.n_informative / np.where(self.df_resid > 0, self.df_resid, np.nan)
            factor = np.where(self.textbook & ~self.all_infinite, factor, np.nan)
            numbers = 8 * rows.problem.size**2
            found = rows.by_group(
                lambda some: {"root": some.covariance_root(kind, diagonal)}, numbers
            )["root"]
            np.multiply(found.T, np.sqrt(factor), out=found.T)
            if diagonal:
                found[self.without_error] = np.nan
            return found

        if clusters is not None:
            return compute(self.clustered(clusters))
        if kind == "cluster":
            self.n_clusters()  # so that it is saved with the covariance
        return self._once(
            f"{'errors' if diagonal else 'root'}.{kind}", f"The {kind} covariance", compute
        )

    def require_observations(self) -> None:
        """Refuse frequencies that count too few observations, as shares that add up to 1 do."""
        n_obs, rank = self.values["n_obs"], self.values["rank"]
        if "freq_weights" in self.schema.given and (n_obs <= rank * (1 + 1e-6)).all():
            raise ValueError(
                f"freq_weights add up to {n_obs[0]:.6g} observations, which leaves no degrees of "
                f"freedom after {rank[0]} coefficients. Frequencies count repeated rows: "
                "pass shares or precisions as weights instead."
            )

    def _require_textbook(self) -> None:
        if self.values["shrunk"].all():
            raise ValueError(
                "A penalised or bounded fit has no textbook standard errors: "
                "its estimates are biased by design. "
                "Use bootstrap(), or refit without the penalty."
            )
        if len(self) == 1 and not self.textbook[0]:
            status = Status.from_code(self.values["status"][0])
            advice = status.advice or "it stopped short of the optimum."
            raise ValueError(
                f"This fit has not converged ({status}), so it has no textbook standard errors: "
                f"{advice} "
                "Refit to convergence, as solver='auto' does, or use bootstrap()."
            )
