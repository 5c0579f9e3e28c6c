"""A model is a pair of pure functions."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax.extend.core import get_opaque_trace_state

from ocljax.core.errors import InputError
from ocljax.core.rows import PyTree


class Weights(NamedTuple):
    """The trained parameters, and what a forward pass updates, such as batch-norm statistics."""

    params: PyTree
    stats: PyTree


class _Mark(NamedTuple):
    features: jax.Array
    trace: Any
    is_guess: bool


_marks: ContextVar[list[_Mark] | None] = ContextVar("marks", default=None)


def mark_features(features: jax.Array) -> jax.Array:
    """Mark an array as the model's penultimate features, inside its forward pass, and return it.

    Without it, a Linen or NNX module's features are the input of the last dense layer it calls.

    >>> import jax.numpy as jnp
    >>> apply = lambda weights, x, mask, key: (mark_features(2 * x) @ weights.params, ())
    >>> weights, x = Weights(jnp.ones((1, 3)), ()), jnp.ones((1, 1))
    >>> Model(None, apply).with_features(weights, x, jnp.ones(1, bool), None)[1].tolist()
    [[2.0]]

    Args:
        features: An array with the rows first.
    """
    if (marks := _marks.get()) is not None:
        marks.append(_Mark(features, get_opaque_trace_state(), False))
    return features


def features_are_wanted() -> bool:
    return _marks.get() is not None


def guess_features(features: jax.Array) -> None:
    """Record a dense layer's input. The last one is the features, unless the model marks any."""
    if (marks := _marks.get()) is not None:
        marks.append(_Mark(features, get_opaque_trace_state(), True))


@dataclass(frozen=True)
class Model:
    """A network.

    Attributes:
        init: `(key, x) -> Weights`, from a batch of example inputs.
        apply: `(weights, x, mask, key) -> (outputs, stats)`, with outputs shaped
            `[rows, task.outputs]`. A `key` means training mode and None means eval mode.
            Rows whose `mask` is False must not reach the statistics.
        pretrained: `weights -> Weights`, run on the host: puts pretrained tensors in place of
            random ones. It is separate from `init` so that they are not compiled in as constants.
        features: `(weights, x) -> [rows, width]`, the backbone's output in eval mode. Without a
            `head`, these are the penultimate features.
        head: The rest of the network, as a model of those features.
        mappable: Whether `vmap` over several runs keeps the model fast.
        deterministic: Whether training mode gives the outputs of eval mode, each from its own
            row alone. A training pass can then serve as a prediction.
        dense: For a model of nothing but dense layers, whose per-example gradients have a closed
            form: `(weights, x, shifts) -> (outputs, each layer's input)` in eval mode, with
            `shifts[layer]` added to that layer's output.
        members: For an ensemble: `(weights, x, key) -> (outputs, each member's outputs)`. Each
            member is then trained on its own loss, which keeps them diverse.
    """

    init: Callable[[jax.Array, PyTree], Weights]
    apply: Callable[[Weights, PyTree, jax.Array, jax.Array | None], tuple[jax.Array, PyTree]]
    pretrained: Callable[[Weights], Weights] | None = None
    features: Callable[[Weights, PyTree], jax.Array] | None = None
    head: "Model | None" = None
    mappable: bool = True
    deterministic: bool = False
    dense: Callable[[Weights, PyTree, PyTree], tuple[jax.Array, PyTree]] | None = None
    members: Callable[[Weights, PyTree, jax.Array], tuple[jax.Array, jax.Array]] | None = None

    def start(self, key: jax.Array, x: PyTree) -> Weights:
        """The weights that training starts from: `init`, and then any pretrained tensors."""
        weights = jax.jit(self.init)(key, x)
        return self.pretrained(weights) if self.pretrained else weights

    def with_features(
        self, weights: Weights, x: PyTree, mask: jax.Array, key: jax.Array | None
    ) -> tuple[jax.Array, jax.Array, PyTree]:
        """`apply`, with the penultimate features of the same pass: `(outputs, features, stats)`."""
        marks: list[_Mark] = []
        token = _marks.set(marks)
        try:
            outputs, stats = self.apply(weights, x, mask, key)
        finally:
            _marks.reset(token)
        if not marks and self.features and key is None:
            return outputs, self.features(weights, x), stats
        last = max(reversed(marks), key=lambda mark: not mark.is_guess, default=None)
        # A value from inside the model's own jit, scan or vmap cannot be taken out of it.
        if not last or last.trace != get_opaque_trace_state() or len(last.features) != len(mask):
            raise InputError(
                "This method needs the model's features, and they cannot be found. Call "
                "ocljax.mark_features(h) in its forward pass, outside any jit, scan or vmap, on "
                "an array with the rows first."
            )
        return outputs, last.features.reshape(len(mask), -1).astype("float32"), stats


@dataclass(frozen=True)
class Adapted(Model):
    """A Flax module as a model. `mode_flags` gives the names of its train/eval switches."""

    mode_flags: Callable[[], set[str]] = set


def adapted(
    init: Callable[..., Weights], apply: Callable[..., Any], mode_flags: Callable[[], set[str]]
) -> Adapted:
    """Build an `Adapted` model whose `features` function gives the penultimate features."""

    def features(weights: Weights, x: PyTree) -> jax.Array:
        mask = jax.numpy.ones(len(jax.tree.leaves(x)[0]), bool)
        return Model(init, apply).with_features(weights, x, mask, None)[1]

    return Adapted(init, apply, features=features, mode_flags=mode_flags)
