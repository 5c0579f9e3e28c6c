"""The models that a config can name, each with the recipe that suits it."""

import functools
import hashlib
import inspect
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np

from ocljax.config.choices import Choice, Entry
from ocljax.config.recipes import Recipe, TabularRecipe
from ocljax.config.user_code import load_factory, source_fingerprint
from ocljax.core.errors import InputError, unknown
from ocljax.core.model import Model, Weights
from ocljax.core.rows import PyTree
from ocljax.core.settings import Count, Setting, Size
from ocljax.data.dataset import Inputs
from ocljax.data.request import Framing, Tokenizer
from ocljax.models import hub
from ocljax.models.resolved import resolved
from ocljax.storage.cache import fingerprint_of

_DENSE = Recipe(30, 32, {"name": "adam", "lr": 1e-3})
_LINEAR = Recipe(30, 32, {"name": "adam", "lr": 1e-2})
_TABULAR = TabularRecipe(
    15, 32, {"name": "adamw", "lr": 3e-3, "b2": 0.99, "weight_decay": 0.3, "schedule": "cosine"}
)
_TEXT = Recipe(3, 16, {"name": "adamw", "lr": 1e-5, "clip": 1.0, "schedule": "linear"})
_TRANSFORMER = Recipe(3, 16, {**_TEXT.optimizer, "lr": 3e-5})
_ADAPTERS = Recipe(3, 16, {**_TEXT.optimizer, "lr": 1e-3})
_PRETRAINED_IMAGE = Recipe(5, 32, {"name": "adam", "lr": 1e-4})
_IMAGE = Recipe(10, 32, {"name": "adam", "lr": 1e-3})


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelEntry(Entry):
    """A model's factory. It accepts the kinds of input in `inputs`.

    Attributes:
        tokenizer: The setting that names its tokenizer.
        architecture: The import path of a function that takes some of the model's settings and
            returns its architecture, read from the files that come with its weights.
        files: The import path of a function `(source, revision)` that returns those files and the
            tokenizer's, by name.
        is_pinned: Whether the commit of its hub weights is part of a run's id.
    """

    supplied: tuple[str, ...] = ("outputs",)
    inputs: tuple[Inputs, ...]
    recipe: Recipe
    tokenizer: str | None = None
    architecture: str | None = None
    files: str | None = None
    is_pinned: bool = False


_FREEZE = Setting("freeze", bool, False)
_MAX_TOKENS = Setting("max_tokens", Size, 300)
_TABLE_WIDTH = Setting("table_width", Count, 0)
_DEEP = (_FREEZE, _TABLE_WIDTH)
_TOKENIZER_FILES = "ocljax.models.text.tokenizer:tokenizer_files"


def _image_model(target: str, recipe: Recipe = _PRETRAINED_IMAGE) -> ModelEntry:
    return ModelEntry(
        f"ocljax.models.image.{target}", extra=_DEEP, inputs=("image",), recipe=recipe
    )


MODELS = {
    "linear": ModelEntry("ocljax.models.table.mlp:linear", inputs=("table",), recipe=_LINEAR),
    "mlp": ModelEntry("ocljax.models.table.mlp:mlp", inputs=("table",), recipe=_DENSE),
    "tabular": ModelEntry(
        "ocljax.models.table.tabular:tabular",
        extra=(
            Setting("calendar", bool, True),
            Setting("history", bool, True),
            Setting("threshold", Literal["auto", "balanced_accuracy", "macro_f1"] | None, "auto"),
        ),
        inputs=("table",),
        recipe=_TABULAR,
    ),
    "distilbert": ModelEntry(
        "ocljax.models.text.distilbert:distilbert",
        extra=(*_DEEP, _MAX_TOKENS),
        inputs=("text",),
        recipe=_TEXT,
        tokenizer="weights",
        architecture="ocljax.models.text.config:distilbert_config",
        files=_TOKENIZER_FILES,
    ),
    "transformer": ModelEntry(
        "ocljax.models.text.encoder:transformer",
        extra=(*_DEEP, _MAX_TOKENS),
        inputs=("text",),
        recipe=_TRANSFORMER,
        tokenizer="weights",
        architecture="ocljax.models.text.config:encoder_config",
        files="ocljax.models.text.config:encoder_files",
        is_pinned=True,
    ),
    "vit": ModelEntry(
        "ocljax.models.image.vit:vit",
        extra=_DEEP,
        inputs=("image",),
        recipe=_TEXT,
        architecture="ocljax.models.image.vit:vit_config",
        files="ocljax.models.image.vit:vit_files",
        is_pinned=True,
    ),
    "densenet121": _image_model("densenet:densenet121"),
    "resnet18": _image_model("resnet:resnet18"),
    "resnet50": _image_model("resnet:resnet50"),
    "slim-resnet18": _image_model("resnet:slim_resnet18", _IMAGE),
}


