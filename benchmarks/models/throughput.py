"""Training throughput of the deep models inside ocljax's loop, beside PyTorch.

    python benchmarks/models/throughput.py --data FOLDER [--rows resnet18-64 ...] [--json FILE]

Each round is one period of OCL-PDS under NBO. ocljax and each peer train on that period's rows in
turn, and the median over rounds is reported. Compiling and warming up are left out of the rates.
The text is FOLDER/civil_comments_sample.csv. PyTorch gets batches cut from the whole file sorted by
length, which hold almost no padding, and ocljax gets the same rows shuffled. The images are noise,
which costs what any image does.
"""

import argparse
import json
import os
import platform
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import jax
import numpy as np
import optax
import pandas as pd
import torch_peers
from rich.console import Console
from rich.table import Table

import ocljax
from ocljax.models.text.tokenizer import BASE
from ocljax.protocols.pds.protocol import NO_LIMIT

COMMENTS = "civil_comments_sample.csv"
MAX_TOKENS = 300
CLASSES = 10
RANK = 8


@dataclass(frozen=True)
class Row:
    """A workload. `steps` is a round on a CPU: the chunk that `ocljax run` settles on there."""

    architecture: str
    batch_size: int
    steps: int
    side: int | None = None


ROWS = {
    "distilbert": Row("distilbert", 16, 4),
    "resnet18-64": Row("resnet18", 16, 8, 64),
    "resnet18-224": Row("resnet18", 8, 8, 224),
    "densenet121-224": Row("densenet121", 8, 8, 224),
}


def make_data(
    row: Row, sizes: list[int], batch_size: int, folder: Path
) -> tuple[np.ndarray, np.ndarray]:
    """Rows for periods of these sizes. Each period's batches of text span the file's lengths."""
    rng, count = np.random.default_rng(0), sum(sizes)
    if row.side:
        images = rng.integers(0, 256, (count, row.side, row.side, 3), np.uint8)
        return images, rng.integers(0, CLASSES, count)
    table = pd.read_csv(folder / COMMENTS)
    ids = ocljax.tokenize(table.comment_text.tolist(), BASE, MAX_TOKENS)
    by_length, batches = np.argsort((ids != 0).sum(1), kind="stable"), []
    for size in sizes:
        steps = size // batch_size
        starts = (np.arange(steps) + 0.5) / steps * (len(ids) - batch_size)
        batches += [by_length[start:][:batch_size] for start in starts.astype(int)]
    return ids[np.concatenate(batches)], np.array(table.toxic)[np.concatenate(batches)]


def ocljax_periods(
    row: Row,
    x: np.ndarray,
    y: np.ndarray,
    period: np.ndarray,
    batch_size: int,
    precision: str,
    lora: int | None = None,
) -> Callable[[], None]:
    """A function that trains on the next period each time that it is called."""
    if row.side:
        factory = getattr(ocljax, row.architecture)
        classes, model = CLASSES, factory(CLASSES, None, precision=precision)
        optimizer = optax.adam(1e-4)
    else:
        classes, model = 2, ocljax.distilbert(2, precision=precision, lora=lora)
        optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(1e-5, weight_decay=0.01))
    stream = ocljax.make_stream(x, y, period, classes=classes, holdout=0.0)
    protocol = ocljax.pds(model, ocljax.nbo(1), optimizer, batch_size=batch_size, alpha=1.0)
    key = jax.random.key(0)
    state = jax.jit(protocol.init)(key, stream, model.start(key, stream.example()))
    advance = jax.jit(protocol.advance, donate_argnums=0)

    def next_period() -> None:
        nonlocal state
        before = int(state.learning.updates)
        state = jax.block_until_ready(advance(state, stream, NO_LIMIT))
        trained = (period == int(state.period) - 1).sum() // batch_size
        if int(state.learning.updates) - before != trained or state.learning.diverged_at >= 0:
            raise RuntimeError("ocljax did not take the period's steps, or it diverged.")

    return next_period


