"""Warnings about columns that would make a result look better, or worse, than it is."""

import re

import numpy as np

from ocljax.data.encode import wild
from ocljax.data.encode.column_kinds import unit_notes
from ocljax.data.encode.features import Encoding, Features, Number
from ocljax.data.encode.label_notes import category_notes
from ocljax.data.encode.target import Target
from ocljax.data.read.conventions import Conventions
from ocljax.data.read.frame import Frame
from ocljax.data.read.labels import read_labels
from ocljax.data.read.numbers import scan_numbers
from ocljax.streams.arrays import is_constant, mean_and_scale

_FEWEST_ROWS, _MOST_ROWS, _MOST_COLUMNS = 20, 5000, 500
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|index)$)|[a-z]I[dD]$")
_DATE = re.compile(r"[0-9]{1,4}([-/.])[0-9]{1,2}\1[0-9]{2,4}\b")
_CLOCK = re.compile(r"[0-2]?[0-9]([:.])[0-5][0-9]\1[0-5][0-9]$|[0-2]?[0-9]:[0-5][0-9]$")
_CODE = re.compile("-99+|999+")
_MOST_CODES = 100
_MEND = "To leave it out, list the others under data.features."


def feature_notes(
    frame: Frame, whole: Frame, features: Features, target: Target, conventions: Conventions
) -> list[str]:
    """Notes on features that look like an id, a date or the target, in the fitting `frame`."""
    frame, whole = frame.head(_MOST_ROWS), whole.head(_MOST_ROWS)
    y = target.encode(frame, conventions)
    if len(frame) < _FEWEST_ROWS:
        return []
    notes, numeric = [], {}
    for column in features.columns:
        name = column.name
        if isinstance(column, Number):
            values = scan_numbers(frame, name, conventions).values
            numeric[name] = np.where(np.isnan(values), column.mean, values)
            is_id = _counts_rows(name, values)
        else:
            labels = read_labels(frame, name, conventions)
            values = labels.of_row
            is_id = len(labels.keys) >= 0.95 * len(frame)
            if labels.keys and all(map(_CLOCK.match, labels.keys)):
                notes.append(
                    f"Feature '{name}' holds times of day, which are taken as categories. To "
                    f"order the rows by them too, set data.time to [DATE, {name}]."
                )
                continue
            if labels.keys and all(map(_DATE.match, labels.keys)):
                notes.append(
                    f"Feature '{name}' holds dates, which are taken as categories. If they give "
                    f"the order of the rows, name it as data.time. {_MEND}"
                )
                continue
        if is_id and len(whole.distinct(name)[0]) >= 0.95 * len(whole):
            notes.append(f"Feature '{name}' looks like an id: it differs in every row. {_MEND}")
        elif _renames(values, y):
            notes.append(f"Feature '{name}' looks like a copy of the target. {_MEND}")
            numeric.pop(name, None)
    if target.classes is None and (parts := _linear_parts(numeric, y)):
        notes.append(
            f"The target can be computed from {' and '.join(map(repr, parts))}: that looks like "
            "a copy of the target. List the other features under data.features."
        )
    return notes


def target_notes(target: Target, y: np.ndarray) -> list[str]:
    notes = []
    if unlabelled := int(np.isnan(y).sum()):
        notes.append(
            f"{unlabelled:,} of {len(y):,} rows have no target. They are unlabelled rows, "
            "and are never scored."
        )
    labelled = len(y) - unlabelled
    if target.classes is not None and len(target.classes) > max(_FEWEST_ROWS, labelled / 2):
        notes.append(
            f"Target '{target.name}' has {len(target.classes):,} classes in {labelled:,} rows. "
            "Check data.target and data.task."
        )
    return notes


