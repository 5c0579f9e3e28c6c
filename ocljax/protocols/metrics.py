"""Scores of predictions, in JAX under a trace and in float64 NumPy on the host."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ocljax.core.errors import unknown
from ocljax.core.task import Task

CLASSIFICATION = ("accuracy", "balanced_accuracy", "macro_f1")
REGRESSION = ("pearson", "mae", "rmse")
LOWER_IS_BETTER = ("mae", "rmse")


def metrics_for(task: Task) -> tuple[str, ...]:
    """The metrics that suit a task. The first is the default."""
    return REGRESSION if task.is_regression else CLASSIFICATION


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scored:
    """Predictions beside the truth, in the target's own units, with rows on the last axis.

    Attributes:
        ids: Row numbers, or -1 for padding.
        mask: The rows that count: neither padding nor without a target.
    """

    ids: Any
    predicted: Any
    actual: Any
    mask: Any
    task: Task = field(metadata={"static": True})

    def score(self, metric: str | None = None) -> Any:
        """The metric over the last axis; NaN where it is undefined, as with no rows.

        A classification has `accuracy` (the default), `balanced_accuracy` and `macro_f1`. A
        regression has `pearson` (the default), `mae` and `rmse`.
        """
        metric = metric or metrics_for(self.task)[0]
        if metric not in metrics_for(self.task):
            raise unknown("metric for this task", metric, metrics_for(self.task))
        xp: Any = np if isinstance(self.predicted, np.ndarray) else jnp
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            if self.task.is_regression:
                return self._regression_score(xp, metric)
            return self._classification_score(xp, metric)

    def _mean(self, xp: Any, values: Any) -> Any:
        return xp.where(self.mask, values, 0).sum(-1) / self.mask.sum(-1)

    def _regression_score(self, xp: Any, metric: str) -> Any:
        predicted, actual = self.predicted.astype(float), self.actual.astype(float)
        if metric == "mae":
            return self._mean(xp, abs(predicted - actual))
        if metric == "rmse":
            return xp.sqrt(self._mean(xp, (predicted - actual) ** 2))

        def centred(values: Any) -> Any:
            # Subtracting one of the values first makes a constant exactly zero.
            values = values - values.max(-1, where=self.mask, initial=-np.inf, keepdims=True)
            return values - self._mean(xp, values)[..., None]

        p, a = centred(predicted), centred(actual)
        spread = xp.sqrt(self._mean(xp, p * p)) * xp.sqrt(self._mean(xp, a * a))
        return xp.clip(self._mean(xp, p * a) / spread, -1, 1)

    def _classification_score(self, xp: Any, metric: str) -> Any:
        right = self.predicted == self.actual
        if metric == "accuracy":
            return self._mean(xp, right)
        hits = self._per_class(xp, self.actual, self.mask & right)
        actual = self._per_class(xp, self.actual, self.mask)
        if metric == "balanced_accuracy":
            per_class = hits / actual
        else:
            per_class = 2 * hits / (actual + self._per_class(xp, self.predicted, self.mask))
        return xp.nansum(per_class, -1) / (~xp.isnan(per_class)).sum(-1)

    def _per_class(self, xp: Any, labels: Any, counted: Any) -> Any:
        leading, classes = labels.shape[:-1], self.task.outputs
        groups = int(np.prod(leading))
        bins = (xp.arange(groups).reshape(*leading, 1) * classes + labels).ravel()
        length = {"minlength" if xp is np else "length": groups * classes}
        return xp.bincount(bins, counted.ravel() * 1, **length).reshape(*leading, classes)
