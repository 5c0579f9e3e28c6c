"""A plan is a list of steps, and one loop runs them.

Which rows a step reads depends on the seed, and not on the model. So steps are planned ahead, as
arrays with one entry a step: by NumPy for the runner, or by the same code under a user's `jit`.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ocljax.core.debugging import is_debugging
from ocljax.core.loops import fori_loop
from ocljax.core.model import Weights
from ocljax.core.rows import PADDING, Array, PyTree, ceil_div, namespace
from ocljax.core.store import Store

State = TypeVar("State")

_MASKED_STEPS = 16
_SMALL_BYTES = 2**22


class Steps(NamedTuple):
    """The first `size` entries of the arrays in `each` are the steps to take."""

    each: PyTree
    size: Array

    @property
    def room(self) -> int:
        return len(jax.tree.leaves(self.each)[0])


def step_numbers(first: Array, count: Array, room: int) -> Array:
    """Step numbers from `first`: `count` (at least 1) in NumPy, or a fixed `room` in JAX."""
    if namespace(first, count) is jnp:
        return first + jnp.arange(room, dtype=np.int32)
    return np.arange(first, first + max(count, 1), dtype=np.int32)


def planned(each: PyTree, count: Array, room: int) -> Steps:
    """Wrap planned arrays as `Steps`. NumPy ones are padded to `room` steps and cast to 32 bits."""

    def padded(array: np.ndarray) -> np.ndarray:
        dtype = {"i": np.int32, "f": np.float32}.get(array.dtype.kind, array.dtype)
        whole = np.full((room, *array.shape[1:]), PADDING * (array.dtype.kind == "i"), dtype)
        whole[:count] = array[:count]
        return whole

    if namespace(count) is jnp:
        return Steps(each, count)
    return Steps(jax.tree.map(padded, each), np.int32(count))


def run_steps(
    step: Callable[[State, PyTree], tuple[State, PyTree]],
    state: State,
    steps: Steps,
    *,
    blank: PyTree = None,
    static: bool = False,
    masked: bool = False,
) -> tuple[State, PyTree]:
    """`jax.lax.scan(step, state, steps.each)`, which stops after `steps.size`.

    Args:
        blank: Zeros in the shapes of a step's outputs, if it has any.
        static: Whether the loop's length is `steps.room`, and not traced.
        masked: Whether to take steps past the size and drop their results. See `masks_steps`.
    """

    def guarded(state: State, numbered: tuple[Array, PyTree]) -> tuple[State, PyTree]:
        is_live, planned = numbered[0] < steps.size, numbered[1]
        if not masked:
            return jax.lax.cond(is_live, lambda: step(state, planned), lambda: (state, blank))
        new, outputs = step(state, planned)
        return kept_if(is_live, new, state), outputs

    if static:
        return _scan(guarded, state, (jnp.arange(steps.room), steps.each))
    stride = math.gcd(_MASKED_STEPS, steps.room) if masked else 1

    def run_stride(number: jax.Array, carry: tuple[State, PyTree]) -> tuple[State, PyTree]:
        at: Any = {"start_index": number * stride, "axis": 0, "allow_negative_indices": False}
        read = partial(jax.lax.dynamic_slice_in_dim, slice_size=stride, **at)
        each = jax.tree.map(read, steps.each)
        if masked:
            state, outputs = _scan(guarded, carry[0], (number * stride + jnp.arange(stride), each))
        else:
            state, outputs = _scan(step, carry[0], each)
        write = partial(jax.lax.dynamic_update_slice_in_dim, **at)
        return state, jax.tree.map(write, carry[1], outputs)

    outputs = jax.tree.map(lambda x: jnp.broadcast_to(x, (steps.room, *x.shape)), blank)
    return fori_loop(
        ceil_div(steps.size, stride), run_stride, (state, outputs), steps.room // stride
    )


def _scan(step: Callable, state: State, each: PyTree) -> tuple[State, PyTree]:
    """`jax.lax.scan`, but a single step is called directly, which traces and compiles faster."""
    if len(jax.tree.leaves(each)[0]) != 1:
        return jax.lax.scan(step, state, each)
    state, outputs = step(state, jax.tree.map(lambda x: x[0], each))
    return state, jax.tree.map(lambda x: x[None], outputs)


def masks_steps(store: Store, weights: Weights) -> bool:
    """Whether to run a few extra steps and discard them, to check the loop condition less often.

    A GPU waits for the host at each check, which takes longer than a small model's step.
    """
    if jax.default_backend() == "cpu" or store.is_streamed or is_debugging():
        return False
    is_table = all(x.ndim <= 2 and x.dtype.kind == "f" for x in jax.tree.leaves(store.x))
    return is_table and 4 * sum(x.size for x in jax.tree.leaves(weights)) <= _SMALL_BYTES


def kept_if(is_live: Array, new: State, old: State) -> State:
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(is_live, a, b), new, old)
