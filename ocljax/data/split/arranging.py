"""The settings that cut any frame into a stream: by time, or by groups and a schedule."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from ocljax.core.errors import InputError
from ocljax.core.host_rows import HostRows
from ocljax.core.settings import BelowOne, Seed, Size
from ocljax.data.dataset import Dataset, Groups, Inputs
from ocljax.data.encode.fitting import Labelled
from ocljax.data.read.times import Times, as_dates
from ocljax.data.request import DomainRequest, Request
from ocljax.data.split.cutting import Cut, cut_by_class, cut_by_time
from ocljax.data.split.grouping import check_schedule, read_groups, schedule_rows
from ocljax.data.split.matching import matching_rows
from ocljax.data.split.periods import Period, default_period, period_numbers, without_stub
from ocljax.storage.cache import fingerprint_of
from ocljax.streams.divergence import RHO, Rho
from ocljax.streams.schedule import handovers, spare_rows


@dataclass(frozen=True)
class Cutting:
    """Settings that cut rows into a stream.

    See docs/data.md for `period` to `shuffle`, and docs/benchmarks.md for `group` to `rho`.
    """

    period: Period | None = None
    initial_periods: Size = 1
    holdout: BelowOne | None = None
    regression_set: dict[str, Any] | None = None
    ties: Literal["simultaneous", "ordered"] = "simultaneous"
    shuffle: bool | None = None
    group: str | None = None
    groups: list[Any] | None = None
    schedule: list[list[Annotated[float, Field(ge=0, le=2**31)]]] | None = None
    rho: Rho | None = None
    seed: Seed = 0

    def __post_init__(self) -> None:
        if self.group is None and (self.groups or self.schedule or self.rho):
            raise InputError("A schedule mixes groups. Name their column with data.group.")
        if self.schedule is not None and self.rho is not None:
            raise InputError("data.rho makes a schedule, and data.schedule gives one. Keep one.")
        if self.group is not None and isinstance(self.period, str):
            raise InputError("With data.group, give data.period as a number of rows, or omit it.")


@dataclass(frozen=True)
class Arranged:
    """Rows in the stream's order, with their split. `order` indexes the rows given to `arrange`."""

    rows: Labelled
    order: np.ndarray
    cut: Cut
    resolved: dict[str, Any]
    groups: Groups | None = None
    notes: list[str] = field(default_factory=list)
    moments: np.ndarray | None = None
    ages: np.ndarray | None = None

    @property
    def fitting_rows(self) -> np.ndarray:
        return self.cut.fitting_rows(len(self.order))

    def dataset(
        self, x: HostRows, inputs: Inputs, content: str, notes: list[str], **resolved: Any
    ) -> Dataset:
        """Build the `Dataset` from the encoded inputs `x`, whose fingerprint is `content`."""
        weights = self.rows.weights
        return Dataset(
            x=x,
            weights=weights,
            y=self.rows.y,
            split=self.cut.split,
            classes=self.rows.target.classes,
            inputs=inputs,
            fingerprint=fingerprint_of(
                content, self.rows.y, *([] if weights is None else [weights])
            ),
            resolved={**self.resolved, "holdout": self.cut.holdout, **resolved},
            warmup=self.cut.warmup,
            groups=self.groups,
            notes=(*notes, *self.notes),
            input_rows=self.rows.frame.rows,
            times=self._dates(),
            moments=self.moments,
            column=self.rows.frame.strings,
            frame=self.rows.frame,
            ages=self.ages,
        )

    def _dates(self) -> np.ndarray | None:
        clock = self.rows.times and self.rows.times.clock
        if clock is None or clock.dtype.kind == "M":
            return clock
        # Numeric times may only give an order, so they count as dates only if periods are calendar
        # units.
        return as_dates(clock) if isinstance(self.resolved["period"], str) else None


def arrange(request: Request, rows: Labelled, cutting: Cutting) -> Arranged:
    if cutting.group is not None and isinstance(request, DomainRequest):
        return _by_domains(rows, cutting, cutting.group)
    if cutting.group is not None:
        return _by_groups(request, rows, cutting, cutting.group)
    count = len(rows.y)
    order, times = np.arange(count), rows.times
    if cutting.shuffle:
        # The times stay where they are, so that the periods keep their sizes.
        order = np.random.default_rng(cutting.seed).permutation(count)
        rows = rows.take(order)
    length = cutting.period or default_period(count)
    notes: list[str] = []
    moments = moments_of(times, cutting.ties) if not cutting.shuffle else None

    def periods() -> np.ndarray:
        numbers = period_numbers(count, times, length, cutting.initial_periods, notes, moments)
        return without_stub(numbers, notes)

    cut = _cut(request, rows, cutting, periods, count, moments)
    ages = None
    if request.by_period and (merged := cutting.initial_periods - 1):
        ages = np.maximum(merged - period_numbers(count, times, length, 1, None, moments), 0)
    return Arranged(rows, order, cut, {"period": length}, notes=notes, moments=moments, ages=ages)


