"""Importance-weighted memory sampling (Csaba et al., 2024), for labels that arrive late."""

import jax
import jax.numpy as jnp

from ocljax.core.draws import Epoch, Sample
from ocljax.core.errors import InputError
from ocljax.core.learner import Learner, TrainState
from ocljax.core.method import Batches, Method, Updated
from ocljax.core.rows import Batch
from ocljax.core.settings import Epochs, Size, checked

_FLOOR = 1e-6  # Lets rows of the right label be drawn when none has a positive cosine.


def _unit(features: jax.Array) -> jax.Array:
    return features / jnp.maximum(jnp.linalg.norm(features, axis=1, keepdims=True), 1e-12)


@checked
def iwms(epochs: Epochs = 10, kr_size: Size = 20) -> Method:
    """ER that replaces late-labelled rows with stored ones like the newest, unlabelled rows.

    >>> list(iwms().draws)
    ['new', 'replay', 'newest', 'candidates']

    Args:
        epochs: Passes over each period's rows, under OCL-PDS.
        kr_size: Batches' worth of stored rows to choose from. The paper uses the whole memory.
    """

    def init(learner: Learner, state: TrainState) -> None:
        if learner.task.is_regression:
            raise InputError("IWMS matches classes, and a regression has none. Use er instead.")

    def payload(learner: Learner, state: TrainState, extra: None, batch: Batch) -> jax.Array:
        return _unit(learner.features(state.weights, batch))

    def update(
        learner: Learner, state: TrainState, extra: None, batches: Batches, key: jax.Array
    ) -> Updated:
        new, newest, stored = batches["new"], batches["newest"], batches["candidates"]
        outputs, features, _ = learner.model.with_features(
            state.weights, newest.x, newest.mask, None
        )
        agrees = learner.task.predict(outputs)[:, None] == stored.y
        agrees &= newest.mask[:, None] & stored.mask
        cosines = jnp.matmul(_unit(features), stored.payload.T, precision="highest")
        totals = jnp.where(agrees, jnp.maximum(cosines, _FLOOR), 0).cumsum(1)

        key, choice_key = jax.random.split(key)
        drawn = (1 - jax.random.uniform(choice_key, (len(totals), 1))) * totals[:, -1:]
        # If no candidate has the predicted class, keep the row from the `new` batch.
        late = len(stored.mask) + jnp.arange(len(new.mask))
        chosen = jnp.where(agrees.any(1), (agrees & (totals >= drawn)).argmax(1), late)
        batch = stored.join(new).take(chosen).join(batches["replay"])
        state, loss = learner.step(state, batch, key)
        return state, extra, {"loss": loss}

    draws = {
        "new": Epoch(),
        "replay": Sample("retention"),
        "newest": Sample("newest", replace=False),
        "candidates": Sample("retention", kr_size, replace=False),
    }
    return Method(init=init, update=update, payload=payload, draws=draws, epochs=epochs)
