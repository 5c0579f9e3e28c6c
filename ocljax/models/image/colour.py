"""Colour operations on one image shaped `[height, width, channels]`.

Operations that Pillow also has match Pillow's, on floats from 0 to 255.
"""

import jax
import jax.numpy as jnp

from ocljax.core.rows import Scalar


def grey(image: jax.Array) -> jax.Array:
    """The luminance of an RGB image, as one channel. A one-channel image is returned unchanged."""
    if image.shape[-1] == 1:
        return image
    return (image * jnp.array([0.299, 0.587, 0.114])).sum(-1, keepdims=True)


def blend(plain: Scalar, image: jax.Array, factor: Scalar) -> jax.Array:
    """Interpolate from `plain` at factor 0 to `image` at factor 1."""
    return plain + factor * (image - plain)


def brightness(image: jax.Array, factor: Scalar) -> jax.Array:
    return blend(0, image, factor)


def saturation(image: jax.Array, factor: Scalar) -> jax.Array:
    return blend(grey(image), image, factor)


def contrast(image: jax.Array, factor: Scalar) -> jax.Array:
    return blend(grey(image).mean(), image, factor)


def sharpness(image: jax.Array, factor: Scalar) -> jax.Array:
    """Blend with a smoothed image, whose outermost pixels are the original's."""
    if min(image.shape[:2]) < 3:
        return image
    columns = image[:-2] + image[1:-1] + image[2:]
    window = columns[:, :-2] + columns[:, 1:-1] + columns[:, 2:]
    return blend(image.at[1:-1, 1:-1].set((window + 4 * image[1:-1, 1:-1]) / 13), image, factor)


def autocontrast(image: jax.Array) -> jax.Array:
    """Stretch each channel to the full range."""
    low, high = image.min((0, 1)), image.max((0, 1))
    return jnp.where(high > low, (image - low) * 255 / jnp.maximum(high - low, 1), image)


def equalise(image: jax.Array) -> jax.Array:
    """Flatten each channel's histogram."""

    def one_channel(levels: jax.Array) -> jax.Array:
        counts = jnp.bincount(levels.ravel(), length=256)
        step = (levels.size - counts[levels.max()]) // 255
        table = (jnp.cumsum(counts) - counts + step // 2) // jnp.maximum(step, 1)
        return jnp.where(step > 0, jnp.minimum(table, 255)[levels], levels)

    return jax.vmap(one_channel, -1, -1)(image.astype(jnp.int32)).astype(image.dtype)


def posterise(image: jax.Array, bits: Scalar) -> jax.Array:
    """Keep each value's highest bits."""
    dropped = 8 - jnp.asarray(bits, jnp.int32)
    return (image.astype(jnp.int32) >> dropped << dropped).astype(image.dtype)


def solarise(image: jax.Array, threshold: Scalar) -> jax.Array:
    """Invert the values from `threshold` up."""
    return jnp.where(image >= threshold, 255 - image, image)


def shift_hue(image: jax.Array, turns: Scalar) -> jax.Array:
    """Turn an RGB image's hue, keeping its HSV saturation and value."""
    red, green, blue = jnp.split(image, 3, -1)
    value = image.max(-1, keepdims=True)
    chroma = value - image.min(-1, keepdims=True)
    divisor = jnp.where(chroma > 0, chroma, 1)
    sixths = 6 * turns + jnp.where(
        value == red,
        (green - blue) / divisor,
        jnp.where(value == green, 2 + (blue - red) / divisor, 4 + (red - green) / divisor),
    )
    phase = (jnp.array([5, 3, 1]) + sixths) % 6
    return value - chroma * jnp.clip(jnp.minimum(phase, 4 - phase), 0, 1)
