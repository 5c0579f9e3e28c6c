"""When each row's label arrives, from a column or a fixed delay."""

import numpy as np

from ocljax.core.errors import InputError
from ocljax.data.dataset import Dataset
from ocljax.streams.arrival import NEVER


def read_delays(dataset: Dataset, column: str) -> np.ndarray:
    """Read each row's label delay, in stream batches. Only labelled stream rows need one.

    All other rows get 0.
    """
    setting = f"protocol.label_delay names the column '{column}'"
    if dataset.column is None:
        raise InputError(f"{setting}, but this data source has no columns. Give a number.")
    try:
        cells = dataset.column(column)
    except InputError as error:
        raise InputError(f"protocol.label_delay is a number or a column. {error}") from None
    rows = np.concatenate(dataset.split.train[1:])
    rows = rows[~np.isnan(dataset.y[rows])]
    texts, index = np.unique(cells[rows], return_inverse=True)

    def batches(text: str) -> float:
        try:
            if (number := float(text)) >= 0:
                return number
        except ValueError:
            pass
        raise InputError(
            f"{setting}, which holds {f'{text!r}' if text else 'a blank'} in a row with a label. "
            "Each cell should be a number of stream batches, from 0."
        )

    delays = np.zeros(len(dataset.y))
    delays[rows] = np.array([batches(text) for text in texts], float)[index]
    return delays


def own_periods(dataset: Dataset) -> np.ndarray:
    """Each row's period. A row that is in none counts as period 0's."""
    own, split = np.zeros(len(dataset.y), np.int64), dataset.split
    for number, parts in enumerate(zip(split.train, split.heldout, strict=True)):
        own[np.concatenate(parts)] = number
    return own


def periods_due(dataset: Dataset, delay: int | str) -> np.ndarray:
    """For each row, the first period after which its label is known."""
    own = own_periods(dataset)
    if dataset.due is not None:
        due = dataset.due
    elif isinstance(delay, str):
        due = np.maximum(own, _periods_of_dates(dataset, delay, own))
    else:
        ages = 0 * own if dataset.ages is None else dataset.ages
        # The first model needs some labels, so those of the very first period are never late.
        is_first = (own == 0) & (ages == ages.max())
        due = np.where(is_first, 0, np.clip(own - ages + delay, 0, NEVER))
    return np.where(np.isnan(dataset.y), NEVER, due)


def _periods_of_dates(dataset: Dataset, column: str, own: np.ndarray) -> np.ndarray:
    from ocljax.data.read.times import as_dates, read_times, with_date_order  # They import pandas.

    setting, frame, encoder = (
        f"protocol.label_delay names '{column}'",
        dataset.frame,
        dataset.encoder,
    )
    times = (
        encoder and encoder.time and frame and read_times(frame, encoder.time, encoder.conventions)
    )
    if not (frame and encoder and times) or (times.values[1:] < times.values[:-1]).any():
        raise InputError(
            f"{setting}. Under pds that column has the date on which each label became known, so "
            "the rows must be in the order of a data.time. Set one, or give a number of periods."
        )
    name, is_labelled = frame.find(column, "protocol.label_delay"), ~np.isnan(dataset.y)
    conventions = with_date_order(frame, name, encoder.conventions, [])
    known, starts = read_times(frame, name, conventions).values, times.values
    if (blank := np.isnan(known) & is_labelled).any():
        problem = "is no date, though the row has a label. Give the date on which it became known."
        raise frame.refuse(name, int(blank.argmax()), problem)
    known = np.where(is_labelled, known, known[is_labelled.argmax()])
    if known.dtype.kind != starts.dtype.kind:
        dated, begun = (x if x.dtype.kind == "M" else as_dates(x) for x in (known, starts))
        if dated is None or begun is None:
            raise InputError(f"{setting}, which must hold times of the same kind as data.time.")
        known, starts = dated, begun
    if known.dtype.kind == "M" and (known == known.astype("M8[D]")).all():
        # A label that is dated by its day alone may have come at the day's end.
        known = known + np.timedelta64(1, "D") - np.timedelta64(1, "us")
    firsts = np.flatnonzero(np.diff(np.maximum.accumulate(own))) + 1
    return starts[firsts].searchsorted(known, "right")
