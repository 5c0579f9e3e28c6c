"""The target column as class numbers, or as numbers in their own units."""

import re
from typing import Any, Literal, TypeAlias

import numpy as np

from ocljax.core.errors import InputError
from ocljax.data import limits
from ocljax.data.encode.column_kinds import holds_codes, merged_labels
from ocljax.data.read.conventions import Added, Conventions, Record
from ocljax.data.read.frame import Frame
from ocljax.data.read.labels import Labels, label_key, missing_among, number_of, read_labels
from ocljax.data.read.numbers import read_numbers, scan_numbers, texts_in

TaskName: TypeAlias = Literal["classification", "regression"]

_MOST_NUMBERED_CLASSES = 20


class Target(Record):
    """The column that is predicted.

    Attributes:
        classes: The user's own spellings, or None for a regression.
        is_text: Whether a typed source, such as Parquet, stores the classes as strings.
        is_bounded: Whether training clips a regression's outlying targets.
    """

    name: str
    classes: tuple[str, ...] | None
    is_text: Added[bool] = None
    is_bounded: Added[bool] = None

    @property
    def task(self) -> TaskName:
        return "regression" if self.classes is None else "classification"

    @property
    def values(self) -> list[Any]:
        """The classes in the labels' own type: truth values, numbers or text."""
        names = list(self.classes or ())
        keys = list(map(label_key, names))
        numbers: list[Any] = list(map(number_of, keys))
        is_padded = any(re.match("0[0-9]", name) for name in names)
        if self.is_text or is_padded or None in numbers or len(set(numbers)) < len(names):
            return names
        if set(keys) <= {"true", "false"}:
            return list(map(bool, numbers))
        return list(map(int if all(n == int(n) for n in numbers) else float, numbers))

    def encode(self, frame: Frame, conventions: Conventions) -> np.ndarray:
        """Return the targets as float64: NaN for an empty cell, and all NaN without the column."""
        if self.name not in frame:
            return np.full(len(frame), np.nan)
        if self.classes is None:
            otherwise = "If the column holds classes, set data.task to classification."
            return read_numbers(frame, self.name, conventions, otherwise)
        place_of, labels = self.numbers(conventions), self.labels(frame, conventions)
        numbers = labels.mapped([place_of.get(key, -2) for key in labels.keys])
        if (numbers == -2).any():
            known = ", ".join(self.classes[:20])
            problem = f"is not one of the classes ({known}). Correct it, or add it to data.classes."
            raise frame.refuse(self.name, int(numbers.argmin()), problem)
        return np.where(numbers < 0, np.nan, numbers)

    def numbers(self, conventions: Conventions) -> dict[str, int]:
        """Each class's number, by its key."""
        keys = (label_key(name, conventions.exact_labels) for name in self.classes or ())
        return {key: number for number, key in enumerate(keys)}

    def labels(self, frame: Frame, conventions: Conventions) -> Labels:
        known = self.numbers(conventions)
        missing = missing_among(list(known), conventions)
        return read_labels(frame, self.name, conventions, known, missing)

    def new_classes(self, frame: Frame, conventions: Conventions) -> list[str]:
        """The labels in `frame` that `encode` would refuse."""
        if self.classes is None or self.name not in frame:
            return []
        labels = self.labels(frame, conventions)
        fresh = set(labels.keys).difference(self.numbers(conventions))
        return [labels.names[index] for index in labels.order if labels.keys[index] in fresh]


def fit_target(
    frame: Frame,
    name: str,
    task: TaskName | None,
    conventions: Conventions,
    classes: list[str] | None = None,
) -> Target:
    """Find the task and the classes. Whole numbers with few distinct values are classes."""
    is_typed = all(origin.separator is None for origin in frame.origins_of(name))
    has_text = texts_in(frame, name).null_count == frame[name].null_count < len(frame)
    is_text = is_typed and has_text and frame.origins_of(name)[0].format != "ARFF"
    if classes is not None:
        target = Target(name=name, classes=tuple(classes), is_text=is_text or None)
        if task == "regression" or len(target.numbers(conventions)) < max(1, len(classes)):
            raise InputError(
                "data.classes must list each class of a classification task once. Classes that "
                "differ only in spelling need data.exact_labels."
            )
        return target
    if task == "regression" or (task is None and _looks_continuous(frame, name, conventions)):
        return Target(name=name, classes=None)
    labels = merged_labels(frame, name, conventions, are_codes=False)
    if len(labels.keys) > limits.CLASSES:
        raise InputError(
            f"Column '{name}' has {len(labels.keys):,} classes, and the limit is "
            f"{limits.CLASSES:,}. Check data.target, or set data.task to regression."
        )
    missing = () if frame.is_nominal(name) else missing_among(labels.keys, conventions)
    found = [labels.names[index] for index in labels.order if labels.keys[index] not in missing]
    if not found:
        raise InputError(f"Column '{name}' of {frame.name} is empty. Check data.target.")
    return Target(name=name, classes=tuple(found), is_text=is_text or None)


def _looks_continuous(frame: Frame, name: str, conventions: Conventions) -> bool:
    if frame.is_nominal(name) or holds_codes(frame, name):
        return False
    numbers = scan_numbers(frame, name, conventions)
    values = numbers.values[np.isfinite(numbers.values)]
    whole = values[values % 1 == 0]
    count, fractions = len(np.unique(whole)), len(values) - len(whole)
    is_odd = len(values) >= 5 * count + fractions and 0 < fractions <= max(1, len(values) // 100)
    if numbers.are_most and is_odd and 1 < count <= _MOST_NUMBERED_CLASSES:
        problem = (
            f"is a fraction among {count} different whole numbers. If those are classes, correct "
            "the cell; if not, set data.task to regression."
        )
        raise frame.refuse(name, (numbers.values % 1 > 0).argmax(), problem)
    return numbers.are_most and (count > _MOST_NUMBERED_CLASSES or fractions > 0)
