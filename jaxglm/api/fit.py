"""One fit, and loading one."""

from collections.abc import Mapping
from typing import Any

import jax

from jaxglm.api.call import options_for, record_of
from jaxglm.fitting.checkpoint import running
from jaxglm.fitting.prepare import prepare
from jaxglm.fitting.problem import Points
from jaxglm.fitting.run import fit_points
from jaxglm.inputs.intake import read
from jaxglm.results import storage
from jaxglm.results.fit import Fit
from jaxglm.results.fits import Fits
from jaxglm.results.sweep import Sweep
from jaxglm.results.trouble import warn_of_trouble


def fit(X: Any, y: Any = None, family: Any = "gaussian", **keywords: Any) -> Fit:
    """Fit a generalised linear model, as `fit(X, y, ...)` or `fit("y ~ x + g", frame, ...)`.

    X is a NumPy or JAX array, a SciPy sparse matrix, or a pandas or polars frame. After a formula
    comes a frame or `scan(files)`, and per-row keywords may name its columns. The coefficients
    minimise

        Σ w·deviance / (2 Σ w) + alpha · Σ penalty_factor · (l1_ratio·|β| + (1 − l1_ratio)/2 · β²)

    Keywords:
        model: family, link, intercept, offset, drop_first, weights, freq_weights, clusters
        penalty: alpha, l1_ratio, penalty_factor, standardize, bounds, penalty_groups
        solving: solver, tol, max_iter, start; for optax, learning_rate, batch_size, epochs, seed,
            validation, patience
        running: dtype, devices, checkpoint, progress; for formulas, trust, context
    """
    options = options_for(X, {"family": family, **keywords})
    if options.validation is not None and not options.trains:
        raise ValueError(
            "validation follows the epochs of an optax solver. "
            "To score this fit, use fit.score(X, y)."
        )
    with jax.enable_x64(True):
        intake = read(X, y, options)
        problem, asked = prepare(intake, options), Points.of(options)
        with running(problem, intake, verb="fit"):
            points, results = fit_points(problem, asked)
        record = record_of(problem, intake, asked, points, results, X, y)
    warn_of_trouble(record, results)
    return Fit(record)


def load(
    path: Any,
    *,
    family: Any = None,
    link: Any = None,
    trust: bool = False,
    context: Mapping[str, Any] | None = None,
) -> Fit | Fits | Sweep:
    """Open what `save` wrote. A custom family or link is passed again.

    A saved formula may use only columns, arithmetic and known transforms, unless `trust=True`;
    `context` then supplies any functions of your own that it calls.
    """
    kind, record, arrays, extra = storage.read(path, family, link, trust, context)
    if kind != "Sweep":
        return Fit(record) if kind == "Fit" else Fits(record)
    grid = {
        key.removeprefix("grid."): values
        for key, values in arrays.items()
        if key.startswith("grid.")
    }
    return Sweep(
        record,
        grid,
        arrays.get("scores"),
        arrays.get("fold_status"),
        extra["metric"],
        extra["refit"],
    )
