"""A panel's series, such as a shop's sales of one product, and each one's recent labels."""

from collections.abc import Iterator

import numpy as np

_JUDGED_ROWS, _JUDGED_LABELS, _MOST_COLUMNS = 20_000, 4, 4
_WORTH_A_COLUMN = 0.95
_GUESSED_FROM, _GUESSED_IN_SERIES = (1, 10, 100, 1000), (1, 4, 16)


def series_numbers(codes: np.ndarray) -> np.ndarray:
    """Give each row a series id, which is equal for rows with the same category codes."""
    numbers = np.zeros(len(codes), np.int64)
    for column in codes.T.astype(np.int64):
        numbers = np.unique(numbers * (column.max(initial=0) + 1) + column, return_inverse=True)[1]
    return numbers


class Earlier:
    """An index of the labels in each row's series that had arrived before the row was predicted.

    Args:
        series: Each row's series id. `labelled` has those of the labelled rows, in arrival order.
        counts: For each row, how many labels had arrived when it was predicted.
    """

    def __init__(self, series: np.ndarray, labelled: np.ndarray, counts: np.ndarray) -> None:
        # Sorted by series and then by arrival, each series' labels are one stretch.
        self._order, stride = np.argsort(labelled, kind="stable"), np.int64(len(labelled) + 1)
        keys, own = labelled[self._order] * stride + self._order, series * stride
        self._start, self._stop = keys.searchsorted(own), keys.searchsorted(own + counts)
        self.counts = (self._stop - self._start)[:, None]

    def sums(self, values: np.ndarray, *windows: int) -> list[np.ndarray]:
        """Sum `values`, shaped `[labelled, columns]`, over each row's last labels, per window."""
        sums = np.zeros((len(values) + 1, values.shape[1]))
        np.cumsum(values[self._order], 0, out=sums[1:])
        return [sums[self._stop] - sums[np.maximum(self._stop - n, self._start)] for n in windows]

    def means(self, values: np.ndarray, *windows: int) -> list[np.ndarray]:
        """Like `sums`, but return means. A row with no earlier label gets zero."""
        each = zip(self.sums(values, *windows), windows, strict=True)
        return [sums / np.maximum(np.minimum(self.counts, n), 1) for sums, n in each]

    def last(self, values: np.ndarray, window: int) -> np.ndarray:
        """Return `values` at each row's last labels: `[rows, window]`, newest first, NaN-padded."""
        places = self._stop[:, None] - 1 - np.arange(window)
        padded = np.append(values[self._order], np.float32(np.nan))
        return padded[np.where(places >= self._start[:, None], places, -1)]


def find_series(
    codes: np.ndarray, labels: np.ndarray, counts: np.ndarray | None = None
) -> list[int]:
    """Greedily choose the categorical columns whose groups' recent labels best predict the next.

    Args:
        codes: The category codes of labelled rows in time order, shaped `[rows, columns]`.
        counts: For each row, how many labels had arrived. By default those of all earlier rows.
    """
    counts = np.arange(len(codes)) if counts is None else counts
    counts = np.maximum(counts - max(len(codes) - _JUDGED_ROWS, 0), 0)[-_JUDGED_ROWS:]
    codes, labels = codes[-_JUDGED_ROWS:], labels[-_JUDGED_ROWS:]
    usual = labels.mean(0) if len(codes) else 0

    def error(guesses: np.ndarray | float) -> float:
        # Score only the second half: in the first, many series have no label yet.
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
    """Yield baseline predictions for every row, from recent labels overall or in its series.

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
