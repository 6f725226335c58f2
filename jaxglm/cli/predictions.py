"""A saved model's predictions for files, written a batch at a time."""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import pandas as pd

import jaxglm
from jaxglm import Fit, Fits, Sweep
from jaxglm.cli import cache
from jaxglm.tables.files import Scan, write_table


class Request(NamedTuple):
    """The options of `jaxglm predict` that say what to compute."""

    kind: str
    level: float | None  # of the confidence limits, if there are to be any
    errors: str | None
    offset: str | None
    unseen: str


def load(path: Path, trust: bool) -> Fit | Fits:
    """The model in a file. A sweep stands for its best fit."""
    cache.enable()
    loaded = jaxglm.load(path, trust=trust)
    return loaded.best if isinstance(loaded, Sweep) else loaded


@contextmanager
def destination(out: Path | None) -> Iterator[Path]:
    """The file to write. Standard output gets a finished one, so a failure prints no part of it."""
    if out is not None:
        yield out
        return
    with tempfile.TemporaryDirectory(prefix="jaxglm-") as folder:
        path = Path(folder, "predictions.csv")
        yield path
        with open(path, "rb") as file:
            shutil.copyfileobj(file, sys.stdout.buffer)


def write(model: Fit | Fits, rows: Scan, out: Path, request: Request) -> None:
    """Write a row of predictions for each row of the files."""
    if request.level is None and request.errors is not None:
        raise ValueError(
            "--errors chooses the standard errors of --interval, so it needs that too."
        )
    if request.level is not None and (request.kind != "mean" or isinstance(model, Fits)):
        raise ValueError(
            "--interval gives limits for the mean of one model: not for --kind link, nor for a "
            "batch."
        )
    offset = _column_or_number(request.offset, rows)
    if isinstance(model, Fit) and request.level is None:
        model.predict(rows, request.kind, out=out, offset=offset, unseen=request.unseen)
        return
    batches = model.batches(rows, offset=offset)
    write_table((_predicted(model, batch, offset, request) for batch in batches), out)


def _column_or_number(text: str | None, rows: Scan) -> str | float | None:
    if text is not None and text not in rows.header([text]):
        with suppress(ValueError):
            return float(text)
    return text


def _predicted(
    model: Fit | Fits, batch: pd.DataFrame, offset: str | float | None, request: Request
) -> pd.DataFrame:
    values = model.predict(batch, request.kind, offset=offset, unseen=request.unseen)
    if isinstance(model, Fits):
        labels = range(len(model)) if model.label is None else model.label
        return pd.DataFrame(values, columns=[f"{request.kind}[{label}]" for label in labels])
    assert request.level is not None
    limits = model.mean_interval(
        batch, request.level, kind=request.errors, offset=offset, unseen=request.unseen
    )
    return pd.DataFrame({"mean": values, "lower": limits[:, 0], "upper": limits[:, 1]})
