"""Riemannian walk (Chaudhry et al., 2018), on top of ER."""

from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ocljax.core.flops import every, once_in
from ocljax.core.learner import Learner, TrainState
from ocljax.core.method import Batches, Method, Updated
from ocljax.core.rows import PyTree
from ocljax.core.settings import Epochs, Only, Share, Size, Strength, checked
from ocljax.core.trees import divide_or_zero, squared_distance
from ocljax.methods.er import NEW_AND_REPLAY

_EPSILON = float(jnp.finfo("float32").eps)


class RWalkState(NamedTuple):
    fisher: PyTree  # F
    loss_drop: PyTree  # L
    checkpoint: PyTree  # θ_c
    score: PyTree  # S
    mean_score: PyTree  # S̄
    anchor: PyTree  # θ*
    importance: PyTree  # Ω
    by_period: jax.Array  # Whether the anchor is renewed each period, not by a count of updates.


def _add_score(walk: RWalkState, params: PyTree) -> RWalkState:
    """S ← S + L / (½·F·(θ − θ_c)² + ε)."""
    score = jax.tree.map(
        lambda s, drop, f, now, then: s + drop / (0.5 * f * (now - then) ** 2 + _EPSILON),
        *(walk.score, walk.loss_drop, walk.fisher, params, walk.checkpoint),
    )
    return walk._replace(score=score, loss_drop=optax.tree.zeros_like(params), checkpoint=params)


def _renew_anchor(walk: RWalkState, params: PyTree, first: jax.Array) -> RWalkState:
    """θ* ← θ, and Ω ← F / max F + relu(S̄) / max S̄."""
    mean_score = jax.tree.map(
        lambda mean, s: jnp.where(first, s, (mean + s) / 2), walk.mean_score, walk.score
    )
    importance = optax.tree.add(
        divide_or_zero(walk.fisher, optax.tree.max(walk.fisher)),
        divide_or_zero(jax.tree.map(jax.nn.relu, mean_score), optax.tree.max(mean_score)),
    )
    zeros = optax.tree.zeros_like(params)
    return walk._replace(anchor=params, importance=importance, mean_score=mean_score, score=zeros)


@checked
def rwalk(
    epochs: Epochs = 10,
    lbd: Strength = 2.0,
    *,
    fisher_rate: Share = 0.9,
    score_every: Size = 10,
    warmup: Annotated[Share, Only("realtime")] = 0.05,
    anchor_every: Annotated[Size, Only("realtime")] = 1000,
) -> Method:
    """ER + λ·Σ Ω·(θ − θ*)², where Ω adds a Fisher estimate to each weight's past usefulness.

    >>> list(rwalk(lbd=0.5).draws)
    ['new', 'replay']

    Args:
        epochs: Passes over each period's rows, under OCL-PDS.
        lbd: λ, the penalty's strength.
        fisher_rate: The weight of the newest squared gradient in F.
        score_every: Updates between additions to the score S.
        warmup: The share of the stream without a penalty.
        anchor_every: Updates between renewals of θ* and Ω. Under OCL-PDS, each period renews.
    """

    def init(learner: Learner, state: TrainState) -> RWalkState:
        params, zeros = state.params, optax.tree.zeros_like(state.params)
        return RWalkState(zeros, zeros, params, zeros, zeros, params, zeros, jnp.bool(False))

    def begin(learner: Learner, state: TrainState, walk: RWalkState) -> RWalkState:
        if learner.clock.in_real_time:
            return walk
        return _renew_anchor(walk, state.params, jnp.bool(False))._replace(by_period=jnp.bool(True))

    def update(
        learner: Learner, before: TrainState, walk: RWalkState, batches: Batches, key: jax.Array
    ) -> Updated:
        batch = batches["new"].join(batches["replay"])
        strength = lbd * (walk.by_period | learner.clock.past(warmup))

        def penalty(params: PyTree) -> jax.Array:
            return strength * squared_distance(params, walk.anchor, walk.importance)

        state, loss = learner.step(before, batch, key, penalty=penalty)

        count = jnp.asarray(learner.clock.updates + 1)
        grads = learner.eval_gradient(before.weights, batch)
        rate = jnp.where(count == 1, 1, fisher_rate)
        moved = optax.tree.sub(state.params, before.params)
        walked = walk._replace(
            fisher=jax.tree.map(lambda f, g: rate * g**2 + (1 - rate) * f, walk.fisher, grads),
            loss_drop=optax.tree.sub(walk.loss_drop, optax.tree.mul(grads, moved)),
        )
        scored = every(score_every, count, lambda: _add_score(walked, state.params), walked)
        due = (count == 1) | (~walk.by_period & (count % anchor_every == 0))
        with once_in(anchor_every):
            renewed = jax.lax.cond(
                due, lambda: _renew_anchor(scored, state.params, count == 1), lambda: scored
            )
        return state, renewed, {"loss": loss}

    return Method(init=init, update=update, begin=begin, draws=NEW_AND_REPLAY, epochs=epochs)
