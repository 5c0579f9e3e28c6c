"""DenseNet-121 (Huang et al., 2017), with torchvision's layout and names."""

import flax.linen as nn
import jax

from ocljax.core.errors import InputError
from ocljax.models.image.batch_norm import BatchNorm, Prepared, prepare
from ocljax.models.image.convolution import Conv
from ocljax.models.image.vision import ImageBackbone, image_factory, max_pool
from ocljax.models.precision import widened


class DenseLayer(nn.Module):
    growth: int
    native: bool
    train: bool

    @nn.compact
    def __call__(self, inputs: Prepared, mask: jax.Array) -> jax.Array:
        x = nn.relu(BatchNorm(self.train, name="norm1")(inputs, mask))
        x = Conv(4 * self.growth, 1, native=self.native, name="conv1")(x)
        x = nn.relu(BatchNorm(self.train, name="norm2")(x, mask))
        return Conv(self.growth, 3, native=self.native, name="conv2")(x)


class DenseNet(ImageBackbone):
    depths: tuple[int, ...] = (6, 12, 24, 16)
    growth: int = 32

    def maps(self, x: jax.Array, mask: jax.Array, train: bool) -> jax.Array:
        if min(x.shape[1:3]) < (least := 2 ** (len(self.depths) + 1) - 3):
            raise InputError(f"This DenseNet needs images of at least {least} pixels a side.")
        x = Conv(2 * self.growth, 7, 2, self.native, name="features.conv0")(x)
        x = nn.relu(max_pool(BatchNorm(train, name="features.norm0")(x, mask)))
        layer = nn.remat(DenseLayer) if self.remat else DenseLayer
        for block, depth in enumerate(self.depths, 1):
            # Every layer of a block needs the same batch statistics, so compute them once.
            known = prepare(x, mask, train)
            for number in range(1, depth + 1):
                name = f"features.denseblock{block}.denselayer{number}"
                new = layer(self.growth, self.native, train, name=name)(known, mask)
                known = known.join(prepare(new, mask, train))
            if block < len(self.depths):
                name = f"features.transition{block}"
                x = nn.relu(BatchNorm(train, name=f"{name}.norm")(known, mask))
                # Averaging commutes with a 1×1 convolution, which then has a quarter of the work.
                x = nn.avg_pool(widened(x), (2, 2), (2, 2)).astype(x.dtype)
                x = Conv(x.shape[-1] // 2, 1, native=self.native, name=f"{name}.conv")(x)
        return nn.relu(BatchNorm(train, name="features.norm5")(known, mask))


densenet121 = image_factory(
    "densenet121",
    "DenseNet-121: growth 32, in blocks of 6, 12, 24 and 16 layers.",
    DenseNet,
    stem="features.conv0.weight",
    default="timm/densenet121.tv_in1k",
)
