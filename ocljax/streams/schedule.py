"""Periods as mixes of groups. A schedule has a row for each period and a column for each group."""

from collections.abc import Sequence

import numpy as np

from ocljax.streams.divergence import shift_schedule


def handovers(groups: int, rho: float) -> np.ndarray:
    """A schedule in which each group in turn gradually gives way to the next."""
    pure = np.eye(groups)
    weights = shift_schedule(rho)[1:]
    mixes = [w * pure[g] + (1 - w) * pure[g + 1] for g in range(groups - 1) for w in weights]
    return np.array([pure[0], *mixes])


def apportion(weights: np.ndarray, total: int) -> np.ndarray:
    """Whole numbers in proportion to `weights` that sum to `total`, by largest remainder."""
    exact = weights * total / weights.sum()
    counts = np.floor(exact + 1e-9).astype(int)
    counts[np.argsort(counts - exact, kind="stable")[: total - counts.sum()]] += 1
    return counts


def longest_period(weights: np.ndarray, sizes: np.ndarray) -> int:
    """The largest period size, in rows, at which groups of these `sizes` can fill the schedule."""
    demand = weights.sum(0)
    rows = int((sizes[demand > 0] / demand[demand > 0]).min() + 1e-9)
    while rows and (sum(apportion(mix, rows) for mix in weights) > sizes).any():
        rows -= 1
    return rows


def deal(pools: Sequence[np.ndarray], counts: np.ndarray) -> list[list[np.ndarray]]:
    """For each period, the next slice of each group's pool."""
    ends = np.cumsum(counts, axis=0)
    return [
        [pool[stop - count : stop] for pool, stop, count in zip(pools, end, row, strict=True)]
        for end, row in zip(ends, counts, strict=True)
    ]


def spare_rows(
    train: Sequence[np.ndarray], group: np.ndarray, pools: Sequence[np.ndarray]
) -> tuple[list[np.ndarray], list[str]]:
    """Each period's oracle training rows: as many as all earlier periods hold, in its group mix.

    Args:
        group: Each row's group.
        pools: Each group's labelled rows that may be trained on, in order of preference.

    Returns:
        The rows, none of them in their own period, and a note if a group runs short.
    """
    spare, shares = [np.empty(0, int)], {}
    for period, ids in enumerate(train[1:], start=1):
        mix = np.bincount(group[ids], minlength=len(pools))
        free = [pool[~np.isin(pool, ids)] for pool in pools]
        wanted = sum(map(len, train[:period]))
        # If a group runs short, take fewer rows but keep the mix, to match this period's groups.
        most = min(len(pool) * mix.sum() // n for pool, n in zip(free, mix, strict=True) if n)
        counts = apportion(mix, min(wanted, int(most)))
        spare.append(np.concatenate([pool[:n] for pool, n in zip(free, counts, strict=True)]))
        if most < wanted:
            shares[period] = most / wanted
    if not shares:
        return spare, []
    worst = min(shares, key=shares.__getitem__)
    return spare, [
        f"In {len(shares)} of {len(train) - 1} periods the oracle has fewer rows than all earlier "
        f"periods hold, as the groups run out. At worst, in period {worst}, it has "
        f"{len(spare[worst]):,}: {shares[worst]:.0%} of them."
    ]
