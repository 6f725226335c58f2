"""A forked process inherits JAX's locks but not its threads, so its next computation would hang."""

import os

from jax._src import xla_bridge

_forked_from_jax = False


def _note_fork() -> None:
    global _forked_from_jax
    _forked_from_jax = bool(xla_bridge._backends)  # read without its lock, which may be held


def refuse_if_forked() -> None:
    if _forked_from_jax:
        raise RuntimeError(
            "This process was forked after JAX had started, so JAX would hang. Use fit_many or "
            'sweep, or start the workers with multiprocessing.get_context("spawn").'
        )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
