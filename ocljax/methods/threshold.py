"""A decision threshold for rare classes, chosen on the rows that a method has trained on.

The served logits are the trained ones plus τ·log(each class's share). With two classes that is a
threshold on the probability. Each candidate τ keeps running counts of what it would have got right.
"""

from collections.abc import Callable
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from ocljax.core.learner import Learner, TrainState
from ocljax.core.method import Batches, Method, Updated, wrap
from ocljax.core.model import Weights
from ocljax.core.rows import PyTree

Aim: TypeAlias = Literal["balanced_accuracy", "macro_f1"]

# The candidates for τ: 1 undoes balanced class weights, and -1 imitates them.
_TAUS = np.linspace(-1.2, 1.2, 13, dtype=np.float32)
# The counts decay by a factor of e over this many rows of the rarest class, or of all classes.
_RARE_ROWS, _MOST_ROWS = 300, 50_000
_DOUBT = 0.5


def with_threshold(
    base: Method, aim: Aim, shift: Callable[[Weights, jax.Array], Weights]
) -> Method:
    """Wrap `base` to serve `shift(weights, offsets)`, with the logit offsets best for `aim`."""

    def init(learner: Learner, state: TrainState) -> PyTree:
        each = jnp.zeros((len(_TAUS), learner.task.outputs))
        return base.init(learner, state), {"actual": each[0], "predicted": each, "right": each}

    def update(
        learner: Learner, state: TrainState, extra: PyTree, batches: Batches, key: jax.Array
    ) -> Updated:
        (inner, counts), batch = extra, batches[base.epoch_name]
        # Predict before the update, so that in real time these rows are new to the model.
        outputs = learner.outputs(base.serve(state, inner), batch)
        classes, counted = jnp.arange(outputs.shape[1]), (batch.mask & ~batch.pseudo)[:, None]
        actual = (batch.y[:, None] == classes) & counted
        decided = (outputs + _offsets(counts)[:, None]).argmax(-1)
        predicted = (decided[..., None] == classes) & counted
        new = {"actual": actual, "predicted": predicted, "right": predicted & actual}
        rarest = jnp.where(counts["actual"] > 0, counts["actual"], jnp.inf).argmin()
        fading = jnp.maximum(actual[:, rarest].sum() / _RARE_ROWS, counted.sum() / _MOST_ROWS)
        counts = {n: count * jnp.exp(-fading) + new[n].sum(-2) for n, count in counts.items()}
        state, inner, seen = base.update(learner, state, inner, batches, key)
        return state, (inner, counts), seen

    def serve(state: TrainState, extra: PyTree) -> Weights:
        inner, counts = extra
        actual, is_seen = counts["actual"], counts["actual"] >= 1
        judged = actual if aim == "balanced_accuracy" else (actual + counts["predicted"]) / 2
        scores = jnp.where(is_seen, counts["right"] / jnp.maximum(judged, 1e-9), 0).sum(1)
        # Penalise large shifts by the sampling noise, so that a few rare rows cannot cause one.
        noise = jnp.where(is_seen, 1 / jnp.maximum(actual, 1), 0).sum() ** 0.5
        best = (scores - (_DOUBT * noise + 1e-6) * np.abs(_TAUS)).argmax()
        return shift(base.serve(state, inner), _offsets(counts)[best])

    return wrap(base, init=init, update=update, serve=serve)


def _offsets(counts: dict[str, jax.Array]) -> jax.Array:
    """The logit offset for each τ and class. It is zero for a class that has not been seen."""
    actual = counts["actual"]
    logs = jnp.log((actual + 1) / (actual.max() + 1))
    return jnp.where(actual > 0, _TAUS[:, None] * logs, 0)
