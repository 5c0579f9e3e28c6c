"""Residual networks (He et al., 2016), with torchvision's layout and names."""

from functools import partial

import flax.linen as nn
import jax

from ocljax.models.image.batch_norm import BatchNorm
from ocljax.models.image.convolution import Conv
from ocljax.models.image.vision import ImageBackbone, image_factory, max_pool


class Block(nn.Module):
    width: int
    stride: int
    bottleneck: bool
    native: bool
    train: bool

    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        conv, norm = partial(Conv, native=self.native), partial(BatchNorm, self.train)
        width, stride = self.width, self.stride
        # Version 1.5 of the bottleneck strides in its 3×3 convolution.
        bottleneck = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        layers = bottleneck if self.bottleneck else [(width, 3, stride), (width, 3, 1)]
        y = x
        for number, layer in enumerate(layers, 1):
            y = conv(*layer, name=f"conv{number}")(y if number == 1 else nn.relu(y))
            y = norm(name=f"bn{number}")(y, mask)
        if stride != 1 or x.shape != y.shape:
            x = conv(y.shape[-1], 1, stride, name="downsample.0")(x)
            x = norm(name="downsample.1")(x, mask)
        return nn.relu(x + y)


class ResNet(ImageBackbone):
    depths: tuple[int, ...] = (2, 2, 2, 2)
    width: int = 64
    bottleneck: bool = False
    small_stem: bool = False

    def maps(self, x: jax.Array, mask: jax.Array, train: bool) -> jax.Array:
        size, stride = (3, 1) if self.small_stem else (7, 2)
        x = Conv(self.width, size, stride, self.native, name="conv1")(x)
        x = BatchNorm(train, name="bn1")(x, mask)
        x = nn.relu(x if self.small_stem else max_pool(x))
        block = nn.remat(Block) if self.remat else Block
        for stage, depth in enumerate(self.depths):
            for number in range(depth):
                width, stride = self.width * 2**stage, 2 if stage and not number else 1
                name = f"layer{stage + 1}.{number}"
                x = block(width, stride, self.bottleneck, self.native, train, name=name)(x, mask)
        return x


resnet18 = image_factory(
    "resnet18",
    "ResNet-18, for any number of channels.",
    ResNet,
    stem="conv1.weight",
    default="timm/resnet18.a1_in1k",
)

resnet50 = image_factory(
    "resnet50",
    "ResNet-50, version 1.5.",
    partial(ResNet, depths=(3, 4, 6, 3), bottleneck=True),
    stem="conv1.weight",
    default="timm/resnet50.a1_in1k",
)

slim_resnet18 = image_factory(
    "slim_resnet18",
    "ResNet-18 for small images: a 3×3 stem, no max-pool, and widths from 20 to 160.",
    partial(ResNet, width=20, small_stem=True),
    stem="conv1.weight",
    default=None,
)
