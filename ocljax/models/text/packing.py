"""Packing texts end to end, so that padding is not computed.

A batch of `[rows, width]` slots is rearranged within that same shape: whole texts fill a few
rows, called bins here, and the other rows stay empty. Any batch fits, as a text fits a bin of its
own. The bins are split into a few sections of fixed sizes, and an empty section is skipped. A large
section is computed in equal pieces, one after another.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ocljax.core.rows import PADDING, PyTree, ceil_div

LARGE = 8192
"""A section with more slots than this is computed in pieces."""


class Packing(NamedTuple):
    """Where the tokens of a batch lie. Each field is shaped `[rows, width]`.

    Attributes:
        owner: For each slot, the row whose token it holds, or -1.
        position: For each slot, its token's position in that row.
        slot: For each row and position, the token's slot in the flattened bins.
    """

    owner: jax.Array
    position: jax.Array
    slot: jax.Array


class Places(NamedTuple):
    """Where each text would lie if a single device packed the whole batch.

    Dropout is seeded from these places, so that it does not depend on the number of devices.

    Attributes:
        start: The slot of its first token, in the flattened bins.
        section: The first slot of its section, or of its piece of one.
        leader: The row that owns that slot.
    """

    row: jax.Array
    start: jax.Array
    section: jax.Array
    leader: jax.Array

    def slots(self, layout: Packing) -> jax.Array:
        """The single-device slot of each token in `layout`, another packing of these texts."""
        return self.start[layout.owner] + layout.position.astype(jnp.uint32)


def places_of(lengths: jax.Array, width: int) -> Places:
    whole, sizes = packed(lengths, width), list[int]()
    for bins in section_sizes(len(lengths)):
        sizes += [bins // _pieces(bins, width)] * _pieces(bins, width)
    first_of_bin = np.repeat(np.cumsum([0, *sizes[:-1]]), sizes)
    first_bins = jnp.asarray(first_of_bin)[whole.slot[:, 0] // width]
    fields = (
        jnp.arange(len(lengths)),
        whole.slot[:, 0],
        first_bins * width,
        whole.owner[first_bins, 0],
    )
    return Places(*(field.astype(jnp.uint32) for field in fields))


def lengths_of(ids: jax.Array, padding: int) -> jax.Array:
    """How many tokens each row has before its padding."""
    return jnp.where(ids != padding, jnp.arange(1, ids.shape[1] + 1), 0).max(1)


def padded(lengths: jax.Array, width: int) -> Packing:
    """The layout without packing: each text in its own row."""
    row, position = jnp.indices((len(lengths), width))
    owner = jnp.where(position < lengths[:, None], row, PADDING)
    return Packing(owner, position, row * width + position)


def packed(lengths: jax.Array, width: int) -> Packing:
    """Pack the texts into few bins, and those bins into the smallest set of sections that fits."""
    rows = len(lengths)
    bins, offsets = _first_fit_decreasing(lengths, width)
    needed = jnp.where(lengths > 0, bins + 1, 0).max()
    starts = jnp.asarray(_places(rows))[needed, bins] * width + offsets

    plain = padded(lengths, width)
    slot = jnp.where(plain.owner == PADDING, rows * width, starts[:, None] + plain.position)

    def spread(values: jax.Array, fill: int) -> jax.Array:
        empty = jnp.full(rows * width, fill, values.dtype)
        return empty.at[slot].set(values, mode="drop").reshape(rows, width)

    return Packing(spread(plain.owner, PADDING), spread(plain.position, 0), slot)


def section_sizes(rows: int) -> list[int]:
    """The bins in each section: 1, 2 and 4 sixteenths of `rows`, and the rest.

    Their sums come in steps of a sixteenth. Each section is compiled separately, so more of them
    would cost compile time to save little work.
    """
    sizes: list[int] = []
    for multiple in (1, 2, 4, rows):
        sizes.append(min(multiple * ceil_div(rows, 16), rows - sum(sizes)))
    return [size for size in sizes if size]


def _pieces(bins: int, width: int) -> int:
    """How many equal pieces to compute a section in: 1 unless it has more than `LARGE` slots.

    Otherwise, the fewest pieces of at most `LARGE // 2` slots, or else one for each bin.
    """
    if bins * width <= LARGE:
        return 1
    enough = (n for n in range(1, bins) if bins % n == 0 and bins // n * width <= LARGE // 2)
    return next(enough, bins)


def map_sections(
    compute: Callable[[jax.Array, Packing, int], jax.Array], hidden: jax.Array, packing: Packing
) -> jax.Array:
    """Apply `compute(hidden, packing, section_slots)` to each section, skipping empty ones."""

    def in_pieces(hidden: jax.Array, part: Packing) -> jax.Array:
        slots, count = part.owner.size, _pieces(*part.owner.shape)
        if count == 1:
            return compute(hidden, part, slots)
        # Empty pieces are not skipped: a section in use is nearly full, and JAX would copy the
        # weights for each conditional.
        split = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), (hidden, part))
        return jax.lax.map(lambda x: compute(x[0], x[1], slots), split).reshape(hidden.shape)

    def section(start: int, stop: int) -> jax.Array:
        part = Packing(*(field[start:stop] for field in packing))
        in_use = (part.owner != PADDING).any()
        return jax.lax.cond(in_use, lambda h: in_pieces(h, part), lambda h: h, hidden[start:stop])

    bounds = np.cumsum([0, *section_sizes(len(hidden))])
    return jnp.concatenate(list(map(section, bounds[:-1], bounds[1:])))


def _first_fit_decreasing(lengths: jax.Array, width: int) -> tuple[jax.Array, jax.Array]:
    """Each text's bin and offset: the longest first, each into the first bin with room."""

    def place(filled: jax.Array, length: jax.Array) -> tuple[jax.Array, PyTree]:
        chosen = jnp.argmax(filled + length <= width)
        return filled.at[chosen].add(length), (chosen, filled[chosen])

    order = jnp.argsort(-lengths)
    _, (bins, offsets) = jax.lax.scan(place, jnp.zeros_like(lengths), lengths[order])
    back = jnp.argsort(order)
    return bins[back], offsets[back]


def _places(rows: int) -> np.ndarray:
    """`[needed, bin]`: the row in which a bin lies when so many bins are needed."""
    sizes = section_sizes(rows)
    section_of_row = np.repeat(np.arange(len(sizes)), sizes)
    # One line for each set of sections: whether each row is in it.
    sets = (np.arange(2 ** len(sizes))[:, None] >> section_of_row) & 1
    sets = sets[np.argsort(sets.sum(1), kind="stable")]
    smallest = sets[np.searchsorted(sets.sum(1), np.arange(rows + 1))]
    return np.argsort(1 - smallest, axis=1, kind="stable")
