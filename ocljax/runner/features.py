"""A frozen backbone's features, computed once and cached on disk."""

import json
from collections.abc import Callable, Iterator

import jax
import numpy as np

from ocljax.config.choices import Choice
from ocljax.config.models import architecture_of, build_whole_model, commit_of, weights_identity
from ocljax.core.cache_folder import cache_folder
from ocljax.core.host_rows import HostRows
from ocljax.core.mixed_rows import MixedRows
from ocljax.data.dataset import Dataset
from ocljax.storage.cache import fingerprint_of, stored
from ocljax.storage.program_cache import maker, remembered

_BATCH = 64


def feature_width(choice: Choice, rows: HostRows) -> int:
    if isinstance(rows, MixedRows):
        return feature_width(choice, rows.rows) + rows.columns.shape[1]
    x = jax.ShapeDtypeStruct((1, *rows.shape[1:]), rows.dtype)

    def trace() -> bytes:
        model = build_whole_model(choice, 1)
        weights = jax.eval_shape(model.init, jax.random.key(0), x)
        return b"%d" % jax.eval_shape(model.features, weights, x).shape[1]  # type: ignore[arg-type]

    return json.loads(remembered(f"width {choice.text} {architecture_of(choice)} {x}", trace))


def compute_features(
    choice: Choice, rows: HostRows, on_batch: Callable[[int, int], None]
) -> Iterator[np.ndarray]:
    if isinstance(rows, MixedRows):
        for number, part in enumerate(compute_features(choice, rows.rows, on_batch)):
            yield np.hstack([part, rows.columns[number * _BATCH + np.arange(len(part))]])
        return
    model, count = build_whole_model(choice, 1), rows.shape[0]
    assert model.features
    features, size = jax.jit(model.features), min(_BATCH, count)
    weights = model.start(jax.random.key(0), rows[np.arange(1)])

    def begin(first: int) -> jax.Array:
        return features(weights, rows[np.resize(np.arange(first, min(first + size, count)), size)])

    running = begin(0)
    for first in range(0, count, size):
        # The next batch is read while the device works on this one.
        found, running = running, begin(first + size) if first + size < count else running
        yield np.asarray(found, np.float32)[: count - first]
        on_batch(min(first + size, count), count)


def cached_features(
    choice: Choice, dataset: Dataset, on_batch: Callable[[int, int], None]
) -> np.ndarray:
    """A memory map of every row's features, cached by the data, the backbone and the code."""
    key = fingerprint_of(
        maker(),
        dataset.fingerprint + dataset.content,
        f"{choice.text} {weights_identity(choice)} {commit_of(choice)} {architecture_of(choice)}",
    )
    file = cache_folder("features") / f"{key}.npy"
    return stored(file, len(dataset.y), lambda: compute_features(choice, dataset.x, on_batch))
