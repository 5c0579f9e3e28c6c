"""The network of the table recipe: embeddings for categories, then several dense networks."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field

from ocljax.core.errors import InputError
from ocljax.core.model import Model, Weights, mark_features
from ocljax.core.settings import BelowOne, Count, Size, checked
from ocljax.models.linen import from_linen
from ocljax.models.table.dense import Dense, dense_model

# An embedding moves only when its category is in the batch, so it takes longer steps.
_GAIN = 4.0
_ANCHOR_COLUMNS = 4


class Tabular(nn.Module):
    outputs: int
    hidden: tuple[int, ...]
    dropout: float
    embedding: int
    categories: tuple[int, ...]
    members: int
    hints: int
    anchored: bool
    output_gain: float

    @nn.compact
    def __call__(self, x: jax.Array, train: bool, apart: bool = False) -> Any:
        """The members' mean outputs; and with `apart`, also each member's own."""
        x = x.reshape(len(x), -1)
        last = self.hints * self.outputs + self.anchored * _ANCHOR_COLUMNS
        if (width := x.shape[1] - last) < len(self.categories):
            raise InputError(
                f"categories, hints and anchored need {len(self.categories) + last} columns, and "
                f"the rows have {x.shape[1]}."
            )
        x, given = self._embedded(x[:, :width]), x[:, width:]
        hidden, each = zip(
            *(self._member(n, x, given, train) for n in range(self.members)), strict=True
        )
        mark_features(jnp.concatenate(hidden, 1))
        outputs = sum(each) / self.members
        if self.anchored:
            _, _, zero, is_unsigned = jnp.split(given, _ANCHOR_COLUMNS, 1)
            outputs = jnp.where(is_unsigned > 0, jnp.maximum(outputs, zero), outputs)
        return (outputs, jnp.stack(each)) if apart else outputs

    def _embedded(self, x: jax.Array) -> jax.Array:
        if not (sizes := self.categories):
            return x
        # Start at zero, so that a category which was never seen has no effect.
        table = self.param("embeddings", nn.initializers.zeros, (sum(sizes), self.embedding))
        codes = jnp.clip(x[:, : len(sizes)].astype(int), 0, np.array(sizes) - 1)
        embedded = _GAIN * table[codes + np.cumsum([0, *sizes[:-1]])]
        return jnp.concatenate([embedded.reshape(len(x), -1), x[:, len(sizes) :]], 1)

    def _member(
        self, number: int, x: jax.Array, given: jax.Array, train: bool
    ) -> tuple[jax.Array, jax.Array]:
        """Run one member of the ensemble. Returns its last hidden layer and its outputs."""
        for width in self.hidden:
            # With only categories every input starts at 0, where a ReLU would pass no gradient.
            x = Dense(width, bias_init=nn.initializers.constant(0.01))(x)
            x = nn.Dropout(self.dropout, deterministic=not train)(nn.relu(x))
        head = Dense(self.outputs, name=f"output_{number}" if number else "output")
        outputs = head(self.output_gain * x)
        if self.hints:
            # All classes share a hint's weight, so it also works for a class that has never come
            # several times in a row.
            weights = Dense(self.hints)(x) + (np.arange(self.hints) == self.hints - 1)
            outputs += (weights[..., None] * given.reshape(len(x), self.hints, -1)).sum(1)
        return x, given[:, :1] + given[:, 1:2] * outputs if self.anchored else outputs


@checked
def tabular(
    outputs: Size,
    hidden: tuple[Size, ...] = (64, 64),
    *,
    dropout: BelowOne = 0.0,
    embedding: Size = 8,
    categories: tuple[Size, ...] = (),
    members: Size = 3,
    output_gain: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None,
    hints: Count = 0,
    anchored: bool = False,
) -> Model:
    """A network for tables, which in a config brings its own encoding and training recipe.

    >>> import jax, numpy as np
    >>> model, x = tabular(3, categories=(5000,)), np.array([[4711, 0.5], [12, -1.0]])
    >>> model.apply(model.start(jax.random.key(0), x), x, np.ones(2, bool), None)[0].shape
    (2, 3)

    Args:
        outputs: The number of classes, or 1 for a regression.
        hidden: Each hidden layer's width.
        dropout: The share of hidden units that training drops.
        embedding: The size of each category's embedding.
        categories: The first columns hold codes from 0, and this is how many each has. A config
            that reads a table sets it, and `hints` and `anchored`.
        members: How many networks are trained, each on its own loss. Their outputs are averaged.
        output_gain: A factor on the last hidden layer. By default it is log₂ of the classes, since
            many classes need logits that lie further apart.
        hints: The last columns are this many scores for each class. Their weighted sum is added to
            the logits.
        anchored: The last four columns are a level to add to the output, a unit to multiply it by,
            a lower bound, and a flag for whether that bound applies.
    """
    if anchored and (hints or outputs > 1):
        raise InputError("anchored is for a regression, which has one output and no hints.")
    gain = output_gain or math.log2(max(outputs, 2))
    module = Tabular(
        outputs, hidden, dropout, embedding, categories, members, hints, anchored, gain
    )
    if members == 1 and not (categories or hints or anchored):
        return dense_model(module, deterministic=not dropout)

    def apart(weights: Weights, x: jax.Array, key: jax.Array) -> Any:
        return module.apply({"params": weights.params}, x, True, True, rngs={"dropout": key})

    return dataclasses.replace(from_linen(module), deterministic=not dropout, members=apart)


def shifted(weights: Weights, offsets: jax.Array) -> Weights:
    """Add `offsets` to the output layers' biases, and so to the model's outputs."""
    heads = {name: own for name, own in weights.params.items() if name.startswith("output")}
    heads = {name: {**own, "bias": own["bias"] + offsets} for name, own in heads.items()}
    return weights._replace(params={**weights.params, **heads})


def regrown(arrays: Mapping[str, Any], old: Sequence[int], new: Sequence[int]) -> dict[str, Any]:
    """Grow each embedding table in `arrays` with zeros, from `old` to `new` codes per column."""
    ends = np.repeat(np.cumsum(old, dtype=int), np.subtract(new, old, dtype=int))
    tables = {name: x for name, x in arrays.items() if name.endswith("embeddings")}
    return {**arrays, **{name: np.insert(x, ends, 0, axis=-2) for name, x in tables.items()}}
