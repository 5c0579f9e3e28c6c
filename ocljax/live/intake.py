"""From a user's file to a stored batch."""

import hashlib
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ocljax.config.models import tokenizer_for
from ocljax.config.schema import Config
from ocljax.core.errors import InputError
from ocljax.core.host_rows import HostRows
from ocljax.core.mixed_rows import without_columns
from ocljax.data.encode.encoder import Encoder
from ocljax.data.encode.features import Encoding
from ocljax.data.encode.images import Images
from ocljax.data.encode.suspects import note_wild_targets
from ocljax.data.images.survey import Decoding, survey
from ocljax.data.read.frame import Frame, shown
from ocljax.data.read.labels import label_key
from ocljax.data.read.times import read_times, time_columns
from ocljax.data.selection import Selection
from ocljax.data.split.cutting import PERIOD_HOLDOUT
from ocljax.live.batches import add_batch, add_cells, add_inputs, add_measures, labels_of, read_rows
from ocljax.live.network import trained_inputs
from ocljax.live.records import StoredBatch
from ocljax.live.settings import SPELLINGS, Settings
from ocljax.live.sources import Source, read_batch
from ocljax.live.state_folder import StateFolder
from ocljax.storage.cache import fingerprint_of
from ocljax.streams.split import split_rows


def as_configured(encoder: Encoder, config: Config) -> Encoder:
    """A later file may be ambiguous where the first was not, and the command then says how."""
    given = {name: value for name in SPELLINGS if (value := config.data.get(name))}
    return encoder.but(conventions=encoder.conventions.but(**given))


def encoded(
    frame: Frame, encoder: Encoder, config: Config, how: Encoding
) -> tuple[HostRows, np.ndarray, Encoder, list[str]]:
    """The inputs of the rows that can be read, those rows' numbers, the encoder and notes."""
    if not isinstance(encoder.inputs, Images):
        rows, encoder = encoder.x(frame, tokenizer_for(config.model), how)
        return rows, np.arange(len(frame)), encoder, how.all_notes()
    x = encoder.inputs.encode(frame)
    found = survey(x, Decoding(skip_unreadable=config.data["skip_unreadable"], cache=False))
    readable = np.flatnonzero(found.readable)
    rows, encoder = encoder.mixed(Selection(x, readable), frame.take(readable), how)
    return rows, readable, encoder, found.notes + how.all_notes()


def batch_labels(frame: Frame, encoder: Encoder, settings: Settings) -> pa.Array:
    if fresh := encoder.target.new_classes(frame, encoder.conventions):
        if not settings.live.new_classes:
            raise InputError(
                f"Column '{encoder.target.name}' of {frame.name} holds classes that the model has "
                f"never seen: {', '.join(map(shown, fresh[:10]))}. Correct them, or add "
                "live.new_classes=true to the command to learn them."
            )
        encoder = encoder.with_classes(fresh)
    return labels_of(encoder.y(frame), encoder.target.classes)


def label_notes(frame: Frame, encoder: Encoder, labels: pa.Array) -> list[str]:
    how = Encoding(is_live=True)
    if encoder.target.classes is None:
        note_wild_targets(frame, encoder.target, np.asarray(labels, float), None, how)
    return how.all_notes()


def read_ids(folder: StateFolder, frame: Frame, column: str | None) -> pa.Array:
    """Null where a row has none. No id may name two rows."""
    if column is None or column not in frame:
        return pa.nulls(len(frame), pa.string())
    texts = frame.text(column).to_pylist()
    # The ids that a folder of format 1 holds are folded, so later ones must be too.
    ids = pd.Series(
        [(text if folder.state.format > 1 else label_key(text)) or None for text in texts]
    )
    if (again := ids.duplicated() & ids.notna()).any():
        problem = "an earlier row holds too. Give each row its own id, or change live.id."
        if texts.index(texts[row := int(again.argmax())]) == row:
            problem = (
                "differs from an earlier row's id only in spelling, and this folder's format "
                "takes them for one. Run init with a new --state folder, to compare ids exactly."
            )
        raise frame.refuse(column, row, problem)
    return pa.array(ids, pa.string(), from_pandas=True)


def parts_of(
    period: int, known: np.ndarray, protected: np.ndarray | None, config: Config
) -> pa.Array:
    """Each row's part, exactly as a backtest would choose it for that period."""
    count, holdout = len(known), config.data["holdout"]
    # A stream needs a period after 0, which one more row supplies.
    split = split_rows(
        np.append(np.full(count, period), period + 1),
        np.append(known, False),
        np.append(np.zeros(count, bool) if protected is None else protected, False),
        PERIOD_HOLDOUT if holdout is None else holdout,
        config.data["seed"],
    )
    parts = np.full(count, "unused", object)
    parts[split.train[period]], parts[split.heldout[period]] = "train", "heldout"
    parts[split.regression_train] = "regression_train"
    parts[split.regression_test] = "regression_test"
    return pa.array(parts, pa.string())


