"""A dense block as a few loops over its layers, each of which a CPU compiles once.

The maps lie in one array that has room for every layer's output. Each layer reads as many channels
as its loop's last one does, with zero weights for those that are not yet there. The gradient is
written by hand, as in Pleiss et al. (2017): the final array holds every layer's input, so none is
kept.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ocljax.core.rows import PyTree, ceil_div
from ocljax.models.image.batch_norm import Prepared, norm_gradients, prepare, prepare_gradient
from ocljax.models.image.convolution import matmul

BAND_PIXELS = 1792
"""As many as keep the arrays of a 1×1 convolution's gradient in a CPU's cache."""


class Unit(NamedTuple):
    """Half a layer: what batch norm does to prepared maps, a ReLU, and a convolution."""

    scale: jax.Array
    bias: jax.Array
    kernel: jax.Array

    def __call__(self, maps: jax.Array) -> jax.Array:
        return _convolve(self._active(maps), self.kernel)

    def gradients(
        self, prepared: Prepared, mask: jax.Array, dy: jax.Array
    ) -> tuple[jax.Array, "Unit"]:
        """Those of what was prepared, and of the unit."""
        x = self._active(prepared.maps)
        # Nothing uses the output of this pass, so its convolution is not repeated.
        dx, dkernel = jax.vjp(_convolve, x, self.kernel)[1](dy)
        dmaps, dscale, dbias = norm_gradients(prepared, mask, self.scale, jnp.where(x > 0, dx, 0))
        return dmaps, Unit(dscale, dbias, dkernel)

    def _active(self, maps: jax.Array) -> jax.Array:
        x = jax.nn.relu(maps[..., : len(self.scale)] * self.scale + self.bias)
        return x.astype(maps.dtype)


def _convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return matmul(x, kernel.astype(x.dtype), 1)


Layer = tuple[Unit, Unit]


def run_layers(
    layers: list[Layer], loops: int, known: Prepared, mask: jax.Array, train: bool
) -> tuple[Prepared, PyTree]:
    """`known` with each layer's output, and the statistics of each layer's bottleneck."""
    size = ceil_div(len(layers), loops)
    stacks = [_stacked(layers[first : first + size]) for first in range(0, len(layers), size)]
    maps, statistics = _block(train, known.maps.shape[-1], stacks, known.maps, mask)
    inner, outer = jax.tree.map(lambda *parts: jnp.concatenate(parts), *statistics)
    grown = _statistics(known).join(jax.tree.map(jnp.ravel, outer))
    return grown._replace(maps=maps), inner


def _stacked(layers: list[Layer]) -> Layer:
    widest = len(layers[-1][0].scale)
    padded = [
        (Unit(_widen(scale, widest, 0), _widen(bias, widest, 0), _widen(kernel, widest, 2)), second)
        for (scale, bias, kernel), second in layers
    ]
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *padded)


def _places(layers: Layer) -> np.ndarray:
    """The channel at which each layer's output starts."""
    (count, widest), growth = layers[0].scale.shape, layers[1].kernel.shape[-1]
    return widest - growth * np.arange(count, dtype=np.int32)[::-1]


def _statistics(prepared: Prepared) -> PyTree:
    return Prepared(None, prepared.mean, prepared.var)  # type: ignore[arg-type]


def _widen(x: jax.Array, width: int, axis: int) -> jax.Array:
    sides = [(0, 0)] * x.ndim
    sides[axis] = (0, width - x.shape[axis])
    return jnp.pad(x, sides)


def _forward(
    train: bool, start: int, stacks: list[Layer], maps: jax.Array, mask: jax.Array
) -> tuple[PyTree, PyTree]:
    def step(maps: jax.Array, placed: PyTree) -> tuple[jax.Array, PyTree]:
        (first, second), place = placed
        inner = prepare(first(maps), mask, train)
        outer = prepare(second(inner.maps), mask, train)
        maps = jax.lax.dynamic_update_slice_in_dim(maps, outer.maps, place, -1)
        return maps, (inner, _statistics(outer))

    first, second = stacks[-1]
    maps = _widen(maps, first.scale.shape[-1] + second.kernel.shape[-1], -1)
    statistics, saved = [], []
    for layers in stacks:
        maps, (inner, outer) = jax.lax.scan(step, maps, (layers, _places(layers)))
        statistics.append((_statistics(inner), outer))
        saved.append((layers, inner, outer))
    return (maps, statistics), (maps, mask, saved)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _block(
    train: bool, start: int, stacks: list[Layer], maps: jax.Array, mask: jax.Array
) -> PyTree:
    return _forward(train, start, stacks, maps, mask)[0]


def _backward(train: bool, start: int, saved: PyTree, cotangent: PyTree) -> PyTree:
    (maps, mask, loops), dmaps, dstacks = saved, cotangent[0], list[Layer]()
    for kept in reversed(loops):
        dmaps, dlayers = _loop_gradients(maps, mask, kept, dmaps)
        dstacks.insert(0, dlayers)
    return dstacks, dmaps[..., :start], None


_block.defvjp(_forward, _backward)


def _loop_gradients(
    maps: jax.Array, mask: jax.Array, kept: PyTree, dmaps: jax.Array
) -> tuple[jax.Array, Layer]:
    """Those of the channels that one loop reads, and of its layers."""
    places, growth = _places(kept[0]), kept[0][1].kernel.shape[-1]
    widest = int(places[-1])
    # No layer reads the last one's output. Without it, each layer's gradient is added in place.
    dread, dlast = dmaps[..., :widest], dmaps[..., widest : widest + growth]

    def step(dread: jax.Array, placed: PyTree) -> tuple[jax.Array, Layer]:
        ((first, second), inner, outer), place = placed
        own = partial(jax.lax.dynamic_slice_in_dim, start_index=place, slice_size=growth, axis=-1)
        dy = jnp.where(place == widest, dlast, own(dread))
        dy = prepare_gradient(outer._replace(maps=own(maps)), mask, dy)
        dy, dsecond = second.gradients(inner, mask, dy)
        dread, dfirst = _add_gradients(first, maps, mask, dy, dread)
        return dread, (dfirst, dsecond)

    return jax.lax.scan(step, dread, (kept, places), reverse=True)


def _add_gradients(
    unit: Unit, maps: jax.Array, mask: jax.Array, dy: jax.Array, dread: jax.Array
) -> tuple[jax.Array, Unit]:
    """`dread` with a 1×1 unit's share, and the unit's own, a band of rows at a time."""
    images, height, width, channels = dread.shape
    fitting = range(1, BAND_PIXELS // (images * width) + 1)
    rows = max((n for n in fitting if height % n == 0), default=1)

    def add(sums: tuple[jax.Array, Unit], top: jax.Array) -> tuple[tuple[jax.Array, Unit], None]:
        dread, dunit = sums
        band = partial(jax.lax.dynamic_slice_in_dim, start_index=top, slice_size=rows, axis=1)
        more, own = unit.gradients(Prepared(band(maps)[..., :channels]), mask, band(dy))
        dread = jax.lax.dynamic_update_slice_in_dim(dread, band(dread) + more, top, 1)
        return (dread, jax.tree.map(jnp.add, dunit, own)), None

    tops = jnp.arange(0, height, rows)
    return jax.lax.scan(add, (dread, jax.tree.map(jnp.zeros_like, unit)), tops)[0]
