"""From a user's settings and file to a fitted encoder, in the order that avoids peeking."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ocljax.core.errors import InputError
from ocljax.data.encoding.encoder import Encoder
from ocljax.data.encoding.features import Features, fit_features
from ocljax.data.encoding.suspects import feature_notes, target_notes
from ocljax.data.encoding.target import Target, TaskName, fit_target
from ocljax.data.encoding.text import Text
from ocljax.data.files.conventions import Conventions
from ocljax.data.files.frame import Frame
from ocljax.data.files.numbers import settle_decimal
from ocljax.data.files.ordering import in_time_order
from ocljax.data.files.reading import read_frame


@dataclass(frozen=True)
class Roles:
    """What the user says of a file's columns. `apart` are not features unless listed as such."""

    target: str
    task: TaskName | None = None
    classes: list[str] | None = None
    time: str | None = None
    features: list[str] | None = None
    categorical: list[str] = field(default_factory=list)
    text: str | None = None
    apart: list[str] = field(default_factory=list)
    conventions: Conventions = field(default_factory=Conventions)

    def read(self, path: str | Path) -> Frame:
        named = [self.target, self.time, self.text, *self.apart, *(self.features or ())]
        return read_frame(path, list(filter(None, named)), self.conventions.encoding)

    def feature_names(self, frame: Frame) -> list[str]:
        target = frame.find(self.target, "data.target")
        categorical = [frame.find(name, "data.categorical") for name in self.categorical]
        if self.text is not None:
            if self.features or self.categorical:
                raise InputError(
                    "A model reads either data.text or data.features and data.categorical. "
                    "Remove one or the other."
                )
            if frame.find(self.text, "data.text") == target:
                raise InputError(f"'{target}' is both data.text and data.target. Change one.")
            return []
        if self.features is None:
            apart = filter(None, [self.time, *self.apart])
            others = {frame.find(name) for name in apart if name in frame}
            names = [name for name in frame.columns if name not in others - set(categorical)]
            return [name for name in names if name != target]
        names = [frame.find(name, "data.features") for name in self.features]
        if target in names:
            raise InputError(f"The target '{target}' is among data.features. Remove it from them.")
        if stray := [name for name in categorical if name not in names]:
            raise InputError(f"'{stray[0]}' is in data.categorical. Add it to data.features too.")
        return names


@dataclass(frozen=True)
class Labelled:
    """A frame in time order, with its targets. Nothing is yet fitted on its features."""

    frame: Frame
    times: np.ndarray | None
    y: np.ndarray
    target: Target
    roles: Roles
    conventions: Conventions

    def fit(self, rows: np.ndarray | None = None) -> tuple[Encoder, list[str]]:
        """An encoder fitted on `rows` (by default all), and the notes on the whole reading."""
        roles, notes = self.roles, [*self.frame.notes, *target_notes(self.target, self.y)]
        inputs: Features | Text
        if roles.text is not None:
            inputs = Text(name=self.frame.find(roles.text))
        else:
            frame = self.frame if rows is None else self.frame.take(rows)
            categorical = [frame.find(name) for name in roles.categorical]
            names = roles.feature_names(frame)
            inputs, remarks = fit_features(frame, names, categorical, self.conventions)
            notes += remarks + feature_notes(frame, inputs, self.target, self.conventions)
        encoder = Encoder(
            inputs=inputs, target=self.target, time=roles.time, conventions=self.conventions
        )
        return encoder, notes


def labelled(frame: Frame, roles: Roles) -> Labelled:
    """Order the rows and read the target. The classes and the file's spelling are known ahead."""
    name = frame.find(roles.target, "data.target")
    categorical = [frame.find(column, "data.categorical") for column in roles.categorical]
    numeric = [column for column in roles.feature_names(frame) if column not in categorical]
    if roles.task != "classification" and roles.classes is None:
        numeric.append(name)
    conventions = settle_decimal(frame, numeric, roles.conventions)
    frame, times, conventions = in_time_order(frame, roles.time, conventions)
    target = fit_target(frame, name, roles.task, conventions, roles.classes)
    y = target.encode(frame, conventions)
    if np.isnan(y).all():
        raise InputError(f"Column '{name}' of {frame.name} is empty. Check data.target.")
    return Labelled(frame, times, y, target, roles, conventions)
