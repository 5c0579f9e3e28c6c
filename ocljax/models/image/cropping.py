"""Flips and crops of a batch of images, drawn independently for each image."""

import jax
import jax.numpy as jnp

from ocljax.core.errors import InputError
from ocljax.core.randomness import below, fold, seed_of
from ocljax.core.rows import PyTree


def check_images(x: PyTree, reader: str) -> None:
    is_image = getattr(x, "ndim", None) == 4
    if not is_image or not (x.dtype == jnp.uint8 or jnp.issubdtype(x.dtype, jnp.floating)):
        raise InputError(
            f"{reader} needs images, as uint8 or floats shaped [rows, height, width, channels], "
            f"but it was given {jax.tree.map(lambda leaf: f'{leaf.dtype}{list(leaf.shape)}', x)}."
        )


def flip(key: jax.Array, x: jax.Array, axis: int = 2) -> jax.Array:
    """Mirror each image with probability 1/2: left to right, or top to bottom for axis 1."""
    flipped = below(seed_of(key), jnp.arange(len(x)), 2) == 1
    return jnp.where(flipped[:, None, None, None], jnp.flip(x, axis), x)


def random_crop(key: jax.Array, x: jax.Array) -> jax.Array:
    """A window of 7/8 of each side, anywhere in the image."""
    margins = [side // 8 for side in x.shape[1:3]]
    shape = (x.shape[1] - margins[0], x.shape[2] - margins[1], x.shape[3])
    tops, lefts = (
        below(fold(seed_of(key), axis), jnp.arange(len(x)), margin + 1)
        for axis, margin in enumerate(margins)
    )
    corners = jnp.stack([tops, lefts, jnp.zeros_like(tops)], 1)
    return jax.vmap(lambda image, corner: jax.lax.dynamic_slice(image, corner, shape))(x, corners)


def centre(x: jax.Array) -> jax.Array:
    """The central 7/8 of each side: 224 of 256."""
    rows, columns = (slice(side // 16, side // 16 + side - side // 8) for side in x.shape[1:3])
    return x[:, rows, columns]
