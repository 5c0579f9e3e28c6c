"""Keeping a batch's rows divided among the devices of a data-parallel run."""

from collections.abc import Callable

import jax
from jax.sharding import PartitionSpec

from ocljax.core.debugging import is_eager
from ocljax.core.rows import PyTree

BATCH_AXIS = "batch"
"""The axis of the current mesh, if it has one, along which a batch is divided."""


def batch_devices() -> int:
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.shape[BATCH_AXIS] if BATCH_AXIS in mesh.auto_axes else 1


def divided(x: PyTree) -> PyTree:
    """Shard `x` by rows again, as XLA may replicate a batch that a method has rearranged."""
    if batch_devices() == 1:
        return x
    return jax.lax.with_sharding_constraint(x, PartitionSpec(BATCH_AXIS))


def mapped(function: Callable[..., PyTree], *stacked: PyTree) -> PyTree:
    """Apply `function` to each of several models, which are stacked along a leading axis.

    Uses a loop in place of `vmap` in a data-parallel run, since XLA does not shard the grouped
    convolutions that `vmap` makes, and without `jit`, so that a debugger sees one model at a time.
    """
    if batch_devices() == 1 and not is_eager():
        return jax.vmap(function)(*stacked)
    return jax.lax.map(lambda each: function(*each), stacked)


def on_own_rows(function: Callable[[PyTree, PyTree], PyTree]) -> Callable[[PyTree, PyTree], PyTree]:
    """Wrap `function(shared, rows)` so that each device runs it on its own shard of the rows."""
    if batch_devices() == 1:
        return function
    rows = PartitionSpec(BATCH_AXIS)
    return jax.shard_map(
        function, in_specs=(PartitionSpec(), rows), out_specs=rows, check_vma=False
    )
