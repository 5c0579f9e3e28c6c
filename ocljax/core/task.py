"""What is predicted, and the loss that follows from it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from ocljax.core.errors import InputError
from ocljax.core.rows import Array, Batch, namespace

Loss: TypeAlias = Callable[[jax.Array, jax.Array], jax.Array]
"""`(outputs, y) -> [rows]`. A regression's outputs are one number a row."""


_STEEPEST = 15


def bounded_exp(x: Array) -> Array:
    """`exp(x)`, continued as a straight line above `_STEEPEST` so that it does not overflow."""
    xp = namespace(x)
    return xp.exp(xp.minimum(x, _STEEPEST)) * (1 + xp.maximum(x - _STEEPEST, 0))


@jax.custom_jvp
def _cross_entropy(logits: jax.Array, is_label: jax.Array) -> jax.Array:
    return -jnp.where(is_label, jax.nn.log_softmax(logits), 0).sum(-1)


@_cross_entropy.defjvp
def _cross_entropy_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """The closed-form derivative, which saves two reductions, each a kernel launch on a GPU."""
    (logits, is_label), logs = primals, jax.nn.log_softmax(primals[0])
    slopes = jnp.exp(logs) - is_label.astype(logits.dtype)
    return -jnp.where(is_label, logs, 0).sum(-1), (slopes * tangents[0]).sum(-1)


@dataclass(frozen=True)
class Task:
    """Classification into `classes` classes, or regression when that is None.

    Attributes:
        own_loss: A loss to use in place of cross-entropy or squared error.
        class_weights: A factor on the loss of each class's rows.
        in_logs: Whether a regression's output is the logarithm of its prediction.
    """

    classes: int | None
    own_loss: Loss | None = field(default=None, repr=False)
    class_weights: jax.Array | None = field(default=None, repr=False)
    in_logs: bool = False

    @property
    def is_regression(self) -> bool:
        return self.classes is None

    @property
    def outputs(self) -> int:
        """How many numbers a model gives for each row."""
        return self.classes or 1

    def loss(self, outputs: jax.Array, y: jax.Array) -> jax.Array:
        """Each row's loss: by default its cross-entropy, or squared error."""
        # A select, not a gather: its gradient needs no scatter.
        is_label = y[:, None] == jnp.arange(self.outputs)
        if self.own_loss:
            losses = self.own_loss(outputs[:, 0] if self.is_regression else outputs, y)
            if (shape := getattr(losses, "shape", None)) != y.shape:
                raise InputError(
                    f"A loss must give one number for each row, but for {len(y)} rows it gave "
                    f"{type(losses).__name__ if shape is None else f'the shape {shape}'}."
                )
        elif self.is_regression:
            losses = (self.value(outputs) - y) ** 2
        else:
            losses = _cross_entropy(outputs, is_label)
        if self.class_weights is None:
            return losses
        return losses * jnp.where(is_label, self.class_weights, 0).sum(-1)

    def predict(self, outputs: jax.Array) -> jax.Array:
        """Each row's class number, or standardised value."""
        if self.is_regression:
            return self.value(outputs).astype(jnp.float32)
        return outputs.argmax(-1).astype(jnp.int32)

    def value(self, outputs: Array) -> Array:
        """A regression's standardised prediction."""
        return bounded_exp(outputs[..., 0]) if self.in_logs else outputs[..., 0]

    def classes_in(self, batch: Batch) -> jax.Array:
        """For each class, whether the batch holds it. A regression has one class, always held."""
        if self.is_regression:
            return jnp.ones(1, bool)
        return ((batch.y[:, None] == jnp.arange(self.outputs)) & batch.mask[:, None]).any(0)
