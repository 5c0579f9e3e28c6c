"""The type that a deep model computes in. Its weights and outputs are always float32."""

from contextlib import AbstractContextManager, nullcontext
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp

Precision: TypeAlias = Literal["auto", "float32", "bfloat16"]


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def compute_dtype(precision: Precision) -> jnp.dtype:
    if precision == "auto":
        precision = "float32" if on_cpu() else "bfloat16"
    return jnp.dtype(precision)


def products_in(dtype: jax.typing.DTypeLike) -> AbstractContextManager[None]:
    """A context in which float32 matrix products keep full precision on accelerators too.

    Left alone, a GPU rounds their factors to TF32 and a TPU to bfloat16. A precision that the
    user has set in JAX itself stays.
    """
    if on_cpu() or dtype != jnp.float32 or jax.default_matmul_precision.value:
        return nullcontext()
    return jax.default_matmul_precision("highest")


def widened(x: jax.Array) -> jax.Array:
    """`x` in at least float32, for sums that bfloat16 would round away."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))
