"""A saved model's predictions for files, written a batch at a time."""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pandas as pd

import jaxglm
from jaxglm import Fit, Fits, Sweep
from jaxglm.cli import cache
from jaxglm.tables.files import Scan, write_table


def load(path: Path, trust: bool) -> Fit | Fits:
    cache.enable()
    loaded = jaxglm.load(path, trust=trust)
    return loaded.best if isinstance(loaded, Sweep) else loaded


@contextmanager
def destination(out: Path | None) -> Iterator[Path]:
    """The file to write. Standard output gets a finished one, so that a failure prints no partial table."""
    if out is not None:
        yield out
        return
    with tempfile.TemporaryDirectory(prefix="jaxglm-") as folder:
        yield (path := Path(folder, "predictions.csv"))
        with open(path, "rb") as file:
            shutil.copyfileobj(file, sys.stdout.buffer)


def write(
    model: Fit | Fits,
    rows: Scan,
    out: Path,
    kind: str,
    level: float | None,
    errors: str | None,
    offset: Any,
    unseen: str,
) -> None:
    if offset is not None and offset not in rows.columns:
        with suppress(ValueError):
            offset = float(offset)
    if level is None and errors is not None:
        raise ValueError(
            "--errors chooses the standard errors of --interval, so it needs that too."
        )
    if level is not None and (kind != "mean" or isinstance(model, Fits)):
        raise ValueError(
            "--interval gives limits for the mean of one model: not for --kind link, nor for a batch."
        )

    how = {"offset": offset, "unseen": unseen}
    if isinstance(model, Fit) and level is None:
        return model.predict(rows, kind, out=out, **how)

    def predicted(batch: pd.DataFrame) -> pd.DataFrame:
        values = model.predict(batch, kind, **how)
        if isinstance(model, Fits):
            labels = range(len(model)) if model.label is None else model.label
            return pd.DataFrame(values, columns=[f"{kind}[{label}]" for label in labels])
        assert level is not None
        lower, upper = model.mean_interval(batch, level, kind=errors, **how).T
        return pd.DataFrame({"mean": values, "lower": lower, "upper": upper})

    write_table(map(predicted, model.batches(rows, offset=offset)), out)
