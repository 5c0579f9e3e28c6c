"""Each method's accuracy and time, in ocljax and in Avalanche, taking turns seed by seed.

`OCLJAX_TEST_DATA` names a folder with `mnist_5k.parquet`, or with `cifar100/CLASS/*.png`.
"""

import argparse
import os
import statistics
import warnings
from pathlib import Path

import numpy as np
import torch
from rich.console import Console
from rich.table import Table

import ocljax
from benchmarks.scenarios import in_avalanche
from ocljax.core.host_rows import cores
from ocljax.runner import RunSpec, run_spec

DATA = Path(os.environ.get("OCLJAX_TEST_DATA", ""))
SOURCES = {
    "split-mnist": {
        "data.source": "table",
        "data.path": DATA / "mnist_5k.parquet",
        "data.target": "digit",
    },
    "split-cifar100": {"data.source": "images", "data.path": DATA / "cifar100"},
}
METHODS = {
    "split-mnist": {
        "ER": {"method.name": "er"},
        "DER++": {"method.name": "der++", "method.alpha": 0.5},
        "MIR": {"method.name": "mir"},
        # Avalanche's MIR adds the two batches' mean losses, which doubles the step.
        "MIR at twice the rate": {"method.name": "mir", "optimizer.lr": 0.1},
    },
    "split-cifar100": {
        "NBO": {"method.name": "nbo"},
        "ER": {"method.name": "er"},
        "DER++": {"method.name": "der++"},
    },
}
RATES, TUNING_SEED = [0.01, 0.03, 0.1], 100


def tune(config: str, name: str) -> None:
    grid = {"optimizer.lr": RATES, "seed": [TUNING_SEED]}
    runs = ocljax.sweep(config, SOURCES[config] | METHODS[config][name] | {"grid": grid}).runs
    print(name, {run.config["optimizer"]["lr"]: run.metrics["final_accuracy"] for run in runs})


def compare(config: str, name: str, seeds: int) -> list[list[str]]:
    ours, theirs = [], []
    threads = {1, cores()} if in_avalanche.DEVICE == "cpu" else {1}
    for seed in range(seeds):
        changes = SOURCES[config] | METHODS[config][name] | {"seed": seed}
        result = ocljax.run(config, changes)
        ours.append((result.seconds["run"], np.array(result.curves["matrix"])))
        # The first seed finds Avalanche's better number of threads.
        tried = {count: _in_avalanche(run_spec(config, changes), count) for count in threads}
        best = min(tried, key=lambda count: tried[count][0])
        theirs.append(tried[best])
        threads = {best}
    return [[name, "ocljax", *_summary(ours)], [name, "Avalanche", *_summary(theirs)]]


def _in_avalanche(spec: RunSpec, threads: int) -> tuple[float, np.ndarray]:
    dataset = spec.data.dataset
    arrays = {
        "x": dataset.x[np.arange(len(dataset.y))],
        "y": dataset.y.astype(np.int64),
        "train": np.array(dataset.split.train[1:]),
        "test": np.array(dataset.split.heldout[1:]),
    }
    torch.set_num_threads(threads)
    with warnings.catch_warnings(record=True):  # It warns of its own deprecations at every batch.
        return in_avalanche.run(arrays, spec.config.to_dict())


def _summary(runs: list[tuple[float, np.ndarray]]) -> list[str]:
    final = [float(matrix[-1].mean()) for _, matrix in runs]
    forgetting = [(matrix[:-1, :-1].max(0) - matrix[-1, :-1]).mean() for _, matrix in runs]
    seconds = statistics.median(seconds for seconds, _ in runs)
    figures = statistics.fmean(final), statistics.stdev(final), statistics.fmean(forgetting)
    return [f"{figure:.3f}" for figure in (*figures, seconds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", choices=list(SOURCES))
    parser.add_argument("methods", nargs="*", help="such as ER; all by default")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--tune", action="store_true", help="try rates instead, on another seed")
    options = parser.parse_args()
    for name in options.methods or METHODS[options.config]:
        if options.tune:
            tune(options.config, name)
            continue
        table = Table("method", "library", "final accuracy", "its sd", "forgetting", "warm s")
        for row in compare(options.config, name, options.seeds):
            table.add_row(*row)
        Console(width=130).print(table)


if __name__ == "__main__":
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch needs some of a GPU's memory.
    main()
