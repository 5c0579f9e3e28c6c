"""A stream is a store and the ids of its periods."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import numpy as np

from ocljax.core.errors import InputError
from ocljax.core.pools import Span
from ocljax.core.rows import Array, Index, PyTree, namespace
from ocljax.core.store import Store
from ocljax.core.task import Task


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Parts:
    """Lists of ids laid end to end: part i is `ids[offsets[i] : offsets[i + 1]]`."""

    ids: Array
    offsets: Array

    @property
    def count(self) -> int:
        return len(self.offsets) - 1

    def span(self, first: Index, stop: Index | None = None, hidden: bool = False) -> Span:
        """Part `first`, or the parts from it up to `stop`. Parts that do not exist are empty."""
        xp, stop = namespace(self.offsets, first, stop), first + 1 if stop is None else stop
        start, end = (xp.take(self.offsets, part, mode="clip") for part in (first, stop))
        return Span(self.ids, start, end - start, hidden)

    def rows(self, first: int, stop: int | None = None) -> Array:
        """The ids of `span(first, stop)`, on the host."""
        start, end = (
            min(max(i, 0), self.count) for i in (first, first + 1 if stop is None else stop)
        )
        return self.ids[self.offsets[start] : self.offsets[end]]


@dataclass(frozen=True)
class Extent:
    """The row counts that shape a compiled program. All other sizes are traced."""

    initial: int
    later: int
    longest_period: int
    longest_heldout: int
    regression_test: int


class Length(NamedTuple):
    """The periods after period 0, and their training rows."""

    periods: Index
    rows: Index


@jax.tree_util.register_static
@dataclass(frozen=True)
class FixedLength:
    """A `Length` that stays a pair of Python numbers under a trace."""

    periods: int
    rows: int


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Stream:
    """Periods 0 to T over a store, as a pytree. Make one with `make_stream`.

    Attributes:
        train: Each period's training part, in time order.
        heldout: Each period's held-out part.
        regression: The regression set's training part, then its test part.
        spare: For each period, other rows from the same distribution, for the oracle to train on.
        initial_classes: For each class, whether the initial model's rows hold it.
        target_mean: With `target_scale`, turns a standardised target back into its own units.
        unpadded: The real length of a stream whose arrays and extent are padded to round sizes.
        delays: For each row, how late its label is: in stream batches, or in periods.
        late: Under OCL-PDS, rows that are trained on but never scored online, grouped by the period
            in which they are learned from.
        labels: The classes' names, in the order of their numbers, if a config read them.
    """

    store: Store
    train: Parts
    heldout: Parts
    regression: Parts
    spare: Parts | None
    initial_classes: Array
    target_mean: Array
    target_scale: Array
    task: Task = field(metadata={"static": True})
    extent: Extent = field(metadata={"static": True})
    unpadded: Length | FixedLength | None = None
    delays: Array | None = None
    late: Parts | None = None
    labels: tuple[str, ...] | None = field(default=None, metadata={"static": True})

    def delayed(self, delays: Array) -> "Stream":
        """A copy in which each row's label is `delays` batches or periods late, rounded up."""
        delays, known = np.asarray(delays, float), np.asarray(self.store.known)
        if delays.shape != known.shape:
            raise InputError(f"There are {len(known)} rows, but delays of shape {delays.shape}.")
        if (wrong := known & ~(delays >= 0)).any():
            raise InputError(
                f"A label's delay must be a number from 0, but {wrong.sum():,} of the "
                f"labelled rows have one such as {delays[wrong][0]:g}."
            )
        whole = np.ceil(np.where(known, delays, 0)).clip(max=2**30)
        return replace(self, delays=whole.astype(np.int32))

    @property
    def periods(self) -> int:
        """T: the number of periods after period 0."""
        return self.train.count - 1

    @property
    def length(self) -> Length | FixedLength:
        return self.unpadded or Length(self.periods, self.extent.later)

    def example(self) -> PyTree:
        """A batch of one row of zeros, to initialise a model with."""
        return self.store.example()
