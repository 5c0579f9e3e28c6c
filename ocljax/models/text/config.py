"""A text encoder's architecture, from the files that come with its weights."""

from pathlib import Path
from typing import Any, Literal, TypeAlias

from ocljax.core.errors import InputError
from ocljax.core.settings import BelowOne, Count, Size
from ocljax.models import hub
from ocljax.models.resolved import resolved
from ocljax.models.text.tokenizer import first_position, tokenizer_files
from ocljax.models.transformer import Sizes

Pooling: TypeAlias = Literal["auto", "first", "mean", "max"]

MODULES = "modules.json"

# The names that sentence-transformers has used for each kind of pooling.
_POOLINGS = {"cls": "first", "cls_token": "first", "mean": "mean", "mean_tokens": "mean"}
_POOLINGS |= {"max": "max", "max_tokens": "max"}
_BERT_HEAD = {"seq_classif_dropout": 0.1}


class Config(Sizes):
    """A text encoder's architecture. The defaults are DistilBERT's."""

    model_type: str = "distilbert"
    vocab_size: Size = 30522
    max_position_embeddings: Size = 512
    type_vocab_size: Count = 0
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False
    seq_classif_dropout: BelowOne = 0.2
    padding: Count = 0
    first_position: Count = 0
    pooling: Literal["first", "mean", "max"] = "first"
    normalised: bool = False


class _DistilBert(Sizes):
    model_type: Literal["distilbert"] = "distilbert"
    pad_token_id: Literal[0] = 0


def distilbert_config(weights: str | None, revision: str = hub.MAIN) -> Config:
    """The config of `weights`, or the base model's for None."""
    if weights is None:
        return Config()
    config = hub.read_json(weights, hub.CONFIG, revision)
    hub.validated(_DistilBert, config, weights, "a DistilBERT (for others, see transformer)")
    config = _as_distilbert(resolved("config", weights, revision))
    return hub.validated(Config, config, weights, "a DistilBERT")


def encoder_config(weights: str, revision: str = hub.MAIN, pooling: Pooling = "auto") -> Config:
    hub.check_family(weights, revision, "transformer")
    config = resolved("config", weights, revision)
    padding = resolved("tokenizer", weights, revision).get("padding", config["pad_token_id"] or 0)
    config = _as_distilbert(config) if config["model_type"] == "distilbert" else _BERT_HEAD | config
    config |= {"padding": padding, "first_position": first_position(config)}
    config |= _pooling(weights, revision) if pooling == "auto" else {"pooling": pooling}
    return hub.validated(Config, config, weights, "an encoder that ocljax supports")


def encoder_files(weights: str, revision: str) -> dict[str, Path]:
    """The encoder's config, pooling and tokenizer files, by name."""
    names = [hub.CONFIG, *_pooling_files(weights, revision)]
    files = {name: hub.resolve(weights, name, revision) for name in names}
    return files | tokenizer_files(weights, revision)


def _pooling_files(weights: str, revision: str) -> list[str]:
    """The files that configure a sentence-transformers model's pooling, if it has any."""
    folder = _modules(weights, revision).get("Pooling")
    return [] if folder is None else [MODULES, f"{folder}/{hub.CONFIG}"]


def _as_distilbert(config: dict[str, Any]) -> dict[str, Any]:
    """Keep only the keys that DistilBERT reads, since a converted config may hold others."""
    own = {"activation", "vocab_size", "max_position_embeddings", "n_layers", "n_heads", "dim"}
    own |= {"hidden_dim", "dropout", "attention_dropout", "seq_classif_dropout"}
    return {key: value for key, value in config.items() if key in own}


def _modules(weights: str, revision: str) -> dict[str, str]:
    """The folder of each sentence-transformers module, by the name of its class."""
    listed = hub.optional_json(weights, MODULES, revision, list)
    try:
        modules = {module["type"].rpartition(".")[2]: module["path"] for module in listed}
        if all(folder.replace("_", "").isalnum() for folder in filter(None, modules.values())):
            return modules
    except (AttributeError, KeyError, TypeError):
        pass
    raise InputError(f"{MODULES} of '{weights}' must give each module's type and folder.")


def _pooling(weights: str, revision: str) -> dict[str, Any]:
    modules = _modules(weights, revision)
    modes = ["cls"]
    if files := _pooling_files(weights, revision):
        given = hub.read_json(weights, files[-1], revision)
        flags = [key for key in given if key.startswith("pooling_mode_") and given[key]]
        modes = given.get("pooling_mode") or [key.removeprefix("pooling_mode_") for key in flags]
    mode = modes if isinstance(modes, str) else " and ".join(map(str, modes))
    others = sorted(modules.keys() - {"Transformer", "Pooling", "Normalize"})
    if others or mode not in _POOLINGS:
        what = f"a {others[0]} module" if others else f"the pooling '{mode}'"
        raise InputError(
            f"'{weights}' has {what}, which ocljax does not support. To use its encoder alone, "
            "set model.pooling to first, mean or max."
        )
    return {"pooling": _POOLINGS[mode], "normalised": "Normalize" in modules}
