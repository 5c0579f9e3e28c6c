"""OCL-PDS: score each period, reveal some of its labels, and learn from them."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ocljax.core.errors import InputError
from ocljax.core.learner import Clock, Learner
from ocljax.core.memory import Eviction, MemoryRule
from ocljax.core.method import Method
from ocljax.core.model import Model, Weights
from ocljax.core.pools import Pools, Span
from ocljax.core.randomness import fold
from ocljax.core.rows import Array, Index, Scalar, namespace
from ocljax.core.settings import Share, Size, checked
from ocljax.core.stream import Stream
from ocljax.core.trees import narrowed
from ocljax.protocols.epochs import EpochChunk, phase_length, plan_epochs, run_epochs
from ocljax.protocols.feedback import Feedback, reveal
from ocljax.protocols.memory import Memory, rule_for
from ocljax.protocols.metrics import Scored
from ocljax.protocols.pds.labelling import Guesses, Labelling, LabellingChunk
from ocljax.protocols.pds.recorder import PDSRecorder
from ocljax.protocols.pds.remembering import Remembering
from ocljax.protocols.protocol import TRACED_ROOM, Position, Prepared, Protocol, report
from ocljax.protocols.recorder import Recorder, Report, Scoring
from ocljax.protocols.scoring import SCORING_BATCHES, predict, scored
from ocljax.protocols.trainer import HEALTHY, Schedule, Trainer, TrainerState

NO_LIMIT = 2**31 - 1


class PDSState(NamedTuple):
    """`period` is the next to be learned from, and `cursor` counts the steps taken in it."""

    period: jax.Array
    cursor: jax.Array
    learning: TrainerState
    guesses: Guesses | None
    feedback: Any = None
    seed: Array = None
    memory: Memory | None = None


class PeriodChunk(NamedTuple):
    """A stretch of one period's steps.

    Attributes:
        begins: Whether the period starts with it, and `ends` whether it is then over.
        fills_memory: Whether period 0 enters the memory now. `start` has no seed to do that with.
        prepared: The `feedback` and the `seed`, if there is a memory to fill.
    """

    begins: Array
    fills_memory: Array
    labelling: LabellingChunk | None
    epochs: EpochChunk
    ends: Array
    prepared: Prepared | None
    after: Position


class PeriodScores(NamedTuple):
    """How the model did before it learned from a period.

    Attributes:
        online: On the period's training part.
        recent: On the held-out parts of the window's periods, one a row, oldest first.
        regression: On the test regression set.
    """

    online: Scored
    recent: Scored
    regression: Scored


@dataclass(frozen=True)
class PDS(Protocol):
    """The protocol's pure functions. Make one with `pds`."""

    alpha: Scalar
    window: int
    capacity: int | None
    rule: Eviction | MemoryRule

    def length(self, stream: Stream) -> int:
        """How many times to call `step`."""
        return stream.periods

    def prepare(self, seed: Array, stream: Stream) -> Prepared:
        return {"feedback": reveal_periods(stream, self.alpha, seed), "seed": fold(seed, 1)}

    def start(self, stream: Stream, weights: Weights) -> PDSState:
        state = PDSState(
            period=jnp.int32(1),
            cursor=jnp.int32(0),
            learning=self.trainer.init(stream, weights),
            guesses=self._labelling.init(stream, weights) if self._labelling else None,
        )
        if not self._remembering:
            return state
        return state._replace(memory=self._remembering.init(stream, state.learning))

    def step(self, state: PDSState, stream: Stream) -> tuple[PDSState, PeriodScores]:
        """Score the next period, then learn from it."""
        return self.advance(state, stream, NO_LIMIT), self.score(state, stream)

    def score(self, state: PDSState, stream: Stream) -> PeriodScores:
        """The first half of `step`. It changes nothing."""
        period, extent = state.period, stream.extent
        window = period - jnp.arange(min(self.window, stream.periods), 0, -1)
        ids = (
            stream.train.span(period).at(jnp.arange(extent.longest_period)),
            jax.vmap(lambda t: stream.heldout.span(t).at(jnp.arange(extent.longest_heldout)))(
                window
            ),
            stream.regression.span(1).at(jnp.arange(extent.regression_test)),
        )
        batch_size = SCORING_BATCHES * self.trainer.batch_size
        predictions = predict(
            self.trainer.predictor(stream), self.serve(state), stream, ids, batch_size
        )
        return PeriodScores(*(scored(stream, *pair) for pair in zip(ids, predictions, strict=True)))

    def advance(self, state: PDSState, stream: Stream, budget: Index) -> PDSState:
        """The second half of `step`, stopping after `budget` optimiser steps.

        The period moves on once its last step is taken. Where it is cut changes nothing.
        """
        limit = state.cursor + jnp.minimum(budget, NO_LIMIT - state.cursor)

        def goes_on(now: PDSState) -> jax.Array:
            is_open = (now.period == state.period) & (now.period <= stream.length.periods)
            return is_open & (now.cursor < limit)

        def next_chunk(now: PDSState) -> PDSState:
            steps = jnp.minimum(limit - now.cursor, TRACED_ROOM)
            return self.run_chunk(now, stream, self.plan_traced(now, stream, steps, TRACED_ROOM))[0]

        return jax.lax.while_loop(goes_on, next_chunk, state)

    def plan(
        self, position: Position, prepared: Prepared, stream: Stream, budget: Index, room: int
    ) -> PeriodChunk:
        period, cursor, feedback = position["period"], position["cursor"], prepared["feedback"]
        xp, store, seed = namespace(period), stream.store, fold(prepared["seed"], period)
        pools, running = self.pools(period, feedback, stream), xp.asarray(budget > 0)
        fills_memory = running & (cursor == 0) & (position.get("memory/offered") == 0)
        if self._remembering and self.capacity is not None:
            pools = self._remembering.over(
                pools, position["memory/ids"], position["memory/offered"]
            )
            # No draw from the memory can be planned until it has been filled.
            running &= ~fills_memory | (feedback.revealed(0).size == 0)
        stop, first, labelling = cursor + running * budget, np.int32(0), None
        if self._labelling:
            # Nor can a step on pseudo-labels be planned until they have all been made.
            first = self._labelling.length(pools)
            stop = xp.where(cursor < first, xp.minimum(stop, first), stop)
            labelling = self._labelling.plan(store, pools, fold(seed, -2), (cursor, stop), room)
            ids, labels, size = (position[f"guesses/{name}"] for name in ("ids", "labels", "size"))
            guessed = Span(ids, 0, size * (cursor > 0), hidden=True, guesses=labels)
            pools = {**pools, "new": (*pools["new"], guessed)}
        epochs = plan_epochs(self.trainer, store, pools, seed, (cursor - first, stop - first), room)
        ends = running & (cursor >= first) & epochs.is_last
        after = {"period": period + ends, "cursor": xp.where(ends, 0, stop).astype(np.int32)}
        kept = {"feedback": feedback, "seed": prepared["seed"]} if self._remembering else None
        begins = running & (cursor == 0)
        return PeriodChunk(begins, fills_memory, labelling, epochs, ends, kept, after)

    def run_chunk(
        self, state: PDSState, stream: Stream, chunk: PeriodChunk
    ) -> tuple[PDSState, Report]:
        clock = Clock(state.learning.updates, state.period - 1, stream.length.periods)
        learner = dataclasses.replace(self.trainer.learner(stream), clock=clock)
        learning, guesses = jax.lax.cond(
            chunk.begins,
            lambda: self._begin(learner, state.learning, stream),
            lambda: (state.learning, state.guesses),
        )

        def remember(memory: Memory, is_due: Array, period: Index, *more: Span) -> Memory:
            assert self._remembering
            assert chunk.prepared
            feedback, seed = chunk.prepared["feedback"], chunk.prepared["seed"]
            rows = (feedback.revealed(period), *more)
            rows = tuple(dataclasses.replace(span, size=span.size * is_due) for span in rows)
            given = (self.pools(state.period, feedback, stream), fold(fold(seed, period), -3))
            return self._remembering.remember(
                learner, learning, memory, stream.store, *given, *rows
            )

        memory = state.memory
        memory = memory and remember(memory, chunk.fills_memory, 0, stream.regression.span(0))
        if self._labelling and guesses and chunk.labelling:
            guesses = self._labelling.run(learner, guesses, stream.store, chunk.labelling)
            learning = learning.marked_unless(guesses.virtual.diverged_at == HEALTHY)
        learning = run_epochs(self.trainer, learner, learning, stream.store, chunk.epochs, memory)
        memory = memory and remember(memory, chunk.ends, state.period)
        state = state._replace(learning=learning, guesses=guesses, memory=memory)
        return state._replace(**chunk.after), report(learning)

    def updates(self, stream: Stream) -> int:
        feedback = reveal_periods(stream, self.alpha, np.uint32(0))
        periods = np.arange(1, stream.periods + 1)
        pools = self.pools(periods, feedback, stream)
        if self._remembering and self.capacity is not None:
            slots = np.broadcast_to(0, self.capacity)
            pools = self._remembering.over(pools, slots, feedback.revealed(0, periods).size)
        if self._labelling:
            pools = {**pools, "new": (*pools["new"], *pools["unlabelled"])}
        return int(np.broadcast_to(phase_length(self.trainer, pools), periods.shape).sum())

    def recorder(self, stream: Stream, scoring: Scoring) -> Recorder:
        return PDSRecorder(stream, scoring, self.window, self.trainer.method.steps > 0)

    def rows_a_step(self, stream: Stream) -> int:
        virtual = self._labelling.virtual.rows_an_update if self._labelling else 0
        return self.trainer.rows_an_update + virtual + self.trainer.batch_size * bool(virtual)

    @property
    def plans_every_read(self) -> bool:
        return not (self.trainer.method.payload or isinstance(self.rule, MemoryRule))

    def pools(self, period: Index, feedback: Feedback, stream: Stream) -> Pools:
        return {
            "new": (feedback.revealed(period),),
            "unlabelled": (feedback.hidden(period),),
            "recent": (feedback.revealed(period - self.window, period),),
            "past": (feedback.revealed(0, period),),
            "regression": (stream.regression.span(0),),
            "newest": (stream.train.span(period, hidden=True),),
            "pending": (Span(feedback.ids, 0, 0),),
        }

    def _begin(
        self, learner: Learner, learning: TrainerState, stream: Stream
    ) -> tuple[TrainerState, Guesses | None]:
        begin, train = self.trainer.method.begin, learner.start(learning.train.weights)
        extra = begin(learner, train, learning.extra) if begin else learning.extra
        extra = narrowed(extra, learning.extra)
        guesses = self._labelling.begin(learner, stream, train.weights) if self._labelling else None
        counts = jax.tree.map(jnp.zeros_like, learning.class_counts)
        return learning._replace(train=train, extra=extra, class_counts=counts), guesses

    @property
    def _remembering(self) -> Remembering | None:
        needed = self.capacity is not None or self.trainer.method.payload
        return Remembering(self.trainer, self.rule, self.capacity) if needed else None

    @property
    def _labelling(self) -> Labelling | None:
        labeller = self.trainer.method.labeller
        return Labelling(labeller, self.trainer) if labeller else None


