"""The settings that say what a file's columns are, and how its cells are spelled."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from ocljax.core.errors import InputError
from ocljax.data import limits
from ocljax.data.encode.target import TaskName
from ocljax.data.read.conventions import Conventions, DateOrder, DecimalMark
from ocljax.data.read.frame import Frame, normalised
from ocljax.data.read.numbers import scan_numbers
from ocljax.data.read.reading import read_frame, table_files
from ocljax.data.read.times import time_columns


@dataclass(frozen=True, kw_only=True)
class _Common:
    target: str
    task: TaskName | None = None
    classes: list[str | int | float] | None = None
    time: str | list[str] | None = None
    image: str | None = None
    weight: str | None = None
    decimal: DecimalMark | None = None
    date_order: DateOrder | None = None
    encoding: str | None = None
    missing: list[str | int | float] | dict[str, list[float]] | None = None
    columns: list[str] | None = None
    sheet: str | None = None
    labels: str | None = None
    exact_labels: bool = False
    features: list[str] | None = None
    categorical: list[str] | None = None
    numeric: list[str] | None = None
    wild: Literal["missing", "keep"] = "missing"
    spare_categories: Annotated[int, Field(ge=0, le=limits.CATEGORIES)] | None = None


@dataclass(frozen=True, kw_only=True)
class ImageRoles(_Common):
    target: str = "label"


@dataclass(frozen=True, kw_only=True)
class Roles(_Common):
    """Its fields are the `data` settings of the same names; see docs/data.md."""

    text: str | None = None

    @property
    def conventions(self) -> Conventions:
        codes = self.missing if isinstance(self.missing, dict) else {}
        return Conventions(
            decimal=self.decimal,
            date_order=self.date_order,
            encoding=self.encoding,
            missing=tuple(map(str, self.missing)) if isinstance(self.missing, list) else None,
            codes={normalised(name): tuple(values) for name, values in codes.items()} or None,
            columns=tuple(self.columns or ()) or None,
            sheet=self.sheet,
            exact_labels=self.exact_labels or None,
            revised=True,
        )

    def read(self, path: str | Path) -> Frame:
        target = None if self.labels else self.target
        named = [target, *time_columns(self.time), self.text, self.image, *(self.features or ())]
        apart = table_files(self.labels, "data.labels") if self.labels else []
        return self.completed(read_frame(path, list(filter(None, named)), self.conventions, apart))

    def completed(self, frame: Frame) -> Frame:
        """Join any separate labels file to `frame`, and check the columns in `data.missing`."""
        frame = self._with_labels(frame, self.labels) if self.labels else frame
        for name in self.missing if isinstance(self.missing, dict) else ():
            frame.find(name, "data.missing")
        return frame

    def _with_labels(self, frame: Frame, path: str) -> Frame:
        if self.target in frame:
            raise InputError(f"{frame.name} has a column '{self.target}'. Remove data.labels.")
        # A file of labels is often one column without a header.
        bare = Conventions(encoding=self.encoding, columns=(self.target,))
        labels = read_frame(path, [self.target], bare)
        name = labels.find(self.target, "data.labels")
        if len(labels) != len(frame):
            raise InputError(
                f"{labels.name} has {len(labels):,} labels for the {len(frame):,} rows of "
                f"{frame.name}. Give one for each row, in the same order, with NA for none, and "
                f"with no header but '{self.target}'."
            )
        return frame.adding({name: labels[name]}, labels).noting(*labels.notes)

    def categorical_names(self, frame: Frame) -> list[str]:
        return [frame.find(name, "data.categorical") for name in self.categorical or ()]

    def numeric_names(self, frame: Frame) -> list[str]:
        """Return the columns to read as numbers even if their cells have leading zeros."""
        names = [frame.find(name, "data.numeric") for name in self.numeric or ()]
        if both := set(names).intersection(self.categorical_names(frame)):
            raise InputError(f"'{both.pop()}' is in data.numeric and data.categorical. Keep one.")
        head, times = (
            frame.head(1000),
            (frame.find(n, "data.time") for n in time_columns(self.time)),
        )
        return names + [n for n in times if scan_numbers(head, n, self.conventions).are_most]

    def feature_names(self, frame: Frame, apart: Sequence[str] = ()) -> list[str]:
        """Return the names of the feature columns.

        The time, the weight and the columns in `apart` are features only if they are listed. With a
        text or an image, that holds for every column.
        """
        target, categorical = frame.find(self.target, "data.target"), self.categorical_names(frame)
        if self.text is not None or self.image is not None:
            if self.text and self.image:
                raise InputError("A model reads one of data.text and data.image. Remove the other.")
            setting = "data.text" if self.image is None else "data.image"
            own = frame.find(self.text or self.image or "", setting)
            if own == target:
                raise InputError(f"'{target}' is both {setting} and data.target. Change one.")
            names = self._listed(frame, self.features or categorical)
            if own in names:
                raise InputError(f"'{own}' is {setting}. Remove it from the features.")
            return names
        if self.features is None:
            named = [*time_columns(self.time), *apart, *filter(None, [self.weight])]
            others = {frame.find(name) for name in named if name in frame}
            left_out = others.difference(categorical) | {target}
            return [name for name in frame.columns if name not in left_out]
        return self._listed(frame, self.features)

    def _listed(self, frame: Frame, features: list[str]) -> list[str]:
        target, categorical = frame.find(self.target, "data.target"), self.categorical_names(frame)
        names = [frame.find(name, "data.features") for name in features]
        if target in names:
            raise InputError(f"The target '{target}' is among data.features. Remove it from them.")
        if stray := [name for name in categorical if name not in names]:
            raise InputError(f"'{stray[0]}' is in data.categorical. Add it to data.features too.")
        return names
