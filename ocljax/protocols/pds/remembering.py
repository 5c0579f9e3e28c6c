"""The end of a period, when its revealed rows get their payloads and are offered to the memory."""

import dataclasses
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from ocljax.core.learner import Learner
from ocljax.core.loops import fori_loop
from ocljax.core.memory import Eviction, MemoryRule, Offer, evicted_slots
from ocljax.core.method import Drawn
from ocljax.core.pools import Pools, Span, pick_all, with_inputs
from ocljax.core.randomness import key_of, step_key
from ocljax.core.rows import Array, Batch, ceil_div, namespace
from ocljax.core.store import Store
from ocljax.core.stream import Stream
from ocljax.protocols.memory import Memory, empty_memory, with_payloads
from ocljax.protocols.trainer import Trainer, TrainerState


@dataclass(frozen=True)
class Remembering:
    """Updates the memory under OCL-PDS. Needed if the method has payloads or memory is bounded."""

    trainer: Trainer
    rule: Eviction | MemoryRule
    capacity: int | None

    def init(self, stream: Stream, learning: TrainerState) -> Memory:
        rows = len(stream.store.y)
        payload = self.trainer.blank_payload(stream, learning.train, learning.extra, rows)
        if self.capacity is None:
            return Memory(None, None, payload, jnp.int32(0))
        most = max(len(stream.train.ids), rows if stream.late else 0)
        memory = empty_memory(self.rule, min(self.capacity, most))
        return memory._replace(payload=payload, offered=jnp.int32(0))

    def over(self, pools: Pools, ids: Array, offered: Array) -> Pools:
        """The pools, with a bounded memory in place of the stored periods."""
        if self.capacity is None:
            return pools
        held = (Span(ids, 0, namespace(offered).minimum(offered, len(ids))),)
        return {**pools, "recent": held, "past": held}

    def remember(
        self,
        learner: Learner,
        learning: TrainerState,
        memory: Memory,
        store: Store,
        pools: Pools,
        seed: jax.Array,
        offered: Span,
        protected: Span | None = None,
    ) -> Memory:
        """Store payloads for the `offered` rows, and offer them to the memory if it is bounded.

        `protected` rows (the regression set) get payloads too, but take no slot.
        """
        trainer, payload = self.trainer, self.trainer.method.payload

        def keep_payloads(memory: Memory, batch: Batch) -> Memory:
            assert payload
            values = payload(learner, learning.train, learning.extra, batch)
            return memory.with_payload(batch.ids, values)

        def offer_batch(step: jax.Array, memory: Memory) -> Memory:
            size, count, key = trainer.batch_size, memory.offered, step_key(seed, step)
            rows = trainer.locate(store, (offered,), step * size + jnp.arange(size))
            weights, rule_state = learning.train.weights, memory.rule_state
            offer = Offer(learner, weights, rows, {}, count, len(memory.ids), key_of(key))
            if isinstance(rule := self.rule, MemoryRule):
                now = self.over(pools, memory.ids, count)
                positions = pick_all(rule.draws, now, size, seed, step)
                located = trainer.locate_all(store, rule.draws, now, positions)
                draws = {name: with_inputs(store, batch) for name, batch in located.items()}
                given = with_inputs(store, rows), Drawn(with_payloads(memory, draws))
                offer = dataclasses.replace(offer, batch=given[0], batches=given[1])
                rule_state, slots = rule.place(rule_state, offer)
            else:
                slots = evicted_slots(rule, offer.arrivals, offer.capacity, key)
            ids = offer.write(memory.ids, slots, rows.x)
            return Memory(ids, rule_state, memory.payload, count + rows.mask.sum(dtype=jnp.int32))

        if payload:
            pool = (offered, protected) if protected else (offered,)
            memory = trainer.fold_batches(store, pool, keep_payloads, memory)
        if self.capacity is None:
            return memory._replace(offered=memory.offered + offered.size)
        count, most = (ceil_div(n, trainer.batch_size) for n in (offered.size, len(offered.ids)))
        return fori_loop(count, offer_batch, memory, most)