def moments_of(times: Times | None, ties: str) -> np.ndarray | None:
    """Rank sorted times so that ties share a number. None if no times tie, or ties are ordered."""
    if not times or ties != "simultaneous":
        return None
    moments = np.append(0, times.values[1:] > times.values[:-1]).cumsum()
    return moments if moments[-1] < len(moments) - 1 else None


def _cut(
    request: Request,
    rows: Labelled,
    cutting: Cutting,
    periods: Callable[[], np.ndarray],
    used: int,
    moments: np.ndarray | None = None,
) -> Cut:
    wanted = cutting.regression_set or {}
    cut = cut_by_time(
        request,
        periods,
        rows.y[:used],
        is_regression=rows.target.classes is None,
        protected=matching_rows(rows.frame, wanted, rows.conventions)[:used],
        holdout=cutting.holdout,
        seed=cutting.seed,
        moments=moments,
    )
    if wanted and request.by_period and not len(cut.split.regression_test):
        raise InputError(
            "data.regression_set matches fewer than two labelled rows of period 0. Check its "
            "values, or raise data.initial_periods."
        )
    return cut


def _by_domains(rows: Labelled, cutting: Cutting, column: str) -> Arranged:
    """Keep the rows of the listed groups, and hold out an equal share of each group and class."""
    if cutting.schedule or cutting.rho:
        raise InputError(
            "A domain-incremental scenario does not mix its groups. Remove data.schedule and "
            "data.rho."
        )
    groups, listed = read_groups(rows.frame, column, cutting.groups, rows.conventions)
    order = np.flatnonzero(groups.of_row >= 0)
    left_out = len(rows.y) - len(order)
    notes = [f"{left_out:,} rows are of no listed group, and so in no task."] * bool(left_out)
    rows, groups = rows.take(order), replace(groups, of_row=groups.of_row[order])
    strata = groups.of_row + len(groups.names) * rows.y if rows.target.classes else groups.of_row
    cut = cut_by_class(strata, cutting.holdout, cutting.seed)
    return Arranged(rows, order, cut, {"groups": listed, "period": None}, groups, notes)


def _by_groups(request: Request, rows: Labelled, cutting: Cutting, column: str) -> Arranged:
    groups, listed = read_groups(rows.frame, column, cutting.groups, rows.conventions)
    resolved: dict[str, Any] = {"groups": listed}
    if cutting.schedule is None:
        resolved["rho"] = cutting.rho or RHO
        mixes = handovers(len(groups.names), resolved["rho"])
    else:
        mixes = check_schedule(cutting.schedule, groups)
    mixes = np.concatenate([np.tile(mixes[0], (cutting.initial_periods - 1, 1)), mixes])
    length = cutting.period if isinstance(cutting.period, int) else None
    drawn = schedule_rows(groups, mixes, length, cutting.seed)
    period, order, used = drawn.period - cutting.initial_periods + 1, drawn.order, len(drawn.period)
    if cutting.shuffle:
        mixed = np.random.default_rng(cutting.seed).permutation(order[:used])
        order = np.concatenate([mixed, order[used:]])
    notes = [f"The schedule uses {used:,} of {len(rows.y):,} rows."]
    rows, groups = rows.take(order), replace(groups, of_row=groups.of_row[order])
    cut = _cut(request, rows, cutting, lambda: np.maximum(period, 0), used)
    if request.oracle:
        split, free = cut.split, ~np.isnan(rows.y)
        free[np.concatenate([*split.heldout, split.regression_test])] = False
        pools = [np.flatnonzero(free & (groups.of_row == n)) for n in range(len(groups.names))]
        spare, shortfall = spare_rows(split.train, groups.of_row, pools)
        cut, notes = replace(cut, split=replace(split, spare=spare)), notes + shortfall
    return Arranged(rows, order, cut, resolved | {"period": drawn.rows_a_period}, groups, notes)
