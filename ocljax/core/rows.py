"""Row ids, and batches of rows."""

from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from ocljax.core.errors import InputError

PyTree: TypeAlias = Any
Scalar: TypeAlias = jax.Array | float
Index: TypeAlias = jax.Array | np.ndarray | np.integer | int
Array: TypeAlias = Any
"""A JAX array inside a program, or a NumPy array on the host."""

PADDING = -1
"""The id of a padding row."""


def namespace(*arrays: Any) -> Any:
    """`jax.numpy` if any of these is a JAX array, and else NumPy, which has nothing to compile."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(arrays)) else np


def device_dtype(value: Any) -> np.dtype:
    """The dtype of `value` on the device.

    Python numbers stay 32-bit even under `jax_enable_x64`, so that they do not widen the weights.
    """
    if hasattr(value, "dtype"):
        return jax.dtypes.canonicalize_dtype(value.dtype)
    return np.dtype({bool: np.bool_, int: np.int32, float: np.float32}[type(value)])


def lookup(values: Array, positions: Index, fill: int = 0) -> Array:
    """`values[positions]`, with `fill` at padding and past the end."""
    xp = namespace(values, positions)
    inside = xp.asarray((positions >= 0) & (positions < len(values)))
    found = xp.take(values, positions, axis=0, mode="clip")
    inside = inside.reshape(inside.shape + (1,) * (found.ndim - inside.ndim))
    return xp.where(inside, found, found.dtype.type(fill))


def put(values: Array, positions: Array, new: Array) -> Array:
    """A copy of `values` with `new` written at `positions`. Padding positions are skipped."""
    if namespace(values, positions, new) is np:
        values, inside = values.copy(), (positions >= 0) & (positions < len(values))
        values[positions[inside]] = new[inside]
        return values
    values, new = jnp.asarray(values), jnp.asarray(new).astype(values.dtype)
    return values.at[positions].set(new, mode="drop", wrap_negative_indices=False)


def ceil_div(numerator: Any, denominator: Any) -> Any:
    return -(-numerator // denominator)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Batch:
    """A fixed number of rows, some of which may be padding.

    Attributes:
        x: The inputs: an array or a pytree of arrays, rows first. In a plan, the rows' ids.
        y: Class numbers, or standardised targets. Zero in rows without a label.
        mask: False for padding.
        pseudo: True where `y` is a pseudo-label.
        payload: What the method's `payload` hook stored with each row. Zero for rows that have
            none yet, such as new rows.
        row_ids: The value of `ids`, or None if the method did not ask for ids.
        weight: Each row's sample weight, if the data has weights. They are 1 on average.
    """

    x: PyTree
    y: Array
    mask: Array
    pseudo: Array
    payload: PyTree = None
    row_ids: jax.Array | None = None
    weight: jax.Array | None = None

    @property
    def ids(self) -> jax.Array:
        """Each row's number in the data, in time order; -1 for padding."""
        if self.row_ids is None:
            raise InputError(
                "This batch has no row ids. A method gets them with ocljax.Method(row_ids=True), "
                "in every hook but predict."
            )
        return self.row_ids

    def weighted(self, per_row: jax.Array) -> jax.Array:
        """`per_row` times each row's weight, and zero for padding."""
        per_row = jnp.where(self.mask, per_row, 0)
        return per_row if self.weight is None else per_row * self.weight

    def mean(self, per_row: jax.Array) -> jax.Array:
        """The weighted mean of `per_row` over the real rows; zero if there are none."""
        # Divide by the row count: dividing by a small batch's total weight would cancel weights.
        return self.weighted(per_row).sum() / jnp.maximum(self.mask.sum(), 1)

    def take(self, positions: jax.Array) -> "Batch":
        """The rows at `positions`. A position outside the batch gives padding."""
        positions = jnp.asarray(positions)
        taken = jax.tree.map(lambda leaf: lookup(leaf, positions), self)
        if self.row_ids is None:
            return taken
        return replace(taken, row_ids=lookup(self.row_ids, positions, PADDING))

    def join(self, other: "Batch") -> "Batch":
        """Concatenate two batches. The result has payloads or ids only if both of them do."""
        lacking: dict[str, Any] = {
            name: None
            for name in ("payload", "row_ids")
            if getattr(self, name) is None or getattr(other, name) is None
        }
        halves = [replace(half, **lacking) for half in (self, other)]
        if (self.weight is None) != (other.weight is None):
            halves = [replace(h, weight=h.mask * 1.0) if h.weight is None else h for h in halves]
        return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *halves)
