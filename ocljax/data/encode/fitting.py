"""Fitting an encoder to a user's frame, in an order that avoids look-ahead leakage."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ocljax.core.errors import InputError
from ocljax.data.encode import wild
from ocljax.data.encode.column_kinds import settle_decimal, settle_units
from ocljax.data.encode.encoder import Encoder
from ocljax.data.encode.features import Encoding, Features, fit_features
from ocljax.data.encode.images import Images, fit_images
from ocljax.data.encode.ordering import in_time_order
from ocljax.data.encode.roles import Roles
from ocljax.data.encode.suspects import feature_notes, guess_notes, note_wild_targets, target_notes
from ocljax.data.encode.target import Target, fit_target
from ocljax.data.encode.text import Text
from ocljax.data.encode.weights import read_weights
from ocljax.data.read.conventions import Conventions
from ocljax.data.read.frame import Frame, normalised
from ocljax.data.read.numbers import scan_numbers
from ocljax.data.read.times import Times
from ocljax.data.request import Framing, Tabular


@dataclass(frozen=True)
class Labelled:
    """A frame in time order, with its targets. Nothing is yet fitted on its `features`."""

    frame: Frame
    times: Times | None
    y: np.ndarray
    target: Target
    features: list[str]
    roles: Roles
    conventions: Conventions

    def take(self, rows: np.ndarray) -> "Labelled":
        times = None if self.times is None else self.times.take(rows)
        return replace(self, frame=self.frame.take(rows), times=times, y=self.y[rows])

    @property
    def weights(self) -> np.ndarray | None:
        if (column := self.roles.weight) is None:
            return None
        if self.frame.find(column, "data.weight") == self.target.name:
            raise InputError(f"'{column}' is both data.weight and data.target. Change one.")
        return read_weights(self.frame, column, self.conventions, ~np.isnan(self.y))

    @property
    def notes(self) -> list[str]:
        return [*self.frame.notes, *target_notes(self.target, self.y)]

    def encoding(self, fitting: np.ndarray) -> Encoding:
        """Return a new `Encoding` for these rows, holding any notes on outlying targets."""
        note_wild_targets(self.frame, self.target, self.y, fitting, how := Encoding())
        return how

    def fit(
        self,
        rows: np.ndarray | None = None,
        size: int | list[int] | None = None,
        tabular: Tabular | None = None,
        framing: Framing | None = None,
    ) -> tuple[Encoder, list[str]]:
        """An encoder fitted on `rows` (by default all), and the notes on the whole reading."""
        if self.roles.text is not None:
            return self.fit_beside(Text(name=self.frame.find(self.roles.text)), rows)
        frame = self.frame if rows is None else self.frame.take(rows)
        if self.roles.image is not None:
            return self.with_inputs(fit_images(frame, self.roles.image, size, framing))
        return self._fit_table(frame, tabular)

    def fit_beside(
        self, inputs: Text | Images, rows: np.ndarray | None
    ) -> tuple[Encoder, list[str]]:
        """An encoder of `inputs`, and of any features that go with them."""
        if not self.features:
            return self.with_inputs(inputs)
        table, notes = self._fit_table(self.frame if rows is None else self.frame.take(rows), None)
        return table.but(inputs=inputs, beside=table.inputs), notes

    def _fit_table(self, frame: Frame, tabular: Tabular | None) -> tuple[Encoder, list[str]]:
        features, remarks = fit_features(
            frame,
            self.features,
            self.roles.categorical_names(frame),
            self.roles.numeric_names(frame),
            self.conventions,
            bounded=self.roles.wild != "keep",
            spare=self.roles.spare_categories,
            embedded=tabular is not None,
        )
        encoder, notes = self.with_inputs(features)
        if tabular:
            encoder = encoder.with_basis(frame, calendar=tabular.calendar)
        return encoder, notes + remarks + feature_notes(
            frame, self.frame, features, self.target, self.conventions
        )

    def with_inputs(self, inputs: Features | Text | Images) -> tuple[Encoder, list[str]]:
        given, conventions = self.roles.time, self.conventions
        time = tuple(given) if isinstance(given, list) else given
        encoder = Encoder(inputs=inputs, target=self.target, time=time, conventions=conventions)
        return encoder.but(weight=self.roles.weight), self.notes


def labelled(frame: Frame, roles: Roles, apart: Sequence[str] = ()) -> Labelled:
    """Sort the rows by time and read the target. Classes and conventions use the whole file.

    Args:
        apart: Columns that are not features unless `roles` lists them.
    """
    name, features = frame.find(roles.target, "data.target"), roles.feature_names(frame, apart)
    categorical = roles.categorical_names(frame)
    listed = roles.numeric_names(frame)
    numeric = [c for c in features if c in listed or not (c in categorical or frame.is_nominal(c))]
    if roles.task == "regression" or not (roles.task or roles.classes or frame.is_nominal(name)):
        numeric.append(name)
    numeric += [frame.find(roles.weight, "data.weight")] if roles.weight else []
    conventions = settle_decimal(frame, numeric, settle_units(frame, numeric, roles.conventions))
    frame, times, conventions = in_time_order(frame, roles.time, conventions)
    if roles.wild != "keep" and roles.classes is None and not frame.is_nominal(name):
        frame, conventions = _with_target_codes(frame, name, conventions)
    classes, task = None if roles.classes is None else list(map(str, roles.classes)), roles.task
    target = fit_target(frame, name, task, conventions, classes)
    if target.classes is None and roles.wild != "keep":
        target = target.but(is_bounded=True)
    y = target.encode(frame, conventions)
    if np.isnan(y).all():
        raise InputError(f"Column '{name}' of {frame.name} is empty. Check data.target.")
    frame = frame.noting(
        *guess_notes(frame, target, y, conventions, not (task or classes or frame.is_nominal(name)))
    )
    return Labelled(frame, times, y, target, features, roles, conventions)


def _with_target_codes(
    frame: Frame, name: str, conventions: Conventions
) -> tuple[Frame, Conventions]:
    """Add to `conventions` any target values, such as -999, that mean "no label", with a note."""
    if not scan_numbers(frame.head(1000), name, conventions).are_most:
        return frame, conventions
    values = scan_numbers(frame, name, conventions).values
    if not len(found := wild.target_codes(values)):
        return frame, conventions
    problem = "is taken for a code for no label. If it is a real one, set data.wild to keep."
    frame = frame.noting(*(str(frame.refuse(name, (values == c).argmax(), problem)) for c in found))
    codes, key = conventions.codes or {}, normalised(name)
    return frame, conventions.but(codes=codes | {key: (*codes.get(key, ()), *found.tolist())})
