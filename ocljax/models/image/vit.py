"""The vision transformer (Dosovitskiy et al., 2021), and DINOv2 (Oquab et al., 2024)."""

import math
from functools import partial
from pathlib import Path
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ocljax.core.errors import InputError
from ocljax.core.model import Model
from ocljax.core.randomness import fold, seed_of
from ocljax.core.rows import PyTree
from ocljax.core.settings import Size, checked
from ocljax.models import hub, transformer
from ocljax.models.backbone import with_head
from ocljax.models.image import vision
from ocljax.models.image.vision import Augmentation, ImageBackbone, LinearHead, Means, Spreads
from ocljax.models.lora import adapters_only
from ocljax.models.precision import Precision, compute_dtype, products_in, widened
from ocljax.models.pretrained import load_backbone
from ocljax.models.resolved import PREPROCESSOR, resolved
from ocljax.models.transformer import PRODUCTS, Attention, FeedForward, Sizes, normal

DINOV2 = "facebook/dinov2-small"

_STEM = "embeddings.patch_embeddings.projection"
_RENAMED = {
    r"^(vit|dinov2)\.": "",
    r"attention\.attention\.(q|k|v)(uery|ey|alue)\.": r"attention.\1_lin.",
    r"attention\.output\.dense": "attention.out_lin",
    r"intermediate\.dense|mlp\.fc1": "ffn.lin1",
    r"output\.dense|mlp\.fc2": "ffn.lin2",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
}
_HALF = {"image_mean": [0.5], "image_std": [0.5]}


class Config(Sizes):
    image_size: Size = 224
    patch_size: Size = 16
    qkv_bias: Literal[True] = True
    use_swiglu_ffn: Literal[False] = False
    mlp_ratio: float = 4
    layerscale_value: float = 1.0
    image_mean: Means = vision.IMAGENET_MEAN
    image_std: Spreads = vision.IMAGENET_SD


def vit_config(weights: str, revision: str = hub.MAIN) -> Config:
    hub.check_family(weights, revision, "vit")
    given = resolved("config", weights, revision)
    given = (_HALF if given["model_type"] == "vit" else {}) | given
    given |= resolved("images", weights, revision)
    config = hub.validated(Config, given, weights, "a vision transformer that ocljax supports")
    if config.model_type == "dinov2":
        return config.model_copy(update={"hidden_dim": int(config.dim * config.mlp_ratio)})
    return config


def vit_files(weights: str, revision: str) -> dict[str, Path]:
    """The model's config and preprocessor files, by name."""
    names = (hub.CONFIG, PREPROCESSOR)
    return {name: file for name in names if (file := hub.find(weights, name, revision))}


class Block(nn.Module):
    """A pre-norm transformer layer. With `is_last`, it computes only the class token."""

    config: Config
    dtype: jnp.dtype

    @nn.compact
    def __call__(self, x: jax.Array, seed: jax.Array | None, is_last: bool = False) -> jax.Array:
        config, attention = self.config, Attention(self.config, self.dtype, name="attention")
        norm = partial(nn.LayerNorm, config.layer_norm_eps, self.dtype)

        def added(x: jax.Array, branch: jax.Array, number: int) -> jax.Array:
            branch = transformer.dropout(branch.reshape(x.shape), config.dropout, seed, number)
            if config.model_type == "dinov2":
                start = nn.initializers.constant(config.layerscale_value)
                branch *= self.param(f"layer_scale{number}.lambda1", start, (config.dim,))
            return x + branch

        normed, everyone = norm(name="norm1")(x), jnp.ones(x.shape[:2], bool)
        if is_last:
            x = added(x[:, 0], attention.first_token(normed, everyone, seed, None), 1)
        else:
            x = added(x, attention(normed.reshape(-1, config.dim), everyone, seed, None), 1)
        normed = norm(name="norm2")(x).reshape(-1, config.dim)
        return added(x, FeedForward(config, self.dtype, name="ffn")(normed), 2)


