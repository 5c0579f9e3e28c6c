"""The compiled real-time loop. A job predicts the batches that arrive meanwhile, then trains.

All that does not depend on the model is worked out for a chunk of jobs at once, so that the loop
over updates holds little but the method's own arithmetic.
"""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from operator import is_
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ocljax.core.draws import Draw, Epoch
from ocljax.core.learner import Clock, Learner
from ocljax.core.memory import RULES, MemoryRule, Offer, final_slots, put
from ocljax.core.method import Batches, Drawn
from ocljax.core.pools import Pools, Span, ids_at, pool_for, with_inputs
from ocljax.core.randomness import fold
from ocljax.core.rows import PADDING, Array, Batch, Index, PyTree, ceil_div, lookup
from ocljax.core.stream import Stream
from ocljax.core.trees import all_finite, narrowed
from ocljax.protocols.learning import (
    Learning,
    Trainer,
    announce_all,
    pick_all,
    read_early,
    read_late,
    step_key,
)
from ocljax.protocols.loop import AHEAD, CHUNK, count_after, has_fixed_loops, kept_if
from ocljax.protocols.memory import Memory
from ocljax.protocols.scoring import as_prediction, blank_predictions, predict_batch


class RealtimeState(NamedTuple):
    """`job` is the next to run, and `offered[j]` counts the rows trained on before job j."""

    job: jax.Array
    learning: Learning
    memory: Memory
    feedback: Any = None
    timetable: Any = None
    offered: Array = None
    seed: Array = None


class Job(NamedTuple):
    """What is known of a job before it runs."""

    batch: jax.Array
    predicts_from: jax.Array
    predicts: jax.Array
    is_whole: jax.Array  # It trains on every row of the first batch that it predicts.
    steps: jax.Array
    offered: jax.Array
    positions: dict[str, jax.Array]  # For each of its steps.
    keys: jax.Array
    memory_positions: dict[str, jax.Array]
    memory_key: jax.Array
    begins: jax.Array | None  # For each of its steps: whether it is the first of a period.


class Step(NamedTuple):
    """One update. `rows` are its batches, or their positions if the model chooses the memory."""

    batch: jax.Array
    offered: jax.Array
    key: jax.Array
    rows: dict[str, Any]
    begins: jax.Array | None


