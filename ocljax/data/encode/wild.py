"""Detecting wild values: outliers so extreme that they would ruin a model."""

import numpy as np

from ocljax.data.read.frame import Frame
from ocljax.streams.arrays import is_constant, mean_and_scale

# `TAME` is in standard deviations, and `LEAP` is a multiple of the largest value so far. Rain and
# prices in public streams reach 92 standard deviations, in jumps of up to 9 times.
TAME, LEAP = 100, 20
FAR = 1000
"""A value this many standard deviations out gets a note, even if it was reached gradually."""
_SHORTEST_LEAP, _LEAP_OF_NINES = 6, 2
# `_LASTING` outliers within `_WITHIN` rows are a real shift in the column, not mistakes.
_LASTING, _WITHIN = 5, 100
_FEWEST_OTHERS = 10
_NINES = np.add.outer(10.0 ** np.arange(2, 16) - 1, [0, 0.25, 0.9, 0.99, 0.999, 0.9999]).round(4)
_NINES = np.union1d(_NINES, _NINES[:5].astype(np.float32))


def are_nines(values: np.ndarray) -> np.ndarray:
    """Mask the values such as -999 or 9999.99, which commonly stand for "missing"."""
    sizes = np.abs(values)
    return _NINES[_NINES.searchsorted(sizes).clip(max=len(_NINES) - 1)] == sizes


def leap(reach: np.ndarray | float) -> np.ndarray:
    """Return the outlier threshold, given the largest standardised size so far, `reach`.

    The allowed multiple grows with `reach`, because heavy tails make larger jumps.
    """
    return np.maximum(reach, 1) * np.clip(reach, _SHORTEST_LEAP, LEAP)


def far_features(
    size: np.ndarray, reach: float, values: np.ndarray | None, *, learn: bool
) -> tuple[np.ndarray, float]:
    """Return a mask of the outliers in `size` (absolute z-scores), and the largest other size.

    Each row is judged only by earlier rows. A trend or a long tail grows gradually, so it passes.

    >>> far_features(np.array([1.0, 9999, 60, 900, 9999]), 3.0, None, learn=True)
    (array([False,  True, False, False, False]), 9999.0)

    Args:
        reach: The largest size before these rows.
        values: The raw numbers. Without them, only the most extreme jumps are outliers.
        learn: Whether each row is also judged by the earlier rows of this call.
    """
    rows, wild = np.flatnonzero(size > reach), np.zeros(len(size), bool)
    nines = np.zeros(len(rows), bool) if values is None else are_nines(values[rows])
    before = np.maximum.accumulate(np.append(reach, size[rows] if learn else 0 * rows))[:-1]
    if (size[rows] <= before * np.where(nines, _LEAP_OF_NINES, _SHORTEST_LEAP)).all():
        return wild, float(size.max(initial=reach))
    recent: dict[float, int] = {}
    for row, is_nines in zip(rows.tolist(), nines.tolist(), strict=True):
        if size[row] > max(TAME, LEAP * reach) or (is_nines and size[row] > _LEAP_OF_NINES * reach):
            wild[row] = True
        elif values is not None and size[row] > _SHORTEST_LEAP * reach and size[row] > leap(reach):
            # Count distinct values: one that repeats is a missing-value code or a stuck sensor.
            recent = {v: at for v, at in recent.items() if at > row - _WITHIN} | {values[row]: row}
            wild[row] = len(recent) < _LASTING or not learn
        reach = max(reach, size[row]) if learn and not wild[row] else reach
    return wild, float(size[~wild].max(initial=reach))


def bounded_targets(y: np.ndarray, first: np.ndarray, later: np.ndarray) -> np.ndarray:
    """Return the targets for training, with each outlier clipped to the range of earlier ones.

    Args:
        first: The rows that give the targets their scale.
        later: Other rows, in the order in which their labels become known.
    """
    y, first = y.copy(), first[~np.isnan(y[first])]
    sound = y[first][~unfit(y[first])[0]]
    if not len(sound) or is_constant(sound):
        return y
    (mean, scale), low, high = mean_and_scale(sound), sound.min(), sound.max()
    y[first], recent = y[first].clip(low, high), dict[tuple[float, int], int]()
    for place in np.flatnonzero((y[later] < low) | (y[later] > high)).tolist():
        size, reach = abs((value := y[later[place]]) - mean), max(mean - low, high - mean)
        if size > _SHORTEST_LEAP * reach and size > scale * leap(reach / scale):
            # One value that repeats is a fault, unless it is 0: a shop may close.
            recent = {v: at for v, at in recent.items() if at > place - _WITHIN}
            recent[value, place * (value == 0)] = place
            value = np.clip(value, low, high) if len(recent) < _LASTING else value
        y[later[place]], low, high = value, min(low, value), max(high, value)
    return y


