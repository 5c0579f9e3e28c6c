"""A version in memory, and its predictions for a batch."""

import json
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ocljax.core.errors import InputError
from ocljax.core.host_rows import HostRows
from ocljax.core.mixed_rows import with_columns_of, without_columns
from ocljax.data.encode.basis import TabularRows
from ocljax.data.encode.features import Encoding
from ocljax.data.encode.label_history import Beside, Facts
from ocljax.data.read.frame import Frame, normalised, shown
from ocljax.live.checks.alarms import input_alarms
from ocljax.live.checks.reference import Reference, load_reference
from ocljax.live.intake.rows import as_configured, encoded
from ocljax.live.intake.sources import Source, read_batch
from ocljax.live.storage.assets import stored_settings
from ocljax.live.storage.columns import (
    Columns,
    columns_beside,
    measured_columns,
    measures,
    table_columns,
)
from ocljax.live.storage.folder import StateFolder
from ocljax.live.storage.network import (
    BACKBONE,
    Network,
    load_backbone,
    load_network,
    load_past,
    probabilities_of,
)
from ocljax.live.storage.records import Alarm
from ocljax.live.storage.settings import Overrides, checked


@dataclass(frozen=True)
class Answers:
    """The model's outputs for a batch's `readable` rows, with any alarms and notes."""

    readable: np.ndarray
    outputs: np.ndarray
    alarms: list[Alarm]
    notes: list[str]


class Predictor:
    """Predicts with the version that served when `folder` was read. Threads may share it."""

    def __init__(self, folder: StateFolder, overrides: Overrides) -> None:
        self.folder, self.version = folder, folder.version()
        self.settings = stored_settings(folder, overrides)
        self.encoder = as_configured(self.version.encoder, self.settings.config)
        self.notes = list(folder.notes)
        try:
            self.reference: Reference | None = load_reference(folder, self.version)
        except InputError as error:
            # The weights are all that a prediction needs.
            self.reference = None
            self.notes.append(f"The rows were not checked: {error}")
        self._lock = threading.Lock()
        self._network: Network | None = None
        self._backbone: Any = None
        self._past = load_past(folder, self.version) if self.encoder.history else None

    @property
    def network(self) -> Network:
        """The model, which the first call of `answer` loads, as that needs the inputs' shape."""
        assert self._network
        return self._network

    def answer(self, frame: Frame, *, every_row: bool) -> Answers:
        config = self.settings.config
        # Keep the encoder fixed, so that no prediction depends on the other rows in its batch.
        how = Encoding(learn=False, is_live=True)
        x, readable, encoder, notes = encoded(frame, self.encoder, config, how)
        rows = without_columns(x)
        trained = self._trained_inputs(rows)
        inputs = with_columns_of(x, trained)
        if encoder.history and self._past and isinstance(x, TabularRows):
            inputs = Beside(x, encoder.history.columns(Facts.of(x), self._past))
        with self._lock:
            self._network = self._network or load_network(self.folder, self.version, config, inputs)
        alarms = []
        if self.reference:
            kind = encoder.inputs.kind
            columns: Columns
            if kind == "table":
                columns = table_columns(frame, encoder)
            else:
                frozen = {} if trained is rows else measures(trained, "features")
                columns = measured_columns(measures(rows, kind) | frozen)
                columns = {**columns, **columns_beside(frame.take(readable), encoder)}
            alarms = input_alarms(self.reference, columns, encoder, every_row=every_row)
            alarms = checked(alarms, self.settings.live, encoder)
        outputs = self.network.outputs(inputs)
        return Answers(readable, outputs, alarms, [*frame.notes, *notes, *self.notes])

    def predict(self, source: Source) -> pd.DataFrame:
        """Return a row for each input row. `attrs` has the `version`, `notes` and `alarms`."""
        frame = read_batch(source, self.encoder, keeps_empty=True)
        classes = self.encoder.target.classes
        answers = self.answer(frame, every_row=True)
        decided = self.network.decide(answers.outputs)
        columns: dict[str, Any] = {"prediction": decided}
        if band := self.network.band:
            columns |= zip(("low", "high"), band.around(decided), strict=True)
        if classes is not None:
            shares, labels = probabilities_of(answers.outputs).T, self.encoder.target.values
            kind = object if isinstance(labels[0], str) else None
            columns = {"prediction": np.array(labels, kind)[decided]}
            columns |= {f"probability_{name}": p for name, p in zip(classes, shares, strict=True)}
        if len(answers.readable) < len(frame):
            spread = pd.DataFrame(columns, index=answers.readable)
            # The NaN of an unreadable row would turn integer classes into floats.
            spread = spread.astype({"prediction": object} if classes else {})
            spread = spread.reindex(range(len(frame)))
            columns = {name: cells.array for name, cells in spread.items()}
        # The user does not know the order in which a folder is read, so add each image's path.
        images = self.encoder.inputs.names if self.encoder.inputs.kind == "image" else []
        for name in (*images, self.settings.live.id):
            if name is not None and name in frame and name not in columns:
                columns = {name: frame.text(name).to_pylist()} | columns
        table = pd.DataFrame(columns, source.index if isinstance(source, pd.DataFrame) else None)
        table.attrs = {
            "version": self.version.number,
            "notes": [*answers.notes, *(alarm.message for alarm in answers.alarms)],
            "alarms": [alarm.model_dump() for alarm in answers.alarms],
        }
        return table

    def predict_json(self, body: str | bytes, images: Path | None) -> dict[str, Any]:
        """Predict for an untrusted JSON request. It may open only images within `images`."""
        try:
            given = json.loads(body)
        except (ValueError, RecursionError):
            raise InputError("The request is not JSON. Send a row, or a list of rows.") from None
        rows = given if isinstance(given, list) else [given]
        if not all(isinstance(row, dict) for row in rows):
            raise InputError("A request is a row, as {column: value}, or a list of such rows.")
        is_image = self.encoder.inputs.kind == "image"
        column = self.encoder.names[0] if is_image else None
        table = self.predict([_confined(row, column, images) for row in rows] if column else rows)
        answer = table.drop(columns=column or []).astype(object)
        return {"rows": answer.where(answer.notna(), None).to_dict("records"), **table.attrs}

    def _trained_inputs(self, x: HostRows) -> HostRows:
        if BACKBONE not in self.folder:
            return x
        with self._lock:
            self._backbone = self._backbone or load_backbone(self.folder, self.settings.config, x)
        return np.concatenate(list(self._backbone(x)))


def _confined(row: dict[str, Any], column: str, images: Path | None) -> dict[str, Any]:
    """The row, with its image's path made absolute within the folder."""
    if images is None:
        raise InputError("This model reads images. Give predict_json the folder that holds them.")

    def path(cell: Any) -> str:
        name = str(cell).replace("\\", "/")
        if "\0" in name or not (found := (images / name).resolve()).is_relative_to(
            images.resolve()
        ):
            raise InputError(f"The image {shown(cell)} is outside the folder of images.")
        return str(found)

    is_image = {name: normalised(name) == normalised(column) for name in row}
    return {name: path(cell) if is_image[name] else cell for name, cell in row.items()}
