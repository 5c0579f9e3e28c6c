"""Averaged gradient episodic memory (Chaudhry et al., 2019)."""

import jax
import jax.numpy as jnp
import optax

from ocljax.core.draws import Epoch, Sample
from ocljax.core.learner import Learner, TrainState
from ocljax.core.method import Batches, Method, Updated
from ocljax.core.settings import Epochs, Size, checked


@checked
def a_gem(epochs: Epochs = 10, kr_size: Size = 1) -> Method:
    """Remove from each gradient g the part that opposes the gradient r of a memory draw.

    >>> list(a_gem(kr_size=4).draws)
    ['new', 'reference']

    Args:
        epochs: Passes over each period's rows, under OCL-PDS.
        kr_size: How many batches of stored rows r is computed on.
    """

    def update(
        learner: Learner, state: TrainState, extra: None, batches: Batches, key: jax.Array
    ) -> Updated:
        key, reference_key = jax.random.split(key)
        loss, g, stats = learner.gradient(state.weights, batches["new"], key)
        _, r, _ = learner.gradient(state.weights, batches["reference"], reference_key)
        along, length = optax.tree.vdot(g, r), optax.tree.vdot(r, r)
        # If the stored rows are fitted well, the squared norm of r can underflow to zero.
        opposed = jnp.where((along < 0) & (length > 0), along / length, 0)
        state = learner.apply(state, optax.tree.add_scale(g, -opposed, r), stats, value=loss)
        return state, extra, {"loss": loss}

    draws = {"new": Epoch(), "reference": Sample("retention", kr_size)}
    return Method(update=update, draws=draws, epochs=epochs)
