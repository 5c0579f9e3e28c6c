"""Ordering a frame's rows by a schedule over the values of a group column."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ocljax.core.errors import InputError, unknown
from ocljax.data.dataset import Groups
from ocljax.data.read.conventions import Conventions
from ocljax.data.read.frame import Frame
from ocljax.data.read.labels import label_key, read_labels
from ocljax.data.read.numbers import parse_number
from ocljax.streams.schedule import apportion, deal, longest_period

_MOST_GROUPS = 1000


def read_groups(
    frame: Frame, column: str, listed: list[Any] | None, conventions: Conventions
) -> tuple[Groups, list[Any]]:
    """Each row's group, and the groups as a config would list them.

    An entry of `listed` is a value, or a list of values that make one group. Without `listed`,
    numeric groups are in ascending order, and others in descending order of frequency.
    """
    labels = read_labels(frame, frame.find(column, "data.group"), conventions)
    if listed is None:
        order = labels.order
        if any(parse_number(key, ".") is None for key in labels.keys):
            order.sort(key=(-labels.counts).__getitem__)
        listed = [labels.names[index] for index in order]
    if not 2 <= len(listed) <= _MOST_GROUPS:
        raise InputError(
            f"A schedule needs 2 to {_MOST_GROUPS:,} groups, and '{column}' gives {len(listed):,}. "
            "Check data.group and data.groups."
        )
    members = [list(map(str, entry if isinstance(entry, list) else [entry])) for entry in listed]
    number_of: dict[str, int] = {}
    for number, values in enumerate(members):
        for value in values:
            key = label_key(value, conventions.exact_labels)
            if key not in labels.keys:
                raise unknown(f"value of '{column}' in data.groups", value, labels.names)
            if number_of.setdefault(key, number) != number:
                raise InputError(f"data.groups lists '{value}' twice. Keep one.")
    of_row = labels.mapped([number_of.get(key, -1) for key in labels.keys])
    return Groups(tuple("+".join(values) for values in members), of_row), listed


def check_schedule(schedule: list[list[float]], groups: Groups) -> np.ndarray:
    names = groups.names
    if len(schedule) < 2 or any(len(mix) != len(names) or not any(mix) for mix in schedule):
        raise InputError(
            f"data.schedule needs at least two periods, each a list of {len(names)} numbers that "
            f"are not all zero: one for each of {', '.join(names)}."
        )
    mixes = np.array(schedule, float)
    if not are_weights(mixes) and (mixes % 1).any():
        raise InputError(
            "Give each period of data.schedule weights that sum to 1, or whole numbers of rows."
        )
    return mixes


def are_weights(mixes: np.ndarray) -> bool:
    return bool(np.allclose(mixes.sum(1), 1, atol=0.011))


@dataclass(frozen=True)
class Scheduled:
    """Rows in schedule order. `order` has one for each entry of `period`, then the unused ones."""

    order: np.ndarray
    period: np.ndarray
    rows_a_period: int | None


def schedule_rows(groups: Groups, mixes: np.ndarray, rows: int | None, seed: int) -> Scheduled:
    """Draw each period's rows at random from the groups, in the amounts that `mixes` gives.

    `mixes` holds counts, or shares of `rows` rows a period (by default, as many as fit).
    """
    generator = np.random.default_rng(seed)
    pools = [
        generator.permutation(np.flatnonzero(groups.of_row == number))
        for number in range(len(groups.names))
    ]
    sizes = np.array([len(pool) for pool in pools])
    counts, mend = mixes.astype(int), "Lower its numbers in data.schedule."
    if are_weights(mixes):
        fits = longest_period(mixes, sizes)
        rows = rows or max(fits, 1)
        counts = np.array([apportion(mix, rows) for mix in mixes])
        mend = f"Lower data.period to {fits:,}." if fits else "Leave it out of data.groups."
    needed = counts.sum(0)
    for name, need, size in zip(groups.names, needed, sizes, strict=True):
        if need > size:
            raise InputError(
                f"The schedule needs {need:,} rows of group '{name}', which has {size:,}. {mend}"
            )
    periods = [generator.permutation(np.concatenate(slices)) for slices in deal(pools, counts)]
    unused = [pool[used:] for pool, used in zip(pools, needed, strict=True)]
    period = np.repeat(np.arange(len(counts)), counts.sum(1))
    return Scheduled(np.concatenate([*periods, *unused]), period, rows)
