"""Per-example gradients: in closed form for dense layers, and else in chunks of bounded memory."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import optax

from ocljax.core.learner import Learner
from ocljax.core.model import Weights
from ocljax.core.parallel import batch_devices, on_own_rows
from ocljax.core.rows import Batch, PyTree, ceil_div

Carry = TypeVar("Carry")

_CHUNK_NUMBERS = 2**28  # 1 GiB of float32: four gradients of a 66M-parameter model.


def scan_example_gradients(
    consume: Callable[[Carry, PyTree], tuple[Carry, jax.Array | None]],
    carry: Carry,
    learner: Learner,
    weights: Weights,
    batch: Batch,
    chunk: int | None = None,
) -> tuple[Carry, jax.Array | None]:
    """Pass the rows' eval-mode gradients to `consume`, a chunk at a time. Padding gives zeros.

    `consume(carry, gradients)` returns the next carry, and either one entry per row or None.
    """
    rows, devices = len(batch.mask), batch_devices()
    each = chunk or max(1, _CHUNK_NUMBERS // optax.tree.size(weights.params))
    chunks = ceil_div(rows, each * devices)
    size = ceil_div(rows, chunks * devices) * devices
    positions = jnp.arange(chunks * size).reshape(chunks, size, 1)
    gradients = on_own_rows(jax.vmap(learner.eval_gradient, (None, 0)))

    def one_chunk(carry: Carry, single_rows: Batch) -> tuple[Carry, jax.Array | None]:
        return consume(carry, gradients(weights, single_rows))

    carry, per_row = jax.lax.scan(one_chunk, carry, batch.take(positions))
    return carry, None if per_row is None else per_row.reshape(-1, *per_row.shape[2:])[:rows]


def dense_factors(
    learner: Learner, weights: Weights, batch: Batch
) -> dict[str, tuple[jax.Array, jax.Array]]:
    """Each dense layer's inputs x, and each row's gradient δ at its outputs; zeros for padding.

    A row's eval-mode gradient is then x δᵀ for the kernel, and δ for the bias.
    """

    def total_loss(shifts: PyTree) -> tuple[jax.Array, PyTree]:
        assert learner.model.dense
        outputs, inputs = learner.model.dense(weights, batch.x, shifts)
        return jnp.where(batch.mask, learner.task.loss(outputs, batch.y), 0).sum(), inputs

    rows = len(batch.mask)
    zeros = {name: jnp.zeros((rows, len(p["bias"]))) for name, p in weights.params.items()}
    deltas, inputs = jax.grad(total_loss, has_aux=True)(zeros)
    return {name: (inputs[name], delta) for name, delta in deltas.items()}


def fisher_diagonal(
    learner: Learner, weights: Weights, batch: Batch, chunk: int | None = None
) -> PyTree:
    """The mean over the batch's real rows of each row's squared gradient, in eval mode.

    >>> import numpy as np, ocljax, optax
    >>> stream = ocljax.make_stream(np.ones((4, 1)), np.ones(4), np.arange(4) // 2, classes=None)
    >>> learner = ocljax.Learner(ocljax.linear(1), stream.task, optax.sgd(0.1), np.ones(1, bool))
    >>> weights = learner.model.start(jax.random.key(0), stream.example())
    >>> batch = ocljax.Batch(np.ones((2, 1)), np.ones(2), np.ones(2, bool), np.zeros(2, bool))
    >>> fisher = fisher_diagonal(learner, weights, batch)
    >>> jax.tree.structure(fisher) == jax.tree.structure(weights.params)
    True

    Args:
        learner: The `Learner` that the method's hooks receive.
        weights: Where the gradients are taken.
        batch: The rows, with their labels.
        chunk: The most gradients to hold at once. By default they fill at most 1 GiB. A model of
            dense layers needs none, as the sum of their squares is (x²)ᵀ(δ²).
    """

    def add_squares(total: PyTree, gradients: PyTree) -> tuple[PyTree, None]:
        return jax.tree.map(lambda t, g: t + (g**2).sum(0), total, gradients), None

    if learner.model.dense:
        total = {
            name: {
                "kernel": jnp.matmul(x.T**2, delta**2, precision="highest"),
                "bias": (delta**2).sum(0),
            }
            for name, (x, delta) in dense_factors(learner, weights, batch).items()
        }
    else:
        zeros = optax.tree.zeros_like(weights.params)
        total, _ = scan_example_gradients(add_squares, zeros, learner, weights, batch, chunk)
    return optax.tree.scale(1 / jnp.maximum(batch.mask.sum(), 1), total)
