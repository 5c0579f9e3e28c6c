"""Which runs go on which devices: a grid across them, or one run's batches across them."""

import collections
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import jax

from ocljax.config.schema import Compute
from ocljax.core.errors import InputError
from ocljax.core.host_rows import cores
from ocljax.core.rows import ceil_div
from ocljax.runner import hosts
from ocljax.runner.layout import Layout, device_bytes, too_big
from ocljax.runner.spec import RunSpec

T = TypeVar("T")

_MOST_RUNS_A_DEVICE = 256
_SHARING = 8
_WIDE_BYTES = 2**14  # A step gathers less than this in about a microsecond.
_WEIGHTS_A_FEATURE = 16  # With more weights per feature, matrix products dwarf the gather.
_BUSY_ENOUGH = 0.85  # Below this use of the devices, shard a deep model's batches, not its runs.
_SURELY_TOO_BIG = 4  # The estimate is rough. Nearer the limit, the compiled program decides.


@dataclass(frozen=True)
class Placement:
    """Where a program's runs go, how many make one batch, and how many batches run at once."""

    layout: Layout
    size: int
    threads: int

    def batches(self, specs: list[RunSpec]) -> list[list[RunSpec]]:
        """Split runs into batches, keeping together those with the same steps and rows."""
        if self.layout.is_one_cpu and specs[0].shares_rows:
            parts = grouped(specs, lambda spec: spec.rows_key)
        else:
            parts = [sorted(specs, key=lambda spec: spec.rows_key)]
        size = self.size
        return [part[first : first + size] for part in parts for first in range(0, len(part), size)]


Wave: TypeAlias = list[tuple[list[RunSpec], Placement]]
"""Groups of runs that are trained side by side."""


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def program_groups(specs: Iterable[RunSpec]) -> list[list[RunSpec]]:
    """Group the runs that can be mapped together in one compiled program."""
    return grouped(
        (spec for spec in specs if spec.has_program),
        lambda s: (
            s.data,
            s.functions,
            s.config.metric,
            s.config.compute,
            s.keeps_rows,
            s.shares_rows,
        ),
    )


def sharing_rows(specs: list[RunSpec]) -> list[RunSpec]:
    """Return `specs`, with `shares_rows` set on runs to `vmap` over rows that are gathered once.

    On a CPU that pays where rows are wide and the model is as cheap as a head. The runs are chosen
    from the full list, so that a resumed job has the same floating-point rounding.
    """
    marked = set[RunSpec]()
    for group in program_groups(specs):
        data, functions = group[0].data, group[0].functions
        row = data.input_bytes / data.inputs.shape[0]
        suits = data.is_dense and group[0].config.compute.map == "auto" and functions.mappable
        is_wide = functions.rows_an_update * row > _WIDE_BYTES
        is_wide &= functions.weight_bytes <= _WEIGHTS_A_FEATURE * row
        if suits and is_wide and jax.default_backend() == "cpu":
            same_rows = grouped(group, lambda spec: spec.rows_key)
            marked.update(*(same for same in same_rows if len(same) >= _SHARING))
    return [dataclasses.replace(s, shares_rows=True) if s in marked else s for s in specs]


def schedule(specs: Iterable[RunSpec], of: int) -> list[list[Wave]]:
    """Arrange the runs into waves for each data set, or raise if one cannot fit in memory.

    `of` is the number of runs in the whole job.
    """
    by_data = grouped(program_groups(specs), lambda group: group[0].data)
    return [_waves(groups, of) for groups in by_data]


def _waves(groups: list[list[RunSpec]], of: int) -> list[Wave]:
    waves, taken = list[Wave](), 0
    for specs in groups:
        placement = place(specs[0], len(specs), of, taken)
        devices, is_shared = placement.layout.devices, len(_pool(specs[0].config.compute)) == 1
        if not waves or (taken and devices[0] == jax.devices()[0]) or not (is_shared or taken):
            waves, taken = [*waves, []], 0
        waves[-1].append((specs, placement))
        taken += 0 if is_shared else len(devices)
    return waves


def place(spec: RunSpec, runs: int, of: int, taken: int = 0) -> Placement:
    """Choose devices, runs per batch and threads for `runs` runs like `spec`, within memory.

    `of` is the number of runs in the whole job. Other groups are using the first `taken` devices,
    which are avoided if possible.
    """
    compute, is_small = spec.config.compute, spec.data.is_dense
    layout = _layout(spec, runs, of, taken)
    memory, data = (
        device_bytes(compute),
        spec.data.input_bytes * (not spec.data.is_streamed(compute)),
    )
    data += spec.functions.model.frozen_bytes
    each = spec.functions.run_bytes / (len(layout.devices) if layout.spread == "batch" else 1)
    if data + each / _SURELY_TOO_BIG > memory:
        raise too_big(data + each, memory)
    fit = max(math.floor((memory - data) / 2 / each), 1)
    if layout.spread == "batch":
        return Placement(layout, 1, 1)
    threads = min(cores(), fit) if layout.is_one_cpu and hosts.alone() and is_small else 1
    if layout.is_one_cpu and spec.shares_rows and fit >= _SHARING * threads:
        return Placement(dataclasses.replace(layout, mapping="vmap"), _SHARING, threads)
    if layout.is_one_cpu and compute.map == "auto":
        # With one run in each call, a grid reuses a lone run's program and times each run. In a
        # large grid of small models, several runs share a call, to share the host's work.
        is_large = is_small and runs >= 4 * _SHARING * max(threads, 2) and fit >= _SHARING * threads
        return Placement(layout, _SHARING if is_large and spec.functions.is_tiny else 1, threads)
    most = min(max(fit // threads, 1), _MOST_RUNS_A_DEVICE)
    calls = max(ceil_div(runs, most * layout.lanes), threads)
    return Placement(layout, ceil_div(runs, calls * layout.lanes) * layout.lanes, threads)


def _layout(spec: RunSpec, runs: int, of: int, taken: int) -> Layout:
    compute = spec.config.compute
    devices = _pool(compute)
    if not spec.data.is_dense:
        lanes = ceil_div(runs, len(devices)) * len(devices)
        divides_runs = runs / lanes >= _BUSY_ENOUGH
    else:
        # A small model loses more to communication than it gains from a divided batch.
        divides_runs = of > 1
        if hosts.alone() and (divides_runs or not compute.devices):
            devices = devices[taken if taken + runs <= len(devices) else 0 :][:runs]
    # On a CPU, a batch of small matrix products is slower than the same products in turn.
    faster: Any = "vmap" if spec.functions.mappable and devices[0].platform != "cpu" else "map"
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
