"""Random row numbers as pure functions of a seed and a counter.

`jax.random` cannot shuffle a traced number of rows, and on a CPU each use of its generator adds
up to a second of compilation. So plans of ids come from an integer hash, which gives the same
numbers in JAX and in NumPy. Models and methods still receive ordinary keys.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ocljax.core.rows import Array, Index, namespace

_SHUFFLE_ROUNDS = 24  # A row stays put, or next to its neighbour, with probability 2^-24.
_GOLDEN = np.uint32(0x9E3779B9)


def jit_unless_numpy(function: Callable[..., Any]) -> Callable[..., Any]:
    """Jit `function` for JAX arrays. For NumPy arrays call it directly. Integers may overflow."""
    jitted = jax.jit(function)

    @functools.wraps(function)
    def either(*arrays: Any) -> Any:
        # With jit disabled, NumPy scalars reach NumPy's arithmetic even beside JAX arrays.
        with np.errstate(over="ignore"):
            return (jitted if namespace(arrays) is jnp else function)(*arrays)

    return either


def _scramble(x: Array) -> Array:
    x = x ^ (x >> 16)
    x *= np.uint32(0x85EBCA6B)
    x ^= x >> 13
    x *= np.uint32(0xC2B2AE35)
    return x


def _mix(x: Array) -> Array:
    """MurmurHash3's finaliser: a bijection in which every input bit affects every output bit."""
    x = _scramble(x)
    return x ^ (x >> 16)


@jit_unless_numpy
def fold(seed: Array, counter: Index) -> Array:
    """A new seed for each value of `counter`, which may be an array."""
    spread = (namespace(seed).asarray(counter).astype(np.uint32) + 1) * _GOLDEN
    return _mix(_mix(seed) + spread)


def seed_of(key: jax.Array | int) -> Array:
    """The uint32 seed for a JAX key. An integer is treated as `jax.random.key(integer)`."""
    is_number = np.ndim(key) == 0 and jnp.issubdtype(jnp.result_type(key), np.integer)
    return seed_of_words(namespace(key).array([0, key]) if is_number else jax.random.key_data(key))


def seed_of_words(words: Array) -> Array:
    return functools.reduce(fold, namespace(words).moveaxis(words, -1, 0), np.uint32(0))


def step_key(seed: Array, step: Index) -> Array:
    """A step's random key, as two uint32 words on the last axis: the form that plans store."""
    seed = fold(fold(seed, 0), step)
    return fold(namespace(seed).asarray(seed)[..., None], np.arange(2))


def key_of(words: Array) -> jax.Array:
    return jax.random.wrap_key_data(jnp.asarray(words), impl="threefry2x32")


def below(seed: Array, counter: Index, size: Index) -> Array:
    """A uniform integer in `[0, size)` for each counter, to within `size / 2^32`."""
    divisor = namespace(size).maximum(size, 1).astype(np.uint32)
    return (fold(seed, counter) % divisor).astype(np.int32)


@jit_unless_numpy
def shuffled(seed: Array, positions: Array, size: Index) -> Array:
    """Where a random permutation of `[0, size)` sends `positions`.

    This is the swap-or-not shuffle (Hoang, Morris and Rogaway, 2012). It needs no table and no
    sort, so its cost follows the positions asked for, and `size` may be traced.
    """
    xp = namespace(positions)
    size, rounds = xp.asarray(size, np.int32), np.arange(_SHUFFLE_ROUNDS)
    shape = np.broadcast_shapes(*map(np.shape, (seed, positions, size)))
    positions = xp.broadcast_to(positions, shape).astype(np.int32)

    def swap_or_not(position: Array, pivot: Array, coins: Array) -> Array:
        # Shifts and masks, because NumPy's `where` is slow on a random condition.
        partner = pivot - position
        partner += (partner >> 31) & size
        pair = xp.maximum(position, partner).view(np.uint32)
        # The coin is the top bit of `fold(round seed, pair)`. `_mix`'s last step cannot change it.
        is_heads = _scramble(coins + pair * _GOLDEN).view(np.int32) >> 31
        return position + ((partner - position) & is_heads)

    def of_round(number: Index) -> tuple[Array, Array]:
        """A round's pivot, and the part of `fold(round seed, pair)` that all pairs share."""
        return below(seed, 2 * number, size), _mix(fold(seed, 2 * number + 1)) + _GOLDEN

    if shape in (np.shape(seed), np.shape(size)):
        # Each position has its own shuffle, so precomputing all rounds would take too much memory.
        return _fold_rounds(lambda at, n: swap_or_not(at, *of_round(n)), positions, rounds)
    ahead = of_round(rounds.reshape(-1, *[1] * len(shape)))
    return _fold_rounds(lambda at, numbers: swap_or_not(at, *numbers), positions, ahead)


def _fold_rounds(step: Callable[[Array, Any], Array], positions: Array, rounds: Any) -> Array:
    if namespace(positions) is jnp:
        return jax.lax.scan(lambda at, each: (step(at, each), None), positions, rounds)[0]
    each = zip(*rounds, strict=True) if isinstance(rounds, tuple) else rounds
    return functools.reduce(step, each, positions)
