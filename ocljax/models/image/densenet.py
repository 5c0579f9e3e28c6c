"""DenseNet-121 (Huang et al., 2017), with torchvision's layout and names."""

import flax.linen as nn
import jax

from ocljax.core.errors import InputError
from ocljax.models.image.batch_norm import EPSILON, BatchNorm, Prepared, prepare, tracked
from ocljax.models.image.convolution import Conv
from ocljax.models.image.dense_layers import Unit, run_layers
from ocljax.models.image.pooling import average_pool
from ocljax.models.image.vision import ImageBackbone, image_factory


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
    # For each block. With fewer, more of a layer's inputs would be zeros.
    loops: tuple[int, ...] = (3, 6, 6, 2)

    def maps(self, x: jax.Array, mask: jax.Array, train: bool) -> jax.Array:
        if min(x.shape[1:3]) < (least := 2 ** (len(self.depths) + 1) - 3):
            raise InputError(f"This DenseNet needs images of at least {least} pixels a side.")
        x = Conv(2 * self.growth, 7, 2, self.native, name="features.conv0")(x)
        x = nn.relu(BatchNorm(train, pooled=True, name="features.norm0")(x, mask))
        layer = nn.remat(DenseLayer) if self.remat else DenseLayer
        for block, depth in enumerate(self.depths, 1):
            # Every layer of a block would find the same statistics for a map, so it is done once.
            known = prepare(x, mask, train)
            names = [f"features.denseblock{block}.denselayer{n}" for n in range(1, depth + 1)]
            if self.native or self.is_initializing():
                for name in names:
                    new = layer(self.growth, self.native, train, name=name)(known, mask)
                    known = known.join(prepare(new, mask, train))
            else:
                known = self._looped(names, self.loops[block - 1], known, mask, train)
            if block < len(self.depths):
                name = f"features.transition{block}"
                # Averaging commutes with a 1×1 convolution, which then has a quarter of the work.
                x = average_pool(nn.relu(BatchNorm(train, name=f"{name}.norm")(known, mask)))
                x = Conv(x.shape[-1] // 2, 1, native=self.native, name=f"{name}.conv")(x)
        return nn.relu(BatchNorm(train, name="features.norm5")(known, mask))

    def _looped(
        self, names: list[str], loops: int, known: Prepared, mask: jax.Array, train: bool
    ) -> Prepared:
        """What the `DenseLayer`s of these names would add."""

        def unit(name: str, half: int) -> Unit:
            params = self.variables["params"][name]
            scale, bias = params[f"norm{half}"]["scale"], params[f"norm{half}"]["bias"]
            if not train:
                kept = self.variables["batch_stats"][name][f"norm{half}"]
                scale = scale * jax.lax.rsqrt(kept["var"] + EPSILON)
                bias = bias - kept["mean"] * scale
            return Unit(scale, bias, params[f"conv{half}"]["kernel"])

        layers = [(unit(name, 1), unit(name, 2)) for name in names]
        known, inner = run_layers(layers, loops, known, mask, train)
        for number, name in enumerate(names if train else ()):
            kept = self.variables["batch_stats"][name]
            read = slice(len(kept["norm1"]["mean"]))
            halves = {"norm1": (known, read), "norm2": (inner, number)}
            for norm, (found, part) in halves.items():
                batch = Prepared(known.maps, found.mean[part], found.var[part])
                kept = {**kept, norm: tracked(kept[norm], batch, mask)}
            self.put_variable("batch_stats", name, kept)
        return known


densenet121 = image_factory(
    "densenet121",
    "DenseNet-121: growth 32, in blocks of 6, 12, 24 and 16 layers.",
    DenseNet,
    stem="features.conv0.weight",
    default="timm/densenet121.tv_in1k",
)
