"""Time one workload: jaxglm's first call, warm calls, memory and passes, then each peer at equal
accuracy.
"""

import contextlib
import threading
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from unittest import mock

import numpy as np

TOLERANCES = [10.0**-k for k in range(2, 13)]


@dataclass
class Job:
    """`ours()` and each `peers[name](tolerance)` give coefficients, from which `objective` gives
    one value per fit.
    """

    ours: Callable
    peers: dict[str, Callable]
    objective: Callable
    accuracy: float = 1e-8
    data: object = None  # X, for its size and the time to read it once
    tolerances: list[float] = field(default_factory=lambda: TOLERANCES)
    reads: int = 0  # of X in a pass, where that is bound by an accelerator's memory


def timed(function, *args):
    began = time.perf_counter()
    result = function(*args)
    return time.perf_counter() - began, result


def best_time(function, *args, seconds=1.5):
    """The least of as many calls as fit in the time."""
    times = []
    while not times or (sum(times) < seconds and len(times) < 500):
        times.append(timed(function, *args)[0])
    return min(times)


@contextlib.contextmanager
def peak_memory():
    """Yields a list that ends up holding the most resident memory gained, in MB."""
    import psutil

    process, done = psutil.Process(), threading.Event()
    before, peak = process.memory_info().rss, [0.0]

    def watch():
        while not done.wait(0.002):
            peak[0] = max(peak[0], (process.memory_info().rss - before) / 1e6)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()


def _passes(job):
    """The time of each gradient pass that the host makes over all the rows.

    A compiled loop shows none.
    """
    from jaxglm.objective import passes, sources

    seen, total = [], sources.Memory.total

    def spy(source, kernel, *args, **options):
        import jax

        seconds, sums = timed(
            lambda: jax.block_until_ready(total(source, kernel, *args, **options))
        )
        seen.append(
            (source.n_rows, seconds) if kernel in (passes.sums, passes.gradient) else (0, 0)
        )
        return sums

    with mock.patch.object(sources.Memory, "total", spy):
        job.ours()
    return [seconds for rows, seconds in seen if rows and rows == max(seen)[0]]


def _read_time(x):
    """One matrix-vector product: the least time in which all of X can be read."""
    import jax

    vector = np.ones(x.shape[1], x.dtype)
    return best_time(lambda: jax.block_until_ready(x @ vector), seconds=0.2)


def _copy_bandwidth():
    """Bytes read and written in a second, on an accelerator."""
    import jax

    array, copy = jax.numpy.zeros(2**30, "float32"), jax.jit(lambda array: array + 1)
    return 2 * array.nbytes / best_time(lambda: copy(array).block_until_ready(), seconds=0.3)


def _peer(peer, job, best, patience):
    """The peer's time at its loosest tolerance that passes, or why it has none, and its loss."""
    for tolerance in job.tolerances:
        seconds, coef = timed(peer, tolerance)
        value = job.objective(coef)
        if np.all(value - best <= job.accuracy):
            return {"seconds": seconds, "tolerance": tolerance}, value
        if (
            seconds > patience + 0.5 and tolerance != job.tolerances[0]
        ):  # a first call may import or compile
            return {"note": f"not accurate after {seconds:.3g} s"}, value
    return {"note": "never accurate enough"}, value


def measure(job, with_peers=True):
    import jax
    import threadpoolctl

    with peak_memory() as peak:
        first, coef = timed(job.ours)
    ours = job.objective(coef)
    result = {"first": first, "warm": best_time(job.ours), "memory": peak[0], "peers": {}}
    if passes := _passes(job):
        result |= {"passes": len(passes), "pass": float(np.median(passes))}
    if job.data is not None:
        result["read"] = _read_time(job.data)
    if job.reads and "pass" in result and jax.default_backend() != "cpu":
        result["bandwidth"] = _copy_bandwidth()
        result["share"] = job.reads * job.data.nbytes / result["pass"] / result["bandwidth"]
    best, fastest = ours, np.inf
    for name, peer in job.peers.items() if with_peers else ():
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                found, value = _peer(peer, job, best, min(1.5 * fastest, 60))
                if found.get("seconds", np.inf) < 1.5 * fastest + 1:
                    found["seconds"] = min(
                        found["seconds"], best_time(peer, found["tolerance"], seconds=0.5)
                    )
                if found.get("seconds", np.inf) < min(
                    1.5 * fastest, 0.5
                ):  # a short job may be quicker on one thread
                    with threadpoolctl.threadpool_limits(1):
                        found["seconds"] = min(
                            found["seconds"], best_time(peer, found["tolerance"], seconds=0.5)
                        )
        except ImportError as error:
            found, value = {"note": f"skipped: {error.name} is not installed"}, best
        best, fastest = np.fmin(best, value), min(fastest, found.get("seconds", np.inf))
        result["peers"][name] = found
    return result | {"gap": float(np.max(ours - best)), "accuracy": job.accuracy}
