"""Intervals for a regression, by adaptive conformal inference (Gibbs and Candès, 2021).

An interval's radius is a quantile of the recent online errors. The quantile level rises when
coverage is too low and falls when it is too high, so that coverage stays on target under drift.
"""

from typing import NamedTuple

import numpy as np

_WINDOW, _MOST_ROWS, _FEWEST_ERRORS = 1000, 5000, 30
_STEP_A_ROW, _LONGEST_STEP = 0.005, 0.5
_BEYOND = 10  # Each point of a quantile above 1 adds a tenth to the largest error.


class Band(NamedTuple):
    """Recent predictions and their errors, in the target's own units.

    Attributes:
        quantile: The current quantile level. It may exceed 1.
        guessed: How many of `errors` are placeholders, kept until there are enough online errors.
        is_unsigned: Whether all targets so far have been non-negative.
    """

    predicted: np.ndarray
    errors: np.ndarray
    coverage: float
    quantile: float
    guessed: int
    is_unsigned: bool

    @classmethod
    def first(cls, y: np.ndarray, coverage: float) -> "Band":
        """The starting band, which assumes the errors of always predicting the median of `y`."""
        y = y if len(y) else np.zeros(1)
        errors = np.quantile(np.abs(y - np.median(y)), np.linspace(0, 1, _FEWEST_ERRORS))
        return cls(0 * errors, errors, coverage, coverage, len(errors), bool(y.min() >= 0))

    def around(self, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each prediction's `low` and `high`. If errors grow with its size, so does the width."""
        sizes, errors, count = np.abs(self.predicted), self.errors, len(self.errors)
        # A line through the medians of the smaller and of the larger predictions.
        halves = np.array_split(np.argsort(sizes, kind="stable"), 2)
        (x0, e0), (x1, e1) = ((_median(sizes[half]), _median(errors[half])) for half in halves)
        slope = np.clip((e1 - e0) / (x1 - x0), 0, e1 / x1) if x1 > x0 else 0
        least = max(e0 - slope * x0, e0 / 4) or errors.mean() or 1
        scores = np.sort(errors / (least + slope * sizes))
        place = np.clip(np.ceil(self.quantile * (count + 1)), 1, count)
        score = scores[int(place) - 1] * (1 + _BEYOND * max(self.quantile - 1, 0))
        half = score * (least + slope * np.abs(predicted))
        lowest = np.minimum(predicted, 0) if self.is_unsigned else -np.inf
        return np.maximum(predicted - half, lowest), predicted + half

    def after(self, predicted: np.ndarray, actual: np.ndarray) -> "Band":
        """The band updated with these predictions and their newly arrived labels."""
        if not (count := len(actual)):
            return self
        quantile, guessed = self.quantile, self.guessed
        if not guessed:
            low, high = self.around(predicted)
            covered = np.mean((low <= actual) & (actual <= high))
            step = min(_STEP_A_ROW * count, _LONGEST_STEP)
            quantile = max(quantile + step * (self.coverage - covered), self.coverage / 2)
        is_enough = len(self.errors) - guessed + count >= _FEWEST_ERRORS
        kept = slice(guessed * is_enough, None)
        new = slice(None, None, 1 + count // _MOST_ROWS)
        pairs = (self.predicted, predicted), (self.errors, np.abs(actual - predicted))
        window = max(_WINDOW, len(actual[new]))
        recent, errors = (np.append(old[kept], more[new])[-window:] for old, more in pairs)
        is_unsigned = bool(self.is_unsigned and actual.min() >= 0)
        return Band(recent, errors, self.coverage, quantile, guessed * (not is_enough), is_unsigned)


def online_intervals(
    predicted: np.ndarray, y: np.ndarray, labelled: np.ndarray, counts: np.ndarray, coverage: float
) -> np.ndarray:
    """Each row's `low` and `high`, shaped `[2, rows]`, from the labels that had arrived before it.

    Args:
        predicted: NaN for a row that was not predicted online.
        labelled: Row ids, in the order in which their labels arrive.
        counts: For each row, how many of `labelled` had arrived when it was predicted.
    """
    bounds, ids = np.full((2, len(y)), np.nan), np.flatnonzero(~np.isnan(predicted))
    ids = ids[np.argsort(counts[ids], kind="stable")]
    known, starts = np.unique(counts[ids], return_index=True)
    if not len(ids):
        return bounds
    band = Band.first(y[labelled[: known[0]]], coverage)
    for before, now, rows in zip(
        [known[0], *known], known, np.split(ids, starts[1:]), strict=False
    ):
        arrived = labelled[before:now][~np.isnan(predicted[labelled[before:now]])]
        band = band.after(predicted[arrived], y[arrived])
        bounds[:, rows] = band.around(predicted[rows])
    return bounds


def _median(values: np.ndarray) -> float:
    return np.partition(values, len(values) // 2)[len(values) // 2]
