"""A column of images, or of their paths, as pixels."""

import hashlib
import os
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from ocljax.data.images.decoding import Pixels
from ocljax.data.images.files import ImageFiles, first_pixels
from ocljax.data.read.conventions import Record
from ocljax.data.read.frame import Frame, holds_images
from ocljax.data.request import Framing


class Images(Record):
    kind: Literal["image"] = "image"
    name: str
    pixels: Pixels

    @property
    def names(self) -> list[str]:
        return [self.name]

    def encode(self, frame: Frame) -> ImageFiles:
        """Return the column's images, undecoded. `survey` finds the unreadable ones."""
        return _files(frame, self.name, self.pixels)


def fit_images(
    frame: Frame, name: str, size: int | list[int] | None, framing: Framing | None = None
) -> Images:
    name = frame.find(name, "data.image")
    return Images(
        name=name, pixels=first_pixels(_files(frame, name, Pixels.of_size(1)), size, framing)
    )


def _files(frame: Frame, column: str, pixels: Pixels) -> ImageFiles:
    cells = frame.columns[frame.find(column)]
    if not holds_images(cells):
        return ImageFiles(*_located(frame, frame.text(column).to_pylist()), pixels)
    rows = np.arange(len(frame)) if frame.rows is None else frame.rows

    def part(row: int, field: str) -> Any:
        return (cells[int(rows[row])].as_py() or {}).get(field)

    def name(row: int) -> str:
        if (content := part(row, "bytes")) is None:
            return part(row, "path") or frame.place(row)
        # Caches go by the name, so it must change with the bytes.
        return f"{frame.place(row)} ({hashlib.sha256(content).hexdigest()[:16]})"

    root, names = _located(frame, list(map(name, range(len(frame)))))
    return ImageFiles(root, names, pixels, embedded=lambda row: part(row, "bytes"))


def _located(frame: Frame, listed: list[str]) -> tuple[Path, pa.Array]:
    """Return a common root folder, and the `listed` paths relative to it.

    Each is given relative to its manifest, which may have been made on Windows.
    """
    paths = [origin.path.absolute() for origin in frame.origins]
    folders = [path if path.is_dir() else path.parent for path in paths]
    root = Path(os.path.commonpath(folders))
    prefixes = [folder.relative_to(root) for folder in folders]
    cells = zip(frame.file, listed, strict=True)
    names = [(prefixes[file] / cell.replace("\\", "/")).as_posix() for file, cell in cells]
    return root, pa.array(names, pa.large_string())
