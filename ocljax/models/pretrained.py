"""Putting PyTorch-style safetensors in place of a backbone's random weights."""

import re
from collections.abc import Callable, Mapping
from operator import methodcaller
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors

from ocljax.core.errors import InputError
from ocljax.core.model import Weights
from ocljax.models import hub

_LEAF_NAMES = {
    "kernel": "weight",
    "scale": "weight",
    "embedding": "weight",
    "mean": "running_mean",
    "var": "running_var",
}

Adjust = Callable[[str, np.ndarray, tuple[int, ...]], np.ndarray]


def torch_name(path: jax.tree_util.KeyPath) -> str:
    """PyTorch's name for a leaf of a backbone, whose modules are named as PyTorch names them."""
    *modules, leaf = (jax.tree_util.keystr((part,), simple=True) for part in path)
    return ".".join([*modules, _LEAF_NAMES.get(leaf, leaf)])


def torch_axes(path: jax.tree_util.KeyPath, ndim: int) -> tuple[int, ...]:
    """The transposition that gives PyTorch's layout: a kernel's outputs, inputs, then the rest."""
    if jax.tree_util.keystr(path[-1:], simple=True) == "kernel":
        return (ndim - 1, ndim - 2, *range(ndim - 2))
    return tuple(range(ndim))


def load_backbone(
    source: str,
    weights: Weights,
    *,
    revision: str,
    renamed: Mapping[str, str],
    adjust: Adjust | None = None,
) -> Weights:
    """`weights` with every leaf under `backbone` read from `source`. The head stays as it is.

    Args:
        renamed: Regex replacements, applied in order, from the file's tensor names to the model's.
        adjust: `(name, tensor, wanted shape) -> tensor`, in PyTorch's layout.
    """
    file = f"'{source}'"

    def own(name: str) -> str:
        for pattern, replacement in renamed.items():
            name = re.sub(pattern, replacement, name)
        return name

    tensors = {own(name): (shard, name) for name, shard in names_in(source, revision).items()}

    def load(path: jax.tree_util.KeyPath, leaf: jax.Array) -> jax.Array:
        name, axes = torch_name(path), torch_axes(path, leaf.ndim)
        wanted = tuple(leaf.shape[axis] for axis in axes)
        if name not in tensors:
            raise InputError(f"{file} does not fit this model: it has no tensor '{name}'.")
        shard, stored = tensors.pop(name)
        # Read one tensor at a time, so that a large file is never held twice.
        tensor = _read(shard, methodcaller("get_tensor", stored)).astype(leaf.dtype, copy=False)
        tensor = adjust(name, tensor, wanted) if adjust else tensor
        if tensor.shape != wanted:
            raise InputError(
                f"{file} does not fit this model: its tensor '{name}' has shape {tensor.shape}, "
                f"but {wanted} is needed."
            )
        if not np.isfinite(tensor).all():
            raise InputError(f"The tensor '{name}' of {file} holds values that are not finite.")
        return jnp.asarray(tensor.transpose(np.argsort(axes)))

    def loaded(collection: dict) -> dict:
        return {**collection, "backbone": jax.tree.map_with_path(load, collection["backbone"])}

    before = set(tensors)
    params = loaded(weights.params)
    stats = {name: loaded(collection) for name, collection in weights.stats.items()}
    _refuse_leftovers(file, used=before - set(tensors), left=set(tensors))
    return Weights(params, stats)


def names_in(source: str, revision: str) -> dict[str, Path]:
    """Map the name of each tensor in `source` to the file that holds it."""
    files = hub.tensor_files(source, revision).values()
    return {name: file for file in files for name in _read(file, methodcaller("keys"))}


def _read(file: Path, part: Callable[[Any], Any]) -> Any:
    try:
        with safetensors.safe_open(file, "numpy") as opened:
            return part(opened)
    except (safetensors.SafetensorError, OSError, TypeError, AttributeError) as error:
        raise InputError(f"{file} cannot be read as safetensors: {error}") from None


def _refuse_leftovers(file: str, used: set[str], left: set[str]) -> None:
    """Refuse unused backbone tensors, or a deeper network of the family would load silently."""
    parts = {name.partition(".")[0] for name in used}
    for name in sorted(left):
        if name.partition(".")[0] in parts and name.endswith((".weight", ".bias")):
            raise InputError(f"{file} does not fit this model: its tensor '{name}' has no place.")
