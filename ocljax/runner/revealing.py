"""Adapting a data set to one run, according to which labels the run is shown and when."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from ocljax.config.schema import Config
from ocljax.config.traced import traced_config
from ocljax.core.errors import InputError
from ocljax.core.losses import check_counts
from ocljax.core.randomness import seed_of
from ocljax.data.delays import own_periods, periods_due
from ocljax.protocols.feedback import Feedback, arrivals
from ocljax.runner.data import RunData
from ocljax.storage.cache import fingerprint_of
from ocljax.streams.arrival import NEVER, by_period, released, settled


class Views:
    """Caches each run's view of the data. Equal views are one `RunData`, and so share a program."""

    def __init__(self) -> None:
        self._views: dict[tuple[Any, ...], RunData] = {}

    def of(self, config: Config, data: RunData) -> RunData:
        protocol = config.protocol
        timing: tuple[Any, ...] = (protocol.name, config.batch_size, protocol.get("label_delay"))
        if protocol.entry.by_period and (protocol["label_delay"] or protocol["reuse_heldout"]):
            timing += (
                protocol["reuse_heldout"] and protocol["window"],
                _takes_labels_at_once(config),
            )
            data = self._view(_with_late_labels, config, data, timing)
        shown = (*timing, protocol["alpha"], config.seed if protocol["alpha"] < 1 else None)
        if not protocol.entry.by_period and data.dataset.moments is not None:
            data = self._view(_with_ties_waiting, config, data, timing)
        if config.in_logs:
            data = self._view(_as_counts, config, data, None)
        if data.may_have_wild_targets:
            data = self._view(_with_bounded_targets, config, data, shown)
        if config.model.entry.recipe.encoding(config.model) and not data.dataset.is_complete:
            wanted = (*shown, config.model["history"])
            data = self._view(_with_history, config, data, wanted)
        return data

    def _view(
        self, make: Callable[[Config, RunData], RunData], config: Config, data: RunData, key: Any
    ) -> RunData:
        if (make, data, key) not in self._views:
            made = make(config, data)
            same = self._views.setdefault((data, data.identity), data)
            same = self._views.setdefault((same, made.identity), made)
            self._views[make, data, key] = same
        return self._views[make, data, key]


def _with_ties_waiting(config: Config, data: RunData) -> RunData:
    """Delay each label until every row with the same timestamp has been predicted."""
    stream, size, delay = data.host, config.batch_size, config.protocol["label_delay"]
    assert data.dataset.moments is not None
    moments = data.dataset.moments[ids := stream.train.rows(1, stream.train.count)]
    last = moments.searchsorted(moments, "right") - 1
    waits = last // size - np.arange(len(ids)) // size - (0 if config.delay_column else delay)
    delays = np.zeros(len(data.dataset.y)) if data.delays is None else data.delays.copy()
    delays[ids] = np.maximum(delays[ids], waits)
    return data.but(delays=delays) if delays.any() else data


def _takes_labels_at_once(config: Config) -> bool:
    """Whether labels are used as they arrive, with no wait for more of their period (`settled`).

    An estimator is refitted on all known labels and never waits. Its view is built as `fbo`'s.
    """
    return config.method.name == "fbo" or not config.delay_column


def _with_late_labels(config: Config, data: RunData) -> RunData:
    """Schedule late labels and reused held-out rows under OCL-PDS.

    Rows of period 0 whose labels come later are left out of the initial model's training.
    """
    dataset, split, protocol = data.dataset, data.dataset.split, config.protocol
    own, due = own_periods(dataset), periods_due(dataset, protocol["label_delay"])
    if not _takes_labels_at_once(config):
        due = settled(own, due, due[due > own].min(initial=NEVER))
    ids, periods = split.train[0], due[split.train[0]]
    if protocol["reuse_heldout"]:
        held = np.concatenate(split.heldout)
        ids, periods = (
            np.append(ids, held),
            np.append(periods, released(due[held], protocol["window"])),
        )
    first, *late = by_period(ids, periods, len(split.train))
    regression = (rows[due[rows] == 0] for rows in (split.regression_train, split.regression_test))
    split = dataclasses.replace(
        split,
        train=[first, *split.train[1:]],
        heldout=[np.setdiff1d(split.heldout[0], first), *split.heldout[1:]],
        regression_train=next(regression),
        regression_test=next(regression),
        late=[first[:0], *late],
    )
    if not len(split.initial):
        raise InputError(
            "No label is known by the end of period 0, so there is nothing to train the initial "
            "model on. Raise data.initial_periods."
        )
    delays = due - own if config.delay_column or dataset.due is not None else None
    return data.but(dataset=dataclasses.replace(dataset, split=split), delays=delays)


def _as_counts(config: Config, data: RunData) -> RunData:
    check_counts(data.dataset.y)
    fingerprint = fingerprint_of(data.dataset.fingerprint, "in logs")
    return data.but(
        dataset=dataclasses.replace(data.dataset, in_logs=True, fingerprint=fingerprint)
    )


