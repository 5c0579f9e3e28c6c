"""Random keys whose bits come from an integer hash.

On a CPU, every use of JAX's own generator adds to the compile time, and initialising a deep model
draws hundreds of tensors.
"""

import math

import jax
import jax.numpy as jnp
from jax.extend.random import define_prng_impl

from ocljax.core.randomness import fold, seed_of


def _words(seed: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return fold(seed, jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape))


def _bits(key: jax.Array, width: int, shape: tuple[int, ...]) -> jax.Array:
    words = _words(fold(key[0], 0), shape).astype(f"uint{width}")
    return words << 32 | _words(fold(key[0], 1), shape) if width == 64 else words


_HASH = define_prng_impl(
    key_shape=(1,),
    seed=lambda seed: seed.astype(jnp.uint32)[None],
    split=lambda key, shape: _words(fold(key[0], 2), shape)[..., None],
    fold_in=lambda key, data: fold(fold(key, 3), data),
    random_bits=_bits,
    name="ocljax_hash",
    tag="hash",
)


def hash_key(key: jax.Array) -> jax.Array:
    """Derive from `key` a `jax.random` key that uses the hash generator."""
    return jax.random.wrap_key_data(seed_of(key)[None], impl=_HASH)
