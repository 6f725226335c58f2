"""A random permutation that is computed index by index, so that no device sorts or stores one."""

import jax
import jax.numpy as jnp
from jax import Array, lax

ROUNDS = 6
# Odd multipliers that spread each bit over the word, as in xxHash.
FIRST_PRIME = 0x9E3779B1
SECOND_PRIME = 0x85EBCA77
HALF_WORD = 16


def shuffled(positions: Array, size: Array, key: Array) -> Array:
    """Where a permutation of range(size) sends these positions, which must be below `size`.

    It is a Feistel cipher on a square grid just larger than the range, repeated for the few
    positions that land outside.
    """
    side = (jnp.sqrt(size.astype(jnp.float32)) + 2).astype(jnp.uint32)
    size = size.astype(jnp.uint32)
    salts = jax.random.bits(key, (ROUNDS,), jnp.uint32)

    def encipher(cells: Array) -> Array:
        left = lax.div(cells, side)
        right = lax.rem(cells, side)
        for salt in salts:
            total = left + _hash_below(right + salt, side)
            left = right
            right = jnp.where(total >= side, total - side, total)
        return left * side + right

    def any_pending(state: tuple[Array, Array]) -> Array:
        _, pending = state
        return pending.any()

    def walk(state: tuple[Array, Array]) -> tuple[Array, Array]:
        cells, pending = state
        cells = jnp.where(pending, encipher(cells), cells)
        return cells, cells >= size

    start = (positions.astype(jnp.uint32), jnp.ones(positions.shape, bool))
    cells, _ = lax.while_loop(any_pending, walk, start)
    return cells


def _hash_below(values: Array, limit: Array) -> Array:
    """A hash of each value in range(limit), for a limit that fits in half a word."""
    noise = values * jnp.uint32(FIRST_PRIME)
    noise = (noise ^ (noise >> (HALF_WORD - 1))) * jnp.uint32(SECOND_PRIME)
    return ((noise >> HALF_WORD) * limit) >> HALF_WORD
