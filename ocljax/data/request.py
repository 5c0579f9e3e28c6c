"""What a data source is asked for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True)
class Tokenizer:
    """Turns texts into rows of int32 token ids, padded. `name` and `content` identify it."""

    name: str
    encode: Callable[[Sequence[str]], np.ndarray] = field(compare=False)
    content: Callable[[], str] = field(default=str, compare=False)


class Framing(NamedTuple):
    """How a pretrained model's image processor resizes and crops a photo.

    Attributes:
        size: The height and the width, unless the user gives others.
        zoom: The photo is resized to this multiple of `size`, then centre-cropped.
        stretches: Whether resizing takes the aspect ratio of `size`, and not the photo's own.
        resample: Pillow's number for the filter.
    """

    size: tuple[int, int]
    zoom: float
    stretches: bool
    resample: int


@dataclass(frozen=True)
class Tabular:
    """Asks for a table's rows as `model: tabular` reads them."""

    calendar: bool


@dataclass(frozen=True)
class Request:
    """What the protocol and the model need of a source.

    Attributes:
        by_period: Whether the protocol learns from periods, and not from a stream of batches.
        warmup: Under `realtime`, how many leading rows make period 0. None leaves it to the source.
        tokenizer: The text model's tokenizer, if there is one.
        oracle: Whether `Split.spare` is wanted.
        tabular: Set for `model: tabular`. If a source ignores it, all columns count as numbers.
        delays: The column of label delays, if there is one. It is no feature unless it is listed.
        framing: The image model's resizing and cropping, if it specifies any.
    """

    by_period: bool = True
    warmup: int | None = None
    tokenizer: Tokenizer | None = None
    oracle: bool = False
    tabular: Tabular | None = None
    delays: str | None = None
    framing: Framing | None = None


class TaskRequest(Request):
    """Asks a source for a training set and a test set, in any order."""


class DomainRequest(TaskRequest):
    """Asks for each row's group too."""