def guess_notes(
    frame: Frame, target: Target, y: np.ndarray, conventions: Conventions, is_guess: bool
) -> list[str]:
    """Notes on how the target was understood. `is_guess` is whether no setting gave its task."""
    if target.classes is not None:
        labels = target.labels(frame, conventions)
        notes = [] if conventions.exact_labels else category_notes(target.name, labels)
        notes += [
            f"Target '{target.name}' has a class {key}, which looks like a code for no value. If "
            f"it is one, set data.missing to {{{target.name!r}: [{key}]}}."
            for key in labels.keys
            if _CODE.fullmatch(key) and len(labels.keys) < _MOST_CODES
        ]
        mend = "set data.task to classification"
        return notes + (unit_notes(frame, target.name, conventions, mend) if is_guess else [])
    known = y[~np.isnan(y)]
    if not is_guess or (known % 1).any():
        return []
    codes = np.unique(known)
    are_numbered = codes[0] in (0, 1) and np.ptp(codes) == len(codes) - 1
    if len(known) < 3 * len(codes) or not (are_numbered or len(codes) <= _MOST_CODES):
        return []
    return [
        f"Target '{target.name}' holds {len(codes):,} different whole numbers, {codes[0]:g} to "
        f"{codes[-1]:g}, and is taken as a regression. If they name classes, set data.task to "
        "classification; if not, set it to regression."
    ]


def note_wild_targets(
    frame: Frame, target: Target, y: np.ndarray, fitting: np.ndarray | None, how: Encoding
) -> None:
    """Add notes on a regression's outlying targets to `how`.

    `fitting` has the rows that set the target's scale, or is None for a live model's later file.
    """
    if target.classes is not None:
        return
    rows = np.flatnonzero(~np.isnan(y))
    first = rows if fitting is None else np.intersect1d(fitting, rows)
    if not len(rows):
        return
    bounded = wild.bounded_targets(y, first, np.setdiff1d(rows, first, True))
    far = (y < np.nanmin(bounded)) | (y > np.nanmax(bounded))
    kept = far & (not target.is_bounded)
    if fitting is not None and len(first):
        # Also warn of a lasting shift in the target that is too large for its fitted scale.
        mean, scale = mean_and_scale(bounded[first])
        has_leapt = is_constant(y[first]) | (bounded != y) & ~far
        kept |= has_leapt & (np.abs(y - mean) > wild.TAME * scale)
    if target.is_bounded and far.any():
        fate = "Training takes the nearest usual value for it, and scores take it as written."
        how.notes.append(wild.note(frame, target.name, y, far, fate, fitting is None))
    if kept.any():
        fate = "Such values are used as they are, and may ruin the model and its scores."
        how.wild_values.append(wild.note(frame, target.name, y, kept, fate, fitting is None))


def _counts_rows(name: str, values: np.ndarray) -> bool:
    if (values % 1 != 0).any() or len(np.unique(values)) < len(values):
        return False
    is_dense = np.ptp(values) < 2 * len(values)
    return bool(is_dense or (np.diff(values) > 0).all() or _ID_NAME.search(name))


def _renames(values: np.ndarray, y: np.ndarray) -> bool:
    """Whether values and targets pair off one to one, over enough repeats to be no accident."""
    known = ~np.isnan(y) & ~np.isnan(values)
    values, y = values[known], y[known]
    count = len(np.unique(y))
    if not 1 < count <= len(y) / 5 or len(np.unique(values)) != count:
        return False
    return len(np.unique(values + 1j * y)) == count


def _linear_parts(numeric: dict[str, np.ndarray], y: np.ndarray) -> list[str]:
    """The features of which the target is a weighted sum, if it is one."""
    known = ~np.isnan(y)
    varying = {name: values[known] for name, values in numeric.items()}
    varying = {name: values for name, values in varying.items() if len(np.unique(values)) > 1}
    if not 0 < len(varying) <= min(_MOST_COLUMNS, known.sum() / 3) or not np.ptp(y[known]):
        return []
    table = np.column_stack([*varying.values(), y[known]])
    table = (table - table.mean(0)) / table.std(0)
    weights = np.linalg.lstsq(table[:, :-1], table[:, -1])[0]
    if np.std(table[:, :-1] @ weights - table[:, -1]) > 0.005:
        return []
    return [name for name, weight in zip(varying, weights, strict=True) if abs(weight) > 0.01]
