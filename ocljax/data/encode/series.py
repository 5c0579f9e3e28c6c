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


def recent_sums(
    series: np.ndarray, labelled: np.ndarray, labels: np.ndarray, counts: np.ndarray, window: int
) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the sum of the last `window` labels of its series, and how many those are.

    Args:
        labelled: Row ids, in the order in which their labels arrive.
        labels: Theirs, shaped `[labelled, columns]`.
        counts: For each row, how many labels had arrived when it was predicted.
    """
    # Sorted by series and then by arrival, each series' labels are one stretch.
    order, stride = np.argsort(series[labelled], kind="stable"), np.int64(len(labelled) + 1)
    keys, own = series[labelled][order] * stride + order, series * stride
    stop = keys.searchsorted(own + counts)
    start = np.maximum(stop - window, keys.searchsorted(own))
    sums = np.concatenate([np.zeros((1, labels.shape[1])), labels[order].cumsum(0)])
    return sums[stop] - sums[start], (stop - start)[:, None]


def find_series(codes: np.ndarray, labels: np.ndarray) -> list[int]:
    """The columns whose codes, taken together, best predict a label from the last few like it.

    Args:
        codes: Of labelled rows in time order, shaped `[rows, columns]`.
    """
    codes, labels = codes[-_JUDGED_ROWS:], labels[-_JUDGED_ROWS:]
    rows = np.arange(len(codes))
    usual = labels.mean(0) if len(rows) else 0

    def error(columns: list[int]) -> float:
        series = series_numbers(codes[:, columns])
        sums, counts = recent_sums(series, rows, labels, rows, _JUDGED_LABELS)
        guesses = np.where(counts > 0, sums / np.maximum(counts, 1), usual)
        # In the first half, many a series has had no label yet.
        return float(np.abs(labels - guesses)[len(rows) // 2 :].sum())

    chosen, least = list[int](), float(np.abs(labels - usual)[len(rows) // 2 :].sum())
    while len(chosen) < min(codes.shape[1], _MOST_COLUMNS):
        others = [n for n in range(codes.shape[1]) if n not in chosen]
        found, column = min((error([*chosen, n]), n) for n in others)
        if not found < _WORTH_A_COLUMN * least:
            break
        chosen, least = [*chosen, column], found
    return sorted(chosen)


def guesses(
    codes: np.ndarray, y: np.ndarray, classes: int | None, labelled: np.ndarray, counts: np.ndarray
) -> Iterator[np.ndarray]:
    """Outputs for every row without a model: by the last labels of all rows, or of its series.

    They are logits, or values in the target's own units. See `recent_sums` for the arguments.
    """
    labels = y[labelled, None] if classes is None else y[labelled, None] == np.arange(classes)
    columns = find_series(codes[labelled], labels.astype(float))

    def means(series: np.ndarray, window: int, otherwise: np.ndarray | float) -> np.ndarray:
        sums, found = recent_sums(series, labelled, labels, counts, window)
        if classes is None:
            return np.where(found > 0, sums / np.maximum(found, 1), otherwise)
        return (sums + otherwise) / (found + 1)

    everything = np.zeros(len(y), np.int64)
    each = [means(everything, window, 1 / classes if classes else 0) for window in _GUESSED_FROM]
    if columns:
        series = series_numbers(codes[:, columns])
        each += [means(series, window, each[-1]) for window in _GUESSED_IN_SERIES]
    return (guess if classes is None else np.log(guess) for guess in each)
