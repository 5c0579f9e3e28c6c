"""The initial model f₀: ERM on period 0 and the training regression set."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from ocljax.core.model import Model, Weights
from ocljax.core.pools import Pools
from ocljax.core.randomness import fold, seed_of
from ocljax.core.rows import Index
from ocljax.core.settings import Epochs, Size, checked
from ocljax.core.stream import Stream
from ocljax.methods.erm import nbo
from ocljax.protocols.learning import Learning, Schedule, Trainer
from ocljax.protocols.loop import NO_LIMIT, stop_after

_INITIAL_LANE = 2


class InitialState(NamedTuple):
    learning: Learning
    seed: jax.Array
    cursor: jax.Array
    steps: jax.Array


def _pools(stream: Stream) -> Pools:
    return {"new": (stream.train.span(0), stream.regression.span(0))}


@dataclass(frozen=True)
class InitialTraining:
    """`fit` in pieces, for a host that reports progress or saves between them."""

    trainer: Trainer

    def init(self, key: jax.Array, stream: Stream, weights: Weights) -> InitialState:
        learning = self.trainer.init(stream, weights)
        seed = fold(seed_of(key), _INITIAL_LANE)
        return InitialState(learning, seed, jnp.int32(0), self.trainer.steps(_pools(stream)))

    def advance(self, state: InitialState, stream: Stream, budget: Index) -> InitialState:
        """Take up to `budget` more steps."""
        stop = jnp.minimum(stop_after(state.cursor, budget), state.steps)
        learning = self.trainer.run_epochs(
            self.trainer.learner(stream),
            state.learning,
            stream.store,
            _pools(stream),
            state.seed,
            (state.cursor, stop),
        )
        return state._replace(learning=learning, cursor=stop)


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
) -> Weights:
    """Initialise `model` and train it on period 0 and the training regression set."""
    training = InitialTraining(Trainer(model, nbo(epochs), optimizer, batch_size, schedule))

    @jax.jit
    def train(key: jax.Array, stream: Stream, weights: Weights) -> Weights:
        state = training.init(key, stream, weights)
        return training.advance(state, stream, NO_LIMIT).learning.train.weights

    return train(key, stream, model.start(key, stream.example()))
