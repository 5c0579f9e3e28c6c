"""The i.i.d. offline oracle. It reads labels that no learner could have."""

import itertools
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from pydantic import Field

from ocljax.core.method import Method
from ocljax.core.model import Model, Weights
from ocljax.core.pools import Pool, Pools, Span, locate
from ocljax.core.randomness import fold, shuffled
from ocljax.core.rows import PADDING, Array, Batch, Index, Scalar, ceil_div, put
from ocljax.core.settings import Share
from ocljax.core.stream import Stream
from ocljax.protocols.epochs import EpochChunk, phase_length, plan_epochs, run_epochs
from ocljax.protocols.loop import Steps, planned, run_steps, step_numbers
from ocljax.protocols.metrics import Scored
from ocljax.protocols.pds.protocol import reveal_periods
from ocljax.protocols.pds.recorder import PDSRecorder
from ocljax.protocols.protocol import Position, Prepared, Protocol, report
from ocljax.protocols.recorder import Log, Recorder, Report, Scoring
from ocljax.protocols.scoring import SCORING_BATCHES, blank_predictions, predict_batch
from ocljax.protocols.trainer import Schedule, Trainer, TrainerState


class OracleState(NamedTuple):
    """`predictions` are for the current period. Only the blind baseline uses `feedback`."""

    period: jax.Array
    fold: jax.Array
    cursor: jax.Array
    learning: TrainerState
    untrained: Weights
    predictions: jax.Array
    everything: Any = None
    feedback: Any = None
    seed: Array = None


class FoldChunk(NamedTuple):
    """Planned training steps for one fold's model, then batches for that model to predict.

    Attributes:
        scoring: Each batch, with its rows' places in `ids`.
        ids: The period's rows in the order in which the folds take them, and then padding.
    """

    begins: Array
    epochs: EpochChunk
    scoring: Steps
    ids: Array
    after: Position


