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
from ocljax.data.encode.label_history import Facts
from ocljax.data.encode.suspects import note_wild_targets
from ocljax.data.encode.weights import read_weights
from ocljax.data.images.survey import Decoding, survey
from ocljax.data.read.frame import Frame, shown
from ocljax.data.read.labels import label_key
from ocljax.data.read.times import read_times, time_columns
from ocljax.data.selection import Selection
from ocljax.data.split.cutting import PERIOD_HOLDOUT
from ocljax.live.intake.overlap import overlap
from ocljax.live.intake.sources import Source, read_batch
from ocljax.live.storage.batches import (
    add_batch,
    add_cells,
    add_history,
    add_inputs,
    add_measures,
    labels_of,
    read_inputs,
)
from ocljax.live.storage.folder import StateFolder
from ocljax.live.storage.network import load_past, trained_inputs
from ocljax.live.storage.records import StoredBatch
from ocljax.live.storage.served import add_keys, add_served, keys_of, outputs_of
from ocljax.live.storage.settings import SPELLINGS, Settings
from ocljax.storage.cache import fingerprint_of
from ocljax.streams.split import split_rows


def as_configured(encoder: Encoder, config: Config) -> Encoder:
    """Apply the config's decimal, date order and encoding, since a later file may be ambiguous."""
    given = {name: value for name in SPELLINGS if (value := config.data.get(name))}
    return encoder.but(conventions=encoder.conventions.but(**given))


def encoded(
    frame: Frame, encoder: Encoder, config: Config, how: Encoding
) -> tuple[HostRows, np.ndarray, Encoder, list[str]]:
    """Encode a frame. Returns the readable rows' inputs, their indices, the encoder and notes."""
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
    """Read each row's id, or null where it has none. Duplicate ids are refused."""
    if column is None or column not in frame:
        return pa.nulls(len(frame), pa.string())
    texts = frame.text(column).to_pylist()
    ids = pd.Series([(label_key(text) if folder.folds_ids else text) or None for text in texts])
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
    """Assign each row to train, held-out or the regression set, exactly as a backtest would."""
    count, holdout = len(known), config.data["holdout"]
    holdout = PERIOD_HOLDOUT if holdout is None else holdout
    # A stream needs a period after 0, which one more row supplies.
    split = split_rows(
        np.append(np.full(count, period), period + 1),
        np.append(known, False),
        np.append(np.zeros(count, bool) if protected is None else protected, False),
        holdout,
        config.data["seed"],
    )
    # A backtest drops period 0's unlabelled rows. Here their labels may still come, so split them
    # too.
    aside = np.random.default_rng(config.data["seed"]).random(count) < holdout
    parts = np.where(aside, "heldout", "train").astype(object)
    parts[split.train[period]], parts[split.heldout[period]] = "train", "heldout"
    parts[split.regression_train] = "regression_train"
    parts[split.regression_test] = "regression_test"
    return pa.array(parts, pa.string())


def content_of(frame: Frame, encoder: Encoder, x: HostRows, *columns: pa.Array) -> str:
    """Fingerprint a batch, ignoring its file name, extra columns, and row and column order."""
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
        add_keys(folder, batch.number, keys_of(frame, encoder, x))
        if batch.number:
            _serve(folder, config, batch.number)
    return batch


def _serve(folder: StateFolder, config: Config, batch: int) -> None:
    """Store the serving version's outputs for a batch, and any label-history features."""
    version = folder.version()
    if (history := version.encoder.history) and (past := load_past(folder, version)):
        x: Any = read_inputs(folder, [batch], version.encoder.but(history=None), learn=False)[0]
        add_history(folder, batch, history.columns(Facts.of(x), past))
    add_served(folder, batch, outputs_of(folder, version, config, batch))


def batch_weights(frame: Frame, encoder: Encoder) -> dict[str, pa.Array]:
    """The batch's `weight` column, if any. Unlabelled rows need weights too, for late labels."""
    if encoder.weight is None:
        return {}
    return {"weight": pa.array(read_weights(frame, encoder.weight, encoder.conventions))}


def store_labels(
    folder: StateFolder, frame: Frame, encoder: Encoder, found: pd.DataFrame
) -> StoredBatch | None:
    """Store as a batch the labels in `found` that differ from the stored (`held`) ones, if any."""
    found = found[found["label"].notna()].sort_values(["batch", "row"])
    fresh = found[found["label"].to_numpy(object) != found["held"].to_numpy(object)]
    if fresh.empty:
        return None
    rows = {name: pa.array(fresh[name].tolist()) for name in ("batch", "row", "label")}
    # Hash the earlier label batches too, so that a correction that was undone can be sent again.
    content = repr([folder.version().labels, *(cells.to_pylist() for cells in rows.values())])
    batch = new_batch(folder, "labels", frame, fingerprint_of(content), rows["label"], encoder)
    if batch.number == len(folder.state.batches):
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
) -> tuple[list[StoredBatch], list[str]]:
    """Store a file's new rows, and any new labels for stored ones. Also gives notes."""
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
    ids, x = read_ids(folder, frame, column), without_columns(x)
    whole = new_batch(
        folder, "rows", frame, content_of(frame, encoder, x, ids, labels), labels, encoder
    )
    if whole.number < len(folder.state.batches):
        return [whole], [*frame.notes, *notes]
    given = pa.table({"id": ids, "label": labels}).to_pandas()
    found = overlap(folder, version, keys_of(frame, encoder, x), given)
    notes = [*frame.notes, *notes, *found.notes]
    new, batches = np.setdiff1d(np.arange(len(frame)), found.stored["place"]), []
    if len(new):
        parts = parts_of(len(version.periods), np.ones(len(new), bool), None, settings.config)
        rows = {"id": ids.take(new), "part": parts, "label": labels.take(new)}
        rows |= batch_weights(frame.take(new), encoder)
        batches.append(
            store_rows(folder, settings.config, frame.take(new), encoder, Selection(x, new), rows)
        )
    if len(found.stored) and (late := store_labels(folder, frame, encoder, found.stored)):
        batches.append(late)
    return batches or [folder.state.batches[found.stored["batch"].max()]], notes
