"""`python -m benchmarks [ROW ...]`: each row's contenders in turn, with medians.

Run it with nothing else on the machine. docs/performance.md describes the method.
"""

import argparse
import compileall
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.table import Table

from benchmarks import advice, halving, startup
from benchmarks.baseline import ROOT, unpack
from benchmarks.tables.compare import Contender, compare
from benchmarks.tables.work import GRID, HEADS_GRID, PDS_GRID

PDS_METHODS = ("er-fifo", "mir", "gem-pds", "ewc")
GRIDS = {
    "grid": ("grid", GRID, None, (32, 64, 128)),
    "er-fifo-grid": ("pds_grid", PDS_GRID, "er-fifo", (16, 32)),
    "gem-pds-grid": ("pds_grid", PDS_GRID, "gem-pds", (16, 32)),
    "heads": ("heads", HEADS_GRID, None, (16, 32, 64)),
}
"""The function, its grid and method, and how many runs PyTorch is tried with in each process."""

ROWS = (
    *("realtime", "avalanche", *PDS_METHODS, *GRIDS, "large-grid", "length", "gss-head"),
    *("vmap", "gradient"),
    *("startup", "halving", "halving-text", "recipe", "advice", "models"),
    *("split-mnist", "split-cifar100"),
)


def peers(name: str, function: str, calls: int, device: str, *argument: str) -> list[Contender]:
    """On a CPU a peer is tried on one thread and on all. On a GPU it is also tried compiled."""
    counts = {1, os.cpu_count()} if device == "cpu" else {os.cpu_count()}
    variants = [(name, {"OMP_NUM_THREADS": str(count)}) for count in counts]
    if device != "cpu" and name == "PyTorch":
        variants.append(("torch.compile", {"BENCH_COMPILE": "1"}))
    return [Contender(n, function, calls, *argument, environment=env) for n, env in variants]


def batched(row: str, device: str) -> list[Contender]:
    """With a process on each core, and with one process for all the runs."""
    function, grid, method, sizes = GRIDS[row]
    runs = len(grid["optimizer.lr"]) * len(grid["seed"])
    ways = [(size, os.cpu_count()) for size in sizes if device == "cpu"] + [(runs, 1)]
    settings = ({"BENCH_RUNS": str(size), "BENCH_PROCESSES": str(count)} for size, count in ways)
    theirs = (f"in_batched_torch:{function}", 1, method)
    return [
        Contender("ocljax", f"in_ocljax:{function}", 2, method),
        *(Contender("batched PyTorch", *theirs, environment=way) for way in settings),
    ]


def contenders(row: str, device: str, baseline: Path | None) -> list[Contender]:
    def with_baseline(one: Contender) -> list[Contender]:
        if not baseline:
            return [one]
        earlier = {"PYTHONPATH": os.pathsep.join(map(str, (baseline, ROOT)))}
        return [one, Contender("the baseline", one.function, one.calls, one.argument, earlier)]

    ours = Contender("ocljax", "in_ocljax:realtime", 20)
    if row == "realtime":
        bare = Contender("bare lax.scan", "in_jax:realtime", 20)
        return [*with_baseline(ours), bare, *peers("PyTorch", "in_torch:realtime", 3, device)]
    if row == "avalanche":
        return [ours, *peers("Avalanche", "in_avalanche:realtime", 1, device)]
    if row in GRIDS:
        ours, *theirs = batched(row, device)
        bare = [Contender("bare lax.scan", "in_jax:grid", 2)] if row == "grid" else []
        return [*with_baseline(ours), *bare, *theirs]
    if row == "large-grid":
        return [Contender("ocljax", "in_ocljax:large_grid", 1)]
    if row == "length":
        return [ours, Contender("ten times as long, per tenth", "rows:ten_times_as_long", 4)]
    if row == "vmap":
        return [
            Contender("sweep", "in_ocljax:grid", 3),
            Contender("jit(vmap(run))", "pure:grid", 3),
        ]
    if row == "gradient":
        each = {"its gradient": "1", "over ten times the stream": "10"}
        gradients = (Contender(name, "pure:gradient", 10, years) for name, years in each.items())
        return [Contender("one run", "pure:run", 10), *gradients]
    if row == "gss-head":
        return with_baseline(Contender("ocljax", "on_a_head:gss", 4))
    return [
        *with_baseline(Contender("ocljax", "in_ocljax:pds", 4, row)),
        *peers("PyTorch", "in_torch:pds", 1, device, row),
    ]


