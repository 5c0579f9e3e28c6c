"""Rows that stay on the host, and the threads that read them."""

import collections
import os
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

import jax
import numpy as np

_KEPT_BYTES = 2**28
_ROWS_A_TASK = 8


def cores() -> int:
    """The cores that this process may use, which on a cluster are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class HostRows(Protocol):
    """An array, a memory map, or anything else that reads rows by id, from any thread."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, ids: np.ndarray, /) -> np.ndarray: ...


def stand_in(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """A placeholder for a damaged row, filled with a pattern that no real row has."""
    return np.resize(np.arange(251) * 37 % 251, shape).astype(dtype)


def are_sound(x: jax.Array) -> jax.Array:
    """A mask that is False for the rows of `x` that are `stand_in` placeholders."""
    start = x.reshape(len(x), -1)[:, :64]
    return (start != stand_in(start.shape[1:], x.dtype)).any(1)


def skipping(rows: HostRows) -> HostRows | None:
    """A view of `rows` that gives a `stand_in` for each damaged row, or None if not allowed."""
    return getattr(rows, "skipping", None)


@jax.tree_util.register_static
class Streamed:
    """Inputs too large for the device. Threads read planned rows while the device computes.

    Any other row is read on demand, so results never depend on what was read ahead.

    Attributes:
        waited: The seconds that the training loop has spent waiting for rows.
        error: The exception from a failed read. XLA would hide its type, so the host loop
            raises it again.
    """

    def __init__(self, rows: HostRows) -> None:
        lenient = skipping(rows)
        self.rows, self.shape, self.dtype = (
            rows if lenient is None else lenient,
            rows.shape,
            rows.dtype,
        )
        self.skips = lenient is not None
        self.waited = 0.0
        self.error: Exception | None = None
        self.row_bytes = int(np.prod(self.shape[1:])) * self.dtype.itemsize
        self._room = min(max(_KEPT_BYTES // self.row_bytes, 2048), 65536)
        # By id, oldest first: the task that reads the row, and its place in that task's result.
        self._reads = collections.OrderedDict[int, tuple[Future[np.ndarray], int]]()
        self._lock = threading.Lock()
        self._readers = ThreadPoolExecutor(cores(), "ocljax-read")

    def take(self, ids: jax.Array) -> jax.Array:
        """Read rows by a host callback from compiled code, for ids that cannot be planned ahead."""
        shape = jax.ShapeDtypeStruct((*ids.shape, *self.shape[1:]), self.dtype)
        return jax.pure_callback(self._collect, shape, ids, vmap_method="expand_dims")

    def read(self, ids: np.ndarray) -> np.ndarray:
        """Read the rows `ids` into a NumPy array, with zeros for padding."""
        flat, reads = np.ravel(ids).tolist(), self.start_reading(ids)
        batch = np.zeros((len(flat), *self.shape[1:]), self.dtype)
        for position, row in enumerate(flat):
            if row >= 0:
                batch[position] = reads[row][0].result()[reads[row][1]]
        return batch.reshape(*ids.shape, *self.shape[1:])

    def start_reading(self, ids: np.ndarray) -> dict[int, tuple[Future[np.ndarray], int]]:
        """Queue background reads of `ids` in order, and cache the most recently requested rows.

        Returns, for each id, the future that reads it and its index in that future's result.
        """
        wanted = list(dict.fromkeys(ids[ids >= 0].tolist()))
        with self._lock:
            missing = [row for row in wanted if row not in self._reads]
            for first in range(0, len(missing), _ROWS_A_TASK):
                rows = missing[first : first + _ROWS_A_TASK]
                task = self._readers.submit(self.rows.__getitem__, np.array(rows))
                self._reads.update((row, (task, place)) for place, row in enumerate(rows))
            reads = {row: self._reads.pop(row) for row in wanted}
            self._reads.update(reads)
            # Room for the last chunk, this one and the next, however large they are.
            self._room = max(self._room, 3 * len(wanted))
            while len(self._reads) > self._room:
                self._reads.popitem(last=False)
        return reads

    def _collect(self, ids: jax.Array) -> np.ndarray:
        started = time.perf_counter()
        try:
            return self.read(np.asarray(ids))
        except Exception as error:
            self.error = error
            return np.zeros((*ids.shape, *self.shape[1:]), self.dtype)
        finally:
            self.waited += time.perf_counter() - started
