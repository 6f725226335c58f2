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


def render(outcome: Outcome, saved: Path | None, as_json: bool) -> str:
    return _json(outcome, saved) if as_json else _text(outcome, saved)


def _text(outcome: Outcome, saved: Path | None) -> str:
    result, model, parts = outcome.result, outcome.model, []
    if isinstance(result, Sweep):
        parts += _sweep(result)
    if isinstance(model, Fits):
        parts += _batch(model, outcome.errors)
    elif model is not None:
        parts.append(model.summary(outcome.errors))
    footer = f"Device: {result.device}\nTime: {outcome.seconds:.2f} s to read, compile and fit"
    return "\n\n".join([*parts, footer + (f"\nSaved: {saved}" if saved else "")])


def _table(frame: pd.DataFrame) -> str:
    return frame.to_string(
        index=False, max_rows=ROWS, min_rows=ROWS, na_rep="NA", float_format="{:.6g}".format
    )


def _sweep(sweep: Sweep) -> list[str]:
    table, title = (
        sweep.table().drop(columns="converged").reset_index(),
        f"Sweep of {len(sweep):,} points",
    )
    if not sweep.has_best:
        return [
            f"{title}:\n{_table(table)}",
            "No point has a finite held-out score, so none is chosen as best.",
        ]
    if len(table) > ROWS:
        table, title = (
            table.iloc[np.argsort(sweep.mean_scores, kind="stable")[:ROWS]],
            f"{title}, the best {ROWS}",
        )
    settings = ", ".join(
        f"{key} = {value:.6g}" if isinstance(value, float) else f"{key} = {value}"
        for key, value in sweep.best_params.items()
    )
    best = f"Best: point {sweep.best_index}, with {settings}"
    return [f"{title}, scored by held-out {sweep.metric}:\n{_table(table)}", best]


def _batch(fits: Fits, errors: str | None) -> list[str]:
    """A whole row per model would not fit a screen, so this shows the candidate, or the first models' estimates."""
    title = f"Formula: {fits.formula}\nFamily: {fits.family.name}, {fits.link} link\n"
    title += f"Models: {len(fits):,}, of which {fits.converged.sum():,} converged"
    if fits.names[-1] == "candidate" and fits.coef.ndim == 2:
        return [
            title,
            _table(
                fits.table(errors, term="candidate").drop(
                    columns=["lower", "upper"], errors="ignore"
                )
            ),
        ]
    table = fits.table(errors)
    estimates = table.set_index("name").filter(regex=r"^coef\[").head(MODELS_SIDE_BY_SIDE)
    estimates = estimates.rename(columns=lambda name: name[len("coef[") : -1]).T.rename_axis(
        index="term", columns=None
    )
    which = f" of the first {MODELS_SIDE_BY_SIDE} models" if len(fits) > MODELS_SIDE_BY_SIDE else ""
    facts = table[[name for name in table if "[" not in name]]
    return [
        title,
        _table(facts),
        f"Coefficients{which}:\n{_table(estimates.reset_index(allow_duplicates=True))}",
    ]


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
    content = dict.fromkeys(
        ("coef", "std_errors", "deviance", "n_obs", "converged", "status", "n_iter", "classes")
    )
    if model is None:
        return content
    content = {key: getattr(model, key) for key in content} | {
        "std_errors": model.std_errors(errors) if np.any(model.has_std_errors) else None,
        "family": model.family.name,
        "family_params": dict(model.family.params),
        "link": model.link,
    }
    return content | ({"models": model.label} if isinstance(model, Fits) else {})


def _plain(value: Any) -> Any:
    """Strict JSON has no NaN or infinity."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
