"""Growth and leaks: `python -m benchmarks.stress` runs each job at its usual size and at ten times
that.
"""

import contextlib
import functools
import gc
import sys
import time

import numpy as np
import psutil

import jaxglm as jg
from benchmarks.data import correlated, response, slopes
from benchmarks.measure import peak_memory, timed

MOST_BYTES, MOST_SECONDS = 6e9, 120  # for a job at both sizes, with its data


def dense(n, p, **settings):
    x = correlated(n, p)
    y = response("binomial", x @ slopes(p))
    return lambda: (jg.sweep if "grid" in settings else jg.fit)(x, y, family="binomial", **settings)


def levels(count):
    import pandas as pd

    rng, x = np.random.default_rng(0), correlated(100 * count, 5)
    frame = pd.DataFrame(x).assign(g=pd.Categorical(rng.integers(count, size=len(x))))
    y = response("poisson", x @ slopes(5) + rng.normal(2, 0.5, count)[frame["g"].cat.codes])
    return lambda: jg.fit(frame, y, family="poisson")


def responses(count):
    x = correlated(500, 10)
    counts = response("poisson", x @ np.random.default_rng(0).normal(size=(10, count)) / 3 + 2)
    return lambda: jg.fit_many(x, counts, family="poisson")


JOBS = {
    "rows: 500k × 100": lambda k: dense(500_000 * k, 100),
    "columns: 20k × 1000, ridge": lambda k: dense(20_000, 1000 * k, alpha=0.01),
    "levels: 4,000, with 100 rows each": lambda k: levels(4000 * k),
    "grid points: 64, 50k × 300": lambda k: dense(
        50_000, 300, grid={"alpha": np.geomspace(1, 1e-4, 64 * k)}
    ),
    "responses: 10,000, 500 × 10": lambda k: responses(10_000 * k),
}


REFUSALS = {
    "30,000 classes": lambda: functools.partial(
        jg.fit, correlated(90_000, 5), np.arange(90_000) // 3, "multinomial"
    ),
    "Newton's method on 50,000 columns": lambda: dense(200, 50_000, solver="newton"),
    "standard errors of 40,000 levels": lambda: levels(40_000)().std_errors,
}


def growth(name):
    times, memory = [], []
    for job in map(JOBS[name], (1, 10)):
        with peak_memory() as peak:
            assert np.all(job().converged)
        times.append(min(timed(job)[0] for _ in range(2)))
        memory.append(f"{peak[0]:.0f} MB")
    print(
        f"| {name} | {times[0]:.2f} s | {times[1]:.2f} s | {times[1] / times[0]:.1f}× | "
        f"{' | '.join(memory)} |"
    )


def refusal(name):
    job, began = REFUSALS[name](), time.perf_counter()
    try:
        job()
    except ValueError as error:
        return print(f"- {name}, refused in {time.perf_counter() - began:.2f} s: {error}")
    sys.exit(f"{name} was not refused.")


def capped(name):
    """Run one job in a process that is killed if it passes either cap."""
    child, began = psutil.Popen([sys.executable, "-m", "benchmarks.stress", name]), time.monotonic()
    while child.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            if child.memory_info().rss > MOST_BYTES or time.monotonic() - began > MOST_SECONDS:
                child.kill()
        time.sleep(0.01)
    if child.returncode:
        sys.exit(f"{name} failed, or passed {MOST_BYTES / 1e9:.0f} GB or {MOST_SECONDS} s.")


def leaks():
    """A thousand fits with their errors, each on new data of a new size."""
    import jax.extend

    seen = []
    for k in range(1100):
        x = correlated(900 + k % 200, 10, seed=k)
        fit = jg.fit(
            x, response("poisson", x @ slopes(10), seed=k), family="poisson", alpha=k % 2 / (k + 1)
        )
        _ = fit.aic, fit.predict(x), fit.table()
        if k in (99, 1099):
            gc.collect()
            seen.append(
                (
                    psutil.Process().memory_info().rss / 1e6,
                    len(jax.extend.backend.get_backend().live_executables()),
                )
            )
    memory, programs = np.diff(seen, axis=0)[0]
    print(f"\nA thousand fits added {memory:.0f} MB and {programs:.0f} compiled programs.")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        (growth if sys.argv[1] in JOBS else refusal)(sys.argv[1])
    else:
        print(
            "| ten times the | time | then | growth | extra memory | then |\n" + "|---" * 6 + "|",
            flush=True,
        )
        for name in [*JOBS, *REFUSALS]:
            capped(name)
        leaks()
