"""Cholesky factors that are safe to compute for a batch, from several threads at once.

On a CPU, LAPACK shares a batch among XLA's threads and waits for them, which deadlocks if each is
doing the same.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap, sequential_vmap

SMALL = 40


def _eliminate(matrix: Array, floor: Array | None = None) -> Array:
    """Row operations on [matrix | identity], for a batch along any trailing axes.

    A row whose pivot is not above its `floor` is left out.
    """
    size = len(matrix)
    index = jnp.arange(size).reshape(size, *[1] * (matrix.ndim - 2))

    def eliminate(k: Array, work: Array) -> Array:
        # Columns up to k hold the identity's side by now, so one square array serves for both.
        row = lax.dynamic_index_in_dim(work, k, keepdims=False, allow_negative_indices=False)
        pivot = lax.dynamic_index_in_dim(row, k, keepdims=False, allow_negative_indices=False)
        scale = lax.rsqrt(pivot if floor is None else jnp.where(pivot > floor[k], pivot, jnp.inf))
        multiples, row = jnp.where(index > k, row * scale, 0), jnp.where(index == k, 1, row) * scale
        multiples, row = lax.optimization_barrier(
            (multiples, row)
        )  # or each entry would compute them again
        return jnp.where(
            index[:, None] == k, row, jnp.where(index == k, 0, work) - multiples[:, None] * row
        )

    return jnp.where(index[:, None] >= index, lax.fori_loop(0, size, eliminate, matrix), 0)


@custom_vmap
def _by_elimination(matrix: Array) -> Array:
    return _eliminate(matrix)


@_by_elimination.def_vmap
def _batch_last(size: int, batched: list[bool], matrix: Array) -> tuple[Array, bool]:
    """With the batch innermost, every operation vectorises along it."""
    return jnp.moveaxis(_by_elimination(jnp.moveaxis(matrix, 0, -1)), -1, 0), True


def _by_lapack(matrix: Array) -> Array:
    lower = lax.linalg.cholesky(matrix, symmetrize_input=False)
    return lax.linalg.triangular_solve(
        lower, jnp.eye(len(matrix), dtype=matrix.dtype), left_side=True, lower=True
    )


def inverse_root(matrix: Array) -> Array:
    """L⁻¹, where LLᵀ is the matrix. It is not finite unless the matrix is positive definite."""
    if len(matrix) <= SMALL:
        return _by_elimination(matrix)
    return lax.platform_dependent(matrix, cpu=sequential_vmap(_by_lapack), default=_by_lapack)


def solve_semidefinite(matrix: Array, vector: Array) -> Array:
    """A solution for a small matrix, which does not move along any flat direction."""
    root = _eliminate(matrix, 100 * jnp.finfo(matrix.dtype).eps * jnp.abs(jnp.diagonal(matrix)))
    return (root @ vector) @ root


@functools.cache
def _blas() -> Any:
    import scipy.linalg  # noqa: F401  (it loads the LAPACK that JAX calls)
    import threadpoolctl

    return threadpoolctl.ThreadpoolController().select(user_api="blas")


_lock = threading.Lock()
_users: set[object] = set()
_limiter: list[Any] = []


@contextlib.contextmanager
def quiet_lapack(size: int) -> Iterator[None]:
    """Keep LAPACK to one thread while factorising matrices of a middling size.

    Its idle threads spin for a tenth of a second after each call, which slows the passes in between
    by a third.
    """
    user = object()
    if SMALL < size <= 1500:
        with _lock:
            if not _users:
                _limiter.append(_blas().limit(limits=1))
            _users.add(user)
    try:
        yield
    finally:
        with _lock:
            _users.discard(user)
            if _limiter and not _users:
                _limiter.pop().restore_original_limits()
