"""Rows that stay on the host, and reach a compiled loop as it asks for them."""

import collections
import os
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

import jax
import numpy as np

_PREFETCH_BYTES = 2**28
_ROWS_A_TASK = 8


class HostRows(Protocol):
    """An array, a memory map, or anything else that reads rows by id, from any thread."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, ids: np.ndarray, /) -> np.ndarray: ...


@jax.tree_util.register_static
class Streamed:
    """Inputs too large for the device. Threads read announced rows while the device computes.

    A row that was not announced is read on demand, so results never depend on an announcement.

    Attributes:
        waited: The seconds that the loop has stood still for rows.
        error: What a read raised. XLA would hide its type, so the host loop raises it again.
    """

    def __init__(self, rows: HostRows) -> None:
        self.rows, self.shape, self.dtype = rows, rows.shape, rows.dtype
        self.waited = 0.0
        self.error: Exception | None = None
        row_bytes = int(np.prod(self.shape[1:])) * self.dtype.itemsize
        self._room = min(max(_PREFETCH_BYTES // row_bytes, 2048), 65536)
        self._reads: collections.OrderedDict[int, tuple[Future[np.ndarray], int]]
        self._reads = collections.OrderedDict()
        self._lock = threading.Lock()
        self._readers = ThreadPoolExecutor(os.cpu_count(), "ocljax-read")

    def take(self, ids: jax.Array) -> jax.Array:
        shape = jax.ShapeDtypeStruct((*ids.shape, *self.shape[1:]), self.dtype)
        return jax.pure_callback(self._collect, shape, ids, vmap_method="expand_dims")

    def announce(self, ids: jax.Array) -> None:
        def start(ids: jax.Array) -> None:
            self._start(ids)

        jax.debug.callback(start, ids)

    def _start(self, ids: jax.Array) -> dict[int, tuple[Future[np.ndarray], int]]:
        wanted = [int(row) for row in np.unique(np.asarray(ids)) if row >= 0]
        with self._lock:
            missing = [row for row in wanted if row not in self._reads]
            for first in range(0, len(missing), _ROWS_A_TASK):
                rows = missing[first : first + _ROWS_A_TASK]
                read = self._readers.submit(self.rows.__getitem__, np.array(rows))
                self._reads.update({row: (read, place) for place, row in enumerate(rows)})
            for row in wanted:
                self._reads.move_to_end(row)
            reads = {row: self._reads[row] for row in wanted}
            while len(self._reads) > self._room:
                self._reads.popitem(last=False)
        return reads

    def _collect(self, ids: jax.Array) -> np.ndarray:
        started, flat = time.perf_counter(), np.asarray(ids).ravel().tolist()
        reads = self._start(ids)
        batch = np.zeros((len(flat), *self.shape[1:]), self.dtype)
        try:
            for position, row in enumerate(flat):
                if row >= 0:
                    read, place = reads[row]
                    batch[position] = read.result()[place]
        except Exception as error:
            self.error = error
        self.waited += time.perf_counter() - started
        return batch.reshape(*ids.shape, *self.shape[1:])
