"""OCL-PDS: score each period, reveal some of its labels, and learn from them."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from ocljax.core.errors import InputError
from ocljax.core.learner import Clock, Learner
from ocljax.core.memory import MemoryRule
from ocljax.core.method import Method
from ocljax.core.model import Model, Weights
from ocljax.core.pools import Pools
from ocljax.core.randomness import fold, seed_of
from ocljax.core.rows import Index, Scalar
from ocljax.core.settings import Share, Size, checked
from ocljax.core.stream import Stream
from ocljax.protocols.feedback import Feedback, reveal
from ocljax.protocols.labelling import Guesses, Labelling
from ocljax.protocols.learning import HEALTHY, Learning, Schedule, Trainer
from ocljax.protocols.loop import NO_LIMIT, stop_after
from ocljax.protocols.metrics import Scored
from ocljax.protocols.scoring import predict, scored

SCORING_BATCHES = 4
"""Scoring keeps no activations, so this many batches fit where one is trained."""


class PDSState(NamedTuple):
    """`period` is the next to be learned from, and `cursor` counts the steps taken in it."""

    period: jax.Array
    cursor: jax.Array
    learning: Learning
    guesses: Guesses | None
    feedback: Feedback
    seed: jax.Array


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
class PDS:
    """The protocol's pure functions. Make one with `pds`."""

    trainer: Trainer
    alpha: Scalar
    window: int

    def length(self, stream: Stream) -> int:
        """How many times to call `step`."""
        return stream.periods

    def init(self, key: jax.Array, stream: Stream, weights: Weights) -> PDSState:
        """The state before period 1, from the initial model's weights."""
        seed = seed_of(key)
        return PDSState(
            period=jnp.int32(1),
            cursor=jnp.int32(0),
            learning=self.trainer.init(stream, weights),
            guesses=self._labelling.init(stream, weights) if self._labelling else None,
            feedback=reveal_periods(stream, self.alpha, seed),
            seed=fold(seed, 1),
        )

    def step(self, state: PDSState, stream: Stream) -> tuple[PDSState, PeriodScores]:
        """Score the next period, then learn from it."""
        return self.advance(state, stream, NO_LIMIT), self.score(state, stream)

    def serve(self, state: PDSState) -> Weights:
        """The weights that predict now."""
        return self.trainer.serve(state.learning)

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
        predictions = predict(self.trainer.model, self.serve(state), stream, ids, batch_size)
        return PeriodScores(*(scored(stream, *pair) for pair in zip(ids, predictions, strict=True)))

    def advance(self, state: PDSState, stream: Stream, budget: Index) -> PDSState:
        """The second half of `step`, stopping after `budget` optimiser steps.

        The period moves on once its last step is taken. Where it is cut changes nothing.
        """
        learner = dataclasses.replace(
            self.trainer.learner(stream),
            clock=Clock(state.learning.updates, state.period - 1, stream.periods),
        )
        running = (state.period <= stream.periods) & (budget > 0)
        state = jax.lax.cond(
            running & (state.cursor == 0),
            lambda: self._begin(learner, state, stream),
            lambda: state,
        )
        start, stop = state.cursor, stop_after(state.cursor, running * budget)
        pools, seed = self.pools(state, stream), fold(state.seed, state.period)
        learning, guesses, labelling_steps = state.learning, state.guesses, jnp.int32(0)

        if self._labelling and guesses:
            guesses = self._labelling.run(
                learner, guesses, stream.store, pools, fold(seed, -2), (start, stop)
            )
            learning = learning.marked_unless(guesses.virtual.diverged_at == HEALTHY)
            labelling_steps = self._labelling.steps(pools)
            pools = {**pools, "new": (*pools["new"], guesses.span)}

        between = (start - labelling_steps, stop - labelling_steps)
        learning = self.trainer.run_epochs(learner, learning, stream.store, pools, seed, between)
        finished = running & (stop >= labelling_steps + self.trainer.steps(pools))
        return state._replace(
            period=state.period + finished,
            cursor=jnp.where(finished, 0, stop),
            learning=learning,
            guesses=guesses,
        )

    def pools(self, state: PDSState, stream: Stream) -> Pools:
        period, feedback = state.period, state.feedback
        return {
            "new": (feedback.revealed(period),),
            "unlabelled": (feedback.hidden(period),),
            "recent": (feedback.revealed(period - self.window, period),),
            "regression": (stream.regression.span(0),),
        }

    def _begin(self, learner: Learner, state: PDSState, stream: Stream) -> PDSState:
        learning, begin = state.learning, self.trainer.method.begin
        train = learner.start(learning.train.weights)
        extra = begin(learner, train, learning.extra) if begin else learning.extra
        return state._replace(
            learning=learning._replace(train=train, extra=extra),
            guesses=self._labelling.init(stream, train.weights) if self._labelling else None,
        )

    @property
    def _labelling(self) -> Labelling | None:
        labeller = self.trainer.method.labeller
        return Labelling(labeller, self.trainer) if labeller else None


def reveal_periods(stream: Stream, alpha: Scalar, seed: jax.Array) -> Feedback:
    """All of period 0's labels, and the share α of each later period's."""
    shares = jnp.full(stream.train.count, alpha, jnp.float32).at[0].set(1)
    return reveal(stream.train, stream.store.known, shares, fold(seed, 0))


def refusal(method: Method) -> str | None:
    """Why `method` makes no sense under OCL-PDS, if it does not."""
    if isinstance(method.memory, MemoryRule):
        return "it chooses what a bounded memory keeps, and under pds storage is unlimited"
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
) -> PDS:
    """Learn from periods of partly labelled data (Zhai et al., 2023).

    Args:
        schedule: Maps the share of a period's steps that are done to a factor on the rate.
        alpha: The share of each period's labels that is revealed.
        window: How many periods count as recent.
    """
    if reason := refusal(method):
        raise InputError(f"This method cannot run under pds: {reason}. Use the realtime protocol.")
    return PDS(Trainer(model, method, optimizer, batch_size, schedule), alpha, window)
