"""Generalised linear models on JAX and optax."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxglm.errors import ConvergenceWarning
from jaxglm.version import __version__

if TYPE_CHECKING:
    from jaxglm import families
    from jaxglm.api.fit import fit, load
    from jaxglm.api.many import fit_many
    from jaxglm.api.solve import Solution, solve
    from jaxglm.api.sweep import sweep
    from jaxglm.families import Family
    from jaxglm.results.estimates import anova
    from jaxglm.results.fit import Fit
    from jaxglm.results.fits import Fits
    from jaxglm.results.sweep import Sweep
    from jaxglm.solvers.status import Status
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

# Each name is imported on first use, so that `jaxglm --help` does not wait for JAX.
_HOMES = {
    "api.fit": ("fit", "load"),
    "api.many": ("fit_many",),
    "api.solve": ("Solution", "solve"),
    "api.sweep": ("sweep",),
    "families": ("Family",),
    "results.estimates": ("anova",),
    "results.fit": ("Fit",),
    "results.fits": ("Fits",),
    "results.sweep": ("Sweep",),
    "solvers.status": ("Status",),
    "tables.files": ("scan",),
}


def __getattr__(name: str) -> Any:
    if name in ("families", "sklearn"):
        return importlib.import_module(f"jaxglm.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return globals().setdefault(name, getattr(importlib.import_module(f"jaxglm.{home}"), name))
    raise AttributeError(f"module 'jaxglm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
