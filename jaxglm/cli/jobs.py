"""From a resolved config to a result: read the columns that it uses, and call the right verb."""

import time
from dataclasses import dataclass
from typing import Any

import jaxglm
from jaxglm import Fit, Fits, Sweep
from jaxglm.cli import cache
from jaxglm.cli.configs import BATCH, READER, Config
from jaxglm.cli.keywords import keywords
from jaxglm.errors import unknown
from jaxglm.inputs.schema import PER_ROW
from jaxglm.results.record import KINDS
from jaxglm.tables.formulas import check_formula, syntax


@dataclass(frozen=True)
class Outcome:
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
    """A checked config with its files opened. No rows are read until `run`."""

    def __init__(self, config: Config, trust: bool) -> None:
        cache.enable()
        self.config, self._keywords = config, keywords(config, trust)
        _check_errors(config)
        reader = {key: config[key] for key in READER if key in config}
        self._scan = jaxglm.scan(config["data"], **reader)
        self.files = list(self._scan.files)
        if "validation" in config:
            self._keywords["validation"] = jaxglm.scan(config["validation"], **reader)
            self.files += self._keywords["validation"].files

        # Checked against the whole header, so that a mistyped name is answered with the nearest real one.
        self._formula = check_formula(config["formula"], self._scan.columns, trust)

    def _named(self, *keys: str) -> list[str]:
        """The columns that these keys name."""
        values = (self.config.get(key) for key in keys)
        items = (
            item for value in values for item in (value if isinstance(value, list) else [value])
        )
        return [item for item in items if isinstance(item, str)]

    def _frame(self) -> Any:
        formula, header = self._formula, self._scan.columns
        labels = [*syntax.text_columns(formula.text), *self._named("clusters", "cv")]
        if self._keywords["family"].name == "multinomial" and formula.response:
            labels += formula.columns([formula.response])
        used = [
            *syntax.referenced_columns(formula.text, header),
            *self._named(*PER_ROW, *BATCH, "cv"),
        ]
        return self._scan.read(used or header[:1], text=labels)

    def run(self) -> Outcome:
        started, config, keywords = time.perf_counter(), self.config, dict(self._keywords)
        rows: Any = self._scan if config.get("stream") else self._frame()
        verb: Any = jaxglm.sweep if "grid" in config else jaxglm.fit
        if self._named(*BATCH):
            verb = jaxglm.fit_many
            for key in ("weights", "offset"):
                if isinstance(config.get(key), list) and self._named(
                    key
                ):  # a column for each model
                    keywords[key] = rows[config[key]]
        result = verb(config["formula"], rows, **keywords)
        return Outcome(result, config.get("errors"), time.perf_counter() - started)


def _check_errors(config: Config) -> None:
    """The library would notice only after the fit, when the table is asked for."""
    kind = config.get("errors", "model")
    if kind.lower() not in map(str.lower, KINDS):
        raise unknown("kind of standard error", kind, KINDS)
    if kind.lower() == "cluster" and "clusters" not in config:
        raise ValueError("Cluster errors need clusters: the name of a column of labels.")
