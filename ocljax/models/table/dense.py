"""The dense layer of the table models and the heads."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from ocljax.core.model import Model, Weights
from ocljax.core.rows import PyTree
from ocljax.models.linen import from_linen
from ocljax.models.precision import on_cpu, products_in

_TILE = 32  # XLA emits a product inline if one side is at most this, and the others four times it.


@jax.custom_jvp
def product(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """`x @ kernel` for two matrices, with a custom kernel gradient that is fast on a CPU."""
    with products_in(kernel.dtype):
        return x @ kernel


@product.defjvp
def _product_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (x, kernel), (dx, dkernel) = primals, tangents
    if not on_cpu():
        with products_in(kernel.dtype):
            # If a transposed gradient were fused into the update, the weights would be copied.
            return x @ kernel, dx @ kernel + x @ jax.lax.optimization_barrier(dkernel)
    # XLA would fold a transpose into a gradient's product, which then takes its slow path.
    transposed = jax.lax.optimization_barrier
    columns = transposed(x.T)
    if len(x) > _TILE or max(kernel.shape) > 4 * _TILE:
        return x @ kernel, dx @ kernel + jnp.einsum("ir,io->ro", columns, dkernel)
    cuts = list(range(_TILE, len(kernel), _TILE)) if kernel.shape[1] > _TILE else []
    tiles = zip(jnp.split(columns, cuts), jnp.split(dkernel, cuts), strict=True)
    by_kernel = sum(jnp.einsum("ir,io->ro", *tile) for tile in tiles)
    return x @ kernel, jnp.einsum("ri,oi->ro", dx, transposed(kernel.T)) + by_kernel


Dense = partial(
    nn.Dense,
    # PyTorch's default, so that rates tuned there carry over.
    kernel_init=nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform"),
    dot_general=lambda x, kernel, *_, **__: product(x, kernel),
)


def dense_model(module: nn.Module, *, deterministic: bool) -> Model:
    """Adapt a module to a `Model` that exposes its layers' inputs through `Model.dense`.

    The module's parameters must all be in `Dense` layers with biases, each called once.
    """
    model = from_linen(module)

    def layers(weights: Weights, x: jax.Array, shifts: PyTree) -> tuple[jax.Array, PyTree]:
        inputs = {}

        def shifted(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            if not (isinstance(context.module, nn.Dense) and context.method_name == "__call__"):
                return call(*args, **kwargs)
            inputs[context.module.name] = args[0]
            return call(*args, **kwargs) + shifts[context.module.name]

        with nn.intercept_methods(shifted):
            return model.apply(weights, x, jnp.ones(len(x), bool), None)[0], inputs

    return dataclasses.replace(model, dense=layers, deterministic=deterministic)