def model_entry(name: str) -> ModelEntry:
    if name in MODELS:
        return MODELS[name]
    if ":" in name:
        return user_model(load_factory(name))
    raise unknown("model", name, MODELS)


@functools.cache
def user_model(factory: Callable[..., Any]) -> ModelEntry:
    """The entry for a user's model factory, whose first parameter is the number of outputs.

    `parent` and `name`, which every Linen class has, are not offered as settings.
    """
    parameters = list(inspect.signature(factory).parameters)
    if not parameters:
        raise InputError("A model's factory must take the number of outputs as its first argument.")
    return ModelEntry(
        factory,
        supplied=(parameters[0], "parent", "name"),
        extra=(Setting("tokenizer", str | None, None), _MAX_TOKENS, _TABLE_WIDTH),
        code=source_fingerprint(factory),
        inputs=("table", "text", "image"),
        recipe=_DENSE,
        tokenizer="tokenizer",
        files=_TOKENIZER_FILES,
    )


def recipe_for(model: Choice) -> Recipe:
    if model.get("freeze"):
        return _DENSE
    if is_adapted(model):
        return _ADAPTERS
    from_scratch = model.entry.recipe is _PRETRAINED_IMAGE and model["weights"] is None
    return _IMAGE if from_scratch else model.entry.recipe


def is_adapted(model: Choice) -> bool:
    return bool(model.get("lora")) and not model.user_code()


def revision_of(model: Choice) -> str:
    """The hub revision to load. For a user's model it is main, as `revision` is its own setting."""
    return hub.MAIN if model.user_code() else model.get("revision") or hub.MAIN


def files_source(model: Choice) -> tuple[str, str] | None:
    """The name and value of the setting that locates the model's config or tokenizer."""
    if not model.entry.files:
        return None
    setting = model.entry.tokenizer or "weights"
    source = model[setting] or model.entry.settings[setting].default
    return (setting, source) if source else None


def tokenizer_for(model: Choice) -> Tokenizer | None:
    if not (model.entry.tokenizer and (named := files_source(model))):
        return None
    from ocljax.models.text.tokenizer import tokenize, tokenizer_files

    source, most, revision = named[1], model["max_tokens"], revision_of(model)
    name = f"{source}:{most}" + f"@{revision}" * (revision != hub.MAIN)
    return Tokenizer(
        name,
        lambda texts: tokenize(texts, source, most, revision),
        lambda: _files_content(tokenizer_files(source, revision).values()),
    )


def framing_for(model: Choice) -> Framing | None:
    """How to resize and crop photos for the model. Only a vision transformer's files say that."""
    if model.entry is not MODELS["vit"]:
        return None
    found = resolved("images", model["weights"], revision_of(model)).get("framing")
    return found and Framing(**found | {"size": tuple(found["size"])})


