"""Putting PyTorch-style safetensors in place of a backbone's random weights."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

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
    source: str, weights: Weights, *, prefix: str = "", adjust: Adjust | None = None
) -> Weights:
    """`weights` with every leaf under `backbone` read from `source`. The head stays as it is.

    Args:
        prefix: What the file's names may start with.
        adjust: `(name, tensor, wanted shape) -> tensor`, in PyTorch's layout.
    """
    file = hub.resolve(source)
    tensors = {name.removeprefix(prefix): t for name, t in _read(str(file)).items()}

    def load(path: jax.tree_util.KeyPath, leaf: jax.Array) -> jax.Array:
        name, axes = torch_name(path), torch_axes(path, leaf.ndim)
        wanted = tuple(leaf.shape[axis] for axis in axes)
        if name not in tensors:
            raise InputError(f"{file} does not fit this model: it has no tensor '{name}'.")
        tensor = tensors.pop(name).astype(leaf.dtype, copy=False)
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
    _refuse_leftovers(str(file), used=before - set(tensors), left=set(tensors))
    return Weights(params, stats)


def _read(file: str) -> dict[str, np.ndarray]:
    import safetensors.numpy

    try:
        return safetensors.numpy.load_file(file)
    except (safetensors.SafetensorError, OSError, TypeError) as error:
        raise InputError(f"{file} cannot be read as safetensors: {error}") from None


def _refuse_leftovers(file: str, used: set[str], left: set[str]) -> None:
    """A deeper network of the same family has every tensor, and would load without a word."""
    parts = {name.partition(".")[0] for name in used}
    for name in sorted(left):
        if name.partition(".")[0] in parts and name.endswith((".weight", ".bias")):
            raise InputError(f"{file} does not fit this model: its tensor '{name}' has no place.")
