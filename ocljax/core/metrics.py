"""Metric definitions. This module does not import JAX, so that reports can do without it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np

RowWeights: TypeAlias = np.ndarray | None

_CALIBRATION_BINS = 15


@dataclass(frozen=True)
class Metric:
    """A score for a config's `metric`.

    >>> worst = Metric(lambda actual, predicted: abs(actual - predicted).max(), "worst_error",
    ...                higher_is_better=False, task="regression")
    >>> worst(np.array([1.0, 5.0]), np.array([2.0, 2.0]))
    3.0

    Attributes:
        function: `(actual, predicted) -> number`, of NumPy arrays, as in scikit-learn. Classes are
            numbers, in the order of `result.data["classes"]`. NaN means undefined. With
            `data.weight` it also gets `sample_weight`.
        name: What results call it. By default the function's name.
        needs: With `probabilities`, `predicted` has a column for each class; or, if there are two
            classes, it is the probability of the second.
        task: The only task that it suits, if there is one.
    """

    function: Callable[..., Any] | None
    name: str = ""
    needs: Literal["predictions", "probabilities"] = field(default="predictions", kw_only=True)
    higher_is_better: bool = field(default=True, kw_only=True)
    task: Literal["classification", "regression"] | None = field(default=None, kw_only=True)

    def __call__(
        self, actual: np.ndarray, predicted: np.ndarray, weights: RowWeights = None
    ) -> float:
        assert self.function
        weighted = {} if weights is None else {"sample_weight": weights}
        return float(self.function(actual, predicted, **weighted))

    def __str__(self) -> str:
        return self.name or getattr(self.function, "__name__", "metric")

    @property
    def sign(self) -> int:
        """1 or -1, so that a higher `sign * score` is always better."""
        return 1 if self.higher_is_better else -1

    @property
    def needs_probabilities(self) -> bool:
        return self.needs == "probabilities"

    def suits(self, is_regression: bool) -> bool:
        if is_regression:
            return self.task != "classification" and not self.needs_probabilities
        return self.task != "regression"


@dataclass(frozen=True)
class Ranking(Metric):
    """A metric of how the rows are ranked. It gets log-odds, as probabilities can round to 1.

    Attributes:
        positive: The one class that it scores. By default the second of two, or each in turn.
    """

    positive: int | None = None

    def of_logits(
        self, actual: np.ndarray, logits: np.ndarray, weights: RowWeights = None
    ) -> float:
        odds = _log_odds(np.maximum(logits.astype(float), np.finfo(np.float32).min))
        if (positive := self.positive) is None and odds.shape[1] != 2:
            return self(actual, odds, weights)
        positive = 1 if positive is None else positive
        return self((actual == positive).astype(int), odds[:, positive], weights)


def _log_odds(logits: np.ndarray) -> np.ndarray:
    """The one-vs-rest log-odds of each class."""
    if logits.shape[1] < 3:
        return logits - logits[:, ::-1]
    is_top = np.arange(logits.shape[1]) == logits.argmax(1)[:, None]
    below = logits - logits.max(1, keepdims=True)
    # Sum the other classes directly: subtracting the top one from the total leaves only round-off.
    rivals = np.logaddexp.reduce(np.where(is_top, -np.inf, below), 1, keepdims=True)
    return below - np.where(is_top, rivals, np.log1p(np.exp(rivals) - np.exp(below) * ~is_top))


def _columns(probabilities: np.ndarray) -> np.ndarray:
    is_binary = probabilities.ndim == 1
    return np.stack([1 - probabilities, probabilities], 1) if is_binary else probabilities


def _over_classes(score: Callable[[np.ndarray, np.ndarray], float]) -> Callable[..., float]:
    """Make a metric from `score(true positives, false positives)`, counted at each threshold.

    The metric is the one-vs-rest mean over the classes that occur in the rows.
    """

    def of_class(is_positive: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> float:
        order = np.argsort(-scores)
        ends = np.append(np.flatnonzero(np.diff(scores[order])), len(order) - 1)
        counts = ((weights * rows)[order].cumsum()[ends] for rows in (is_positive, ~is_positive))
        return score(*(np.append(0, count) for count in counts))

    def metric(actual: np.ndarray, shares: np.ndarray, sample_weight: RowWeights = None) -> float:
        if len(classes := np.unique(actual)) < 2:
            return np.nan
        weights = np.ones(len(actual)) if sample_weight is None else sample_weight
        if shares.ndim == 1:
            return of_class(actual == 1, shares, weights)
        return float(np.mean([of_class(actual == c, shares[:, c], weights) for c in classes]))

    return metric


@_over_classes
def _roc_auc(hits: np.ndarray, false_alarms: np.ndarray) -> float:
    return float(np.trapezoid(hits / hits[-1], false_alarms / false_alarms[-1]))


@_over_classes
def _average_precision(hits: np.ndarray, false_alarms: np.ndarray) -> float:
    return float(np.diff(hits) @ (hits[1:] / (hits + false_alarms)[1:]) / hits[-1])


def _log_loss(actual: np.ndarray, shares: np.ndarray, sample_weight: RowWeights = None) -> float:
    least = np.finfo(float).eps
    right = _columns(shares)[np.arange(len(actual)), actual]
    return -np.average(np.log(np.clip(right, least, 1 - least)), weights=sample_weight)


def _brier(actual: np.ndarray, shares: np.ndarray, sample_weight: RowWeights = None) -> float:
    truth = actual if shares.ndim == 1 else actual[:, None] == range(shares.shape[1])
    return np.average(
        ((shares - truth) ** 2).reshape(len(actual), -1).sum(1), weights=sample_weight
    )


def _calibration_error(
    actual: np.ndarray, shares: np.ndarray, sample_weight: RowWeights = None
) -> float:
    """Expected calibration error of the top class, in bins of equal width (Guo et al., 2017)."""
    columns, weights = (
        _columns(shares),
        np.ones(len(actual)) if sample_weight is None else sample_weight,
    )
    confidence = columns.max(1)
    bins = np.ceil(confidence * _CALIBRATION_BINS).astype(int)
    gaps = (columns.argmax(1) == actual) - confidence
    return abs(np.bincount(bins, weights * gaps)).sum() / weights.sum()


def _r2(actual: np.ndarray, predicted: np.ndarray, sample_weight: RowWeights = None) -> float:
    guesses = predicted, np.average(actual, weights=sample_weight)
    error, variance = (np.average((actual - each) ** 2, weights=sample_weight) for each in guesses)
    return 1 - error / variance if np.ptp(actual) else np.nan


def _loss(function: Callable[..., float], name: str) -> Metric:
    return Metric(
        function, name, needs="probabilities", higher_is_better=False, task="classification"
    )


# Metrics without a function are built from sums over rows, so `Scored` can compute them under jit.
METRICS = {
    metric.name: metric
    for metric in (
        Metric(None, "accuracy", task="classification"),
        Metric(None, "balanced_accuracy", task="classification"),
        Metric(None, "macro_f1", task="classification"),
        Ranking(_roc_auc, "roc_auc", needs="probabilities", task="classification"),
        Ranking(
            _average_precision, "average_precision", needs="probabilities", task="classification"
        ),
        _loss(_log_loss, "log_loss"),
        _loss(_brier, "brier"),
        _loss(_calibration_error, "ece"),
        Metric(None, "pearson", task="regression"),
        Metric(None, "mae", higher_is_better=False, task="regression"),
        Metric(None, "rmse", higher_is_better=False, task="regression"),
        Metric(_r2, "r2", task="regression"),
    )
}
LOWER_IS_BETTER = tuple(name for name, metric in METRICS.items() if not metric.higher_is_better)
