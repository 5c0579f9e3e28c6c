"""`python -m benchmarks.cloc_index`: the time and memory to load an index of CLOC's size.

The index is made up, and takes 2 GB of temporary disk. No photos are read.
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np

from ocljax.runner.spec import run_spec

ROWS = {"train": 38_000_000, "test": 390_000}
AT_ONCE = 1_000_000


def write_index(root: Path) -> None:
    (root / "data").mkdir()
    (root / "order_files").mkdir()
    for part, rows in ROWS.items():
        with h5py.File(root / "order_files" / f"{part}_labels.hdf5", "w") as file:
            file["store_list"] = np.arange(rows) % 713
        with h5py.File(root / "order_files" / f"{part}_image_paths.hdf5", "w") as file:
            paths = file.create_dataset("store_list", rows, h5py.string_dtype())
            for start in range(0, rows, AT_ONCE):
                numbers = range(start, min(start + AT_ONCE, rows))
                paths[start : numbers.stop] = [
                    f"{n % 256:02x}/{n % 251:02x}/{n + 10**9}.jpg" for n in numbers
                ]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        # In another process, so that writing does not count towards this one's peak.
        writer = multiprocessing.get_context("spawn").Process(
            None, write_index, args=[Path(folder)]
        )
        writer.start()
        writer.join()
        started = time.perf_counter()
        run_spec("cloc-fast", {"data.path": folder, "data.verify": "none", "model.weights": None})
        seconds = time.perf_counter() - started
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    print(f"{sum(ROWS.values()):,} rows in {seconds:.0f} s, at a peak of {peak / 1e9:.2f} GB.")


if __name__ == "__main__":
    main()
