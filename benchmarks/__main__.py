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
COLUMNS = (
    "workload, warm, first call, fastest peer, ratio, target, passes, a pass, a read of X, extra "
    "memory"
)
LIBRARIES = (
    "jaxglm jax numpy scikit-learn glum adelie python-glmnet glmax statsmodels torch".split()
)


def duration(seconds):
    return (
        ""
        if seconds is None
        else f"{seconds:.2f} s"
        if seconds >= 0.1
        else f"{1000 * seconds:.3g} ms"
    )


def fastest(result):
    return min(
        ((peer["seconds"], name) for name, peer in result["peers"].items() if "seconds" in peer),
        default=None,
    )


def ratio(result):
    return best[0] / result["warm"] if (best := fastest(result)) else None


def verdict(name, result):
    if result["gap"] > result["accuracy"]:
        return f"inaccurate by {result['gap']:.0e}"
    if (times := ratio(result)) is None:
        return "not measured"
    return f"{times:.1f}×" if times >= WORKLOADS[name][1] else f"**{times:.2f}×, missed**"


def row(name, result, *others):
    description, target = WORKLOADS[name][:2]
    peer = f"{duration(best[0])}, {best[1]}" if (best := fastest(result)) else "not measured"
    cells = [f"`{name}`: {description}", duration(result["warm"]), duration(result["first"]), peer]
    cells += [
        verdict(name, result),
        f"{target}×",
        result.get("passes", ""),
        duration(result.get("pass")),
    ]
    cells += [duration(result.get("read")), f"{result['memory']:.0f} MB"]
    cells += [cell for other in others for cell in (verdict(name, other), duration(other["first"]))]
    return f"| {' | '.join(map(str, cells))} |"


def chart(results, path):
    from matplotlib.figure import Figure

    results = {name: runs for name, runs in results.items() if all(map(ratio, runs))}
    names, targets = list(results), [WORKLOADS[name][1] for name in results]
    first, *others = zip(*results.values(), strict=True)
    figure = Figure(figsize=(7, 1.3 + 0.22 * len(names)), layout="constrained")
    axes = figure.subplots()
    colours = [
        "#3b75af" if ratio(run) >= target else "#d1613d"
        for run, target in zip(first, targets, strict=True)
    ]
    axes.barh(names, [ratio(run) - 1 for run in first], left=1, color=colours)
    axes.scatter(
        targets, names, marker="|", color="black", s=120, label="target (orange: missed)", zorder=3
    )
    for runs in others:
        style = {"color": "white", "edgecolors": "black", "s": 18, "zorder": 4}
        axes.scatter(
            list(map(ratio, runs)), names, label=f"on JAX {runs[0]['versions']['jax']}", **style
        )
    label = f"fastest peer's time ÷ jaxglm's, warm, on JAX {first[0]['versions']['jax']}"
    axes.set(xscale="log", xlabel=label, ylim=(len(names) - 0.4, -0.6))
    axes.set_xticks(ticks := [0.5, 1, 2, 4, 8, 16, 32, 64], [f"{tick}×" for tick in ticks])
    axes.minorticks_off()
    figure.legend(loc="outside upper right", frameon=False, ncols=2)
    figure.savefig(path, dpi=110)


def in_this_process(name, args):
    import jax

    installed = {
        found.name.lower().replace("_", "-"): found.version for found in metadata.distributions()
    }
    versions = {"Python": platform.python_version()} | {
        key: installed[key] for key in LIBRARIES if key in installed
    }
    result = measure(WORKLOADS[name][3](args.scale), not args.alone)
    return result | {"device": jax.devices()[0].device_kind, "versions": versions}


def in_new_process(python, name, args):
    """`None` if it fails."""
    settings = {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "SCIPY_ARRAY_API": "1" * name.startswith("gpu"),
    }
    command = [
        python,
        "-m",
        "benchmarks",
        name,
        "--child",
        f"--scale={args.scale}",
        *["--alone"] * args.alone,
    ]
    child = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=os.environ | settings)
    return None if child.returncode else json.loads(child.stdout.splitlines()[-1])


def print_details(results):
    """Every peer's time, then the hardware and versions."""
    for name, (result, *_) in results.items():
        notes = [
            f"{peer} {found.get('note') or duration(found['seconds'])}"
            for peer, found in result["peers"].items()
        ]
        if "share" in result:
            notes.append(
                f"X is read at {result['share']:.0%} of {result['bandwidth'] / 1e12:.2f} TB/s"
            )
        if notes:
            print(f"{name}: {'; '.join(notes)}")
    for result in next(iter(results.values()), ()):
        versions = ", ".join(f"{name} {version}" for name, version in result["versions"].items())
        print(f"{result['device']}; {os.cpu_count()} cores, {platform.machine()}; {versions}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        default=["cpu"],
        help=f"groups ({', '.join(GROUPS)}) or {', '.join(WORKLOADS)}",
    )
    parser.add_argument("--scale", type=float, default=1.0, help="multiply the number of rows")
    parser.add_argument("--alone", action="store_true", help="leave out the peers")
    parser.add_argument(
        "--also", metavar="PYTHON", help="repeat each run in this environment, with another JAX"
    )
    parser.add_argument("--chart", help="also draw the ratios, to this PNG file")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.names) - {*WORKLOADS, *GROUPS}:
        parser.error(f"unknown workloads: {', '.join(unknown)}")
    if args.child:
        print(json.dumps(in_this_process(args.names[0], args)))
        return 0

    names = [
        name
        for asked in args.names
        for name, (_, _, groups, _) in WORKLOADS.items()
        if asked in (name, *groups)
    ]
    columns = COLUMNS.split(", ") + ["ratio, other JAX", "first call, other JAX"] * bool(args.also)
    print(f"| {' | '.join(columns)} |", "|---" * len(columns) + "|", sep="\n", flush=True)
    results, failed = {}, []
    for name in dict.fromkeys(names):
        runs = [
            in_new_process(python, name, args) for python in (sys.executable, args.also) if python
        ]
        if all(runs):
            results[name] = runs
            print(row(name, *runs), flush=True)
        if not all(run and run["gap"] <= run["accuracy"] for run in runs):
            failed.append(name)
    print()
    print_details(results)
    if args.chart:
        chart(results, args.chart)
    return f"Failed or inaccurate: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
