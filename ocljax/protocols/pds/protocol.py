"""OCL-PDS: score each period, reveal some of its labels, and learn from them."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ocljax.core.errors import InputError
from ocljax.core.learner import Clock, Learner
from ocljax.core.memory import MemoryRule
from ocljax.core.method import Method
from ocljax.core.model import Model, Weights
from ocljax.core.pools import Pools, Span
from ocljax.core.randomness import fold
from ocljax.core.rows import Array, Index, PyTree, Scalar, ceil_div, namespace
from ocljax.core.settings import Share, Size, checked
from ocljax.core.stream import Stream
from ocljax.core.trees import narrowed
from ocljax.protocols.feedback import Feedback, reveal, share_of
from ocljax.protocols.learning import HEALTHY, Learning, Schedule, Trainer
from ocljax.protocols.loop import NO_LIMIT, stop_after
from ocljax.protocols.memory import Memory, rule_for
from ocljax.protocols.metrics import Scored
from ocljax.protocols.pds.labelling import Guesses, Labelling
from ocljax.protocols.pds.recorder import PDSRecorder
from ocljax.protocols.pds.remembering import Remembering
from ocljax.protocols.protocol import Protocol, report
from ocljax.protocols.recorder import Recorder, Report, Scoring
from ocljax.protocols.scoring import SCORING_BATCHES, predict, scored


class PDSState(NamedTuple):
    """`period` is the next to be learned from, and `cursor` counts the steps taken in it."""

    period: jax.Array
    cursor: jax.Array
    learning: Learning
    guesses: Guesses | None
    feedback: Any = None
    seed: Array = None
    memory: Memory | None = None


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
    rule: MemoryRule

    def length(self, stream: Stream) -> int:
        """How many times to call `step`."""
        return stream.periods

    def prepare(self, seed: Array, stream: Stream) -> dict[str, PyTree]:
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
        learner = dataclasses.replace(
            self.trainer.learner(stream),
            clock=Clock(state.learning.updates, state.period - 1, stream.length.periods),
        )
        running = (state.period <= stream.length.periods) & (budget > 0)
        learning, guesses = jax.lax.cond(
            running & (state.cursor == 0),
            lambda: self._begin(learner, state.learning, stream),
            lambda: (state.learning, state.guesses),
        )
        start, stop = state.cursor, stop_after(state.cursor, running * budget)
        pools, seed = self.pools(state, stream), fold(state.seed, state.period)
        labelling_steps, memory = jnp.int32(0), state.memory

        def remember(memory: Memory, when: jax.Array, period: Index, *more: Span) -> Memory:
            assert self._remembering
            rows = (state.feedback.revealed(period), *more)
            rows = tuple(dataclasses.replace(span, size=span.size * when) for span in rows)
            given = (self.pools(state, stream), fold(fold(state.seed, period), -3))
            return self._remembering.remember(
                learner, learning, memory, stream.store, *given, *rows
            )

        if self._remembering and memory:
            # Period 0 enters here and not in `start`, which has no seed.
            is_first = running & (start == 0) & (memory.offered == 0)
            memory = remember(memory, is_first, 0, stream.regression.span(0))
            pools = self._remembering.over(pools, memory)

        if self._labelling and guesses:
            guesses = self._labelling.run(
                learner, guesses, stream.store, pools, fold(seed, -2), (start, stop)
            )
            learning = learning.marked_unless(guesses.virtual.diverged_at == HEALTHY)
            labelling_steps = self._labelling.steps(pools)
            pools = {**pools, "new": (*pools["new"], guesses.span)}

        between = (start - labelling_steps, stop - labelling_steps)
        learning = self.trainer.run_epochs(
            learner, learning, stream.store, pools, seed, between, memory
        )
        finished = running & (stop >= labelling_steps + self.trainer.steps(pools))
        return state._replace(
            period=state.period + finished,
            cursor=jnp.where(finished, 0, stop),
            learning=learning,
            guesses=guesses,
            memory=memory and remember(memory, finished, state.period),
        )

    def run_chunk(
        self, state: PDSState, stream: Stream, position: Index, budget: Index
    ) -> tuple[PDSState, Report]:
        # A run that has finished the period waits for the others.
        state = self.advance(state, stream, jnp.where(state.period == position + 1, budget, 0))
        return state, report(state.learning, period=state.period)

    def updates(self, stream: Stream) -> int:
        method, sizes = self.trainer.method, np.diff(stream.train.offsets)
        known = targets_by_period(stream)
        revealed = np.append(known[0], share_of(known[1:], self.alpha))
        before, periods = np.append(0, revealed.cumsum()), np.arange(len(sizes))
        pools = {
            "new": sizes if method.labeller else revealed,
            "unlabelled": sizes - revealed,
            "recent": before[periods] - before[np.maximum(periods - self.window, 0)],
            "past": before[periods],
            "regression": np.full(len(sizes), len(stream.regression.rows(0))),
            "newest": sizes,
            "pending": 0 * sizes,
        }
        if self.capacity is not None:
            pools["recent"] = pools["past"] = np.minimum(pools["past"], self.capacity)
        rows = np.sum([pools["new" if method.epoch.balanced else p] for p in method.epoch.parts], 0)
        batches = (ceil_div(count[1:], self.trainer.batch_size) for count in (rows, pools["new"]))
        return int(method.epochs * method.epoch.cut(*batches).sum())

    def recorder(self, stream: Stream, scoring: Scoring) -> Recorder:
        return PDSRecorder(stream, scoring, self.window, self.trainer.method.steps > 0)

    def position(self, state: PDSState) -> jax.Array:
        return state.period - 1

    def pools(self, state: PDSState, stream: Stream) -> Pools:
        period, feedback = state.period, state.feedback
        pools = {
            "new": (feedback.revealed(period),),
            "unlabelled": (feedback.hidden(period),),
            "recent": (feedback.revealed(period - self.window, period),),
            "regression": (stream.regression.span(0),),
        }
        if "past" in self.trainer.method.pools:
            pools["past"] = (feedback.revealed(0, period),)
        if "newest" in self.trainer.method.pools:
            pools["newest"] = (stream.train.span(period, hidden=True),)
        return pools | {"pending": (Span(feedback.ids, 0, 0),)}

    def _begin(
        self, learner: Learner, learning: Learning, stream: Stream
    ) -> tuple[Learning, Guesses | None]:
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


def targets_by_period(stream: Stream) -> np.ndarray:
    return np.diff(
        np.append(0, stream.store.known[stream.train.ids].cumsum())[stream.train.offsets]
    )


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
    eviction: Literal["fifo", "reservoir"] | None = None,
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
