"""Run named workloads beside the peers, each in a new process, and print one table."""

import argparse
import json
import os
import platform
import subprocess
import sys
from importlib import metadata

from benchmarks import accelerator, interfaces  # noqa: F401  (they register their workloads)
from benchmarks.measure import measure
from benchmarks.workloads import WORKLOADS

GROUPS = ("cpu", "untuned", "interfaces", "gpu")
HEADER = (
    "| workload | warm | first call | fastest peer | ratio | target | passes | a pass | a read of X | extra memory |"
)
LIBRARIES = (
    "jaxglm",
    "jax",
    "numpy",
    "scikit-learn",
    "glum",
    "adelie",
    "python-glmnet",
    "glmax",
    "statsmodels",
    "torch",
)


def duration(seconds):
    return "" if seconds is None else f"{seconds:.2f} s" if seconds >= 0.1 else f"{1000 * seconds:.3g} ms"


def fastest(result):
    return min(((peer["seconds"], name) for name, peer in result["peers"].items() if "seconds" in peer), default=None)


def row(name, result):
    description, target = WORKLOADS[name][:2]
    peer = ratio = "not measured"
    if best := fastest(result):
        times = best[0] / result["warm"]
        peer, ratio = f"{duration(best[0])}, {best[1]}", f"{times:.1f}×" + " (missed)" * (times < target)
    if result["gap"] > result["accuracy"]:
        ratio = f"inaccurate by {result['gap']:.0e}"
    cells = [f"`{name}`: {description}", duration(result["warm"]), duration(result["first"]), peer, ratio, f"{target}×"]
    cells += [result.get("passes", ""), duration(result.get("pass")), duration(result.get("read"))]
    return f"| {' | '.join(map(str, cells))} | {result['memory']:.0f} MB |"


def chart(results, path):
    from matplotlib.figure import Figure

    ratios = {name: fastest(result)[0] / result["warm"] for name, result in results.items() if fastest(result)}
    targets = [WORKLOADS[name][1] for name in ratios]
    figure = Figure(figsize=(7, 1.3 + 0.24 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    colours = [
        "#3b75af" if ratio >= target else "#d1613d" for ratio, target in zip(ratios.values(), targets, strict=True)
    ]
    axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color=colours)
    axes.scatter(targets, list(ratios), marker="|", color="black", s=120, label="target (orange: missed)", zorder=3)
    axes.set(xscale="log", xlabel="fastest peer's time ÷ jaxglm's, warm", ylim=(len(ratios) - 0.4, -0.6))
    axes.set_xticks(ticks := [0.5, 1, 2, 4, 8, 16, 32], [f"{tick}×" for tick in ticks])
    axes.minorticks_off()
    figure.legend(loc="outside upper right", frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", default=["cpu"], help=f"groups ({', '.join(GROUPS)}) or {', '.join(WORKLOADS)}"
    )
    parser.add_argument("--scale", type=float, default=1.0, help="multiply the number of rows")
    parser.add_argument("--alone", action="store_true", help="leave out the peers")
    parser.add_argument("--chart", help="also draw the ratios, to this PNG file")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.names) - {*WORKLOADS, *GROUPS}:
        parser.error(f"unknown workloads: {', '.join(unknown)}")
    if args.child:
        import jax

        device = jax.devices()[0].device_kind
        print(json.dumps(measure(WORKLOADS[args.names[0]][3](args.scale), not args.alone) | {"device": device}))
        return 0

    names = [name for name, (_, _, groups, _) in WORKLOADS.items() if {name, *groups} & set(args.names)]
    settings = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "SCIPY_ARRAY_API": "1" if "gpu" in str(names) else ""}
    results, failed = {}, []
    print(HEADER, "|---" * (HEADER.count("|") - 1) + "|", sep="\n", flush=True)
    for name in names:
        command = [
            sys.executable,
            "-m",
            "benchmarks",
            name,
            "--child",
            f"--scale={args.scale}",
            *["--alone"] * args.alone,
        ]
        child = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=os.environ | settings)
        if not child.returncode:
            results[name] = json.loads(child.stdout.splitlines()[-1])
            print(row(name, results[name]), flush=True)
        if child.returncode or results[name]["gap"] > results[name]["accuracy"]:
            failed.append(name)
    print()
    for name, result in results.items():
        notes = [f"{peer} {found.get('note') or duration(found['seconds'])}" for peer, found in result["peers"].items()]
        if "share" in result:
            notes.append(f"X is read at {result['share']:.0%} of {result['bandwidth'] / 1e12:.2f} TB/s")
        print(f"{name}: {'; '.join(notes)}") if notes else None
    installed = {found.name.lower(): found.version for found in metadata.distributions()}
    devices = ", ".join({result["device"] for result in results.values()})
    print(f"\n{devices}; {os.cpu_count()} cores, {platform.machine()}; Python {platform.python_version()};", end=" ")
    print(", ".join(f"{name} {installed[name]}" for name in LIBRARIES if name in installed))
    if args.chart:
        chart(results, args.chart)
    return f"Failed or inaccurate: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
