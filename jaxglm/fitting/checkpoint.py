"""What identifies a call, so that a checkpoint resumes only the call that made it."""

import contextlib
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxglm.design.matrix import Matrix
from jaxglm.families import FAMILIES, Likelihood
from jaxglm.fitting.epochs import run_length
from jaxglm.fitting.monitor import Journal, digest
from jaxglm.fitting.problem import Problem
from jaxglm.inputs.arrays import is_sparse
from jaxglm.inputs.intake import Intake
from jaxglm.inputs.options import Options
from jaxglm.inputs.schema import PER_ROW
from jaxglm.solvers.optimizers import REQUIRED, Optimizer, as_builder, hyperparameters, program_text

# These do not change the result, or are identified by what was made of them.
_INDIRECT = {
    "checkpoint",
    "progress",
    "devices",
    "trust",
    "context",
    "family",
    "link",
    "solver",
    "validation",
    *PER_ROW,
}


def _plain(value: Any) -> Any:
    """A value as arrays and numbers. A schedule is known by what it computes."""
    if isinstance(value, Matrix):
        indexed = value.indexed
        return value.dense, (indexed.data, indexed.indices, indexed.indptr) if is_sparse(
            indexed
        ) else indexed
    if hasattr(value, "coef") or hasattr(value, "to_numpy"):
        value = np.asarray(getattr(value, "coef", value))
    if isinstance(value, np.ndarray) and value.dtype == object:
        return [_plain(item) for item in value.tolist()]
    if isinstance(value, int | float):
        return float(value)
    return program_text(value, 0) if callable(value) else value


def _solver(problem: Problem) -> str:
    options = problem.options
    if isinstance(options.solver, str):
        return options.solver
    builder = as_builder(options.solver)
    needed = [name for name, default in hyperparameters(builder).items() if default is REQUIRED]
    return Optimizer.of(builder, dict.fromkeys(needed, 1), [], run_length(problem, {})[2]).text


def model_identity(likelihood: Likelihood, y: np.ndarray) -> tuple:
    """A built-in family or link is known by its name, and any other by what it computes."""
    family, parts = likelihood.family, likelihood.family.parts
    link = likelihood.link_name if likelihood.link is None else likelihood.link.kind
    unset = {name: 1.5 for name, value in family.params.items() if value is None}
    filled, z = likelihood.with_params(unset), np.zeros(likelihood.shape)

    def computed(z: jax.Array, y: jax.Array, one: jax.Array) -> tuple:
        return filled.loss(z, y), filled.mean(z), filled.log_density(z, y, one, one)

    program: Any = None
    if type(family) not in FAMILIES.values():
        settings = parts.dispersion, parts.ranges, parts.start, parts.pearson_in_likelihood
        program = program_text(computed, z, y, np.ones(())), settings
    elif link == "custom":
        program = program_text(filled.loss, z, y)
    return family.kind, dict(family.params), link, program


def _identity(problem: Problem, intake: Intake, more: dict[str, Any]) -> dict[str, str]:
    options, likelihood, schema = problem.options, problem.likelihood, problem.schema
    # A setting at its default is left out, so that a later release may add settings.
    parts = {f.name: getattr(options, f.name) for f in fields(options) if f.name not in _INDIRECT}
    parts = {
        name: value
        for name, value in parts.items()
        if not np.isscalar(value) or value != getattr(Options, name)
    }
    if options.drop_first:
        del parts["drop_first"]  # format 1 leaves it out, and the columns' names tell the coding
    y = np.zeros(np.shape(intake.census.sample.columns.get("y", 0))[1:])
    parts |= more | {
        "data": (intake.identity, schema.names, schema.formula, schema.named),
        "family or link": model_identity(likelihood, y),
        "solver": _solver(problem),
        "validation": problem.validation and problem.validation.data,
    }
    return {
        name: digest(jax.tree.map(_plain, value))
        for name, value in parts.items()
        if value is not None
    }


@contextlib.contextmanager
def running(problem: Problem, intake: Intake, **more: Any) -> Iterator[None]:
    """Open the checkpoint, if there is one, for the time of a call.

    `more` is what else identifies the call.
    """
    if problem.options.checkpoint is not None:
        folder, devices = Path(problem.options.checkpoint).expanduser(), intake.devices
        with devices.failing_together():
            folder = folder / f"process-{jax.process_index()}" if devices.across_hosts else folder
            problem.monitor.journal = Journal(folder, _identity(problem, intake, more))
            problem.monitor.agree = devices.gather
    finished = False
    try:
        yield
        finished = True
    finally:
        problem.monitor.close(finished)
