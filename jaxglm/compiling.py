"""How the host's entry points are compiled. Compiling is most of what a first call waits for."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax

# "none" suits a call with next to no arithmetic, and "some" one fit on dense rows.
Effort = Literal["none", "some", "full"]


@functools.cache
def _jitted(function: Callable, static: tuple[int, ...], effort: Effort) -> Any:
    options: dict[str, Any] = {}
    if jax.default_backend() == "cpu" and effort == "none":
        options["xla_backend_optimization_level"] = 0
    if jax.default_backend() == "cpu" and effort == "full":
        options["xla_cpu_prefer_vector_width"] = 512  # where the processor has it
    if jax.default_backend() == "gpu":
        # Trying out kernels for each product takes many seconds, and at full precision cuBLAS's own
        # choice wins anyway.
        options |= {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}
    return jax.jit(function, static_argnums=static, compiler_options=options or None)


class Program:
    """`jax.jit`, put off until the first call, since choosing its options starts JAX's backend."""

    def __init__(self, function: Callable, static: tuple[int, ...]) -> None:
        self.function, self._static = function, static

    def jitted(self, effort: Effort = "some") -> Any:
        return _jitted(self.function, self._static, effort)

    def __call__(self, *args: Any, effort: Effort = "some") -> Any:
        return self.jitted(effort)(*args)


def program(*static: int) -> Callable[[Callable], Program]:
    """A decorator, given the positions of the static arguments."""
    return lambda function: Program(function, static)
