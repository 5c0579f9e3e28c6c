"""The i.i.d. offline oracle. It reads labels that no learner could have."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ocljax.core.model import Weights
from ocljax.core.pools import Pools, Span
from ocljax.core.randomness import fold, seed_of, shuffled
from ocljax.core.rows import PADDING, Index, Scalar
from ocljax.core.stream import Stream
from ocljax.protocols.feedback import Feedback
from ocljax.protocols.learning import Learning, Trainer
from ocljax.protocols.loop import NO_LIMIT, stop_after
from ocljax.protocols.metrics import Scored
from ocljax.protocols.pds import SCORING_BATCHES, PeriodScores, reveal_periods
from ocljax.protocols.scoring import predict, scored


class OracleState(NamedTuple):
    """`predictions` are for the period in hand. `feedback` serves only the blind baseline."""

    period: jax.Array
    fold: jax.Array
    cursor: jax.Array
    learning: Learning
    untrained: Weights
    predictions: jax.Array
    everything: Feedback
    feedback: Feedback
    seed: jax.Array


@dataclass(frozen=True)
class IIDOffline:
    """Scores each period with new models that were trained on its own distribution.

    A stream with spare rows trains one model a period on them. Any other is cross-fitted: each
    fold of a period is scored by a model trained on the other folds and on all earlier periods.

    It has the functions of `PDS`, but `init` takes untrained weights, and `score` comes after
    `advance` has finished the period.
    """

    trainer: Trainer
    folds: int
    alpha: Scalar

    def length(self, stream: Stream) -> int:
        return stream.periods

    def init(self, key: jax.Array, stream: Stream, weights: Weights) -> OracleState:
        seed = seed_of(key)
        return OracleState(
            period=jnp.int32(1),
            fold=jnp.int32(0),
            cursor=jnp.int32(0),
            learning=self.trainer.init(stream, weights),
            untrained=weights,
            predictions=jnp.zeros(stream.extent.longest_period, stream.store.y.dtype),
            everything=reveal_periods(stream, 1.0, seed),
            feedback=reveal_periods(stream, self.alpha, seed),
            seed=seed,
        )

    def step(self, state: OracleState, stream: Stream) -> tuple[OracleState, PeriodScores]:
        for_each_fold = (0, self._folds(stream), lambda _, s: self.advance(s, stream, NO_LIMIT))
        state = jax.lax.fori_loop(*for_each_fold, state)
        return state, self.score(state, stream)

    def serve(self, state: OracleState) -> Weights:
        return self.trainer.serve(state.learning)

    def score(self, state: OracleState, stream: Stream) -> PeriodScores:
        online = scored(stream, self._shuffled_ids(state, state.period - 1), state.predictions)

        def nothing(*shape: int) -> Scored:
            return scored(stream, jnp.full(shape, PADDING), jnp.zeros(shape, stream.store.y.dtype))

        return PeriodScores(online, nothing(1, 0), nothing(0))

    def advance(self, state: OracleState, stream: Stream, budget: Index) -> OracleState:
        """Up to `budget` steps on the current fold's model, which predicts once it is trained."""
        learner = self.trainer.learner(stream)
        learning = jax.lax.cond(
            state.cursor == 0,
            lambda: state.learning._replace(train=learner.start(state.untrained)),
            lambda: state.learning,
        )
        ids = self._shuffled_ids(state, state.period)
        size = state.everything.revealed(state.period).size
        first, last = (size * k // self._folds(stream) for k in (state.fold, state.fold + 1))
        past = (state.everything.revealed(0, state.period), stream.regression.span(0))
        pools: Pools = {"new": (*past, Span(ids, 0, first), Span(ids, last, size - last))}
        if stream.spare is not None:
            pools = {"new": (stream.spare.span(state.period),)}

        stop = stop_after(state.cursor, budget)
        seed = fold(fold(state.seed, state.period), state.fold)
        between = (state.cursor, stop)
        learning = self.trainer.run_epochs(learner, learning, stream.store, pools, seed, between)
        trained = (stop >= self.trainer.steps(pools)) & (budget > 0)

        places = jnp.arange(len(ids))
        due = trained & (places >= first) & (places < last)
        predictions = predict(
            self.trainer.model,
            learning.train.weights,
            stream,
            jnp.where(due, ids, PADDING),
            SCORING_BATCHES * self.trainer.batch_size,
        )
        periods_done, next_fold = jnp.divmod(state.fold + trained, self._folds(stream))
        return state._replace(
            period=state.period + periods_done,
            fold=next_fold,
            cursor=jnp.where(trained, 0, stop),
            learning=learning,
            predictions=jnp.where(due, predictions, state.predictions),
        )

    def _folds(self, stream: Stream) -> int:
        return self.folds if stream.spare is None else 1

    def _shuffled_ids(self, state: OracleState, period: jax.Array) -> jax.Array:
        rows, places = state.everything.revealed(period), jnp.arange(len(state.predictions))
        order = shuffled(fold(state.seed, -1 - period), places, rows.size)
        return jnp.where(places < rows.size, rows.at(order), PADDING)
