"""Scores of predictions, in JAX under a trace and in float64 NumPy on the host."""

import dataclasses
import math
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ocljax.core.errors import InputError, unknown
from ocljax.core.metrics import METRICS, Metric, Ranking
from ocljax.core.rows import namespace
from ocljax.core.task import Task

_RESCORED_ROWS = 200_000


def metrics_for(task: Task) -> tuple[str, ...]:
    """The metrics that suit a task and are sums over its predictions. The first is the default."""
    summed = (metric for metric in METRICS.values() if not metric.function)
    return tuple(metric.name for metric in summed if metric.suits(task.is_regression))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scored:
    """Predictions beside the truth, in the target's own units, with rows on the last axis.

    Attributes:
        ids: Row numbers, or -1 for padding.
        mask: The rows that count: neither padding nor without a target.
        outputs: A classifier's logits, with classes on one more axis.
        loss: The task's loss, without class weights. NaN where the outputs are not numbers.
        period: The period that each row comes from.
        diverged: Whether the run had diverged by the end of the step.
        weight: Each row's sample weight, if the data has weights.
    """

    ids: Any
    predicted: Any
    actual: Any
    mask: Any
    task: Task = field(metadata={"static": True})
    outputs: Any = None
    loss: Any = None
    period: Any = None
    diverged: Any = None
    weight: Any = None

    def weighted(self, terms: Any, where: Any = True) -> Any:
        """Each row's term times its weight, and zero in rows that do not count."""
        terms = namespace(self.mask, terms).where(self.mask & where, terms, 0)
        return terms if self.weight is None else terms * self.weight

    @property
    def probabilities(self) -> np.ndarray:
        outputs = np.asarray(self.outputs, float)
        odds = np.exp(outputs - outputs.max(-1, keepdims=True))
        return odds / odds.sum(-1, keepdims=True)

    def take(self, rows: Any) -> "Scored":
        """Index every array by `rows` along its first axis."""
        return jax.tree.map(itemgetter(rows), self)

    def flattened(self) -> "Scored":
        """Merge the step and row axes into one axis of rows, keeping any leading axes."""
        kept, axes = self.ids.shape[:-2], self.ids.ndim
        rows = math.prod(self.ids.shape[-2:])
        return jax.tree.map(lambda x: x.reshape(*kept, rows, *x.shape[axes:]), self)

    def score(self, metric: Metric | str | None = None) -> Any:
        """The metric over the last axis; NaN where it is undefined, as with no rows or NaN outputs.

        A classification has `accuracy` (the default), `balanced_accuracy` and `macro_f1`. A
        regression has `pearson` (the default), `mae` and `rmse`. Other metrics cannot be traced.
        """
        metric = metric or metrics_for(self.task)[0]
        found = METRICS.get(metric) if isinstance(metric, str) else metric
        lacks_outputs = found and found.needs_probabilities and self.outputs is None
        if not found or lacks_outputs or not found.suits(self.task.is_regression):
            raise unknown("metric for these predictions", metric, metrics_for(self.task))
        xp: Any = np if isinstance(self.predicted, np.ndarray) else jnp
        if found.function and isinstance(self.predicted, jax.core.Tracer):
            raise InputError(
                f"{found} is computed on the host, and these predictions are traced. Return the "
                f"history and score that, or use one of: {', '.join(metrics_for(self.task))}."
            )
        with np.errstate(all="ignore"):
            if found.function:
                score = jax.device_get(self)._apply(found)
            else:
                score = _from_sums(xp, found.name, _sums(xp, found.name, self, axis=-1))
        if self.loss is None:
            return score
        return xp.where((self.mask & xp.isnan(self.loss)).any(-1), np.nan, score)

    def _apply(self, metric: Metric) -> Any:
        if self.mask.ndim > 1:
            each = dataclasses.replace(self, ids=np.broadcast_to(self.ids, self.mask.shape))
            return np.array([each.take(i)._apply(metric) for i in range(len(self.mask))])
        rows = self.take(self.weighted(1) > 0)
        weights = None if rows.weight is None else rows.weight.astype(float)
        with np.errstate(all="ignore"):
            given = rows.probabilities if metric.needs_probabilities else rows.predicted
            if not (len(given) and np.isfinite(given).all()):
                return np.nan
            if isinstance(metric, Ranking):
                return metric.of_logits(rows.actual, rows.outputs, weights)
            try:
                return metric(
                    rows.actual, given[:, 1] if given.shape[1:] == (2,) else given, weights
                )
            except ValueError:  # scikit-learn raises this when a class is absent.
                return np.nan

    def standard_error(
        self, metric: Metric | str, random: np.random.Generator, resamples: int
    ) -> float:
        """The bootstrap standard error of the score, for host arrays with one axis of rows."""
        draws = (random.integers(len(self.ids), size=len(self.ids)) for _ in range(resamples))
        scores = np.array([self.take(rows).score(metric) for rows in draws])
        return (
            float(np.std(scores, where=np.isfinite(scores)))
            if np.isfinite(scores).any()
            else np.nan
        )