@dataclass(frozen=True)
class Jobs:
    """Runs the jobs of `state`'s timetable on `stream`."""

    trainer: Trainer
    rule: MemoryRule
    complexity: Fraction
    label_delay: int
    state: RealtimeState
    stream: Stream

    def run(self, jobs: Index, most: int) -> tuple[RealtimeState, jax.Array]:
        """The state after `jobs` more, or the static `most`; and their predictions, in order."""
        state, size, table = self.state, self.trainer.batch_size, self.state.timetable
        stop = jnp.minimum(state.job + jnp.minimum(jobs, most), len(table.batch))
        chunk = min(most, CHUNK)

        def run_chunk(number: jax.Array, carry: PyTree) -> PyTree:
            first = state.job + number * chunk
            return self._run_chunk(first, jnp.minimum(stop - first, chunk), chunk, *carry)

        # One more row takes the outputs that are no predictions.
        room = min(math.ceil(most * self.complexity), ceil_div(self.stream.extent.later, size)) + 1
        blank = blank_predictions(self.stream, (room, size), self.trainer.keeps_outputs)
        carry = state.learning, state.memory, blank
        chunks = ceil_div(stop - state.job, chunk)
        learning, memory, predictions = jax.lax.fori_loop(0, chunks, run_chunk, carry)
        is_over = table.predicts_from[stop] >= self._batches
        learning = learning.marked_unless(~is_over | all_finite(learning.train.weights))
        predictions = jax.lax.collapse(predictions[:-1], 0, 2)
        return state._replace(job=stop, learning=learning, memory=memory), predictions

    def _run_chunk(
        self,
        first: jax.Array,
        count: jax.Array,
        chunk: int,
        learning: Learning,
        memory: Memory,
        predictions: jax.Array,
    ) -> tuple[Learning, Memory, jax.Array]:
        method, store = self.trainer.method, self.stream.store
        numbers = jnp.arange(chunk + AHEAD * store.is_streamed)
        jobs = jax.vmap(self._plan)(first + numbers)
        jobs = jobs._replace(steps=jnp.where(numbers < count, jobs.steps, 0))
        rows: Any = jobs.positions
        if method.steps > 0 and self._memory_is_known:
            memory, rows = self._rows_ahead(learning, memory, jobs)
        steps = self._steps(jobs, rows)
        if has_fixed_loops(store, learning.train.weights):
            return self._run_masked(jobs, steps, numbers < count, learning, memory, predictions)
        update = jax.jit(self._update, inline=True)

        # Where training passes over the batch with the serving weights, that is its prediction.
        one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), steps)
        reuses = self._may_reuse and jax.eval_shape(update, learning, memory, one)[1] is not None
        reused = jobs.is_whole & reuses
        first_row = jobs.predicts_from - self.state.timetable.predicts_from[self.state.job]

        # The updates that really happen are listed in order, and jobs with nothing else to do
        # are left to the loop of the job before them.
        # Comparing all pairs compiles to fewer kernels than running sums would.
        each, turns = jobs.keys.shape[1], jnp.arange(jobs.keys.size)
        updates_before = jnp.where(
            numbers < jnp.arange(len(numbers) + 1)[:, None], jobs.steps, 0
        ).sum(1)
        owner = jnp.minimum((updates_before[1:] <= turns[:, None]).sum(1), len(numbers) - 1)
        order = owner * each + turns - updates_before[owner]
        is_prediction = reused[owner] & (order == owner * each)
        rows_of_outputs = jnp.where(is_prediction, first_row[owner], len(predictions) - 1)
        pauses = (jobs.predicts > reused) | store.is_streamed | (not self._memory_is_known)
        next_pause = jnp.where(pauses & (numbers > numbers[:, None]), numbers, count).min(1)
        next_pause = jnp.minimum(next_pause, count)

        def run_stretch(carry: PyTree) -> PyTree:
            number, learning, memory, predictions = carry
            job, stop = jax.tree.map(lambda x: x[number], jobs), next_pause[number]
            if store.is_streamed:
                self._announce(memory, jax.tree.map(lambda x: x[number + AHEAD], (jobs, rows)))

            def predict(i: jax.Array, carry: PyTree) -> PyTree:
                learning, predicted = self._predict(carry[0], job.predicts_from + i)
                return learning, carry[1].at[first_row[number] + i].set(predicted)

            def train(i: jax.Array, carry: PyTree) -> PyTree:
                step = jax.tree.map(lambda x: x[order[i]], steps)
                learning, outputs = update(carry[0], memory, step)
                if not reuses:
                    return learning, carry[1]
                predicted = as_prediction(self.stream, outputs, self.trainer.keeps_outputs)
                return learning, jax.lax.dynamic_update_index_in_dim(
                    carry[1], predicted, rows_of_outputs[i], 0, allow_negative_indices=False
                )

            carry = learning, predictions
            carry = jax.lax.fori_loop(1 * reused[number], job.predicts, predict, carry)
            if method.steps > 0:
                last = count_after(updates_before[stop], carry[1][0].ravel()[0])
                before, carry = (
                    carry[0],
                    jax.lax.fori_loop(updates_before[number], last, train, carry),
                )
                if not self._memory_is_known:
                    memory = self._remember(before.updates, carry[0], memory, job)
            return narrowed(stop, number), carry[0], memory, carry[1]

        carry = jnp.zeros_like(count), learning, memory, predictions
        return jax.lax.while_loop(lambda carry: carry[0] < count, run_stretch, carry)[1:]

    def _run_masked(
        self,
        jobs: Job,
        steps: Step,
        is_live: jax.Array,
        learning: Learning,
        memory: Memory,
        predictions: jax.Array,
    ) -> tuple[Learning, Memory, jax.Array]:
        """The same chunk in loops of fixed length: each job does the most that any could."""
        method, spare = self.trainer.method, len(predictions) - 1
        turns = jnp.arange(min(math.ceil(self.complexity), spare))
        arrives = is_live[:, None] & (turns < jobs.predicts[:, None])
        batches = jobs.predicts_from[:, None] + turns
        trains = jnp.arange(jobs.keys.shape[1]) < jobs.steps[:, None]
        steps = jax.tree.map(lambda x: x.reshape(*trains.shape, *x.shape[1:]), steps)

        def predict(learning: Learning, planned: PyTree) -> tuple[Learning, jax.Array]:
            observed, predicted = self._predict(learning, planned[1])
            return kept_if(planned[0], observed, learning), predicted

        def run_job(carry: PyTree, planned: PyTree) -> tuple[PyTree, jax.Array]:
            (learning, memory), (is_live, job, arrivals, updates) = carry, planned

            def train(learning: Learning, planned: PyTree) -> tuple[Learning, None]:
                updated = self._update(learning, memory, planned[1])[0]
                return kept_if(planned[0], updated, learning), None

            if method.observe:
                learning, predicted = jax.lax.scan(predict, learning, arrivals)
            else:
                predicted = jax.vmap(lambda arrival: predict(learning, arrival)[1])(arrivals)
            if method.steps > 0:
                before, learning = learning.updates, jax.lax.scan(train, learning, updates)[0]
                if not self._memory_is_known:
                    memory = kept_if(is_live, self._remember(before, learning, memory, job), memory)
            return (learning, memory), predicted

        planned = is_live, jobs, (arrives, batches), (trains, steps)
        (learning, memory), predicted = jax.lax.scan(run_job, (learning, memory), planned)
        rows = batches - self.state.timetable.predicts_from[self.state.job]
        return learning, memory, predictions.at[jnp.where(arrives, rows, spare)].set(predicted)

    @property
    def _batches(self) -> Index:
        return ceil_div(self.stream.length.rows, self.trainer.batch_size)

    @property
    def _memory_is_known(self) -> bool:
        """Whether what the memory holds follows from the seed, and not from the model."""
        return not self.trainer.method.payload and any(self.rule is rule for rule in RULES.values())

    @property
    def _may_reuse(self) -> bool:
        method, model = self.trainer.method, self.trainer.model
        is_late = self.label_delay or self.stream.delays is not None
        # These hooks come between a prediction and the training pass, or replace the model.
        begin_may_serve = not method.serves_what_it_trains and self._calls_begin
        hooked = method.observe or method.predict or begin_may_serve
        differs = is_late or hooked or self.stream.store.skips
        return model.deterministic and method.steps > 0 and not differs

    @property
    def _calls_begin(self) -> bool:
        """False too for a `begin` that gives its `extra` straight back, as LwF's does here."""
        begin, changes = self.trainer.method.begin, list[bool]()

        def call(learning: Learning, count: jax.Array) -> None:
            assert begin
            extra = begin(self._learner(count, count), learning.train, learning.extra)
            changes.append(not all(map(is_, *map(jax.tree.leaves, (extra, learning.extra)))))

        if begin:
            jax.eval_shape(call, self.state.learning, self.state.job)
        return any(changes)

    def _pools(self, memory: jax.Array, batch: Index, offered: Index) -> Pools:
        feedback, stream = self.state.feedback, self.stream
        pools = {
            "new": (feedback.revealed(batch),),
            "unlabelled": (feedback.hidden(batch),),
            "recent": (Span(memory, 0, jnp.minimum(offered, len(memory))),),
            "regression": (stream.regression.span(0),) if stream.extent.initial else (),
        }
        drawn_on, size = self.trainer.method.pools, self.trainer.batch_size
        if "newest" in drawn_on:
            rows = stream_rows(stream, (batch + self.label_delay) * size, size)
            pools["newest"] = (dataclasses.replace(rows, hidden=True),)
        if "pending" in drawn_on:
            pools["pending"] = (
                dataclasses.replace(self._pending(batch, len(memory)), hidden=True),
            )
        return pools | {"past": pools["recent"]}

    def _pending(self, batch: Index, room: int) -> Span:
        """With a delay for each row, they are looked for among the `room` newest rows."""
        stream, size = self.stream, self.trainer.batch_size
        if stream.delays is None:
            late = min(self.label_delay, ceil_div(stream.extent.later, size))
            return stream_rows(stream, (batch + 1) * size, late * size)
        places = (batch + self.label_delay + 1) * size - room + jnp.arange(room)
        ids = stream_rows(stream, 0, stream.length.rows).at(places)
        waits = (ids >= 0) & (places // size + lookup(stream.delays, ids) > batch)
        return Span(ids[jnp.flatnonzero(waits, size=room)], 0, waits.sum(dtype=jnp.int32))

    def _begins_a_period(self, number: jax.Array) -> jax.Array:
        """Whether this job's batch ends in a later period than the last one that was trained on."""
        state, offsets = self.state, self.stream.train.offsets
        before = jnp.searchsorted(state.offered, state.offered[number]) - 1
        ends = (state.timetable.batch[jnp.stack([before, number])] + 1) * self.trainer.batch_size
        periods = jnp.searchsorted(offsets, jnp.minimum(offsets[1] + ends, offsets[-1]))
        return (before < 0) | (periods[1] > periods[0])

    def _learner(self, updates: Index, batch: Index) -> Learner:
        clock = Clock(updates, batch, self._batches, in_real_time=True)
        return dataclasses.replace(self.trainer.learner(self.stream), clock=clock)

    def _plan(self, number: jax.Array) -> Job:
        state, method, size = self.state, self.trainer.method, self.trainer.batch_size
        table, seed = state.timetable, fold(state.seed, number)
        pools = self._pools(state.memory.ids, table.batch[number], state.offered[number])
        samples = {name: d for name, d in method.draws.items() if not isinstance(d, Epoch)}
        steps = jnp.arange(max(math.ceil(method.steps), 1))

        def positions(step: jax.Array) -> dict[str, jax.Array]:
            incoming = dict.fromkeys(method.draws, jnp.arange(size))
            return incoming | pick_all(samples, pools, size, seed, step)

        return Job(
            batch=table.batch[number],
            predicts_from=table.predicts_from[number],
            predicts=table.predicts_from[number + 1] - table.predicts_from[number],
            is_whole=(table.steps[number] > 0) & (pools["unlabelled"][0].size == 0),
            steps=table.steps[number],
            offered=state.offered[number],
            positions=jax.vmap(positions)(steps),
            keys=jax.vmap(lambda step: step_key(seed, step))(steps),
            memory_positions=pick_all(self.rule.draws, pools, size, seed, -2),
            memory_key=step_key(seed, -2),
            begins=(steps == 0) & self._begins_a_period(number) if self._calls_begin else None,
        )

    def _rows_ahead(self, learning: Learning, memory: Memory, jobs: Job) -> tuple[Memory, Batches]:
        """The memory after these jobs, and the rows that each of their steps will draw."""
        draws, store = self.trainer.method.draws, self.stream.store
        replayed = {
            name: draw for name, draw in draws.items() if {"recent", "past"} & {*draw.parts}
        }

        def writes(job: Job) -> tuple[jax.Array, jax.Array]:
            rows = self._trained_rows(job, job.steps > 0)
            offer = self._offer(learning.updates, learning, memory, job, rows, {})
            return final_slots(offer, self.rule.place(None, offer)[1]), rows.x

        def read_and_write(ids: jax.Array, planned: PyTree) -> tuple[jax.Array, PyTree]:
            job, written = planned
            pools = self._pools(ids, job.batch, job.offered)
            read = {n: ids_at(pool_for(d, pools), job.positions[n]) for n, d in replayed.items()}
            return put(ids, *written), read

        def located(job: Job, read: dict[str, jax.Array]) -> Batches:
            pools = self._pools(memory.ids, job.batch, job.offered)
            return {
                name: self.trainer.locate(
                    store, pool_for(draw, pools), job.positions[name], read.get(name)
                )
                for name, draw in draws.items()
            }

        ids, read = jax.lax.scan(read_and_write, memory.ids, (jobs, jax.vmap(writes)(jobs)))
        return memory._replace(ids=ids), jax.vmap(located)(jobs, read)

    def _steps(self, jobs: Job, rows: Any) -> Step:
        """Every job's steps, laid end to end."""
        batch, offered = (x.repeat(jobs.keys.shape[1]) for x in (jobs.batch, jobs.offered))
        key, rows = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), (jobs.keys, rows))
        if self.trainer.method.steps > 0 and self._memory_is_known:
            rows = jax.vmap(lambda located: read_early(self.stream.store, located))(rows)
        return Step(batch, offered, key, rows, jax.tree.map(jnp.ravel, jobs.begins))

    def _update(self, learning: Learning, memory: Memory, step: Step) -> tuple[Learning, Any]:
        draws, store = self.trainer.method.draws, self.stream.store
        if self._memory_is_known:
            batches = read_late(store, {name: step.rows[name] for name in draws})
        else:
            pools = self._pools(memory.ids, step.batch, step.offered)
            batches = self._gather(memory, draws, pools, step.rows)
        learner, at = self._learner(learning.updates, step.batch), step.batch / self._batches
        if (begin := self.trainer.method.begin) and step.begins is not None:
            train, extra = learning.train, learning.extra
            extra = jax.lax.cond(
                step.begins, lambda: narrowed(begin(learner, train, extra), extra), lambda: extra
            )
            learning = learning._replace(extra=extra)
        return self.trainer.update_with_outputs(learner, learning, batches, step.key, at)

    def _gather(
        self, memory: Memory, draws: Mapping[str, Draw], pools: Pools, positions: Mapping[str, Any]
    ) -> Batches:
        """The draws' batches, with their payloads."""
        batches = Drawn(self.trainer.gather_all(self.stream.store, draws, pools, positions))
        first_place = {"recent": 0, "past": 0, "regression": len(memory.ids)}
        for name, draw in draws.items() if self.trainer.method.payload else ():
            at, places = positions[name], jnp.full(positions[name].shape, PADDING)
            for part, span in ((p, s) for p in draw.parts for s in pools[p]):
                if part in first_place:
                    inside = span.indices(at)
                    places = jnp.where(inside >= 0, first_place[part] + inside, places)
                at -= span.size
            batches[name] = dataclasses.replace(batches[name], payload=memory.payload_at(places))
        return batches

    def _predict(self, learning: Learning, batch: jax.Array) -> tuple[Learning, jax.Array]:
        trainer, stream, size = self.trainer, self.stream, self.trainer.batch_size
        rows = jnp.arange(size)
        stream.store.announce(stream_rows(stream, (batch + AHEAD) * size, size).at(rows))
        ids = stream_rows(stream, batch * size, size).at(rows)
        predicted = predict_batch(
            trainer.predictor(stream), trainer.serve(learning), stream, ids, trainer.keeps_outputs
        )
        if observe := trainer.method.observe:
            labelled = batch - self.label_delay
            outcome = trainer.gather(stream.store, (self.state.feedback.revealed(labelled),), rows)
            learner = self._learner(learning.updates, labelled)
            extra = observe(learner, learning.train, learning.extra, outcome)
            learning = learning._replace(extra=narrowed(extra, learning.extra))
        return learning, predicted

    def _trained_rows(self, job: Job, did_train: jax.Array) -> Batch:
        positions = jnp.where(did_train, jnp.arange(self.trainer.batch_size), PADDING)
        pool = (self.state.feedback.revealed(job.batch),)
        return self.trainer.locate(self.stream.store, pool, positions)

    def _offer(
        self, updates: Index, now: Learning, memory: Memory, job: Job, rows: Batch, draws: Batches
    ) -> Offer:
        learner, room = self._learner(updates, job.batch), len(memory.ids)
        return Offer(learner, now.train.weights, rows, draws, job.offered, room, job.memory_key)

    def _remember(self, before: Index, learning: Learning, memory: Memory, job: Job) -> Memory:
        store, pools = self.stream.store, self._pools(memory.ids, job.batch, job.offered)
        rows = self._trained_rows(job, learning.updates > before)
        draws = self._gather(memory, self.rule.draws, pools, job.memory_positions)
        offer = self._offer(before, learning, memory, job, with_inputs(store, rows), draws)
        rule_state, slots = self.rule.place(memory.rule_state, offer)
        rule_state = narrowed(rule_state, memory.rule_state)
        slots = final_slots(offer, slots)
        if payload := self.trainer.method.payload:
            values = payload(offer.learner, learning.train, learning.extra, offer.batch)
            memory = memory.with_payload(slots, values)
        return memory._replace(ids=put(memory.ids, slots, rows.x), rule_state=rule_state)

    def _announce(self, memory: Memory, planned: tuple[Job, dict[str, Any]]) -> None:
        # The memory may change a little before then, but only by rows that were just read.
        (job, rows), store = planned, self.stream.store
        if self.trainer.method.steps == 0:
            return
        if self._memory_is_known:
            store.announce(jnp.concatenate([batch.x.ravel() for batch in rows.values()]))
            return
        pools = self._pools(memory.ids, job.batch, job.offered)
        announce_all(store, self.trainer.method.draws, pools, jax.tree.map(jnp.ravel, rows))
        announce_all(store, self.rule.draws, pools, job.memory_positions)


def stream_rows(stream: Stream, first: Index, count: Index) -> Span:
    """`count` rows of periods 1 to T laid end to end, or as many as are left."""
    offsets = stream.train.offsets
    start = jnp.minimum(offsets[1] + first, offsets[-1])
    return Span(stream.train.ids, start, jnp.minimum(count, offsets[-1] - start))
