"""Whether a batch's labels belong to its rows, by how the models fare on them."""

from collections.abc import Sequence

import numpy as np

from ocljax.live.checks.evidence import Evidence, shortfall
from ocljax.live.checks.gate import CLEARLY
from ocljax.live.storage.records import Check

UNRELATED = (
    "The batch's labels seem unrelated to its rows: neither the serving model nor the candidate "
    "does much better on them than on shuffled labels."
)

_STANDARD_ERRORS = 2
_FEWEST_ROWS, _FEWEST_HELD_OUT = 30, 10
_LEVEL_FACTOR, _LONE_FACTOR, _HIDDEN_FACTOR = 1.5, 1.75, 1.2
_LEARNED_SHARE, _FEWEST_SERVED = 0.4, 3
_DISORDER_FACTOR, _LEAST_DISORDER, _BREAK = 2, 0.08, 0.3


def signal_check(version: int, earlier: Evidence, online: Evidence, new: Evidence) -> list[Check]:
    """Catches labels that have nothing to do with their rows, which replay can mask for a while.

    It fails if the serving model did clearly worse on the batch (`online`) than on the `earlier`
    held-out rows, and lost most of its edge over shuffled labels, and the candidate finds no edge
    on the batch's held-out rows (`new`) either. After a real change in the world, it would.
    """
    if min(len(earlier), len(online)) < _FEWEST_ROWS or not len(new):
        return []
    (usual, usual_noise), (now, noise), (after, after_noise) = (
        evidence.edge() for evidence in (earlier, online, new)
    )
    if not np.isfinite([usual, now, after]).all() or usual <= CLEARLY * usual_noise:
        return []
    errors = (online.errors(), earlier.errors())
    spread = np.sqrt(sum(each.var() / len(each) for each in errors))
    worse = errors[0].mean() - errors[1].mean() > CLEARLY * spread
    score, tolerance = now + _STANDARD_ERRORS * noise, usual / 2
    blind = worse and score < usual - tolerance and after <= CLEARLY * after_noise
    return [
        Check(
            name="signal",
            passed=not blind,
            rows=len(online),
            score=now,
            reference=usual,
            version=version,
            tolerance=tolerance + _STANDARD_ERRORS * noise,
        )
    ]


def has_signal(evidence: Evidence) -> bool:
    """Whether the model does clearly better than it would on shuffled labels."""
    if len(evidence) < _FEWEST_ROWS:
        return False
    edge, noise = evidence.edge()
    return edge > CLEARLY * noise


def label_problem(
    past: Sequence[Evidence],
    last: Evidence,
    whole: Evidence,
    new: Evidence,
    served: Sequence[float],
    tolerance: float | None,
) -> str | None:
    """Return a message if the batch's labels seem reversed, rescaled or noisy, or else None.

    Args:
        past: The serving model on each earlier batch's held-out rows, oldest first.
        last: The serving model on the whole previous batch, the best guide to the targets' level.
        whole: The serving model on this batch.
        new: The candidate on this batch's held-out rows.
        served: The `Evidence.disorder` of the predictions served for each recent batch.
        tolerance: The drop in score that the user allows on recent rows. Smaller drops pass.
    """
    if not whole.task.is_regression:
        # No model can be expected to know a new class.
        seen = np.concatenate([whole.actual[:0], *(each.actual for each in past)])
        whole, new = (each.take(np.isin(each.actual, seen)) for each in (whole, new))
    past = [each for each in past if len(each) >= _FEWEST_ROWS]
    if not past or len(whole) < _FEWEST_ROWS:
        return None
    now, usual = whole.score, past[-1].score
    loss = np.inf if now is None or usual is None else shortfall(whole.metric, now, usual)
    if tolerance is not None and loss <= tolerance:
        return None
    return _reversed(past[-1], whole) or _rescaled(last, whole) or _noisy(past, whole, new, served)


def _reversed(last: Evidence, whole: Evidence) -> str | None:
    (usual, usual_noise), (now, noise) = last.edge(), whole.edge()
    if usual > CLEARLY * usual_noise and now < -max(CLEARLY * noise, usual / 2):
        return (
            "The batch's labels seem reversed: the serving model does clearly worse on them than "
            "on shuffled labels. Have codes or signs been swapped?"
        )
    return None


def _rescaled(last: Evidence, whole: Evidence) -> str | None:
    """Detect a jump in the targets' level that, unlike a season, the features do not explain."""
    if not whole.task.is_regression:
        return None
    before, now, expected_before, expected = (
        np.abs(values) for values in (last.actual, whole.actual, last.predicted, whole.predicted)
    )
    if not all(each.any() for each in (before, now, expected_before, expected)):
        return None
    jump = np.log(now.mean() / before.mean())
    unexplained = jump - np.log(expected.mean() / expected_before.mean())
    # Measure noise on the residuals, so that differences between a panel's series do not count.
    pairs = (before, expected_before), (now, expected)
    noise = np.sqrt(sum((a / a.mean() - b / b.mean()).var() / len(a) for a, b in pairs))
    least = max(np.log(_LEVEL_FACTOR), CLEARLY * noise)
    # A season may mask most of the jump, so trust the predictions if they still rank the rows well.
    ranks_well = whole.disorder()[0] <= last.disorder()[0] + _LEAST_DISORDER
    is_hidden = ranks_well and abs(unexplained) > max(np.log(_LONE_FACTOR), least)
    is_hidden = is_hidden and jump * np.sign(unexplained) > np.log(_HIDDEN_FACTOR)
    if is_hidden or min(jump, unexplained) > least or max(jump, unexplained) < -least:
        return (
            f"The batch's targets are {np.exp(jump):.2g} times the last batch's, and "
            f"{np.exp(unexplained):.2g} times what its features suggest. Are they in another unit?"
        )
    return None


def _noisy(
    past: Sequence[Evidence], whole: Evidence, new: Evidence, served: Sequence[float]
) -> str | None:
    """Detect label noise: unlike drift, it defeats the candidate as well as the serving model."""
    if len(new) < _FEWEST_HELD_OUT:
        return None
    usual, usual_noise = max(each.disorder() for each in past)
    # Allow more when there are few past batches, since they understate the normal variation.
    factor = _DISORDER_FACTOR + 0.5 / len(past)
    limit = max(factor * usual, usual + _LEAST_DISORDER)
    (now, noise), (after, _) = whole.disorder(), new.disorder()
    if now <= limit or now - usual <= CLEARLY * np.hypot(noise, usual_noise):
        return None
    # Labels shifted by a few rows can be learned too, but raise the disorder far more than a season
    # does. That test needs a few served batches, to know the seasonal range.
    is_learned = after <= limit or now - after > _LEARNED_SHARE * (now - usual)
    if is_learned and (len(served) < _FEWEST_SERVED or now - max(served) <= _BREAK):
        return None
    what = "one minus the rank correlation" if whole.task.is_regression else "the error rate"
    return (
        f"Many of the batch's labels do not fit their rows: {what} is {now:.2f} for the serving "
        f"model and {after:.2f} for the candidate, against at most {usual:.2f} lately. Were "
        "labels or features joined to the wrong rows?"
    )
