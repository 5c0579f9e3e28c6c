"""Alarms that compare a batch's columns with their history. They need no model.

Seasonal drift moves a column gradually, within or just beyond its past range. A broken feed
empties it, makes it constant, or rescales it. The thresholds lie in the wide gap between the two.
"""

import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from ocljax.data.encode.encoder import Encoder
from ocljax.data.encode.wild import are_nines
from ocljax.data.read.frame import shown
from ocljax.live.checks.reference import (
    FAR_FEATURE,
    FAR_TARGET,
    FEWEST_FOR_SIZE,
    Reference,
    Usual,
    codes_among,
    commonest_of,
    size_of,
)
from ocljax.live.storage.columns import BESIDE, TOKENS, Column, Columns
from ocljax.live.storage.records import Alarm, AlarmKind
from ocljax.results.display import readable

Findings: TypeAlias = Iterator[tuple[AlarmKind, str]]

# How far the share of empty cells, of one value, or of new categories may exceed the usual share.
_MORE_EMPTY, _MORE_ALIKE, _MORE_NEW = 0.1, 0.25, 0.35
_UNIT_FACTOR, _ODDS_FACTOR = 4, 5
_FAR_FEATURES, _FAR_TARGETS = 0.02, 0.005
# Measured in widths of the known range. A target this far out dominates a squared error.
_RUINOUS = 20
_CALENDAR = 53  # Hours, days, weeks and months are small whole numbers that start again.
_FROM_ZERO = 50
_SURPRISE = 7  # The significance threshold, as -log(p): p is about one in 1,000.
_SAMPLE = 10_000


def input_alarms(
    reference: Reference, columns: Columns, encoder: Encoder, *, every_row: bool = False
) -> list[Alarm]:
    """Compare each input column with the reference, and return at most one alarm per column.

    Args:
        every_row: Whether a single outlier raises an alarm, since it spoils that row's prediction.
    """
    alarms: dict[str, Alarm] = {}
    for measure, column in columns.items():
        name, is_table = measure, encoder.inputs.kind == "table"
        if not is_table:
            is_table = measure.startswith(BESIDE)
            name = measure.removeprefix(BESIDE) if is_table else encoder.names[0]
        usual = reference.columns.get(measure)
        if usual is None or name in alarms or not len(column.values):
            continue
        if found := next(_findings(usual, column, is_table, every_row), None):
            subject = f"Column '{name}'" if is_table else f"The {measure} of column '{name}'"
            if measure == TOKENS and not is_table:
                subject = f"Column '{name}', taken as tokens,"
            alarms[name] = Alarm(kind=found[0], column=name, message=f"{subject} {found[1]}")
    return list(alarms.values())


def target_alarms(reference: Reference, y: np.ndarray, encoder: Encoder) -> list[Alarm]:
    """Return at most one alarm for the targets `y`: values or class indices, NaN if unlabelled."""
    y, target = y[~np.isnan(y)], encoder.target
    if not len(y):
        return []
    if target.classes is None:
        findings = _target_findings(reference.target, y)
    else:
        findings = _class_findings(reference, y.astype(int), target.classes)
    found = next(findings, None)
    if found is None:
        return []
    return [Alarm(kind=found[0], column=target.name, message=f"Target '{target.name}' {found[1]}")]


def _findings(usual: Usual, column: Column, is_table: bool, every_row: bool) -> Findings:
    values, rows = column.filled, len(column.values)
    empty, expected = 1 - len(values) / rows, max(usual.lately_empty, usual.empty / usual.rows)
    is_gone = empty == 1 and usual.lately_empty < 1 and not every_row
    is_gone = is_gone and _exceeds(1, rows, max(expected, 1 / (usual.rows + 1)) + 1e-3)
    if is_gone or _exceeds(empty, rows, expected + _MORE_EMPTY):
        yield "missing", f"is empty in {empty:.0%} of the rows, against {expected:.0%} before."
    if not len(values):
        return
    if column.keys is not None:
        yield from _new_categories(usual, column)
    elif not is_table:
        yield from _unusual(usual, values)
    elif not _is_calendar(usual, values):
        yield from _unit(usual, values)
        yield from _far(usual, values, FAR_FEATURE, 0 if every_row else _FAR_FEATURES)
        yield from _moved(usual, values)
    yield from _stuck(usual, values, column.keys)


def _target_findings(usual: Usual, y: np.ndarray) -> Findings:
    yield from _unit(usual, y)
    yield from _far(usual, y, _RUINOUS, 0)
    yield from _far(usual, y, FAR_TARGET, _FAR_TARGETS, is_target=True)
    yield from _moved(usual, y)
    yield from _stuck(usual, y, None)


def _exceeds(share: float, rows: float, limit: float) -> bool:
    """Whether a share observed in `rows` rows is significantly above `limit` (Chernoff's bound)."""
    return share > limit and rows * _divergence(share, limit) > _SURPRISE


def _divergence(share: float, other: float) -> float:
    pairs = ((share, other), (1 - share, 1 - other))
    return sum(p * math.log(p / max(q, 1e-12)) for p, q in pairs if p > 0)


def _independent(usual: Usual, rows: int) -> float:
    """The effective sample size: below `rows` if the column rarely changes, like a month."""
    return rows * usual.changes / max(usual.rows - usual.empty, 1)


def _sample(values: np.ndarray) -> np.ndarray:
    if len(values) <= _SAMPLE:
        return values
    return values[np.random.default_rng(0).integers(len(values), size=_SAMPLE)]