def seconds(function: Callable[..., object], *args: object) -> float:
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def measure(name: str, options: argparse.Namespace) -> list[dict]:
    """One result for each of the row's peers."""
    row, on_cpu = ROWS[name], options.device == "cpu"
    batch_size = options.batch_size or (row.batch_size if on_cpu or not row.side else 64)
    per_round = batch_size * (options.steps or (row.steps if on_cpu else 50))
    # Period 1 is the warm-up, in which each side compiles. On a CPU one batch does for that.
    sizes = [batch_size if on_cpu else per_round, *[per_round] * options.rounds]
    period = np.repeat(np.arange(1, len(sizes) + 1), sizes)
    x, y = make_data(row, sizes, batch_size, options.data)

    ours, start_up = {}, {}
    for label, lora in ({"ocljax": None} | ({} if row.side else {"ocljax, LoRA": RANK})).items():
        start = time.process_time()
        ours[label] = ocljax_periods(row, x, y, period, batch_size, options.precision, lora)
        ours[label]()
        start_up[label] = time.process_time() - start
    setup = torch_peers.Setup(x, y, batch_size, options.device, options.precision)
    warm_up = np.flatnonzero(period == 1)
    if row.side:
        compiled = name not in options.eager_only
        peers = torch_peers.image_peers(setup, row.architecture, CLASSES, warm_up, compiled)
        pairs = [("ocljax", label) for label in peers]
    else:
        peers = torch_peers.text_peers(setup, BASE, warm_up)
        adapted = torch_peers.text_peers(setup, BASE, warm_up, RANK)
        pairs = [("ocljax", label) for label in peers] + [("ocljax, LoRA", "ocljax")]
        pairs += [("ocljax, LoRA", f"PEFT, {label}") for label in adapted]
        peers |= {f"PEFT, {label}": peer for label, peer in adapted.items()}

    rates: dict[str, list[float]] = {label: [] for label in (*ours, *peers)}
    for number in range(2, len(sizes) + 1):
        for label, next_period in ours.items():
            rates[label].append(per_round / seconds(next_period))
        for label, peer in peers.items():
            rates[label].append(per_round / seconds(peer, np.flatnonzero(period == number)))
    median = {label: statistics.median(values) for label, values in rates.items()}
    return [
        {
            "row": name + own.removeprefix("ocljax"),
            "batch_size": batch_size,
            "peer": label,
            "ocljax_rows_per_s": median[own],
            "peer_rows_per_s": median[label],
            "ratio": median[own] / median[label],
            "ocljax_start_up_s": start_up[own],
            "rounds": {"ocljax": rates[own], "peer": rates[label]},
        }
        for own, label in pairs
    ]


def show(results: list[dict]) -> None:
    table = Table("Row", "Batch", "Peer", "ocljax rows/s", "Peer rows/s", "Ratio", "Start, CPU s")
    for result in results:
        figures = ("ocljax_rows_per_s", "peer_rows_per_s", "ratio", "ocljax_start_up_s")
        table.add_row(
            *(str(result[column]) for column in ("row", "batch_size", "peer")),
            *(f"{result[column]:.2f}" for column in figures),
        )
    Console(width=130).print(table)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, default=os.environ.get("OCLJAX_TEST_DATA"))
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument(
        "--eager-only", nargs="+", choices=ROWS, default=[], help="no torch.compile"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], help="for both sides")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--steps", type=int, help="in a round")
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--json", type=Path, help="a file to write the results to")
    options = parser.parse_args()
    options.precision = options.precision or ("float32" if options.device == "cpu" else "bfloat16")
    if "distilbert" in options.rows and not (options.data and (options.data / COMMENTS).is_file()):
        parser.error(f"the distilbert row needs --data or OCLJAX_TEST_DATA to hold {COMMENTS}")
    return options


def main() -> None:
    options = parse()
    # JAX would otherwise take most of a GPU's memory, and leave PyTorch too little.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax.config.update("jax_platforms", options.device)
    results = []
    for name in options.rows:
        print(f"Measuring {name}", flush=True)
        results += measure(name, options)
    show(results)
    if options.json:
        setting = {
            "device": jax.devices()[0].device_kind,
            "machine": platform.machine(),
            "cores": torch_peers.CORES,
            "precision": options.precision,
            "versions": {package: version(package) for package in ("jax", "torch")},
        }
        options.json.write_text(json.dumps({**setting, "results": results}, indent=2) + "\n")


if __name__ == "__main__":
    main()