def outliers(values: np.ndarray) -> np.ndarray:
    """Return the distinct values that a wide gap separates from the rest of the column.

    A single one must be six times as far from the median as the others. Less is enough for one
    that repeats or is all nines, since that is how "no value" is written.
    """
    if len(values) <= _FEWEST_OTHERS or not _may_have_gap(values):
        return np.array([])
    ordered = np.sort(values[~np.isnan(values)])
    found: list[float] = []
    while len(ordered) > _FEWEST_OTHERS and len(found) < 10:
        far = _farthest(ordered)
        if not len(far):
            break
        found += far.tolist()
        ordered = ordered[~np.isin(ordered, far)]
    return np.array(found)


def _may_have_gap(values: np.ndarray) -> bool:
    """Check a sample and the extremes for a gap, so that most columns need no full sort."""
    ends = np.fmin.reduce(values), np.fmax.reduce(values)
    sample = np.sort(np.append(values[:: 1 + len(values) // 50_000], ends))
    gaps = sample[1:] - sample[:-1]
    is_wide = gaps > 0.15 * (ends[1] - ends[0])
    return bool((is_wide | ((sample[:-1] <= -9) & (sample[1:] >= 0))).any())


def _farthest(ordered: np.ndarray) -> np.ndarray:
    starts = np.flatnonzero(np.append(True, ordered[1:] != ordered[:-1]))
    distinct, counts = ordered[starts], np.diff(starts, append=len(ordered))
    # A missing-value code may fill most of a column, so take the median of the distinct values.
    middle = distinct[len(distinct) // 2]
    ends = np.unique(np.r_[:11, -11:0] % len(distinct))
    ends = ends[np.argsort(-np.abs(distinct[ends] - middle))]
    distance = np.abs(distinct[ends] - middle)
    for count in range(1, min(11, len(ends) - 1)):
        far, rest = ends[:count], len(distinct) - count
        others = len(ordered) - counts[far].sum()
        repeats, is_nines = counts[far].min() >= 3, are_nines(distinct[far]).all()
        if rest < _FEWEST_OTHERS:
            # Among a few levels, a far one may well be another level.
            is_rare = counts[far].sum() <= max(1, len(ordered) // 50)
            varies = others - np.delete(counts, far).max() >= _FEWEST_OTHERS
            factor = 10 if is_nines else TAME if is_rare and varies else np.inf
        else:
            factor = 1.5 if is_nines else 4 if repeats and count == 1 else 6
        if distance[count - 1] > factor * distance[count] and counts[far].sum() < 9 * others:
            return distinct[far]
    is_lone_negative = len(distinct) > 20 and distinct[0] <= -9 and distinct[1] >= 0
    return distinct[:1] if is_lone_negative and counts[0] >= 3 else distinct[:0]


def unfit(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of rare extreme outliers, and the outliers that are missing-value codes.

    An outlier counts as a code if it is all nines, or occurs at least three times.
    """
    if not len(found := outliers(values)):
        return np.zeros(len(values), bool), found
    is_far = np.isin(values, found)
    far, counts = np.unique(values[is_far], return_counts=True)
    rest = values[~is_far & ~np.isnan(values)]
    mean, scale = mean_and_scale(rest)
    leaps = np.abs(values - mean) > scale * leap(np.abs(rest - mean).max() / scale)
    is_rare = is_far.sum() <= max(2, len(values) // 50)
    return is_far & leaps & is_rare, far[are_nines(far) | (counts >= 3)]


def target_codes(y: np.ndarray) -> np.ndarray:
    """Return the target values that mean "no label".

    Repeating is not enough: an outlying target that repeats may be real, as 0 often is.
    """
    distinct, counts = np.unique(y[~np.isnan(y)], return_counts=True)
    nines, is_far = are_nines(distinct), np.isin(distinct, unfit(y)[1])
    # Among a few classes, 999 may be "other", but a negative code is no class.
    is_far |= nines & (distinct < 10 * min(distinct[~nines].min(initial=0), -1))
    others = distinct[~is_far]
    is_odd = (distinct < 0) & (nines | (others.min(initial=0) >= 0))
    return distinct[is_far & (is_odd | (nines & (counts >= 3) & (len(others) > _FEWEST_OTHERS)))]


def note(
    frame: Frame, name: str, values: np.ndarray, wild: np.ndarray, fate: str, is_live: bool
) -> str:
    """Return a note that cites the first `wild` cell. `fate` says how such cells are treated."""
    rows, rest = np.flatnonzero(wild), values[~wild & ~np.isnan(values)]
    more = f" So are {len(rows) - 1:,} more of its cells." if len(rows) > 1 else ""
    others = f" ({rest.min():.6g} to {rest.max():.6g})" if len(rest) > 1 and not is_live else ""
    codes = [f"{value:.15g}" for value in np.unique(values[rows])[:6]]
    mend = "If it is a mistake or stands for no value, correct or empty the cell"
    if len(codes) < 6 and not is_live:
        mend += f", or set data.missing to {{{name!r}: [{', '.join(codes)}]}}"
    elif not is_live:
        mend += "; if the column has really moved, raise data.initial_periods or protocol.warmup"
    problem = f"is far from the column's other values{others}.{more} {fate} {mend}."
    return str(frame.refuse(name, rows[0], problem))
