"""A text column as token ids."""

from typing import Literal

import numpy as np

from ocljax.core.errors import InputError
from ocljax.data.dataset import Tokenizer
from ocljax.data.files.conventions import Record
from ocljax.data.files.frame import Frame


class Text(Record):
    """An empty cell is an empty text, and "NA" is text like any other."""

    kind: Literal["text"] = "text"
    name: str

    @property
    def names(self) -> list[str]:
        return [self.name]

    def encode(self, frame: Frame, tokenizer: Tokenizer | None) -> np.ndarray:
        return required(tokenizer).encode(frame.text(self.name).to_pylist())


def required(tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise InputError(
            "The inputs are text, which needs a text model: set model.name=distilbert."
        )
    return tokenizer
