"""L-BFGS: recent steps and gradient changes correct a model of the curvature that is stale or
approximate.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxglm.solvers.curvature import Model, Solvable


class Secants(NamedTuple):
    """Oldest first. An empty slot has `inverse`, which is 1 / (step·change), of zero."""

    steps: Any
    changes: Any
    inverse: Any

    def add(self, step: Array, change: Array, wanted: Array) -> "Secants":
        """Replace the oldest pair; by an empty one if it is not wanted or shows no positive
        curvature.
        """
        product = step @ change
        usable = wanted & (product > 0) & jnp.isfinite(1 / product)
        newest = (jnp.where(usable, value, 0) for value in (step, change, 1 / product))
        return Secants(
            *(jnp.concatenate([old[1:], new[None]]) for old, new in zip(self, newest, strict=True))
        )

    def solve(self, model: Solvable, vector: Array) -> Array:
        """The corrected model's inverse times a vector, by the two-loop recursion."""

        def backward(vector: Array, pair: Secants) -> tuple[Array, Array]:
            share = pair.inverse * (pair.steps @ vector)
            return vector - share * pair.changes, share

        def forward(vector: Array, item: tuple[Secants, Array]) -> tuple[Array, None]:
            pair, share = item
            return vector + (share - pair.inverse * (pair.changes @ vector)) * pair.steps, None

        vector, shares = lax.scan(backward, vector, self, reverse=True)
        solved, newest = jax.vmap(model.solve)(jnp.stack([vector, self.changes[-1]]))
        ratio = self.inverse[-1] * (self.changes[-1] @ newest)
        return lax.scan(forward, solved / jnp.where(ratio > 0, ratio, 1), (self, shares))[0]

    def product(self, model: Model) -> Callable[[Array], Array]:
        """Multiplication by the corrected model, as the model plus a matrix of low rank."""
        images = jax.vmap(model.times)(self.steps)
        ratio = self.inverse[-1] * (self.steps[-1] @ images[-1])
        scale = 1 / jnp.where(ratio > 0, ratio, 1)

        def correct(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            images, removed = state
            image, change, curvature = images[k], self.changes[k], self.steps[k] @ images[k]
            weight = jnp.where((self.inverse[k] > 0) & (curvature > 0), 1 / curvature, 0)
            update = jnp.outer(self.steps @ change, self.inverse[k] * change)
            update -= jnp.outer(self.steps @ image, weight * image)
            return images + (jnp.arange(len(images)) > k)[:, None] * update, removed.at[k].set(
                weight
            )

        images, removed = lax.fori_loop(
            0, len(images), correct, (scale * images, jnp.zeros_like(self.inverse))
        )
        vectors, weights = (
            jnp.concatenate([self.changes, images]),
            jnp.concatenate([self.inverse, -removed]),
        )
        return lambda vector: scale * model.times(vector) + (weights * (vectors @ vector)) @ vectors
