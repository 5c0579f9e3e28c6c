"""Rows that stay on the host."""

from typing import Protocol

import numpy as np


class HostRows(Protocol):
    """An array, a memory map, or anything else that reads rows by id, from any thread."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, ids: np.ndarray, /) -> np.ndarray: ...
