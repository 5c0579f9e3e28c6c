"""Loops of a traced length that work with `jax.grad` and with JAX's debugging flags.

They run as `jax.lax.while_loop`, which wastes no iterations. Under differentiation that is replaced
by a scan over the maximum number of iterations.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from ocljax.core.debugging import is_eager
from ocljax.core.errors import InputError
from ocljax.core.rows import Array, Index, PyTree, ceil_div

Carry = TypeVar("Carry")

_MOST_KEPT = 64
"""A gradient stores every iteration's carry, or about √n of them if there are more than this."""


def fori_loop(
    count: Index, step: Callable[[Array, Carry], Carry], carry: Carry, most: int
) -> Carry:
    """`carry = step(i, carry)` for each `i` below `count`, which is at most `most`."""
    numbered = jnp.int32(0), carry
    return while_loop(lambda c: c[0] < count, lambda c: (c[0] + 1, step(*c)), numbered, most)[1]


def while_loop(
    goes_on: Callable[[Carry], Array], step: Callable[[Carry], Carry], carry: Carry, most: int | str
) -> Carry:
    """`carry = step(carry)` while `goes_on(carry)`.

    Args:
        most: The maximum number of iterations. If that is unknown, the error message to raise when
            the loop is differentiated.
    """
    if is_eager():
        return jax.lax.while_loop(goes_on, step, carry)
    try:
        return _differentiable(goes_on, step, carry, most)
    except FloatingPointError:
        # Under `jax_debug_nans` the error names only the loop. Find the failing iteration, and
        # rerun it without `jit` to find the line.
        compiled = jax.jit(step)
        while goes_on(carry):
            try:
                carry = compiled(carry)
            except FloatingPointError:
                break
    with jax.disable_jit():
        return jax.lax.while_loop(goes_on, step, carry)


def _differentiable(goes_on: Callable, step: Callable, carry: Carry, most: int | str) -> Carry:
    # A custom derivative sees only its arguments, so closed-over values are passed as arguments.
    tree: Any
    leaves, tree = jax.tree.flatten(carry)
    test, (body, after) = (
        jax.make_jaxpr(goes_on)(carry),
        jax.make_jaxpr(step, return_shape=True)(carry),
    )
    if tree != jax.tree.structure(after):
        raise TypeError(f"A loop's state changed from {tree} to {jax.tree.structure(after)}.")
    # Unchanged leaves stay out of the carry, or a gradient would store a copy for each iteration.
    moves = [old is not new for old, new in zip(body.jaxpr.invars, body.jaxpr.outvars, strict=True)]
    test_jaxpr, body_jaxpr = test.jaxpr, body.jaxpr

    def split(leaves: list[Array]) -> tuple[list[Array], list[Array]]:
        pairs = list(zip(leaves, moves, strict=True))
        return [x for x, is_on in pairs if is_on], [x for x, is_on in pairs if not is_on]

    def joined(moving: list[Array], still: list[Array]) -> list[Array]:
        sources = iter(still), iter(moving)
        return [next(sources[is_on]) for is_on in moves]

    def functions(
        still: list[Array], of_test: list[Array], of_body: list[Array]
    ) -> tuple[Callable, Callable]:
        return (
            lambda moving: jax.core.eval_jaxpr(test_jaxpr, of_test, *joined(moving, still))[0],
            lambda moving: split(jax.core.eval_jaxpr(body_jaxpr, of_body, *joined(moving, still)))[
                0
            ],
        )

    @jax.custom_jvp
    def loop(moving: list[Array], *fixed: list[Array]) -> list[Array]:
        return jax.lax.while_loop(*functions(*fixed), moving)

    def derivative(primals: PyTree, tangents: PyTree) -> PyTree:
        if isinstance(most, str):
            raise InputError(most)
        return _jvp(
            lambda moving, *fixed: _scanned(*functions(*fixed), moving, most), primals, tangents
        )

    loop.defjvp(derivative, symbolic_zeros=True)
    moving, still = split(leaves)
    return tree.unflatten(joined(loop(moving, still, test.consts, body.consts), still))


def _scanned(goes_on: Callable, step: Callable, carry: Carry, most: int) -> Carry:
    """The while loop as a fixed-length scan. Its gradient recomputes each step to save memory."""
    if most > _MOST_KEPT:
        inner = math.isqrt(most)
        return _scanned(
            goes_on, lambda c: _scanned(goes_on, step, c, inner), carry, ceil_div(most, inner)
        )

    def turn(carry: Carry, _: None) -> tuple[Carry, None]:
        return jax.lax.cond(goes_on(carry), step, lambda same: same, carry), None

    return jax.lax.scan(jax.checkpoint(turn, prevent_cse=False), carry, length=most)[0]


def _jvp(function: Callable[..., PyTree], primals: PyTree, tangents: PyTree) -> PyTree:
    """`jax.jvp`, with respect to only those arrays whose tangent is not known to be zero."""
    (values, tree), tangents = jax.tree.flatten(primals), jax.tree.leaves(tangents)
    moved = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}

    def of_moved(given: dict[int, Array]) -> PyTree:
        return function(*jax.tree.unflatten(tree, [given.get(i, x) for i, x in enumerate(values)]))

    return jax.jvp(of_moved, ({i: values[i] for i in moved},), (moved,))
