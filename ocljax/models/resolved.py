"""A model's settings as `transformers` reads them, cached on disk since it is slow to import."""

import contextlib
import functools
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

from ocljax.core.cache_folder import cache_folder
from ocljax.core.errors import InputError
from ocljax.models import hub

FORMAT = 1
PREPROCESSOR = "preprocessor_config.json"

_WHOLE, _SETTINGS, _SENTENCES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "sentence_bert_config.json",
)
_SENTENCEPIECE = ("sentencepiece.bpe.model", "spiece.model", "tokenizer.model")
_VOCABULARIES = ("vocab.txt", "vocab.json", "merges.txt", *_SENTENCEPIECE)
_WITH_A_TOKENIZER = (
    hub.CONFIG,
    _SETTINGS,
    _SENTENCES,
    "special_tokens_map.json",
    "added_tokens.json",
)


def resolved(part: str, weights: str, revision: str) -> dict[str, Any]:
    """A model's `config`, `tokenizer` or `images` settings. Empty if it has no such files."""
    if hub.is_local(weights) and (file := hub.find(weights, kept_name(part))):
        return _read(file, file.stat().st_mtime_ns)
    files = files_of(part, weights, revision).items()
    stamps = tuple(
        (name, file, file.stat().st_mtime_ns, file.stat().st_size) for name, file in files
    )
    # Before format 4 a live model did not store these settings, and used its tokenizer.json as
    # written.
    is_older = (Path(weights).absolute().parent.parent / "versions/0").is_dir()
    return _kept("older tokenizer" if is_older and part == "tokenizer" else part, stamps)


def kept_name(part: str) -> str:
    """The name of the file in which a live model stores `resolved(part, ...)`."""
    return f"ocljax-{part}.json"


def files_of(part: str, weights: str, revision: str) -> dict[str, Path]:
    """The files that `resolved(part, ...)` depends on, by name."""

    def found(*names: str) -> dict[str, Path]:
        return {name: file for name in names if (file := hub.find(weights, name, revision))}

    if part == "tokenizer":
        own = found(_WHOLE) or found(*_VOCABULARIES)
        return own and own | found(*_WITH_A_TOKENIZER)
    own = found(PREPROCESSOR if part == "images" else hub.CONFIG)
    return own and own | found(hub.CONFIG)


@functools.lru_cache(maxsize=4)
def _read(file: Path, changed_at: int) -> dict[str, Any]:
    return hub.read_json(str(file.parent), file.name)


@functools.lru_cache(maxsize=16)
def _kept(part: str, stamps: tuple[tuple[Any, ...], ...]) -> dict[str, Any]:
    if not stamps:
        return {}
    digest = hashlib.sha256(f"{FORMAT} {part} {metadata.version('transformers')}".encode())
    for name, file, *_ in stamps:
        digest.update(name.encode() + file.read_bytes())
    kept = cache_folder("models") / f"{digest.hexdigest()}.json"
    with contextlib.suppress(OSError, ValueError):
        return json.loads(kept.read_bytes())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for name, file, *_ in stamps:
            shutil.copyfile(file, folder / name)
        try:
            text = json.dumps(_ASK[part](folder) | {"format": FORMAT})
        except Exception as error:  # The libraries raise nothing narrower.
            what = "a tokenizer" if "tokenizer" in part else "a model's settings"
            reason = " ".join(str(error).split())[:300]
            raise InputError(f"{stamps[0][1]} cannot be read as {what}: {reason}") from None
    with contextlib.suppress(OSError):  # A partial file is invalid JSON, and so is rebuilt.
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(text)
    return json.loads(text)


def _transformers() -> Any:
    # Silence its warning that PyTorch is missing.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    import transformers

    return transformers


def _json(file: Path) -> dict[str, Any]:
    return json.loads(file.read_bytes()) if file.exists() else {}


def _config(folder: Path) -> dict[str, Any]:
    """The model's config.json, with the defaults of `transformers` filled in."""
    given = {"model_type": "distilbert"} | _json(folder / hub.CONFIG)
    return _transformers().AutoConfig.for_model(**given).to_dict()


def _tokenizer(folder: Path, as_written: bool = False) -> dict[str, Any]:
    library, config, settings = (
        _transformers(),
        *map(_json, (folder / hub.CONFIG, folder / _SETTINGS)),
    )
    kind = library.AutoTokenizer
    if (folder / _WHOLE).exists() and (as_written or not settings):
        kind = library.PreTrainedTokenizerFast  # A class's own defaults would override the file.
    elif (folder / "vocab.txt").exists() and not {"model_type", "tokenizer_class"} & {
        *config,
        *settings,
    }:
        kind = library.BertTokenizer
    loaded = kind.from_pretrained(folder, trust_remote_code=False)
    backend, sentences = loaded.backend_tokenizer, _json(folder / _SENTENCES)
    # Prefer the tokenizer's padding id. A distilled model's config.json may hold its teacher's.
    named = (loaded.pad_token, "[PAD]", "<pad>", loaded.eos_token)
    numbers = [backend.token_to_id(token) for token in named if token]
    numbers += [config.get("pad_token_id"), config.get("eos_token_id"), 0]
    backend.no_padding()
    declared = sentences.get("max_seq_length") or loaded.model_max_length
    return {
        "tokenizer": backend.to_str(),
        "padding": next(n for n in numbers if isinstance(n, int) and n >= 0),
        "most_tokens": 2**30 if as_written else min(declared, 2**30),
        "cuts": "right" if as_written else loaded.truncation_side,
        "lowers": bool(sentences.get("do_lower_case")),
    }


def _images(folder: Path) -> dict[str, Any]:
    """The image normalisation and resizing, read by the PIL processor, which needs no PyTorch."""
    processor = _transformers().AutoImageProcessor.from_pretrained(folder, backend="pil")
    given = processor.to_dict()
    mean, sd = (given["image_mean"], given["image_std"]) if given["do_normalize"] else (0, 1)
    found = {"image_mean": mean, "image_std": sd}
    found = {key: x if isinstance(x, list | tuple) else [x] for key, x in found.items()}
    if not given["do_resize"]:
        return found
    size, short = given["size"], given["size"].get("shortest_edge")
    frame = given["crop_size"] if given.get("do_center_crop") else size
    frame = [frame.get(side, short) for side in ("height", "width")]
    zoom = (short or min(size["height"], size["width"])) / min(frame)
    framing = {"size": frame, "zoom": zoom, "stretches": not short}
    return found | {"framing": framing | {"resample": int(given["resample"])}}


_ASK: dict[str, Callable[[Path], dict[str, Any]]] = {
    "config": _config,
    "tokenizer": _tokenizer,
    "older tokenizer": functools.partial(_tokenizer, as_written=True),
    "images": _images,
}
