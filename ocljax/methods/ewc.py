"""Elastic weight consolidation (Kirkpatrick et al., 2017), anchored at the initial model."""

from typing import NamedTuple

import jax
import optax

from ocljax.core.draws import Epoch, Sample
from ocljax.core.flops import every
from ocljax.core.learner import Learner, TrainState
from ocljax.core.method import Batches, Method, Updated
from ocljax.core.per_example import fisher_diagonal
from ocljax.core.rows import PyTree
from ocljax.core.settings import Epochs, Positive, Size, Strength, checked
from ocljax.core.trees import divide_or_zero, squared_distance


class EWCState(NamedTuple):
    anchor: PyTree
    importance: PyTree


@checked
def ewc(
    epochs: Epochs = 10,
    lbd: Strength = 0.1,
    kr_size: Size = 4,
    *,
    fisher_every: Size = 1,
    fisher_power: Positive = 2.0,
    normalize: bool = True,
) -> Method:
    """Loss on new rows + (λ/2)·Σ W·(θ − θ₀)², with W from the Fisher diagonal F.

    >>> list(ewc(lbd=1.0, fisher_power=1.0).draws)
    ['new', 'retention']

    Args:
        epochs: Passes over each period's rows, under OCL-PDS.
        lbd: λ, the penalty's strength.
        kr_size: Batches' worth of retention rows that F is estimated on.
        fisher_every: Updates between estimates.
        fisher_power: W is F to this power. The OCL-PDS paper has 2; the original EWC has 1.
        normalize: Scale W to mean 1.
    """

    def importance_from(fisher: PyTree) -> PyTree:
        if not normalize:
            return jax.tree.map(lambda f: f**fisher_power, fisher)
        # Dividing by the maximum first keeps the power inside float32's range.
        relative = divide_or_zero(fisher, optax.tree.max(fisher))
        powered = jax.tree.map(lambda f: f**fisher_power, relative)
        return divide_or_zero(powered, optax.tree.sum(powered) / optax.tree.size(powered))

    def init(learner: Learner, state: TrainState) -> EWCState:
        return EWCState(state.params, optax.tree.zeros_like(state.params))

    def update(
        learner: Learner, state: TrainState, extra: EWCState, batches: Batches, key: jax.Array
    ) -> Updated:
        def estimate() -> PyTree:
            return importance_from(fisher_diagonal(learner, state.weights, batches["retention"]))

        importance = every(fisher_every, learner.clock.updates, estimate, extra.importance)

        def penalty(params: PyTree) -> jax.Array:
            return lbd / 2 * squared_distance(params, extra.anchor, importance)

        state, loss = learner.step(state, batches["new"], key, penalty=penalty)
        return state, EWCState(extra.anchor, importance), {"loss": loss}

    draws = {"new": Epoch(), "retention": Sample("retention", kr_size)}
    return Method(init=init, update=update, draws=draws, epochs=epochs)
