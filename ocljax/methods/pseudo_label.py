"""Pseudo-labelling with a virtual update, and FixMatch, as wrappers around any method."""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import jax
import optax

from ocljax.core.errors import InputError
from ocljax.core.learner import Learner, TrainState
from ocljax.core.method import Batches, Labeller, Method, Updated
from ocljax.core.model import Weights
from ocljax.core.rows import Batch, PyTree
from ocljax.core.settings import Epochs, Share, Traced, checked
from ocljax.methods.erm import nbo

Augment: TypeAlias = Callable[[jax.Array, PyTree], PyTree]


@checked
def pseudo_label(
    base: Method,
    /,
    epochs_v: Epochs = 5,
    *,
    threshold: Traced[Share | None] = None,
    weak: Augment | None = None,
    strong: Augment | None = None,
) -> Method:
    """Pseudo-label each period's unlabelled rows, and run `base` with them added to the new rows.

    With both augmentations, each `(key, x) -> x` on a batch, this is FixMatch.

    >>> import ocljax
    >>> pseudo_label(ocljax.er_fifo(epochs=3), threshold=0.9).epochs
    3

    Args:
        base: The method that trains on the labelled and pseudo-labelled rows.
        epochs_v: Epochs of ERM on the new rows for the virtual model, a scratch copy that labels.
        threshold: The least class probability at which a pseudo-label is kept.
        weak: Applied to rows before they are labelled.
        strong: Applied to pseudo-labelled rows each time that they are trained on.
    """

    def label(
        learner: Learner, weights: Weights, batch: Batch, key: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        if weak:
            batch = dataclasses.replace(batch, x=weak(key, batch.x))
        outputs = learner.outputs(weights, batch)
        if threshold is None:
            return learner.task.predict(outputs), batch.mask
        if learner.task.is_regression:
            raise InputError(
                "A pseudo-label threshold needs class probabilities, and a regression has none. "
                "Remove method.threshold."
            )
        return learner.task.predict(outputs), jax.nn.softmax(outputs).max(-1) >= threshold

    method = dataclasses.replace(base, labeller=Labeller(nbo(epochs_v), label))
    return _with_augmented_guesses(method, strong) if strong else method


def _with_augmented_guesses(base: Method, augment: Augment) -> Method:
    def augmented(batch: Batch, key: jax.Array) -> Batch:
        x = jax.vmap(optax.tree.where)(batch.pseudo, augment(key, batch.x), batch.x)
        return dataclasses.replace(batch, x=x)

    def update(
        learner: Learner, state: TrainState, extra: PyTree, batches: Batches, key: jax.Array
    ) -> Updated:
        key, *keys = jax.random.split(key, 1 + len(batches))
        batches = {
            name: augmented(batch, batch_key) if "new" in base.draws[name].parts else batch
            for (name, batch), batch_key in zip(batches.items(), keys, strict=True)
        }
        return base.update(learner, state, extra, batches, key)

    return dataclasses.replace(base, update=update)
