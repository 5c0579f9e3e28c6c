"""The time to an answer: whole commands, in this version and in an earlier one, taking turns."""

import collections
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import pandas as pd
from rich.console import Console
from rich.table import Table

CONFIG = """
data: {path: table.csv, target: label, period: 500, regression_set: {shop: [a]}}
grid: {method.name: [nbo, er-fifo, mir, gem-pds, ewc]}
"""
METHOD = """
import ocljax

def smooth():
    def update(learner, state, extra, batches, key):
        batch = batches["new"].join(batches["replay"])
        def loss(outputs):
            return batch.mean(learner.task.loss(outputs, batch.y) + %s * (outputs**2).sum(1))
        state, value = learner.step(state, batch, key, loss=loss)
        return state, extra, {"loss": value}
    draws = {"new": ocljax.Epoch(), "replay": ocljax.Sample("retention")}
    return ocljax.Method(update=update, draws=draws)
"""


def table(rows: int) -> pd.DataFrame:
    """Ten numbers and a category, with a boundary that turns."""
    x = np.random.default_rng(0).normal(size=(rows, 10)).round(3)
    turn = np.arange(rows) / 3000
    label = np.where(x[:, 0] * np.cos(turn) + x[:, 1] * np.sin(turn) > 0, "yes", "no")
    shops = np.array(list("abcde"))[np.arange(rows) % 5]
    return pd.DataFrame(x).add_prefix("x").assign(shop=shops, label=label)


def commands(folder: Path) -> Iterator[tuple[str | None, str, str]]:
    """What each step is called if it counts, its command, and its cache. Files change between."""
    (folder / "five.yaml").write_text(CONFIG)
    table(5800).to_csv(folder / "table.csv", index=False)
    yield "Five methods, empty cache", "sweep five.yaml", "sweep"
    yield "Five methods, filled cache", "sweep five.yaml", "sweep"
    table(5801).to_csv(folder / "table.csv", index=False)
    yield "Five methods, one more row", "sweep five.yaml", "sweep"
    yield "One run, empty cache", "run bike-realtime", "run"
    for name, strength in ((None, "0.001"), ("A method's file edited", "0.0015")):
        (folder / "own.py").write_text(METHOD % strength)
        yield name, "run bike-realtime method.name=own:smooth", "edit"
    yield "demo, empty cache", "demo", "demo"


def measure(package: Path, folder: Path, command: str, cache: str) -> tuple[float, float, int]:
    """CPU seconds, seconds by the clock, and how many programs were compiled."""

    def so_far() -> np.ndarray:
        used, programs = resource.getrusage(resource.RUSAGE_CHILDREN), folder / cache / "programs"
        compiled = len(list(programs.glob("*-cache")))
        return np.array([used.ru_utime + used.ru_stime, time.perf_counter(), compiled])

    environment = os.environ | {"PYTHONPATH": str(package), "OCLJAX_CACHE_DIR": str(folder / cache)}
    before, line = so_far(), [sys.executable, "-m", "ocljax", *command.split()]
    subprocess.run(line, cwd=folder, env=environment, check=True, capture_output=True)
    return tuple(so_far() - before)


def compare(packages: Mapping[str, Path], rounds: int) -> dict[str, dict[str, list[float]]]:
    found: dict = collections.defaultdict(lambda: collections.defaultdict(list))
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as root:
            folders = [Path(tempfile.mkdtemp(dir=root)) for _ in packages]
            for steps in zip(*map(commands, folders), strict=True):
                for version, folder, (name, *command) in zip(packages, folders, steps, strict=True):
                    measured = measure(packages[version], folder, *command)
                    if name:
                        found[name][version].append(measured)
    medians = {
        name: {v: [*map(statistics.median, zip(*all_, strict=True))] for v, all_ in by.items()}
        for name, by in found.items()
    }
    shown = Table("start-up", "version", "CPU s", "×", "clock s", "×", "compiled")
    for name, versions in medians.items():
        ours = next(iter(versions.values()))
        for version, (cpu, clock, compiled) in versions.items():
            cells = (cpu, cpu / ours[0], clock, clock / ours[1])
            shown.add_row(name, version, *(f"{x:.2f}" for x in cells), f"{compiled:.0f}")
    Console(width=130).print(shown)
    return medians
