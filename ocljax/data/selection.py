"""A view of selected rows of an array, in any order, that copies nothing."""

from dataclasses import dataclass

import numpy as np

from ocljax.core.host_rows import HostRows, skipping


@dataclass(frozen=True)
class Selection:
    rows: HostRows
    ids: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.ids), *self.rows.shape[1:]

    @property
    def dtype(self) -> np.dtype:
        return self.rows.dtype

    @property
    def skipping(self) -> "Selection | None":
        rows = skipping(self.rows)
        return None if rows is None else Selection(rows, self.ids)

    def __getitem__(self, ids: np.ndarray, /) -> np.ndarray:
        return np.asarray(self.rows[self.ids[ids]])
