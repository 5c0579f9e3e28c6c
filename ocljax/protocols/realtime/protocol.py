"""Real-time evaluation: every batch is predicted, and a slow method trains on only some."""

import dataclasses
import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ocljax.core.draws import Epoch, batches_in
from ocljax.core.errors import InputError
from ocljax.core.loops import while_loop
from ocljax.core.losses import read_class_weight
from ocljax.core.memory import Eviction, MemoryRule
from ocljax.core.method import Method
from ocljax.core.metrics import Metric
from ocljax.core.model import Model, Weights
from ocljax.core.randomness import fold
from ocljax.core.rows import PADDING, Array, Batch, Index, Scalar, ceil_div, lookup, namespace, put
from ocljax.core.settings import Count, Ratio, Share, Size, checked
from ocljax.core.stream import Parts, Stream
from ocljax.core.trees import all_finite
from ocljax.protocols.feedback import as_they_arrive, fixed_delay, reveal
from ocljax.protocols.loop import kept_if, masks_steps, run_steps
from ocljax.protocols.memory import Memory, empty_memory, rule_for
from ocljax.protocols.metrics import Scored
from ocljax.protocols.online import OnlineProtocol, by_suffix, grown
from ocljax.protocols.protocol import TRACED_ROOM, Position, Prepared, report
from ocljax.protocols.realtime.job import JobStep
from ocljax.protocols.realtime.planning import JobChunk, JobPlanner
from ocljax.protocols.realtime.recorder import RealtimeRecorder
from ocljax.protocols.realtime.timetable import Timetable, job_numbers, timetable
from ocljax.protocols.recorder import Recorder, Report, Scoring
from ocljax.protocols.scoring import blank_predictions, scored
from ocljax.protocols.trainer import HEALTHY, Schedule, Trainer, TrainerState


class RealtimeState(NamedTuple):
    """The state of a real-time run.

    Attributes:
        job: The index of the next job to run.
        feedback: Which labels are revealed. `is_revealed` is the same as a mask over rows.
        offered: For each job, how many rows are trained on before it.
        digest: A hash of each training row, with which `resume` checks the stream.
        before_last: `learning` and `memory` from before the last job, if the stream's end cuts that
            job short, so that `resume` can rerun it in full.
        resumed_at: How many rows were scored before a `resume`, and are not scored again.
    """

    job: jax.Array
    learning: TrainerState
    memory: Memory
    feedback: Any = None
    is_revealed: Array = None
    timetable: Any = None
    offered: Array = None
    seed: Array = None
    digest: Array = None
    before_last: tuple[TrainerState, Memory] | None = None
    resumed_at: Array = None


