"""Everything that was decided about a user's files, so that later files are read the same way."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, ValidationError

from ocljax.core.errors import InputError
from ocljax.core.host_rows import HostRows
from ocljax.core.mixed_rows import MixedRows
from ocljax.data.encode.basis import Basis, basis_for, dates_of
from ocljax.data.encode.column_kinds import settle_decimal
from ocljax.data.encode.features import Category, Encoding, Features, Number
from ocljax.data.encode.images import Images
from ocljax.data.encode.label_history import History
from ocljax.data.encode.ordering import in_time_order
from ocljax.data.encode.target import Target
from ocljax.data.encode.text import Text
from ocljax.data.images.folders import folder_frame
from ocljax.data.read.conventions import Added, Conventions, Record
from ocljax.data.read.frame import Frame
from ocljax.data.read.reading import is_table_file, read_frame
from ocljax.data.read.times import time_columns
from ocljax.data.request import Tokenizer

_DENSE_BYTES = 2**30


class Encoder(Record):
    """Maps frames to inputs and targets. Methods that learn something return a new encoder.

    Attributes:
        basis: For `model: tabular`, how numbers and dates are expanded into more inputs.
        beside: The table features that accompany a text or an image.
        history: In a live `tabular`, how earlier labels become further inputs.
        weight: The column of row weights.
    """

    format: Literal[1] = 1
    inputs: Annotated[Features | Text | Images, Field(discriminator="kind")]
    target: Target
    time: str | tuple[str, ...] | None
    conventions: Conventions
    basis: Added[Basis] = None
    beside: Added[Features] = None
    history: Added[History] = None
    weight: Added[str] = None

    @property
    def names(self) -> list[str]:
        """The names of the input columns: any text or image column, then the features."""
        return [*self.inputs.names, *(self.beside.names if self.beside else ())]

    @property
    def table(self) -> "Encoder | None":
        """The encoder of the features alone, if there are any."""
        if self.beside:
            return self.but(inputs=self.beside, beside=None)
        return self if isinstance(self.inputs, Features) else None

    @property
    def code_counts(self) -> tuple[int, ...] | None:
        """The number of codes of each categorical column: its slots, plus overflow and missing."""
        if not isinstance(self.inputs, Features):
            return None
        return tuple(c.width + 1 for c in self.inputs.columns if isinstance(c, Category))

    @property
    def dated(self) -> list[str]:
        """The columns that the model reads only for the calendar."""
        times = time_columns(self.time) if self.basis and self.basis.cycles else []
        return [name for name in times if name not in self.names]

    @property
    def needed(self) -> list[str]:
        """The columns that the model's inputs are made of."""
        return [*self.names, *self.dated]

    def check_has_inputs(self, frame: Frame) -> None:
        for name in self.names:
            frame.find(name, "The model needs every feature that it was trained on")
        for name in self.dated:
            frame.find(name, "The model reads each row's date, unless model.calendar is false")

    def read(self, path: str | Path, keeps_empty: bool = False) -> Frame:
        """Read a later file, unsorted. It must have the input columns, and may have others."""
        folder = Path(path).expanduser()
        is_folder = folder.is_dir() and not any(map(is_table_file, folder.iterdir()))
        if isinstance(self.inputs, Images) and is_folder:
            frame = folder_frame(folder, self.inputs.name, self.target.name)
        else:
            expected = [*self.names, self.target.name, *time_columns(self.time)]
            frame = read_frame(path, expected, self.conventions, keeps_empty=keeps_empty)
        self.check_has_inputs(frame)
        return frame

    def has_times(self, frame: Frame) -> bool:
        return bool(self.time) and all(name in frame for name in time_columns(self.time))

    def in_time_order(self, frame: Frame) -> tuple[Frame, "Encoder"]:
        """The rows that have a time, oldest first."""
        frame, _, conventions = in_time_order(frame, self.time, self.conventions)
        return frame, self.but(conventions=conventions)

    def x(
        self, frame: Frame, tokenizer: Tokenizer | None = None, how: Encoding | None = None
    ) -> tuple[HostRows, "Encoder"]:
        """Encode `frame`. Also return the encoder, updated with new categories and ranges.

        Notes for the user are added to `how`.
        """
        if self.beside:
            return self.mixed(self.but(beside=None).x(frame, tokenizer)[0], frame, how)
        if isinstance(self.inputs, Text):
            return self.inputs.encode(frame, tokenizer), self
        if isinstance(self.inputs, Images):
            return self.inputs.encode(frame), self
        conventions = self._settled(frame)
        rows, inputs = self.inputs.encode(frame, conventions, how or Encoding())
        x: HostRows = rows
        if self.basis:
            dates = dates_of(frame, self.time, conventions) if self.basis.cycles else None
            x = self.basis.of_table(inputs, rows, dates)
            if how and self.basis.cycles and (count := np.isnan(x.days).sum()):
                how.notes.append(
                    f"{count:,} of {len(frame):,} rows have no date in {self.time!r}, so the model "
                    "cannot place them in the calendar."
                )
        elif len(frame) * rows.width * rows.dtype.itemsize <= _DENSE_BYTES:
            x = rows.dense()
        return x, self.but(inputs=inputs, conventions=conventions)

    def mixed(
        self, rows: HostRows, frame: Frame, how: Encoding | None = None
    ) -> tuple[HostRows, "Encoder"]:
        """Like `x`, but join the table features to texts or images that are already encoded."""
        if not (self.beside and (table := self.table)):
            return rows, self
        columns, grown = table.x(frame, how=how)
        return MixedRows(rows, columns), grown.but(inputs=self.inputs, beside=grown.inputs)

    def with_basis(self, fitting: Frame, *, calendar: bool) -> "Encoder":
        assert isinstance(self.inputs, Features)
        rows, _ = self.inputs.encode(fitting, self.conventions, Encoding())
        dates = dates_of(fitting, self.time, self.conventions) if calendar and self.time else None
        return self.but(basis=basis_for(self.inputs, rows, dates))

    def y(self, frame: Frame) -> np.ndarray:
        """Class numbers or targets as float64: NaN where a cell, or the column, is absent."""
        return self.target.encode(frame, self._settled(frame))

    def with_classes(self, names: Sequence[str]) -> "Encoder":
        """Add classes after the present ones; `target.new_classes` finds those of a frame."""
        return self.but(target=self.target.but(classes=(*(self.target.classes or ()), *names)))

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Encoder":
        try:
            return cls.model_validate(saved)
        except ValidationError as error:
            where = ".".join(map(str, error.errors()[0]["loc"]))
            raise InputError(
                f"The saved preprocessing is damaged, or is from another version of ocljax "
                f"(at '{where}'). Use the version that wrote it, or start afresh."
            ) from None

    def _settled(self, frame: Frame) -> Conventions:
        features = self.inputs if isinstance(self.inputs, Features) else self.beside
        columns = features.columns if features else ()
        names = [column.name for column in columns if isinstance(column, Number)]
        if self.target.classes is None:
            names.append(self.target.name)
        return settle_decimal(frame, [name for name in names if name in frame], self.conventions)
