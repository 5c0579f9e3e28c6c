"""ER with an asymmetric cross-entropy (Caccia et al., 2022)."""

import jax
import jax.numpy as jnp

from ocljax.core.errors import InputError
from ocljax.core.learner import Learner, TrainState
from ocljax.core.method import Batches, GivesOutputs, Method, UpdatedWithOutputs
from ocljax.core.settings import Epochs, checked
from ocljax.methods.er import NEW_AND_REPLAY


@checked
def er_ace(epochs: Epochs = 10) -> Method:
    """ER whose loss on new rows masks out earlier classes that are absent from their batch.

    >>> list(er_ace().draws)
    ['new', 'replay']

    Args:
        epochs: Passes over each period's rows, under OCL-PDS.
    """

    def init(learner: Learner, state: TrainState) -> jax.Array:
        if learner.task.is_regression:
            raise InputError("ER-ACE masks classes, and a regression has none. Use er instead.")
        return learner.initial_classes

    @GivesOutputs
    def update(
        learner: Learner, state: TrainState, seen: jax.Array, batches: Batches, key: jax.Array
    ) -> UpdatedWithOutputs:
        new, replay = batches["new"], batches["replay"]
        present = learner.task.classes_in(new)

        def asymmetric_loss(outputs: jax.Array) -> jax.Array:
            on_new, on_replay = jnp.split(outputs, [len(new.mask)])
            on_new = jnp.where(seen & ~present, jnp.finfo(on_new.dtype).min, on_new)
            return new.mean(learner.task.loss(on_new, new.y)) + replay.mean(
                learner.task.loss(on_replay, replay.y)
            )

        batch = new.join(replay)
        state, loss, outputs = learner.step_with_outputs(state, batch, key, loss=asymmetric_loss)
        return state, seen | present, {"loss": loss}, outputs[: len(new.mask)]

    return Method(init=init, update=update, draws=NEW_AND_REPLAY, epochs=epochs)
