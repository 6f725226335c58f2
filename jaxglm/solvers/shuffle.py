"""A random permutation that is computed index by index, so that no device ever sorts or stores one."""

import jax
import jax.numpy as jnp
from jax import Array, lax

ROUNDS = 6


def shuffled(positions: Array, size: Array, key: Array) -> Array:
    """Where a permutation of range(size) sends these positions, which must be below `size`.

    It is a Feistel cipher on a square grid just larger than the range, repeated for the few that land outside.
    """
    size, side = (
        size.astype(jnp.uint32),
        (jnp.sqrt(size.astype(jnp.float32)) + 2).astype(jnp.uint32),
    )
    salts = jax.random.bits(key, (ROUNDS,), jnp.uint32)

    def mix(x: Array) -> Array:
        left, right = lax.div(x, side), lax.rem(x, side)
        for salt in salts:
            noise = (right + salt) * jnp.uint32(0x9E3779B1)
            noise = (noise ^ (noise >> 15)) * jnp.uint32(0x85EBCA77)
            total = left + (((noise >> 16) * side) >> 16)
            left, right = right, jnp.where(total >= side, total - side, total)
        return left * side + right

    def walk(state: tuple[Array, Array]) -> tuple[Array, Array]:
        x, pending = state
        x = jnp.where(pending, mix(x), x)
        return x, x >= size

    start = (positions.astype(jnp.uint32), jnp.ones(positions.shape, bool))
    return lax.while_loop(lambda state: state[1].any(), walk, start)[0]
