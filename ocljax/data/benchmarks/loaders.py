"""The inputs of a WPDS benchmark's rows: texts from its index file, or numbered image files."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa

from ocljax.data.benchmarks.metadata import read_tokens
from ocljax.data.benchmarks.wpds import Loaded
from ocljax.data.images.decoding import Pixels
from ocljax.data.images.files import ImageFiles
from ocljax.data.images.survey import Decoding, survey
from ocljax.data.request import Request


def texts(request: Request, path: Path, column: str) -> Callable[[np.ndarray], Loaded]:
    def load(rows: np.ndarray) -> Loaded:
        tokens, fingerprint = read_tokens(request, path, column, rows)
        return Loaded(tokens, "text", fingerprint)

    return load


def numbered_images(
    folder: Path, pattern: str, bands: int | None, decoding: Decoding
) -> Callable[[np.ndarray], Loaded]:
    def load(rows: np.ndarray) -> Loaded:
        names = pa.array([pattern.format(row) for row in rows.tolist()])
        pixels = Pixels.of_size(decoding.size or 224, bands)
        found = survey(ImageFiles(folder, names, pixels), decoding)
        return Loaded(
            found.rows, "image", found.fingerprint, found.readable, found.notes, found.content
        )

    return load
