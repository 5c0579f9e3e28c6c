"""MIR (Aljundi et al., 2019) and MaxLoss: replay the rows that a step on new data would hurt."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from ocljax.core.draws import Epoch, Sample
from ocljax.core.learner import Learner, TrainState
from ocljax.core.memory import Eviction
from ocljax.core.method import Batches, Method, Updated
from ocljax.core.settings import Epochs, Size, checked


@checked
def mir(epochs: Epochs = 10, kr_size: Size = 4) -> Method:
    """Replay the candidates whose loss rises most under a virtual step on the new rows.

    >>> list(mir(kr_size=5).draws)
    ['new', 'candidates']

    Args:
        epochs: Passes over each period's rows, under OCL-PDS.
        kr_size: Batches' worth of candidates. The real-time paper uses 5.
    """
    return _selective_replay(lambda before, after: after - before, epochs, kr_size, "reservoir")


@checked
def maxloss(epochs: Epochs = 10, kr_size: Size = 4) -> Method:
    """Replay the candidates whose loss is highest after a virtual step on the new rows.

    >>> list(maxloss(kr_size=2).draws)
    ['new', 'candidates']

    Args:
        epochs: Passes over each period's rows, under OCL-PDS.
        kr_size: Batches' worth of candidates.
    """
    return _selective_replay(lambda before, after: after, epochs, kr_size, "fifo")


def _selective_replay(
    score: Callable[[jax.Array, jax.Array], jax.Array],
    epochs: int,
    kr_size: int,
    memory: Eviction,
) -> Method:
    def update(
        learner: Learner, state: TrainState, extra: None, batches: Batches, key: jax.Array
    ) -> Updated:
        new, candidates = batches["new"], batches["candidates"]
        virtual_key, key = jax.random.split(key)
        virtual, _ = learner.step(state, new, virtual_key)
        before = learner.losses(state.weights, candidates)
        after = learner.losses(state.weights._replace(params=virtual.params), candidates)
        scores = jnp.where(candidates.mask, score(before, after), -jnp.inf)
        _, chosen = jax.lax.top_k(scores, len(new.mask))
        state, loss = learner.step(state, new.join(candidates.take(chosen)), key)
        return state, extra, {"loss": loss}

    draws = {"new": Epoch(), "candidates": Sample("retention", kr_size, replace=False)}
    return Method(update=update, draws=draws, epochs=epochs, memory=memory)
