"""How each protocol cuts rows that are in time order."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ocljax.core.errors import InputError
from ocljax.data.dataset import SCALING_ROWS
from ocljax.data.request import Request, TaskRequest
from ocljax.streams.split import Split, split_rows

PERIOD_HOLDOUT = 0.2  # The default under `pds`. A stream of batches holds nothing out.


@dataclass(frozen=True)
class Cut:
    """A split, with the hold-out share and the warm-up that made it."""

    split: Split
    holdout: float
    warmup: int
    is_unordered: bool = False

    def fitting_rows(self, rows: int) -> np.ndarray:
        """The rows that scaling and vocabularies may be fitted on."""
        initial = self.split.train[1] if self.is_unordered else self.split.initial
        return initial if len(initial) else np.arange(min(SCALING_ROWS, rows))


def cut_by_time(
    request: Request,
    periods: Callable[[], np.ndarray],
    y: np.ndarray,
    *,
    is_regression: bool,
    protected: np.ndarray | None,
    holdout: float | None,
    seed: int,
    moments: np.ndarray | None = None,
) -> Cut:
    """Cut into `periods()` under `pds`, and into a warm-up and a stream under `realtime`.

    Args:
        moments: Equal for rows with the same time, which the warm-up never separates.
    """
    if isinstance(request, TaskRequest) and not is_regression:
        return cut_by_class(y, holdout, seed)
    rows, warmup = len(y), 0
    if request.by_period:
        period = periods()
    else:
        # A regression needs a warm-up, to fit the target's scale on.
        default = min(SCALING_ROWS, rows // 2) if is_regression else 0
        warmup = default if request.warmup is None else request.warmup
        if warmup >= rows:
            raise InputError(
                f"protocol.warmup is {warmup}, which leaves none of the {rows} rows to stream. "
                "Make it smaller."
            )
        if warmup and moments is not None:
            warmup = int(moments.searchsorted(moments[warmup - 1], "right"))
        if warmup == rows:
            raise InputError(
                "The warm-up ends among the rows of the last time, which leaves none to stream. "
                "Lower protocol.warmup, or set data.ties to ordered if they really come in turn."
            )
        period = (np.arange(rows) >= warmup).astype(int)
    holdout = PERIOD_HOLDOUT * request.by_period if holdout is None else holdout
    mask = np.zeros(rows, bool) if protected is None else protected
    split = split_rows(period, ~np.isnan(y), mask, holdout, seed)
    if (request.by_period or warmup) and not len(split.initial):
        raise InputError(
            "No row of period 0 has a target, so there is nothing to train the initial model on. "
            "Raise data.initial_periods, or protocol.warmup."
        )
    return Cut(split, holdout, warmup)


def cut_by_class(y: np.ndarray, holdout: float | None, seed: int) -> Cut:
    """One period, with the same share of every class held out."""
    holdout = PERIOD_HOLDOUT if holdout is None else holdout
    classes, everywhere = np.unique(y, return_inverse=True)[1], np.ones(len(y), bool)
    each = split_rows(classes + 1, everywhere, ~everywhere, holdout, seed)
    none = each.regression_test
    train, test = ([none, np.sort(np.concatenate(parts))] for parts in (each.train, each.heldout))
    return Cut(Split(train, test, none, none), holdout, 0, is_unordered=True)
