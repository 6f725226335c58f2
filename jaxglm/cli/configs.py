"""A config: its keys, its paths, and the changes that `--set` makes. It holds plain values."""

import copy
import glob
import os
import tomllib
from dataclasses import fields
from pathlib import Path
from types import UnionType
from typing import Any, NamedTuple

from jaxglm.errors import unknown
from jaxglm.inputs.options import Options

Config = dict[str, Any]

PYTHON_ONLY = ("trust", "context")
FIT = tuple(field.name for field in fields(Options) if field.name not in PYTHON_ONLY)
FAMILY = ("theta", "power")
SWEEP = ("grid", "cv", "metric", "refit")
BATCH = ("responses", "candidates")
READER = ("decimal", "thousands", "encoding", "separator", "skip", "missing")
OWN = ("solver_args", "errors", "stream")
KEYS = ("data", "formula", *FIT, *FAMILY, *SWEEP, *BATCH, *READER, *OWN)
PROVENANCE = "provenance"  # what a run records about itself; ignored when that config is run again

_REQUIRED = {"data": "visits.csv", "formula": "y ~ x + g"}  # with an example of each
_TEXT_KEYS = ("formula", "family", "link", "solver", "errors", "metric", "checkpoint")
_READER_TEXT_KEYS = ("decimal", "thousands", "encoding", "separator")


class _Rule(NamedTuple):
    """What a key's value must be."""

    kind: type | UnionType
    wording: str
    lists_text: bool = False  # whether a list must hold text, and not be empty


_RULES = {
    **dict.fromkeys((*_TEXT_KEYS, *_READER_TEXT_KEYS), _Rule(str, "text in quotes")),
    **dict.fromkeys(("data", "validation"), _Rule(str | list, "a path or a list of paths", True)),
    **dict.fromkeys(BATCH, _Rule(list, "a list of column names", True)),
    **dict.fromkeys(("stream", "refit"), _Rule(bool, "true or false")),
    "skip": _Rule(int, "a whole number"),
    "missing": _Rule(str | list, "a list of cells"),
    "solver_args": _Rule(dict, "a table"),
}


def read(path: Path) -> Config:
    """The config in a TOML file, with its paths made absolute from the file's folder."""
    try:
        config = tomllib.loads(path.expanduser().read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"'{path}' is not a TOML file in UTF-8: {error}.") from None
    config.pop(PROVENANCE, None)
    return anchored(config, path.expanduser().absolute().parent)


def anchored(config: Config, folder: Path) -> Config:
    """The checked keys, with their paths made absolute from this folder."""
    config = dict(config)
    for key, value in config.items():
        _check(key, value)
        if key in ("data", "validation") and isinstance(value, list):
            config[key] = [_absolute(name, folder, may_be_glob=True) for name in value]
        elif key in ("data", "validation", "checkpoint"):
            config[key] = _absolute(value, folder, may_be_glob=key != "checkpoint")
    return config


def _absolute(name: str, folder: Path, may_be_glob: bool) -> str:
    if "://" in name:  # left for the reader to refuse
        return name
    name = os.path.expanduser(name)
    is_glob = may_be_glob and glob.escape(name) != name and not (folder / name).exists()
    return os.path.join(glob.escape(str(folder)) if is_glob else folder, name)


def _check(key: str, value: object) -> None:
    _check_key(key)
    if key not in _RULES:
        return
    rule = _RULES[key]
    is_valid = isinstance(value, rule.kind)
    if rule.lists_text and isinstance(value, list):
        is_valid = bool(value) and all(isinstance(item, str) for item in value)
    if not is_valid:
        raise ValueError(f"{key} must be {rule.wording}, not {value!r}.")


def _check_key(key: str) -> None:
    if key in PYTHON_ONLY:
        raise ValueError(
            f"A config cannot set {key}. To let its formula run any code, pass --trust."
        )
    if key not in KEYS:
        raise unknown("config key", key, KEYS)


def _changed(config: Config, change: str) -> Config:
    """Apply `key=value`. No value removes the key, and dots in the key reach into tables."""
    name, equals, text = change.partition("=")
    if not equals:
        raise ValueError(f"--set takes key=value, as in --set alpha=0.1, not {change!r}.")
    path = name.strip().split(".")
    key = path[0]
    _check_key(key)
    config = copy.deepcopy(config)
    table = config
    for parent in path[:-1]:
        table = table.setdefault(parent, {})
        if not isinstance(table, dict):
            raise ValueError(f"Cannot set {name}: {parent} is not a table.")
    if text:
        table[path[-1]] = _toml_or_text(text)
    else:
        table.pop(path[-1], None)
    if key in config:
        config |= anchored({key: config[key]}, Path.cwd())
    return config


def _toml_or_text(text: str) -> object:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def resolve(config: Config, changes: list[str]) -> Config:
    """The config after the changes, with every default spelled out."""
    for change in changes:
        config = _changed(config, change)
    _check_combination(config)
    defaults = {key: getattr(Options, key) for key in FIT}
    complete = defaults | config
    return {key: complete[key] for key in KEYS if complete.get(key) is not None}


def _check_combination(config: Config) -> None:
    for key, example in _REQUIRED.items():
        if key not in config:
            raise ValueError(
                f'The config has no {key}. Add a line such as {key} = "{example}" above any '
                "[table]."
            )
    idle = [key for key in SWEEP if key in config]
    if idle and "grid" not in config:
        raise ValueError(
            f"{idle[0]} belongs to a sweep, so it needs a grid, such as grid.alpha = [0.01, 0.1]."
        )
    many = [key for key in BATCH if key in config]
    others = [key for key in ("grid", "stream", "validation") if config.get(key)]
    if many and others:
        raise ValueError(
            f"{many[0]} makes a batch of models, which cannot be combined with {others[0]}."
        )
