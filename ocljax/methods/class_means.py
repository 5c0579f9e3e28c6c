"""Nearest class mean, and streaming linear discriminant analysis (Hayes and Kanan, 2020).

Neither takes a gradient. The model stays frozen, and only provides the features.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ocljax.core.errors import InputError
from ocljax.core.learner import Learner, TrainState
from ocljax.core.method import Batches, Method, Updated
from ocljax.core.model import Weights
from ocljax.core.rows import Batch
from ocljax.core.settings import Share, checked

_NEVER = -1e30  # The score of a class that has not been seen.


class Moments(NamedTuple):
    """Each class's row count and feature mean μ, and the within-class scatter Σ (f − μ)(f − μ)ᵀ."""

    counts: jax.Array
    means: jax.Array
    scatter: jax.Array | None

    def add(self, features: jax.Array, batch: Batch) -> "Moments":
        """Add a batch, matching one pass over all rows exactly (Chan, Golub and LeVeque, 1979)."""
        member = (batch.y[:, None] == jnp.arange(len(self.counts))) & batch.mask[:, None]
        weight = 1 if batch.weight is None else batch.weight[:, None]
        counts = self.counts + (member * weight).sum(0)
        with jax.default_matmul_precision("highest"):
            before = jnp.where(batch.mask[:, None], weight * (features - self.means[batch.y]), 0)
            means = self.means + member.T @ before / jnp.where(counts > 0, counts, 1)[:, None]
            if self.scatter is None:
                return Moments(counts, means, None)
            # Written with the means' shifts, so that no large terms cancel.
            after = jnp.where(batch.mask[:, None], features - means[batch.y], 0) * weight**0.5
            shifts = (means - self.means) * jnp.sqrt(self.counts)[:, None]
            return Moments(counts, means, self.scatter + after.T @ after + shifts.T @ shifts)


def ncm() -> Method:
    """Predict the class whose running mean of features is nearest.

    >>> ncm().epochs
    1
    """
    return _linear_rule(None)


@checked
def slda(shrinkage: Share = 1e-4) -> Method:
    """Classify linearly, by running class means and one shared covariance S.

    >>> slda(shrinkage=0.01).epochs
    1

    Args:
        shrinkage: ε, in ((1 − ε)·S + ε·I)⁻¹. At 1 this is `ncm`.
    """

    def whiten(moments: Moments, means: jax.Array) -> jax.Array:
        covariance = moments.scatter / jnp.maximum(moments.counts.sum(), 1)  # type: ignore[operator]
        shrunk = (1 - shrinkage) * covariance + shrinkage * jnp.eye(len(covariance))
        # Avoid Cholesky, which fails when rounding leaves an eigenvalue just below zero.
        return jnp.linalg.solve(shrunk, means.T).T

    return _linear_rule(whiten)


def _linear_rule(whiten: Callable[[Moments, jax.Array], jax.Array] | None) -> Method:
    def init(learner: Learner, state: TrainState) -> Moments:
        if learner.task.is_regression:
            raise InputError("NCM and SLDA need classes, and a regression has none. Use er.")
        classes = learner.task.outputs
        width = jax.eval_shape(lambda: learner.features(state.weights, learner.example())).shape[1]
        scatter = jnp.zeros((width, width)) if whiten else None
        kind = jnp.int32 if jax.eval_shape(learner.example).weight is None else jnp.float32
        return learner.fold_initial(
            lambda moments, batch: moments.add(learner.features(state.weights, batch), batch),
            Moments(jnp.zeros(classes, kind), jnp.zeros((classes, width)), scatter),
        )

    def update(
        learner: Learner, state: TrainState, moments: Moments, batches: Batches, key: jax.Array
    ) -> Updated:
        new = batches["new"]
        features = learner.features(state.weights, new)
        spread = new.mean(((features - moments.means[new.y]) ** 2).mean(-1))
        return state, moments.add(features, new), {"loss": spread}

    def predict(learner: Learner, weights: Weights, moments: Moments, batch: Batch) -> jax.Array:
        features = learner.features(weights, batch)
        with jax.default_matmul_precision("highest"):
            # Centring moves every class's score alike, and keeps the scores small.
            centre = moments.counts @ moments.means / jnp.maximum(moments.counts.sum(), 1)
            means = moments.means - centre
            directions = whiten(moments, means) if whiten else means
            scores = (features - centre) @ directions.T - (means * directions).sum(-1) / 2
        return jnp.where(moments.counts > 0, scores, _NEVER)

    return Method(init=init, update=update, predict=predict)