@dataclass(frozen=True)
class Realtime(OnlineProtocol):
    """The protocol's pure functions. Make one with `realtime`."""

    complexity: Fraction
    alpha: Scalar
    label_delay: int
    capacity: int
    rule: Eviction | MemoryRule
    delay_column: str | None = None

    def batches(self, stream: Stream) -> Any:
        return ceil_div(stream.length.rows, self.trainer.batch_size)

    def length(self, stream: Stream) -> int:
        return len(job_numbers(self.batches(stream), self.complexity, self.label_delay))

    def prepare(self, seed: Array, stream: Stream) -> Prepared:
        xp, size, offsets = namespace(seed), self.trainer.batch_size, stream.train.offsets
        room = ceil_div(stream.extent.later, size)
        starts = xp.minimum(offsets[1] + size * np.arange(room + 1), offsets[-1]).astype(np.int32)
        feedback = reveal(
            Parts(stream.train.ids, starts), stream.store.known, self.alpha, fold(seed, 0)
        )
        if stream.delays is not None:
            feedback = as_they_arrive(feedback, stream.delays, size)
        fixed_delay(self.delay_column or 0, stream)
        table = self._timetable(stream)
        # A padded stream has room for more jobs, which do nothing.
        spare = len(job_numbers(room, self.complexity, self.label_delay)) - len(table.batch)
        batch, predicts_from, steps = (
            xp.asarray(np.concatenate([column, np.full(spare, fill, np.int32)]))
            for column, fill in zip(table, (-1, table.predicts_from[-1], 0), strict=True)
        )
        labelled = ((batch >= 0) & (steps > 0)) * xp.diff(feedback.revealed_offsets)[batch]
        shown = xp.where(
            xp.arange(len(feedback.ids)) < feedback.revealed_offsets[-1], feedback.ids, -1
        )
        return {
            "feedback": feedback,
            "is_revealed": put(xp.zeros(len(stream.store.y), bool), shown, shown >= 0),
            "timetable": Timetable(batch, predicts_from, steps * (labelled > 0)),
            "offered": xp.cumsum(labelled, dtype=np.int32) - labelled,
            "seed": seed,
        }

    def start(self, stream: Stream, weights: Weights, seed: Array) -> RealtimeState:
        capacity = min(self.capacity, stream.extent.later)
        memory = empty_memory(self.rule, capacity)
        state = RealtimeState(jnp.int32(0), self.trainer.init(stream, weights, seed), memory)
        if not (payload := self.trainer.method.payload):
            return state
        learner, (train, extra, *_) = self.trainer.learner(stream), state.learning
        protected = len(stream.regression.ids) if stream.extent.initial else 0
        table = self.trainer.blank_payload(stream, train, extra, capacity + protected)

        def keep(carry: tuple[Index, Memory], batch: Batch) -> tuple[Index, Memory]:
            (first, memory), size = carry, len(batch.mask)
            values = payload(learner, train, extra, batch)
            return first + size, memory.with_payload(first + jnp.arange(size), values)

        carry = jnp.int32(capacity), memory._replace(payload=table)
        if protected:
            pool = (stream.regression.span(0),)
            carry = self.trainer.fold_batches(stream.store, pool, keep, carry)
        return state._replace(memory=carry[1])

    def plan(
        self, position: Position, prepared: Prepared, stream: Stream, budget: Index, room: int
    ) -> JobChunk:
        return self._planner(stream).plan(position, prepared, budget, room)

    def run_chunk(
        self, state: RealtimeState, stream: Stream, chunk: JobChunk
    ) -> tuple[RealtimeState, Report]:
        planner, masked = (
            self._planner(stream),
            masks_steps(stream.store, state.learning.train.weights),
        )
        step = JobStep(self.trainer, self.rule, stream, planner.trains_on_first_arrival, masked)
        shape = planner.most_arrivals, self.trainer.batch_size
        blank = blank_predictions(
            stream, shape, self.trainer.keeps_outputs, state.learning.train.weights
        )
        carry = state.learning, state.memory
        (learning, memory), predicted = run_steps(
            step, carry, chunk.jobs, masked=masked, blank=blank
        )
        learning = learning.marked_unless(~chunk.is_last | all_finite(learning.train.weights))
        memory = memory._replace(ids=chunk.after.get("memory/ids", memory.ids))
        state = state._replace(job=chunk.after["job"], learning=learning, memory=memory)
        return state, report(learning, predicted=predicted)

    def updates(self, stream: Stream) -> int:
        return int(self.prepare(np.uint32(0), stream)["timetable"].steps.sum())

    def recorder(self, stream: Stream, scoring: Scoring) -> Recorder:
        timing = (self._timetable(stream), self.trainer.batch_size, self.label_delay)
        return RealtimeRecorder(stream, scoring, *timing)

    def rows_a_step(self, stream: Stream) -> int:
        method, size = self.trainer.method, self.trainer.batch_size
        batches = self._planner(stream).most_arrivals * (1 + bool(method.observe))
        if isinstance(self.rule, MemoryRule):
            batches += sum(map(batches_in, self.rule.draws.values()))
        # Late rows are searched for among as many as the memory holds.
        searched = self.capacity * ("pending" in method.pools and stream.delays is not None)
        return batches * size + math.ceil(method.steps) * self.trainer.rows_an_update + searched

    @property
    def plans_every_read(self) -> bool:
        return not isinstance(self.rule, MemoryRule)

    def _first_state(self, seed: Array, stream: Stream, weights: Weights) -> RealtimeState:
        state = super()._first_state(seed, stream, weights)._replace(resumed_at=jnp.int32(0))
        jobs = job_numbers(self.batches(stream), self.complexity, self.label_delay)
        batches = math.floor(jobs.stop * self.complexity) + self.label_delay
        is_cut = batches * self.trainer.batch_size > stream.length.rows
        return state._replace(before_last=(state.learning, state.memory) if is_cut else None)

    def _run(
        self, state: RealtimeState, stream: Stream, steps: int
    ) -> tuple[RealtimeState, Scored]:
        # A plan sorts its writes to the memory by a number that must fit in 32 bits.
        room = max(min(steps, TRACED_ROOM, 2**30 // len(state.memory.ids)), 1)
        first, last = state.job, self.length(stream) - 1
        stop = jnp.minimum(first + steps, last + 1)
        scoring = dataclasses.replace(
            self, trainer=dataclasses.replace(self.trainer, keeps_outputs=True)
        )

        def next_chunk(carry: tuple[RealtimeState, jax.Array]) -> tuple[RealtimeState, jax.Array]:
            (now, outputs), until = carry, stop
            if now.before_last:
                until = jnp.where(now.job < last, jnp.minimum(stop, last), stop)
                kept = kept_if(now.job == last, (now.learning, now.memory), now.before_last)
                now = now._replace(before_last=kept)
            chunk = self.plan_traced(now, stream, jnp.minimum(until - now.job, room), room)
            after, found = scoring.run_chunk(now, stream, chunk)
            return after, jax.lax.dynamic_update_slice_in_dim(
                outputs, found["predicted"], now.job - first, 0
            )

        shape = steps + room, self._planner(stream).most_arrivals, self.trainer.batch_size
        outputs = blank_predictions(stream, shape, True, state.learning.train.weights)
        most = ceil_div(steps, room) + bool(state.before_last)
        state, outputs = while_loop(lambda c: c[0].job < stop, next_chunk, (state, outputs), most)
        return state, self._history(state, stream, first, jax.lax.collapse(outputs[:steps], 1, 3))

    def _history(
        self, state: RealtimeState, stream: Stream, first: Array, outputs: jax.Array
    ) -> Scored:
        """Pair the outputs of the jobs from `first` up to `state.job` with their targets."""
        jobs, train = first + jnp.arange(len(outputs), dtype=jnp.int32)[:, None], stream.train
        starts = state.timetable.predicts_from * self.trainer.batch_size
        places = jnp.take(starts, jobs, mode="clip") + jnp.arange(outputs.shape[1], dtype=jnp.int32)
        scored_before = 0 if state.resumed_at is None else state.resumed_at
        is_new = (places < jnp.take(starts, jobs + 1, mode="clip")) & (places >= scored_before)
        ids = train.span(1, train.count).at(jnp.where(is_new, places, PADDING))
        period = jnp.searchsorted(train.offsets, train.offsets[1] + places, side="right") - 1
        history = scored(stream, self.trainer.task(stream.task), ids, outputs, period)
        updates_after = lookup(jnp.cumsum(state.timetable.steps), jobs)
        since = state.learning.diverged_at
        diverged = (since != HEALTHY) & ((since < updates_after) | (jobs >= state.job - 1))
        return dataclasses.replace(history, diverged=history.diverged | diverged)

    def _metrics(self, history: Scored, metric: Metric | str | None) -> dict[str, jax.Array]:
        return {f"avg_online{s}": x for s, x in by_suffix(history.flattened(), metric).items()}

    def _fits(self, state: RealtimeState, stream: Stream) -> bool:
        return len(state.timetable.batch) == self.length(stream)

    def _steps_done(self, state: RealtimeState) -> Array:
        return state.job

    def _rows_seen(self, state: RealtimeState, longer: Stream) -> Array:
        batches = jnp.take(state.timetable.predicts_from, state.job, mode="clip")
        seen = longer.train.offsets[1] + batches * self.trainer.batch_size
        return jnp.minimum(seen, len(state.digest) - 1)

    def _resumed(self, state: RealtimeState, fresh: RealtimeState, longer: Stream) -> RealtimeState:
        if self.trainer.schedule:
            raise InputError(
                "A schedule spans the stream, so this state was trained at other rates than a "
                "longer stream has. Give the optimiser a schedule by its own step count instead."
            )
        job, learning, memory, scored = state.job, state.learning, state.memory, state.resumed_at
        if state.before_last:
            is_over = job >= len(state.timetable.batch)
            learning, memory = kept_if(is_over, state.before_last, (learning, memory))
            rows = len(state.digest) - 1 - longer.train.offsets[1]
            job, scored = job - is_over, jnp.where(is_over, rows, scored)
        # The regression set's payloads follow those of the slots.
        slots, room = len(memory.ids), len(fresh.memory.ids)
        payload = jax.tree.map(
            lambda x: jnp.concatenate(
                [x[:slots], jnp.zeros_like(x, shape=(room - slots, *x.shape[1:])), x[slots:]]
            ),
            memory.payload,
        )
        memory = grown(memory._replace(payload=payload), fresh.memory)
        before = fresh.before_last and (learning, memory)
        return fresh._replace(
            job=job, learning=learning, memory=memory, before_last=before, resumed_at=scored
        )

    def _timetable(self, stream: Stream) -> Timetable:
        steps = self.trainer.method.steps
        return timetable(int(self.batches(stream)), self.complexity, steps, self.label_delay)

    def _planner(self, stream: Stream) -> JobPlanner:
        return JobPlanner(self.trainer, self.rule, self.complexity, self.label_delay, stream)


def refusal(method: Method, memory: int | None = None) -> str | None:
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
    label_delay: Count | str = 0,
    alpha: Share = 1.0,
    memory: Size = 1000,
    eviction: Eviction | None = None,
    loss: Any = None,
    class_weight: Any = None,
) -> Realtime:
    """Learn from a stream that does not wait (Ghunaim et al., 2023).

    The stream is periods 1 to T laid end to end, and period 0 is its warm-up.

    >>> import numpy as np, ocljax, optax
    >>> x = np.random.default_rng(0).normal(size=(200, 3))
    >>> stream = ocljax.make_stream(x, x[:, 0] > 0, period=np.arange(200) // 50, classes=2)
    >>> int(realtime(ocljax.mlp(2), ocljax.er(), optax.sgd(0.1), complexity=2).length(stream))
    6

    Args:
        model: Such as `mlp(outputs)`.
        method: Such as `er()`.
        optimizer: Any Optax transformation.
        batch_size: The new rows in a step.
        schedule: Maps the share of the stream that has gone by to a factor on the rate.
        complexity: How many batches arrive while one is trained on, at speed 1.
        speed: Multiplies the complexity. A product below 1 counts as 1.
        label_delay: The labels of batch i arrive with batch i + label_delay. In a config it may
            name a column with each row's delay. `stream.delayed(delays)` gives those in Python.
        alpha: The share of each batch's labels that is revealed.
        memory: The most rows that the memory holds.
        eviction: What a full memory forgets, in place of the method's own choice.
        loss: As for `pds`.
        class_weight: As for `pds`.
    """
    if reason := refusal(method):
        raise InputError(f"This method cannot run under realtime: {reason}. Use the pds protocol.")
    delay, column = (0, label_delay) if isinstance(label_delay, str) else (label_delay, None)
    objective = {"loss": loss, "class_weight": read_class_weight(class_weight)}
    trainer = Trainer(model, method, optimizer, batch_size, schedule, **objective)
    slowness = max(Fraction(complexity) * Fraction(speed), Fraction(1))
    return Realtime(trainer, slowness, alpha, delay, memory, rule_for(method, eviction), column)
