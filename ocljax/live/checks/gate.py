"""Whether a candidate may take the serving model's place."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ocljax.data.read.frame import shown
from ocljax.live.checks.evidence import Evidence, shortfall, spread_of
from ocljax.live.storage.records import Check, Flips, LostClass
from ocljax.results.display import readable

ONLINE_SCORES = 6
"""How many of the latest online scores define the range that `shift_warning` compares with."""

CLEARLY = 3
"""The significance threshold, in standard errors. With several checks an update, 2 is too low."""

_TELLING_POINTS = 0.1
# Minimum tolerances: on a large set, sampling noise is less than the noise of training itself.
_LEAST_POINTS, _LEAST_SHARE = 0.02, 0.05
_DRIFT_POINTS, _DRIFT_SHARE = 0.1, 0.75
_ROWS_OF_A_CLASS, _LEAST_RECALL, _FEWEST_HITS = 50, 0.25, 4


@dataclass(frozen=True)
class Pair:
    """The serving model and the candidate on the same rows."""

    serving: Evidence
    candidate: Evidence

    @property
    def is_a_gain(self) -> bool:
        before, after = self.serving.score, self.candidate.score
        return (
            before is not None
            and after is not None
            and shortfall(self.serving.metric, after, before) < 0
        )

    def flips(self) -> Flips:
        """Count negative flips. A regression's row is right if within twice the serving MAE."""
        before, after = self.serving.errors(), self.candidate.errors()
        limit = 2 * before.mean() if self.serving.task.is_regression else 0
        return Flips(count=int(((before <= limit) & ~(after <= limit)).sum()), rows=len(before))


def score_check(
    name: str,
    version: int,
    pair: Pair,
    trusted: Evidence,
    tolerance: float | None,
    newest: Pair | None = None,
) -> list[Check]:
    """Check the candidate's score against `version`'s. Empty if that version's is undefined.

    Args:
        trusted: That version's predictions on earlier rows, which set the scale of a usual error.
        newest: Both models on the batch's own rows, if `pair` includes those rows.
    """
    reference, score, metric = pair.serving.score, pair.candidate.score, pair.serving.metric
    if reference is None:
        return []
    if tolerance is None:
        tolerance = _tolerance(pair, trusted)
        # Where the data drifts, a model that gains on the newest rows must lose on older ones.
        if newest and newest.is_a_gain:
            drift = (
                _DRIFT_POINTS if metric.higher_is_better else _DRIFT_SHARE * abs(trusted.score or 0)
            )
            tolerance = max(tolerance, drift)
    check = Check(
        name=name,  # type: ignore[arg-type]
        passed=score is not None and shortfall(metric, score, reference) <= tolerance,
        rows=len(pair.candidate),
        score=score,
        reference=reference,
        version=version,
        tolerance=tolerance,
    )
    return [check]


def _tolerance(pair: Pair, trusted: Evidence) -> float:
    """The default tolerance, from the bootstrap noise of the two models' paired difference.

    An outlying target adds the same to both errors, so it cannot inflate that noise. An erratic
    candidate could, so the noise is capped at that of the reference's score with clipped errors.
    """
    own = pair.serving.tamed(trusted if len(trusted) else pair.serving).mark(0)
    if own is None:
        return 0.0
    paired = spread_of(pair.candidate.resampled() - pair.serving.resampled())
    least = _LEAST_POINTS if pair.serving.metric.higher_is_better else _LEAST_SHARE * abs(own.score)
    return max(CLEARLY * min(paired, own.noise), least)


def rows_of_each_class(y: np.ndarray, *parts: np.ndarray) -> np.ndarray:
    """Up to 50 row ids per class, earlier `parts` first, as a rare class has few held-out rows."""
    ids = np.concatenate(parts)
    ids = ids[~np.isnan(y[ids])]
    ids = ids[np.argsort(y[ids], kind="stable")]
    return ids[np.arange(len(ids)) - np.searchsorted(y[ids], y[ids]) < _ROWS_OF_A_CLASS]


def lost_classes(pair: Pair, classes: Sequence[str]) -> list[LostClass]:
    """The classes whose recall falls by half and by 25 points under the candidate.

    The fall must be significant by McNemar's test, or else go to zero.
    """
    actual = pair.serving.actual
    was, now = (each.errors() == 0 for each in (pair.serving, pair.candidate))
    rows, before, after, changed = (
        np.bincount(actual[mask], minlength=len(classes))
        for mask in (actual >= 0, was, now, was != now)
    )
    is_large = (before - after >= _LEAST_RECALL * rows) & (2 * after <= before)
    is_sure = (before - after > CLEARLY * np.sqrt(changed)) | (after == 0) & (
        before >= _FEWEST_HITS
    )
    return [
        LostClass(name=classes[n], rows=rows[n], before=before[n], after=after[n])
        for n in np.flatnonzero(is_large & is_sure).tolist()
    ]


def class_reason(lost: LostClass) -> str:
    return (
        f"Of {lost.rows:,} rows of class {shown(lost.name)} the candidate gets {lost.after:,} "
        f"right, and the serving version {lost.before:,}."
    )


def reason(check: Check, metric: str) -> str:
    rows = "the regression set" if check.name == "regression" else "the recent held-out rows"
    score = "undefined" if check.score is None else readable(check.score)
    return (
        f"On {rows} the candidate's {metric} is {score}, against version {check.version}'s "
        f"{readable(check.reference)}, and live.{check.name}_tolerance allows "
        f"{readable(check.tolerance, 2)}."
    )


def shift_warning(online: Evidence, earlier: tuple[float, ...]) -> str | None:
    """Return a warning if the online score is far worse than all the `earlier` ones.

    The gap must exceed half their range, three standard errors, and a minimum effect size.
    """
    mark = online.mark(0)
    if mark is None or not earlier:
        return None
    low, high = min(earlier), max(earlier)
    beyond = min(shortfall(online.metric, mark.score, score) for score in (low, high))
    telling = min((1 - low) / 2, _TELLING_POINTS) if online.metric.higher_is_better else high / 2
    if beyond <= max((high - low) / 2, CLEARLY * mark.noise, telling):
        return None
    usual = readable(low) if low == high else f"{readable(low)} to {readable(high)}"
    return (
        f"Abrupt shift: the online {online.metric} is {readable(mark.score)}, and lately it has "
        f"been {usual}. Check the batch for a changed source, unit or meaning."
    )
