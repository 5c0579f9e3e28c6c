"""The rows of the accelerator benchmark. It imports no contender's library."""

import math
import pkgutil
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from benchmarks.tables.work import GRID, PDS_GRID

CLASSES, STEPS, TOKENS = 10, 30, 300


@dataclass(frozen=True)
class Grid:
    """A bike config. It is real-time ER unless it names an OCL-PDS `method`."""

    grid: dict[str, list]
    method: str | None = None

    @property
    def runs(self) -> int:
        return math.prod(map(len, self.grid.values()))

    def thinned(self) -> "Grid":
        """With a quarter of the rates."""
        return Grid(self.grid | {"optimizer.lr": self.grid["optimizer.lr"][::4]}, self.method)


@dataclass(frozen=True)
class Deep:
    """`STEPS` updates of a model with random weights, on square images or else on text."""

    model: str
    batch_size: int
    side: int | None = None

    def rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Noise, which costs what real rows do. Texts average 84 tokens, as Civil Comments do."""
        rng, count = np.random.default_rng(0), STEPS * self.batch_size
        y = rng.integers(0, CLASSES, count)
        if self.side:
            return rng.integers(0, 256, (count, self.side, self.side, 3), np.uint8), y
        lengths = rng.lognormal(4.1, 0.9, (count, 1)).clip(4, TOKENS)
        return rng.integers(1, 30000, (count, TOKENS), np.int32) * (np.arange(TOKENS) < lengths), y


ROWS: dict[str, Grid | Deep] = {
    "realtime": Grid({"optimizer.lr": [0.02], "seed": [0]}),
    "grid": Grid(GRID),
    "er-fifo-grid": Grid(PDS_GRID, "er-fifo"),
    "gem-pds-grid": Grid(PDS_GRID, "gem-pds"),
    "distilbert": Deep("distilbert", 16),
    "resnet18": Deep("resnet18", 64, 224),
    "resnet50": Deep("resnet50", 128, 224),
    "densenet121": Deep("densenet121", 32, 224),
}


def rows_for(platform: str, names: list[str]) -> dict[str, Grid | Deep]:
    """By their labels. A CPU gets smaller grids, and no deep model unless it is named."""
    rows = {}
    for name in names or ROWS:
        if isinstance(row := ROWS[name], Grid):
            row = row.thinned() if platform == "cpu" else row
            rows[f"{name}, {row.runs} runs" if row.runs > 1 else name] = row
        elif names or platform != "cpu":
            rows[name] = row
    return rows


_made: dict[str, Callable[[], float | None]] = {}


def timed(name: str, factory: str, arguments: tuple) -> tuple[float, float | None]:
    """Seconds and accuracy. The first call makes the contender, and so counts its compiling."""
    started = time.perf_counter()
    if name not in _made:
        _made[name] = pkgutil.resolve_name(f"benchmarks.accelerator.{factory}")(*arguments)
    accuracy = _made[name]()
    return time.perf_counter() - started, accuracy
