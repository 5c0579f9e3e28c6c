"""A 3×3 convolution and its gradients in half the multiplications (Lavin and Gray, 2016).

Winograd's F(4, 3) runs down the rows alone: six products give four rows, in place of twelve.
Running it across the columns too would save more products, but XLA loses more than that in
moving the tiles about.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ocljax.core.rows import ceil_div

DATA = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
KERNEL = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
OUTPUT = np.array(
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
)


def combine(matrix: np.ndarray, terms: Sequence[jax.Array]) -> list[jax.Array]:
    """`matrix @ terms`, as sums that XLA fuses."""

    def weighted(row: np.ndarray) -> jax.Array:
        first, *rest = (float(w) * term for w, term in zip(row, terms, strict=True) if w)
        return sum(rest, first)

    return [weighted(row) for row in matrix]


def stacked(matrix: np.ndarray, terms: Sequence[jax.Array], axis: int = 0) -> jax.Array:
    """`combine`, stacked on a new axis in one loop. `jnp.stack` would branch at each entry."""
    shape = [-1 if a == axis else 1 for a in range(terms[0].ndim + 1)]
    first, *rest = (
        column.reshape(shape).astype(term.dtype) * jnp.expand_dims(term, axis)
        for column, term in zip(matrix.T, terms, strict=True)
    )
    return sum(rest, first)


def tile_rows(x: jax.Array, margin: int = 0) -> list[jax.Array]:
    """Row r of every tile, for each r, between `margin` columns of zeros.

    A tile is four rows of its own and one more on each side.
    """
    images, height = x.shape[:2]
    tiles = ceil_div(height, 4)
    x = jnp.pad(x, [(0, 0), (1, 4 * tiles + 3 - height), (margin, margin), (0, 0)])
    x = x.reshape(images, tiles + 1, 4, *x.shape[2:])
    return [x[:, row // 4 : row // 4 + tiles, row % 4] for row in range(6)]


def to_maps(products: Sequence[jax.Array], shape: tuple[int, ...]) -> jax.Array:
    """Apply the output transform to the six products, giving feature maps of `shape`."""
    images, height = shape[:2]
    rows = stacked(OUTPUT, [y.reshape(images, -1, *shape[2:]) for y in products], 2)
    return rows.reshape(images, -1, *shape[2:])[:, :height]
