"""Random label feedback: which rows' labels are revealed."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ocljax.core.pools import Span
from ocljax.core.randomness import fold, shuffled
from ocljax.core.rows import Index, Scalar, lookup
from ocljax.core.stream import Parts

_MILLION = 1_000_000


class Feedback(NamedTuple):
    """The rows of each period, or stream batch, sorted into revealed and hidden.

    `ids` holds every revealed row and then every hidden one, each in time order, so that a pool
    is one span of it. The offsets depend on α and the data, and not on the seed.
    """

    ids: jax.Array
    revealed_offsets: jax.Array
    hidden_offsets: jax.Array

    def revealed(self, first: Index, stop: Index | None = None) -> Span:
        return Parts(self.ids, self.revealed_offsets).span(first, stop)

    def hidden(self, group: Index) -> Span:
        return Parts(self.ids, self.hidden_offsets).span(group, hidden=True)


def share_of(count: jax.Array, alpha: Scalar) -> jax.Array:
    """round(α·count), with halves going to the even number, exactly, for α of six decimals."""
    estimate = jnp.round(count * jnp.float32(alpha)).astype(jnp.int32)
    millionths = jnp.round(jnp.float32(alpha) * _MILLION).astype(jnp.int32)
    # Both products may wrap around, but their difference is small, and so comes out exact.
    carry, rest = jnp.divmod(count * millionths - estimate * _MILLION, _MILLION)
    floor = estimate + carry
    return floor + (rest + floor % 2 > _MILLION // 2)


@jax.jit
def reveal(groups: Parts, known: jax.Array, alpha: Scalar, seed: jax.Array) -> Feedback:
    """Reveal a random share α of the targets in each group. α may hold one share a group."""
    ids, offsets = groups.ids, groups.offsets
    places = jnp.arange(len(ids))
    group = jnp.searchsorted(offsets, places, side="right") - 1
    has_target = lookup(known, ids) & (group >= 0) & (group < groups.count)

    targets_before = _counts_before(has_target)
    targets = jnp.diff(targets_before[offsets])
    wanted = share_of(targets, alpha)
    rank = targets_before[:-1] - targets_before[offsets][group]
    shown = has_target & (shuffled(fold(seed, group), rank, targets[group]) < wanted[group])

    shown_before = _counts_before(shown)[:-1]
    revealed_offsets = _counts_before(wanted)
    total = revealed_offsets[-1]
    destination = jnp.where(shown, shown_before, total + places - shown_before)
    sorted_ids = jnp.zeros_like(ids).at[destination].set(ids, unique_indices=True)
    return Feedback(sorted_ids, revealed_offsets, total + offsets - revealed_offsets)


def _counts_before(counts: jax.Array) -> jax.Array:
    return jnp.cumulative_sum(counts, dtype=jnp.int32, include_initial=True)
