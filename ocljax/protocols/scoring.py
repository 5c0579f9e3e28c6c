"""Predicting rows by id, in eval mode."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from ocljax.core.model import Model, Weights
from ocljax.core.rows import PADDING, Array, Index, ceil_div, lookup, namespace
from ocljax.core.stream import Stream
from ocljax.core.task import Task
from ocljax.protocols.loop import Steps, run_steps
from ocljax.protocols.metrics import Scored

Tree = TypeVar("Tree")

SCORING_BATCHES = 4
"""Scoring stores no activations, so this many batches fit in one training batch's memory."""

UNREAD = np.full((), np.finfo(np.float32).min)
"""The output for a row that turned out to be damaged. NaN would mean that the run diverged."""


def blank_predictions(
    stream: Stream, shape: tuple[int, ...], keeps_outputs: bool, weights: Weights
) -> jax.Array:
    if keeps_outputs:
        return jnp.zeros((*shape, stream.task.outputs), _precision(weights))
    return jnp.zeros(shape, stream.store.y.dtype)


def as_prediction(
    stream: Stream, outputs: jax.Array, keeps_outputs: bool, weights: Weights
) -> jax.Array:
    return outputs.astype(_precision(weights)) if keeps_outputs else stream.task.predict(outputs)


def _precision(weights: Weights) -> Any:
    """float32, unless the weights are float64."""
    return jnp.result_type(jnp.float32, *jax.tree.leaves(weights.params))


def predict_batch(
    model: Model, weights: Weights, stream: Stream, ids: jax.Array, keeps_outputs: bool
) -> jax.Array:
    batch = stream.store.inputs(ids)
    outputs = model.apply(weights, batch.x, batch.mask, None)[0]
    predicted = as_prediction(stream, outputs, keeps_outputs, weights)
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

    blank = blank_predictions(stream, ids.shape[1:], keeps_outputs, weights)
    return run_steps(step, None, Steps(ids, count), blank=blank)[1]


def predict(model: Model, weights: Weights, stream: Stream, ids: Tree, batch_size: int) -> Tree:
    """Model outputs for a pytree of id arrays, packed into one loop that skips their padding."""
    flat, unravel = ravel_pytree(ids)
    real = flat >= 0
    places = jnp.where(real, jnp.cumsum(real) - 1, PADDING)
    size = max(1, ceil_div(len(flat), batch_size)) * batch_size
    packed = jnp.full(size, PADDING).at[places].set(flat, mode="drop", wrap_negative_indices=False)
    batches = packed.reshape(-1, batch_size), ceil_div(real.sum(), batch_size)
    outputs = jax.lax.collapse(predict_batches(model, weights, stream, *batches, True), 0, 2)
    return jax.tree.map(lambda at: lookup(outputs, at), unravel(places))


def in_own_units(stream: Stream, values: Array) -> Array:
    """Undo the standardisation of regression targets. Class numbers are returned unchanged."""
    if not stream.task.is_regression:
        return values
    return unscaled(values, stream.target_mean, stream.target_scale)


def unscaled(values: Array, mean: Array, scale: Array) -> Array:
    """`values * scale + mean`, except that a standardised target of 0 maps back to exactly 0."""
    xp = namespace(values, mean)
    is_zero = (values == xp.asarray(-mean / scale).astype(np.float32)) & (mean != 0)
    return xp.where(is_zero, 0, values * scale + mean)


def scored(stream: Stream, task: Task, ids: jax.Array, outputs: jax.Array, period: Array) -> Scored:
    """Pair the outputs for `ids` with their targets, and compute each row's loss by `task`."""
    y, mask = lookup(stream.store.y, ids), lookup(stream.store.known, ids)
    loss = task.loss(outputs.reshape(ids.size, task.outputs), y.ravel()).reshape(ids.shape)
    predicted = task.value(outputs) if task.is_regression else outputs.argmax(-1).astype(jnp.int32)
    # A classifier may rule a class out with a logit of minus infinity.
    is_broken = ~jnp.isfinite(outputs.max(-1))
    with jax.debug_nans(False):
        loss = jnp.where(is_broken, jnp.nan, jnp.where(mask, loss, 0))
    return Scored(
        *(ids, in_own_units(stream, predicted), in_own_units(stream, y), mask, stream.task),
        outputs=None if task.is_regression else outputs,
        loss=loss,
        period=jnp.broadcast_to(period, ids.shape),
        diverged=is_broken & (ids >= 0),
        weight=None if stream.store.weight is None else lookup(stream.store.weight, ids),
    )
