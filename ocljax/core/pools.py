"""Pools of row ids, and the positions in them that a draw picks at a given step.

This is plain array code, for NumPy or JAX. Sizes, seeds and steps may be arrays that broadcast, so
that many steps are planned at once.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from ocljax.core.draws import Draw, Epoch, Sample
from ocljax.core.randomness import below, fold, shuffled
from ocljax.core.rows import PADDING, Array, Batch, Index, ceil_div, lookup, namespace
from ocljax.core.store import Store


@dataclass(frozen=True)
class Span:
    """The rows `ids[start : start + size]`.

    Attributes:
        hidden: Their labels have not been revealed.
        guesses: Pseudo-labels, aligned with `ids`, to use in place of the hidden ones.
    """

    ids: Array
    start: Index
    size: Index
    hidden: bool = False
    guesses: Array = None

    def at(self, positions: Array) -> Array:
        """The ids at these positions; padding outside the span."""
        return lookup(self.ids, self.indices(positions), PADDING)

    def indices(self, positions: Array) -> Array:
        inside = (positions >= 0) & (positions < self.size)
        return namespace(inside, self.start).where(inside, self.start + positions, PADDING)


Pool: TypeAlias = tuple[Span, ...]
Pools: TypeAlias = Mapping[str, Pool]


def size_of(pool: Pool) -> Array:
    size = sum(span.size for span in pool)
    return namespace(size).asarray(size, np.int32)


def pool_for(draw: Draw, pools: Pools) -> Pool:
    return tuple(span for part in draw.parts for span in pools[part])


def within_spans(pool: Pool, positions: Array) -> Iterator[tuple[Span, Array]]:
    """Yield each span, with the pool-wide `positions` made relative to that span's start."""
    for span in pool:
        yield span, positions
        positions = positions - span.size


def ids_at(pool: Pool, positions: Array) -> Array:
    """The ids at `positions` of the pool's spans laid end to end."""
    found = [span.at(at) for span, at in within_spans(pool, positions)]
    xp = namespace(found, positions)
    return functools.reduce(xp.maximum, found, xp.full(positions.shape, PADDING, np.int32))


def locate(store: Store, pool: Pool, positions: Array, ids: Array = None) -> Batch:
    """The rows at `positions` of the pool, with their ids as `x`. No hidden label is read."""
    shown = ids = ids_at(pool, positions) if ids is None else ids
    xp = namespace(ids)
    guesses, pseudo = xp.zeros((), store.y.dtype), xp.zeros(ids.shape, bool)
    for span, at in within_spans(pool, positions):
        if span.hidden:
            indices = span.indices(at)
            shown = xp.where(indices >= 0, PADDING, shown)
            if span.guesses is not None:
                guesses, pseudo = guesses + lookup(span.guesses, indices), pseudo | (indices >= 0)
    return Batch(ids, lookup(store.y, shown) + guesses, ids >= 0, pseudo)


def with_inputs(store: Store, located: Batch) -> Batch:
    read = store.inputs(located.x)
    mask = located.mask & read.mask if store.skips else located.mask
    mask = mask if read.weight is None else mask & (read.weight > 0)
    return dataclasses.replace(located, x=read.x, mask=mask, weight=read.weight)


def _epoch_rows(draw: Epoch, pools: Pools) -> Array:
    if draw.balanced:
        return len(draw.parts) * size_of(pools["new"])
    return size_of(pool_for(draw, pools))


def epoch_steps(draw: Epoch, pools: Pools, batch_size: int) -> Array:
    rows, new = _epoch_rows(draw, pools), size_of(pools["new"])
    return draw.cut(ceil_div(rows, batch_size), ceil_div(new, batch_size))


def pick_all(
    draws: Mapping[str, Draw], pools: Pools, batch_size: int, seed: Array, step: Index
) -> dict[str, Array]:
    """Each draw's positions. Methods that make the same draws see the same rows."""
    samples = [name for name, draw in draws.items() if not isinstance(draw, Epoch)]
    lanes = {name: 2 + number for number, name in enumerate(samples)}
    return {
        name: pick(draw, pools, batch_size, fold(seed, lanes.get(name, 1)), step)
        for name, draw in draws.items()
    }


def pick(draw: Draw, pools: Pools, batch_size: int, seed: Array, step: Index) -> Array:
    """The positions that `draw` takes at `step`. They depend on the pools' sizes alone."""
    if isinstance(draw, Sample):
        return _pick_sample(draw, pools, batch_size, fold(seed, step))
    assert isinstance(draw, Epoch)
    xp, rows = namespace(seed, step), _epoch_rows(draw, pools)
    epoch, batch = xp.divmod(step, xp.maximum(epoch_steps(draw, pools, batch_size), 1))
    turns = batch * batch_size + np.arange(batch_size, dtype=np.int32)
    if draw.balanced:
        sizes = xp.stack([size_of(pools[part]) for part in draw.parts])
        positions = _pick_balanced(sizes, fold(seed, epoch), turns)
    else:
        positions = shuffled(fold(seed, epoch), turns, rows)
    return xp.where(turns < rows, positions, PADDING)


def _pick_sample(draw: Sample, pools: Pools, batch_size: int, seed: Array) -> Array:
    xp, turns = namespace(seed), np.arange(draw.size * batch_size, dtype=np.int32)
    size = size_of(pool_for(draw, pools))
    if draw.replace:
        return xp.where(size > 0, below(seed, turns, size), PADDING)
    return xp.where(turns < size, shuffled(seed, turns, size), PADDING)


def _pick_balanced(sizes: Array, seed: Array, turns: Array) -> Array:
    non_empty_so_far = (sizes > 0).cumsum()
    choice = below(fold(seed, 0), turns, non_empty_so_far[-1])
    part = (non_empty_so_far <= choice[..., None]).sum(-1)
    return lookup(sizes.cumsum() - sizes, part) + below(fold(seed, 1), turns, lookup(sizes, part))
