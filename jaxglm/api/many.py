"""Many responses, or many candidate columns, fitted as one batch."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxglm.api.call import options_for, record_of
from jaxglm.design.basis import TYPICAL_ROWS, Basis
from jaxglm.families import Family
from jaxglm.fitting.checkpoint import running
from jaxglm.fitting.prepare import prepare
from jaxglm.fitting.problem import Members, Points
from jaxglm.fitting.run import fit_points
from jaxglm.inputs import arrays, streaming
from jaxglm.inputs.intake import read
from jaxglm.inputs.options import Options
from jaxglm.inputs.response import check_response
from jaxglm.inputs.schema import Table
from jaxglm.results import small_samples
from jaxglm.results.fits import Fits
from jaxglm.results.trouble import warn_of_trouble
from jaxglm.tables.frames import is_frame


def fit_many(
    X: Any,
    Y: Any = None,
    family: Any = "gaussian",
    *,
    responses: Any = None,
    candidates: Any = None,
    **keywords: Any,
) -> Fits:
    """Fit m independent models that share X. It takes what `fit` takes.

    `fit_many(X, Y)` or `fit_many("~ x + g", frame, responses=Y)` fits each column of Y, which may
    also be a list of the frame's columns. `fit_many(Z, y, candidates=G)` fits Z plus each column of
    G, which is named "candidate". Offsets and weights are (n,) or (n, m), and a family parameter
    may be (m,). Where θ is estimated, errors and tests allow for small samples.
    """
    options, frame = options_for(X, {"family": family, **keywords}), Y if isinstance(X, str) else X
    if streaming.is_scan(Y) or options.validation is not None:
        raise ValueError("fit_many takes rows in memory, and no validation set.")
    if not isinstance(X, str) and responses is None and (candidates is None or np.ndim(Y) == 2):
        responses, Y = Y, None
    if responses is None and candidates is None:
        raise ValueError(
            "fit_many needs many of something: responses (the columns of Y), or candidates."
        )
    wide = {
        key: value
        for key, value in options.per_row.items()
        if key in ("weights", "offset") and np.ndim(value) == 2
    }
    own: dict[str, Any] = {
        key: value for key, value in (("y", responses), ("column", candidates)) if value is not None
    }
    reserved = [name for value in own.values() if _names_columns(value, frame) for name in value]
    own = {
        key: frame[list(value)] if _names_columns(value, frame) else value
        for key, value in own.items()
    }
    labels = [np.array(list(map(str, value.columns))) for value in own.values() if is_frame(value)]
    unset: dict[str, Any] = dict.fromkeys(wide)
    shared = replace(options, **unset)

    with jax.enable_x64(True):
        intake = read(X, Y, shared, many=True, labelled=responses is None, reserved=reserved)
        table = intake.table
        assert table is not None
        own, count = _checked(own | wide, table, intake.family)
        intake.family, params = _per_model(intake.family, count)
        intake.schema = replace(intake.schema, given=tuple(options.per_row))
        problem = prepare(intake, shared, batch=True, own_column="column" in own)
        if problem.likelihood.shape and "offset" in own:
            raise ValueError(
                "With a vector natural parameter, the models of fit_many share one offset of "
                "shape (n,)."
            )
        problem.members = _members(own, table, options)
        if "weights" in own:
            problem.n_obs = _observations(own["weights"], table)
        asked = Points.of(options, count)._replace(params=params)
        with running(problem, intake, verb="fit_many", responses=own, parameters=params):
            points, results = fit_points(problem, asked)
        record = record_of(problem, intake, asked, points, results, X, Y)
    if record.estimated and record.likelihood.family.kind == "negative_binomial":
        record.values["scale"] = small_samples.scale(record)
    if labels:
        record.values["label"] = labels[0]
    warn_of_trouble(record, results, "models")
    return Fits(record)


def _observations(weights: Any, table: Table) -> np.ndarray:
    counts = np.asarray(
        table.data.columns.get("repeats", np.ones(len(weights), int)) @ (weights > 0)
    )
    if not counts.all():
        raise ValueError(
            f"All weights are zero in column {counts.argmin()}, so there is nothing to fit."
        )
    return counts


def _names_columns(value: Any, frame: Any) -> bool:
    return (
        is_frame(frame)
        and isinstance(value, list | tuple)
        and all(isinstance(name, str) for name in value)
    )


def _checked(own: dict[str, Any], table: Table, family: Family) -> tuple[dict[str, Any], int]:
    """Each as a private (rows, models) array, and the number of models."""
    titles, checked = {"y": "Y", "column": "candidates"}, {}
    for key, value in own.items():
        title = titles.get(key, key)
        array = value.tocsr() if arrays.is_sparse(value) else arrays.as_numbers(value, title)
        if array.ndim != 2 or not array.shape[1]:
            raise ValueError(
                f"{title} must be (rows, models), with at least one model, but has shape "
                f"{array.shape}."
            )
        arrays.check_length(array.shape[0], title, table.n_given)
        array = array if table.kept is None else array[table.kept]
        array = array.toarray() if arrays.is_sparse(array) else array
        checked[key] = array.copy(order="K") if isinstance(array, np.ndarray) else array
    if (
        len(counts := {titles.get(key, key): array.shape[1] for key, array in checked.items()})
        and len(set(counts.values())) > 1
    ):
        raise ValueError(
            "These must all have a column for each model, but their numbers of columns differ: "
            f"{counts}."
        )
    for key, array in checked.items():
        if key == "y":
            if family.kind == "multinomial":
                raise ValueError(
                    "Many responses must be numbers. For several sets of labels, call fit on each."
                )
            loosest = {
                name: np.min(value) for name, value in family.params.items() if value is not None
            }
            weights = checked.get("weights", table.data.columns.get("weights"))
            check_response(
                array, family.with_params(**loosest), weights, table.kept, "Y", scalar=True
            )
        else:
            (arrays.check_weights if key == "weights" else arrays.finite_range)(
                array, titles.get(key, key), table.kept
            )
    return checked, next(iter(counts.values()))


def _per_model(family: Family, count: int) -> tuple[Family, dict[str, np.ndarray]]:
    """The family with one value for each parameter, and the parameters that vary by model."""
    params = {
        name: np.asarray(value, float) for name, value in family.params.items() if np.ndim(value)
    }
    for name, values in params.items():
        if values.shape != (count,):
            raise ValueError(
                f"{name} must be one number or one per model, ({count},), but has shape "
                f"{values.shape}."
            )
    return family.with_params(**{name: values[0] for name, values in params.items()}), params


def _members(own: dict[str, Any], table: Table, options: Options) -> Members:
    basis, repeats = None, table.data.columns.get("repeats")
    if "column" in own:
        few = own["column"][:: max(table.data.matrix.n_rows // TYPICAL_ROWS, 1)]
        basis = Basis.of(np.asarray(few, float), options.intercept)

    def columns(members: np.ndarray) -> dict[str, Any]:
        run = members[-1] - members[0] == len(members) - 1 and (np.diff(members) == 1).all()
        chosen = {
            key: array[:, slice(members[0], members[-1] + 1) if run else members].T
            for key, array in own.items()
        }
        if basis is not None:
            chosen["column"] = (chosen["column"] - basis.center[members, None]) / basis.scale[
                members, None
            ]
        if "weights" in chosen and repeats is not None:
            chosen["weights"] = chosen["weights"] * repeats
        return chosen

    return Members(columns, basis)
