"""Saving and loading arrays: safetensors, Orbax, and `.npy` for rows too many for memory."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import jax
import numpy as np
import optax
import safetensors.numpy

from ocljax.core.errors import InputError
from ocljax.core.rows import PyTree
from ocljax.core.trees import by_name

Arrays: TypeAlias = dict[str, Any]
"""A pytree's leaves, named by their paths. It is the form in which states are held and stored."""


def named(tree: PyTree) -> Arrays:
    """Flatten `tree` to named arrays, with PRNG keys as raw data. `structured` undoes it."""
    return by_name(optax.tree.unwrap_random_key_data(tree))


def structured(like: PyTree, arrays: Arrays) -> PyTree:
    def restore(name: str, wanted: Any) -> jax.Array:
        is_key = jax.dtypes.issubdtype(wanted.dtype, jax.dtypes.prng_key)
        return jax.random.wrap_key_data(arrays[name]) if is_key else arrays[name]

    leaves = [restore(*pair) for pair in by_name(like).items()]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def under(prefix: str, arrays: Mapping[str, Any]) -> Arrays:
    """Return the arrays whose names begin with `prefix`, with the prefix removed."""
    return {name[len(prefix) :]: x for name, x in arrays.items() if name.startswith(prefix)}


def filled(like: PyTree, arrays: Mapping[str, Any]) -> PyTree:
    """Return the stored `arrays` as a pytree with the structure and dtypes of `like`.

    A NumPy leaf of `like` may be larger than the stored array, as after adding a class. It then
    keeps its own values in the extra entries. A leaf that is only a shape must match exactly.
    """

    def fill(name: str, wanted: Any) -> Any:
        stored = arrays[name]
        if stored.shape == wanted.shape:
            return stored if stored.dtype == wanted.dtype else stored.astype(wanted.dtype)
        grows = isinstance(wanted, np.ndarray) and stored.ndim == wanted.ndim
        if not grows or np.greater(stored.shape, wanted.shape).any():
            raise misfit(name)
        grown = wanted.copy()
        grown[tuple(map(slice, stored.shape))] = stored
        return grown

    leaves = by_name(like)
    # A model that has lost a layer or a bias would otherwise load, and predict something else.
    if unmatched := leaves.keys() ^ arrays.keys():
        raise misfit(min(unmatched))
    return jax.tree.unflatten(jax.tree.structure(like), [fill(*pair) for pair in leaves.items()])


def misfit(name: str) -> InputError:
    return InputError(
        f"The stored tensors do not fit this model and method: see '{name}'. If your own code for "
        "them has changed, put the earlier code back."
    )


def save_tensors(path: Path, arrays: Mapping[str, Any]) -> None:
    """Write a safetensors file.

    A dtype that NumPy lacks, such as bfloat16, is stored as integers and named in the metadata.
    """
    tensors = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    dtypes = {name: x.dtype.name for name, x in tensors.items() if x.dtype.kind not in "biuf"}
    tensors |= {name: tensors[name].view(f"u{tensors[name].itemsize}") for name in dtypes}
    try:
        safetensors.numpy.save_file(tensors, path, dtypes or None)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from None


def load_tensors(path: Path) -> Arrays:
    with safetensors.safe_open(path, "numpy") as file:
        tensors, dtypes = {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118
    return tensors | {name: tensors[name].view(dtype) for name, dtype in (dtypes or {}).items()}


def save_orbax(location: os.PathLike[str], arrays: Mapping[int, np.ndarray]) -> None:
    """Save with Orbax to a new folder, local or gs://. Orbax rejects empty arrays."""
    target = location.absolute() if isinstance(location, Path) else os.fspath(location)
    with _orbax() as checkpointer:
        try:
            checkpointer.save(target, {str(number): x for number, x in arrays.items()})
        except Exception as error:  # A full disk is a ValueError, and a bucket has its own errors.
            raise OSError(str(error)) from error


def load_orbax(folder: Path) -> dict[int, np.ndarray]:
    with _orbax() as checkpointer:
        return {int(n): np.asarray(x) for n, x in checkpointer.restore(folder.absolute()).items()}


def _orbax() -> Any:
    """Return a single-host checkpointer: every host has the whole state, so none need wait."""
    import orbax.checkpoint as ocp

    me = jax.process_index()
    options = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    # Weights hardly compress.
    handler = ocp.PyTreeCheckpointHandler(use_compression=False, multiprocessing_options=options)
    return contextlib.closing(ocp.Checkpointer(handler, multiprocessing_options=options))


def write_rows(file: BinaryIO, rows: int, chunks: Iterable[np.ndarray]) -> None:
    """Write `chunks` as one `.npy` array of `rows` rows.

    Plain writes report a full disk as an error, where a memory map would kill the process.
    """
    for chunk in map(np.ascontiguousarray, chunks):
        if not file.tell():
            header = np.lib.format.header_data_from_array_1_0(chunk)
            np.lib.format.write_array_header_1_0(file, header | {"shape": (rows, *chunk.shape[1:])})
        file.write(chunk.data)