def build_whole_model(model: Choice, outputs: int) -> Model:
    if is_adapted(model) and model.get("freeze"):
        raise InputError(
            "model.freeze trains the head alone, and model.lora adapters too. Set one."
        )
    built = model.build(outputs)
    if not isinstance(built, Model):
        from ocljax.models.adapt import as_model

        built = as_model(built)
    # With a frozen backbone, the table's columns are appended to the cached features instead.
    if (width := model.get("table_width")) and not model.get("freeze"):
        from ocljax.models.backbone import on_mixed_rows

        return on_mixed_rows(built, width)
    return built


def build_model(model: Choice, outputs: int, frozen: PyTree | None = None) -> Model:
    """The part of the model that is trained: its head alone, if it is frozen.

    Args:
        frozen: For a LoRA model, the backbone's weights from `frozen_weights`.
    """
    whole = build_whole_model(model, outputs)
    if is_adapted(model):
        from ocljax.models.lora import sharing

        return sharing(whole, frozen)
    return whole.head if model.get("freeze") and whole.head else whole


def frozen_shapes(model: Choice, rows: Any) -> PyTree | None:
    """The shapes of a LoRA model's frozen weights, for inputs like `rows`. None without LoRA."""
    if not is_adapted(model):
        return None
    from ocljax.models.lora import FROZEN

    x = jax.ShapeDtypeStruct((1, *rows.shape[1:]), rows.dtype)
    return jax.eval_shape(build_whole_model(model, 1).init, jax.random.key(0), x).stats[FROZEN]


_latest_frozen: dict[str, PyTree] = {}


def frozen_weights(model: Choice, rows: Any) -> PyTree | None:
    """A LoRA model's frozen weights, or None without LoRA.

    The last ones loaded are cached, so that a grid's programs and a live model's versions share
    them.
    """
    if not is_adapted(model):
        return None
    from ocljax.models.lora import FROZEN

    source = [model.get(name) for name in ("weights", "revision", "pretrained")]
    key = f"{model.name} {source} {weights_identity(model)} {rows.shape[-1]}"
    if (frozen := _latest_frozen.get(key)) is None:
        _latest_frozen.clear()
        whole = build_whole_model(model, 1)
        if whole.pretrained:
            weights = whole.pretrained(Weights({}, {FROZEN: frozen_shapes(model, rows)}))
        else:
            weights = whole.start(jax.random.key(0), np.zeros((1, *rows.shape[1:]), rows.dtype))
        frozen = _latest_frozen[key] = weights.stats[FROZEN]
    return frozen


def architecture_of(model: Choice) -> str:
    """The architecture that a bundled model reads from its files, as JSON, or "" if it has none."""
    if not model.entry.architecture:
        return ""
    read = pkgutil.resolve_name(model.entry.architecture)
    return read(*(model[name] for name in inspect.signature(read).parameters)).model_dump_json()


def commit_of(model: Choice) -> str | None:
    """The commit that a bundled model's weights come from, if they are on the hub."""
    weights = model.get("weights")
    if model.user_code() or not isinstance(weights, str) or hub.is_local(weights):
        return None
    first = hub.CONFIG if model.entry.architecture else hub.TENSORS
    return hub.commit_of(weights, revision_of(model), first)


def weights_identity(model: Choice) -> str:
    """A fingerprint of the bytes of the local weights that a model names, and of their config."""
    weights, is_pinned = model.get("weights"), model.entry.is_pinned
    if not isinstance(weights, str) or not (path := Path(weights).expanduser()).exists():
        return (is_pinned and commit_of(model)) or ""
    beside = path.iterdir() if path.is_dir() else path.parent.glob("config.json")
    files = {path, *(file for file in beside if file.suffix in (".safetensors", ".json"))}
    if is_pinned:
        files.update(pkgutil.resolve_name(model.entry.files)(weights, hub.MAIN).values())
    return _files_content(files)


def _files_content(files: Iterable[Path]) -> str:
    stats = ((file, file.stat()) for file in sorted(files) if file.is_file())
    return fingerprint_of(*(_digest(f, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for f, s in stats))


@functools.lru_cache(maxsize=64)
def _digest(file: Path, *unchanged_while: int) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
