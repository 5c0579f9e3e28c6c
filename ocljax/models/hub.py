"""Finding a pretrained model's files, in a folder or on the Hugging Face hub."""

import functools
import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from ocljax.core.errors import InputError

T = TypeVar("T", bound=BaseModel)

TENSORS, SHARDS, CONFIG = "model.safetensors", "model.safetensors.index.json", "config.json"
MAIN = "main"

_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_CONVERT = (
    "Other formats can run code when they are read. If you trust them, convert them with "
    "safetensors.torch.save_file, or with from_pretrained and save_pretrained in transformers."
)
# What `model_type` in a config.json may be, for each model that reads one.
_FAMILIES = {
    "transformer": ("bert", "distilbert", "roberta", "xlm-roberta"),
    "vit": ("dinov2", "vit"),
    "resnet18 or resnet50": ("resnet",),
}
# A branch can move, so the first file decides the commit that all the others come from.
_commits: dict[tuple[str, str], str] = {}


def find(weights: str, filename: str, revision: str = MAIN) -> Path | None:
    """The local path of a model's file, downloaded if need be, or None if it has no such file.

    Args:
        weights: A hub name, a folder, or a `.safetensors` file with any other files beside it.
        revision: For a hub name, a branch, a tag or a commit.
    """
    if not is_local(weights):
        found = _download(weights, filename, _commits.get((weights, revision), revision))
        if found:
            _commits.setdefault((weights, revision), found.parts[-1 - len(Path(filename).parts)])
        return found
    path = Path(weights).expanduser()
    if not path.exists():
        raise InputError(f"The weights '{weights}' do not exist.")
    if path.is_dir():
        path /= filename
    elif path.suffix != ".safetensors":
        raise InputError(f"The weights '{weights}' are not a .safetensors file. {_CONVERT}")
    elif filename != TENSORS:
        path = path.parent / filename
    return path if path.is_file() else None


def resolve(weights: str, filename: str = TENSORS, revision: str = MAIN) -> Path:
    """Like `find`, but raise if the file is missing."""
    if found := find(weights, filename, revision):
        return found
    mend = "" if is_local(weights) else " Check the name, and that HF_HUB_OFFLINE is not set."
    raise InputError(f"The weights '{weights}' need {filename}, and have no such file.{mend}")


def is_local(weights: str) -> bool:
    """Whether `weights` is a path. A hub name is `owner/model`."""
    path = Path(weights).expanduser()
    looks_like_path = weights.startswith((".", "~")) or path.is_absolute() or len(path.parts) > 2
    return looks_like_path or path.suffix == ".safetensors" or path.exists()


def commit_of(name: str, revision: str, filename: str) -> str:
    """The commit that a hub model's files come from, found by fetching its `filename`."""
    if (name, revision) not in _commits:
        find(name, filename, revision) or resolve(name, CONFIG, revision)
    return _commits[name, revision]


def tensor_files(weights: str, revision: str = MAIN) -> dict[str, Path]:
    """The safetensors file, or each of the shards, by its name in the model's folder."""
    if whole := find(weights, TENSORS, revision):
        return {TENSORS: whole}
    if find(weights, SHARDS, revision):
        shards = read_json(weights, SHARDS, revision).get("weight_map")
        names = set(map(str, shards.values())) if isinstance(shards, dict) else set()
        if not names or any(Path(n).name != n or not n.endswith(".safetensors") for n in names):
            raise InputError(f"{SHARDS} of '{weights}' must list .safetensors files beside it.")
        return {name: resolve(weights, name, revision) for name in sorted(names)}
    if any(_exists(weights, name, revision) for name in _PICKLES):
        raise InputError(
            f"The weights '{weights}' need {TENSORS}, and are only pickled. {_CONVERT}"
        )
    return {TENSORS: resolve(weights, TENSORS, revision)}


def read_json(weights: str, filename: str, revision: str = MAIN, kind: type = dict) -> Any:
    """One of a model's JSON files."""
    path = resolve(weights, filename, revision)
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(content, kind):
        raise InputError(f"{path} must hold a JSON {'object' if kind is dict else 'array'}.")
    return content


def optional_json(weights: str, filename: str, revision: str = MAIN, kind: type = dict) -> Any:
    """Like `read_json`, but return an empty `kind` if the model has no such file."""
    exists = find(weights, filename, revision)
    return read_json(weights, filename, revision, kind) if exists else kind()


def check_family(weights: str, revision: str, model: str) -> None:
    """Refuse an architecture that `model` does not compute."""
    config = read_json(weights, CONFIG, revision)
    if (family := config.get("model_type")) not in _FAMILIES[model]:
        listed = "; ".join(f"{name} takes {', '.join(kinds)}" for name, kinds in _FAMILIES.items())
        raise InputError(
            f"'{weights}' has the architecture {family!r}, which the model {model} does not "
            f"support. Change model.name or model.weights: {listed}."
        )
    if "AutoModel" in (config.get("auto_map") or ()):
        raise InputError(
            f"'{weights}' is computed by code in its own repository, which ocljax never runs. "
            f"Choose a plain {family} model."
        )


def validated(form: type[T], config: dict[str, Any], weights: str, described: str) -> T:
    try:
        return form.model_validate(config)
    except ValidationError as error:
        problems = "; ".join(": ".join([*map(str, p["loc"]), p["msg"]]) for p in error.errors())
        raise InputError(
            f"The config of '{weights}' does not describe {described}. {problems}."
        ) from None


def _exists(weights: str, filename: str, revision: str) -> bool:
    """Whether the model has this file, checked without downloading it."""
    if is_local(weights):
        return bool(find(weights, filename))
    import huggingface_hub

    try:
        return huggingface_hub.file_exists(weights, filename, revision=revision)
    except Exception:  # The answer only chooses the wording of another error.
        return False


@functools.cache
def _download(name: str, filename: str, revision: str) -> Path | None:
    import huggingface_hub
    from huggingface_hub import constants, errors

    try:
        # The cache comes first, so that a resumed run needs no network and gets the same weights.
        if cached := huggingface_hub.try_to_load_from_cache(name, filename, revision=revision):
            return Path(cached) if isinstance(cached, str) else None
        return Path(huggingface_hub.hf_hub_download(name, filename, revision=revision))
    except Exception as error:  # The client's transport errors share no narrower base.
        if isinstance(error, errors.LocalEntryNotFoundError):
            # A mirror may answer with a bare 404. Offline, the cached files are all there are.
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            if status == 404 or (constants.HF_HUB_OFFLINE and revision in _commits.values()):
                return None
        elif isinstance(error, errors.EntryNotFoundError):
            return None
        if isinstance(error, errors.RevisionNotFoundError):
            raise InputError(
                f"'{name}' has no revision '{revision}'. Set model.revision to one of its "
                "branches, tags or commits."
            ) from None
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(
            f"'{name}' is not a folder, and its {filename} could not be downloaded: {reason}\n"
            f"To use a local folder, run `hf download {name} --local-dir FOLDER` where the hub "
            "can be reached, and set model.weights to that folder. To use only what is already "
            "downloaded, set HF_HUB_OFFLINE=1."
        ) from error
