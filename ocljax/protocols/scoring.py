"""Predicting rows by id, in eval mode."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from ocljax.core.model import Model, Weights
from ocljax.core.rows import PADDING, Array, Index, ceil_div, lookup
from ocljax.core.stream import Stream
from ocljax.protocols.loop import Steps, run_steps
from ocljax.protocols.metrics import Scored

Tree = TypeVar("Tree")

SCORING_BATCHES = 4
"""Scoring keeps no activations, so this many batches fit where one is trained."""

UNREAD = np.full((), np.finfo(np.float32).min)
"""The output for a row that turned out to be damaged. NaN would mean that the run diverged."""


def blank_predictions(stream: Stream, shape: tuple[int, ...], keeps_outputs: bool) -> jax.Array:
    if keeps_outputs:
        return jnp.zeros((*shape, stream.task.outputs), jnp.float32)
    return jnp.zeros(shape, stream.store.y.dtype)


def as_prediction(stream: Stream, outputs: jax.Array, keeps_outputs: bool) -> jax.Array:
    return outputs.astype(jnp.float32) if keeps_outputs else stream.task.predict(outputs)


def predict_batch(
    model: Model, weights: Weights, stream: Stream, ids: jax.Array, keeps_outputs: bool
) -> jax.Array:
    batch = stream.store.inputs(ids)
    outputs = model.apply(weights, batch.x, batch.mask, None)[0]
    predicted = as_prediction(stream, outputs, keeps_outputs)
    if not stream.store.skips:
        return predicted
    mark = UNREAD if predicted.dtype.kind == "f" else PADDING
    return jnp.where(batch.mask | (ids < 0), predicted.T, mark).T


def predict_batches(
    model: Model,
    weights: Weights,
    stream: Stream,
    ids: jax.Array,
    count: Index,
    keeps_outputs: bool = False,
) -> jax.Array:
    """Predictions for the first `count` of the batches in `ids`, shaped `[batches, rows]`."""

    def step(_: None, ids: jax.Array) -> tuple[None, jax.Array]:
        return None, predict_batch(model, weights, stream, ids, keeps_outputs)

    blank = blank_predictions(stream, ids.shape[1:], keeps_outputs)
    return run_steps(step, None, Steps(ids, count), blank=blank)[1]


def predict(model: Model, weights: Weights, stream: Stream, ids: Tree, batch_size: int) -> Tree:
    """Predictions for a pytree of id arrays, in one loop that spends nothing on their padding."""
    flat, unravel = ravel_pytree(ids)
    real = flat >= 0
    places = jnp.where(real, jnp.cumsum(real) - 1, PADDING)
    size = max(1, ceil_div(len(flat), batch_size)) * batch_size
    packed = jnp.full(size, PADDING).at[places].set(flat, mode="drop", wrap_negative_indices=False)
    batches = packed.reshape(-1, batch_size), ceil_div(real.sum(), batch_size)
    predictions = predict_batches(model, weights, stream, *batches).ravel()
    return jax.tree.map(lambda at: lookup(predictions, at), unravel(places))


def in_own_units(stream: Stream, values: Array) -> Array:
    """Class numbers as they are, and standardised targets as they were given."""
    if not stream.task.is_regression:
        return values
    return values * stream.target_scale + stream.target_mean


def scored(stream: Stream, ids: jax.Array, predictions: jax.Array) -> Scored:
    """Put the truth beside the predictions for `ids`."""
    predicted, actual = (
        in_own_units(stream, v) for v in (predictions, lookup(stream.store.y, ids))
    )
    return Scored(ids, predicted, actual, lookup(stream.store.known, ids), stream.task)
