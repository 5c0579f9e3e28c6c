"""Shrink and perturb (Ash and Adams, 2020), on top of any method."""

from typing import Any

import jax
import jax.numpy as jnp

from ocljax.core.flops import every as once_every
from ocljax.core.learner import Learner, TrainState
from ocljax.core.method import Batches, Method, Updated, wrap
from ocljax.core.settings import Share, Size, Strength, checked


@checked
def shrink_perturb(
    base: Method, shrink: Share = 0.8, noise: Strength = 0.2, every: Size | None = None
) -> Method:
    """Periodically set θ ← s·θ + σ·(fresh initial weights), so that the model stays able to learn.

    >>> import ocljax
    >>> list(shrink_perturb(ocljax.er(), every=100).draws)
    ['new', 'replay']

    Args:
        base: The method that trains.
        shrink: s, the share of each weight that is kept.
        noise: σ, the share of a fresh random weight that is added.
        every: Updates between resets. By default there is one before each period's first update.
    """

    def init(learner: Learner, state: TrainState) -> Any:
        return base.init(learner, state), jnp.bool(False)

    def begin(learner: Learner, state: TrainState, extra: Any) -> Any:
        inner = base.begin(learner, state, extra[0]) if base.begin else extra[0]
        return inner, extra[1] if every else jnp.bool(True)

    def update(
        learner: Learner, state: TrainState, extra: Any, batches: Batches, key: jax.Array
    ) -> Updated:
        (inner, is_due), params = extra, state.params

        def reset() -> Any:
            fresh = learner.model.init(jax.random.fold_in(key, 2**31), learner.example().x).params
            return jax.tree.map(
                lambda a, b: (shrink * a + noise * b).astype(a.dtype), params, fresh
            )

        if every:
            params = once_every(every, jnp.maximum(learner.clock.updates, 1), reset, params)
        else:
            params = jax.lax.cond(is_due, reset, lambda: params)
        state = state._replace(weights=state.weights._replace(params=params))
        state, inner, diagnostics = base.update(learner, state, inner, batches, key)
        return state, (inner, jnp.bool(False)), diagnostics

    return wrap(base, init=init, begin=begin, update=update)
