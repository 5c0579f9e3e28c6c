"""A panel's series, such as a shop's sales of one product, and each one's recent labels."""

from collections.abc import Iterator

import numpy as np

_JUDGED_ROWS, _JUDGED_LABELS, _MOST_COLUMNS = 20_000, 4, 4
_WORTH_A_COLUMN = 0.95
_GUESSED_FROM, _GUESSED_IN_SERIES = (1, 10, 100, 1000), (1, 4, 16)


def series_numbers(codes: np.ndarray) -> np.ndarray:
    """A number for each row, which is equal for rows with the same codes."""
    numbers = np.zeros(len(codes), np.int64)
    for column in codes.T.astype(np.int64):
        numbers = np.unique(numbers * (column.max(initial=0) + 1) + column, return_inverse=True)[1]
    return numbers


class Earlier:
    """For each of some rows, the labelled rows of its series that had arrived before it.

    Args:
        series: Each row's number, and `labelled` those of the labelled rows as they arrive.
        counts: For each row, how many labels had arrived when it was predicted.
    """

    def __init__(self, series: np.ndarray, labelled: np.ndarray, counts: np.ndarray) -> None:
        # Sorted by series and then by arrival, each series' labels are one stretch.
        self._order, stride = np.argsort(labelled, kind="stable"), np.int64(len(labelled) + 1)
        keys, own = labelled[self._order] * stride + self._order, series * stride
        self._start, self._stop = keys.searchsorted(own), keys.searchsorted(own + counts)
        self.counts = (self._stop - self._start)[:, None]

    def sums(self, values: np.ndarray, *windows: int) -> list[np.ndarray]:
        """Over the last rows of each window's length. `values` is shaped `[labelled, columns]`."""
        sums = np.zeros((len(values) + 1, values.shape[1]))
        np.cumsum(values[self._order], 0, out=sums[1:])
        return [sums[self._stop] - sums[np.maximum(self._stop - n, self._start)] for n in windows]

    def means(self, values: np.ndarray, *windows: int) -> list[np.ndarray]:
        """Zero where there are no such rows."""
        each = zip(self.sums(values, *windows), windows, strict=True)
        return [sums / np.maximum(np.minimum(self.counts, n), 1) for sums, n in each]

    def last(self, values: np.ndarray, window: int) -> np.ndarray:
        """The values of the last rows, newest first and shaped `[rows, window]`, or NaN."""
        places = self._stop[:, None] - 1 - np.arange(window)
        padded = np.append(values[self._order], np.float32(np.nan))
        return padded[np.where(places >= self._start[:, None], places, -1)]


def find_series(
    codes: np.ndarray, labels: np.ndarray, counts: np.ndarray | None = None
) -> list[int]:
    """The columns whose codes, taken together, best predict a label from the last few like it.

    Args:
        codes: Of labelled rows in time order, shaped `[rows, columns]`.
        counts: For each, how many of the labels had arrived. By default all before it.
    """
    counts = np.arange(len(codes)) if counts is None else counts
    counts = np.maximum(counts - max(len(codes) - _JUDGED_ROWS, 0), 0)[-_JUDGED_ROWS:]
    codes, labels = codes[-_JUDGED_ROWS:], labels[-_JUDGED_ROWS:]
    usual = labels.mean(0) if len(codes) else 0

    def error(guesses: np.ndarray | float) -> float:
        # In the first half, many a series has had no label yet.
        return float(np.abs(labels - guesses)[len(codes) // 2 :].sum())

    def error_by(columns: list[int]) -> float:
        series = series_numbers(codes[:, columns])
        earlier = Earlier(series, series, counts)
        return error(np.where(earlier.counts, earlier.means(labels, _JUDGED_LABELS)[0], usual))

    chosen, least = list[int](), min(error(usual), error_by([]))
    while len(chosen) < min(codes.shape[1], _MOST_COLUMNS):
        others = [n for n in range(codes.shape[1]) if n not in chosen]
        found, column = min((error_by([*chosen, n]), n) for n in others)
        if not found < _WORTH_A_COLUMN * least:
            break
        chosen, least = [*chosen, column], found
    return sorted(chosen)


def guesses(
    codes: np.ndarray, y: np.ndarray, classes: int | None, labelled: np.ndarray, counts: np.ndarray
) -> Iterator[np.ndarray]:
    """Outputs for every row without a model: by the last labels of all rows, or of its series.

    They are logits, or values in the target's own units.

    Args:
        labelled: Row ids, in the order in which their labels arrive.
        counts: For each row, how many labels had arrived when it was predicted.
    """
    labels = y[labelled, None] if classes is None else y[labelled, None] == np.arange(classes)
    columns = find_series(codes[labelled], labels.astype(float))

    def means(series: np.ndarray, window: int, otherwise: np.ndarray | float) -> np.ndarray:
        earlier = Earlier(series, series[labelled], counts)
        (sums,), found = earlier.sums(labels, window), np.minimum(earlier.counts, window)
        if classes is None:
            return np.where(found > 0, sums / np.maximum(found, 1), otherwise)
        return (sums + otherwise) / (found + 1)

    everything = np.zeros(len(y), np.int64)
    each = [means(everything, window, 1 / classes if classes else 0) for window in _GUESSED_FROM]
    if columns:
        series = series_numbers(codes[:, columns])
        each += [means(series, window, each[-1]) for window in _GUESSED_IN_SERIES]
    return (guess if classes is None else np.log(guess) for guess in each)
