"""Debugging support: under `JAX_DISABLE_JIT=1`, user code gets concrete arrays, not tracers."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from ocljax.core.rows import PyTree


def is_eager() -> bool:
    return bool(jax.config.jax_disable_jit)  # type: ignore[attr-defined]


def is_debugging() -> bool:
    return is_eager() or jax.config.jax_debug_nans or jax.config.jax_debug_infs  # type: ignore[attr-defined]


def eval_shape(function: Callable[..., PyTree], *arguments: Any) -> PyTree:
    """`jax.eval_shape`. With `jit` disabled, it calls the function on zeros."""
    if not is_eager():
        return jax.eval_shape(function, *arguments)

    def array(x: Any) -> Any:
        return jnp.zeros(x.shape, x.dtype) if isinstance(x, jax.ShapeDtypeStruct) else x

    with _without_breakpoints(), jax.debug_nans(False):
        result = function(*jax.tree.map(array, arguments))
    return jax.eval_shape(lambda: result)


def replayed_on_nan(function: Callable[[], PyTree]) -> PyTree:
    """Call `function`. On a `jax_debug_nans` error, rerun it without `jit` to find the line."""
    with contextlib.suppress(FloatingPointError):
        return function()
    with jax.disable_jit():
        return function()


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """Turn tracing back on, for work that needs it even when `jit` is disabled."""
    with _without_breakpoints() if is_eager() else contextlib.nullcontext(), jax.disable_jit(False):
        yield


@contextlib.contextmanager
def _without_breakpoints() -> Iterator[None]:
    """Ignore `breakpoint()`, so that the debugger first stops in a real update, not a dry run."""
    hook, sys.breakpointhook = sys.breakpointhook, lambda *_, **__: None
    try:
        yield
    finally:
        sys.breakpointhook = hook
