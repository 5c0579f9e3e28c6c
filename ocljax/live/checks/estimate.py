"""A classifier's accuracy on rows without labels, by thresholded confidence (Garg et al., 2022)."""

from collections.abc import Sequence

import numpy as np

from ocljax.live.checks.evidence import Evidence
from ocljax.live.checks.reference import Reference
from ocljax.live.storage.records import Alarm, Estimate

MISSES = 12
"""How many of the estimate's past errors correct it and widen its interval."""

_FEWEST_ROWS, _FEWEST_FOR_A_MISS, _RESAMPLES = 20, 30, 200
_TELLING_POINTS, _DOUBT = 0.1, 0.12


def estimate(
    known: Evidence, probabilities: np.ndarray, misses: Sequence[float]
) -> Estimate | None:
    """Estimate the accuracy on unlabelled rows as the share above a confidence threshold.

    The threshold is set so that as many `known` rows fall below it as are misclassified. Under
    drift that share can move by ten points with no change in accuracy, so the estimate departs from
    the usual accuracy only for larger moves. `misses`, the estimate's errors on recent batches
    whose labels have since arrived, correct its bias and widen its interval.
    """
    if known.probabilities is None or len(known) < _FEWEST_ROWS or not len(probabilities):
        return None
    past, wrong, now = known.probabilities.max(1), known.errors(), np.sort(probabilities.max(1))

    def accuracy(rows: np.ndarray) -> float:
        ordered, errors = np.sort(past[rows]), int(wrong[rows].sum())
        threshold = ordered[min(errors, len(rows) - 1)]
        # Rows at the threshold itself, as where confidence saturates, count in proportion.
        first, last = (np.searchsorted(ordered, threshold, side) for side in ("left", "right"))
        below, upto = (np.searchsorted(now, threshold, side) for side in ("left", "right"))
        return float(1 - (below + (upto - below) * (errors - first) / (last - first)) / len(now))

    random = np.random.default_rng(0)
    usual = float(1 - wrong.mean())
    change = accuracy(np.arange(len(known))) - usual
    score = usual + change * (1 - _DOUBT**2 / max(change**2, _DOUBT**2))
    draws = [accuracy(random.integers(len(known), size=len(known))) for _ in range(_RESAMPLES)]
    # Add two right and two wrong rows, so that a perfect score's interval is not empty.
    smooth = (score * len(now) + 2) / (len(now) + 4)
    variance = np.var(draws) + smooth * (1 - smooth) / len(now) + 1 / len(known) ** 2
    if misses:
        bias = float(np.median(misses)) * len(misses) / (len(misses) + 3)
        score = min(max(score - bias, 0), 1)
        variance += np.mean(np.square(np.subtract(misses, bias)))
    half = 2 * float(np.sqrt(variance))
    return Estimate(
        score=score,
        low=max(score - half, 0),
        high=min(score + half, 1),
        usual=usual,
    )


def with_scores(reference: Reference, earlier: Evidence, online: Evidence) -> Reference:
    """Add a labelled batch's `disorder`, and its accuracy estimate's error, to `reference`."""
    if len(online) < _FEWEST_FOR_A_MISS:
        return reference
    reference = reference.but(disorders=(*reference.disorders, online.disorder()[0])[-MISSES:])
    if online.probabilities is None:
        return reference
    if (estimated := estimate(earlier, online.probabilities, ())) is None:
        return reference
    miss = estimated.score - float(1 - online.errors().mean())
    return reference.but(misses=(*reference.misses, miss)[-MISSES:])


def confidence_alarms(estimated: Estimate | None) -> list[Alarm]:
    if estimated is None or estimated.high >= estimated.usual - _TELLING_POINTS:
        return []
    message = (
        f"The model is unsure of these rows: its accuracy is estimated at {estimated.score:.1%}, "
        f"against {estimated.usual:.1%} on its recent held-out rows."
    )
    return [Alarm(kind="confidence", column=None, message=message)]
