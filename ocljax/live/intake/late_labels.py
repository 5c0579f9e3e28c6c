"""Labels that arrive after their rows, matched to them by id."""

import pandas as pd
import pyarrow as pa

from ocljax.core.errors import InputError
from ocljax.data.read.reading import read_frame
from ocljax.live.intake.rows import as_configured, batch_labels, label_notes, read_ids, store_labels
from ocljax.live.intake.sources import Source, read_source
from ocljax.live.storage.batches import labelled_rows
from ocljax.live.storage.folder import StateFolder
from ocljax.live.storage.records import StoredBatch, Version
from ocljax.live.storage.settings import Settings


def take_labels(
    folder: StateFolder, settings: Settings, source: Source
) -> tuple[StoredBatch | None, list[str]]:
    """Store the labels that are new, if any, as a batch of their own for the gate to judge."""
    version, column = folder.version(), settings.live.id
    encoder = as_configured(version.encoder, settings.config)
    if column is None:
        raise InputError(
            "Late labels find their rows by id, and this model has no id column. Set live.id in "
            "the config, or add live.id=COLUMN to each update and to this command."
        )
    names = [column, encoder.target.name]
    frame = read_source(source, lambda path: read_frame(path, names, encoder.conventions))
    frame.find(column, "live.id")
    frame.find(encoder.target.name, "data.target")
    labels = batch_labels(frame, encoder, settings)
    columns = {"id": read_ids(folder, frame, column), "label": labels}
    given = pa.table(columns).drop_null().to_pandas()
    stored = _stored_rows(folder, version)
    given["id"] = _as_stored(given["id"], stored["id"])
    matched = given.merge(stored, on="id").sort_values(["batch", "row"])
    if matched.empty:
        raise InputError(
            f"No labelled row of {frame.name} has the '{column}' of a stored row. Check "
            "the ids, and update with the rows before labelling them."
        )
    notes = [*frame.notes, *label_notes(frame, encoder, labels)]
    if strays := len(given) - len(matched):
        notes.append(f"{strays:,} labels match no row that is stored, and are left out.")
    return store_labels(folder, frame, encoder, matched), notes


def _as_stored(ids: pd.Series, stored: pd.Series) -> pd.Series:
    """Respell ids as they are stored: pandas writes 17 as 17.0 in a column with missing values."""
    bare, stored_bare = (s.str.replace(r"^([0-9]+)\.0$", r"\1", regex=True) for s in (ids, stored))
    twins = bare.map(dict(zip(stored_bare, stored, strict=True)))
    return ids.where(ids.isin(stored) | twins.isna() | twins.isin(ids), twins)


def _stored_rows(folder: StateFolder, version: Version) -> pd.DataFrame:
    """Each id's latest batch and row, with its stored label in the column `held`."""
    numbers = [batch.number for batch in folder.state.batches if batch.kind == "rows"]
    rows = labelled_rows(folder, numbers, version.labels)
    rows = rows[rows["id"].notna()].drop_duplicates("id", keep="last")
    return rows.astype({"id": str}).rename(columns={"label": "held"})
