"""The initial model f₀: ERM on period 0 and the training regression set."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ocljax.core.loops import while_loop
from ocljax.core.losses import read_class_weight
from ocljax.core.method import Method
from ocljax.core.model import Model, Weights
from ocljax.core.pools import Pools
from ocljax.core.randomness import fold, seed_of
from ocljax.core.rows import Array, Index
from ocljax.core.settings import Epochs, Size, checked
from ocljax.core.stream import Stream
from ocljax.methods.erm import nbo
from ocljax.protocols.epochs import EpochChunk, most_chunks, phase_length, plan_epochs, run_epochs
from ocljax.protocols.protocol import TRACED_ROOM, Position, Prepared, Protocol, report
from ocljax.protocols.recorder import Log, Recorder, Report, Scoring
from ocljax.protocols.trainer import Schedule, Trainer, TrainerState

_INITIAL_LANE = 2


class InitialState(NamedTuple):
    learning: TrainerState
    cursor: jax.Array
    seed: Array = None


class InitialChunk(NamedTuple):
    epochs: EpochChunk
    length: Array
    after: Position


def _pools(stream: Stream) -> Pools:
    return {"new": (stream.train.span(0), stream.regression.span(0))}


@dataclass(frozen=True)
class InitialTraining(Protocol):
    """`fit` in chunks, so that the runner can report progress or save between them."""

    def prepare(self, seed: Array, stream: Stream) -> Prepared:
        return {"seed": fold(seed, _INITIAL_LANE)}

    def start(self, stream: Stream, weights: Weights, seed: Array) -> InitialState:
        return InitialState(self.trainer.init(stream, weights), jnp.int32(0))

    def plan(
        self, position: Position, prepared: Prepared, stream: Stream, budget: Index, room: int
    ) -> InitialChunk:
        pools, start = _pools(stream), position["cursor"]
        between = start, start + budget
        epochs = plan_epochs(self.trainer, stream.store, pools, prepared["seed"], between, room)
        after = {"cursor": start + epochs.updates.size}
        return InitialChunk(epochs, phase_length(self.trainer, pools), after)

    def run_chunk(
        self, state: InitialState, stream: Stream, chunk: InitialChunk
    ) -> tuple[InitialState, Report]:
        learner = self.trainer.learner(stream)
        learning = run_epochs(self.trainer, learner, state.learning, stream.store, chunk.epochs)
        state = state._replace(learning=learning, cursor=chunk.after["cursor"])
        return state, report(learning, steps=chunk.length)

    def updates(self, stream: Stream) -> int:
        return int(phase_length(self.trainer, _pools(stream)))

    def recorder(self, stream: Stream, scoring: Scoring) -> Recorder:
        return InitialRecorder(stream, scoring)


class InitialRecorder(Recorder):
    """Logs initial training, with the position in steps. Runs of unequal epochs end together."""

    def new_log(self, runs: int) -> Log:
        return super().new_log(runs) | {"steps": np.ones(runs, np.int64)}

    def progress(self, log: Log) -> tuple[int, int]:
        return int(log["position"].max()), int(log["steps"].max())

    def has_reached(self, log: Log, share: float) -> bool:
        return bool((log["position"] >= log["steps"]).all())

    def moment(self, log: Log) -> tuple[int, ...]:
        return ()

    def record_chunk(self, log: Log, report: Report, seconds: float) -> None:
        super().record_chunk(log, report, seconds)
        log["position"][:], log["steps"][:] = report["updates"], report["steps"]


def initial_training(
    model: Model,
    method: Method,
    optimizer: optax.GradientTransformation,
    /,
    *,
    batch_size: int,
    schedule: Schedule | None,
) -> InitialTraining:
    return InitialTraining(Trainer(model, method, optimizer, batch_size, schedule))


@checked
def fit(
    key: jax.Array,
    stream: Stream,
    model: Model,
    optimizer: optax.GradientTransformation,
    /,
    *,
    epochs: Epochs = 30,
    batch_size: Size = 32,
    schedule: Schedule | None = None,
    loss: Any = None,
    class_weight: Any = None,
) -> Weights:
    """Initialise `model` and train it on period 0 and the training regression set.

    >>> import numpy as np, ocljax, optax
    >>> x = np.random.default_rng(0).normal(size=(200, 3))
    >>> stream = ocljax.make_stream(x, x[:, 0] > 0, period=np.arange(200) // 50, classes=2)
    >>> weights = fit(jax.random.key(0), stream, ocljax.linear(2), optax.adam(0.1), epochs=2)
    >>> isinstance(weights, ocljax.Weights)
    True

    Args:
        key: A JAX random key.
        stream: From `make_stream`.
        model: Such as `mlp(outputs)`.
        optimizer: Any Optax transformation.
        epochs: Passes over those rows.
        batch_size: The rows in a step.
        schedule: Maps the share of the steps that are done to a factor on the rate.
        loss: As for `pds`.
        class_weight: As for `pds`.
    """
    objective = {"loss": loss, "class_weight": read_class_weight(class_weight)}
    trainer = Trainer(model, nbo(epochs), optimizer, batch_size, schedule, **objective)
    return trained_on(InitialTraining(trainer), key, stream, model.start(key, stream.example()))


def trained_on(
    training: InitialTraining, key: jax.Array, stream: Stream, weights: Weights
) -> Weights:
    """Train `weights` on the initial rows in one compiled call, and return the result."""
    trainer = training.trainer

    @jax.jit
    def train(key: jax.Array, stream: Stream, weights: Weights) -> Weights:
        def next_chunk(state: InitialState) -> InitialState:
            chunk = training.plan_traced(state, stream, TRACED_ROOM, TRACED_ROOM)
            return training.run_chunk(state, stream, chunk)[0]

        length, seed = phase_length(trainer, _pools(stream)), seed_of(key)
        state = training.start(stream, weights, seed)._replace(**training.prepare(seed, stream))
        most = most_chunks([trainer], {"new": stream.extent.initial})
        state = while_loop(lambda state: state.cursor < length, next_chunk, state, most)
        return state.learning.train.weights

    return train(key, stream, weights)
