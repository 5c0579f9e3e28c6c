"""Encoding a table's columns as a row of numbers, whose width is fixed at fitting."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from ocljax.core.errors import InputError
from ocljax.data import limits
from ocljax.data.encode import wild
from ocljax.data.encode.column_kinds import holds_codes, merged_labels, unit_notes
from ocljax.data.encode.label_notes import category_notes
from ocljax.data.read.conventions import Added, Conventions, Record
from ocljax.data.read.frame import Frame, normalised
from ocljax.data.read.labels import read_labels
from ocljax.data.read.numbers import read_numbers, scan_numbers
from ocljax.streams.arrays import is_constant, mean_and_scale

KEPT_CATEGORIES = 256
SPARE_CATEGORIES = 16
_EMBEDDED_CATEGORIES, _EMBEDDED_SPARE = 2**16, 128
_TALLEST = 6  # Cap on √k, which overweights a column where a few of many categories dominate.
# A column that was constant is rescaled once it moves by `_MOVED` times max(1, |constant|), so that
# its largest move so far maps to `_RESCALED`. Until then, larger values grow logarithmically.
_MOVED, _RESCALED = 50, 3
_CROWDED = 0.1
_MOST_NOTES = 8

_OTHERWISE = "If the column holds categories, list it under data.categorical."


@dataclass
class Encoding:
    """How one frame is to be encoded, and what was found on the way.

    Attributes:
        learn: Whether a row may add a category, or widen a range, for the rows after it.
        is_live: Whether the frame is a later file, for which no setting can change.
        wild_values: Notes on outliers that reach the model unchanged, and may ruin it.
    """

    learn: bool = True
    is_live: bool = False
    notes: list[str] = field(default_factory=list)
    wild_values: list[str] = field(default_factory=list)

    def all_notes(self) -> list[str]:
        """Return the notes, truncated so that a wide table does not bury the run's other notes."""
        notes = [*self.wild_values, *self.notes]
        more = f"{len(notes) - _MOST_NOTES:,} more notes on the columns' values are left out."
        return notes if len(notes) <= _MOST_NOTES + 1 else [*notes[:_MOST_NOTES], more]


class Number(Record):
    """A standardised numeric column.

    A missing value becomes the mean, and is flagged if the fitting rows had any.

    Attributes:
        reach: The largest absolute standardised value so far. If None, outliers are kept.
        was_constant: Whether the column was constant in the fitting rows.
        codes: The numbers that mean "missing". Unset in live folders of formats 1 and 2, which
            reject only the most extreme outliers.
        is_unsigned: Whether no other fitting value was negative, so that -999 can only be a code.
    """

    kind: Literal["number"] = "number"
    name: str
    mean: float
    scale: float
    flags_missing: bool
    reach: Added[float] = None
    was_constant: Added[bool] = None
    codes: Added[tuple[float, ...]] = None
    is_unsigned: Added[bool] = None

    @property
    def width(self) -> int:
        return 1 + self.flags_missing

    def encode(
        self, frame: Frame, conventions: Conventions, how: Encoding
    ) -> tuple[np.ndarray, np.ndarray, "Number"]:
        """Return each row's active slot, the value in that slot, and the updated column."""
        values = read_numbers(frame, self.name, conventions, _OTHERWISE)
        coded = np.isin(values, self.codes) if self.codes else np.zeros(len(values), bool)
        if self.is_unsigned:
            coded[values < 0] |= wild.are_nines(values[values < 0])
        missing = np.isnan(values) | coded
        scaled = np.where(missing, 0, (values - self.mean) / self.scale)
        size, reach, far = np.abs(scaled), self.reach, coded
        if reach is None:
            self._note_kept(frame, values, (size > wild.TAME) | _parted(values, how), how)
        elif self.was_constant:
            scaled, reach = self._once_moved(frame, scaled, reach, how)
        else:
            before, seen = reach, None if self.codes is None else values
            far, reach = wild.far_features(size, before, seen, learn=how.learn)
            self._note_kept(frame, values, ~far & (size > max(wild.FAR, 2 * before)), how)
        # Do not report values that only looked like outliers at the start of a lasting shift.
        if (named := coded | far & (size > (reach or 0))).any():
            fate = "It counts as missing" + ("." if how.is_live else ", unless data.wild is keep.")
            how.notes.append(wild.note(frame, self.name, values, named, fate, how.is_live))
        scaled[missing := missing | far] = self.flags_missing
        if size.max() > 1e30 and (huge := np.abs(scaled) > 1e30).any():
            problem = "dwarfs the column's other values. Correct or empty the cell."
            raise frame.refuse(self.name, int(huge.argmax()), problem)
        return missing * self.flags_missing, scaled, self.but(reach=reach)

    def _once_moved(
        self, frame: Frame, scaled: np.ndarray, reach: float, how: Encoding
    ) -> tuple[np.ndarray, float]:
        """Rescale a column that was constant at fitting. Also return its largest move so far."""
        size = np.abs(scaled)
        most = np.maximum(np.maximum.accumulate(size) if how.learn else size, reach)
        small = scaled
        if self.codes is not None:
            small = np.sign(scaled) * np.minimum(
                size, _RESCALED + np.log(np.maximum(size / _RESCALED, 1))
            )
        if reach <= _MOVED < most.max():
            mend = "raise data.initial_periods or protocol.warmup until it varies in them"
            mend = "run init on rows in which it varies" if how.is_live else mend
            problem = (
                f"is far from {self.mean:.6g}, its only value in the rows that the features are "
                "fitted on. So the column is scaled by its greatest value so far. To give it a "
                f"true scale, {mend}; or leave it out of data.features."
            )
            how.notes.append(str(frame.refuse(self.name, (most > _MOVED).argmax(), problem)))
        rescaled = scaled * (_RESCALED / np.maximum(most, 1))
        return np.where(most > _MOVED, rescaled, small), float(most.max())

    def _note_kept(self, frame: Frame, values: np.ndarray, kept: np.ndarray, how: Encoding) -> None:
        if kept.any():
            fate = "It is used as it is, and may ruin the model."
            how.wild_values.append(wild.note(frame, self.name, values, kept, fate, how.is_live))


