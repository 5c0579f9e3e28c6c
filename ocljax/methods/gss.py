"""Greedy gradient-based sample selection (Aljundi et al., 2019), on top of ER."""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from ocljax.core.draws import Epoch, Sample
from ocljax.core.memory import MemoryRule, Offer, write
from ocljax.core.method import Method
from ocljax.core.per_example import scan_example_gradients
from ocljax.core.rows import PADDING, PyTree, lookup
from ocljax.core.settings import Size, checked
from ocljax.core.trees import dot, unit
from ocljax.methods.er import er

_FIRST_SCORE = 0.1


@checked
def gss(memory_batches: Size = 10) -> Method:
    """ER from a memory that keeps rows whose gradients point in different directions.

    Args:
        memory_batches: The most memory batches that a row's gradient is compared with.
    """
    rule = MemoryRule(
        init=lambda capacity: jnp.zeros(capacity, jnp.float32),
        place=_place,
        draws={"memory": Sample("recent", memory_batches, replace=False)},
    )
    draws = {"new": Epoch(), "replay": Sample("retention", replace=False)}
    return dataclasses.replace(er(), draws=draws, memory=rule)


def _place(scores: jax.Array, offer: Offer) -> tuple[jax.Array, jax.Array]:
    row_scores, batch_score = _similarities(offer)
    row_scores = jnp.where(offer.offered == 0, _FIRST_SCORE, row_scores)

    slot_key, swap_key = jax.random.split(offer.key)
    slots = _draw_slots(scores, len(row_scores), slot_key)
    old, new = (lookup(scores, slots) + 1) / 2, (row_scores + 1) / 2
    swap = jax.random.uniform(swap_key, slots.shape) * (old + new) < old
    full = offer.offered >= offer.capacity
    slots = jnp.where(full & (batch_score < 0) & swap, slots, PADDING)
    return write(scores, offer, slots, row_scores), slots


def _similarities(offer: Offer) -> tuple[jax.Array, jax.Array]:
    """The largest cosine with a memory batch's gradient: for each row, and for the whole batch."""
    learner, weights, rows = offer.learner, offer.weights, len(offer.batch.mask)
    memory = jax.tree.map(lambda x: x.reshape(-1, rows, *x.shape[1:]), offer.batches["memory"])
    # Only whole batches count, unless the memory holds less than one.
    usable = memory.mask.all(1).at[0].set(True)
    directions = jax.lax.map(lambda batch: unit(learner.eval_gradient(weights, batch)), memory)

    def largest_cosine(gradient: PyTree) -> jax.Array:
        cosines = jax.vmap(dot, (0, None))(directions, unit(gradient))
        return jnp.where(usable, cosines, -1).max()

    def score_rows(total: PyTree, gradients: PyTree) -> tuple[PyTree, jax.Array]:
        total = jax.tree.map(lambda t, g: t + g.sum(0), total, gradients)
        return total, jax.vmap(largest_cosine)(gradients)

    zeros = optax.tree.zeros_like(weights.params)
    total, row_scores = scan_example_gradients(score_rows, zeros, learner, weights, offer.batch)
    return jnp.asarray(row_scores), largest_cosine(total)


def _draw_slots(scores: jax.Array, count: int, key: jax.Array) -> jax.Array:
    """`count` different slots, the more redundant the likelier; padding if there are fewer."""
    weights = (scores - scores.min()) / (scores.max() - scores.min() + 0.01)
    # The top of log-weights plus Gumbel noise is a draw without replacement. The floor lets
    # slots of weight zero follow in random order.
    ranks = jnp.log(jnp.maximum(weights, 1e-20)) + jax.random.gumbel(key, scores.shape)
    _, slots = jax.lax.top_k(ranks, min(count, len(scores)))
    return lookup(slots, jnp.arange(count), PADDING)
