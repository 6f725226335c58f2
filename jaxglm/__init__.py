"""Generalised linear models on JAX and optax."""

from jaxglm.errors import ConvergenceWarning

__all__ = ["ConvergenceWarning"]
