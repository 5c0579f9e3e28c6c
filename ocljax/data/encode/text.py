"""A text column as token ids. Many texts are tokenised once, into a memory-mapped cache."""

from collections.abc import Callable, Iterator
from typing import Literal

import numpy as np
import pyarrow as pa

from ocljax.core.errors import InputError
from ocljax.data.read.conventions import Record
from ocljax.data.read.frame import Frame
from ocljax.data.request import Tokenizer
from ocljax.storage.cache import fingerprint_of, store_path, stored

_TEXTS_AT_ONCE = 32_768
_PROBE = "Tokens, it seems, Differ between vocabulariés: 1234567890 ½ 东京."


class Text(Record):
    """An empty cell is an empty text, and "NA" is text like any other."""

    kind: Literal["text"] = "text"
    name: str

    @property
    def names(self) -> list[str]:
        return [self.name]

    def encode(self, frame: Frame, tokenizer: Tokenizer | None) -> np.ndarray:
        return tokens_of(tokenizer, frame.text(self.name))


def required(tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise InputError(
            "The inputs are text, and need a text model: set model.name=distilbert or transformer."
        )
    return tokenizer


def cached_tokens(
    tokenizer: Tokenizer | None, key: str, rows: int, texts: Callable[[], pa.Array]
) -> np.ndarray:
    """Tokenise through the disk cache. `key` identifies the texts, read only on a cache miss."""
    tokenizer = required(tokenizer)

    def chunks() -> Iterator[np.ndarray]:
        cells = texts()
        for start in range(0, rows, _TEXTS_AT_ONCE):
            yield tokenizer.encode(cells[start : start + _TEXTS_AT_ONCE].to_pylist())

    # A folder or a branch can keep its name while its vocabulary changes.
    key = fingerprint_of(key, tokenizer.name, tokenizer.content(), tokenizer.encode([_PROBE]))
    return stored(store_path("tokens", key), rows, chunks)


def tokens_of(tokenizer: Tokenizer | None, texts: pa.Array) -> np.ndarray:
    """Tokenise `texts`, using the disk cache only if there are enough to make it worthwhile."""
    if len(texts) <= _TEXTS_AT_ONCE:
        return required(tokenizer).encode(texts.to_pylist())
    starts = range(0, len(texts), _TEXTS_AT_ONCE)
    parts = (repr(texts[start : start + _TEXTS_AT_ONCE].to_pylist()) for start in starts)
    key = fingerprint_of(*map(fingerprint_of, parts))
    return cached_tokens(tokenizer, key, len(texts), lambda: texts)
