"""The construction that the four WPDS benchmarks share (Zhai et al., 2023)."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypeAlias

import numpy as np
from pydantic import Field

from ocljax.core.errors import InputError
from ocljax.core.host_rows import HostRows
from ocljax.data.benchmarks.metadata import read_strings
from ocljax.data.dataset import Dataset, Groups, Inputs
from ocljax.data.request import Request
from ocljax.storage.cache import fingerprint_of
from ocljax.streams.schedule import apportion, deal, spare_rows
from ocljax.streams.split import Split

Scale: TypeAlias = Annotated[float, Field(gt=0, le=1)]

_PUBLISHED_SEED = 42


@dataclass(frozen=True)
class Design:
    """A benchmark as published.

    Attributes:
        sizes: Each group's name and number of rows.
        schedule: Each period's training rows by group.
        heldout: The rows held out in period 0, and in each later one.
        reserved: How many of each group's last rows are kept for other uses.
    """

    sizes: dict[str, int]
    schedule: Sequence[Sequence[int]]
    heldout: tuple[int, int]
    reserved: Sequence[int]


@dataclass(frozen=True)
class Drawn:
    """Row numbers of the benchmark's file. `train` and `heldout` are by period, then by group."""

    group: np.ndarray
    names: tuple[str, ...]
    pools: list[np.ndarray]
    train: list[list[np.ndarray]]
    heldout: list[list[np.ndarray]]
    notes: list[str]


@dataclass(frozen=True)
class Loaded:
    """The inputs of some rows. Rows outside `readable` are dropped from the stream."""

    x: HostRows
    inputs: Inputs
    fingerprint: str
    readable: np.ndarray | None = None
    notes: Sequence[str] = ()
    content: str = ""


def draw(design: Design, group: np.ndarray) -> Drawn:
    """Permute each group, deal the periods from the front, and then the held-out parts."""
    generator = np.random.RandomState(_PUBLISHED_SEED)
    pools = [generator.permutation(np.flatnonzero(group == n)) for n in range(len(design.sizes))]
    train, (first, later) = np.array(design.schedule), design.heldout
    heldout = [apportion(mix, later if t else first) for t, mix in enumerate(train)]
    counts, notes = np.concatenate([train, heldout]), []
    needs = counts.sum(0) + design.reserved
    for (name, published), pool, need in zip(design.sizes.items(), pools, needs, strict=True):
        found = f"Group '{name}' has {len(pool):,} rows, and the published one has {published:,}"
        if len(pool) < need:
            raise InputError(f"{found}. The schedule needs {need:,}: fetch the benchmark again.")
        if len(pool) != published:
            notes.append(f"{found}, so the periods hold other rows than the published ones.")
    parts = deal(pools, counts)
    return Drawn(group, tuple(design.sizes), pools, parts[: len(train)], parts[len(train) :], notes)


def build(
    request: Request,
    drawn: Drawn,
    regression: tuple[np.ndarray, np.ndarray],
    y: np.ndarray,
    classes: tuple[str, ...] | None,
    load: Callable[[np.ndarray], Loaded],
    scale: float,
    notes: Sequence[str],
    index: Path,
) -> Dataset:
    """Assemble the `Dataset` in time order, loading only rows that the stream or oracle uses."""

    def scaled(slices: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate([rows[: max(1, round(scale * len(rows)))] for rows in slices])

    train, heldout = list(map(scaled, drawn.train)), list(map(scaled, drawn.heldout))
    halves = [rows[: max(2, round(scale * len(rows)))] for rows in regression]
    tests = np.concatenate([*heldout, regression[1]])
    pools = [pool[~np.isin(pool, tests)] for pool in drawn.pools]
    # The oracle's rows are always kept, so that it and the learners share one store.
    initial = np.concatenate([train[0], halves[0]])
    spare, shortfall = spare_rows([initial, *train[1:]], drawn.group, pools)
    mixer = np.random.default_rng(_PUBLISHED_SEED)
    periods = [mixer.permutation(np.concatenate(p)) for p in zip(train, heldout, strict=True)]
    stream = np.concatenate([*halves, *periods])
    rows = np.concatenate([stream, np.setdiff1d(np.concatenate(spare), stream)])
    loaded = load(rows)
    id_of = np.full(len(y), -1)
    id_of[rows] = np.where(
        True if loaded.readable is None else loaded.readable, np.arange(len(rows)), -1
    )

    def ids(part: np.ndarray) -> np.ndarray:
        found = np.sort(id_of[part])
        return found[found >= 0]

    split = Split(
        list(map(ids, train)),
        list(map(ids, heldout)),
        ids(halves[0]),
        ids(halves[1]),
        spare=list(map(ids, spare)) if request.oracle else None,
    )
    warmup = len(split.initial) if not request.by_period else 0
    if request.warmup not in (None, warmup):
        raise InputError(
            f"This benchmark's warm-up is its period 0, of {warmup:,} rows. Remove protocol.warmup."
        )
    notes = [*notes, *drawn.notes, *loaded.notes, *(shortfall if request.oracle else ())]
    if scale < 1:
        notes.append(f"data.scale is {scale:g}, so results do not compare with the published ones.")
    targets = np.where(id_of[rows] < 0, np.nan, y[rows].astype(float))
    return Dataset(
        x=loaded.x,
        y=targets,
        split=split,
        classes=classes,
        inputs=loaded.inputs,
        fingerprint=fingerprint_of(loaded.fingerprint, targets),
        content=loaded.content,
        warmup=warmup,
        groups=Groups(drawn.names, drawn.group[rows]),
        notes=tuple(notes),
        input_rows=rows,
        column=functools.partial(read_strings, index, rows),
    )
