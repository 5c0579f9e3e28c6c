"""Random label feedback: which rows' labels are revealed."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ocljax.core.errors import InputError
from ocljax.core.pools import Span
from ocljax.core.randomness import fold, jit_unless_numpy, shuffled
from ocljax.core.rows import PADDING, Array, Index, Scalar, lookup, namespace, put
from ocljax.core.stream import Parts, Stream

_MILLION = 1_000_000


class Feedback(NamedTuple):
    """The rows of each period, or stream batch, sorted into revealed and hidden.

    `ids` holds every revealed row and then every hidden one, each in time order, so that a pool
    is one span of it. The offsets depend on α and the data, and not on the seed.
    """

    ids: Array
    revealed_offsets: Array
    hidden_offsets: Array

    def revealed(self, first: Index, stop: Index | None = None) -> Span:
        return Parts(self.ids, self.revealed_offsets).span(first, stop)

    @property
    def history(self) -> Array:
        """Every revealed row in time order, on the host."""
        return self.ids[: self.revealed_offsets[-1]]

    def hidden(self, group: Index) -> Span:
        return Parts(self.ids, self.hidden_offsets).span(group, hidden=True)


def share_of(count: Array, alpha: Scalar) -> Array:
    """round(α·count), with halves going to the even number, exactly, for α of six decimals."""
    xp = namespace(count, alpha)
    count, alpha = xp.asarray(count, np.int32), xp.asarray(alpha, np.float32)
    estimate = xp.round(count * alpha).astype(np.int32)
    millionths = xp.round(alpha * _MILLION).astype(np.int32)
    # Both products may wrap around, but their difference is small, and so comes out exact.
    carry, rest = xp.divmod(count * millionths - estimate * _MILLION, _MILLION)
    floor = estimate + carry
    return floor + (rest + floor % 2 > _MILLION // 2)


@jit_unless_numpy
def reveal(groups: Parts, known: Array, alpha: Scalar, seed: Array) -> Feedback:
    """Reveal a random share α of the targets in each group. α may hold one share a group."""
    xp, ids, offsets = namespace(seed), groups.ids, groups.offsets

    def counts_before(counts: Array) -> Array:
        return xp.concatenate([xp.zeros(1, np.int32), xp.cumsum(counts, dtype=np.int32)])

    places = xp.arange(len(ids), dtype=np.int32)
    group = xp.searchsorted(offsets, places, side="right") - 1
    shown = known[ids] & (ids >= 0) & (group >= 0) & (group < groups.count)
    targets_before = counts_before(shown)
    targets = xp.diff(targets_before[offsets])
    wanted = share_of(targets, alpha)
    if xp is jnp or (wanted < targets).any():
        group = xp.clip(group, 0, groups.count - 1)
        rank = targets_before[:-1] - targets_before[offsets][group]
        shown &= shuffled(fold(seed, group), rank, targets[group]) < wanted[group]

    shown_before, revealed_offsets = counts_before(shown)[:-1], counts_before(wanted)
    total = revealed_offsets[-1]
    if xp is jnp:
        destination = jnp.where(shown, shown_before, total + places - shown_before)
        ids = jnp.zeros_like(ids).at[destination].set(ids, unique_indices=True)
    else:
        ids = np.concatenate([ids[shown], ids[~shown]])
    return Feedback(ids, revealed_offsets, total + offsets - revealed_offsets)


def fixed_delay(label_delay: int | str, stream: Stream) -> int:
    """The delay added to every label's own. It is 0 if `label_delay` names a column of delays."""
    if isinstance(label_delay, str) and stream.delays is None:
        raise InputError(
            f"label_delay names the column '{label_delay}', but this stream has no delays. Give "
            "them with stream.delayed(delays)."
        )
    return 0 if isinstance(label_delay, str) else label_delay


def as_they_arrive(feedback: Feedback, delays: Array, batch_size: int) -> Feedback:
    """Regroup the revealed labels by the stream batch in which they arrive, given per-row delays.

    If more arrive at once than a batch holds, the rest queue for later batches.
    """
    xp, ids, offsets = namespace(feedback), feedback.ids, feedback.revealed_offsets
    places, batches = xp.arange(len(ids)), xp.arange(len(offsets))
    due = xp.searchsorted(offsets, places, side="right") - 1 + xp.asarray(delays)[ids]
    due = xp.where(places < offsets[-1], xp.minimum(due, len(offsets)), len(offsets))
    order = xp.argsort(due, stable=True)
    spare = xp.searchsorted(due[order], batches) - batches * batch_size
    least = jax.lax.cummin(spare) if xp is jnp else np.minimum.accumulate(spare)
    served = (least + batches * batch_size).astype(np.int32)
    return Feedback(ids[order], served, feedback.hidden_offsets)


def as_periods_end(shown: Feedback, late: Feedback | None, stream: Stream, delay: int) -> Feedback:
    """Regroup the labels by the period in which they arrive. A delayed row counts as hidden.

    Args:
        shown: The labels that are ever revealed, in their rows' own periods.
        late: The revealed labels of the rows in `stream.late`.
        delay: Periods added to the delay of every row after period 0.
    """
    xp, never = namespace(shown), len(shown.revealed_offsets) - 1

    def periods(feedback: Feedback) -> Array:
        places = xp.arange(len(feedback.ids), dtype=np.int32)
        return xp.searchsorted(feedback.revealed_offsets, places, side="right") - 1

    ids, own = shown.ids, periods(shown)
    waits = min(delay, never) + (0 if stream.delays is None else lookup(stream.delays, ids))
    due = xp.minimum(own + waits * (own > 0), never)
    at_once = xp.where((due == own) & (own < never), ids, PADDING)
    at_once = put(xp.zeros(len(stream.store.y), bool), at_once, at_once >= 0)
    now = reveal(stream.train, at_once, np.float32(1), xp.uint32(0))
    if late is not None:
        ids, due = xp.concatenate([ids, late.ids]), xp.concatenate([due, periods(late)])
    order = xp.lexsort((ids, due))
    offsets = xp.searchsorted(due[order], xp.arange(never + 1)).astype(np.int32)
    return Feedback(xp.concatenate([ids[order], now.ids]), offsets, len(ids) + now.hidden_offsets)


def arrivals(feedback: Feedback, stream: Stream, batch_size: int) -> tuple[Array, Array]:
    """The revealed row ids in order of label arrival, and how many have arrived before each batch.

    For a host stream. It ignores the queue of `as_they_arrive`, which holds up only training.
    """
    if stream.delays is None:
        return feedback.history, feedback.revealed_offsets
    # The warm-up's rows lie between the revealed ones and the first batch's hidden ones.
    ids = feedback.ids[: feedback.hidden_offsets[0] - stream.train.offsets[1]]
    rows = stream.train.rows(1, stream.train.count)
    batch = np.zeros(len(stream.delays), int)
    batch[rows] = np.arange(len(rows)) // batch_size
    due = batch[ids] + stream.delays[ids]
    return ids, due.searchsorted(np.arange(len(feedback.revealed_offsets)))
