"""Real-time evaluation: every batch is predicted, and a slow method trains on only some."""

import dataclasses
import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ocljax.core.draws import Epoch
from ocljax.core.errors import InputError
from ocljax.core.learner import Clock, Learner
from ocljax.core.memory import RULES, MemoryRule, Offer, write
from ocljax.core.method import Method
from ocljax.core.model import Model, Weights
from ocljax.core.pools import Pools, Span, gather
from ocljax.core.randomness import fold, seed_of
from ocljax.core.rows import PADDING, Index, PyTree, Scalar, ceil_div
from ocljax.core.settings import Count, Ratio, Share, Size, checked
from ocljax.core.stream import Parts, Stream
from ocljax.core.trees import all_finite
from ocljax.protocols.feedback import Feedback, reveal
from ocljax.protocols.learning import (
    Learning,
    Schedule,
    Trainer,
    announce_all,
    gather_all,
    pick_all,
    step_key,
)
from ocljax.protocols.loop import AHEAD, count_after, run_steps
from ocljax.protocols.metrics import Scored
from ocljax.protocols.scoring import predict_batch, scored
from ocljax.protocols.timetable import Timetable, job_numbers, timetable


class Memory(NamedTuple):
    ids: jax.Array
    rule_state: PyTree


class RealtimeState(NamedTuple):
    """`job` is the next to run, and `offered[j]` counts the rows trained on before job j."""

    job: jax.Array
    learning: Learning
    memory: Memory
    feedback: Feedback
    timetable: Timetable
    offered: jax.Array
    seed: jax.Array


class _Job(NamedTuple):
    """What is known of a job before it runs."""

    batch: jax.Array
    predicts_from: jax.Array
    predicts: jax.Array
    steps: jax.Array
    offered: jax.Array
    positions: dict[str, jax.Array]  # For each of its steps.
    keys: jax.Array
    memory_positions: dict[str, jax.Array]
    memory_key: jax.Array


