"""One convolution layer, computed natively or as matrix products, with the same parameters."""

from functools import partial
from typing import Literal, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp

Convolution: TypeAlias = Literal["auto", "native", "matmul"]
Pair: TypeAlias = tuple[jax.Array, jax.Array]


class Conv(nn.Module):
    """A square convolution without bias, padded by half its size as PyTorch's are."""

    features: int
    size: int
    stride: int = 1
    native: bool = True

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape = (self.size, self.size, x.shape[-1], self.features)
        he_normal = nn.initializers.variance_scaling(2, "fan_out", "normal")
        kernel = self.param("kernel", he_normal, shape).astype(x.dtype)
        return (native if self.native else matmul)(x, kernel, self.stride)


def native(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    return _correlate(x, kernel, stride, [(len(kernel) // 2,) * 2] * 2)


def matmul(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """The same function, with a backward pass that is fast on a CPU."""
    if len(kernel) > 1:
        return _spatial(x, kernel, stride)
    x = x[:, ::stride, ::stride]
    return (_flat(x) @ kernel[0, 0]).reshape(*x.shape[:3], -1)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _spatial(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    return native(x, kernel, stride)


def _forward(x: jax.Array, kernel: jax.Array, stride: int) -> tuple[jax.Array, Pair]:
    return native(x, kernel, stride), (x, kernel)


def _backward(stride: int, saved: Pair, dy: jax.Array) -> Pair:
    x, kernel = saved
    dx = _input_gradient(dy, kernel, stride)[:, : x.shape[1], : x.shape[2]]
    return dx, _kernel_gradient(x, dy, len(kernel), stride)


_spatial.defvjp(_forward, _backward)


def _input_gradient(dy: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """One plain convolution for each position within a stride, so no zeros are multiplied."""
    half = len(kernel) // 2

    def phase(*offsets: int) -> jax.Array:
        row, column = ((offset + half) % stride for offset in offsets)
        taps = kernel[row::stride, column::stride]
        after = [(offset + half) // stride for offset in offsets]
        padding = [(taps.shape[axis] - 1 - after[axis], after[axis]) for axis in (0, 1)]
        return _correlate(dy, taps[::-1, ::-1].swapaxes(2, 3), 1, padding)

    rows = [jnp.stack([phase(i, j) for j in range(stride)], 3) for i in range(stride)]
    return jnp.stack(rows, 2).reshape(len(dy), stride * dy.shape[1], stride * dy.shape[2], -1)


def _kernel_gradient(x: jax.Array, dy: jax.Array, size: int, stride: int) -> jax.Array:
    """Shifted copies and one matrix product."""
    channels, features = x.shape[-1], dy.shape[-1]
    if stride > 1:
        patches = _shifts(_shifts(x, 2, size, stride), 1, size, stride)
        return _summed_outer(patches, dy).reshape(size, size, channels, features)
    # Shifting the rows of one side and the columns of the other takes 2k copies in place of k².
    products = _summed_outer(_shifts(x, 1, size, 1), _shifts(dy, 2, size, 1))
    return products.reshape(size, channels, size, features).swapaxes(1, 2)[:, ::-1]


def _shifts(x: jax.Array, axis: int, size: int, stride: int) -> jax.Array:
    """Each window's pixels along one axis, side by side in the channels."""
    length = x.shape[axis]
    x = jnp.pad(x, [(size // 2,) * 2 if a == axis else (0, 0) for a in range(4)])
    taps = [jax.lax.slice_in_dim(x, tap, tap + length, stride, axis) for tap in range(size)]
    return jnp.concatenate(taps, -1)


def _summed_outer(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum("pa,pb->ab", _flat(a), _flat(b))


def _flat(x: jax.Array) -> jax.Array:
    return x.reshape(-1, x.shape[-1])


def _correlate(x: jax.Array, kernel: jax.Array, stride: int, padding: list) -> jax.Array:
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
