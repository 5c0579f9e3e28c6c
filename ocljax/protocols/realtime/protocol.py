"""Real-time evaluation: every batch is predicted, and a slow method trains on only some."""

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
from ocljax.core.memory import Eviction, MemoryRule
from ocljax.core.method import Method
from ocljax.core.model import Model, Weights
from ocljax.core.randomness import fold
from ocljax.core.rows import Array, Batch, Index, Scalar, ceil_div, namespace, put
from ocljax.core.settings import Count, Ratio, Share, Size, checked
from ocljax.core.stream import Parts, Stream
from ocljax.core.trees import all_finite
from ocljax.protocols.feedback import as_they_arrive, reveal
from ocljax.protocols.loop import masks_steps, run_steps
from ocljax.protocols.memory import Memory, empty_memory, rule_for
from ocljax.protocols.metrics import Scored
from ocljax.protocols.protocol import Position, Prepared, Protocol, report
from ocljax.protocols.realtime.job import JobStep
from ocljax.protocols.realtime.planning import JobChunk, JobPlanner
from ocljax.protocols.realtime.recorder import RealtimeRecorder
from ocljax.protocols.realtime.timetable import Timetable, job_numbers, timetable
from ocljax.protocols.recorder import Recorder, Report, Scoring
from ocljax.protocols.scoring import blank_predictions, scored
from ocljax.protocols.trainer import Schedule, Trainer, TrainerState


class RealtimeState(NamedTuple):
    """`job` is the next to run, and `offered[j]` counts the rows trained on before job j."""

    job: jax.Array
    learning: TrainerState
    memory: Memory
    feedback: Any = None
    is_revealed: Array = None
    timetable: Any = None
    offered: Array = None
    seed: Array = None


@dataclass(frozen=True)
class Realtime(Protocol):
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
        """How many times to call `step`."""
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
        elif self.delay_column:
            raise InputError(
                f"label_delay names the column '{self.delay_column}', but this stream has no "
                "delays. Give them with stream.delayed(delays)."
            )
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
            "seed": fold(seed, 1),
        }

    def start(self, stream: Stream, weights: Weights) -> RealtimeState:
        capacity = min(self.capacity, stream.extent.later)
        memory = empty_memory(self.rule, capacity)
        state = RealtimeState(jnp.int32(0), self.trainer.init(stream, weights), memory)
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

    def step(self, state: RealtimeState, stream: Stream) -> tuple[RealtimeState, Scored]:
        """Run one job: predict the batches that arrive meanwhile, and train on the first."""
        chunk = self.plan_traced(state, stream, 1, 1)
        state, found = self.run_chunk(state, stream, chunk)
        ids = chunk.jobs.each.arrivals.each.rows.x.ravel()
        return state, scored(stream, ids, found["predicted"].ravel())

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
        blank = blank_predictions(stream, shape, self.trainer.keeps_outputs)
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
    """
    if reason := refusal(method):
        raise InputError(f"This method cannot run under realtime: {reason}. Use the pds protocol.")
    delay, column = (0, label_delay) if isinstance(label_delay, str) else (label_delay, None)
    trainer = Trainer(model, method, optimizer, batch_size, schedule)
    slowness = max(Fraction(complexity) * Fraction(speed), Fraction(1))
    return Realtime(trainer, slowness, alpha, delay, memory, rule_for(method, eviction), column)
