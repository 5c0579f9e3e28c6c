"""Labels that arrive after their rows, matched to them by id."""

from pathlib import Path

import pandas as pd
import pyarrow as pa

from ocljax.core.errors import InputError
from ocljax.data.dataset import fingerprint_of
from ocljax.data.files.reading import read_frame
from ocljax.deploy.batches import add_batch, read_rows
from ocljax.deploy.intake import new_batch, read_ids, read_labels
from ocljax.deploy.records import Batch
from ocljax.deploy.settings import Settings
from ocljax.deploy.state_folder import StateFolder


def take_labels(folder: StateFolder, settings: Settings, path: Path) -> tuple[Batch, list[str]]:
    """Store a file of ids and labels as a batch of its own, which the gate can hold back."""
    encoder, column = folder.version().encoder, settings.live.id
    if column is None:
        raise InputError(
            "Late labels find their rows by id, and this model has no id column. Set live.id in "
            "the config, or add live.id=COLUMN to each update and to this command."
        )
    frame = read_frame(path, [column, encoder.target.name], encoder.conventions.encoding)
    frame.find(column, "live.id"), frame.find(encoder.target.name, "data.target")
    columns = {"id": read_ids(frame, column), "label": read_labels(frame, encoder, settings)}
    given = pa.table(columns).drop_null().to_pandas()
    matched = given.merge(_places(folder), on="id").sort_values(["batch", "row"])
    if matched.empty:
        raise InputError(
            f"No labelled row of {frame.name} has the '{column}' of a row that `ocljax update` "
            "has stored. Check the ids, and update with the rows before labelling them."
        )
    rows = {name: pa.array(matched[name].tolist()) for name in ("batch", "row", "label")}
    content = fingerprint_of(repr([cells.to_pylist() for cells in rows.values()]))
    batch = new_batch(folder, "labels", frame, content, rows["label"], encoder)
    if batch.number == len(folder.state.batches):
        add_batch(folder, batch, rows)
    notes = list(frame.notes)
    if strays := len(given) - len(matched):
        notes.append(f"{strays:,} labels match no row of an earlier update, and are left out.")
    return batch, notes


def _places(folder: StateFolder) -> pd.DataFrame:
    """Each id's batch and row: the latest, if it came twice. The first model's rows are settled."""
    found = [pd.DataFrame({"id": pd.Series(dtype=str), "batch": 0, "row": 0})]
    for batch in folder.state.batches[1:]:
        if batch.kind == "rows":
            ids = read_rows(folder, batch.number)["id"].dropna().astype(str)
            found.append(pd.DataFrame({"id": ids, "batch": batch.number, "row": ids.index}))
    return pd.concat(found).drop_duplicates("id", keep="last")
