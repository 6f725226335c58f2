"""Many responses, or many candidate columns, fitted as one batch."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxglm.api.call import options_for, record_of
from jaxglm.design.basis import Basis
from jaxglm.families import Family, as_family
from jaxglm.fitting.prepare import prepare, read, running
from jaxglm.fitting.problem import Members, Points
from jaxglm.fitting.run import fit_points
from jaxglm.inputs import arrays, streaming
from jaxglm.inputs.options import Options
from jaxglm.inputs.response import check_response
from jaxglm.inputs.schema import Table
from jaxglm.results.fit import Fits
from jaxglm.tables.frames import is_frame


def fit_many(
    X: Any, Y: Any = None, family: Any = "gaussian", *, responses: Any = None, candidates: Any = None, **keywords: Any
) -> Fits:
    """Fit m independent models that share X. It takes what `fit` takes.

    `fit_many(X, Y)` or `fit_many("~ x + g", frame, responses=Y)` fits each column of Y, which may also be a list of the
    frame's columns. `fit_many(Z, y, candidates=G)` fits Z plus each column of G, which is named "candidate".
    Offsets and weights are (n,) or (n, m), and a family parameter may be (m,).
    """
    options, frame = options_for(X, {"family": family, **keywords}), Y if isinstance(X, str) else X
    if streaming.is_scan(Y) or options.validation is not None:
        raise ValueError("fit_many takes rows in memory, and no validation set.")
    if not isinstance(X, str) and responses is None and (candidates is None or np.ndim(Y) == 2):
        responses, Y = Y, None
    if responses is None and candidates is None:
        raise ValueError("fit_many needs many of something: responses (the columns of Y), or candidates.")
    own = {"y": responses, "column": candidates} | {
        key: getattr(options, key) for key in ("weights", "offset") if np.ndim(getattr(options, key)) == 2
    }
    own = {
        key: frame[list(value)] if _names_columns(value, frame) else value
        for key, value in own.items()
        if value is not None
    }
    labels = next(
        (np.array(list(map(str, own[key].columns))) for key in ("y", "column") if is_frame(own.get(key))), None
    )
    named = [name for value in (responses, candidates) if _names_columns(value, frame) for name in value]
    X = X[[name for name in X.columns if name not in named]] if named and is_frame(X) else X
    shared = replace(options, **dict.fromkeys(own.keys() & {"weights", "offset"}))

    with jax.enable_x64(True):
        intake = read(X, Y, shared, labelled=responses is None, streams=False)
        assert intake.table is not None
        own, count = _checked(own, intake.table, intake.family)
        family, params = _per_model(as_family(intake.family), count)
        intake = intake._replace(family=family, schema=replace(intake.schema, given=tuple(options.per_row)))
        problem = prepare(intake, shared, batch=True, own_column="column" in own)
        if problem.likelihood.shape and "offset" in own:
            raise ValueError("With a vector natural parameter, the models of fit_many share one offset of shape (n,).")
        problem.members = _members(own, intake.table, options)
        if "weights" in own:
            repeats = intake.table.data.columns.get("repeats", np.ones(len(own["weights"]), int))
            problem.n_obs = np.asarray(repeats @ (own["weights"] > 0))
            if not problem.n_obs.all():
                raise ValueError(
                    f"All weights are zero in column {problem.n_obs.argmin()}, so there is nothing to fit."
                )
        asked = Points.of(options, count)._replace(params=params)
        with running(problem, intake, verb="fit_many", responses=own, parameters=params):
            points, results = fit_points(problem, asked)
        record = record_of(problem, intake, asked, points, results, X, Y)
    if labels is not None:
        record.values["label"] = labels
    record.warn(results, "models")
    return Fits(record)


def _names_columns(value: Any, frame: Any) -> bool:
    return is_frame(frame) and isinstance(value, list | tuple) and all(isinstance(name, str) for name in value)


def _checked(own: dict[str, Any], table: Table, family: Family) -> tuple[dict[str, Any], int]:
    """Each as a private (rows, models) array, and the number of models."""
    titles, checked = {"y": "Y", "column": "candidates"}, {}
    for key, value in own.items():
        title = titles.get(key, key)
        array = value.tocsr() if arrays.is_sparse(value) else arrays.as_numbers(value, title)
        if array.ndim != 2 or not array.shape[1]:
            raise ValueError(f"{title} must be (rows, models), with at least one model, but has shape {array.shape}.")
        arrays.check_length(array.shape[0], title, table.n_given)
        array = array if table.kept is None else array[table.kept]
        checked[key] = (
            array.toarray()
            if arrays.is_sparse(array)
            else array.copy(order="K")
            if isinstance(array, np.ndarray)
            else array
        )
    if (
        len(counts := {titles.get(key, key): array.shape[1] for key, array in checked.items()})
        and len(set(counts.values())) > 1
    ):
        raise ValueError(f"These must all have a column for each model, but their numbers of columns differ: {counts}.")
    for key, array in checked.items():
        if key == "y":
            if family.name == "multinomial":
                raise ValueError("Many responses must be numbers. For several sets of labels, call fit on each.")
            loosest = {name: np.min(value) for name, value in family.params.items() if value is not None}
            weights = checked.get("weights", table.data.columns.get("weights"))
            check_response(array, family.with_params(**loosest), weights, table.kept, "Y", scalar=True)
        else:
            (arrays.check_weights if key == "weights" else arrays.finite_range)(array, titles.get(key, key), table.kept)
    return checked, next(iter(counts.values()))


def _per_model(family: Family, count: int) -> tuple[Family, dict[str, np.ndarray]]:
    """The family with one value for each parameter, and the parameters that have a value per model."""
    params = {name: np.asarray(value, float) for name, value in family.params.items() if np.ndim(value)}
    for name, values in params.items():
        if values.shape != (count,):
            raise ValueError(f"{name} must be one number or one per model, ({count},), but has shape {values.shape}.")
    return family.with_params(**{name: values[0] for name, values in params.items()}), params


def _members(own: dict[str, Any], table: Table, options: Options) -> Members:
    basis, repeats = None, table.data.columns.get("repeats")
    if "column" in own:
        few = own["column"][:: max(table.data.matrix.n_rows // 48, 1)]
        basis = Basis.of(np.asarray(few, float), options.intercept)

    def columns(members: np.ndarray) -> dict[str, Any]:
        run = members[-1] - members[0] == len(members) - 1 and (np.diff(members) == 1).all()
        chosen = {key: array[:, slice(members[0], members[-1] + 1) if run else members].T for key, array in own.items()}
        if basis is not None:
            chosen["column"] = (chosen["column"] - basis.center[members, None]) / basis.scale[members, None]
        if "weights" in chosen and repeats is not None:
            chosen["weights"] = chosen["weights"] * repeats
        return chosen

    return Members(columns, basis)
