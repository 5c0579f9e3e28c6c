"""`python -m benchmarks.accelerator [ROW ...]`: the accelerator tests, then a table of timings.

Every contender compiles at once, which is most of the time, and then they take turns. ocljax's
rows share this process, because a TPU serves only one. Each peer has a process of its own.
"""

import argparse
import functools
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

from benchmarks.accelerator.work import ROWS, STEPS, Deep, Grid, rows_for, timed
from benchmarks.baseline import ROOT
from benchmarks.tables.compare import SAME_ACCURACY


def contenders(name: str, row: Grid | Deep, platform: str, data: dict) -> dict[str, Callable]:
    """Functions that each start one round, and return its future."""

    def on(worker: Executor, factory: str, *arguments: object) -> Callable:
        return functools.partial(worker.submit, timed, name, factory, (row, *arguments))

    def apart(factory: str, *arguments: object) -> Callable:
        return on(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")), factory, *arguments)

    is_deep = isinstance(row, Deep)
    found = {"ocljax": on(ThreadPoolExecutor(1), "in_ocljax:deep" if is_deep else "in_ocljax:grid")}
    if platform == "gpu" and is_deep:
        found |= {"eager": apart("in_torch:deep", False), "compiled": apart("in_torch:deep", True)}
    elif platform != "tpu" and not is_deep:
        found["eager"] = apart("in_graphed_torch:eager", data)
        found |= {"compiled": apart("in_graphed_torch:graphed", data)} if platform == "gpu" else {}
    return found


def line(name: str, row: Grid | Deep, first: dict[str, float], rounds: dict[str, list]) -> str:
    if "ocljax" not in rounds:
        return f"| {name} | failed |"
    accuracies = [found[0][1] for found in rounds.values() if found[0][1] is not None]
    if accuracies and max(accuracies) - min(accuracies) > SAME_ACCURACY:
        return f"| {name} | The contenders did not do the same work: {accuracies} |"
    each = 1e3 / STEPS if isinstance(row, Deep) else 1e3
    times = {who: each * statistics.median(s for s, _ in found) for who, found in rounds.items()}
    peers = [
        f"{times[who]:,.1f} | {times[who] / times['ocljax']:.2f}" if who in times else " | "
        for who in ("eager", "compiled")
    ]
    starts = (f"{first[who]:.0f}" if who in first else "" for who in ("ocljax", "compiled"))
    return f"| {' | '.join([name, format(times['ocljax'], ',.1f'), *peers, *starts])} |"


def measure(rows: dict[str, Grid | Deep], platform: str, rounds: int) -> list[str]:
    from benchmarks.tables.rows import arrays

    data = arrays()
    rivals = {name: contenders(name, row, platform, data) for name, row in rows.items()}
    warming = {name: {who: start() for who, start in own.items()} for name, own in rivals.items()}
    first: dict[str, dict[str, float]] = {name: {} for name in rows}
    for name, own in warming.items():
        for who, future in own.items():
            if error := future.exception():  # The others' figures are still worth having.
                print(f"{name}, {who} failed:", *traceback.format_exception(error), flush=True)
                del rivals[name][who]
            else:
                first[name][who] = future.result()[0]
    lines = [
        "| Work | ocljax, ms | PyTorch, ms | Ratio | Compiled, ms | Ratio | Start, s: ocljax "
        "| Compiled |",
        "|---" * 8 + "|",
    ]
    for name, own in rivals.items():
        turns = [{who: start().result() for who, start in own.items()} for _ in range(rounds)]
        by_contender = {who: [turn[who] for turn in turns] for who in own}
        lines.append(line(name, rows[name], first[name], by_contender))
        print(lines[-1], flush=True)
    return lines


def run_tests(platform: str) -> int:
    workers = 0 if platform == "tpu" else min(os.cpu_count() or 1, 12)
    chosen = ["-m", "accelerator and not slow", f"-n{workers}", "--dist=load"]
    command = [sys.executable, "-m", "pytest", "-q", *chosen]
    return subprocess.run(command, cwd=ROOT, check=False).returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--out", type=Path, default="accelerator.md", help="for the table")
    options = parser.parse_args()
    if wrong := set(options.rows) - set(ROWS):
        parser.error(f"no such row: {', '.join(wrong)}")
    # Many processes share the device. An empty JAX_PLATFORMS keeps the tests from choosing the CPU.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ.setdefault("JAX_PLATFORMS", "")
    asked = "import jax; print(jax.default_backend(), jax.devices()[0].device_kind)"
    platform, kind = subprocess.check_output([sys.executable, "-c", asked], text=True).split(" ", 1)
    failed = 0 if options.no_tests else run_tests(platform)

    os.environ["BENCH_DEVICE"] = "cuda" if platform == "gpu" else "cpu"
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(OCLJAX_CACHE_DIR=cache, TORCHINDUCTOR_CACHE_DIR=f"{cache}/torch")
        lines = measure(rows_for(platform, options.rows), platform, options.rounds)
    versions = ", ".join(f"{package} {version(package)}" for package in ("jax", "torch"))
    heading = f"{kind.strip()}, {os.cpu_count()} cores, {versions}."
    options.out.write_text("\n".join([heading, "", *lines, ""]))
    print(f"{heading} The table is in {options.out}.")
    sys.exit(failed)


if __name__ == "__main__":
    main()
