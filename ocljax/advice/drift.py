"""Whether the periods differ by more than chance."""

from collections.abc import Callable

import numpy as np
from scipy.stats import rankdata

from ocljax.core.host_rows import HostRows
from ocljax.protocols.metrics import Scored

_SHUFFLES, _MOST_ROWS, _MOST_CLASSES = 999, 50_000, 8
_MOST_LINKED_ROWS, _MOST_INPUTS = 5000, 64


def chance_of_no_drift(periods: list[Scored], x: HostRows | None = None) -> float:
    """The p-value of a permutation test on the targets and one fixed model's errors.

    Without drift any row could have come in any period, so the periods' means would differ no
    more than they do after a shuffle. The errors of a model that has learned nothing do not
    reveal concept drift, so with a table `x` each input's covariance with the target is tested too.
    """
    random, known = np.random.default_rng(0), [rows.take(rows.mask) for rows in periods]
    period = np.repeat(np.arange(len(known)), [len(rows.ids) for rows in known])
    kept = np.sort(random.permutation(len(period))[:_MOST_ROWS])
    ids, actual, predicted = (
        np.concatenate([getattr(rows, name) for rows in known])[kept]
        for name in ("ids", "actual", "predicted")
    )
    if periods[0].task.is_regression:
        columns = rankdata([actual, predicted - actual, abs(predicted - actual)], axis=1)
    else:
        commonest = np.argsort(-np.bincount(actual))[:_MOST_CLASSES, None]
        columns = np.vstack([actual == commonest, predicted != actual]).astype(float)
    chance = _chance(columns, period[kept], np.sum, random)
    if x is None:
        return chance
    few = np.sort(random.permutation(len(kept))[:_MOST_LINKED_ROWS])
    inputs, target = (
        rankdata(x[ids[few]].reshape(len(few), -1).T[:_MOST_INPUTS], axis=1),
        columns[0, few],
    )
    links = (inputs - inputs.mean(1, keepdims=True)) * (target - target.mean())
    # Double the smaller p-value, since there are two tests (Bonferroni).
    return min(2 * chance, 2 * _chance(links, period[kept][few], np.max, random), 1)


def _chance(
    columns: np.ndarray, period: np.ndarray, over_columns: Callable, random: np.random.Generator
) -> float:
    if not len(columns := columns[np.ptp(columns, axis=1) > 0]):
        return 1.0
    rows = ((columns - columns.mean(1, keepdims=True)) / columns.std(1, keepdims=True)).T.copy()
    _, starts, sizes = np.unique(period, return_index=True, return_counts=True)

    def spread(rows: np.ndarray) -> float:
        return float(over_columns((np.add.reduceat(rows, starts) ** 2 / sizes[:, None]).sum(0)))

    found = spread(rows) * (1 - 1e-9)  # A tie counts, whatever its rounding.
    shuffled = (spread(rows.take(random.permutation(len(rows)), 0)) for _ in range(_SHUFFLES))
    return (1 + sum(value >= found for value in shuffled)) / (1 + _SHUFFLES)
