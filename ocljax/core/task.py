"""What is predicted, and the loss that follows from it."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from ocljax.core.rows import Batch


@dataclass(frozen=True)
class Task:
    """Classification into `classes` classes, or regression when that is None."""

    classes: int | None

    @property
    def is_regression(self) -> bool:
        return self.classes is None

    @property
    def outputs(self) -> int:
        """How many numbers a model gives for each row."""
        return self.classes or 1

    def loss(self, outputs: jax.Array, y: jax.Array) -> jax.Array:
        """Each row's cross-entropy, or squared error."""
        if self.is_regression:
            return (outputs[:, 0] - y) ** 2
        # A select, not a gather: its gradient needs no scatter.
        is_label = y[:, None] == jnp.arange(self.outputs)
        return -jnp.where(is_label, jax.nn.log_softmax(outputs), 0).sum(-1)

    def predict(self, outputs: jax.Array) -> jax.Array:
        """Each row's class number, or standardised value."""
        if self.is_regression:
            return outputs[:, 0].astype(jnp.float32)
        return outputs.argmax(-1).astype(jnp.int32)

    def classes_in(self, batch: Batch) -> jax.Array:
        """For each class, whether the batch holds it. A regression has one class, always held."""
        if self.is_regression:
            return jnp.ones(1, bool)
        return ((batch.y[:, None] == jnp.arange(self.outputs)) & batch.mask[:, None]).any(0)
