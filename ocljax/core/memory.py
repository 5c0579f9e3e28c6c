"""Eviction rules: which row ids a bounded replay memory keeps."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp

from ocljax.core.draws import Sample
from ocljax.core.errors import InputError
from ocljax.core.learner import Learner
from ocljax.core.model import Weights
from ocljax.core.randomness import below, seed_of_words
from ocljax.core.rows import PADDING, Array, Batch, PyTree, namespace, put


@dataclass(frozen=True)
class Offer:
    """A batch that has just been trained on, offered to the memory. A `MemoryRule` receives it.

    Attributes:
        weights: The weights after the update.
        batch: The rows on offer, with any padding last.
        batches: The rule's own draws, by name.
        offered: How many rows were offered before these.
        capacity: The number of slots.
    """

    learner: Learner
    weights: Weights
    batch: Batch
    batches: Mapping[str, Batch]
    offered: jax.Array
    capacity: int
    key: jax.Array

    @property
    def arrivals(self) -> jax.Array:
        """Each row's index among all rows ever offered. Until the memory fills, it is the slot."""
        return self.offered + jnp.arange(len(self.batch.mask))

    def write(self, per_slot: jax.Array, slots: jax.Array, per_row: jax.Array) -> jax.Array:
        """Copy `per_slot`, writing each row's `per_row` value to the slot that the row will get."""
        return put(per_slot, final_slots(self, slots), per_row)


@dataclass(frozen=True, kw_only=True)
class MemoryRule:
    """Chooses which rows a full memory forgets. While there is room, every row is appended.

    Attributes:
        place: `(state, offer) -> (state, slots)`: for each row the slot that it overwrites, or
            -1 to drop it.
        init: `capacity -> state`.
        draws: Further batches that `place` needs, by name.
    """

    place: Callable[[PyTree, Offer], tuple[PyTree, jax.Array]]
    init: Callable[[int], PyTree] = lambda capacity: None
    draws: Mapping[str, Sample] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not all(isinstance(draw, Sample) for draw in self.draws.values()):
            raise InputError(f"A MemoryRule's draws must be Samples; got {dict(self.draws)}.")


Eviction: TypeAlias = Literal["fifo", "reservoir"]
"""Memory rules that depend on the seed alone, so that a plan can tell what the memory holds."""


def evicted_slots(eviction: Eviction, arrivals: Array, capacity: int, key: Array) -> Array:
    """The slot that each row overwrites, or -1 to drop it. `arrivals` is as in `Offer`."""
    if eviction == "fifo":
        return arrivals % capacity
    xp, slots = namespace(arrivals, key), below(seed_of_words(key), arrivals, arrivals + 1)
    return xp.where(arrivals < capacity, arrivals, xp.where(slots < capacity, slots, PADDING))


def final_slots(offer: Offer, slots: jax.Array) -> jax.Array:
    """Where each offered row goes: appended while there is room, and nowhere if it is padding."""
    if jnp.shape(slots) != offer.batch.mask.shape or jnp.result_type(slots).kind != "i":
        raise InputError(
            f"A MemoryRule's place must give one whole number for each of the "
            f"{len(offer.batch.mask)} rows on offer, but it gave {jax.typeof(slots)}."
        )
    slots = jnp.where(offer.arrivals < offer.capacity, offer.arrivals, slots)
    slots = jnp.where(offer.batch.mask, slots, PADDING)
    # A scatter leaves the winner of a shared slot to the hardware; here the later row wins.
    return jnp.where(jnp.triu(slots[:, None] == slots, k=1).any(1), PADDING, slots)