class Patches(nn.Module):
    """A convolution whose stride is its size. Pixels that fill no whole patch are dropped."""

    config: Config

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        size, dim, (rows, height, width, channels) = (
            self.config.patch_size,
            self.config.dim,
            x.shape,
        )
        if min(height, width) < size:
            raise InputError(f"This model needs images of at least {size} pixels a side.")
        kernel = self.param("kernel", normal, (size, size, channels, dim)).astype(x.dtype)
        x = x[:, : height // size * size, : width // size * size]
        x = x.reshape(rows, height // size, size, width // size, size, channels)
        patches = jnp.einsum("bhiwjc,ijcd->bhwd", x, kernel)
        return patches + self.param("bias", nn.initializers.zeros, (dim,))


class VisionTransformer(ImageBackbone):
    config: Config

    def maps(self, x: jax.Array, mask: jax.Array, train: bool) -> jax.Array:
        config, seed = self.config, seed_of(self.make_rng("dropout")) if train else None
        with products_in(self.dtype):
            # The residual stream stays float32, as some of its entries are very large.
            x = transformer.dropout(widened(self._tokens(x)), config.dropout, seed, -1)
            *full, last = (
                Block(config, self.dtype, name=f"encoder.layer.{number}")
                for number in range(config.n_layers)
            )
            if self.is_initializing():
                for block in full:
                    block(x, None)
            elif full:
                x = self._run_blocks([block.variables["params"] for block in full], x, seed)
            x = nn.LayerNorm(config.layer_norm_eps, name="layernorm")(last(x, seed, is_last=True))
        return x[:, None, None]

    def _tokens(self, x: jax.Array) -> jax.Array:
        dim, side = self.config.dim, self.config.image_size // self.config.patch_size
        first = self.param("embeddings.cls_token", normal, (1, 1, dim))
        places = self.param("embeddings.position_embeddings", normal, (1, 1 + side**2, dim))
        patches, grid = Patches(self.config, name=_STEM)(x), places[0, 1:].reshape(side, side, dim)
        if patches.shape[1:3] != (side, side):
            down, across = (_bicubic(side, length) for length in patches.shape[1:3])
            grid = jnp.einsum("hi,wj,ijd->hwd", down, across, grid, precision="highest")
        first = jnp.broadcast_to(first + places[:, :1], (len(x), 1, dim))
        return jnp.concatenate([first, (patches + grid).reshape(len(x), -1, dim)], 1)

    @nn.nowrap
    def _run_blocks(self, params: list[PyTree], x: jax.Array, seed: jax.Array | None) -> jax.Array:
        """Apply the blocks in a scan, so that only one block is compiled."""
        block = Block(self.config, self.dtype, parent=None)
        kept = jax.checkpoint_policies.save_only_these_names(*([] if self.remat else [PRODUCTS]))

        @partial(jax.checkpoint, policy=kept, prevent_cse=False)
        def one_block(x: jax.Array, numbered: tuple[jax.Array, PyTree]) -> tuple[PyTree, None]:
            number, own = numbered
            noise = None if seed is None else fold(fold(seed, -2), number)
            return block.apply({"params": own}, x, noise), None

        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *params)
        return jax.lax.scan(one_block, x, (jnp.arange(len(params)), stacked))[0]


def _bicubic(old: int, new: int) -> np.ndarray:
    """PyTorch's resizing along one axis, as a matrix. `jax.image` has another cubic kernel."""
    matrix, a = np.zeros((new, old), np.float32), -0.75
    for row in range(new):
        centre = (row + 0.5) * old / new - 0.5
        for tap in range(math.floor(centre) - 1, math.floor(centre) + 3):
            d = abs(tap - centre)
            near, far = ((a + 2) * d - a - 3) * d**2 + 1, a * (((d - 5) * d + 8) * d - 4)
            matrix[row, min(max(tap, 0), old - 1)] += near if d <= 1 else far
    return matrix


@checked
def vit(
    outputs: Size,
    weights: str = DINOV2,
    *,
    revision: str = hub.MAIN,
    pretrained: bool = True,
    lora: Size | None = None,
    precision: Precision = "auto",
    remat: bool = False,
    augment: Augmentation = "none",
    mean: Means | None = None,
    sd: Spreads | None = None,
) -> Model:
    """A ViT or a DINOv2, for images of any size, with a linear head on its class token.

    >>> model = vit(10, "google/vit-base-patch16-224")  # doctest: +SKIP

    Args:
        outputs: The number of classes, or 1 for a regression.
        weights: A hub name, a folder or a .safetensors file, with a config.json.
        revision: For a hub name, a branch, a tag or a commit.
        pretrained: False gives random weights, and needs only the config.json.
        lora: Train only the head, and adapters of this rank on the queries and values.
        precision: What to compute in. Auto is bfloat16 on accelerators and float32 on a CPU.
        remat: Save memory by computing each block again in the backward pass.
        augment: Applied in training. Crop-flip takes 7/8 of each side, and the centre otherwise.
        mean: Subtracted from uint8 images, once they are scaled to [0, 1]. None is the weights'.
        sd: What uint8 images are then divided by. Float images are used as they are.
    """
    config = vit_config(weights, revision).model_copy(update={"lora_rank": lora})
    normalisation = mean or config.image_mean, sd or config.image_std
    backbone = VisionTransformer(
        compute_dtype(precision), True, remat, augment, *normalisation, config
    )
    adjust = partial(vision.fit_channels, f"{_STEM}.weight")
    load = partial(load_backbone, weights, revision=revision, renamed=_RENAMED, adjust=adjust)
    model = with_head(backbone, LinearHead(outputs), load if pretrained else None)
    return adapters_only(model) if lora else model
