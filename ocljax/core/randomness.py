"""Random row numbers as pure functions of a seed and a counter.

`jax.random` cannot shuffle a traced number of rows, and on a CPU each use of its generator adds
up to a second of compilation. So plans of ids come from an integer hash. Models and methods
still receive ordinary keys.
"""

import jax
import jax.numpy as jnp

from ocljax.core.rows import Index

_SHUFFLE_ROUNDS = 24  # A row stays put, or next to its neighbour, with probability 2^-24.


def _mix(x: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser: a bijection in which every input bit affects every output bit."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


@jax.jit
def fold(seed: jax.Array, counter: Index) -> jax.Array:
    """A new seed for each value of `counter`, which may be an array."""
    spread = (jnp.asarray(counter).astype(jnp.uint32) + 1) * jnp.uint32(0x9E3779B9)
    return _mix(_mix(seed) + spread)


def seed_of(key: jax.Array) -> jax.Array:
    seed = jnp.uint32(0)
    for word in jax.random.key_data(key):
        seed = fold(seed, word)
    return seed


def key_of(seed: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(fold(seed, jnp.arange(2)), impl="threefry2x32")


def below(seed: jax.Array, counter: Index, size: Index) -> jax.Array:
    """A uniform integer in `[0, size)` for each counter, to within `size / 2^32`."""
    return (fold(seed, counter) % jnp.maximum(size, 1).astype(jnp.uint32)).astype(jnp.int32)


@jax.jit
def shuffled(seed: jax.Array, positions: jax.Array, size: Index) -> jax.Array:
    """Where a random permutation of `[0, size)` sends `positions`.

    This is the swap-or-not shuffle (Hoang, Morris and Rogaway, 2012). It needs no table and no
    sort, so its cost follows the positions asked for, and `size` may be traced.
    """

    def swap_or_not(round_number: jax.Array, position: jax.Array) -> jax.Array:
        pivot = below(seed, 2 * round_number, size)
        partner = jnp.where(position <= pivot, pivot - position, pivot + size - position)
        coin = fold(fold(seed, 2 * round_number + 1), jnp.maximum(position, partner))
        return jnp.where(coin >> 31, partner, position).astype(position.dtype)

    return jax.lax.fori_loop(0, _SHUFFLE_ROUNDS, swap_or_not, positions)
