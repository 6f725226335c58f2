"""What `run` and `fit` print: tables for people, or one JSON object for programs."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxglm import Fit, Fits, Sweep
from jaxglm.cli.jobs import Outcome

ROWS = 12  # of a sweep's or a batch's table
MODELS_SIDE_BY_SIDE = 6

_ESTIMATES = ("coef", "std_errors", "deviance", "n_obs", "converged", "status", "n_iter", "classes")


def render(outcome: Outcome, saved: Path | None, as_json: bool) -> str:
    """The report of a job whose result is kept at `saved`, if anywhere."""
    return _json(outcome, saved) if as_json else _text(outcome, saved)


def _text(outcome: Outcome, saved: Path | None) -> str:
    parts = []
    if isinstance(outcome.result, Sweep):
        parts += _sweep(outcome.result)
    model = outcome.model
    if isinstance(model, Fits):
        parts += _batch(model, outcome.errors)
    elif model is not None:
        parts.append(model.summary(outcome.errors))
    footer = [
        f"Device: {outcome.result.device}",
        f"Time: {outcome.seconds:.2f} s to read, compile and fit",
    ]
    if saved:
        footer.append(f"Saved: {saved}")
    return "\n\n".join([*parts, "\n".join(footer)])


def _table(frame: pd.DataFrame) -> str:
    return frame.to_string(
        index=False, max_rows=ROWS, min_rows=ROWS, na_rep="NA", float_format="{:.6g}".format
    )


def _sweep(sweep: Sweep) -> list[str]:
    table = sweep.table().drop(columns="converged").reset_index()
    title = f"Sweep of {len(sweep):,} points"
    if not sweep.has_best:
        return [
            f"{title}:\n{_table(table)}",
            "No point has a finite held-out score, so none is chosen as best.",
        ]
    if len(table) > ROWS:
        table = table.iloc[np.argsort(sweep.mean_scores, kind="stable")[:ROWS]]
        title += f", the best {ROWS}"
    settings = ", ".join(
        f"{key} = {value:.6g}" if isinstance(value, float) else f"{key} = {value}"
        for key, value in sweep.best_params.items()
    )
    best = f"Best: point {sweep.best_index}, with {settings}"
    return [f"{title}, scored by held-out {sweep.metric}:\n{_table(table)}", best]


def _batch(fits: Fits, errors: str | None) -> list[str]:
    """The candidates, or the first models' estimates. A row per model would not fit a screen."""
    title = f"Formula: {fits.formula}\nFamily: {fits.family.name}, {fits.link} link\n"
    title += f"Models: {len(fits):,}, of which {fits.converged.sum():,} converged"
    if fits.names[-1] == "candidate" and fits.coef.ndim == 2:
        table = fits.table(errors, term="candidate")
        return [title, _table(table.drop(columns=["lower", "upper"], errors="ignore"))]
    table = fits.table(errors)
    facts = table[[name for name in table if "[" not in name]]
    by_model = table.set_index("name").filter(regex=r"^coef\[").head(MODELS_SIDE_BY_SIDE)
    by_term = by_model.rename(columns=lambda name: name[len("coef[") : -1]).T
    by_term = by_term.rename_axis(index="term", columns=None).reset_index(allow_duplicates=True)
    which = f" of the first {MODELS_SIDE_BY_SIDE} models" if len(fits) > MODELS_SIDE_BY_SIDE else ""
    return [title, _table(facts), f"Coefficients{which}:\n{_table(by_term)}"]


def _json(outcome: Outcome, saved: Path | None) -> str:
    result = outcome.result
    content = {"names": result.names} | _estimates(outcome.model, outcome.errors)
    if isinstance(result, Sweep):
        content |= {
            "metric": result.metric,
            "best_index": result.best_index if result.has_best else None,
            "best_params": result.best_params if result.has_best else None,
            "points": result.table().to_dict("records"),
        }
    content |= {"device": result.device, "seconds": outcome.seconds, "out": saved}
    return json.dumps(_plain(content), allow_nan=False, default=str)


def _estimates(model: Fit | Fits | None, errors: str | None) -> dict[str, Any]:
    if model is None:
        return dict.fromkeys(_ESTIMATES)
    content = {key: getattr(model, key) for key in _ESTIMATES}
    content |= {
        "std_errors": model.std_errors(errors) if np.any(model.has_std_errors) else None,
        "family": model.family.name,
        "family_params": dict(model.family.params),
        "link": model.link,
    }
    if isinstance(model, Fits):
        content["models"] = model.label
    return content


def _plain(value: Any) -> Any:
    """Strict JSON has no NaN or infinity."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
