"""When each label is learned from, by period. A backtest and a live model share these rules."""

import numpy as np

NEVER = 2**30
"""The arrival period of a label that never arrives."""

PATIENCE = 2
"""How many periods early labels wait for more, after the last have come."""

_FIRST_HELD_OUT = 500


def settled(own: np.ndarray, due: np.ndarray, first_late: int) -> np.ndarray:
    """The period in which each label is learned from.

    Where labels trickle in, the early ones are a biased sample: a booking is cancelled sooner than
    it is kept. So they wait until half of their period's rows have one, or until no more have come
    for two periods. Only labels that have arrived decide this.

    >>> settled(np.array([1] * 6), np.array([1, 2, 3, 7, NEVER, NEVER]), first_late=1)[:4]
    array([3, 3, 3, 7])

    Args:
        own: Each row's period.
        due: The period in which its label arrives.
        first_late: The first period in which any label arrived late. No label waits before then.
    """
    taught, order = due.copy(), np.argsort(own, kind="stable")
    for rows in np.split(order, np.cumsum(np.bincount(own))[:-1])[1:]:
        if not len(labelled := rows[due[rows] < NEVER]):
            continue
        first = due[labelled].min()
        arrived = np.append(np.bincount(due[labelled] - first), np.zeros(PATIENCE, int))
        periods = first + np.arange(len(arrived))
        are_coming = np.convolve(arrived, np.ones(PATIENCE))[: len(arrived)] > 0
        waits = are_coming & (2 * arrived.cumsum() < len(rows)) & (periods >= first_late)
        taught[labelled] = periods[~waits][periods[~waits].searchsorted(due[labelled])]
    return taught


def released(taught: np.ndarray, window: int) -> np.ndarray:
    """The period in which each held-out row is released for training.

    `taught` is the period in which each row's label became usable, with the rows in time order. A
    live model's gate needs a row held out for `window` more periods. Period 0 may span years, so
    only its latest rows are held back.
    """
    periods = np.minimum(taught + window, NEVER)
    periods[np.flatnonzero(taught == 0)[:-_FIRST_HELD_OUT]] = 0
    return periods


def by_period(ids: np.ndarray, periods: np.ndarray, count: int) -> list[np.ndarray]:
    """The ids of each of the first `count` periods, in ascending order."""
    order = np.lexsort((ids, periods))
    return np.split(ids[order], periods[order].searchsorted(np.arange(1, count + 1)))[:-1]
