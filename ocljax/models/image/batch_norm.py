"""PyTorch's batch norm, with padding kept out of the statistics."""

from typing import NamedTuple, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp

from ocljax.core.errors import InputError
from ocljax.models.precision import widened

MOMENTUM = 0.9
EPSILON = 1e-5

Kept: TypeAlias = dict[str, jax.Array]


class Prepared(NamedTuple):
    """The part of batch norm that needs no weights, which several layers can share.

    In training, `maps` are standardised by the batch's `mean` and `var`. In eval mode they are
    untouched, and there are no statistics.
    """

    maps: jax.Array
    mean: jax.Array | None = None
    var: jax.Array | None = None

    def join(self, other: "Prepared") -> "Prepared":
        """Concatenate `other`'s channels after these."""
        return jax.tree.map(lambda *parts: jnp.concatenate(parts, -1), self, other)


def prepare(x: jax.Array, mask: jax.Array, train: bool) -> Prepared:
    return _standardise(x, mask) if train else Prepared(x)


def _gradients(
    prepared: Prepared, mask: jax.Array, scale: jax.Array, dy: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The gradients of `maps * scale + bias` with respect to the raw input, scale and bias.

    Two sums over the maps serve all three.
    """
    z, dy = prepared.maps, widened(_only_once(dy))
    by_scale, by_bias = _image_sums(dy * z), _image_sums(dy)
    assert prepared.var is not None
    centred = dy - _averaged(by_bias, z, mask) - z * _averaged(by_scale, z, mask)
    dx = centred * (scale * _factor(prepared.var, mask))
    return dx.astype(z.dtype), by_scale.sum(0), by_bias.sum(0)


@jax.custom_jvp
def _only_once(dy: jax.Array) -> jax.Array:
    """The identity, but raises if differentiated.

    `_gradients` treats the batch statistics as constants, so a second derivative would be wrong.
    """
    return dy


@_only_once.defjvp
def _refuse(primals: object, tangents: object) -> tuple[jax.Array, jax.Array]:
    raise InputError(
        "The ResNets and DenseNet have a hand-written gradient with no rule for its own gradient, "
        "so jax.grad cannot go through their training. Train a head on their frozen features, or "
        "use a Flax module of your own."
    )


def _tracked(kept: Kept, batch: Prepared, mask: jax.Array) -> Kept:
    """The running statistics after a batch."""
    assert batch.mean is not None
    assert batch.var is not None
    count = _count(batch.maps, mask)
    rate, mean, var = jnp.where(count > 1, 1 - MOMENTUM, 0), kept["mean"], kept["var"]
    return {
        "mean": mean + rate * (batch.mean - mean),
        "var": var + rate * (batch.var * count / jnp.maximum(count - 1, 1) - var),
    }


class BatchNorm(nn.Module):
    train: bool

    @nn.compact
    def __call__(self, x: jax.Array | Prepared, mask: jax.Array) -> jax.Array:
        maps = x.maps if isinstance(x, Prepared) else x
        channels = maps.shape[-1:]
        scale = self.param("scale", nn.initializers.ones, channels)
        bias = self.param("bias", nn.initializers.zeros, channels)
        kept_mean = self.variable("batch_stats", "mean", jnp.zeros, channels)
        kept_var = self.variable("batch_stats", "var", jnp.ones, channels)
        if not self.train:
            scale = scale * jax.lax.rsqrt(kept_var.value + EPSILON)
            return ((maps - kept_mean.value) * scale + bias).astype(maps.dtype)
        y = _scaled(x, scale, bias) if isinstance(x, Prepared) else _normalise(x, mask, scale, bias)
        kept = {"mean": kept_mean.value, "var": kept_var.value}
        kept_mean.value, kept_var.value = _tracked(kept, y, mask).values()
        return y.maps


def _scaled(x: Prepared, scale: jax.Array, bias: jax.Array) -> Prepared:
    return x._replace(maps=(x.maps * scale + bias).astype(x.maps.dtype))


def _count(x: jax.Array, mask: jax.Array) -> jax.Array:
    return mask.sum() * x.shape[1] * x.shape[2]


def _image_sums(x: jax.Array) -> jax.Array:
    return x.reshape(len(x), -1, x.shape[-1]).sum(1)


def _averaged(sums: jax.Array, x: jax.Array, mask: jax.Array) -> jax.Array:
    """Each channel's mean over the real images; zero if there are none."""
    return jnp.where(mask[:, None], sums, 0).sum(0) / jnp.maximum(_count(x, mask), 1)


def _moments(x: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
    mean = _averaged(_image_sums(widened(x)), x, mask)
    return mean, _averaged(_image_sums((x - mean) ** 2), x, mask)


def _factor(var: jax.Array, mask: jax.Array) -> jax.Array:
    """1 / sd, and zero for padding, which would otherwise grow from layer to layer."""
    return jnp.where(mask[:, None, None, None], jax.lax.rsqrt(var + EPSILON), 0)


@jax.custom_vjp
def _standardise(x: jax.Array, mask: jax.Array) -> Prepared:
    """Standardise `x` by the batch's statistics.

    The custom gradient halves the passes over memory. The returned statistics get no gradient.
    """
    mean, var = _moments(x, mask)
    return Prepared(((x - mean) * _factor(var, mask)).astype(x.dtype), mean, var)


def _forward(x: jax.Array, mask: jax.Array) -> tuple[Prepared, tuple]:
    prepared = _standardise(x, mask)
    return prepared, (prepared, mask)


def _backward(saved: tuple, cotangent: Prepared) -> tuple[jax.Array, None]:
    prepared, mask = saved
    return _gradients(prepared, mask, jnp.ones(()), cotangent.maps)[0], None


_standardise.defvjp(_forward, _backward)


@jax.custom_vjp
def _normalise(x: jax.Array, mask: jax.Array, scale: jax.Array, bias: jax.Array) -> Prepared:
    return _scaled(_standardise(x, mask), scale, bias)


def _normalise_forward(
    x: jax.Array, mask: jax.Array, scale: jax.Array, bias: jax.Array
) -> tuple[Prepared, tuple]:
    prepared = _standardise(x, mask)
    return _scaled(prepared, scale, bias), (prepared, mask, scale)


def _normalise_backward(saved: tuple, cotangent: Prepared) -> tuple:
    prepared, mask, scale = saved
    dx, dscale, dbias = _gradients(prepared, mask, scale, cotangent.maps)
    return dx, None, dscale.astype(scale.dtype), dbias.astype(scale.dtype)


_normalise.defvjp(_normalise_forward, _normalise_backward)
