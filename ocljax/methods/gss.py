"""Greedy gradient-based sample selection (Aljundi et al., 2019), on top of ER."""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from ocljax.core.draws import Epoch, Sample
from ocljax.core.memory import MemoryRule, Offer
from ocljax.core.method import Method
from ocljax.core.per_example import dense_factors, scan_example_gradients
from ocljax.core.rows import PADDING, PyTree, lookup
from ocljax.core.settings import Size, checked
from ocljax.core.trees import divide_or_zero, dot, unit
from ocljax.methods.er import er

_FIRST_SCORE = 0.1


@checked
def gss(memory_batches: Size = 10) -> Method:
    """ER from a memory that keeps rows whose gradients point in different directions.

    >>> list(gss(memory_batches=5).draws)
    ['new', 'replay']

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
    return offer.write(scores, slots, row_scores), slots


def _similarities(offer: Offer) -> tuple[jax.Array, jax.Array]:
    """The largest cosine with a memory batch's gradient: for each row, and for the whole batch."""
    # Only whole batches count, unless the memory holds less than one.
    usable = offer.batches["memory"].mask.reshape(-1, len(offer.batch.mask)).all(1).at[0].set(True)
    cosines = (_dense_cosines if offer.learner.model.dense else _cosines)(offer)
    of_rows, of_batch = (jnp.where(usable, each, -1).max(-1) for each in cosines)
    return of_rows, of_batch


def _cosines(offer: Offer) -> tuple[jax.Array, jax.Array]:
    """The cosines with each memory batch's gradient, of each row's gradient and of the batch's."""
    learner, weights, rows = offer.learner, offer.weights, len(offer.batch.mask)
    memory = jax.tree.map(lambda x: x.reshape(-1, rows, *x.shape[1:]), offer.batches["memory"])
    directions = jax.lax.map(lambda batch: unit(learner.eval_gradient(weights, batch)), memory)

    def cosines(gradient: PyTree) -> jax.Array:
        return jax.vmap(dot, (0, None))(directions, unit(gradient))

    def score_rows(total: PyTree, gradients: PyTree) -> tuple[PyTree, jax.Array]:
        total = jax.tree.map(lambda t, g: t + g.sum(0), total, gradients)
        return total, jax.vmap(cosines)(gradients)

    zeros = optax.tree.zeros_like(weights.params)
    total, of_rows = scan_example_gradients(score_rows, zeros, learner, weights, offer.batch)
    return jnp.asarray(of_rows), cosines(total)


def _dense_cosines(offer: Offer) -> tuple[jax.Array, jax.Array]:
    """`_cosines` without forming gradients: in a dense layer, ⟨g, g′⟩ = (x·x′ + 1)(δ·δ′)."""
    rows = len(offer.batch.mask)
    factors = dense_factors(offer.learner, offer.weights, offer.batch.join(offer.batches["memory"]))
    # Each row's δ is scaled to a largest entry of 1, or its squares might leave float32's range.
    sizes = jnp.max(jnp.stack([abs(delta).max(1) for _, delta in factors.values()]), 0)
    within = across = jnp.zeros(())
    for x, delta in factors.values():
        parts = (x, delta / jnp.where(sizes > 0, sizes, jnp.inf)[:, None])
        x, delta = (part.reshape(-1, rows, part.shape[1]) for part in parts)
        within += (_inner(x, x) + 1) * _inner(delta, delta)
        across += (_inner(x[1:], x[0]) + 1) * _inner(delta[1:], delta[0])
    shares = jax.vmap(lambda own: divide_or_zero(own, own.max()))(sizes.reshape(-1, rows))
    squares = (shares[:, :, None] * within * shares[:, None]).sum((1, 2))
    directions = jax.vmap(divide_or_zero)(shares, jnp.sqrt(jnp.maximum(squares, 0)))
    products = (directions[1:, :, None] * across).sum(1).T
    lengths = jnp.sqrt(jnp.diagonal(within[0]))
    return jax.vmap(divide_or_zero)(products, lengths), (directions[0, :, None] * products).sum(0)


def _inner(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b.mT, precision=jax.lax.Precision.HIGHEST)


def _draw_slots(scores: jax.Array, count: int, key: jax.Array) -> jax.Array:
    """Sample `count` distinct slots, favouring redundant rows. Pads if there are too few slots."""
    weights = (scores - scores.min()) / (scores.max() - scores.min() + 0.01)
    # The top of log-weights plus Gumbel noise is a draw without replacement. The floor lets
    # slots of weight zero follow in random order.
    ranks = jnp.log(jnp.maximum(weights, 1e-20)) + jax.random.gumbel(key, scores.shape)
    _, slots = jax.lax.top_k(ranks, min(count, len(scores)))
    return lookup(slots, jnp.arange(count), PADDING)
