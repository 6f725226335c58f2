"""Generalised linear models on JAX and optax."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxglm import families
from jaxglm.api.fit import fit, load
from jaxglm.api.many import fit_many
from jaxglm.api.solve import Solution, solve
from jaxglm.api.sweep import sweep
from jaxglm.errors import ConvergenceWarning
from jaxglm.families import Family
from jaxglm.results.estimates import anova
from jaxglm.results.fit import Fit
from jaxglm.results.fits import Fits
from jaxglm.results.sweep import Sweep
from jaxglm.solvers.status import Status
from jaxglm.version import __version__

if TYPE_CHECKING:
    from jaxglm.tables.files import scan

__all__ = [
    "ConvergenceWarning",
    "Family",
    "Fit",
    "Fits",
    "Solution",
    "Status",
    "Sweep",
    "__version__",
    "anova",
    "families",
    "fit",
    "fit_many",
    "load",
    "scan",
    "solve",
    "sweep",
]


def __getattr__(name: str) -> Any:
    """These two bring in large libraries, so they are imported on first use."""
    if name == "scan":
        return importlib.import_module("jaxglm.tables.files").scan
    if name == "sklearn":
        return importlib.import_module("jaxglm.sklearn")
    raise AttributeError(f"module 'jaxglm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