@dataclass(frozen=True)
class Realtime:
    """The protocol's pure functions. Make one with `realtime`."""

    trainer: Trainer
    complexity: Fraction
    alpha: Scalar
    label_delay: int
    capacity: int
    rule: MemoryRule

    def batches(self, stream: Stream) -> int:
        return ceil_div(stream.extent.later, self.trainer.batch_size)

    def length(self, stream: Stream) -> int:
        """How many times to call `step`."""
        return len(job_numbers(self.batches(stream), self.complexity, self.label_delay))

    def init(self, key: jax.Array, stream: Stream, weights: Weights) -> RealtimeState:
        """The state before the first batch."""
        seed, count = seed_of(key), self.batches(stream)
        feedback = reveal(self._in_batches(stream), stream.store.known, self.alpha, fold(seed, 0))
        table = timetable(count, self.complexity, self.trainer.method.steps, self.label_delay)
        table = jax.tree.map(jnp.asarray, table)
        labelled = jnp.where(table.steps > 0, feedback.revealed(table.batch).size, 0)
        capacity = min(self.capacity, stream.extent.later)
        return RealtimeState(
            job=jnp.int32(0),
            learning=self.trainer.init(stream, weights),
            memory=Memory(jnp.full(capacity, PADDING, jnp.int32), self.rule.init(capacity)),
            feedback=feedback,
            timetable=table._replace(steps=jnp.where(labelled > 0, table.steps, 0)),
            offered=jnp.cumsum(labelled) - labelled,
            seed=fold(seed, 1),
        )

    def step(self, state: RealtimeState, stream: Stream) -> tuple[RealtimeState, Scored]:
        """Run one job: predict the batches that arrive meanwhile, and train on the first."""
        return self.advance(state, stream, 1, most=1)

    def serve(self, state: RealtimeState) -> Weights:
        """The weights that predict now."""
        return self.trainer.serve(state.learning)

    def advance(
        self, state: RealtimeState, stream: Stream, jobs: Index, *, most: int
    ) -> tuple[RealtimeState, Scored]:
        """`step`, `jobs` times over. That may be traced, and is cut to the static `most`."""
        start = state.job
        stop = jnp.minimum(start + jnp.minimum(jobs, most), self.length(stream))
        first_batch, last_batch = state.timetable.predicts_from[jnp.stack([start, stop])]
        room = min(math.ceil(most * self.complexity), self.batches(stream))

        def run_job(carry: PyTree, number: jax.Array, job: _Job) -> PyTree:
            learning, memory, predictions = carry

            def predict_next(i: jax.Array, carry: PyTree) -> PyTree:
                learning, predictions = carry
                batch = job.predicts_from + i
                learning, predicted = self._predict(state, stream, learning, batch)
                return learning, predictions.at[batch - first_batch].set(predicted)

            count = 1 if self.complexity == 1 else job.predicts
            learning, predictions = jax.lax.fori_loop(
                0, count, predict_next, (learning, predictions)
            )
            if self.trainer.method.steps > 0:
                job = job._replace(steps=count_after(job.steps, predictions[0, 0]))
                learning, memory = self._train(state, stream, learning, memory, job)
            return learning, memory, predictions

        def announce(carry: PyTree, job: _Job) -> None:
            # The memory will have changed a little by then, but only by rows that were just read.
            pools = self._pools(state, stream, carry[1], job.batch, job.offered)
            for step in range(len(job.keys)):
                positions = {name: at[step] for name, at in job.positions.items()}
                announce_all(stream.store, self.trainer.method.draws, pools, positions)
            announce_all(stream.store, self.rule.draws, pools, job.memory_positions)

        empty = jnp.zeros((room, self.trainer.batch_size), stream.store.y.dtype)
        learning, memory, predictions = run_steps(
            lambda number: self._plan(state, stream, number),
            run_job,
            (state.learning, state.memory, empty),
            start,
            stop,
            chunk=min(most, 64),
            announce=announce if stream.store.is_streamed else None,
        )
        learning = learning.marked_unless(
            (stop < self.length(stream)) | all_finite(learning.train.weights)
        )
        rows = self._rows(stream, first_batch, last_batch - first_batch)
        state = state._replace(job=stop, learning=learning, memory=memory)
        return state, scored(stream, rows.at(jnp.arange(empty.size)), predictions.ravel())

    def _in_batches(self, stream: Stream) -> Parts:
        starts = self._rows(stream, jnp.arange(self.batches(stream) + 1), 0).start
        return Parts(stream.train.ids, jnp.asarray(starts))

    def _rows(self, stream: Stream, first: Index, batches: Index) -> Span:
        offsets, size = stream.train.offsets, self.trainer.batch_size
        start = jnp.minimum(offsets[1] + first * size, offsets[-1])
        return Span(stream.train.ids, start, jnp.minimum(batches * size, offsets[-1] - start))

    def _pools(
        self, state: RealtimeState, stream: Stream, memory: Memory, batch: Index, offered: Index
    ) -> Pools:
        has_regression_set = stream.extent.initial > 0
        return {
            "new": (state.feedback.revealed(batch),),
            "unlabelled": (state.feedback.hidden(batch),),
            "recent": (Span(memory.ids, 0, jnp.minimum(offered, len(memory.ids))),),
            "regression": (stream.regression.span(0),) if has_regression_set else (),
        }

    def _plan(self, state: RealtimeState, stream: Stream, number: jax.Array) -> _Job:
        table, method, size = state.timetable, self.trainer.method, self.trainer.batch_size
        batch, offered, seed = table.batch[number], state.offered[number], fold(state.seed, number)
        pools = self._pools(state, stream, state.memory, batch, offered)
        samples = {name: d for name, d in method.draws.items() if not isinstance(d, Epoch)}
        steps = jnp.arange(math.ceil(method.steps))
        return _Job(
            batch=batch,
            predicts_from=table.predicts_from[number],
            predicts=table.predicts_from[number + 1] - table.predicts_from[number],
            steps=table.steps[number],
            offered=offered,
            positions=jax.vmap(lambda step: pick_all(samples, pools, size, seed, step))(steps),
            keys=jax.vmap(lambda step: step_key(seed, step))(steps),
            memory_positions=pick_all(self.rule.draws, pools, size, seed, -2),
            memory_key=step_key(seed, -2),
        )

    def _learner(self, stream: Stream, learning: Learning, batch: Index) -> Learner:
        clock = Clock(learning.updates, batch, self.batches(stream))
        return dataclasses.replace(self.trainer.learner(stream), clock=clock)

    def _predict(
        self, state: RealtimeState, stream: Stream, learning: Learning, batch: jax.Array
    ) -> tuple[Learning, jax.Array]:
        rows = jnp.arange(self.trainer.batch_size)
        ids = self._rows(stream, batch, 1).at(rows)
        stream.store.announce(self._rows(stream, batch + AHEAD, 1).at(rows))
        predicted = predict_batch(self.trainer.model, self.trainer.serve(learning), stream, ids)
        if observe := self.trainer.method.observe:
            labelled = batch - self.label_delay
            outcome = gather(stream.store, (state.feedback.revealed(labelled),), rows)
            learner = self._learner(stream, learning, labelled)
            extra = observe(learner, learning.train, learning.extra, outcome)
            learning = learning._replace(extra=extra)
        return learning, predicted

    def _train(
        self, state: RealtimeState, stream: Stream, learning: Learning, memory: Memory, job: _Job
    ) -> tuple[Learning, Memory]:
        draws, rows = self.trainer.method.draws, jnp.arange(self.trainer.batch_size)
        pools = self._pools(state, stream, memory, job.batch, job.offered)
        learner = self._learner(stream, learning, job.batch)

        def update(step: jax.Array, learning: Learning) -> Learning:
            positions = dict.fromkeys(draws, rows) | {
                n: at[step] for n, at in job.positions.items()
            }
            batches = gather_all(stream.store, draws, pools, positions)
            at = job.batch / self.batches(stream)
            return self.trainer.update(learner, learning, batches, job.keys[step], at)

        before, learning = learning.updates, jax.lax.fori_loop(0, job.steps, update, learning)

        (incoming,) = pools["new"]
        trained = jnp.where(learning.updates > before, rows, PADDING)
        offer = Offer(
            learner=learner,
            weights=learning.train.weights,
            batch=gather(stream.store, (incoming,), trained),
            batches=gather_all(stream.store, self.rule.draws, pools, job.memory_positions),
            offered=job.offered,
            capacity=len(memory.ids),
            key=job.memory_key,
        )
        rule_state, slots = self.rule.place(memory.rule_state, offer)
        return learning, Memory(write(memory.ids, offer, slots, incoming.at(rows)), rule_state)


