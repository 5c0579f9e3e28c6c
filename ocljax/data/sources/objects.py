"""The `stream` source, and helpers for all sources that are passed as Python objects."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ocljax.core.errors import InputError
from ocljax.core.stream import Parts, Stream
from ocljax.data.dataset import Dataset, Inputs
from ocljax.data.request import Request
from ocljax.storage.cache import fingerprint_of
from ocljax.streams.split import Split


def required(given: Any, name: str) -> Any:
    if given is None:
        raise InputError(
            f"This config was run on a {name} in Python, which it does not hold. Give it again "
            "as data.source, or name a file: data.source=table data.path=FILE."
        )
    return given


def with_content(dataset: Dataset, found: str, expected: str | None) -> Dataset:
    """Record the data's digest as `data.content`, and check it against any `expected` one.

    Without it, runs on two different objects would have identical configs.
    """
    if expected not in (None, found):
        raise InputError(
            f"data.content is {expected}, which was recorded for other rows than those in "
            "data.source. Remove data.content."
        )
    return replace(dataset, resolved=dataset.resolved | {"content": found})


def stream(
    request: Request, /, *, given: Stream | None = None, content: str | None = None
) -> Dataset:
    """A stream from `make_stream`, as it is cut. Under `realtime`, period 0 is the warm-up."""
    host: Stream = jax.device_get(required(given, "stream"))
    x, store, task = host.store.x, host.store, host.task
    if not isinstance(x, np.ndarray):
        raise InputError(
            "The stream in data.source has several arrays as its x, and a config's model takes "
            "one. Join them, or run it with ocljax.pds or ocljax.realtime."
        )
    y = np.where(store.known, store.y * np.float64(host.target_scale) + host.target_mean, np.nan)
    spare = _lists(host.spare) if host.spare and request.oracle else None
    halves = _lists(host.regression)
    split = Split(_lists(host.train), _lists(host.heldout), halves[0], halves[1], spare)
    warmup = 0 if request.by_period else len(split.initial)
    if request.warmup not in (None, warmup):
        raise InputError(
            f"A stream's warm-up is its period 0, here of {warmup:,} rows. Remove protocol.warmup."
        )
    inputs: Inputs = "image" if x.ndim == 4 else "table"
    if request.tokenizer and x.ndim == 2 and x.dtype.kind in "iu":
        inputs = "text"
    classes = None if task.is_regression else tuple(map(str, range(task.outputs)))
    rows = fingerprint_of(x, y, str(classes), *([] if store.weight is None else [store.weight]))
    cut = jax.tree.leaves((host.train, host.heldout, host.regression))
    dataset = Dataset(x, y, split, classes, inputs, rows, warmup=warmup, weights=store.weight)
    return with_content(dataset, fingerprint_of(rows, *cut), content)


def _lists(parts: Parts) -> list[np.ndarray]:
    return [parts.rows(number) for number in range(parts.count)]