def window_scores(windows: Scored, metric: Metric) -> tuple[np.ndarray, np.ndarray]:
    """Each window's score, and the running score up to its end, for host arrays `[windows, rows]`.

    A metric that is not built from sums must rescore all rows for each running score, so some of
    those are skipped and left NaN.
    """
    count, width = windows.mask.shape
    if metric.function:
        rows = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), windows)
        running, every = (
            np.full(count, np.nan),
            min(count * count * width // _RESCORED_ROWS + 1, 20),
        )
        for last in range(count - 1, -1, -every):
            running[last] = rows.take(slice((last + 1) * width)).score(metric)
        return windows.score(metric), running
    with np.errstate(all="ignore"):
        name, sums = metric.name, _sums(np, metric.name, windows, axis=None)
        # A window's own correlation is centred on itself, so that a constant one is undefined.
        own = _sums(np, name, windows, axis=-1) if name == "pearson" else sums
        return _from_sums(np, name, own), _from_sums(np, name, [s.cumsum(0) for s in sums])


def matrix_metrics(matrix: np.ndarray) -> dict[str, float]:
    """Summarise `matrix[i][j]`: the accuracy on task j's test rows after training on task i.

    >>> matrix_metrics(np.array([[1, 0], [0.5, 0.75]]))["forgetting"]
    0.5
    """
    seen = np.tri(len(matrix), dtype=bool)
    return {
        "final_accuracy": float(matrix[-1].mean()),
        "forgetting": float((matrix[:-1].max(0) - matrix[-1])[:-1].mean()),
        "anytime_accuracy": float(matrix.mean(1, where=seen).mean()),
        "worst_case_accuracy": float(matrix.min(0, where=seen, initial=1).mean()),
    }


def _sums(xp: Any, metric: str, scored: Scored, axis: int | None) -> list[Any]:
    """The metric's sufficient statistics: sums over the last axis, which add up across windows."""
    mask, predicted, actual = scored.mask, scored.predicted, scored.actual
    each = scored.weighted(1)
    if metric in ("balanced_accuracy", "macro_f1"):
        counted = (
            (actual, scored.weighted(1, predicted == actual)),
            (actual, each),
            (predicted, each),
        )
        return [_per_class(xp, *pair, scored.task.outputs) for pair in counted]
    if metric == "accuracy":
        return [each.sum(-1), scored.weighted(1, predicted == actual).sum(-1)]

    def centred(values: Any) -> Any:
        # Subtracting one of the values first makes a constant exactly zero.
        values = values - values.max(axis, where=mask, initial=-np.inf, keepdims=True)
        return values - values.sum(axis, where=mask, keepdims=True) / mask.sum(axis, keepdims=True)

    predicted, actual = predicted.astype(float), actual.astype(float)
    if metric == "pearson":
        p, a = centred(predicted), centred(actual)
        terms = [p, a, p * p, a * a, p * a]
    else:
        terms = [abs(predicted - actual) ** (1 if metric == "mae" else 2)]
    return [each.sum(-1), *(scored.weighted(term).sum(-1) for term in terms)]


def _from_sums(xp: Any, metric: str, sums: list[Any]) -> Any:
    if metric in ("balanced_accuracy", "macro_f1"):
        hits, actual, predicted = sums
        per_class = 2 * hits / (actual + predicted) if metric == "macro_f1" else hits / actual
        return xp.nansum(per_class, -1) / (~xp.isnan(per_class)).sum(-1)
    means = [total / sums[0] for total in sums[1:]]
    if metric != "pearson":
        return xp.sqrt(means[0]) if metric == "rmse" else means[0]
    p, a, pp, aa, pa = means
    varies = (pp - p * p > 1e-12 * pp) & (aa - a * a > 1e-12 * aa)
    r = (pa - p * a) / xp.sqrt(pp - p * p) / xp.sqrt(aa - a * a)
    return xp.where(varies, xp.clip(r, -1, 1), np.nan)


def _per_class(xp: Any, labels: Any, counted: Any, classes: int) -> Any:
    leading = labels.shape[:-1]
    groups = int(np.prod(leading))
    bins = (xp.arange(groups).reshape(*leading, 1) * classes + labels).ravel()
    length = {"minlength" if xp is np else "length": groups * classes}
    return xp.bincount(bins, counted.ravel(), **length).reshape(*leading, classes)
