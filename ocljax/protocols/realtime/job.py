"""The step of the real-time loop. A job predicts the batches that arrive meanwhile, then trains."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import jax
import jax.numpy as jnp

from ocljax.core.learner import Clock, Learner, schedule_free_states
from ocljax.core.memory import Eviction, MemoryRule, Offer, final_slots
from ocljax.core.method import Drawn
from ocljax.core.pools import with_inputs
from ocljax.core.randomness import key_of
from ocljax.core.rows import PADDING, Array, Batch, Index, PyTree, ceil_div, lookup, put
from ocljax.core.stream import Stream
from ocljax.core.trees import narrowed
from ocljax.protocols.loop import Steps, kept_if, run_steps
from ocljax.protocols.memory import Memory
from ocljax.protocols.realtime.planning import Arrival, Draws, Job, Storing, Update
from ocljax.protocols.scoring import as_prediction, blank_predictions, predict_batch
from ocljax.protocols.trainer import Trainer, TrainerState

Carry: TypeAlias = tuple[TrainerState, Memory]


@dataclass(frozen=True)
class JobStep:
    """Runs one planned job, as a scan step: `(carry, job) -> (carry, predictions)`.

    Attributes:
        trains_on_first_arrival: See `JobPlanner`.
        masked: See `masks_steps`.
    """

    trainer: Trainer
    rule: Eviction | MemoryRule
    stream: Stream
    trains_on_first_arrival: bool
    masked: bool

    def __call__(self, carry: Carry, job: Job) -> tuple[Carry, jax.Array]:
        before, memory = carry
        update = functools.partial(self._update, memory, job.number)
        serves_others = self.stream.store.skips or schedule_free_states(before.train.opt_state)
        if job.updates and self.trains_on_first_arrival and not serves_others:
            learning, predicted = self._predict_by_training(
                update, before, job.arrivals, job.updates
            )
        else:
            learning, predicted = self._predict(before, job.arrivals)
            if job.updates:
                learning, _ = self._run(
                    lambda *both: (update(*both)[0], None), learning, job.updates
                )
        if job.storing:
            learner = self._learner(before.updates, job.number)
            memory = self._remember(learner, learning, memory, job.storing)
        return (learning, memory), predicted

    def _run(self, step: Callable, state: PyTree, steps: Steps, blank: PyTree = None) -> PyTree:
        return run_steps(step, state, steps, blank=blank, static=True, masked=self.masked)

    def _predict(self, learning: TrainerState, arrivals: Steps) -> tuple[TrainerState, jax.Array]:
        def step(extra: PyTree, arrival: Arrival) -> tuple[PyTree, jax.Array]:
            predicted = self._predict_batch(learning._replace(extra=extra), arrival.rows.x)
            if (observe := self.trainer.method.observe) and arrival.labelled:
                learner = self._learner(learning.updates, arrival.number)
                batch = with_inputs(self.stream.store, arrival.labelled)
                extra = narrowed(observe(learner, learning.train, extra, batch), extra)
            return extra, predicted

        shape, weights = (self.trainer.batch_size,), learning.train.weights
        blank = blank_predictions(self.stream, shape, self.trainer.keeps_outputs, weights)
        extra, predicted = self._run(step, learning.extra, arrivals, blank)
        return learning._replace(extra=extra), predicted

    def _predict_batch(self, learning: TrainerState, ids: jax.Array) -> jax.Array:
        model, weights = self.trainer.predictor(self.stream.task), self.trainer.serve(learning)
        return predict_batch(model, weights, self.stream, ids, self.trainer.keeps_outputs)

    def _predict_by_training(
        self, update: Callable, before: TrainerState, arrivals: Steps, updates: Steps
    ) -> tuple[TrainerState, jax.Array]:
        """Run the job's one update, and reuse its outputs as the first batch's predictions."""

        def train() -> tuple[TrainerState, jax.Array]:
            learning, outputs = update(before, jax.tree.map(lambda x: x[0], updates.each))
            keeps, weights = self.trainer.keeps_outputs, before.train.weights
            return learning, as_prediction(self.stream, outputs, keeps, weights)

        def only_predict() -> tuple[TrainerState, jax.Array]:
            return before, self._predict_batch(before, arrivals.each.rows.x[0])

        if self.masked:
            learning, first = train()
            learning = kept_if(updates.size > 0, learning, before)
        else:
            learning, first = jax.lax.cond(updates.size > 0, train, only_predict)
        if arrivals.room == 1:
            return learning, first[None]
        later = Steps(jax.tree.map(lambda x: x[1:], arrivals.each), arrivals.size - 1)
        return learning, jnp.concatenate([first[None], self._predict(before, later)[1]])

    def _update(
        self, memory: Memory, number: jax.Array, learning: TrainerState, update: Update
    ) -> tuple[TrainerState, PyTree]:
        learner, method = self._learner(learning.updates, number), self.trainer.method
        if begin := method.begin:
            train, extra = learning.train, learning.extra
            extra = jax.lax.cond(
                update.begins_period,
                lambda: narrowed(begin(learner, train, extra), extra),
                lambda: extra,
            )
            learning = learning._replace(extra=extra)
        batches, key = self._gather(memory, method.draws, update.draws), key_of(update.draws.key)
        return self.trainer.update(learner, learning, batches, key, number / learner.clock.length)

    def _gather(self, memory: Memory, names: Mapping[str, PyTree], draws: Draws) -> Drawn:
        """Load the planned batches' inputs and payloads, in the order of the declared draws."""
        batches = Drawn()
        for name in names:
            rows = draws.batches[name]
            places: Array = draws.places and draws.places[name]
            if isinstance(self.rule, MemoryRule):
                rows = self._with_held(rows, lookup(memory.ids, places, PADDING))
            payload = memory.payload_at(places)
            batches[name] = dataclasses.replace(
                with_inputs(self.stream.store, rows), payload=payload
            )
        return batches

    def _with_held(self, rows: Batch, held: jax.Array) -> Batch:
        """Put the ids `held` in memory into `rows`: a plan cannot foresee a `MemoryRule`."""
        ids = jnp.where(held >= 0, held, rows.x)
        y = jnp.where(held >= 0, lookup(self.stream.store.y, held), rows.y)
        row_ids = None if rows.row_ids is None else ids
        return dataclasses.replace(rows, x=ids, y=y, mask=rows.mask | (held >= 0), row_ids=row_ids)

    def _remember(
        self, learner: Learner, learning: TrainerState, memory: Memory, storing: Storing
    ) -> Memory:
        rule = self.rule if isinstance(self.rule, MemoryRule) else None
        batch = with_inputs(self.stream.store, storing.rows)
        draws = self._gather(memory, rule.draws if rule else {}, storing.draws)
        given = (storing.offered, len(memory.ids), key_of(storing.draws.key))
        offer = Offer(learner, learning.train.weights, batch, draws, *given)
        rule_state, slots = rule.place(memory.rule_state, offer) if rule else (None, storing.slots)
        slots = final_slots(offer, slots)
        if payload := self.trainer.method.payload:
            values = payload(learner, learning.train, learning.extra, batch)
            memory = memory.with_payload(slots, values)
        if not rule:
            return memory  # Without a rule, the plan already holds the memory's ids.
        ids = put(memory.ids, slots, storing.rows.x)
        return memory._replace(ids=ids, rule_state=narrowed(rule_state, memory.rule_state))

    def _learner(self, updates: Index, batch: Index) -> Learner:
        batches = ceil_div(self.stream.length.rows, self.trainer.batch_size)
        clock = Clock(updates, batch, batches, in_real_time=True)
        return dataclasses.replace(self.trainer.learner(self.stream), clock=clock)
