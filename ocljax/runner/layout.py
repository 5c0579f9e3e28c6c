"""The devices that one program runs on: placing arrays on them, and their memory limits."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
import psutil
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from ocljax.config.schema import Compute
from ocljax.core.errors import InputError
from ocljax.core.rows import PyTree, device_dtype
from ocljax.runner import hosts

_SMALL_BYTES = 2**21


@dataclass(frozen=True)
class Layout:
    """How a program's runs are laid out on devices.

    Every state has a leading axis of runs, even if there is only one run.

    Attributes:
        spread: What is sharded across several devices: the runs, or one run's batches.
        mapping: Whether one device takes its runs together (`vmap`) or in turn (`map`).
    """

    devices: tuple[Any, ...]
    spread: Literal["runs", "batch"]
    mapping: Literal["vmap", "map"] = "map"

    @functools.cached_property
    def mesh(self) -> Mesh:
        return Mesh(np.array(self.devices), (self.spread,), axis_types=(AxisType.Auto,))

    @property
    def is_one_cpu(self) -> bool:
        return len(self.devices) == 1 and self.devices[0].platform == "cpu"

    @property
    def lanes(self) -> int:
        """How many devices the runs are sharded over. A program's runs are a multiple of this."""
        return len(self.devices) if self.spread == "runs" else 1

    @property
    def batch_sharding(self) -> NamedSharding | None:
        spreads = self.spread == "batch" and len(self.devices) > 1
        return NamedSharding(self.mesh, PartitionSpec("batch")) if spreads else None

    @functools.cache  # noqa: B019  There are few layouts.
    def sharding(self, per_run: bool) -> NamedSharding:
        divided = per_run and self.lanes > 1
        return NamedSharding(self.mesh, PartitionSpec("runs") if divided else PartitionSpec())

    def put(self, tree: PyTree, *, per_run: bool) -> PyTree:
        """Put host arrays on the devices. Every process must hold the whole arrays."""
        sharding = self.sharding(per_run)
        if hosts.alone():
            return jax.device_put(tree, sharding)
        return jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__),
            jax.tree.map(np.asarray, tree),
        )

    def stack(self, runs: list[PyTree]) -> PyTree:
        """Stack the runs' pytrees along a new leading axis, ready to pass to a program."""

        def stacked(*values: Any) -> np.ndarray:
            return np.array(values).astype(device_dtype(values[0]), copy=False)

        tree = jax.tree.map(stacked, *runs)
        # Passing small NumPy arrays straight to a program is faster than `device_put`.
        is_small = sum(leaf.nbytes for leaf in jax.tree.leaves(tree)) < _SMALL_BYTES
        return tree if is_small and self.is_one_cpu else self.put(tree, per_run=True)

    def fetch(self, arrays: dict[str, Any]) -> dict[str, np.ndarray]:
        """Copy the whole arrays from the devices to every host."""
        if not hosts.alone():
            return multihost_utils.process_allgather(arrays, tiled=True)
        if self.devices[0].platform == "cpu":
            return {name: np.asarray(array) for name, array in arrays.items()}
        return jax.device_get(arrays)

    def over_runs(self, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        """Map `function(fixed, state, shared)` over the runs of its first two arguments."""

        def on_one_device(fixed: PyTree, states: PyTree, shared: PyTree) -> PyTree:
            def one_run(pair: PyTree) -> PyTree:
                # Entering any mesh, even an empty one, makes JAX trace everything again.
                if not self.batch_sharding:
                    return function(*pair, shared)
                # A model that packs texts reads the mesh to learn how the batch is sharded.
                with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
                    return function(*pair, shared)

            if len(jax.tree.leaves(states)[0]) == 1:
                outputs = one_run(jax.tree.map(lambda leaf: leaf[0], (fixed, states)))
                return jax.tree.map(lambda leaf: leaf[None], outputs)
            if self.mapping == "vmap":
                return jax.vmap(one_run)((fixed, states))
            return jax.lax.map(one_run, (fixed, states))

        on_one_device.__name__ = function.__name__
        if self.lanes == 1:
            return on_one_device
        runs, shared = PartitionSpec("runs"), PartitionSpec()
        return jax.shard_map(
            on_one_device,
            mesh=self.mesh,
            in_specs=(runs, runs, shared),
            out_specs=runs,
            check_vma=False,
        )


def device_bytes(compute: Compute) -> int:
    """The memory of one device. CPU devices share the host's, or its container's."""
    if compute.memory_gb:
        return int(compute.memory_gb * 1e9)
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    total, container = psutil.virtual_memory().total, Path("/sys/fs/cgroup/memory.max")
    if container.exists() and (text := container.read_text().strip()).isdigit():
        total = min(total, int(text))
    return total // jax.local_device_count()


class TooBigError(InputError):
    """A program does not fit in a device's memory."""


@contextlib.contextmanager
def within(memory: int) -> Iterator[None]:
    """Turn JAX's out-of-memory error into a `TooBigError` that says which settings to lower."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise too_big(None, memory) from None


def too_big(needed: float | None, memory: int) -> TooBigError:
    amount = "more memory" if needed is None else f"about {needed / 1e9:.3g} GB"
    return TooBigError(
        f"This run needs {amount} on a device that has {memory / 1e9:.3g} GB. Lower batch_size, "
        "initial.batch_size or method.kr_size, or use a smaller model. A deep model also has "
        "model.remat and model.freeze, and a transformer model.lora."
    )
