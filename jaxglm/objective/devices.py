"""Which devices and hosts take part, and how their sums meet."""

import contextlib
import functools
import json
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxglm.forking import refuse_if_forked
from jaxglm.objective.blocking import CACHE_BYTES

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_worker = threading.local()


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(
        max(CORES, jax.local_device_count()), "jaxglm", lambda: setattr(_worker, "busy", True)
    )


@functools.cache
def _helper() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "jaxglm-ahead")


def _task(function: Callable, *args: Any) -> Any:
    with jax.enable_x64(True):
        return jax.block_until_ready(function(*args))


def in_background(function: Callable) -> None:
    """Tasks run in order, on a thread of their own."""
    if CORES > 1:
        _helper().submit(_task, function)


def concurrently(function: Callable, items: Iterable) -> Iterator:
    """`map` on a thread per core.

    XLA runs a loop over blocks on one core, so the cores get a loop each.
    """
    items = list(items)
    alone = len(items) == 1 or hasattr(_worker, "busy")
    return map(function, items) if alone else _pool().map(functools.partial(_task, function), items)


class _ElsewhereError(ValueError):
    """Another process failed."""


@dataclass(frozen=True)
class Devices:
    """The devices of one job. Those of other processes make it a job across hosts."""

    all: tuple[Any, ...]

    @classmethod
    def choose(cls, devices: Any = None, data: Any = None) -> "Devices":
        """From `"all"`, a count, a device, a list or a mesh.

        By default: where the data is, or the default device.
        """
        refuse_if_forked()
        if devices is None:
            return cls(tuple(jax.devices())) if jax.process_count() > 1 else cls.local_for(data)
        available = jax.devices()
        if isinstance(devices, int) and 0 < devices <= len(available):
            devices = available[:devices]
        elif isinstance(devices, Mesh):
            devices = list(devices.devices.flat)
        elif isinstance(devices, jax.Device):
            devices = [devices]
        elif isinstance(devices, str) and devices.lower() == "all":
            devices = available
        if (
            not isinstance(devices, list | tuple)
            or not devices
            or not all(isinstance(d, jax.Device) for d in devices)
        ):
            count = len(available)
            raise ValueError(
                f'devices must be "all", a count up to {count}, or JAX devices, not {devices!r}.'
            )
        return cls(tuple(devices))

    @classmethod
    def local_for(cls, data: Any) -> "Devices":
        refuse_if_forked()
        if isinstance(data, jax.Array) and not isinstance(data, jax.core.Tracer):
            return cls(tuple(sorted(data.devices(), key=lambda device: device.id)))
        default = jax.default_device.value
        return cls(
            (default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0],)
        )

    @functools.cached_property
    def local(self) -> tuple[Any, ...]:
        return tuple(device for device in self.all if device.process_index == jax.process_index())

    @property
    def across_hosts(self) -> bool:
        return len(self.local) < len(self.all)

    @property
    def on_cpu(self) -> bool:
        return self.all[0].platform == "cpu"

    @property
    def one_cpu(self) -> bool:
        return self.on_cpu and len(self.all) == 1

    @property
    def has_float64(self) -> bool:
        return self.all[0].platform.lower() not in ("tpu", "metal")

    @property
    def mesh(self) -> Mesh:
        return Mesh(np.array(self.all), ("rows",))

    def describe(self) -> str:
        kind = self.all[0].device_kind
        return kind if len(self.all) == 1 else f"{len(self.all)} × {kind}"

    def free_bytes(self) -> float:
        """The free memory of the fullest accelerator, or the machine's whole memory."""
        if self.on_cpu:
            return (
                os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
                if hasattr(os, "sysconf")
                else 2**34
            )
        stats = [device.memory_stats() or {} for device in self.local]
        return min(one.get("bytes_limit", 2**34) - one.get("bytes_in_use", 0) for one in stats)

    def block_bytes(self) -> int:
        """A power of two, so that small changes in free memory compile nothing."""
        return (
            CACHE_BYTES
            if self.on_cpu
            else min(2**30, 1 << int(self.free_bytes() / 16).bit_length() - 1)
        )

    def fetch(self, tree: Any) -> Any:
        """As NumPy arrays. An accelerator's copies all start before any is waited for."""
        return jax.tree.map(np.asarray, tree) if self.on_cpu else jax.device_get(tree)

    def meet(self, sums: Any) -> Any:
        """Add this process's sums to the other processes', in one all-reduce."""
        if not self.across_hosts:
            return sums
        leaves, tree = jax.tree.flatten(sums)
        flat = np.concatenate([np.ravel(leaf) for leaf in leaves])
        shares = np.zeros((len(self.local), flat.size), flat.dtype)
        shares[0] = flat
        spread = jax.make_array_from_process_local_data(
            NamedSharding(self.mesh, PartitionSpec("rows")), shares
        )
        total = np.asarray(_all_reduce(self.mesh)(spread).addressable_data(0))
        parts = np.split(total, np.cumsum([leaf.size for leaf in leaves])[:-1])
        return jax.tree.unflatten(
            tree, [p.reshape(a.shape).astype(a.dtype) for p, a in zip(parts, leaves, strict=True)]
        )

    def gather(self, value: Any, failure: str | None = None) -> list[Any]:
        """Every process's JSON value.

        Raises what another process reported through `failing_together`.
        """
        if not self.across_hosts:
            return [value]
        from jax.experimental.multihost_utils import process_allgather

        text = np.frombuffer(json.dumps([value, failure]).encode(), np.uint8)
        size = 1 << int(process_allgather(np.int32(len(text))).max()).bit_length()
        texts = process_allgather(np.pad(text, (0, size - len(text)), constant_values=ord(" ")))
        values, failures = zip(
            *(json.loads(np.asarray(text).tobytes()) for text in texts), strict=True
        )
        if failure is None and any(failures):
            raise _ElsewhereError(
                next(f"In process {k}: {text}" for k, text in enumerate(failures) if text)
            )
        return list(values)

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """Bad input in one process stops them all, rather than leaving the rest waiting."""
        try:
            yield
        except (ValueError, TypeError) as error:
            if not isinstance(error, _ElsewhereError):
                self.gather(None, str(error))
            raise
        self.gather(None)


@functools.cache
def _all_reduce(mesh: Mesh) -> Callable:
    return jax.jit(
        lambda shares: shares.sum(axis=0), out_shardings=NamedSharding(mesh, PartitionSpec())
    )
