"""`ocljax advise` as a whole process with an empty cache: its time, its memory and its verdict.

`OCLJAX_TEST_DATA` names a folder whose `streams/` holds the files that docs/tables.md lists.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rich.console import Console
from rich.table import Table

from benchmarks.recipe.streams import FIRST_FOUR, STREAMS

CASES = [*((stream, False) for stream in FIRST_FOUR), ("elec", True)]


def advised(stream: str, shuffle: bool, folder: Path) -> dict:
    """The metric is left to `advise`, as a new user would leave it."""
    data = STREAMS[stream].config()["data"] | {"shuffle": shuffle}
    path = data.pop("path")
    settings = [f"data.{key}={value}" for key, value in data.items() if value is not None]
    command = [sys.executable, "-m", "ocljax", "advise", path, *settings, "--out", folder / "out"]
    environment = os.environ | {"OCLJAX_CACHE_DIR": str(folder / "cache")}
    started = time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)  # Which alone gives one child's peak memory.
    seconds = time.perf_counter() - started
    if status:
        raise SystemExit(f"advise failed on {stream}.")
    advice = json.loads((folder / "out" / "advice.json").read_text())
    return {
        "stream": stream + ", shuffled" * shuffle,
        "seconds": seconds,
        "peak GB": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9,
        "metric": advice["metric"],
        **{name: advice["options"][name]["score"] for name in ("chosen", "frozen", "trees")},
        "advice": advice["sentences"][0],
    }


def compare() -> list[dict]:
    rows = []
    for case in CASES:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(advised(*case, Path(folder)))
    shown = Table(*rows[0])
    for row in rows:
        shown.add_row(*(f"{v:.3g}" if isinstance(v, float) else v for v in row.values()))
    Console(width=130).print(shown)
    return rows
