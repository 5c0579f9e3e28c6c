"""A model's predictions for labelled rows, with their scores and standard errors."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ocljax.config.positive import metric_on
from ocljax.config.schema import Config
from ocljax.core.metrics import METRICS, Metric, RowWeights
from ocljax.core.task import Task
from ocljax.data.dataset import Dataset
from ocljax.data.selection import Selection
from ocljax.live.storage.network import Network, probabilities_of
from ocljax.live.storage.records import Mark
from ocljax.protocols.metrics import Scored, metrics_for

_RESAMPLES = 100


def gate_metric(config: Config, dataset: Dataset) -> Metric:
    """The gate's metric. A regression defaults to MAE, as Pearson r misses errors of scale."""
    if dataset.task.is_regression and not (config.metric and config.metric.function):
        return METRICS["mae"]
    return metric_on(config, dataset)[0]


def shortfall(metric: Metric, score: float, reference: float) -> float:
    """How much worse `score` is than `reference`."""
    return metric.sign * (reference - score)


@dataclass(frozen=True)
class Evidence:
    """Predictions with their labels. `logits` is `[rows, classes]`, or None in a regression."""

    predicted: np.ndarray
    actual: np.ndarray
    logits: np.ndarray | None
    task: Task
    metric: Metric
    weight: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.actual)

    @property
    def probabilities(self) -> np.ndarray | None:
        return None if self.logits is None else probabilities_of(self.logits)

    def take(self, rows: np.ndarray) -> "Evidence":
        logits, weight = (None if x is None else x[rows] for x in (self.logits, self.weight))
        return Evidence(
            self.predicted[rows], self.actual[rows], logits, self.task, self.metric, weight
        )

    @property
    def score(self) -> float | None:
        return self._value(self.metric)

    def scores(self) -> dict[str, float | None]:
        """The task's usual metrics and the gate's, or None where one is undefined."""
        usual = (METRICS[name] for name in metrics_for(self.task))
        return {str(metric): self._value(metric) for metric in (*usual, self.metric)}

    def resampled(self) -> np.ndarray:
        """Bootstrap scores, from a fixed seed so that two models on the same rows are paired."""
        random = np.random.default_rng(0)
        draws = (random.integers(len(self), size=len(self)) for _ in range(_RESAMPLES))
        return np.array([self.take(rows).score for rows in draws], float)

    def mark(self, version: int) -> Mark | None:
        """The score with its bootstrap standard error, which is at least one row's worth."""
        if (score := self.score) is None:
            return None
        one_row = (1 if self.metric.higher_is_better else abs(score)) / len(self)
        return Mark(version=version, score=score, noise=max(spread_of(self.resampled()), one_row))

    def errors(self) -> np.ndarray:
        """Each row's absolute error, or 1 where its class is wrong."""
        gaps = self.predicted - self.actual
        return np.abs(gaps) if self.task.is_regression else (gaps != 0).astype(float)

    def tamed(self, like: "Evidence") -> "Evidence":
        """A copy with regression errors clipped to the 90th percentile of `like`'s errors."""
        if not self.task.is_regression or not len(like):
            return self
        limit = np.quantile(like.errors(), 0.9)
        gaps = np.clip(self.actual - self.predicted, -limit, limit)
        return replace(self, actual=self.predicted + gaps)

    def edge(self) -> tuple[float, float]:
        """The model's gain over its score on shuffled labels, and that gain's standard error.

        A regression uses Pearson r, since labels in a new unit are still related to their rows.
        """
        if self.task.is_regression:
            p, a = (values - values.mean() for values in (self.predicted, self.actual))
            gains = p * a / (float(p.std()) * float(a.std()) or 1)
        else:
            by_chance = np.bincount(self.actual, minlength=self.task.outputs) / len(self)
            gains = 1 - self.errors() - by_chance[self.predicted]
        return float(gains.mean()), float(gains.std() / np.sqrt(len(self)))

    def disorder(self) -> tuple[float, float]:
        """The error rate, or one minus Spearman's correlation, and its standard error.

        Growth or a season changes the targets' level but not their ranks. Targets joined to the
        wrong rows raise this measure by about their share of the rows.
        """
        gaps = self.errors()
        if self.task.is_regression:
            p, a = (pd.Series(values).rank().to_numpy() for values in (self.predicted, self.actual))
            gaps = ((p - p.mean()) / (p.std() or 1) - (a - a.mean()) / (a.std() or 1)) ** 2 / 2
        return float(gaps.mean()), float(gaps.std() / np.sqrt(len(self)))

    def _value(self, metric: Metric) -> float | None:
        """The one place where the gate computes a metric."""
        rows = np.arange(len(self))
        scored = Scored(
            rows, self.predicted, self.actual, rows >= 0, self.task, self.logits, weight=self.weight
        )
        value = float(scored.score(metric))
        return value if np.isfinite(value) else None


def evidence_of(
    outputs: np.ndarray,
    ids: np.ndarray,
    y: np.ndarray,
    weights: RowWeights,
    task: Task,
    metric: Metric,
) -> Evidence:
    """Build `Evidence` for the rows `ids` from their logits, or values in the target's units."""
    weight = None if weights is None else weights[ids]
    if task.is_regression:
        return Evidence(outputs[:, 0], y[ids], None, task, metric, weight)
    return Evidence(outputs.argmax(-1), y[ids].astype(int), outputs, task, metric, weight)


def spread_of(resampled: np.ndarray) -> float:
    """The standard error from bootstrap scores, ignoring undefined ones."""
    defined = resampled[np.isfinite(resampled)]
    return float(defined.std()) if len(defined) else 0.0


class Scorer:
    """Scores a model on rows of a data set, caching outputs so that each row is predicted once."""

    def __init__(self, network: Network, dataset: Dataset) -> None:
        self.network, self.dataset = network, dataset
        self._metric = gate_metric(network.config, dataset)
        self._outputs: dict[int, np.ndarray] = {}

    def on(self, *parts: np.ndarray) -> Evidence:
        """The model's predictions for the labelled rows among the id arrays `parts`."""
        network, y, task = self.network, self.dataset.y, self.dataset.task
        ids = np.concatenate([np.zeros(0, int), *parts])
        ids = ids[~np.isnan(y[ids])]
        if fresh := [row for row in ids.tolist() if row not in self._outputs]:
            found = network.outputs(Selection(self.dataset.x, np.array(fresh)))
            self._outputs.update(zip(fresh, found, strict=True))
        outputs = np.array([self._outputs[row] for row in ids.tolist()], np.float32)
        outputs = outputs.reshape(len(ids), network.classes or 1)
        if task.is_regression:
            outputs = network.decide(outputs)[:, None]
        # Classes added after this model was trained get zero probability.
        newer = ((0, 0), (0, task.outputs - outputs.shape[1]))
        outputs = np.pad(outputs, newer, constant_values=-np.inf)
        return evidence_of(outputs, ids, y, self.dataset.weights, task, self._metric)
