"""From a resolved config to a result: read the columns that it uses, and fit."""

import time
from dataclasses import dataclass

import jaxglm
from jaxglm import Fit, Fits, Sweep
from jaxglm.cli import cache
from jaxglm.cli.configs import BATCH, READER, Config
from jaxglm.cli.keywords import keywords
from jaxglm.errors import unknown
from jaxglm.inputs.streaming import select_columns
from jaxglm.results.record import KINDS


@dataclass(frozen=True)
class Outcome:
    """What a job made, and how long it took."""

    result: Fit | Fits | Sweep
    errors: str | None  # the kind of standard error
    seconds: float

    @property
    def model(self) -> Fit | Fits | None:
        """What to show the coefficients of."""
        if not isinstance(self.result, Sweep):
            return self.result
        return self.result.best if self.result.refit and self.result.has_best else None


class Job:
    """A checked config with its `files` opened. No rows are read until `run`."""

    def __init__(self, config: Config, trust: bool) -> None:
        cache.enable()
        self.config = config
        self._keywords = keywords(config, trust)
        _check_errors(config)
        reader = {key: config[key] for key in READER if key in config}
        self._scan = jaxglm.scan(config["data"], **reader)
        self.files = list(self._scan.files)
        if "validation" in config:
            self._keywords["validation"] = jaxglm.scan(config["validation"], **reader)
            self.files += self._keywords["validation"].files
        self._selection = select_columns(
            config["formula"],
            self._scan,
            self._named("weights", "freq_weights", "offset", *BATCH),
            self._named("clusters", "cv"),
            self._keywords["family"],
            trust,
        )

    def _named(self, *keys: str) -> list[str]:
        """The columns that these keys name."""
        items: list[object] = []
        for value in map(self.config.get, keys):
            items += value if isinstance(value, list) else [value]
        return [item for item in items if isinstance(item, str)]

    def run(self) -> Outcome:
        """Read the rows, and fit."""
        started = time.perf_counter()
        result = self._fit()
        return Outcome(result, self.config.get("errors"), time.perf_counter() - started)

    def _fit(self) -> Fit | Fits | Sweep:
        formula = self.config["formula"]
        fit = jaxglm.sweep if "grid" in self.config else jaxglm.fit
        if self.config.get("stream"):
            return fit(formula, self._scan, **self._keywords)
        frame = self._scan.read(self._selection.columns, text=self._selection.text)
        frame = frame.assign(**dict.fromkeys(self._selection.unread, False))  # only their names
        if not self._named(*BATCH):
            return fit(formula, frame, **self._keywords)
        per_model = {
            key: frame[self.config[key]]
            for key in ("weights", "offset")
            if isinstance(self.config.get(key), list) and self._named(key)
        }
        return jaxglm.fit_many(formula, frame, **self._keywords | per_model)


def _check_errors(config: Config) -> None:
    """The library would notice only after the fit, when the table is asked for."""
    kind = config.get("errors", "model")
    if kind.lower() not in map(str.lower, KINDS):
        raise unknown("kind of standard error", kind, KINDS)
    if kind.lower() == "cluster" and "clusters" not in config:
        raise ValueError("Cluster errors need clusters: the name of a column of labels.")
