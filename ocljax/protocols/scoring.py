"""Predicting rows by id, in eval mode."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from ocljax.core.model import Model, Weights
from ocljax.core.rows import PADDING, ceil_div, lookup
from ocljax.core.stream import Stream
from ocljax.protocols.loop import AHEAD
from ocljax.protocols.metrics import Scored

Tree = TypeVar("Tree")


def predict_batch(model: Model, weights: Weights, stream: Stream, ids: jax.Array) -> jax.Array:
    batch = stream.store.inputs(ids)
    return stream.task.predict(model.apply(weights, batch.x, batch.mask, None)[0])


def predict(model: Model, weights: Weights, stream: Stream, ids: Tree, batch_size: int) -> Tree:
    """Predictions for a pytree of id arrays, in one loop that spends nothing on their padding."""
    flat, unravel = ravel_pytree(ids)
    real = flat >= 0
    places = jnp.where(real, jnp.cumsum(real) - 1, PADDING)
    size = max(1, ceil_div(len(flat), batch_size)) * batch_size
    packed = jnp.full(size, PADDING).at[places].set(flat, mode="drop", wrap_negative_indices=False)
    packed = packed.reshape(-1, batch_size)

    def fill(i: jax.Array, predictions: jax.Array) -> jax.Array:
        stream.store.announce(lookup(packed, i + AHEAD, PADDING))
        return predictions.at[i].set(predict_batch(model, weights, stream, packed[i]))

    empty = jnp.zeros(packed.shape, stream.store.y.dtype)
    predictions = jax.lax.fori_loop(0, ceil_div(real.sum(), batch_size), fill, empty)
    return jax.tree.map(lambda at: lookup(predictions.ravel(), at), unravel(places))


def scored(stream: Stream, ids: jax.Array, predictions: jax.Array) -> Scored:
    """Put the truth beside the predictions for `ids`."""
    actual = lookup(stream.store.y, ids)
    if stream.task.is_regression:
        predictions = predictions * stream.target_scale + stream.target_mean
        actual = actual * stream.target_scale + stream.target_mean
    return Scored(ids, predictions, actual, lookup(stream.store.known, ids), stream.task)
