"""The pooling layers of the image models."""

import flax.linen as nn
import jax


def max_pool(x: jax.Array) -> jax.Array:
    """3×3 windows at stride 2, padded by 1."""
    return nn.max_pool(x, (3, 3), (2, 2), [(1, 1), (1, 1)])


def average_pool(x: jax.Array) -> jax.Array:
    """2×2 windows at stride 2. An odd last row or column is dropped."""
    rows, height, width, channels = x.shape
    x = x[:, : height // 2 * 2, : width // 2 * 2]
    return x.reshape(rows, height // 2, 2, width // 2, 2, channels).mean((2, 4))
