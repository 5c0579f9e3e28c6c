"""A store holds the data once, and everything else holds row numbers."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from ocljax.core.host_rows import Streamed, are_sound
from ocljax.core.rows import PADDING, Array, Batch, PyTree, lookup


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Store:
    """A data set addressed by row number.

    Attributes:
        x: An array or a pytree of arrays on the device, or `Streamed` rows on the host.
        known: False where a row has no target.
        weight: Each row's sample weight, if the data has weights.
        batch_sharding: How a batch's rows are spread over devices, in a data-parallel run.
        held: The sorted ids of the rows in `x`, if `x` holds only a block of the data.
        skips: Whether `x` may hold placeholders for damaged rows, which count as padding.
    """

    x: PyTree
    y: Array
    known: Array
    batch_sharding: NamedSharding | None = field(default=None, metadata={"static": True})
    held: Array = None
    skips: bool = field(default=False, metadata={"static": True})
    weight: Array = None

    @property
    def is_streamed(self) -> bool:
        return isinstance(self.x, Streamed)

    def inputs(self, ids: jax.Array) -> Batch:
        """The rows `ids`, without their labels."""
        if self.is_streamed:
            shares = self._in_shares(ids)
            x = self._on_each_device(self.x.take)(shares)[: len(ids)]
        else:
            places = ids if self.held is None else self._places(ids)
            x = jax.tree.map(lambda leaf: lookup(leaf, places), self.x)
        if self.batch_sharding:
            x = jax.lax.with_sharding_constraint(x, self.batch_sharding)
        mask = (ids >= 0) & are_sound(x) if self.skips else ids >= 0
        y, pseudo = jnp.zeros(ids.shape, self.y.dtype), jnp.zeros(ids.shape, bool)
        weight = None if self.weight is None else lookup(self.weight, ids)
        return Batch(x, y, mask, pseudo, weight=weight)

    def example(self) -> PyTree:
        """The inputs of one row of zeros, to initialise a model with."""
        return jax.tree.map(
            lambda x: jnp.zeros((1, *x.shape[1:]), x.dtype),
            self.x,
            is_leaf=lambda node: isinstance(node, Streamed),
        )

    def _places(self, ids: jax.Array) -> jax.Array:
        # Comparing all pairs is one kernel, where a binary search would be a loop.
        return jnp.where(ids >= 0, jnp.searchsorted(self.held, ids, method="compare_all"), PADDING)

    def _in_shares(self, ids: jax.Array) -> jax.Array:
        devices = self.batch_sharding.num_devices if self.batch_sharding else 1
        return jnp.pad(ids, (0, -len(ids) % devices), constant_values=PADDING)

    def _on_each_device(self, function: PyTree) -> PyTree:
        """Wrap `function` so that each device, and so each host, reads only its shard of ids."""
        if not self.batch_sharding:
            return function
        mesh, spec = self.batch_sharding.mesh, self.batch_sharding.spec
        return jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