def refusal(method: Method) -> str | None:
    """Why `method` makes no sense in real time, if it does not."""
    if method.labeller:
        return "it pseudo-labels a whole period before training, and a stream has no periods"
    if method.epoch != Epoch("new"):
        return "it makes passes over stored rows, where a stream allows a step a batch, as er takes"
    return None


@checked
def realtime(
    model: Model,
    method: Method,
    optimizer: optax.GradientTransformation,
    /,
    *,
    batch_size: Size = 10,
    schedule: Schedule | None = None,
    complexity: Ratio = 1,
    speed: Ratio = 1,
    label_delay: Count = 0,
    alpha: Share = 1.0,
    memory: Size = 1000,
    eviction: Literal["fifo", "reservoir"] | None = None,
) -> Realtime:
    """Learn from a stream that does not wait (Ghunaim et al., 2023).

    The stream is periods 1 to T laid end to end, and period 0 is its warm-up.

    Args:
        schedule: Maps the share of the stream that has gone by to a factor on the rate.
        complexity: How many batches arrive while one is trained on, at speed 1.
        speed: Multiplies the complexity. A product below 1 counts as 1.
        label_delay: The labels of batch i arrive with batch i + label_delay.
        alpha: The share of each batch's labels that is revealed.
        memory: The most rows that the memory holds.
        eviction: What a full memory forgets, in place of the method's own choice.
    """
    if reason := refusal(method):
        raise InputError(f"This method cannot run under realtime: {reason}. Use the pds protocol.")
    if not isinstance(method.memory, MemoryRule):
        rule = RULES[eviction or method.memory]
    elif eviction is None:
        rule = method.memory
    else:
        raise InputError("This method chooses what its memory keeps. Remove protocol.eviction.")
    trainer = Trainer(model, method, optimizer, batch_size, schedule)
    slowness = max(Fraction(complexity) * Fraction(speed), Fraction(1))
    return Realtime(trainer, slowness, alpha, label_delay, memory, rule)