def reveal_periods(stream: Stream, alpha: Scalar, seed: Array) -> Feedback:
    """All of period 0's labels, and the share α of each later period's."""
    shares = namespace(alpha).where(np.arange(stream.train.count) == 0, 1, alpha)
    return reveal(stream.train, stream.store.known, shares, fold(seed, 0))


def refusal(method: Method, memory: int | None = None) -> str | None:
    """Why `method` makes no sense under OCL-PDS, if it does not."""
    if isinstance(method.memory, MemoryRule) and memory is None:
        return "it chooses what a memory keeps, and storage is unlimited without protocol.memory"
    if method.observe:
        return "it follows the score of each stream batch, and pds scores whole periods"
    if method.steps not in (0, 1):
        return "it sets the steps for each stream batch, and pds trains by epochs"
    return None


@checked
def pds(
    model: Model,
    method: Method,
    optimizer: optax.GradientTransformation,
    /,
    *,
    batch_size: Size = 32,
    schedule: Schedule | None = None,
    alpha: Share = 0.5,
    window: Size = 3,
    memory: Size | None = None,
    eviction: Eviction | None = None,
) -> PDS:
    """Learn from periods of partly labelled data (Zhai et al., 2023).

    >>> import numpy as np, ocljax, optax
    >>> x = np.random.default_rng(0).normal(size=(200, 3))
    >>> stream = ocljax.make_stream(x, x[:, 0] > 0, period=np.arange(200) // 50, classes=2)
    >>> int(pds(ocljax.mlp(2), ocljax.er_fifo(), optax.adam(1e-3)).length(stream))
    3

    Args:
        model: Such as `mlp(outputs)`.
        method: Such as `er()`.
        optimizer: Any Optax transformation.
        batch_size: The new rows in a step.
        schedule: Maps the share of a period's steps that are done to a factor on the rate.
        alpha: The share of each period's labels that is revealed.
        window: How many periods count as recent.
        memory: The most rows that are kept. They then take the place of the recent and the past
            periods' rows in every draw. By default storage is unlimited.
        eviction: What a full memory forgets, in place of the method's own choice.
    """
    if reason := refusal(method, memory):
        raise InputError(f"This method cannot run under pds: {reason}. Use the realtime protocol.")
    if eviction and memory is None:
        raise InputError("protocol.eviction needs a bounded memory. Set protocol.memory too.")
    trainer = Trainer(model, method, optimizer, batch_size, schedule)
    return PDS(trainer, alpha, window, memory, rule_for(method, eviction))