@contextlib.contextmanager
def on_one_core() -> Iterator[None]:
    """For the processes that are started meanwhile. It needs Linux."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def matmul_rate() -> float:
    """FLOPs a second on large float32 matrices."""
    import jax

    matrix = jax.numpy.ones((2048, 2048))
    multiply = jax.jit(lambda a: jax.numpy.matmul(a, a, precision="highest"))
    return 2 * 2048**3 / min(timeit.repeat(lambda: multiply(matrix).block_until_ready(), number=1))


def show(row: str, summaries: list[dict]) -> None:
    times = ("first", "compile", "process")
    columns = (
        "warm s",
        "× ocljax",
        *(f"{name} s" for name in times),
        "peak MB",
        "accuracy",
        "host",
    )
    table = Table(row, *columns)
    for found in summaries:
        table.add_row(
            f"{found['name']} {found['variant']}",
            f"{found['warm']:.4g}",
            f"{found['warm'] / summaries[0]['warm']:.2f}",
            *(f"{found[name]:.2f}" for name in times),
            f"{found['peak_bytes'] / 1e6:.0f}",
            f"{found['accuracy']:.3f}",
            "" if found["host_share"] is None else f"{found['host_share']:.1%}",
        )
    Console(width=130).print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}; all by default"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", choices=("cpu", "gpu"), default="cpu")
    parser.add_argument("--baseline", help="a commit that some rows run too")
    parser.add_argument("--json", type=Path, help="write the table rows' figures here too")
    options = parser.parse_args()
    if wrong := set(options.rows) - set(ROWS):
        parser.error(f"no such row: {', '.join(wrong)}")
    platform = "cpu" if options.device == "cpu" else "cuda"
    os.environ.update(
        JAX_PLATFORMS=platform,
        BENCH_DEVICE=platform,
        # Both sides multiply in float32, and this process leaves the GPU's memory to its children.
        JAX_DEFAULT_MATMUL_PRECISION="highest",
        XLA_PYTHON_CLIENT_PREALLOCATE="false",
    )
    from benchmarks.tables.rows import arrays

    # As pip has done for the peers. An editable install may have no bytecode.
    compileall.compile_dir(ROOT / "ocljax", quiet=1)
    rate, figures = matmul_rate(), {}
    print(f"This machine multiplies matrices at {rate / 1e9:.0f} GFLOP/s.")
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder) / "bike.npz"
        np.savez(data, **arrays())
        baseline = unpack(options.baseline, Path(folder) / "baseline") if options.baseline else None
        for row in options.rows or ROWS:
            if row == "models":
                # The deep models choose their precision, which is the same on both sides.
                environment = os.environ | {"JAX_DEFAULT_MATMUL_PRECISION": "default"}
                script = Path(__file__).parent / "models" / "throughput.py"
                flags = ["--device", platform, "--rounds", str(options.rounds)]
                subprocess.run([sys.executable, script, *flags], check=True, env=environment)
            elif row == "recipe":
                flags = ["--rounds", str(options.rounds)]
                subprocess.run([sys.executable, "-m", "benchmarks.recipe", *flags], check=True)
            elif row == "startup":
                versions = {"this": ROOT} | ({options.baseline: baseline} if baseline else {})
                figures[row] = startup.compare(versions, options.rounds)
            elif row == "advice":
                figures[row] = advice.compare()
            elif row.startswith("split-"):
                subprocess.run([sys.executable, "-m", "benchmarks.scenarios", row], check=True)
            elif row == "halving":
                figures[row] = halving.compare()
            elif row == "halving-text":
                figures[row] = halving.compare_on_text()
            else:
                rivals = contenders(row, options.device, baseline)
                with on_one_core() if row == "vmap" else contextlib.nullcontext():
                    figures[row] = compare(
                        rivals, data, options.rounds, row not in ("length", "gradient")
                    )
                show(row, figures[row])
    if options.json:
        options.json.write_text(json.dumps({"matmul_rate": rate, **figures}, indent=1))


if __name__ == "__main__":
    main()
