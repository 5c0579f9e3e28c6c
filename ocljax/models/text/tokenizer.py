"""Text into a pretrained model's token ids."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ocljax.core.errors import InputError
from ocljax.models import hub
from ocljax.models.resolved import files_of, resolved

if TYPE_CHECKING:
    from tokenizers import Tokenizer

BASE = "distilbert/distilbert-base-uncased"

_TEXTS_AT_ONCE = 4096  # An encoding holds offsets and strings too, far more than its ids.


def tokenize(
    texts: Sequence[str], weights: str | None, max_tokens: int, revision: str = hub.MAIN
) -> np.ndarray:
    """Token ids shaped `[texts, max_tokens]`, cut to fit and padded on the right.

    The padding is the tokenizer's own id for it: 0 for BERT, and 1 for RoBERTa.

    >>> tokenize(["Hello there"], None, 6)  # doctest: +SKIP

    Args:
        texts: Strings.
        weights: The hub name or folder of any model or tokenizer. None is the base DistilBERT.
        max_tokens: Counts [CLS] and [SEP]. It is lowered to the most that the model declares.
        revision: For a hub name, a branch, a tag or a commit.
    """
    weights = weights or BASE
    if not (own := resolved("tokenizer", weights, revision)):
        hub.resolve(weights, "tokenizer.json", revision)
    config = hub.optional_json(weights, hub.CONFIG, revision)
    width = min(max_tokens, own["most_tokens"], _positions(config) or max_tokens)
    if width < 3:
        raise InputError(f"max_tokens is {width}, but [CLS], a word and [SEP] need at least 3.")
    tokenizer = _cutting(own["tokenizer"], width, own["cuts"])
    if (tokens := tokenizer.get_vocab_size()) > config.get("vocab_size", tokens):
        raise InputError(
            f"The tokenizer of '{weights}' has {tokens} tokens, but its config.json gives a "
            f"vocab_size of {config['vocab_size']}."
        )
    ids = np.full((len(texts), width), own["padding"], np.int32)
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        part = [t.lower() if own["lowers"] else t for t in texts[start : start + _TEXTS_AT_ONCE]]
        for row, encoding in enumerate(tokenizer.encode_batch_fast(part), start):
            ids[row, : len(encoding)] = encoding.ids
    return ids


def first_position(config: dict[str, Any]) -> int:
    """RoBERTa numbers a text's tokens from just after its padding id."""
    is_roberta = "roberta" in str(config.get("model_type"))
    return (config.get("pad_token_id", 1) or 0) + 1 if is_roberta else 0


def tokenizer_files(weights: str, revision: str) -> dict[str, Path]:
    """The files that define a model's tokenizer, by name. Empty if it has none."""
    return files_of("tokenizer", weights, revision)


def _positions(config: dict[str, Any]) -> int | None:
    positions = config.get("max_position_embeddings")
    return positions - first_position(config) if isinstance(positions, int) else None


@functools.lru_cache(maxsize=4)
def _cutting(written: str, width: int, side: str) -> "Tokenizer":
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(written)
    tokenizer.enable_truncation(width, direction=side)
    return tokenizer
