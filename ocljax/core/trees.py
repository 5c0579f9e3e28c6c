"""Pytree arithmetic that `optax.tree` lacks."""

import jax
import jax.numpy as jnp
import optax

from ocljax.core.rows import PyTree, Scalar


def divide_or_zero(tree: PyTree, divisor: Scalar) -> PyTree:
    """`tree / divisor`, or zeros when the divisor is not positive."""
    safe = jnp.where(divisor > 0, divisor, jnp.inf)
    return jax.tree.map(lambda leaf: (leaf / safe).astype(leaf.dtype), tree)


def dot(a: PyTree, b: PyTree) -> jax.Array:
    """The inner product, at full precision on every platform."""
    products = jax.tree.map(lambda x, y: jnp.vdot(x, y, precision=jax.lax.Precision.HIGHEST), a, b)
    return jnp.asarray(sum(jax.tree.leaves(products)))


def unit(tree: PyTree) -> PyTree:
    """The tree at length 1; zero stays zero."""
    # Squares of very large or small numbers leave float32's range, so rescale first.
    tree = divide_or_zero(tree, optax.tree.max(jax.tree.map(jnp.abs, tree)))
    return divide_or_zero(tree, jnp.sqrt(dot(tree, tree)))


def squared_distance(a: PyTree, b: PyTree, weights: PyTree | None = None) -> jax.Array:
    """Σ weights · (a − b)², with weights of 1 by default."""
    squares = jax.tree.map(lambda x, y: (x - y) ** 2, a, b)
    weighted = squares if weights is None else optax.tree.mul(weights, squares)
    return jnp.asarray(optax.tree.sum(weighted))


def all_finite(tree: PyTree) -> jax.Array:
    leaves = [jnp.ravel(leaf) for leaf in jax.tree.leaves(tree)]
    # One check for all the small leaves, since each reduction is a kernel to compile.
    small = [leaf for leaf in leaves if leaf.size < 2**17]
    parts = [leaf for leaf in leaves if leaf.size >= 2**17] + [
        jnp.concatenate([jnp.zeros(1), *small])
    ]
    return jnp.stack([jnp.isfinite(part).all() for part in parts]).all()
