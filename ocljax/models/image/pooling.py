"""The pooling layers of the image models."""

from itertools import product

import flax.linen as nn
import jax
import jax.numpy as jnp

from ocljax.models.precision import widened


@jax.custom_vjp
def max_pool(x: jax.Array) -> jax.Array:
    """3×3 windows at stride 2, padded by 1. Of equal values, the first gets the gradient."""
    return nn.max_pool(x, (3, 3), (2, 2), [(1, 1), (1, 1)])


def _forward(x: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    _, height, width, _ = x.shape
    padded = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=-jnp.inf)
    best, *others = (
        padded[:, row : row + height : 2, column : column + width : 2]
        for row, column in product(range(3), repeat=2)
    )
    # Not `== maximum`: XLA may compute `x` twice, and round it differently each time.
    winner = jnp.zeros(best.shape, jnp.int8)
    for tap, values in enumerate(others, 1):
        winner, best = jnp.where(values > best, tap, winner), jnp.maximum(values, best)
    # An empty array carries the input's shape to the backward pass.
    return best, (winner, x[:0])


def _backward(saved: tuple[jax.Array, jax.Array], dy: jax.Array) -> tuple[jax.Array]:
    """Each pixel collects from the windows that it won. XLA's scatter is slow on a CPU."""
    (winner, empty), (rows, height, width, channels) = saved, dy.shape
    winner, dy = (jnp.pad(a, [(0, 0), (0, 1), (0, 1), (0, 0)]) for a in (winner, dy))
    row, column = jnp.indices((2, 1, 2, 1), jnp.int8)[::2]
    dx = jnp.zeros((), dy.dtype)
    for down, right in product((0, 1), repeat=2):
        i, j = row + 1 - 2 * down, column + 1 - 2 * right
        tap = jnp.where((i >= 0) & (j >= 0), 3 * i + j, -1)
        window = jnp.s_[:, down : down + height, None, right : right + width, None]
        dx += jnp.where(winner[window] == tap, dy[window], 0)
    dx = dx.reshape(rows, 2 * height, 2 * width, channels)
    return (dx[:, : empty.shape[1], : empty.shape[2]],)


max_pool.defvjp(_forward, _backward)


def average_pool(x: jax.Array) -> jax.Array:
    """2×2 windows at stride 2. An odd last row or column is dropped."""
    rows, height, width, channels = x.shape
    x = x[:, : height // 2 * 2, : width // 2 * 2]
    return _window_means(x.reshape(rows, height // 2, 2, width // 2, 2, channels))


@jax.custom_jvp
def _window_means(x: jax.Array) -> jax.Array:
    """A CPU adds four slices sooner than it reduces, but their gradients would each be padded."""
    taps = (widened(x[:, :, row, :, column]) for row, column in product(range(2), repeat=2))
    return (sum(taps, jnp.zeros(())) / 4).astype(x.dtype)


_window_means.defjvps(lambda dx, *_: dx.mean((2, 4)))
