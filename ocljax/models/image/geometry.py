"""Warps and cutout on one image shaped `[height, width, channels]`.

As in Pillow, a warp is a 2×3 matrix from an output pixel's (x, y, 1) to where it is read.
"""

import jax
import jax.numpy as jnp

from ocljax.core.rows import Scalar


def warp(image: jax.Array, matrix: jax.Array) -> jax.Array:
    """Apply the affine `matrix` with nearest-neighbour sampling, and 0 outside the image."""
    y, x = jnp.indices(image.shape[:2]) + 0.5
    column, row = (jnp.floor(a * x + b * y + c).astype(jnp.int32) for a, b, c in matrix)
    return image.at[row, column].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def shear(x: Scalar = 0, y: Scalar = 0) -> jax.Array:
    return jnp.array([[1, x, 0], [y, 1, 0]], jnp.float32)


def translation(image: jax.Array, x: Scalar = 0, y: Scalar = 0) -> jax.Array:
    """The matrix of a translation by fractions of the width and the height."""
    return jnp.array([[1, 0, x * image.shape[1]], [0, 1, y * image.shape[0]]], jnp.float32)


def rotation(
    image: jax.Array, degrees: Scalar, scale: Scalar = 1, x: Scalar = 0, y: Scalar = 0
) -> jax.Array:
    """The matrix that rotates anticlockwise and scales about the centre, then translates.

    `x` and `y` are fractions of the width and the height.
    """
    height, width = image.shape[:2]
    cos, sin = jnp.cos(jnp.radians(degrees)) / scale, jnp.sin(jnp.radians(degrees)) / scale
    moved_x, moved_y = width * (0.5 + x), height * (0.5 + y)
    return jnp.array(
        [
            [cos, -sin, width / 2 - cos * moved_x + sin * moved_y],
            [sin, cos, height / 2 - sin * moved_x - cos * moved_y],
        ]
    )


def cutout(image: jax.Array, side: Scalar, x: Scalar, y: Scalar, fill: int) -> jax.Array:
    """Fill a square. Its `side` and its centre `x`, `y` are fractions of the image's size.

    `side` and `x` are relative to the width, and `y` to the height.
    """
    height, width = image.shape[:2]
    row, column = jnp.indices((height, width)) + 0.5
    distance = jnp.maximum(abs(column - x * width), abs(row - y * height))
    return jnp.where((distance < side * width / 2)[..., None], fill, image)
