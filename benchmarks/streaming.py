"""`python -m benchmarks.streaming`: a 4 GB store of JPEG files, with the memory and the waiting.

A small model passes over all of it, and ResNet-18 over its start. It needs Linux's /proc.
"""

import contextlib
import multiprocessing
import re
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
from PIL import Image

import ocljax
from ocljax.runner import Runner, run_spec
from ocljax.runner.placement import place

ROWS, DISTINCT, SIDE = 27_000, 500, 224
RESNET_SECONDS = 30


class Small(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return nn.Dense(self.outputs)(x[:, ::8, ::8].reshape(len(x), -1) / 255)


def write_store(folder: Path) -> Path:
    """Every row is a file that must be decoded. To spare the disk, they are links to a few."""
    rng = np.random.default_rng(0)
    for row in range(ROWS):
        if row < DISTINCT:
            coarse = Image.fromarray(rng.integers(256, size=(56, 56, 3), dtype=np.uint8))
            coarse.resize((SIDE, SIDE)).save(folder / f"{row}.jpg", quality=90)
        else:
            (folder / f"{row}.jpg").hardlink_to(folder / f"{row % DISTINCT}.jpg")
    lines = ["image,label", *(f"{row}.jpg,{row % 10}" for row in range(ROWS))]
    (folder / "manifest.csv").write_text("\n".join(lines))
    return folder / "manifest.csv"


def watch_memory(sizes: list[int]) -> None:
    while True:
        found = re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())
        sizes.append(1024 * int(found[0]))
        time.sleep(0.05)


def measure(manifest: Path, model: object, batch_size: int, seconds: float) -> str:
    sizes: list[int] = []
    threading.Thread(target=watch_memory, args=(sizes,), daemon=True).start()
    data = {"source": "images", "path": manifest, "verify": "exists"}
    spec = run_spec(
        {"data": data, "protocol": "realtime", "model": model, "batch_size": batch_size}
    )
    rows = spec.data.placed(place(spec, 1, 1).layout, spec.config.compute, print).store.x
    marks: list[tuple[float, float, int]] = []

    def mark(progress: ocljax.Progress) -> None:
        marks.append((time.perf_counter(), rows.waited, progress.done))
        if marks[-1][0] - marks[0][0] > seconds:
            raise TimeoutError

    with contextlib.suppress(TimeoutError):
        list(Runner(callback=mark).train([spec]))
    elapsed, waited, batches = np.subtract(marks[-1], marks[0])
    return (
        f"{batches:.0f} batches of a {spec.data.input_bytes / 1e9:.2f} GB store in "
        f"{elapsed:.0f} s, waiting for rows {waited / elapsed:.1%} of the time. "
        f"The process's own memory peaked at {max(sizes) / 1e9:.2f} GB."
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        manifest = write_store(Path(folder))
        for name, *settings in (
            ("A small model", Small, 64, np.inf),
            ("ResNet-18", {"name": "resnet18", "weights": None}, 4, RESNET_SECONDS),
        ):
            # A process of its own has a peak of its own.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                print(f"{name}: {pool.submit(measure, manifest, *settings).result()}")


if __name__ == "__main__":
    main()
