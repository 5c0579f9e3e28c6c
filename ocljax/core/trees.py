"""Pytree arithmetic that `optax.tree` lacks."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from ocljax.core.rows import PyTree, Scalar

_SMALL = 2**17


def by_name(tree: PyTree, prefix: str = "") -> dict[str, Any]:
    """The leaves, named by their paths."""
    return {
        prefix + jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def divide_or_zero(tree: PyTree, divisor: Scalar) -> PyTree:
    """`tree / divisor`, or zeros when the divisor is not positive."""
    safe = jnp.where(divisor > 0, divisor, jnp.inf)
    return jax.tree.map(lambda leaf: (leaf / safe).astype(leaf.dtype), tree)


def dot(a: PyTree, b: PyTree) -> jax.Array:
    """The inner product, at full precision on every platform."""
    products = jax.tree.map(lambda x, y: jnp.vdot(x, y, precision=jax.lax.Precision.HIGHEST), a, b)
    return jnp.asarray(sum(jax.tree.leaves(products)))


def largest(tree: PyTree) -> jax.Array:
    """The largest entry, or 0 if that is larger."""
    return jnp.stack([leaf.max(initial=0) for leaf in jax.tree.leaves(tree)]).max()


def unit(tree: PyTree) -> PyTree:
    """Scale the tree to unit L2 norm. A tree of zeros stays zero."""
    # Squares of very large or small numbers leave float32's range, so rescale first.
    tree = divide_or_zero(tree, largest(jax.tree.map(jnp.abs, tree)))
    # The squared norm is now 0 or at least 1. The floor avoids sqrt(0), which has no gradient.
    return divide_or_zero(tree, jnp.sqrt(jnp.maximum(dot(tree, tree), 0.5)))


def squared_distance(a: PyTree, b: PyTree, weights: PyTree | None = None) -> jax.Array:
    """Σ weights · (a − b)², with weights of 1 by default."""
    squares = jax.tree.map(lambda x, y: (x - y) ** 2, a, b)
    weighted = squares if weights is None else optax.tree.mul(weights, squares)
    return jnp.asarray(optax.tree.sum(weighted))


def packed(tree: PyTree) -> tuple[list[jax.Array], Callable[[list[jax.Array]], PyTree]]:
    """A list of the large leaves and one vector of all the small ones, and a function to unpack it.

    Arithmetic on the small leaves then takes a kernel or two, instead of one for each leaf.
    """
    leaves, structure = jax.tree.flatten(tree)
    is_small = [jnp.size(leaf) < _SMALL for leaf in leaves]
    vector, unravel = ravel_pytree([x for x, small in zip(leaves, is_small, strict=True) if small])

    def unpack(parts: list[jax.Array]) -> PyTree:
        sources = iter(parts[:-1]), iter(unravel(parts[-1]))
        return jax.tree.unflatten(structure, [next(sources[small]) for small in is_small])

    return [*(x for x, small in zip(leaves, is_small, strict=True) if not small), vector], unpack


def all_finite(tree: PyTree) -> jax.Array:
    return jnp.stack([jnp.isfinite(part).all() for part in packed(tree)[0]]).all()


def narrowed(new: PyTree, old: PyTree) -> PyTree:
    """Cast `new` back to `old`'s dtypes, where `jax_enable_x64` has widened a count or a sum."""

    def cast(now: Any, was: Any) -> Any:
        is_wider = now.dtype in (jnp.int64, jnp.float64) and was.dtype.kind == now.dtype.kind
        return now.astype(was.dtype) if is_wider else now

    is_alike = len({jax.tree.structure(new), jax.tree.structure(old)}) == 1
    return jax.tree.map(cast, new, old) if jax.config.values["jax_enable_x64"] and is_alike else new
