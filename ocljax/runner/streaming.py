"""Sending a chunk's streamed rows to the devices as one block, while the previous chunk runs."""

import dataclasses
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from ocljax.core.host_rows import Streamed
from ocljax.core.rows import Array, Batch, PyTree, ceil_div
from ocljax.core.stream import Stream
from ocljax.runner.layout import Layout

_BLOCK_BYTES, _BLOCK_BYTES_ON_CPU = 2**28, 2**26
_MOST_STEPS = 256
_NO_ROW = np.iinfo(np.int32).max  # Pads a block's ids, and sorts after all real ones.


class Block(NamedTuple):
    """The input rows that one call reads, sorted by id."""

    ids: Array
    rows: Array


def holding(stream: Stream, block: Block) -> Stream:
    store = dataclasses.replace(stream.store, x=block.rows, held=block.ids)
    return dataclasses.replace(stream, store=store)


def rows_read_by(chunk: PyTree) -> np.ndarray:
    """The row ids in a chunk's batches, flattened step by step, padding included."""
    nodes = jax.tree.leaves(chunk, is_leaf=lambda node: isinstance(node, Batch))
    each = [node.x.reshape(len(node.x), -1) for node in nodes if isinstance(node, Batch)]
    return np.hstack(each).ravel()


class BlockReader:
    """Reads blocks for one layout. Each host reads only its own devices' share."""

    def __init__(self, rows: Streamed, layout: Layout) -> None:
        self.rows, self.layout = rows, layout
        self._reader = ThreadPoolExecutor(1, "ocljax-feed")
        self._own = threading.local()  # On a CPU, each thread trains runs of its own.

    def fitting(self, rows_each: int) -> int:
        """How many steps of `rows_each` rows fit in one device's block."""
        room = _BLOCK_BYTES_ON_CPU if self.layout.devices[0].platform == "cpu" else _BLOCK_BYTES
        return min(max(room // (self.rows.row_bytes * max(rows_each, 1)), 1), _MOST_STEPS)

    def read_ahead(self, ids: np.ndarray) -> None:
        """Start reading the block that is expected next. A wrong guess costs only time."""
        if (ids >= 0).any():
            ids = self._ordered(ids)
            self._own.ahead = ids, self._reader.submit(self._read, ids)

    def block(self, ids: np.ndarray) -> Block:
        """The block of rows `ids`, which are 1-D if the runs share them and 2-D if not."""
        started, ids = time.perf_counter(), self._ordered(ids)
        held, reading = getattr(self._own, "ahead", None) or ((), None)
        if reading is None or not np.array_equal(held, ids):
            reading = self._reader.submit(self._read, ids)
        self._own.ahead, rows = None, reading.result()
        self.rows.waited += time.perf_counter() - started
        sharding = self.layout.sharding(per_run=ids.ndim == 2)
        if not rows.sharding.is_equivalent_to(sharding, rows.ndim):
            rows = jax.jit(_same, out_shardings=sharding)(rows)
        return Block(self.layout.put(ids, per_run=ids.ndim == 2), rows)

    def _ordered(self, ids: np.ndarray) -> np.ndarray:
        """Sort and deduplicate ids, and pad them to a multiple of the number of devices."""
        devices = len(self.layout.devices)
        ordered = np.full((*ids.shape[:-1], ceil_div(ids.shape[-1], devices) * devices), _NO_ROW)
        for own, wanted in zip(np.atleast_2d(ordered), np.atleast_2d(ids), strict=True):
            distinct = np.unique(wanted[wanted >= 0])
            own[: len(distinct)] = distinct
        return ordered.astype(np.int32)

    def _read(self, ids: np.ndarray) -> jax.Array:
        layout, shape = self.layout, (*ids.shape, *self.rows.shape[1:])
        by_row = ids.ndim == 2 and layout.spread == "batch"
        sharding = NamedSharding(layout.mesh, PartitionSpec(*[None] * by_row, layout.spread))
        ids = np.where(ids == _NO_ROW, -1, ids)
        return jax.make_array_from_callback(
            shape, sharding, lambda at: self.rows.read(ids[(at or ())[: ids.ndim]])
        )


def _same(rows: jax.Array) -> jax.Array:
    return rows
