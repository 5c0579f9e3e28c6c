"""A backbone and a head as one model, with the parts that freezing needs."""

import dataclasses
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

from ocljax.core.mixed_rows import unmixed
from ocljax.core.model import Model, Weights
from ocljax.core.rows import PyTree
from ocljax.models.hash_keys import hash_key
from ocljax.models.linen import from_linen
from ocljax.models.table.dense import dense_model


class Headed(nn.Module):
    """A backbone, then a head. For `x = (inputs, columns)`, the columns join the features."""

    backbone: nn.Module
    head: nn.Module

    def __call__(self, x: PyTree, mask: jax.Array, train: bool) -> jax.Array:
        return self.head(self._features(x, mask, train), train)

    def features(self, x: PyTree) -> jax.Array:
        return self._features(x, jnp.ones(len(jax.tree.leaves(x)[0]), bool), False)

    def _features(self, x: PyTree, mask: jax.Array, train: bool) -> jax.Array:
        if not (isinstance(x, tuple) and len(x) == 2):
            return self.backbone(x, mask, train)
        return jnp.concatenate([self.backbone(x[0], mask, train), x[1]], 1)


def with_head(
    backbone: nn.Module,
    head: nn.Module,
    pretrained: Callable[[Weights], Weights] | None,
    mappable: bool = True,
) -> Model:
    """Join a backbone and a head into one `Model`.

    Its weights are `params["backbone"]` and `params["head"]`; `Model.head` takes the latter. The
    head must be made of dense layers, and have a `has_dropout` attribute.
    """
    module = Headed(backbone, head)
    whole = from_linen(module)

    def features(weights: Weights, x: PyTree) -> jax.Array:
        variables = {"params": weights.params, **weights.stats}
        return jnp.asarray(module.apply(variables, x, method=Headed.features))

    return dataclasses.replace(
        whole,
        init=lambda key, x: whole.init(hash_key(key), x),
        pretrained=pretrained,
        features=features,
        head=dense_model(head, deterministic=not head.has_dropout),
        mappable=mappable,
    )


def on_mixed_rows(model: Model, width: int) -> Model:
    """Adapt a model of `(inputs, columns)` pairs to `MixedRows` with `width` table columns."""
    features = model.features
    return dataclasses.replace(
        model,
        init=lambda key, x: model.init(key, unmixed(x, width)),
        apply=lambda weights, x, *rest: model.apply(weights, unmixed(x, width), *rest),
        features=features and (lambda weights, x: features(weights, unmixed(x, width))),
        dense=None,
    )
