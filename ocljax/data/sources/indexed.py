"""Building a `Dataset` from any data set whose examples can be read by index."""

import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from ocljax.core.errors import InputError
from ocljax.core.host_rows import HostRows
from ocljax.core.settings import Size
from ocljax.data.dataset import Dataset, Inputs
from ocljax.data.encode.fitting import Labelled
from ocljax.data.encode.ordering import in_time_order
from ocljax.data.encode.roles import Roles
from ocljax.data.encode.target import Target
from ocljax.data.encode.text import tokens_of
from ocljax.data.images.decoding import Pixels, UnreadableError, as_rgb, from_array, pixels_like
from ocljax.data.images.survey import ImageSize
from ocljax.data.read.conventions import Conventions
from ocljax.data.read.frame import Frame, Origin
from ocljax.data.request import Request
from ocljax.data.split.arranging import Cutting, arrange
from ocljax.storage.cache import fingerprint_of, store_path, stored
from ocljax.streams.arrays import mean_and_scale

_SAMPLED_IMAGES = 64


@dataclass(frozen=True)
class Examples:
    """Another library's data set.

    Attributes:
        input_of: An example's text, image or vector of numbers.
        y: Class numbers or targets, NaN where there is none.
        columns: Values for each example, which may give its time or its group.
        folder: Where its files are, if nothing else decides its inputs.
    """

    name: str
    input_of: Callable[[int], Any]
    y: np.ndarray
    classes: tuple[str, ...] | None
    columns: Mapping[str, Any]
    folder: Path | None = None

    @property
    def content(self) -> str:
        """A digest of the targets and a sample of the inputs, whatever the model and the cut."""
        sampled = np.unique(np.linspace(0, len(self.y) - 1, _SAMPLED_IMAGES).astype(int))
        inputs = (np.asarray(self.input_of(index)) for index in sampled.tolist())
        return fingerprint_of(self.y, *(str(x) if x.dtype.kind in "OSU" else x for x in inputs))


@dataclass(frozen=True)
class Choosing:
    """Settings that select examples and set the form of their inputs.

    Attributes:
        time: A column to order by.
        rows: Keeps only so many examples, at random.
        flatten: Turns each uint8 image into a vector of values from 0 to 1, for a table model.
    """

    time: str | None = None
    rows: Size | None = None
    size: ImageSize | None = None
    flatten: bool = False


@dataclass(frozen=True)
class _Pictures:
    examples: Examples
    indices: np.ndarray
    pixels: Pixels
    # Another library's reader may not be thread-safe.
    lock: Any = field(default_factory=threading.Lock)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.indices), *self.pixels.shape

    @property
    def dtype(self) -> np.dtype:
        return self.pixels.dtype

    def __getitem__(self, ids: np.ndarray, /) -> np.ndarray:
        rows = np.empty((*ids.shape, *self.pixels.shape), self.dtype)
        for position, index in np.ndenumerate(self.indices[ids]):
            try:
                with self.lock:
                    picture = _picture(self.examples.input_of(int(index)))
                rows[position] = self.pixels.fitted(picture)
            except (UnreadableError, OSError) as error:
                raise InputError(
                    f"Example {index} of {self.examples.name} cannot be read: {error}. "
                    "Download the data set again."
                ) from None
        return rows


def _picture(value: Any) -> Image.Image | np.ndarray:
    return as_rgb(value) if isinstance(value, Image.Image) else from_array(np.asarray(value))


def from_examples(
    request: Request, examples: Examples, choosing: Choosing, cutting: Cutting
) -> Dataset:
    count = len(examples.y)
    columns = {name: pa.array(values) for name, values in examples.columns.items()}
    origin = Origin(Path(examples.name), examples.name, unit="example")
    frame = Frame(columns, (origin,), np.zeros(count, np.int32), np.arange(count))
    if choosing.rows is not None and choosing.rows < count:
        chosen = np.random.default_rng(cutting.seed).permutation(count)[: choosing.rows]
        frame = frame.take(np.sort(chosen))
    frame, times, conventions = in_time_order(frame, choosing.time, Conventions())
    target, y = Target(name="y", classes=examples.classes), examples.y[frame.line].astype(float)
    rows = Labelled(frame, times, y, target, [], Roles(target="y"), conventions)
    arranged = arrange(request, rows, cutting)
    indices = arranged.rows.frame.line
    first = examples.input_of(int(indices[0]))
    x: HostRows
    inputs: Inputs
    if isinstance(first, str | bytes):
        texts = pa.array([examples.input_of(index) for index in indices.tolist()], pa.string())
        x, inputs = tokens_of(request.tokenizer, texts.fill_null("")), "text"
    elif choosing.flatten:
        if np.asarray(first).dtype != np.uint8 or choosing.size:
            raise InputError("data.flatten is for images of bytes, at their own size. Remove it.")
        x, inputs = _vectors(examples, indices, np.float32) / np.float32(255), "table"
    elif isinstance(first, Image.Image) or np.ndim(first) in (2, 3):
        x, inputs = (
            _Pictures(
                examples, indices, pixels_like(_picture(first), choosing.size, request.framing)
            ),
            "image",
        )
    else:
        vectors = _vectors(examples, indices, float)
        mean, scale = np.transpose([mean_and_scale(c) for c in vectors[arranged.fitting_rows].T])
        x, inputs = ((vectors - mean) / scale).astype(np.float32), "table"
    step = max(1, len(indices) // _SAMPLED_IMAGES) if inputs == "image" else 1
    content = fingerprint_of(indices, x[np.arange(0, len(indices), step)])
    dataset = arranged.dataset(x, inputs, content, arranged.rows.notes)
    return replace(dataset, content=_every_image(examples, indices)) if step > 1 else dataset


def _every_image(examples: Examples, indices: np.ndarray) -> str:
    """Hash every image. That costs an epoch, so it is cached until a file in `folder` changes."""

    def digests() -> Iterator[np.ndarray]:
        for index in np.sort(indices).tolist():
            try:
                found = fingerprint_of(np.asarray(_picture(examples.input_of(index))))
            except (UnreadableError, OSError):
                found = ""  # An unreadable image is reported when a run needs it.
            yield np.array([found], "S16")

    if examples.folder is None:
        return fingerprint_of(*digests())
    files = sorted(file for file in examples.folder.rglob("*") if file.is_file())
    stats = ((file, file.stat()) for file in files)
    stamp = "".join(f"{f} {s.st_size} {s.st_mtime_ns} {s.st_ctime_ns}" for f, s in stats)
    key = fingerprint_of(examples.name, examples.content, np.sort(indices), stamp)
    return fingerprint_of(
        *np.array(stored(store_path("image-checks", key), len(indices), digests))[:, None]
    )


def _vectors(examples: Examples, indices: np.ndarray, dtype: type) -> np.ndarray:
    try:
        x: np.ndarray = np.stack(
            [np.ravel(np.asarray(examples.input_of(int(i)), dtype)) for i in indices]
        )
    except (TypeError, ValueError):
        x = np.array(np.nan)
    if not np.isfinite(x).all():
        raise InputError(
            f"The inputs of {examples.name} are not text, images, or finite vectors of one length. "
            "Convert them to a table, and use the table source."
        )
    return x
