"""Whether one setting is really better than another."""

import math
import statistics
from dataclasses import dataclass, replace

import numpy as np

from ocljax.core.errors import InputError, unknown
from ocljax.results.leaderboard import Spread, Standing, comparable

_BLOCKS = 6


@dataclass(frozen=True)
class Difference:
    """A mean difference over `pairs` seeds or periods. With one pair, the interval is infinite.

    Attributes:
        metric: The key of the compared score. Only `paired_difference` sets it.
    """

    mean: float
    low: float
    high: float
    pairs: int
    metric: str | None = None

    @property
    def is_clear(self) -> bool:
        """Whether the interval leaves out zero."""
        return self.low > 0 or self.high < 0


def paired_difference(
    one: Standing,
    other: Standing,
    metric: str | None = None,
    *,
    level: float = 0.95,
    comparisons: int = 1,
) -> Difference:
    """Return `one`'s score minus `other`'s, with a Student's t interval over their shared seeds.

    Runs of one seed start alike and see the same labels, so their differences vary less than their
    scores do. The interval is about seeds on this stream, and says nothing of other streams.

    >>> import ocljax
    >>> grid = {"method.name": ["er", "fbo"], "seed": [0, 1, 2]}
    >>> learner, frozen = ocljax.leaderboard(ocljax.sweep("bike-realtime", {"grid": grid}).runs)
    >>> paired_difference(learner, frozen).low > 0
    True

    Args:
        one: A setting, from `leaderboard`.
        other: Another, scored on the same stream.
        metric: A key of their `metrics`. By default the leaderboard's: `avg_online`, or in a
            scenario of tasks `final_accuracy`.
        level: The confidence level: how often such an interval holds the true difference.
        comparisons: Widens the interval so that `level` holds for this many comparisons at once
            (Bonferroni). If `one` was chosen as the best of n settings, give n - 1.
    """
    if not (0 < level < 1 and comparisons >= 1):
        raise InputError("level should be between 0 and 1, and comparisons at least 1.")
    if len(comparable([*one.runs, *other.runs])) > 1:
        raise InputError(f"{one.label} and {other.label} differ in their data, protocol or metric.")
    metric = metric or ("final_accuracy" if one.runs[0].by_task else "avg_online")
    for standing in (one, other):
        if metric not in standing.metrics:
            raise unknown(f"score of {standing.label}", metric, standing.metrics)
    found = difference_of(one.metrics[metric], other.metrics[metric], comparisons, level)
    if not found.pairs:
        raise InputError(f"{one.label} and {other.label} have no seed in common.")
    return replace(found, metric=metric)


def difference_of(one: Spread, other: Spread, comparisons: int, level: float = 0.95) -> Difference:
    gaps = [
        score - other.by_seed[seed] for seed, score in one.by_seed.items() if seed in other.by_seed
    ]
    if len(gaps) < 2:
        return Difference(
            gaps[0] if gaps else one.mean - other.mean, -math.inf, math.inf, len(gaps)
        )
    from scipy.special import stdtrit

    errors = float(stdtrit(len(gaps) - 1, 1 - (1 - level) / 2 / comparisons))
    mean, margin = statistics.fmean(gaps), errors * statistics.stdev(gaps) / math.sqrt(len(gaps))
    return Difference(mean, mean - margin, mean + margin, len(gaps))


def difference_over_periods(one: np.ndarray, other: np.ndarray, paired: bool = True) -> Difference:
    """Return the mean of `one - other`, with a 95% interval over both seeds and periods.

    Scores are shaped `[seeds, periods]`. Neighbouring periods are correlated, so they are grouped
    into a few blocks (Ibragimov and Müller, 2010). Periods with a NaN are left out.
    """
    samples = [one - other] if paired else [one, -other]
    samples = [scores[:, ~np.isnan(scores).any(0)] for scores in samples]
    if not (count := min(scores.shape[1] for scores in samples)):
        return Difference(math.nan, -math.inf, math.inf, 0)
    mean = float(sum(scores.mean() for scores in samples))
    if count < 2:
        return Difference(mean, -math.inf, math.inf, count)
    parts = []  # The terms of the mean's variance, each with its degrees of freedom.
    for scores in samples:
        shares = (scores - scores.mean()) / scores.size
        blocks = [
            block.sum() for block in np.array_split(shares.sum(0), min(_BLOCKS, len(shares.T)))
        ]
        for sums in (blocks, shares.sum(1)):
            if freedom := len(sums) - 1:
                parts.append((np.square(sums).sum() * len(sums) / freedom, freedom))
    from scipy.special import stdtrit

    variance, margin = sum(part for part, _ in parts), 0.0
    if variance:  # Welch and Satterthwaite's degrees of freedom.
        pooled = 1 / sum((part / variance) ** 2 / own for part, own in parts)
        margin = float(stdtrit(pooled, 0.975)) * math.sqrt(variance)
    return Difference(mean, mean - margin, mean + margin, count)