@dataclass(frozen=True)
class Oracle(Protocol):
    """Scores each period with new models that were trained on its own distribution.

    A stream with spare rows trains one model a period on them. Any other is cross-fitted: each
    fold of a period is scored by a model trained on the other folds and on all earlier periods.
    Every model starts from untrained weights.
    """

    folds: int
    alpha: Scalar

    def prepare(self, seed: Array, stream: Stream) -> Prepared:
        everything, feedback = (reveal_periods(stream, alpha, seed) for alpha in (1.0, self.alpha))
        return {"everything": everything, "feedback": feedback, "seed": seed}

    def start(self, stream: Stream, weights: Weights, seed: Array) -> OracleState:
        return OracleState(
            period=jnp.int32(1),
            fold=jnp.int32(0),
            cursor=jnp.int32(0),
            learning=self.trainer.init(stream, weights),
            untrained=weights,
            predictions=blank_predictions(
                stream, (stream.extent.longest_period,), self.trainer.keeps_outputs, weights
            ),
        )

    def plan(
        self, position: Position, prepared: Prepared, stream: Stream, budget: Index, room: int
    ) -> FoldChunk:
        """Plan the next chunk in NumPy only: the oracle is run by the runner and never traced."""
        period, number, cursor = (position[name] for name in ("period", "fold", "cursor"))
        pools, scored = self._fold(prepared, stream, period, number)
        seed, between = fold(fold(prepared["seed"], period), number), (cursor, cursor + budget)
        epochs = plan_epochs(self.trainer, stream.store, pools, seed, between, room)

        size, trained = SCORING_BATCHES * self.trainer.batch_size, phase_length(self.trainer, pools)
        batches = ceil_div(scored.size, size)
        start, stop = np.clip(np.array(between) - trained, 0, batches)
        positions = step_numbers(start, stop - start, room)[:, None] * size + np.arange(size)
        each = locate(stream.store, (scored,), positions), scored.indices(positions)

        ends = (between[1] >= trained + batches) & (budget > 0)
        periods_done, next_fold = divmod(number + ends, self._folds(stream))
        after = {"period": period + periods_done, "fold": next_fold, "cursor": between[1] * ~ends}
        after = {name: np.int32(count) for name, count in after.items()}
        return FoldChunk(cursor == 0, epochs, planned(each, stop - start, room), scored.ids, after)

    def run_chunk(
        self, state: OracleState, stream: Stream, chunk: FoldChunk
    ) -> tuple[OracleState, Report]:
        trainer, learner = self.trainer, self.trainer.learner(stream)
        learning = jax.lax.cond(
            chunk.begins,
            lambda: state.learning._replace(train=learner.start(state.untrained)),
            lambda: state.learning,
        )
        learning = run_epochs(trainer, learner, learning, stream.store, chunk.epochs)

        def predict(predictions: jax.Array, step: tuple[Batch, Array]) -> tuple[jax.Array, None]:
            (rows, places), weights = step, learning.train.weights
            found = predict_batch(trainer.model, weights, stream, rows.x, trainer.keeps_outputs)
            return put(predictions, places, found), None

        predictions, _ = run_steps(predict, state.predictions, chunk.scoring)
        state = state._replace(learning=learning, predictions=predictions)
        return state._replace(**chunk.after), report(learning, ids=chunk.ids, predicted=predictions)

    def updates(self, stream: Stream) -> int:
        prepared = self.prepare(np.uint32(0), stream)
        folds = itertools.product(range(1, stream.periods + 1), range(self._folds(stream)))
        pools = (self._fold(prepared, stream, *place)[0] for place in folds)
        return sum(int(phase_length(self.trainer, each)) for each in pools)

    def recorder(self, stream: Stream, scoring: Scoring) -> Recorder:
        return OracleRecorder(stream, scoring, window=0, trains=True)

    def rows_a_step(self, stream: Stream) -> int:
        return (1 + SCORING_BATCHES) * self.trainer.batch_size

    def _folds(self, stream: Stream) -> int:
        return self.folds if stream.spare is None else 1

    def _fold(
        self, prepared: Prepared, stream: Stream, period: Index, number: Index
    ) -> tuple[Pools, Span]:
        """The rows that this fold's model is trained on, and those that it predicts."""
        rows = prepared["everything"].revealed(period)
        ids = np.full(stream.extent.longest_period, PADDING, np.int32)
        order = shuffled(fold(prepared["seed"], -1 - period), np.arange(rows.size), rows.size)
        ids[: rows.size] = rows.at(order)
        first, last = (rows.size * k // self._folds(stream) for k in (number, number + 1))
        past = (prepared["everything"].revealed(0, period), stream.regression.span(0))
        trained: Pool = (*past, Span(ids, 0, first), Span(ids, last, rows.size - last))
        if stream.spare is not None:
            trained = (stream.spare.span(period),)
        return {"new": trained}, Span(ids, first, last - first)


class OracleRecorder(PDSRecorder):
    """Scores each period after it ends, from the predictions that its folds' models made."""

    def rows_to_score(self, log: Log) -> np.ndarray | None:
        return None

    def record_chunk(self, log: Log, report: Report, seconds: float) -> None:
        super().record_chunk(log, report, seconds)
        if log["position"][0] > log["scored"][0]:
            # The rows come in each run's own order, with padding last.
            rows = self.stream.train.rows(int(log["position"][0]))
            predicted = np.zeros_like(report["predicted"][:, : len(rows)])
            order = np.argsort(rows)
            for own, ids, values in zip(predicted, report["ids"], report["predicted"], strict=True):
                own[order[np.searchsorted(rows, ids[ids >= 0], sorter=order)]] = values[ids >= 0]
            self.record_online(log, self.in_own_units(predicted))
            log["scored"] += 1

    def online(self, log: Log) -> Scored:
        rows = super().online(log)
        return rows.take(rows.mask)  # The oracle predicts only the rows that have a target.

    def explain_gaps(self, log: Log) -> list[str]:
        return ["This is an oracle: it trains on labels that no learner could have had yet."]


def iid_offline(
    model: Model,
    method: Method,
    optimizer: optax.GradientTransformation,
    /,
    *,
    batch_size: int,
    schedule: Schedule | None,
    alpha: Share,
    folds: Annotated[int, Field(ge=2, le=100)] = 3,
) -> Oracle:
    """An oracle, not a learner: fresh models trained on each period's own distribution."""
    return Oracle(Trainer(model, method, optimizer, batch_size, schedule), folds, alpha)
