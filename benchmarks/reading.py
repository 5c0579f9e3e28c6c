"""Reading a CSV file to encode it or to inspect it, beside `pandas.read_csv`, which only reads.

python -m benchmarks.reading            # CPU time, on a long table and on a wide one
python -m benchmarks.reading --memory   # peak memory, on ten million rows
"""

import argparse
import contextlib
import io
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

from ocljax.cli.data import inspect
from ocljax.data.dataset import Dataset
from ocljax.data.request import Request
from ocljax.data.sources.table import table

_MILLION = 1_000_000
_PLAIN = csv.WriteOptions(include_header=False, quoting_style="none")


def write_table(path: Path, rows: int, columns: int) -> Path:
    """A time, a category, a class, and numbers with four decimals."""
    random = np.random.default_rng(0)
    names = ["time", "shop", "y", *(f"x{number}" for number in range(columns - 3))]
    with path.open("wb") as file:
        file.write((",".join(names) + "\n").encode())
        for start in range(0, rows, _MILLION):
            count = min(_MILLION, rows - start)
            cells = [
                np.datetime64("2020-01-01T00:00:00") + 60 * np.arange(start, start + count),
                random.choice(["north", "south", "east", "west"], count),
                random.integers(0, 2, count),
                *random.normal(size=(columns - 3, count)).round(4),
            ]
            csv.write_csv(pa.table(cells, names), file, _PLAIN)
    return path


def encode(path: Path) -> Dataset:
    return table(Request(), path=str(path), target="y", time="time")


def look_at(path: Path) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        inspect(str(path), as_json=True)


def look_at_stream(path: Path) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        inspect(str(path), ["data.target=y", "data.time=time"], as_json=True)


def cpu_seconds(work: Callable[[Path], object], path: Path) -> float:
    start = time.process_time()
    work(path)
    return time.process_time() - start


def compare(folder: Path) -> None:
    works = {
        "pandas": pd.read_csv,
        "encode": encode,
        "inspect": look_at,
        "+ target": look_at_stream,
    }
    print(f"{'rows':>10} {'columns':>8}", *(f"{name:>14}" for name in works))
    for rows, columns in [(600_000, 11), (2000, 2000)]:
        path = write_table(folder / "table.csv", rows, columns)
        turns = [[cpu_seconds(work, path) for work in works.values()] for _ in range(5)]
        times = np.median(turns, axis=0)
        print(f"{rows:10,} {columns:8,}", *(f"{t:7.2f}s {t / times[0]:4.1f}×" for t in times))


def peak_memory(folder: Path) -> None:
    path = write_table(folder / "table.csv", 10 * _MILLION, 11)
    subprocess.run([sys.executable, "-m", "benchmarks.reading", "--read", path], check=True)
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit
    print(f"10,000,000 rows in {path.stat().st_size / 1e9:.2f} GB: {peak / 1e9:.2f} GB at most")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--read", type=Path, help="only read and encode this file")
    arguments = parser.parse_args()
    if arguments.read:
        encode(arguments.read)
        return
    with tempfile.TemporaryDirectory() as folder:
        (peak_memory if arguments.memory else compare)(Path(folder))


if __name__ == "__main__":
    main()
