"""PyTorch's batch norm, with padding kept out of the statistics."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from ocljax.models.precision import widened

MOMENTUM = 0.9
EPSILON = 1e-5


def moments(x: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each channel's mean and variance over the real images; zeros if there are none."""
    x, real = widened(x), mask[:, None, None, None]
    count = jnp.maximum(mask.sum() * x.shape[1] * x.shape[2], 1)
    mean = jnp.where(real, x, 0).sum((0, 1, 2)) / count
    return mean, jnp.where(real, (x - mean) ** 2, 0).sum((0, 1, 2)) / count


class BatchNorm(nn.Module):
    train: bool

    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        channels = (x.shape[-1],)
        scale = self.param("scale", nn.initializers.ones, channels)
        bias = self.param("bias", nn.initializers.zeros, channels)
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, channels)
        running_var = self.variable("batch_stats", "var", jnp.ones, channels)
        mean, var = running_mean.value, running_var.value
        if self.train:
            mean, var = moments(x, mask)
            count = mask.sum() * x.shape[1] * x.shape[2]
            rate = jnp.where(count > 1, 1 - MOMENTUM, 0)
            running_mean.value += rate * (mean - running_mean.value)
            running_var.value += rate * (
                var * count / jnp.maximum(count - 1, 1) - running_var.value
            )
        y = (x - mean) * (scale * jax.lax.rsqrt(var + EPSILON)) + bias
        return jnp.where(mask[:, None, None, None], y, 0).astype(x.dtype)
