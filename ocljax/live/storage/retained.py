"""The stored rows that one update can draw on, as a stream whose last period is the newest."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ocljax.config.methods import build_method
from ocljax.config.schema import Config
from ocljax.data.dataset import Dataset
from ocljax.data.encode.label_history import Beside
from ocljax.data.selection import Selection
from ocljax.live.storage.batches import (
    labelled_rows,
    read_inputs,
    read_late,
    targets_of,
    weights_of,
)
from ocljax.live.storage.folder import StateFolder
from ocljax.live.storage.network import BACKBONE
from ocljax.live.storage.records import Version
from ocljax.storage.cache import fingerprint_of
from ocljax.streams.arrival import NEVER, PATIENCE, by_period, released, settled
from ocljax.streams.split import Split

_OLD_BATCHES = 32


@dataclass(frozen=True)
class Retained:
    """A version's rows as a data set, whose encoder includes their new categories and classes.

    Attributes:
        dataset: A label is in the period in which it is learned from, which may be later than its
            row's own. `split.heldout` has the held-out rows by that period too.
        rows: For each of its rows, the `batch`, `row` and `part`, and the batch that is the
            `source` of its label.
        own: For each of its rows, the period in which the row itself came.
    """

    dataset: Dataset
    rows: pd.DataFrame
    own: np.ndarray

    def as_they_came(self) -> Dataset:
        """The data set, with older rows that a period learns from moved to `split.late`."""
        split = self.dataset.split
        late = [ids[self.own[ids] != period] for period, ids in enumerate(split.train)]
        own = [ids[self.own[ids] == period] for period, ids in enumerate(split.train)]
        return replace(self.dataset, split=replace(split, train=own, late=late))

    def labelled_by(self, batches: Sequence[int], part: str | None = None) -> np.ndarray:
        """The rows that got their labels from those batches."""
        found = self.rows["source"].isin(batches) & ~np.isnan(self.dataset.y)
        return np.flatnonzero(found & (self.rows["part"] == part) if part else found)


def retained(
    folder: StateFolder, version: Version, config: Config, first: int | None = None
) -> Retained:
    """Load the rows for training from period `first` on, or only for scoring if `first` is None.

    So that the cost does not grow with the model's age, periods that have left the window are
    empty, or a new sample of them is kept for a method that replays all history. A method that
    remembers rows by their ids needs them all. Period 0 stays, for the regression set.
    """
    count, window = len(version.periods), config.protocol["window"]
    method, random = build_method(config.method), np.random.default_rng(count)
    oldest = max((count if first is None else first) - window, 0)
    reach = max(oldest - window - PATIENCE, 1)
    old = np.arange(1, reach)
    if first is not None and (config.protocol["memory"] or method.has_row_ids):
        oldest, sampled = 0, old
    elif first is not None and "past" in method.pools:
        # Sample one period from each stretch of the past, so that every season is represented.
        stretches = np.array_split(old, _OLD_BATCHES)
        oldest, sampled = 0, np.array([random.choice(part) for part in stretches if len(part)], int)
    else:
        sampled = old[:0]
    wanted = {version.periods[period] for period in (0, *sampled, *range(reach, count))}
    for batch, period in version.late_periods.items():
        if period >= reach and len(sampled) < len(old):
            wanted.update(read_late(folder, batch)["batch"])
    period_of = {batch: period for period, batch in enumerate(version.periods) if batch in wanted}
    rows = labelled_rows(folder, list(period_of), version.labels)
    y, encoder = targets_of(rows["label"].to_numpy(), version.encoder)

    own, parts = rows["batch"].map(period_of).to_numpy(), rows["part"].to_numpy()
    arrived = rows["source"].map(version.late_periods).fillna(0).to_numpy(int)
    due = np.where(np.isnan(y), NEVER, np.maximum(own, arrived))
    taught = settled(own, due, min(filter(None, version.late_periods.values()), default=NEVER))
    is_held = parts == "heldout"
    # An unlabelled row stays in its own period, except in period 0, which has no unlabelled rows.
    periods = np.where(np.isnan(y) & ~is_held & (own > 0), own, taught)
    periods[is_held] = released(taught[is_held], window)
    is_protected = np.isin(parts, ("regression_train", "regression_test"))

    is_late = rows["source"].to_numpy() != rows["batch"].to_numpy()
    is_recent = (
        (own >= oldest) | ((periods >= oldest) & ~np.isnan(y)) | (is_late & (arrived >= oldest))
    )
    kept = np.flatnonzero(is_recent | (own == 0))
    x, encoder = read_inputs(folder, list(period_of), encoder)
    if len(kept) < len(rows):
        x = x.take(kept) if isinstance(x, Beside) else Selection(x, kept)
    rows = rows.iloc[kept].reset_index(drop=True)
    y, parts, periods, taught = y[kept], parts[kept], periods[kept], taught[kept]
    is_drawn = (periods >= oldest) | (periods == 0)
    if 0 < len(sampled) < len(old):  # Subsample period 0 at the same rate as the old periods.
        is_drawn &= (
            (periods > 0)
            | (np.arange(len(y)) == periods.argmin())
            | (random.random(len(y)) < len(sampled) / len(old))
        )
    train = np.flatnonzero(~is_protected[kept] & is_drawn)
    held = np.flatnonzero((parts == "heldout") & (periods > 0))
    protected, tested = (
        np.flatnonzero(parts == f"regression_{half}") for half in ("train", "test")
    )
    # A stream needs a period after period 0.
    trained, heldout = (
        by_period(ids, of[ids], max(count, 2)) for ids, of in ((train, periods), (held, taught))
    )
    dataset = Dataset(
        x=x,
        y=y,
        weights=weights_of(rows),
        history=encoder.history,
        is_complete=True,
        scaling=encoder.history.scaling if encoder.history else None,
        split=Split(trained, heldout, protected, tested),
        classes=encoder.target.classes,
        # A frozen backbone's features are a table to the head that is trained on them.
        inputs="table" if BACKBONE in folder else encoder.inputs.kind,
        fingerprint=fingerprint_of(*sorted(folder.state.files.values())),
        encoder=encoder,
    )
    return Retained(dataset, rows, own[kept])
