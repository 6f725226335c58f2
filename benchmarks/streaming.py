"""Fits beyond memory: `python -m benchmarks.streaming` prints time, peak memory and agreement at 2M
and 20M rows.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.data import correlated, response, slopes

COLUMNS, FILE_ROWS = [f"x{k}" for k in range(20)], 1_000_000
FORMULA = "y ~ g + " + " + ".join(COLUMNS)


def write(folder, files):
    import pandas as pd

    x = np.lib.format.open_memmap(folder / "x.npy", "w+", float, (files * FILE_ROWS, len(COLUMNS)))
    y = np.empty(len(x))
    for k in range(files):
        rows = slice(k * FILE_ROWS, (k + 1) * FILE_ROWS)
        x[rows] = correlated(FILE_ROWS, len(COLUMNS), seed=k)
        y[rows] = response("poisson", x[rows] @ slopes(len(COLUMNS)), seed=100 + k)
        groups = np.random.default_rng(k).choice(list("abcdefghij"), FILE_ROWS)
        frame = pd.DataFrame(x[rows], columns=COLUMNS).assign(y=y[rows], g=groups)
        frame.to_parquet(folder / f"part{k:02}.parquet", row_group_size=2**17)
    np.save(folder / "y.npy", y)


def run(kind, folder, files):
    """In a process of its own, so that the peak memory is this fit's."""
    import pyarrow.parquet

    import jaxglm as jg
    from jaxglm.objective.stream import Stream

    paths, rows = sorted(folder.glob("*.parquet"))[:files], files * FILE_ROWS
    x, y = (
        np.load(folder / "x.npy", mmap_mode="r")[:rows],
        np.load(folder / "y.npy", mmap_mode="r")[:rows],
    )
    passes, total = [], Stream.total

    def spy(*args, **options):
        began = time.perf_counter()
        sums = total(*args, **options)
        passes.append(time.perf_counter() - began)
        return sums

    began = time.perf_counter()
    with mock.patch.object(Stream, "total", spy):
        fit = jg.fit(
            *((FORMULA, jg.scan(paths)) if kind == "Parquet" else (x, y)), family="poisson"
        )
    seconds, peak = (
        time.perf_counter() - began,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    )
    began = time.perf_counter()
    if kind == "Parquet":
        assert sum(pyarrow.parquet.read_table(path).num_rows for path in paths) == rows
    else:
        assert sum(len(np.array(x[k : k + 2**17])) for k in range(0, rows, 2**17)) == rows
    read = time.perf_counter() - began
    whole = jg.fit(
        *((FORMULA, jg.scan(paths).read()) if kind == "Parquet" else (np.array(x), y)),
        family="poisson",
    )
    rates = f"{rows / min(passes) / 1e6:.1f}M | {rows / read / 1e6:.1f}M"
    gap = np.abs(fit.coef - whole.coef).max()
    print(
        f"| {kind} | {files}M | {seconds:.1f} s | {len(passes)} | {rates} | {peak:.0f} MB | "
        f"{gap:.0e} |"
    )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        kind, folder, files = json.loads(sys.argv[1])
        write(Path(folder), files) if kind == "write" else run(kind, Path(folder), files)
        sys.exit()
    print(
        "| source | rows | whole fit | solver passes | rows/s, a pass | rows/s, reading alone | "
        "peak memory | gap |"
    )
    print("|---" * 8 + "|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for kind, files in [
            ("write", 20),
            ("Parquet", 2),
            ("Parquet", 20),
            ("memory map", 2),
            ("memory map", 20),
        ]:
            subprocess.run(
                [sys.executable, "-m", "benchmarks.streaming", json.dumps([kind, folder, files])],
                check=True,
            )
