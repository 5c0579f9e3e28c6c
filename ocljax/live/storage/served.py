"""What is recorded when a batch arrives: each row's hash and time, and the outputs served."""

import hashlib
from typing import NamedTuple

import numpy as np

from ocljax.config.schema import Config
from ocljax.core.host_rows import HostRows
from ocljax.data.encode.basis import dates_of
from ocljax.data.encode.encoder import Encoder
from ocljax.data.read.frame import Frame
from ocljax.data.read.times import read_times
from ocljax.live.storage.batches import read_cells, read_inputs
from ocljax.live.storage.columns import table_columns
from ocljax.live.storage.folder import StateFolder
from ocljax.live.storage.network import load_network
from ocljax.live.storage.records import Version

_ODD = np.uint64(0x9E3779B97F4A7C15)


class Keys(NamedTuple):
    """Per-row values that identify rows which are sent again.

    Attributes:
        inputs: A hash of the row's inputs, whatever the file's format.
        times: The row's time as a number, or NaN.
        dates: That time as seconds since 1970, if it is a date.
    """

    inputs: np.ndarray
    times: np.ndarray
    dates: np.ndarray


class Served(NamedTuple):
    """A version's outputs for a batch: logits, or one value a row in the target's own units."""

    outputs: np.ndarray
    version: int


def keys_of(frame: Frame | None, encoder: Encoder, x: HostRows) -> Keys:
    """Compute each row's hash and time. The values of `x` are read only for texts or images."""

    def hashed(content: bytes) -> int:
        return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())

    columns, rows = [], x.shape[0]
    if encoder.inputs.kind != "table":
        each = (hashed(x[np.array([row])].tobytes()) for row in range(rows))
        columns.append(np.fromiter(each, np.uint64, rows))
    if frame is not None and (table := encoder.table):
        for column in map(table_columns(frame, table).__getitem__, table.names):
            if column.keys is None:
                # In float32, so that a typed file and its CSV agree.
                values = np.nan_to_num(column.values + 0.0, nan=np.pi).astype(np.float32)
                columns.append(values.view(np.uint32).astype(np.uint64))
            else:
                keys = np.array([*(hashed(key.encode()) for key in column.keys), 0], np.uint64)
                columns.append(keys[np.nan_to_num(column.values, nan=-1).astype(int)])
    inputs = np.zeros(rows, np.uint64)
    for values in columns:
        inputs = (inputs ^ (inputs >> 29) ^ values) * _ODD
    times = dates = None
    if frame is not None and encoder.has_times(frame):
        times = read_times(frame, encoder.time, encoder.conventions).values
        dates = dates_of(frame, encoder.time, encoder.conventions)
    return Keys(inputs, _as_numbers(times, rows), _as_numbers(dates, rows))


def _as_numbers(times: np.ndarray | None, rows: int) -> np.ndarray:
    if times is None:
        return np.full(rows, np.nan)
    is_date = times.dtype.kind == "M"
    return (times - np.datetime64(0, "s")) / np.timedelta64(1, "s") if is_date else times * 1.0


def add_keys(folder: StateFolder, batch: int, keys: Keys) -> None:
    folder.add_tensors(f"batches/{batch}/keys.safetensors", keys._asdict())


def read_keys(folder: StateFolder, batch: int, encoder: Encoder) -> Keys:
    """Read a batch's keys, or recompute them for a folder from before format 4.

    Such a folder has times only if the model used them as an input.
    """
    if (name := f"batches/{batch}/keys.safetensors") in folder:
        return Keys(**folder.tensors(name))
    frame, encoder = (
        next(read_cells(folder, [batch], encoder)) if encoder.table else (None, encoder)
    )
    return keys_of(frame, encoder, read_inputs(folder, [batch], encoder.but(beside=None))[0])


def outputs_of(folder: StateFolder, version: Version, config: Config, batch: int) -> Served:
    """What `predict` gives for a stored batch under that version."""
    x, _ = read_inputs(folder, [batch], version.encoder, learn=False)
    network = load_network(folder, version, config, x)
    outputs = network.outputs(x)
    return Served(outputs if network.classes else network.decide(outputs)[:, None], version.number)


def add_served(folder: StateFolder, batch: int, served: Served) -> None:
    folder.add_tensors(f"batches/{batch}/served.safetensors", served._asdict())


def read_served(folder: StateFolder, config: Config, batch: int) -> Served | None:
    """The outputs served for a batch, or None for batch 0. Before format 4, they are recomputed."""
    if (name := f"batches/{batch}/served.safetensors") in folder:
        stored = folder.tensors(name)
        return Served(stored["outputs"], int(stored["version"]))
    history = folder.state.history
    arrival = next((n for n, event in enumerate(history) if event.batch == batch), 0)
    if not arrival:
        return None
    return outputs_of(folder, folder.version(history[arrival - 1].version), config, batch)
