"""What a metric needs and which way is better. It loads no JAX, so a report need not either."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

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
            numbers, in the order of `result.data["classes"]`. NaN means undefined.
        name: What results call it. By default the function's name.
        needs: With `probabilities`, `predicted` has a column for each class; or, if there are two
            classes, it is the probability of the second.
        task: The only task that it suits, if there is one.
    """

    function: Callable[[np.ndarray, np.ndarray], Any] | None
    name: str = ""
    needs: Literal["predictions", "probabilities"] = field(default="predictions", kw_only=True)
    higher_is_better: bool = field(default=True, kw_only=True)
    task: Literal["classification", "regression"] | None = field(default=None, kw_only=True)

    def __call__(self, actual: np.ndarray, predicted: np.ndarray) -> float:
        assert self.function
        return float(self.function(actual, predicted))

    def __str__(self) -> str:
        return self.name or getattr(self.function, "__name__", "metric")

    @property
    def sign(self) -> int:
        """A score times this is higher when it is better."""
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
    """A metric that only ranks the rows. It gets log-odds, since probabilities round to 1.

    Attributes:
        positive: The one class that it scores. By default the second of two, or each in turn.
    """

    positive: int | None = None

    def of_logits(self, actual: np.ndarray, logits: np.ndarray) -> float:
        odds = _log_odds(np.maximum(logits.astype(float), np.finfo(np.float32).min))
        if (positive := self.positive) is None and odds.shape[1] != 2:
            return self(actual, odds)
        positive = 1 if positive is None else positive
        return self((actual == positive).astype(int), odds[:, positive])


def _log_odds(logits: np.ndarray) -> np.ndarray:
    """Of each class against the rest."""
    if logits.shape[1] < 3:
        return logits - logits[:, ::-1]
    is_top = np.arange(logits.shape[1]) == logits.argmax(1)[:, None]
    below = logits - logits.max(1, keepdims=True)
    # The top class's rivals are summed without it, as subtracting it would leave only round-off.
    rivals = np.logaddexp.reduce(np.where(is_top, -np.inf, below), 1, keepdims=True)
    return below - np.where(is_top, rivals, np.log1p(np.exp(rivals) - np.exp(below) * ~is_top))


def _columns(probabilities: np.ndarray) -> np.ndarray:
    is_binary = probabilities.ndim == 1
    return np.stack([1 - probabilities, probabilities], 1) if is_binary else probabilities


def _over_classes(score: Callable[[np.ndarray, np.ndarray], float]) -> Callable[..., float]:
    """From a score of the true and false positives at each threshold: its mean over the classes
    that the rows hold, each against the rest."""

    def of_class(is_positive: np.ndarray, scores: np.ndarray) -> float:
        order = np.argsort(-scores)
        ends = np.append(np.flatnonzero(np.diff(scores[order])), len(order) - 1)
        hits = is_positive[order].cumsum()[ends]
        return score(np.append(0, hits), np.append(0, ends + 1 - hits))

    def metric(actual: np.ndarray, probabilities: np.ndarray) -> float:
        if len(classes := np.unique(actual)) < 2:
            return np.nan
        if probabilities.ndim == 1:
            return of_class(actual == 1, probabilities)
        return float(np.mean([of_class(actual == c, probabilities[:, c]) for c in classes]))

    return metric


@_over_classes
def _roc_auc(hits: np.ndarray, false_alarms: np.ndarray) -> float:
    return float(np.trapezoid(hits / hits[-1], false_alarms / false_alarms[-1]))


@_over_classes
def _average_precision(hits: np.ndarray, false_alarms: np.ndarray) -> float:
    return float(np.diff(hits) @ (hits[1:] / (hits + false_alarms)[1:]) / hits[-1])


def _log_loss(actual: np.ndarray, probabilities: np.ndarray) -> float:
    least = np.finfo(float).eps
    right = _columns(probabilities)[np.arange(len(actual)), actual]
    return -np.log(np.clip(right, least, 1 - least)).mean()


def _brier(actual: np.ndarray, probabilities: np.ndarray) -> float:
    if probabilities.ndim == 1:
        return ((probabilities - actual) ** 2).mean()
    return ((probabilities - (actual[:, None] == range(probabilities.shape[1]))) ** 2).sum(1).mean()


def _calibration_error(actual: np.ndarray, probabilities: np.ndarray) -> float:
    """Of the likeliest class, in bins of equal width (Guo et al., 2017)."""
    columns = _columns(probabilities)
    confidence = columns.max(1)
    bins = np.ceil(confidence * _CALIBRATION_BINS).astype(int)
    return abs(np.bincount(bins, (columns.argmax(1) == actual) - confidence)).sum() / len(actual)


def _r2(actual: np.ndarray, predicted: np.ndarray) -> float:
    return 1 - ((actual - predicted) ** 2).mean() / actual.var() if np.ptp(actual) else np.nan


def _loss(function: Callable[..., float], name: str) -> Metric:
    return Metric(
        function, name, needs="probabilities", higher_is_better=False, task="classification"
    )


# Those without a function are sums over rows, which `Scored` computes under a trace too.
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
