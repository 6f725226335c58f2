"""Cholesky factors that are safe to compute for a batch, from several threads at once.

On a CPU, LAPACK shares a batch among XLA's threads and waits for them, which deadlocks if each is doing the same.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap

SMALL = 40


def _by_elimination(matrix: Array) -> Array:
    """Row operations on [matrix | identity], in plain array operations that vectorise across a batch."""
    size, index = len(matrix), jnp.arange(len(matrix))

    def eliminate(k: Array, work: Array) -> Array:
        # Columns up to k hold the identity's side by now, so one square array serves for both.
        row = lax.dynamic_index_in_dim(work, k, keepdims=False, allow_negative_indices=False)
        scale = lax.rsqrt(lax.dynamic_index_in_dim(row, k, keepdims=False, allow_negative_indices=False))
        multiples, row = jnp.where(index > k, row * scale, 0), jnp.where(index == k, 1, row) * scale
        rest = jnp.where(index == k, 0, work) - multiples[:, None] * row
        return jnp.where(index[:, None] == k, row, rest)

    return jnp.tril(lax.fori_loop(0, size, eliminate, matrix))


def _by_lapack(matrix: Array) -> Array:
    lower = lax.linalg.cholesky(matrix, symmetrize_input=False)
    return lax.linalg.triangular_solve(lower, jnp.eye(len(matrix), dtype=matrix.dtype), left_side=True, lower=True)


def inverse_root(matrix: Array) -> Array:
    """L⁻¹, where LLᵀ is the matrix. It is not finite unless the matrix is positive definite."""
    if len(matrix) <= SMALL:
        return _by_elimination(matrix)
    return lax.platform_dependent(matrix, cpu=sequential_vmap(_by_lapack), default=_by_lapack)


def solve_semidefinite(matrix: Array, vector: Array) -> Array:
    """A solution for a small matrix that may have a flat direction, which a ridge of rounding errors lets be."""
    precision = jnp.finfo(matrix.dtype)
    root = _by_elimination(matrix + jnp.diag(100 * precision.eps * jnp.diagonal(matrix) + precision.tiny))
    return (root @ vector) @ root
