"""The blind baseline (Hammoud et al., 2023): guess from recent labels, never from the input."""

import numpy as np

from ocljax.core.task import Task

HISTORIES = (1, 10, 100, 1000)
_BLOCK_NUMBERS = 2**22


def blind_guesses(task: Task, labels: np.ndarray, available: np.ndarray, k: int) -> np.ndarray:
    """For each count n in `available`, guess the commonest of the last `k` labels in `labels[:n]`.

    A regression takes their mean. The lowest class wins a tie; with no labels the guess is 0.
    """
    if task.is_regression:
        sums = np.concatenate([[0], np.cumsum(labels, dtype=float)])
        first = np.maximum(available - k, 0)
        return (sums[available] - sums[first]) / np.maximum(available - first, 1)
    absent = task.outputs  # A class of its own for the time before the first label.
    windows = np.lib.stride_tricks.sliding_window_view(
        np.concatenate([np.full(k, absent), labels]), k
    )
    blocks = np.array_split(available, 1 + len(available) * (k + absent) // _BLOCK_NUMBERS)
    return np.concatenate([_commonest(windows[block], absent) for block in blocks])


def blind_outputs(task: Task, labels: np.ndarray, available: np.ndarray, k: int) -> np.ndarray:
    """Like `blind_guesses`, but gives log class counts as logits, smoothed by adding 1/classes."""
    first = np.maximum(available - k, 0)
    places = (np.flatnonzero(labels == c) for c in range(task.outputs))
    counts = [at.searchsorted(available) - at.searchsorted(first) for at in places]
    return np.log(np.stack(counts, -1) + 1 / task.outputs).astype(np.float32)


def _commonest(windows: np.ndarray, classes: int) -> np.ndarray:
    bins = windows + (classes + 1) * np.arange(len(windows))[:, None]
    counts = np.bincount(bins.ravel(), minlength=len(windows) * (classes + 1))
    return counts.reshape(-1, classes + 1)[:, :classes].argmax(1)