def _is_calendar(usual: Usual, values: np.ndarray) -> bool:
    low, high = usual.span or (0, 0)
    if not (usual.whole and low >= 0 and high <= _CALENDAR):
        return False
    # Allow a calendar number up to 31, or a little beyond the column's own maximum.
    return values.min() >= 0 and values.max() <= max(high + 5, 31) and not (values % 1).any()


def _unit(usual: Usual, values: np.ndarray) -> Findings:
    count = np.count_nonzero(values)
    if not count or usual.span is None:
        return
    least, most = usual.sizes or (0, _FROM_ZERO / _UNIT_FACTOR)
    if count < FEWEST_FOR_SIZE:
        # A small sample may come from anywhere in the past range, so widen the limits. Only an
        # integer column keeps a lower limit, since it never held a fraction.
        least, most = min(least, usual.whole), max(most, *map(abs, usual.span))
        sizes = np.abs(values)
        if sizes.max() <= _UNIT_FACTOR * most and sizes.max() >= least / _UNIT_FACTOR:
            return
    size = size_of(_sample(values[values != 0]))
    if not least / _UNIT_FACTOR <= size <= most * _UNIT_FACTOR:
        before = _range(usual.sizes or (0, 0), 3)
        yield (
            "scale",
            f"has values of about {readable(size, 3)}, against {before}. Is it in another unit?",
        )


def _far(
    usual: Usual, values: np.ndarray, widths: float, share: float, is_target: bool = False
) -> Findings:
    if usual.span is None or usual.span[0] <= values.min() <= values.max() <= usual.span[1]:
        return
    beyond = usual.beyond(values)
    far, turns_negative = beyond > widths, (values < 0) & (usual.span[0] >= 0)
    is_out = (beyond > 0.5) | (turns_negative & ~np.isin(values, usual.codes))
    if len(values) > FEWEST_FOR_SIZE and is_out.any():
        far |= is_out & np.isin(values, codes_among(values))
    if not far.any():
        return
    # A heavy tail gives an occasional outlier, but rarely two, and never a sentinel such as 9999.
    are_many = far.mean() >= share and (not share or far.sum() >= min(2, len(values)))
    if are_many or (is_target and (turns_negative[far].any() or are_nines(values[far]).any())):
        example = values[far][beyond[far].argmax()]
        yield (
            "range",
            (
                f"has {far.sum():,} of {len(values):,} values far outside its known range of "
                f"{_range(usual.span)}, such as {readable(example, 6)}."
            ),
        )


def _moved(usual: Usual, values: np.ndarray) -> Findings:
    if len(values) < FEWEST_FOR_SIZE or usual.span is None:
        return
    middle = np.median(_sample(values), keepdims=True)
    # A steady trend leaves the range by half its width, times the batch's share of the past.
    if usual.beyond(middle)[0] > 0.5 + min(len(values) / usual.rows, 1):
        median = readable(middle[0], 6)
        yield "range", f"has a median of {median}, far beyond its range of {_range(usual.span)}."


def _unusual(usual: Usual, values: np.ndarray) -> Findings:
    low, high = usual.core or (-np.inf, np.inf)
    share = float(((values < low) | (values > high)).mean())
    if _exceeds(share, len(values), 0.4):
        yield "range", f"is outside its usual {_range((low, high), 3)} in {share:.0%} of the rows."


def _stuck(usual: Usual, values: np.ndarray, keys: list[str] | None) -> Findings:
    if len(values) < FEWEST_FOR_SIZE:
        return
    value, share = commonest_of(_sample(values))
    limit = usual.commonest + min(_MORE_ALIKE, max(0.1, (1 - usual.commonest) * 0.75))
    if _exceeds(share, _independent(usual, len(values)), limit):
        cell = readable(value, 6) if keys is None else shown(keys[int(value)])
        yield (
            "stuck",
            (
                f"is {cell} in {share:.0%} of its values, and no value had more than "
                f"{usual.commonest:.0%} before."
            ),
        )


def _new_categories(usual: Usual, column: Column) -> Findings:
    assert column.keys is not None
    unseen = usual.unseen(column)
    share = float(unseen.mean())
    if _exceeds(share, _independent(usual, len(unseen)), usual.novel + _MORE_NEW):
        example = column.keys[int(commonest_of(column.filled[unseen])[0])]
        yield (
            "categories",
            (f"has new categories in {share:.0%} of its values, such as {shown(example)}."),
        )


def _class_findings(reference: Reference, y: np.ndarray, classes: Sequence[str]) -> Findings:
    """Flag shifts in class shares. Only known classes count, so a new one does not dilute them."""
    counts = dict(zip(classes, np.bincount(y, minlength=len(classes)).tolist(), strict=True))
    known = {name: share for name, share in reference.classes.items() if share.count}
    rows, before = sum(counts[name] for name in known), sum(s.count for s in known.values())
    for name, past in sorted(known.items(), key=lambda item: item[1].count) if rows else ():
        now, usual = counts[name] / rows, past.count / before
        low, high = min(usual, past.lowest), max(usual, past.highest)
        nearest = min(max(now, low), high)
        odds = sorted([now * (1 - nearest), nearest * (1 - now)])
        # The past's share is a sample too, so both are compared with their mean: a G-test.
        both = (now * rows + nearest * before) / (rows + before)
        surprise = rows * _divergence(now, both) + before * _divergence(nearest, both)
        if odds[1] > _ODDS_FACTOR * odds[0] and surprise > _SURPRISE - 2 + math.log(len(known)):
            yield (
                "classes",
                (
                    f"is {shown(name)} in {counts[name]:,} of {rows:,} labelled rows ({now:.1%}), "
                    f"against {usual:.1%} before."
                ),
            )


def _range(span: tuple[float, float], digits: int = 6) -> str:
    return " to ".join(dict.fromkeys(readable(end, digits) for end in span))