def _with_bounded_targets(config: Config, data: RunData) -> RunData:
    """Clip outliers among the training targets, judging by the revealed labels only."""
    from ocljax.data.encode.wild import bounded_targets  # Imported late, since it loads Arrow.

    y, first, feedback = data.dataset.y, data.dataset.split.initial, _feedback(config, data)
    is_pds = config.protocol.entry.by_period
    revealed = feedback.history if is_pds else feedback.ids[: feedback.hidden_offsets[0]]
    revealed = revealed[~np.isin(revealed, first)]
    others = np.setdiff1d(np.arange(len(y)), np.append(first, revealed))
    bounded = bounded_targets(y, first, np.append(revealed, others))
    # A label that is never trained on stays as it is, unless the oracle may use it.
    bounded[others] = bounded[others] if config.is_oracle else y[others]
    return data if np.array_equal(bounded, y, equal_nan=True) else data.but(taught=bounded)


def _with_history(config: Config, data: RunData) -> RunData:
    # Imported late, since it loads pandas.
    from ocljax.data.encode.label_history import Beside, Facts, fit_history

    dataset, stream, by_period = data.dataset, data.host, config.protocol.entry.by_period
    rows: Any = dataset.x
    labelled, counts = label_arrivals(config, data)
    facts, first = Facts.of(rows, stream.store.y), np.isin(labelled, dataset.split.initial)
    history = fit_history(
        facts.take(labelled[first]),
        np.append(0, first.cumsum())[counts[labelled[first]]],
        task=stream.task,
        scaling=(stream.target_mean.item(), stream.target_scale.item()),
        # In a task scenario the previous label leaks the task, and a test set has no previous
        # label.
        reads_labels=config.model["history"] and not dataset.split.tasks,
        in_real_time=not by_period,
    )
    columns = history.columns(facts, facts.take(labelled), counts)
    fingerprint = fingerprint_of(dataset.fingerprint, columns)
    widened: Any = {"x": Beside(rows, columns), "fingerprint": fingerprint, "history": history}
    widened |= {"is_complete": True}
    return data.but(dataset=dataclasses.replace(dataset, **widened))


def label_arrivals(config: Config, data: RunData) -> tuple[np.ndarray, np.ndarray]:
    """Ids in the order their labels arrive, and how many labels each row's prediction could see."""
    labelled, counts = (_by_period if config.protocol.entry.by_period else _by_batch)(config, data)
    if (weights := data.dataset.weights) is None:
        return labelled, counts
    do_count = weights[labelled] > 0
    return labelled[do_count], np.append(0, do_count.cumsum())[counts]


def _by_period(config: Config, data: RunData) -> tuple[np.ndarray, np.ndarray]:
    from ocljax.data.encode.label_history import first_counts

    dataset, feedback = data.dataset, _feedback(config, data)
    first, own = np.sort(dataset.split.initial), own_periods(dataset)
    later = feedback.history[feedback.revealed_offsets[1] :]
    counts = len(first) + feedback.revealed_offsets[own] - feedback.revealed_offsets[1]
    early = np.flatnonzero(own == 0)
    ages, moments = (None if x is None else x[early] for x in (dataset.ages, dataset.moments))
    counts[early] = first_counts(np.isin(early, first), ages, moments)
    return np.append(first, later), counts


def _feedback(config: Config, data: RunData) -> Feedback:
    """The protocol's own record of what it reveals, and when."""
    protocol = traced_config(config, data.dataset.classes).build(data.host.task)
    return protocol.prepare(seed_of(config.seed), data.padded)["feedback"]


def _by_batch(config: Config, data: RunData) -> tuple[np.ndarray, np.ndarray]:
    stream, size = data.host, config.batch_size
    delay = 0 if config.delay_column else config.protocol["label_delay"]
    arriving, offsets = arrivals(_feedback(config, data), stream, size)
    warmup, later = stream.train.rows(0), stream.train.rows(1, stream.train.count)
    rows = np.concatenate([warmup, later])

    def batches_before(rows: np.ndarray) -> np.ndarray:
        return np.maximum(np.arange(len(rows)) // size - delay, 0)

    # All warm-up labels are known when the stream begins. But warm-up rows see them with the
    # stream's delay, so that the initial model learns how useful a delayed label history is.
    known = stream.store.known[warmup]
    early = np.append(0, known.cumsum())[batches_before(warmup) * size]
    counts = np.append(early, known.sum() + offsets[batches_before(later)])
    # A held-out row gets the label history of the next training row. A row of the regression set is
    # trained on from the start, so its history must hold no label from the stream.
    places = np.minimum(rows.searchsorted(np.arange(len(data.dataset.y))), len(rows) - 1)
    protected = stream.regression.rows(0)
    places[protected] = np.minimum(places[protected], len(warmup))
    places[rows] = np.arange(len(rows))
    labelled, counts = np.concatenate([warmup[known], arriving]), counts[places]
    if (moments := data.dataset.moments) is not None:
        # Warm-up and held-out rows must not see labels with their own timestamp either.
        counts = np.minimum(counts, np.maximum.accumulate(moments[labelled]).searchsorted(moments))
    return labelled, counts
