"""FixMatch's augmentations, after the recipes of WILDS (Sagawa et al., 2022).

Each is `(key, x) -> x` on a batch shaped `[rows, height, width, channels]`, keeps the shape and
the dtype, and augments each image independently.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from ocljax.core.errors import InputError
from ocljax.models.image import colour, geometry
from ocljax.models.image.cropping import check_images, flip
from ocljax.models.precision import on_cpu

GREY = 127
OPERATIONS = (
    *("identity", "autocontrast", "equalise", "posterise", "solarise"),
    *("brightness", "colour", "contrast", "sharpness"),
    *("rotate", "shear x", "shear y", "translate x", "translate y"),
)

# PovertyMap's blue, green and red, which are its first three bands.
VISIBLE_MEAN = (0.059183, 0.088619, 0.104145)
VISIBLE_SD = (0.022926, 0.031880, 0.051458)


def weak_augment(key: jax.Array, x: jax.Array) -> jax.Array:
    """A horizontal flip.

    >>> weak_augment(jax.random.key(0), jnp.zeros((2, 8, 8, 3), jnp.uint8)).shape
    (2, 8, 8, 3)

    Args:
        key: A JAX random key.
        x: Images, shaped `[rows, height, width, channels]`.
    """
    check_images(x, "FixMatch")
    return flip(key, x)


def strong_augment(key: jax.Array, x: jax.Array) -> jax.Array:
    """`strong_rgb` for uint8 images, and `strong_multispectral` for floats.

    >>> strong_augment(jax.random.key(0), jnp.zeros((2, 8, 8, 4))).shape
    (2, 8, 8, 4)

    Args:
        key: A JAX random key.
        x: Images, shaped `[rows, height, width, channels]`.
    """
    check_images(x, "FixMatch")
    return (strong_rgb if x.dtype == jnp.uint8 else strong_multispectral)(key, x)


def strong_rgb(key: jax.Array, x: jax.Array) -> jax.Array:
    """A flip, two of `OPERATIONS` at uniform magnitudes, and a grey cutout."""
    check_images(x, "FixMatch")
    if x.dtype != jnp.uint8 or x.shape[-1] not in (1, 3):
        raise InputError(
            f"The RGB augmentation needs uint8 images of 3 channels or 1, not {x.dtype} images of "
            f"{x.shape[-1]}. Give other images as standardised floats."
        )

    def one_image(image: jax.Array, draws: jax.Array) -> jax.Array:
        def step(image: jax.Array, drawn: jax.Array) -> tuple[jax.Array, None]:
            return operate(image, (drawn[0] * len(OPERATIONS)).astype(jnp.int32), drawn[1]), None

        image, _ = jax.lax.scan(step, image, draws[:4].reshape(2, 2))
        return geometry.cutout(image, draws[4] / 2, draws[5], draws[6], GREY)

    flip_key, key = jax.random.split(key)
    x, draws = flip(flip_key, x), jax.random.uniform(key, (len(x), 7))
    # One image at a time, a CPU computes only the operations drawn. An accelerator is quicker
    # computing all of them for the whole batch.
    if on_cpu():
        return jax.lax.map(lambda pair: one_image(*pair), (x, draws))
    return jax.vmap(one_image)(x, draws)


def operate(image: jax.Array, number: jax.Array, magnitude: jax.Array) -> jax.Array:
    """`OPERATIONS[number]` on one uint8 image, at a magnitude in [0, 1)."""
    factor, signed = 0.05 + 0.9 * magnitude, 2 * magnitude - 1
    recolourings: list[Callable[[jax.Array], jax.Array]] = [
        lambda pixels: pixels,
        colour.autocontrast,
        colour.equalise,
        partial(colour.posterise, bits=4 + jnp.floor(5 * magnitude)),
        partial(colour.solarise, threshold=jnp.floor(256 * magnitude)),
        *(
            partial(enhance, factor=factor)
            for enhance in (colour.brightness, colour.saturation, colour.contrast, colour.sharpness)
        ),
    ]
    warps = [
        geometry.rotation(image, 30 * signed),
        geometry.shear(x=0.3 * signed),
        geometry.shear(y=0.3 * signed),
        geometry.translation(image, x=0.3 * signed),
        geometry.translation(image, y=0.3 * signed),
    ]
    # A switch takes its last branch for any number past it, so all the warps share one.
    warp = partial(geometry.warp, matrix=jnp.stack(warps)[number - len(recolourings)])
    branches = [lambda x, f=f: f(x).astype(x.dtype) for f in (*recolourings, warp)]
    pixels = jax.lax.switch(number, branches, image.astype(jnp.float32))
    return jnp.clip(jnp.round(pixels), 0, 255).astype(jnp.uint8)


def strong_multispectral(key: jax.Array, x: jax.Array) -> jax.Array:
    """Both flips, an affine warp, colour jitter and a cutout, on standardised bands.

    The first three bands are taken as PovertyMap's blue, green and red. Images with fewer get no
    colour jitter.
    """
    check_images(x, "FixMatch")
    if x.dtype == jnp.uint8:
        raise InputError("The multispectral augmentation needs standardised floats, not uint8.")

    def one_image(image: jax.Array, draws: jax.Array) -> jax.Array:
        turn, zoom, right, down = 2 * draws[:4] - 1
        matrix = geometry.rotation(image, 10 * turn, 1 + zoom / 10, right / 10, down / 10)
        image = geometry.warp(image, matrix)
        if image.shape[-1] >= 3:
            image = jitter_visible(image, 0.2 + 1.6 * draws[4:7], (2 * draws[7] - 1) / 10)
        return geometry.cutout(image, draws[8] / 2, draws[9], draws[10], 0)

    across, upside_down, key = jax.random.split(key, 3)
    x = flip(upside_down, flip(across, x), axis=1)
    return jax.vmap(one_image)(x, jax.random.uniform(key, (len(x), 11)))


def jitter_visible(image: jax.Array, factors: jax.Array, hue: jax.Array) -> jax.Array:
    """Scale the brightness, contrast and saturation of the visible bands, then turn their hue."""
    mean, sd = jnp.array(VISIBLE_MEAN), jnp.array(VISIBLE_SD)
    rgb = (image[..., :3] * sd + mean)[..., ::-1]
    for change, factor in zip(
        (colour.brightness, colour.contrast, colour.saturation), factors, strict=True
    ):
        rgb = jnp.clip(change(rgb, factor), 0, 1)
    visible = (colour.shift_hue(rgb, hue)[..., ::-1] - mean) / sd
    return jnp.concatenate([visible.astype(image.dtype), image[..., 3:]], -1)
