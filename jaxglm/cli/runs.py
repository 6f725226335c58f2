"""Where results go: a run's folder and its files, without overwriting another run."""

import itertools
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pandas as pd
import tomli_w

from jaxglm import Fit, Fits, Sweep
from jaxglm.atomic import atomic_path
from jaxglm.cli.configs import PROVENANCE, Config
from jaxglm.cli.console import note
from jaxglm.cli.jobs import Outcome
from jaxglm.errors import missing_extra
from jaxglm.tables.files import write_table

PACKAGES = "jaxglm jax jaxlib optax numpy scipy pandas formulaic duckdb pyarrow".split()


def _numbered(name: str) -> Path:
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        folder = Path("runs", f"{name}-{number:03}")
        # Creating is the test, so that two runs at once get different folders.
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def _taken(folder: Path) -> ValueError:
    return ValueError(
        f"'{folder}' is not empty, and a run never overwrites. Give --out a new folder, or leave "
        "it out."
    )


@contextmanager
def reserved(out: Path | None, name: str, checkpoint: str | None) -> Iterator[Path]:
    """A folder that holds at most the checkpoint, so that a run that was stopped can resume."""
    is_new = out is None or not out.expanduser().exists()
    folder = _numbered(name) if out is None else out.expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    allowed = None if checkpoint is None else Path(checkpoint).resolve()
    if any(entry.resolve() != allowed for entry in folder.iterdir()):
        raise _taken(folder)
    try:
        yield folder
    finally:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def write(folder: Path, config: Config, outcome: Outcome) -> None:
    """Write a finished run's config, tables, model and plots."""
    result = outcome.result
    _write_config(folder, config, result.device)
    try:
        if isinstance(result, Sweep):
            _write_table(result.table(), folder / "table.csv")
        if outcome.model is not None:
            name = "best.csv" if isinstance(result, Sweep) else "table.csv"
            _write_table(outcome.model.table(outcome.errors), folder / name)
    finally:
        # After the tables, so that it holds their kind of errors; and even if they failed.
        result.save(folder / "model.npz")
    if not isinstance(result, Fits):
        _write_plots(result, folder)


def _write_config(folder: Path, config: Config, device: str) -> None:
    provenance = {"device": device, "python": platform.python_version()}
    provenance |= {name: version(name) for name in PACKAGES}
    try:
        with open(folder / "config.toml", "xb") as file:
            tomli_w.dump(config | {PROVENANCE: provenance}, file)
    except FileExistsError:  # another run was given the same --out meanwhile
        raise _taken(folder) from None


def _write_table(table: pd.DataFrame, path: Path) -> None:
    table = table.reset_index()
    write_table(table.astype({name: str for name in table if table[name].dtype == object}), path)


def _write_plots(result: Fit | Sweep, folder: Path) -> None:
    if find_spec("matplotlib") is None:
        note("Note", missing_extra("Drawing the plots", "matplotlib", "plot"))
        return
    from jaxglm import plots

    for kind in plots.kinds(result):
        try:
            with atomic_path(folder / f"{kind}.png") as path:
                result.plot(kind).savefig(path)
        except ValueError as error:
            note("Warning", f"The {kind} plot was not drawn: {error}")
