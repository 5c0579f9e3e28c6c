"""Per-example gradients, in chunks that keep memory bounded."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import optax

from ocljax.core.learner import Learner
from ocljax.core.model import Weights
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

    `consume(carry, gradients)` returns the next carry, and one number a row or None.
    """
    rows = len(batch.mask)
    chunks = ceil_div(rows, chunk or max(1, _CHUNK_NUMBERS // optax.tree.size(weights.params)))
    positions = jnp.arange(chunks * ceil_div(rows, chunks)).reshape(chunks, -1, 1)

    def one_chunk(carry: Carry, single_rows: Batch) -> tuple[Carry, jax.Array | None]:
        return consume(carry, jax.vmap(learner.eval_gradient, (None, 0))(weights, single_rows))

    carry, per_row = jax.lax.scan(one_chunk, carry, batch.take(positions))
    return carry, None if per_row is None else per_row.reshape(-1)[:rows]


def fisher_diagonal(
    learner: Learner, weights: Weights, batch: Batch, chunk: int | None = None
) -> PyTree:
    """The mean over the batch's real rows of each row's squared gradient, in eval mode.

    Args:
        chunk: The most gradients to hold at once. By default they fill at most 1 GiB.
    """

    def add_squares(total: PyTree, gradients: PyTree) -> tuple[PyTree, None]:
        return jax.tree.map(lambda t, g: t + (g**2).sum(0), total, gradients), None

    zeros = optax.tree.zeros_like(weights.params)
    total, _ = scan_example_gradients(add_squares, zeros, learner, weights, batch, chunk)
    return optax.tree.scale(1 / jnp.maximum(batch.mask.sum(), 1), total)
