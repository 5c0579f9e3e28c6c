"""Low-rank adaptation (Hu et al., 2022): a frozen kernel W acts as W + AB, and A and B train."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
from flax.traverse_util import flatten_dict, unflatten_dict

from ocljax.core.model import Model, Weights
from ocljax.core.rows import PyTree

FROZEN = "frozen"
"""The key in a LoRA model's `stats` that holds the backbone's frozen weights."""

_FACTORS = ("lora_a", "lora_b")


class Adapted(nn.Dense):
    """A dense layer with LoRA as in PEFT, with `lora_alpha` equal to the rank. B starts at zero."""

    rank: int = 1

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        y = super().__call__(x)
        uniform = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
        a = self.param(_FACTORS[0], uniform, (x.shape[-1], self.rank))
        b = self.param(_FACTORS[1], nn.initializers.zeros, (self.rank, self.features))
        return y + x.astype(y.dtype) @ a.astype(y.dtype) @ b.astype(y.dtype)


def merged_kernel(params: PyTree) -> jax.Array:
    """A dense layer's effective kernel: W + AB if it has adapters, and otherwise W."""
    if _FACTORS[0] not in params:
        return params["kernel"]
    return params["kernel"] + params[_FACTORS[0]] @ params[_FACTORS[1]]


def adapters_only(model: Model) -> Model:
    """Move the backbone from `params` to `stats`, so that only the adapters and the head train."""

    def split(weights: Weights) -> Weights:
        flat = flatten_dict(weights.params)
        frozen = {k: x for k, x in flat.items() if k[0] == "backbone" and k[-1] not in _FACTORS}
        trained = {k: x for k, x in flat.items() if k not in frozen}
        return Weights(unflatten_dict(trained), {FROZEN: unflatten_dict(frozen)})

    def joined(weights: Weights) -> Weights:
        flat = flatten_dict(weights.stats[FROZEN]) | flatten_dict(weights.params)
        return Weights(unflatten_dict(flat), {})

    def pretrained(weights: Weights) -> Weights:
        assert model.pretrained
        loaded = model.pretrained(Weights(weights.stats[FROZEN], {}))
        return weights._replace(stats={FROZEN: loaded.params})

    return _held_as(model, split, joined, model.pretrained and pretrained)


def sharing(model: Model, frozen: PyTree | None) -> Model:
    """An adapted model whose weights leave out `frozen`, so that runs and their copies share it.

    To count FLOPs, `frozen` may hold only shapes. If it is None, the model can only be initialised.
    """

    def joined(weights: Weights) -> Weights:
        assert frozen is not None, "This model was built without its frozen weights."
        return weights._replace(stats={FROZEN: jax.tree.map(_as_array, frozen)})

    return _held_as(model, lambda weights: weights._replace(stats={}), joined, None)


def _as_array(leaf: Any) -> jax.Array:
    is_shape = isinstance(leaf, jax.ShapeDtypeStruct)
    return jax.numpy.zeros(leaf.shape, leaf.dtype) if is_shape else leaf


def _held_as(
    model: Model,
    split: Callable[[Weights], Weights],
    joined: Callable[[Weights], Weights],
    pretrained: Callable[[Weights], Weights] | None,
) -> Model:
    """`model` with its weights rearranged by `split`, which `joined` undoes. `stats` stay fixed."""
    features = model.features
    assert features
    return dataclasses.replace(
        model,
        init=lambda key, x: split(model.init(key, x)),
        apply=lambda weights, *batch: (model.apply(joined(weights), *batch)[0], weights.stats),
        features=lambda weights, x: features(joined(weights), x),
        pretrained=pretrained,
    )
