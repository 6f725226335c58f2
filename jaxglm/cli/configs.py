"""A config: its keys, its paths, and the changes that `--set` makes to it. It holds only plain values."""

import copy
import glob
import os
import tomllib
from dataclasses import fields
from pathlib import Path
from typing import Any

from jaxglm.errors import unknown
from jaxglm.inputs.options import Options

Config = dict[str, Any]

PYTHON_ONLY = ("trust", "context")
FIT = tuple(field.name for field in fields(Options) if field.name not in PYTHON_ONLY)
FAMILY = ("theta", "power")
SWEEP = ("grid", "cv", "metric", "refit")
BATCH = ("responses", "candidates")
READER = ("decimal", "thousands", "encoding", "separator", "skip", "missing")
KEYS = (
    "data",
    "formula",
    *FIT,
    *FAMILY,
    *SWEEP,
    *BATCH,
    *READER,
    "solver_args",
    "errors",
    "stream",
)
PROVENANCE = "provenance"  # what a run records about itself; ignored when that config is run again

_TEXT, _NAMES, _FLAG = "text in quotes", "a list of column names", "true or false"
_PATHS = "a path or a list of paths"
_TYPES: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(
        ("formula", "family", "link", "solver", "errors", "metric", "checkpoint"), (str, _TEXT)
    ),
    **dict.fromkeys(("decimal", "thousands", "encoding", "separator"), (str, _TEXT)),
    **dict.fromkeys(("data", "validation"), (str | list, _PATHS)),
    **dict.fromkeys(BATCH, (list, _NAMES)),
    **dict.fromkeys(("stream", "refit"), (bool, _FLAG)),
    "skip": (int, "a whole number"),
    "missing": (str | list, "a list of cells"),
    "solver_args": (dict, "a table"),
}


def read(path: Path) -> Config:
    try:
        config = tomllib.loads(path.expanduser().read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"'{path}' is not a TOML file in UTF-8: {error}.") from None
    config.pop(PROVENANCE, None)
    return anchored(config, path.expanduser().absolute().parent)


def anchored(config: Config, folder: Path) -> Config:
    """The checked keys, with their paths made absolute from this folder."""
    for key, value in config.items():
        _check(key, value)

    def absolute(name: Any, globs: bool) -> Any:
        if isinstance(name, list):
            return [absolute(one, globs) for one in name]
        if "://" in name:  # left for the reader to refuse
            return name
        name = os.path.expanduser(name)
        is_pattern = globs and glob.escape(name) != name and not (folder / name).exists()
        return os.path.join(glob.escape(str(folder)) if is_pattern else folder, name)

    paths = [key for key in ("data", "validation", "checkpoint") if key in config]
    return config | {key: absolute(config[key], key != "checkpoint") for key in paths}


def _check(key: str, value: Any) -> None:
    _check_key(key)
    kind, rule = _TYPES.get(key, (object, ""))
    of_text = rule in (_NAMES, _PATHS) and isinstance(value, list)
    if not isinstance(value, kind) or (
        of_text and not (value and all(isinstance(item, str) for item in value))
    ):
        raise ValueError(f"{key} must be {rule}, not {value!r}.")


def _check_key(key: str) -> None:
    if key in PYTHON_ONLY:
        raise ValueError(
            f"A config cannot set {key}. To let its formula run any code, pass --trust."
        )
    if key not in KEYS:
        raise unknown("config key", key, KEYS)


def _changed(config: Config, change: str) -> Config:
    """Apply `key=value`. The value is TOML, or else text; none removes the key. Dots reach into tables."""
    name, equals, text = change.partition("=")
    if not equals:
        raise ValueError(f"--set takes key=value, as in --set alpha=0.1, not {change!r}.")
    *parents, last = path = name.strip().split(".")
    _check_key(key := path[0])
    table = config = copy.deepcopy(config)
    for parent in parents:
        if not isinstance(table := table.setdefault(parent, {}), dict):
            raise ValueError(f"Cannot set {name}: {parent} is not a table.")
    try:
        table[last] = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        table[last] = text
    if not text:
        del table[last]
    return config | (anchored({key: config[key]}, Path.cwd()) if key in config else {})


def resolve(config: Config, changes: list[str]) -> Config:
    """The config after the changes, with every default spelled out."""
    for change in changes:
        config = _changed(config, change)
    for key, example in {"data": "visits.csv", "formula": "y ~ x + g"}.items():
        if key not in config:
            raise ValueError(
                f'The config has no {key}. Add a line such as {key} = "{example}" above any [table].'
            )
    if "grid" not in config and (idle := [key for key in SWEEP if key in config]):
        raise ValueError(
            f"{idle[0]} belongs to a sweep, so it needs a grid, such as grid.alpha = [0.01, 0.1]."
        )
    many = [key for key in BATCH if key in config]
    if many and (others := [key for key in ("grid", "stream", "validation") if config.get(key)]):
        raise ValueError(
            f"{many[0]} makes a batch of models, which cannot be combined with {others[0]}."
        )
    complete = {key: getattr(Options, key) for key in FIT} | config
    return {key: complete[key] for key in KEYS if complete.get(key) is not None}