def _parted(values: np.ndarray, how: Encoding) -> np.ndarray:
    # A live file of only a few rows is too small to show which values are outliers.
    return np.isin(values, wild.outliers(values)) & (len(values) > 20 or not how.is_live)


class Category(Record):
    """A one-hot column. New values take the free `slots` in turn, then share an overflow slot.

    A missing value is all zeros.

    Attributes:
        spare: How many slots were free at first, if not the usual number.
        grows: Whether the slots double when they run out, as a table of embeddings can.
    """

    kind: Literal["category"] = "category"
    name: str
    values: tuple[str, ...]
    slots: int
    spare: Added[int] = None
    grows: Added[bool] = None

    @property
    def width(self) -> int:
        return self.slots + 1

    @property
    def height(self) -> float:
        """The one-hot value: √k for k fitted categories, so that numbers do not drown it out."""
        spare = SPARE_CATEGORIES if self.spare is None else self.spare
        return min(max(self.slots - spare, 1), _TALLEST**2) ** 0.5

    def encode(
        self, frame: Frame, conventions: Conventions, how: Encoding
    ) -> tuple[np.ndarray, np.ndarray, "Category"]:
        labels = read_labels(frame, self.name, conventions, self.values)
        values, slots = tuple(dict.fromkeys([*self.values, *labels.keys * how.learn])), self.slots
        while self.grows and slots < min(len(values), _EMBEDDED_CATEGORIES):
            slots = min(2 * slots, _EMBEDDED_CATEGORIES)
        slot_of = dict(zip(values, range(slots), strict=False))
        slot = labels.mapped([slot_of.get(key, slots) for key in labels.keys], missing=0)
        if not how.is_live and not conventions.exact_labels:
            how.notes += category_notes(self.name, labels)
        left_over = sum(key not in slot_of for key in labels.keys)
        if left_over > 1 and len(values) > slots - (not self.grows):
            self._note_crowd(frame, slot == slots, left_over, how)
        return (
            slot,
            (labels.of_row >= 0) * self.height,
            self.but(values=values[:slots], slots=slots),
        )

    def _note_crowd(self, frame: Frame, shared: np.ndarray, count: int, how: Encoding) -> None:
        # A column whose values hardly repeat is an id, which more slots would not help.
        stretches = np.array_split(shared, min(20, 1 + len(shared) // 50))
        if max(map(np.mean, stretches)) < _CROWDED or shared.sum() < 2 * count:
            return
        mend = "run init again, and raise" if how.is_live else "raise"
        problem = (
            f"finds no free slot. {count:,} categories in {shared.sum():,} rows share one, so the "
            f"model cannot tell them apart. To give each its own, {mend} data.spare_categories "
            f"by {count:,}."
        )
        how.notes.append(str(frame.refuse(self.name, int(shared.argmax()), problem)))


@dataclass(frozen=True)
class SparseRows:
    """Rows that are made one-hot as they are read: each column has one slot and one value."""

    slots: np.ndarray
    values: np.ndarray
    width: int

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.slots), self.width

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        """The arrays that determine the rows, for fingerprinting."""
        return self.slots, self.values

    def __getitem__(self, ids: np.ndarray, /) -> np.ndarray:
        slots = self.slots[ids]
        rows = np.zeros((*slots.shape[:-1], self.width), self.dtype)
        np.put_along_axis(rows, slots, self.values[ids], axis=-1)
        return rows

    def dense(self) -> np.ndarray:
        rows = np.zeros(self.shape, self.dtype)
        fixed = (self.slots == self.slots[:1]).all(0)
        # Work in blocks that fit in the processor's cache.
        step = max(1, 2**17 // self.width)
        for start in range(0, len(rows), step):
            block = slice(start, start + step)
            slots, values = self.slots[block].T, self.values[block].T
            rows[block].T[slots[fixed, 0]] = values[fixed]
            rows[block][np.arange(slots.shape[1]), slots[~fixed]] = values[~fixed]
        return rows


class Features(Record):
    kind: Literal["table"] = "table"
    columns: tuple[Annotated[Number | Category, Field(discriminator="kind")], ...]

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def width(self) -> int:
        return sum(column.width for column in self.columns)

    def encode(
        self, frame: Frame, conventions: Conventions, how: Encoding
    ) -> tuple[SparseRows, "Features"]:
        slots = np.empty((len(self.columns), len(frame)), np.int32)
        values = np.empty(slots.shape, np.float32)
        grown, start = [], 0
        for index, column in enumerate(self.columns):
            slot, values[index], column = column.encode(frame, conventions, how)
            np.add(slot, start, out=slots[index], dtype=np.int32, casting="unsafe")
            start += column.width
            grown.append(column)
        return SparseRows(slots.T, values.T, start), self.but(columns=tuple(grown))


def fit_features(
    frame: Frame,
    names: Sequence[str],
    categorical: Sequence[str],
    numeric: Sequence[str],
    conventions: Conventions,
    *,
    bounded: bool,
    spare: int | None,
    embedded: bool = False,
) -> tuple[Features, list[str]]:
    """Decide each column's type, scale and categories from `frame`. Also returns notes.

    Args:
        embedded: Whether the model reads a category's slot as one code, so that slots are cheap.
    """
    columns: list[Number | Category] = []
    notes: list[str] = []
    # By name, so that the order of a file's columns changes nothing.
    for name in sorted(set(names), key=normalised):
        is_named = name not in numeric and (frame.is_nominal(name) or holds_codes(frame, name))
        numbers = (
            None if is_named or name in categorical else scan_numbers(frame, name, conventions)
        )
        if numbers is not None and (
            numbers.are_most or (name in numeric and numbers.foreign.any())
        ):
            values = read_numbers(frame, name, conventions, _OTHERWISE)
            columns.append(_fit_number(name, values, bounded))
        elif numbers is None or numbers.foreign.any():
            columns.append(_fit_category(frame, name, conventions, spare, embedded, notes))
            if numbers is not None:
                notes += unit_notes(frame, name, conventions, "list it under data.categorical")
        else:
            notes.append(
                f"Column '{name}' has no value in the {len(frame):,} rows that the features are "
                "fitted on, and is left out."
            )
    features = Features(columns=tuple(columns))
    if not columns:
        raise InputError(
            f"{frame.name} has no feature with a value in its first rows. Check data.features, "
            "or name a text or image column with data.text or data.image."
        )
    if features.width > limits.INPUT_WIDTH and not embedded:
        raise InputError(
            f"The features make {features.width:,} inputs, and the limit is "
            f"{limits.INPUT_WIDTH:,}. List fewer under data.features."
        )
    return features, notes


def _fit_number(name: str, values: np.ndarray, bounded: bool) -> Number:
    strays, codes = wild.unfit(values) if bounded else (False, values[:0])
    # The flag tells a code's rows from the others, so nothing is lost if it was a real value.
    missing = np.isnan(values) | strays | np.isin(values, codes)
    values = values[~missing]
    mean, scale = mean_and_scale(values)
    column = Number(name=name, mean=mean, scale=scale, flags_missing=bool(missing.any()))
    if not bounded:
        return column
    reach = float(np.abs(values - mean).max() / scale)
    facts = {"was_constant": is_constant(values), "is_unsigned": bool(values.min() >= 0)}
    facts = {name: True for name, holds in facts.items() if holds}
    return column.but(reach=reach, codes=tuple(codes.tolist()), **facts)


def _fit_category(
    frame: Frame,
    name: str,
    conventions: Conventions,
    spare: int | None,
    embedded: bool,
    notes: list[str],
) -> Category:
    labels = merged_labels(frame, name, conventions, are_codes=True)
    count = len(labels.keys)
    if count > limits.CATEGORIES:
        raise InputError(
            f"Column '{name}' has {count:,} categories, and the limit is {limits.CATEGORIES:,}. "
            "List the other columns under data.features, or name it as data.text if it is text."
        )
    kept = [key for _, key in sorted(zip(-labels.counts, labels.keys, strict=True))]
    most = _EMBEDDED_CATEGORIES if embedded else KEPT_CATEGORIES
    if grows := embedded and spare is None and count <= most:
        spare = _EMBEDDED_SPARE
    if count > most + (spare or 0):
        notes.append(
            f"Column '{name}' has {count:,} categories. The {most + (spare or 0):,} "
            "commonest are told apart, and the others count as one."
        )
    if count <= most:
        slots = count + (SPARE_CATEGORIES if spare is None else spare)
    else:
        # The usual spare slots would only go to the first of the rare values.
        slots = most + (spare or 0)
    values = tuple(sorted(kept[:slots]))
    return Category(name=name, values=values, slots=slots, spare=spare, grows=grows or None)
