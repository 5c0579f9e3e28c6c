"""Packs a text or an image with tabular columns into one array, to be stored like any other row."""

import math
from dataclasses import dataclass

import jax
import numpy as np

from ocljax.core.host_rows import HostRows, skipping
from ocljax.core.rows import ceil_div


@dataclass(frozen=True)
class MixedRows:
    """A view of `rows` in which each row has the raw bytes of its float32 `columns` appended."""

    rows: HostRows
    columns: HostRows

    @property
    def shape(self) -> tuple[int, ...]:
        count, length, *rest = self.rows.shape
        return count, length + _room(self.columns.shape[1], self.rows), *rest

    @property
    def dtype(self) -> np.dtype:
        return self.rows.dtype

    @property
    def skipping(self) -> "MixedRows | None":
        rows = skipping(self.rows)
        return None if rows is None else MixedRows(rows, self.columns)

    def __getitem__(self, ids: np.ndarray, /) -> np.ndarray:
        flat = ids.ravel()
        rows = np.asarray(self.rows[flat]).reshape(len(flat), math.prod(self.rows.shape[1:]))
        mixed = np.zeros((len(flat), math.prod(self.shape[1:])), self.dtype)
        columns = np.ascontiguousarray(self.columns[flat], np.float32).view(self.dtype)
        mixed[:, : rows.shape[1] + columns.shape[1]] = np.hstack([rows, columns])
        return mixed.reshape(*ids.shape, *self.shape[1:])


def without_columns(x: HostRows) -> HostRows:
    return x.rows if isinstance(x, MixedRows) else x


def with_columns_of(x: HostRows, rows: HostRows) -> HostRows:
    """`rows` in place of the texts or images of `x`."""
    return MixedRows(rows, x.columns) if isinstance(x, MixedRows) else rows


def unmixed(x: jax.Array, width: int) -> tuple[jax.Array, jax.Array]:
    """Split a batch of `MixedRows` into its texts or images, and its `width` float32 columns."""
    length, each = x.shape[1] - _room(width, x), 4 // x.dtype.itemsize
    parts = x[:, length:].reshape(len(x), -1)[:, : width * each]
    parts = parts.reshape(len(x), width, each) if each > 1 else parts
    return x[:, :length], jax.lax.bitcast_convert_type(parts, np.float32)


def _room(width: int, rows: HostRows | jax.Array) -> int:
    """The number of tokens, or lines of pixels, needed to hold `width` float32 columns."""
    return ceil_div(4 * width, math.prod(rows.shape[2:]) * rows.dtype.itemsize)
