"""One convolution layer, computed natively or as matrix products, with the same parameters."""

from typing import Literal, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp

Convolution: TypeAlias = Literal["auto", "native", "matmul"]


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
    half = len(kernel) // 2
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), [(half, half)] * 2, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def matmul(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    k, (_, h, w, _) = len(kernel), x.shape
    x = jnp.pad(x, [(0, 0), (k // 2, k // 2), (k // 2, k // 2), (0, 0)])
    taps = [x[:, i : i + h : stride, j : j + w : stride] for i in range(k) for j in range(k)]
    return jnp.concatenate(taps, -1) @ kernel.reshape(-1, kernel.shape[-1])
