"""Image files as rows that are decoded when they are read."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from ocljax.core.errors import InputError
from ocljax.data.pictures.decoding import Pixels, UnreadableError, load, pixels_like

_NAMES_AT_ONCE = 65_536


@dataclass(frozen=True)
class ImageFiles:
    """`names` are relative to `root`. Arrow holds millions of them compactly."""

    root: Path
    names: pa.Array | pa.ChunkedArray
    pixels: Pixels

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.names), *self.pixels.shape

    @property
    def dtype(self) -> np.dtype:
        return self.pixels.dtype

    def path(self, row: int) -> Path:
        return self.root / self.names[int(row)].as_py()

    def name_batches(self) -> Iterator[list[str]]:
        for start in range(0, len(self.names), _NAMES_AT_ONCE):
            yield self.names[start : start + _NAMES_AT_ONCE].to_pylist()

    def __getitem__(self, ids: np.ndarray, /) -> np.ndarray:
        rows = np.empty((*ids.shape, *self.pixels.shape), self.dtype)
        for position, row in np.ndenumerate(ids):
            try:
                rows[position] = self.pixels.decode(self.path(row))
            except UnreadableError as reason:
                raise InputError(
                    f"The image {self.path(row)} {reason}. Replace it, or leave such files out "
                    "with data.verify=decode and data.skip_unreadable=true."
                ) from None
        return rows


def first_pixels(root: Path, names: pa.Array, size: int | list[int] | None) -> Pixels:
    """The shape that the first readable file sets for all of them."""
    problems = []
    for name in names:
        path = root / name.as_py()
        try:
            return pixels_like(load(path), size)
        except UnreadableError as reason:
            problems.append(f"{path} {reason}")
    raise InputError(
        f"None of the {len(names):,} images can be read: {problems[0]}. A manifest's paths are "
        "relative to its own folder; check them, and data.image."
    )
