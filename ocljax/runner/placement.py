"""Laying runs out on devices: a grid across them, or one run's batches across them."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import jax
import numpy as np
import psutil
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from ocljax.config.schema import Compute
from ocljax.core.errors import InputError
from ocljax.core.host_rows import cores
from ocljax.core.rows import PyTree, ceil_div, device_dtype
from ocljax.runner import hosts

if TYPE_CHECKING:
    from ocljax.runner.plan import Plan

_MOST_RUNS_A_DEVICE = 256
_SHARING = 8
_BUSY_ENOUGH = 0.85  # With fewer lanes in use, a deep model's batches are divided instead.
_SMALL_BYTES = 2**21
_SURELY_TOO_BIG = 4  # The estimate is rough. Nearer the limit, the compiled program decides.


@dataclass(frozen=True)
class Layout:
    """Every state has a leading axis of runs, even if there is only one.

    Attributes:
        spread: What several devices divide among them: the runs, or one run's batches.
        mapping: How one device works through its runs.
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
        """The number of runs in a program is a multiple of this."""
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
        """Place host arrays, which every process holds whole."""
        sharding = self.sharding(per_run)
        if hosts.alone():
            return jax.device_put(tree, sharding)
        return jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__),
            jax.tree.map(np.asarray, tree),
        )

    def stack(self, runs: list[PyTree]) -> PyTree:
        """Each run's numbers and host arrays as one tree on the devices."""

        def stacked(*values: Any) -> np.ndarray:
            return np.array(values).astype(device_dtype(values[0]), copy=False)

        tree = jax.tree.map(stacked, *runs)
        # A program takes small NumPy arrays sooner than `device_put` does.
        is_small = sum(leaf.nbytes for leaf in jax.tree.leaves(tree)) < _SMALL_BYTES
        return tree if is_small and self.is_one_cpu else self.put(tree, per_run=True)

    def fetch(self, arrays: dict[str, Any]) -> dict[str, np.ndarray]:
        """Bring arrays whole to every host."""
        if not hosts.alone():
            return multihost_utils.process_allgather(arrays, tiled=True)
        if self.devices[0].platform == "cpu":
            return {name: np.asarray(array) for name, array in arrays.items()}
        return jax.device_get(arrays)

    def over_runs(self, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        """Map `function(fixed, state, shared)` over the runs of its first two arguments."""

        def on_one_device(fixed: PyTree, states: PyTree, shared: PyTree) -> PyTree:
            def one_run(pair: PyTree) -> PyTree:
                if not self.batch_sharding:  # Under any mesh, even none, JAX traces all anew.
                    return function(*pair, shared)
                # A model that packs its rows must know how they are divided.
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


@dataclass(frozen=True)
class Placement:
    """Where a program's runs go, how many make one batch, and how many batches run at once."""

    layout: Layout
    size: int
    threads: int


Turn: TypeAlias = list[tuple[list["Plan"], Placement]]


def schedule(groups: list[list["Plan"]], of: int) -> list[Turn]:
    """The programs of a job `of` so many runs. Those of one turn run side by side."""
    turns, taken = list[Turn](), 0
    for plans in groups:
        placement = place(plans[0], len(plans), of, taken)
        devices, is_shared = placement.layout.devices, len(_pool(plans[0].config.compute)) == 1
        if not turns or (taken and devices[0] == jax.devices()[0]) or not (is_shared or taken):
            turns, taken = [*turns, []], 0
        turns[-1].append((plans, placement))
        taken += 0 if is_shared else len(devices)
    return turns


def place(plan: "Plan", runs: int, of: int, taken: int = 0) -> Placement:
    """Fit `runs` runs like `plan` into the devices' memory, after `taken` devices if they can."""
    compute, is_small = plan.config.compute, plan.data.is_dense
    layout = _layout(plan, runs, of, taken)
    memory, data = (
        device_bytes(compute),
        plan.data.input_bytes * (not plan.data.is_streamed(compute)),
    )
    data += plan.key.model.frozen_bytes
    each = plan.key.run_bytes / (len(layout.devices) if layout.spread == "batch" else 1)
    if data + each / _SURELY_TOO_BIG > memory:
        raise too_big(data + each, memory)
    fit = max(math.floor((memory - data) / 2 / each), 1)
    if layout.spread == "batch":
        return Placement(layout, 1, 1)
    threads = min(cores(), fit) if layout.is_one_cpu and hosts.alone() and is_small else 1
    if layout.is_one_cpu and compute.map == "auto":
        # A run a call shares the program of a run on its own, and is timed alone. In a large
        # grid of small models several share a call in turn, and with it the host's work.
        is_large = is_small and runs >= 4 * _SHARING * max(threads, 2) and fit >= _SHARING * threads
        return Placement(layout, _SHARING if is_large and plan.key.is_tiny else 1, threads)
    most = min(max(fit // threads, 1), _MOST_RUNS_A_DEVICE)
    calls = max(ceil_div(runs, most * layout.lanes), threads)
    return Placement(layout, ceil_div(runs, calls * layout.lanes) * layout.lanes, threads)


def _layout(plan: "Plan", runs: int, of: int, taken: int) -> Layout:
    compute = plan.config.compute
    devices = _pool(compute)
    if not plan.data.is_dense:
        lanes = ceil_div(runs, len(devices)) * len(devices)
        divides_runs = runs / lanes >= _BUSY_ENOUGH
    else:
        # A small model loses more to communication than it gains from a divided batch.
        divides_runs = of > 1
        if hosts.alone() and (divides_runs or not compute.devices):
            devices = devices[taken if taken + runs <= len(devices) else 0 :][:runs]
    # On a CPU, a batch of small matrix products is slower than the same products in turn.
    faster: Any = "vmap" if plan.key.mappable and devices[0].platform != "cpu" else "map"
    return Layout(
        tuple(devices),
        "runs" if divides_runs or len(devices) == 1 else "batch",
        faster if compute.map == "auto" else compute.map,
    )


def _pool(compute: Compute) -> list[Any]:
    available = jax.devices()
    if compute.devices and not (
        compute.devices <= len(available) if hosts.alone() else compute.devices == len(available)
    ):
        raise InputError(
            f"compute.devices is {compute.devices}, but this job has {len(available)}. Remove it."
        )
    return available[: compute.devices]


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


def too_big(needed: float | None, memory: int) -> TooBigError:
    amount = "more memory" if needed is None else f"about {needed / 1e9:.3g} GB"
    return TooBigError(
        f"This run needs {amount} on a device that has {memory / 1e9:.3g} GB. Lower batch_size, "
        "initial.batch_size or method.kr_size, or use a smaller model. A deep model also has "
        "model.remat and model.freeze, and a transformer model.lora."
    )
