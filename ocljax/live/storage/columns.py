"""A batch as columns for the checks: a table's raw cells, or statistics of texts and images."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from ocljax.core.host_rows import HostRows
from ocljax.data.encode.basis import dates_of
from ocljax.data.encode.encoder import Encoder
from ocljax.data.encode.features import Category, Features
from ocljax.data.read.frame import Frame
from ocljax.data.read.labels import read_labels
from ocljax.data.read.numbers import scan_numbers
from ocljax.storage.arrays import Arrays

TOKENS = "tokens"
BESIDE = "column "
_MEASURED_ROWS, _IMAGES_AT_ONCE, _DIRECTIONS = 1000, 32, 8
_MARKS = 2  # Even an empty text has a first and a last token.


@dataclass(frozen=True)
class Column:
    """Each row's number, or its index into `keys` if it is a category. NaN is an empty cell."""

    values: np.ndarray
    keys: list[str] | None = None

    @property
    def filled(self) -> np.ndarray:
        return self.values[~np.isnan(self.values)]


Columns: TypeAlias = Mapping[str, Column]


def table_columns(frame: Frame, encoder: Encoder) -> Columns:
    """Read a table's columns from raw cells, as encoding hides gaps, outliers and new values."""
    assert isinstance(encoder.inputs, Features)
    columns = {}
    for feature in encoder.inputs.columns:
        name = feature.name
        if isinstance(feature, Category):
            labels = read_labels(frame, name, encoder.conventions, feature.values)
            columns[name] = Column(np.where(labels.of_row < 0, np.nan, labels.of_row), labels.keys)
        else:
            columns[name] = Column(scan_numbers(frame, name, encoder.conventions).values)
    if dated := encoder.dated:
        # Dates are meant to move, so all that is checked is whether a row has one.
        dates = dates_of(frame, encoder.time, encoder.conventions)
        lacks = np.ones(len(frame), bool) if dates is None else np.isnat(dates)
        columns |= dict.fromkeys(dated, Column(np.where(lacks, np.nan, 0)))
    return columns


def columns_beside(frame: Frame, encoder: Encoder) -> Columns:
    """The table columns beside a text or image, prefixed so as not to clash with `measures`."""
    columns = table_columns(frame, encoder.but(inputs=encoder.beside)) if encoder.beside else {}
    return {BESIDE + name: column for name, column in columns.items()}


def measures(x: HostRows, kind: str) -> Arrays:
    """Drift statistics for a sample of rows of `kind` text, image or (backbone) features."""
    ids = np.linspace(0, x.shape[0] - 1, min(x.shape[0], _MEASURED_ROWS)).astype(int)
    if not len(ids):
        return {}
    if kind == "text":
        tokens = x[ids]
        # Find the padding id, which differs by tokenizer: only padding fills a row's last two
        # slots.
        padding = next(iter(tokens[tokens[:, -1] == tokens[:, -2], -1]), 0)
        lengths = 1 + (tokens[:, 1:] != padding).sum(1) - _MARKS
        place = np.arange(tokens.shape[1])
        words = tokens[(place > 0) & (place <= lengths[:, None])]
        return {"length": np.where(lengths > 0, lengths, np.nan), TOKENS: words}
    if kind == "image":
        chunks = np.array_split(ids, 1 + len(ids) // _IMAGES_AT_ONCE)
        parts = [_image_measures(x[chunk].astype(np.float32)) for chunk in chunks]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    features = x[ids].reshape(len(ids), -1).astype(float)
    # Project onto cosines, since NumPy's random numbers may change between releases.
    waves = np.cos(np.outer(np.arange(features.shape[1]) ** 2, np.arange(1, _DIRECTIONS + 1)))
    return {f"embedding {n}": values for n, values in enumerate(np.round(features @ waves, 3).T, 1)}


def measured_columns(arrays: Arrays) -> Columns:
    columns = {name: Column(values.astype(float)) for name, values in arrays.items()}
    if TOKENS in arrays:
        keys, index = np.unique(arrays[TOKENS], return_inverse=True)
        columns[TOKENS] = Column(index.astype(float), list(map(str, keys)))
    return columns


def _image_measures(pixels: np.ndarray) -> Arrays:
    grey = pixels.mean(-1)
    steps = np.abs(np.diff(grey, axis=2, prepend=grey[:, :, :1]))
    return {
        "brightness": grey.mean((1, 2)),
        "contrast": grey.std((1, 2)),
        "sharpness": steps.mean((1, 2)),
        "saturation": np.ptp(pixels, axis=-1).mean((1, 2)),
        "tint": (pixels[..., 0] - pixels[..., -1]).mean((1, 2)),
    }
