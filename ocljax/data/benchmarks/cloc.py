"""CLOC, and CGLM, in the layout of CLDatasets: photos in the order in which they were taken."""

from dataclasses import dataclass, replace
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ocljax.core.errors import InputError
from ocljax.core.settings import Size
from ocljax.data.benchmarks.catalogue import locate
from ocljax.data.dataset import Dataset
from ocljax.data.images.decoding import Pixels
from ocljax.data.images.files import ImageFiles
from ocljax.data.images.survey import Decoding, survey
from ocljax.data.request import Request
from ocljax.data.sources.flat_settings import flat_settings
from ocljax.data.split.periods import default_period, period_numbers
from ocljax.storage.cache import fingerprint_of
from ocljax.streams.split import Split

_PATHS_AT_ONCE = 500_000


@dataclass(frozen=True)
class _Decoding(Decoding):
    # Every copy lacks some photos, whose links had died.
    skip_unreadable: bool = True


@flat_settings
def cloc(
    request: Request,
    /,
    *,
    path: str | None = None,
    classes: Size = 713,
    rows: Size | None = None,
    test_rows: Size | None = None,
    period: Size | None = None,
    decoding: _Decoding,
) -> Dataset:
    """CLOC: geolocation of 38 million photos in time order. `rows` keeps only the first ones."""
    index, notes = locate(path, "cloc")
    paths, y, count, position = _read_index(index.parent, rows, test_rows)
    if y.min() < 0 or y.max() >= classes:
        raise InputError(
            f"The labels run from {y.min():.0f} to {y.max():.0f}, and data.classes is {classes}. "
            "Raise it: CGLM has 10788."
        )
    pixels = Pixels.of_size(decoding.size or 256)
    found = survey(ImageFiles(index.parent.parent / "data", paths, pixels), decoding)
    y[~found.readable] = np.nan
    stream = np.arange(count, dtype=np.int32)[found.readable[:count]]
    test = np.arange(count, len(y), dtype=np.int32)[found.readable[count:]]
    position = position[found.readable[count:]]
    warmup, resolved = request.warmup or 0, {}
    if request.by_period:
        resolved["period"] = period or default_period(len(stream))
        split = _in_periods(stream, test, position, resolved["period"])
    elif warmup >= len(stream):
        raise InputError(f"protocol.warmup leaves none of the {len(stream):,} rows. Lower it.")
    else:
        position = (position * len(stream) - warmup) / (len(stream) - warmup)
        split = Split(np.split(stream, [warmup]), [test[:0], test], test[:0], test[:0])
        split = replace(split, heldout_position=np.maximum(position, 0))
    return Dataset(
        x=found.rows,
        y=y,
        split=split,
        classes=tuple(map(str, range(classes))),
        inputs="image",
        fingerprint=fingerprint_of(found.fingerprint, y),
        content=found.content,
        resolved=resolved,
        warmup=warmup,
        notes=(*notes, *found.notes),
    )


def _in_periods(stream: np.ndarray, test: np.ndarray, position: np.ndarray, rows: int) -> Split:
    starts = np.flatnonzero(np.diff(period_numbers(len(stream), None, rows, 1))) + 1
    heldout = np.split(test, np.searchsorted(position * len(stream), starts))
    return Split(np.split(stream, starts), heldout, test[:0], test[:0])


def _read_index(
    folder: Path, rows: int | None, test_rows: int | None
) -> tuple[pa.ChunkedArray, np.ndarray, int, np.ndarray]:
    """Return paths, labels, the stream's length, and each test row's position in it (0 to 1).

    In the paths and labels, the stream's rows come before the test rows.
    """
    chunks, labels, share = _read_part(folder, "train", rows, 1.0)
    if not len(labels):
        raise InputError(f"The lists in {folder} are empty. Fetch the benchmark again.")
    # The layout has no times, so a test row falls at the same relative place in the stream.
    test_chunks, test_labels, _ = _read_part(folder, "test", None, share)
    most = min(test_rows or len(test_labels), len(test_labels))
    chosen = np.arange(most) * len(test_labels) // max(most, 1)
    test_paths = pa.chunked_array(test_chunks, pa.string()).take(chosen)
    paths = pa.chunked_array([*chunks, *test_paths.chunks], pa.string())
    y = np.concatenate([labels, test_labels[chosen]], dtype=float)
    return paths, y, len(labels), (chosen + 0.5) / max(len(test_labels), 1)


def _read_part(
    folder: Path, part: str, rows: int | None, share: float
) -> tuple[list[pa.Array], np.ndarray, float]:
    """Read the first `rows` or `share` of a part's paths and labels. Also return the share read."""
    try:
        with (
            h5py.File(folder / f"{part}_image_paths.hdf5") as paths_file,
            h5py.File(folder / f"{part}_labels.hdf5") as labels_file,
        ):
            paths, labels = paths_file["store_list"], labels_file["store_list"]
            if len(paths) != len(labels):
                raise ValueError(f"{len(paths):,} paths, but {len(labels):,} labels")
            count = min(rows or len(paths), round(share * len(paths)))
            chunks = []
            for start in range(0, count, _PATHS_AT_ONCE):
                raw = paths[start : min(start + _PATHS_AT_ONCE, count)].tolist()
                chunks.append(pc.utf8_trim_whitespace(pa.array(raw, pa.string())))
            return chunks, labels[:count].astype(np.int32).ravel(), count / max(len(paths), 1)
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"The {part} lists in {folder} are missing or damaged ({error}). "
            "Fetch the benchmark again."
        ) from None
