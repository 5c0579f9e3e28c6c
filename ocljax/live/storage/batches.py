"""A stored batch: its rows' ids, parts and labels, and their inputs."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from ocljax.core.host_rows import HostRows
from ocljax.core.mixed_rows import MixedRows
from ocljax.data.encode.basis import TabularRows
from ocljax.data.encode.encoder import Encoder
from ocljax.data.encode.features import Encoding
from ocljax.data.encode.label_history import Beside
from ocljax.data.read.frame import Frame, Origin
from ocljax.data.read.labels import label_key
from ocljax.data.read.typed import from_arrow
from ocljax.live.storage.columns import (
    Columns,
    columns_beside,
    measured_columns,
    measures,
    table_columns,
)
from ocljax.live.storage.folder import StateFolder
from ocljax.live.storage.network import BACKBONE
from ocljax.live.storage.records import StoredBatch
from ocljax.storage.arrays import write_rows


def labels_of(y: np.ndarray, classes: Sequence[str] | None) -> pa.Array:
    """Convert targets for storage. Classes go by name, as versions may number them differently."""
    if classes is None:
        return pa.array(y, mask=np.isnan(y))
    return pa.array([None if np.isnan(v) else classes[int(v)] for v in y], pa.string())


def targets_of(labels: np.ndarray, encoder: Encoder) -> tuple[np.ndarray, Encoder]:
    """Stored labels as numbers, and the encoder with any classes that they add."""
    if encoder.target.classes is None:
        return labels.astype(float), encoder
    index, names = pd.factorize(labels)
    keys = {name: label_key(name, encoder.conventions.exact_labels) for name in names}
    number_of = encoder.target.numbers(encoder.conventions)
    fresh = {keys[name]: name for name in sorted(names) if keys[name] not in number_of}
    number_of |= {key: number for number, key in enumerate(fresh, len(number_of))}
    numbers = np.array([*(number_of[keys[name]] for name in names), np.nan])
    return numbers[index], encoder.with_classes(list(fresh.values()))


def weights_of(rows: pd.DataFrame) -> np.ndarray | None:
    return rows["weight"].to_numpy(float) if "weight" in rows else None


def add_batch(folder: StateFolder, batch: StoredBatch, rows: dict[str, pa.Array]) -> None:
    _add_table(folder, f"batches/{batch.number}/rows.parquet", rows)
    # `state.json` has this too, but may have to be rebuilt.
    folder.add(f"batches/{batch.number}/batch.json", batch.model_dump_json().encode())
    folder.state = folder.state.but(batches=(*folder.state.batches, batch))


def read_rows(folder: StateFolder, batch: int) -> pa.Table:
    """A batch's table of `id`, `part`, `label` and any `weight`.

    A batch of late labels has `batch`, `row` and `label` instead.
    """
    return _read_table(folder, f"batches/{batch}/rows.parquet")


def read_late(folder: StateFolder, batch: int) -> pd.DataFrame:
    return read_rows(folder, batch).to_pandas()


def labelled_rows(folder: StateFolder, batches: Sequence[int], late: Sequence[int]) -> pd.DataFrame:
    """The rows of `batches`, with the `late` batches' labels in place.

    Beside the stored columns it has each row's `batch` and `row`, and its label's `source` batch.
    """
    tables = [read_rows(folder, batch) for batch in batches]
    sizes = np.array([len(table) for table in tables])
    rows = pa.concat_tables(tables, promote_options="permissive").to_pandas()
    labels, source = rows["label"].to_numpy(object, copy=True), np.repeat(batches, sizes)
    starts = np.full(len(folder.state.batches), -1)
    starts[list(batches)] = sizes.cumsum() - sizes
    rows["batch"], rows["row"] = source.copy(), np.arange(len(rows)) - starts[source]
    for batch in late:
        table = read_rows(folder, batch)
        own, row, label = (table[name].to_numpy() for name in ("batch", "row", "label"))
        places = (starts[own] + row)[is_here := starts[own] >= 0]
        labels[places], source[places] = label[is_here], batch
    return rows.assign(label=pd.Series(labels, dtype=object), source=source)


def add_cells(folder: StateFolder, batch: int, frame: Frame, names: Sequence[str]) -> None:
    """Store a table's raw cells, not encoded ones, since each version has its own categories."""
    _add_table(folder, f"batches/{batch}/cells.parquet", {name: frame[name] for name in names})


