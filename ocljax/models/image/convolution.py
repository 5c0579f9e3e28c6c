"""One convolution layer, computed natively or as matrix products, with the same parameters."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Literal, TypeAlias, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from ocljax.core.rows import ceil_div
from ocljax.models.image import winograd
from ocljax.models.precision import products_in

Convolution: TypeAlias = Literal["auto", "native", "matmul"]
Pair: TypeAlias = tuple[jax.Array, jax.Array]
T = TypeVar("T")

_FEW_CHANNELS = 8

WINOGRAD_FROM = 4_000_000
"""The least pixels × channels × features at which gradients gain enough from Winograd."""

_FORWARD_FROM = 5  # Times `WINOGRAD_FROM`, as the plain forward convolution is fast already.


class Conv(nn.Module):
    """A square convolution without bias, padded by half its size as PyTorch's are."""

    features: int
    size: int
    stride: int = 1
    native: bool = True

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape = (self.size, self.size, x.shape[-1], self.features)
        he_normal = nn.initializers.variance_scaling(2, "fan_out", "normal")
        kernel = self.param("kernel", he_normal, shape).astype(x.dtype)
        return (native if self.native else matmul)(x, kernel, self.stride)


def native(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    padding = [(len(kernel) // 2,) * 2] * 2
    with products_in(x.dtype):
        return jax.lax.conv_general_dilated(
            x, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
        )


def matmul(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """The same convolution as `native`, in a form that is fast on a CPU."""
    size, features = len(kernel), kernel.shape[-1]
    # On small maps the kernel is larger than the patches, so use a plain matrix product, which
    # never rearranges the kernel.
    if size > 1 and x.size // x.shape[-1] > features * stride**2:
        return _spatial(x, kernel, stride)
    return _by_patches(x, kernel, stride)


def _by_patches(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    patches = _patches(x, len(kernel), stride)
    return _product(_flat(patches), _flat(kernel)).reshape(*patches.shape[:3], -1)


@jax.custom_vjp
def _product(patches: jax.Array, kernel: jax.Array) -> jax.Array:
    return _einsum("pa,ab->pb", patches, kernel)


def _product_backward(saved: Pair, dy: jax.Array) -> Pair:
    patches, kernel = saved
    dx = _einsum("pb,ba->pa", dy, kernel.T)
    # Add a fake dependency on `dx`. Without it, XLA copies the kernel at every step.
    return dx, _summed_outer(patches, dy) + 0 * dx[0, 0]


_product.defvjp(
    lambda patches, kernel: (_product(patches, kernel), (patches, kernel)), _product_backward
)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _spatial(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    if stride > 1 and x.shape[-1] > _FEW_CHANNELS:
        return _by_patches(x, kernel, stride)  # The kernel's gradient needs the patches anyway.
    paths = partial(_winograd, x, kernel), partial(native, x, kernel, stride)
    return _either(x, kernel, stride, _FORWARD_FROM * WINOGRAD_FROM, *paths)


def _forward(x: jax.Array, kernel: jax.Array, stride: int) -> tuple[jax.Array, Pair]:
    return _spatial(x, kernel, stride), (x, kernel)


def _backward(stride: int, saved: Pair, dy: jax.Array) -> Pair:
    x, kernel = saved

    def direct() -> Pair:
        dx = _input_gradient(dy, kernel, stride)[:, : x.shape[1], : x.shape[2]]
        return dx, _kernel_gradient(x, dy, len(kernel), stride)

    by_winograd = partial(_winograd_gradients, x, kernel, dy)
    return _either(x, kernel, stride, WINOGRAD_FROM, by_winograd, direct)


_spatial.defvjp(_forward, _backward)


def _either(
    x: jax.Array,
    kernel: jax.Array,
    stride: int,
    least: int,
    by_winograd: Callable[[], T],
    direct: Callable[[], T],
) -> T:
    large = x.size * kernel.shape[-1] >= least
    if not large or (len(kernel), stride) != (3, 1) or x.dtype == jnp.bfloat16:
        return direct()
    # A measured cost counts the branch with more FLOPs, so it is the same on every platform.
    return jax.lax.platform_dependent(cpu=by_winograd, default=direct)


def _winograd(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """A 3×3 convolution by Winograd's algorithm.

    Each tile row is multiplied by the kernel's three columns at once, and the results are shifted
    and summed.
    """
    width, features = x.shape[2], kernel.shape[-1]

    def correlated(rows: jax.Array, columns: jax.Array) -> jax.Array:
        parts = _einsum("pa,ab->pb", _flat(rows), columns).reshape(*rows.shape[:3], -1)
        left, middle, right = (
            parts[:, :, n : n + width, n * features : (n + 1) * features] for n in range(3)
        )
        return left + middle + right

    tiles = winograd.combine(winograd.DATA, winograd.tile_rows(x, margin=1))
    joined = jnp.concatenate([kernel[:, column] for column in range(3)], -1)
    kernels = winograd.combine(winograd.KERNEL, list(joined))
    return winograd.to_maps(list(map(correlated, tiles, kernels)), (*x.shape[:3], features))


def _winograd_gradients(x: jax.Array, kernel: jax.Array, dy: jax.Array) -> Pair:
    """The input's and the kernel's gradients, which share windows of `dy`'s Winograd transform."""
    channels, features = kernel.shape[2:]
    dys = winograd.stacked(winograd.DATA, winograd.tile_rows(dy, margin=1))
    lines = dys.reshape(*dys.shape[:3], -1)
    windows = _runs(lines, 3 * features, features).reshape(6, -1, 3 * features)

    # The input's gradient takes the kernel upside down and mirrored.
    mirrored = jnp.concatenate([kernel[:, column] for column in (2, 1, 0)], -1)
    kernels = winograd.stacked(winograd.KERNEL[:, ::-1], list(mirrored))
    dx = winograd.to_maps(list(_einsum("tpb,tab->tpa", windows, kernels)), x.shape)

    xs = winograd.stacked(winograd.OUTPUT.T, winograd.tile_rows(x)[1:5]).reshape(6, -1, channels)
    dmirrored = _einsum(
        "tr,tab->rab", winograd.KERNEL[:, ::-1].astype(x.dtype), _outer(xs, windows)
    )
    return dx, jnp.stack(jnp.split(dmirrored, 3, -1)[::-1], 1)


def _runs(x: jax.Array, length: int, step: int) -> jax.Array:
    """Sliding windows over the last axis. On a CPU this beats concatenating shifted maps."""
    starts = jnp.arange(0, x.shape[-1] - length + 1, step)
    return jax.vmap(lambda start: jax.lax.dynamic_slice_in_dim(x, start, length, -1), 0, -2)(starts)


def _input_gradient(dy: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """The convolution's gradient with respect to its input.

    Each offset within a stride sums only its own kernel taps, so that no zeros are multiplied.
    """
    if stride == 1:
        return native(dy, kernel[::-1, ::-1].swapaxes(2, 3), 1)
    (images, height, width, _), size = dy.shape, len(kernel)
    before, after = size // 2 // stride, ceil_div(size // 2, stride)
    dy = jnp.pad(dy, [(0, 0), (before, after), (before, after), (0, 0)])
    dpatches = _einsum("pb,ba->pa", _flat(dy), _flat(kernel).T)
    dpatches = dpatches.reshape(*dy.shape[:3], size, size, -1)

    def taps(offset: int) -> list[tuple[int, int]]:
        """The kernel taps that read inputs at `offset`, each with the first output that does."""
        reach = offset + size // 2
        return [(t, before + (reach - t) // stride) for t in range(reach % stride, size, stride)]

    def phase(row: int, column: int) -> jax.Array:
        first, *rest = (
            dpatches[:, top : top + height, left : left + width, i, j]
            for (i, top), (j, left) in product(taps(row), taps(column))
        )
        return sum(rest, first)

    rows = [jnp.stack([phase(i, j) for j in range(stride)], 3) for i in range(stride)]
    return jnp.stack(rows, 2).reshape(images, stride * height, stride * width, -1)


def _kernel_gradient(x: jax.Array, dy: jax.Array, size: int, stride: int) -> jax.Array:
    """The gradient with respect to the kernel, as one matrix product of shifted copies."""
    channels, features = x.shape[-1], dy.shape[-1]
    if stride > 1:
        return _summed_outer(_patches(x, size, stride), dy).reshape(size, size, channels, features)
    # Shifting the rows of one side and the columns of the other takes 2k copies in place of k².
    products = _summed_outer(_shifts(x, 1, size, 1), _shifts(dy, 2, size, 1))
    return products.reshape(size, channels, size, features).swapaxes(1, 2)[:, ::-1]


def _patches(x: jax.Array, size: int, stride: int) -> jax.Array:
    return _shifts(_shifts(x, 2, size, stride), 1, size, stride)


def _shifts(x: jax.Array, axis: int, size: int, stride: int) -> jax.Array:
    """Each window's pixels along one axis, side by side in the channels."""
    length = x.shape[axis]
    x = jnp.pad(x, [(size // 2,) * 2 if a == axis else (0, 0) for a in range(4)])
    taps = [jax.lax.slice_in_dim(x, tap, tap + length, stride, axis) for tap in range(size)]
    return jnp.concatenate(taps, -1)


def _summed_outer(a: jax.Array, b: jax.Array) -> jax.Array:
    return _outer(_flat(a), _flat(b))


def _outer(a: jax.Array, b: jax.Array) -> jax.Array:
    return _einsum("...pa,...pb->...ab", a, b)


def _einsum(formula: str, a: jax.Array, b: jax.Array) -> jax.Array:
    # A custom gradient is traced after the model's `products_in` has ended, so set it again here.
    with products_in(a.dtype):
        return jnp.einsum(formula, a, b)


def _flat(x: jax.Array) -> jax.Array:
    return x.reshape(-1, x.shape[-1])
