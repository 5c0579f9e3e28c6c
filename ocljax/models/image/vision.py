"""What the image models share: their settings, their input and their head."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from pydantic import BaseModel, Field

from ocljax.core.errors import InputError
from ocljax.core.model import Model, Weights
from ocljax.core.settings import Size, checked
from ocljax.models import hub
from ocljax.models.backbone import with_head
from ocljax.models.image import cropping
from ocljax.models.image.convolution import Convolution
from ocljax.models.precision import Precision, compute_dtype, on_cpu, widened
from ocljax.models.pretrained import load_backbone, names_in
from ocljax.models.table.dense import Dense

Augmentation: TypeAlias = Literal["none", "flip", "crop-flip"]
Means: TypeAlias = tuple[Annotated[float, Field(allow_inf_nan=False)], ...]
Spreads: TypeAlias = tuple[Annotated[float, Field(gt=0, allow_inf_nan=False)], ...]

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_SD = (0.229, 0.224, 0.225)

# From the names that transformers gives a ResNet's tensors to torchvision's.
_RENAMED = {
    r"^resnet\.": "",
    r"^embedder\.embedder": "layer.0",
    **{rf"^encoder\.stages\.{n}\.layers": f"layer{n + 1}" for n in range(4)},
    **{rf"layer\.{n}\.convolution": f"conv{n + 1}" for n in range(3)},
    **{rf"layer\.{n}\.normalization": f"bn{n + 1}" for n in range(3)},
    r"shortcut\.convolution": "downsample.0",
    r"shortcut\.normalization": "downsample.1",
}

_EXAMPLE = """

    >>> import jax, numpy as np
    >>> model, images = {}(10, weights=None), np.zeros((2, 32, 32, 3), "uint8")
    >>> weights = jax.eval_shape(model.start, jax.random.key(0), images)
    >>> jax.eval_shape(model.apply, weights, images, np.ones(2, bool), None)[0].shape
    (2, 10)"""
_SETTINGS = """

    Args:
        outputs: The number of classes, or 1 for a regression.
        weights: A hub name, a folder or a .safetensors file. None gives random weights.
        revision: For a hub name, a branch, a tag or a commit.
        precision: What to compute in. Auto is bfloat16 on accelerators and float32 on a CPU.
        convolution: Auto is native on accelerators and matmul on a CPU.
        remat: Save memory by computing each block again in the backward pass.
        augment: Applied in training. Crop-flip takes 7/8 of each side, and the centre otherwise.
        mean: Subtracted from uint8 images, once they are scaled to [0, 1].
        sd: What uint8 images are then divided by. Float images are used as they are.
    """


class ImageBackbone(nn.Module):
    """Images to pooled features. A subclass supplies `maps`."""

    dtype: jnp.dtype
    native: bool
    remat: bool
    augment: Augmentation
    mean: Means
    sd: Spreads

    def maps(self, x: jax.Array, mask: jax.Array, train: bool) -> jax.Array:
        """The last feature maps of normalised images."""
        raise NotImplementedError

    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array, train: bool) -> jax.Array:
        cropping.check_images(x, "This model")
        if self.augment == "crop-flip":
            x = cropping.random_crop(self.make_rng("dropout"), x) if train else cropping.centre(x)
        if self.augment != "none" and train:
            x = cropping.flip(self.make_rng("dropout"), x)
        if x.dtype == jnp.uint8:
            if not {len(self.mean), len(self.sd)} <= {1, x.shape[-1]}:
                raise InputError(
                    f"The images have {x.shape[-1]} channels, so mean and sd each need that many "
                    "numbers, or one."
                )
            x = (x / 255 - jnp.array(self.mean)) / jnp.array(self.sd)
        x = jnp.where(mask[:, None, None, None], x, 0).astype(self.dtype)
        return widened(self.maps(x, mask, train)).mean((1, 2))


def max_pool(x: jax.Array) -> jax.Array:
    return nn.max_pool(x, (3, 3), (2, 2), [(1, 1), (1, 1)])


class LinearHead(nn.Module):
    outputs: int
    has_dropout = False

    @nn.compact
    def __call__(self, features: jax.Array, train: bool) -> jax.Array:
        return Dense(self.outputs, name="classifier")(features)


def image_factory(
    name: str, summary: str, backbone: Callable[..., ImageBackbone], stem: str, default: str | None
) -> Callable[..., Model]:
    """Make the public factory of an image architecture. All of them take the same settings.

    Args:
        summary: The first line of its docstring.
        stem: The name of the first convolution's tensor.
        default: The default weights.
    """

    def factory(
        outputs: Size,
        weights: str | None = default,
        *,
        revision: str = hub.MAIN,
        precision: Precision = "auto",
        convolution: Convolution = "auto",
        remat: bool = False,
        augment: Augmentation = "none",
        mean: Means = IMAGENET_MEAN,
        sd: Spreads = IMAGENET_SD,
    ) -> Model:
        native = not on_cpu() if convolution == "auto" else convolution == "native"
        return with_head(
            backbone(compute_dtype(precision), native, remat, augment, mean, sd),
            LinearHead(outputs),
            None if weights is None else partial(_load, name, weights, revision, stem),
            mappable=False,  # Mapped over runs, every convolution becomes a grouped one.
        )

    factory.__name__ = factory.__qualname__ = name
    factory.__doc__ = summary + _EXAMPLE.format(name) + _SETTINGS
    return checked(factory)


class _ResNetConfig(BaseModel):
    """Options of a `transformers` ResNet that change no tensor's shape, and so must be checked."""

    hidden_act: Literal["relu"] = "relu"
    downsample_in_bottleneck: Literal[False] = False
    downsample_in_first_stage: Literal[False] = False


def _load(model: str, source: str, revision: str, stem: str, weights: Weights) -> Weights:
    config = hub.optional_json(source, hub.CONFIG, revision)
    # timm's variants, such as an anti-aliased ResNet, may have the very same tensors.
    if (found := config.get("architecture", model)) not in (model, f"tv_{model}"):
        raise InputError(
            f"'{source}' has the architecture {found}, and the model is a plain {model}. Choose "
            "weights for that."
        )
    if any("embedder.embedder." in name for name in names_in(source, revision)):
        hub.validated(_ResNetConfig, config, source, "a ResNet that ocljax supports")
    adjust = partial(fit_channels, stem)
    return load_backbone(source, weights, revision=revision, renamed=_RENAMED, adjust=adjust)


def fit_channels(stem: str, name: str, tensor: np.ndarray, wanted: tuple[int, ...]) -> np.ndarray:
    if name != stem or tensor.ndim != 4 or tensor.shape[1] != 3 or wanted[1] == 3:
        return tensor
    # Bands come in no known order, so each gets an equal share of the three filters. An image
    # with equal bands then gives what the grey image would.
    return np.repeat(tensor.sum(1, keepdims=True) / wanted[1], wanted[1], axis=1)
