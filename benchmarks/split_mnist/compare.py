"""Each method's accuracy and time, in ocljax and in Avalanche, taking turns seed by seed.

`OCLJAX_TEST_DATA` names a folder with `mnist_5k.parquet`; see docs/class-incremental.md.
"""

import os
import statistics
import warnings
from pathlib import Path

import numpy as np
import torch
from rich.console import Console
from rich.table import Table

import ocljax
from benchmarks.split_mnist import in_avalanche
from ocljax.runner import run_spec

SEEDS = range(5)
OURS = {
    "er": {"ER": {}},
    # Avalanche's MIR adds the two batches' mean losses, which doubles the step.
    "mir": {"MIR": {}, "MIR at twice the rate": {"optimizer.lr": 2 * in_avalanche.RATE}},
    "der++": {"DER++": {"method.alpha": in_avalanche.ALPHA}},
}


def compare() -> list[dict]:
    path = Path(os.environ["OCLJAX_TEST_DATA"]) / "mnist_5k.parquet"
    table = {"data.source": "table", "data.path": path, "data.target": "digit"}
    dataset = run_spec("split-mnist", table).data.dataset
    arrays = {
        "x": dataset.x[np.arange(len(dataset.y))],
        "y": dataset.y.astype(np.int64),
        "train": np.array(dataset.split.train[1:]),
        "test": np.array(dataset.split.heldout[1:]),
    }
    rows = []
    for method, variants in OURS.items():
        ours, theirs, threads = {name: [] for name in variants}, [], {1, os.cpu_count()}
        for seed in SEEDS:
            for name, own in variants.items():
                changes = table | {"method.name": method, "seed": seed} | own
                ours[name].append(ocljax.run("split-mnist", changes))
            # The first seed finds Avalanche's better number of threads.
            tried = {count: _in_avalanche(arrays, method, seed, count) for count in threads}
            best = min(tried, key=lambda count: tried[count][0])
            theirs.append(tried[best])
            threads = {best}
        for name, results in ours.items():
            runs = [(r.seconds["run"], np.array(r.curves["matrix"])) for r in results]
            rows.append(_summary(name, "ocljax", runs))
        rows.append(_summary(next(iter(variants)), f"Avalanche, {best} thread(s)", theirs))
    shown = Table(*rows[0])
    for row in rows:
        shown.add_row(*(f"{v:.3f}" if isinstance(v, float) else v for v in row.values()))
    Console(width=130).print(shown)
    return rows


def _in_avalanche(arrays: dict, method: str, seed: int, threads: int) -> tuple[float, np.ndarray]:
    torch.set_num_threads(threads)
    with warnings.catch_warnings(record=True):  # It warns of its own deprecations at every batch.
        return in_avalanche.run(arrays, method, seed)


def _summary(method: str, library: str, runs: list[tuple[float, np.ndarray]]) -> dict:
    final = [float(matrix[-1].mean()) for _, matrix in runs]
    forgetting = [(matrix[:-1, :-1].max(0) - matrix[-1, :-1]).mean() for _, matrix in runs]
    return {
        "method": method,
        "library": library,
        "final accuracy": statistics.fmean(final),
        "its deviation": statistics.stdev(final),
        "forgetting": statistics.fmean(forgetting),
        "warm s": statistics.median(seconds for seconds, _ in runs),
    }