def content_of(frame: Frame, encoder: Encoder, x: HostRows, *columns: pa.Array) -> str:
    """A fingerprint that no file name, extra column, or order of rows or columns changes."""
    cells = [column.to_pylist() for column in columns]
    if encoder.inputs.kind == "image":
        rows = (x[np.array([row])] for row in range(len(frame)))
        cells.append([hashlib.sha256(row.tobytes()).hexdigest() for row in rows])
    if names := encoder.names[encoder.inputs.kind == "image" :]:
        for texts, index in map(frame.distinct, names):
            keys = [label_key(text, encoder.conventions.exact_labels) for text in texts]
            cells.append(np.array(keys, object)[index])
        if encoder.has_times(frame):
            times = read_times(frame, encoder.time, encoder.conventions).values
            is_date = times.dtype.kind == "M"
            cells.append((times.astype("M8[us]") if is_date else times).astype(float).tolist())
    return fingerprint_of("\n".join(sorted(map(repr, zip(*cells, strict=True)))))


def store_rows(
    folder: StateFolder,
    config: Config,
    frame: Frame,
    encoder: Encoder,
    x: HostRows,
    rows: dict[str, pa.Array],
) -> StoredBatch:
    """Store a batch of rows, unless the folder holds it already."""
    x = without_columns(x)
    fingerprint = content_of(frame, encoder, x, rows["id"], rows["label"])
    batch = new_batch(folder, "rows", frame, fingerprint, rows["label"], encoder)
    if batch.number == len(folder.state.batches):
        if table := encoder.table:
            add_cells(folder, batch.number, frame, table.needed)
        if encoder.inputs.kind != "table":
            add_inputs(folder, batch.number, len(frame), trained_inputs(folder, config, x))
            if config.model.get("freeze"):
                add_measures(folder, batch.number, x, encoder.inputs.kind)
        add_batch(folder, batch, rows)
    return batch


def new_batch(
    folder: StateFolder, kind: str, frame: Frame, content: str, labels: pa.Array, encoder: Encoder
) -> StoredBatch:
    """The stored batch with this content, or else the record of the next one."""
    stored = folder.state.batches
    same = (batch for batch in stored if (batch.kind, batch.fingerprint) == (kind, content))
    return next(same, None) or StoredBatch(
        number=len(stored),
        kind=kind,  # type: ignore[arg-type]
        file=frame.name,
        fingerprint=content,
        rows=len(labels),
        labelled=len(labels) - labels.null_count,
        conventions=encoder.conventions,
    )


def take_rows(
    folder: StateFolder, settings: Settings, source: Source
) -> tuple[StoredBatch, list[str]]:
    """Read, check and store the next batch. Also returns notes on it."""
    version, column = folder.version(), settings.live.id
    encoder = as_configured(version.encoder, settings.config)
    frame = read_batch(source, encoder)
    lacking: dict[Any, str] = {
        **dict.fromkeys(time_columns(encoder.time), "its rows are taken in file order"),
        column: "no late label can be added to it",
        encoder.target.name: "it has no labels",
    }
    for name, consequence in lacking.items():
        if name and name not in frame:
            frame = frame.noting(f"{frame.name} has no column '{name}', so {consequence}.")
    if encoder.has_times(frame):
        frame, encoder = encoder.in_time_order(frame)
    x, readable, encoder, notes = encoded(frame, encoder, settings.config, Encoding(is_live=True))
    frame = frame.take(readable)
    labels = batch_labels(frame, encoder, settings)
    notes += label_notes(frame, encoder, labels)
    parts = parts_of(len(version.periods), np.ones(len(frame), bool), None, settings.config)
    rows = {"id": read_ids(folder, frame, column), "part": parts, "label": labels}
    batch = store_rows(folder, settings.config, frame, encoder, x, rows)
    if not version.has_learned(batch.number):
        notes += _overlap(
            folder, version.periods[-settings.config.protocol["window"] :], rows["id"]
        )
    return batch, [*frame.notes, *notes]


def _overlap(folder: StateFolder, batches: tuple[int, ...], ids: pa.Array) -> list[str]:
    known = set(ids.drop_null().to_pylist())
    counts = {batch: read_rows(folder, batch)["id"].isin(known).sum() for batch in batches}
    return [
        f"{count:,} rows have ids that batch {batch} holds too, and now count twice. To add labels "
        "to earlier rows, use `ocljax label`."
        for batch, count in counts.items()
        if count
    ]
