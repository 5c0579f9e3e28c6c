"""Which part of a stream each row belongs to."""

from dataclasses import dataclass

import numpy as np

from ocljax.core.errors import InputError


@dataclass(frozen=True)
class Split:
    """Row ids in time order. No row is in two of the first four fields.

    Attributes:
        spare: For the oracle on a group schedule: for each period, labelled rows of its
            distribution that are not in it. Period 0's list is empty.
        heldout_position: For held-out rows whose ids do not say when they fall: each one's place
            in the stream from 0 to 1, in the order of `heldout[1:]`.
        tasks: In a scenario, the names of the classes, or of the group, of each later period.
        late: For each period, extra rows that are trained on in it but not scored: period 0's rows
            whose labels arrive late, and held-out rows that are released for training.
    """

    train: list[np.ndarray]
    heldout: list[np.ndarray]
    regression_train: np.ndarray
    regression_test: np.ndarray
    spare: list[np.ndarray] | None = None
    heldout_position: np.ndarray | None = None
    tasks: list[list[str]] | None = None
    late: list[np.ndarray] | None = None

    @property
    def initial(self) -> np.ndarray:
        """The rows that the initial model is trained on."""
        return np.sort(np.concatenate([self.train[0], self.regression_train]))


def split_rows(
    period: np.ndarray, known: np.ndarray, protected: np.ndarray, holdout: float, seed: int
) -> Split:
    """Hold out a share of each period, and halve period 0's protected rows into a regression set.

    Args:
        period: Each row's period number. Period 0 may be empty.
        known: Whether each row has a target. Rows of period 0 without one are dropped.
        protected: Whether each row belongs in the regression set, if it is in period 0.
    """
    if period.max(initial=0) < 1:
        raise InputError("A stream needs at least two periods, but every row is in period 0.")
    order = np.argsort(period, kind="stable")
    periods = np.split(order, np.cumsum(np.bincount(period))[:-1])
    first = periods[0][known[periods[0]]]
    periods[0] = first[~protected[first]]

    def set_aside(ids: np.ndarray, count: int, part: int) -> tuple[np.ndarray, np.ndarray]:
        # Each part has its own generator, so that later rows cannot change an earlier split.
        aside = np.random.default_rng([seed, part]).permutation(len(ids)) < count
        return ids[~aside], ids[aside]

    regression = first[protected[first]]
    halves = set_aside(regression, len(regression) // 2, 0)
    parts = [
        set_aside(ids, min(round(holdout * len(ids)), len(ids) - 1), number + 1)
        for number, ids in enumerate(periods)
    ]
    return Split([train for train, _ in parts], [heldout for _, heldout in parts], *halves)
