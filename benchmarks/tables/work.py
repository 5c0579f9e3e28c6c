"""What the contenders have in common. Of their libraries it imports only NumPy."""

import functools
from typing import NamedTuple

import numpy as np

GRID = {
    "optimizer.lr": [float(f"{0.001 * 50 ** (i / 31):.4g}") for i in range(32)],
    "seed": list(range(8)),
}
PDS_GRID = {
    "optimizer.lr": [float(f"{0.0003 * 10 ** (i / 7):.4g}") for i in range(8)],
    "seed": list(range(8)),
}
HEADS_GRID = {"optimizer.lr": GRID["optimizer.lr"][:16], "seed": list(range(8))}


@functools.cache
def features() -> dict[str, np.ndarray]:
    """8,000 rows as a frozen text model gives them. Clusters of noise cost what real ones do."""
    rng = np.random.default_rng(0)
    y = rng.integers(4, size=8000)
    x = 0.02 * rng.normal(size=(4, 768))[y] + 0.3 * rng.normal(size=(len(y), 768))
    return {"stream_x": x.astype(np.float32), "y": y}


class Measure(NamedTuple):
    """The stream loop's seconds, with scoring but without reading data or the initial model."""

    seconds: float
    accuracy: float
    compile_seconds: float = 0.0
    host_share: float | None = None  # Of the cores' time, what is spent outside XLA or idle.
