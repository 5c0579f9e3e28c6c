"""The replay memory in a run's state: row ids, and the payloads that a method stores with them."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ocljax.core.errors import InputError
from ocljax.core.memory import Eviction, MemoryRule
from ocljax.core.method import Batches, Method
from ocljax.core.rows import PADDING, Array, PyTree, lookup, put


class Memory(NamedTuple):
    """A replay memory. Under OCL-PDS, `ids` is None unless the memory is bounded.

    Attributes:
        payload: In real time, one for each slot and then for each row of the regression set.
            Under OCL-PDS, one for each row of the data.
        offered: Under OCL-PDS, how many rows have been offered.
    """

    ids: Array
    rule_state: PyTree
    payload: PyTree = None
    offered: Array = None

    def payload_at(self, places: jax.Array) -> PyTree:
        return jax.tree.map(lambda table: lookup(table, places), self.payload)

    def with_payload(self, places: Array, payload: PyTree) -> "Memory":
        tables = jax.tree.map(lambda table, new: put(table, places, new), self.payload, payload)
        return self._replace(payload=tables)


def empty_memory(rule: Eviction | MemoryRule, capacity: int) -> Memory:
    rule_state = rule.init(capacity) if isinstance(rule, MemoryRule) else None
    return Memory(jnp.full(capacity, PADDING, jnp.int32), rule_state)


def rule_for(method: Method, eviction: Eviction | None) -> Eviction | MemoryRule:
    if not isinstance(method.memory, MemoryRule):
        return eviction or method.memory
    if eviction is not None:
        raise InputError("This method chooses what its memory keeps. Remove protocol.eviction.")
    return method.memory


def with_payloads(memory: Memory | None, batches: Batches) -> Batches:
    """Attach the stored payloads to each batch. For OCL-PDS, which indexes them by row id."""
    if memory is None or memory.payload is None:
        return batches
    return {
        name: dataclasses.replace(batch, payload=memory.payload_at(batch.ids))
        for name, batch in batches.items()
    }