def add_inputs(folder: StateFolder, batch: int, rows: int, chunks: Iterable[np.ndarray]) -> None:
    """Store token ids, pixels or a frozen backbone's features, which all versions share."""
    with folder.adding(f"batches/{batch}/inputs.npy") as file:
        write_rows(file, rows, chunks)


def add_measures(folder: StateFolder, batch: int, x: HostRows, kind: str) -> None:
    """Store the raw inputs' `measures` for the checks, when only backbone features are kept."""
    folder.add_tensors(f"batches/{batch}/measures.safetensors", measures(x, kind))


def read_columns(folder: StateFolder, batch: int, encoder: Encoder) -> Columns:
    if encoder.inputs.kind == "table":
        return table_columns(*next(read_cells(folder, [batch], encoder)))
    if encoder.beside:
        own = read_columns(folder, batch, encoder.but(beside=None))
        return {**own, **columns_beside(*next(read_cells(folder, [batch], encoder)))}
    x, _ = read_inputs(folder, [batch], encoder)
    if BACKBONE not in folder:
        return measured_columns(measures(x, encoder.inputs.kind))
    name = f"batches/{batch}/measures.safetensors"
    kept = folder.tensors(name) if name in folder else {}
    return measured_columns(dict(sorted(kept.items())) | measures(x, "features"))


@dataclass(frozen=True)
class Joined:
    """Several batches' rows end to end, without copying them."""

    parts: Sequence[HostRows]

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(part.shape[0] for part in self.parts), *self.parts[0].shape[1:]

    @property
    def dtype(self) -> np.dtype:
        return self.parts[0].dtype

    def __getitem__(self, ids: np.ndarray, /) -> np.ndarray:
        rows, start = np.empty((*ids.shape, *self.shape[1:]), self.dtype), 0
        for part in self.parts:
            inside = (ids >= start) & (ids < start + part.shape[0])
            rows[inside] = part[ids[inside] - start]
            start += part.shape[0]
        return rows


def read_inputs(
    folder: StateFolder, batches: Sequence[int], encoder: Encoder, learn: bool = True
) -> tuple[HostRows, Encoder]:
    """The batches' inputs, and the encoder with any categories that they add if it may `learn`."""
    if encoder.inputs.kind != "table":
        paths = (folder.file(f"batches/{batch}/inputs.npy") for batch in batches)
        rows = Joined([np.load(path, mmap_mode="r", allow_pickle=False) for path in paths])
        if not (table := encoder.table):
            return rows, encoder
        columns, table = read_inputs(folder, batches, table, learn)
        return MixedRows(rows, columns), encoder.but(beside=table.inputs)
    parts: list[Any] = []
    for frame, as_written in read_cells(folder, batches, encoder):
        x, grown = as_written.but(inputs=encoder.inputs).x(frame, how=Encoding(learn, is_live=True))
        parts, encoder = [*parts, x], encoder.but(inputs=grown.inputs)
    if not encoder.history:
        return parts[0] if len(parts) == 1 else Joined(parts), encoder
    told = [folder.tensors(f"batches/{batch}/history.safetensors")["columns"] for batch in batches]
    return Beside(TabularRows.joined(parts), np.concatenate(told)), encoder


def add_history(folder: StateFolder, batch: int, columns: np.ndarray) -> None:
    """Store the label-history features that the rows had on arrival, for training to reuse."""
    folder.add_tensors(f"batches/{batch}/history.safetensors", {"columns": columns})


def read_cells(
    folder: StateFolder, batches: Sequence[int], encoder: Encoder
) -> Iterator[tuple[Frame, Encoder]]:
    """Yield a frame and its encoder for each run of batches with one schema and conventions.

    Batches are merged because the overhead of encoding a frame far exceeds the cost of a row.
    """
    stored = folder.state.batches
    each = (
        (stored[n].conventions, _read_table(folder, f"batches/{n}/cells.parquet")) for n in batches
    )
    for (conventions, _), run in itertools.groupby(each, lambda pair: (pair[0], pair[1].schema)):
        table = pa.concat_tables(cells for _, cells in run)
        frame = from_arrow(table, Origin(folder.path / "batches", "Parquet"))
        yield frame, encoder.but(conventions=conventions)


def _read_table(folder: StateFolder, name: str) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(folder.file(name).read_bytes())).read(use_threads=False)


def _add_table(folder: StateFolder, name: str, columns: dict[str, pa.Array]) -> None:
    with folder.adding(name) as file:
        pq.write_table(pa.table(columns), file)
