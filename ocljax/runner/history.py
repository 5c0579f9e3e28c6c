"""A real-time run's data with label history, which follows from the labels that it is shown."""

import dataclasses
from typing import Any

import numpy as np

from ocljax.config.schema import Config
from ocljax.config.tabular import is_tabular
from ocljax.config.traced import traced_config
from ocljax.core.randomness import seed_of
from ocljax.data.encode.label_history import Arrivals, Beside, label_history
from ocljax.runner.data import RunData, fitting_rows
from ocljax.storage.cache import fingerprint_of


def history_key(config: Config, data: RunData) -> tuple[Any, ...] | None:
    """Equal for runs with the same history, and None for a run that reads none."""
    protocol, dataset = config.protocol, data.dataset
    # Between tasks the last label gives the task away, and a test set has no last label.
    if not is_tabular(config.model) or protocol.entry.by_period or dataset.split.tasks:
        return None
    from ocljax.data.encode.basis import TabularRows  # It imports pandas.

    if not config.model["history"] or not isinstance(dataset.x, TabularRows):
        return None
    seed = config.seed if protocol["alpha"] < 1 else None
    return data, config.batch_size, protocol["label_delay"], protocol["alpha"], seed


def with_history(config: Config, data: RunData) -> RunData:
    dataset, stream = data.dataset, data.host
    rows: Any = dataset.x
    arrivals, fitting = _arrivals(config, data), fitting_rows(dataset)
    history = label_history(rows, stream.store.y, stream.task.classes, arrivals, fitting)
    fingerprint = fingerprint_of(dataset.fingerprint, history)
    x = Beside(rows, history)
    dataset = dataclasses.replace(dataset, x=x, fingerprint=fingerprint)
    return RunData(dataset, delay_column=data.delay_column)


def _arrivals(config: Config, data: RunData) -> Arrivals:
    """From the protocol's own record of what it reveals, and when."""
    stream, size = data.host, config.batch_size
    protocol: Any = traced_config(config, data.dataset.classes).build(stream.task)
    feedback = protocol.prepare(seed_of(config.seed), data.padded)["feedback"]
    warmup, later = stream.train.rows(0), stream.train.rows(1, stream.train.count)
    rows = np.concatenate([warmup, later])

    def batches_before(rows: np.ndarray) -> np.ndarray:
        return np.maximum(np.arange(len(rows)) // size - protocol.label_delay, 0)

    # The warm-up's labels are all there when the stream begins. Its own rows get them as late as
    # the stream's would, so that the initial model learns what they will be worth.
    known = stream.store.known[warmup]
    early = np.append(0, known.cumsum())[batches_before(warmup) * size]
    counts = np.append(early, known.sum() + feedback.revealed_offsets[batches_before(later)])
    # A row that is set aside is told what the next row is. One that is trained on from the start
    # must hear nothing of the stream.
    places = np.minimum(rows.searchsorted(np.arange(len(data.dataset.y))), len(rows) - 1)
    protected = stream.regression.rows(0)
    places[protected] = np.minimum(places[protected], len(warmup))
    places[rows] = np.arange(len(rows))
    labelled = np.concatenate([warmup[known], feedback.history])
    return Arrivals(labelled, counts[places], places, size * (protocol.label_delay + 0.5))
