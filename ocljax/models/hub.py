"""Finding a pretrained model's files, in a folder or on the Hugging Face hub."""

import functools
import json
from pathlib import Path
from typing import Any

from ocljax.core.errors import InputError

TENSORS = "model.safetensors"


def resolve(weights: str, filename: str = TENSORS) -> Path:
    """The local path of one of a model's files, downloaded if it is not yet in the hub's cache.

    Args:
        weights: A hub name, a folder, or a `.safetensors` file with any other files beside it.
    """
    path = Path(weights).expanduser()
    if not is_local(weights):
        return _download(weights, filename)
    if not path.exists():
        raise InputError(f"The weights '{weights}' do not exist.")
    if path.is_dir():
        found = path / filename
    elif path.suffix == ".safetensors":
        found = path if filename == TENSORS else path.with_name(filename)
    else:
        raise InputError(
            f"The weights '{weights}' are not a .safetensors file. Other formats can run code "
            "when they are read. Convert them with safetensors.torch.save_file."
        )
    if not found.is_file():
        raise InputError(f"The weights '{weights}' need {filename}, but {found} does not exist.")
    return found


def is_local(weights: str) -> bool:
    """Whether `weights` is a path. A hub name is `owner/model`."""
    path = Path(weights).expanduser()
    looks_like_path = weights.startswith((".", "~")) or path.is_absolute() or len(path.parts) > 2
    return looks_like_path or path.suffix == ".safetensors" or path.exists()


def read_json(weights: str, filename: str) -> dict[str, Any]:
    """One of a model's JSON files."""
    path = resolve(weights, filename)
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return content


@functools.cache
def _download(name: str, filename: str) -> Path:
    import huggingface_hub

    try:
        # The cache comes first, so that a resumed run needs no network and gets the same weights.
        cached = huggingface_hub.try_to_load_from_cache(name, filename)
        if isinstance(cached, str):
            return Path(cached)
        return Path(huggingface_hub.hf_hub_download(name, filename))
    except Exception as error:  # The client's transport errors share no narrower base.
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(
            f"'{name}' is not a folder, and its {filename} could not be downloaded: {reason}\n"
            f"To use a local folder, run `hf download {name} --local-dir FOLDER` where the hub "
            "can be reached, and set model.weights to that folder."
        ) from error
