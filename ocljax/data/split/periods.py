"""Period numbers for rows in time order: by the calendar, or by a count of rows."""

from typing import Literal, TypeAlias

import numpy as np

from ocljax.core.errors import InputError
from ocljax.core.settings import Size
from ocljax.data.read.times import Times, as_dates

Unit: TypeAlias = Literal["hour", "day", "week", "month", "quarter", "year"]
Period: TypeAlias = Unit | Size

DEFAULT_PERIODS = 20

_NUMPY_UNITS = {"hour": "h", "day": "D", "week": "D", "month": "M", "quarter": "M", "year": "Y"}
# A period is small if it has under this many rows, and a tenth or less of the usual number.
_MERGED_ROWS, _NOTED_ROWS = 10, 30


def default_period(rows: int) -> int:
    return max(1, -(-rows // DEFAULT_PERIODS))


def period_numbers(
    rows: int,
    times: Times | None,
    period: Period,
    initial_periods: int,
    notes: list[str] | None = None,
    moments: np.ndarray | None = None,
) -> np.ndarray:
    """Each row's period. The first `initial_periods` are merged, and empty ones are skipped.

    Args:
        moments: Equal for rows with the same time, which all join the period of the first such row.
    """
    notes = [] if notes is None else notes
    if isinstance(period, int):
        numbers = np.arange(rows) // period
    elif times is None:
        raise InputError(
            f"data.period is '{period}', which needs dates. Name their column with data.time, "
            "or give a number of rows."
        )
    else:
        # With mixed time zones, local times may go backwards, but period numbers must not.
        numbers = np.maximum.accumulate(_ticks(times, period, notes))
    numbers = numbers if moments is None else numbers[moments.searchsorted(moments)]
    numbers = np.append(0, np.diff(numbers) > 0).cumsum()
    if (count := int(numbers[-1]) + 1) <= initial_periods:
        mend = "a shorter data.period" + (" or fewer data.initial_periods" if count > 1 else "")
        if moments is not None and moments[0] == moments[-1]:
            mend = "another data.time, or set data.ties to ordered, since all have the same time"
        raise InputError(
            f"A stream needs at least two periods, but with data.period {period} all {rows:,} "
            f"rows fall in period 0. Choose {mend}."
        )
    return np.maximum(numbers - initial_periods + 1, 0)


def without_stub(numbers: np.ndarray, notes: list[str]) -> np.ndarray:
    """Merge a last period of a few rows into the one before, and note any other small one."""
    sizes = np.bincount(numbers)
    # The median over rows and not over periods, so that tiny periods do not lower it.
    usual = int(np.median(sizes[numbers[numbers > 0]]))
    if len(sizes) > 2 and sizes[-1] < _MERGED_ROWS and sizes[-1] <= usual / 10:
        notes.append(
            f"The last period has only {sizes[-1]} row(s), where {usual:,} is usual, and would "
            "count as much as any other in the averages. It is merged into the one before."
        )
        numbers = np.minimum(numbers, len(sizes) - 2)
    if sizes[0] < _NOTED_ROWS and sizes[0] <= usual / 10:
        notes.append(
            f"Period 0 has only {sizes[0]} row(s), where {usual:,} is usual, and the features and "
            "the first model are fitted on it. Raise data.initial_periods."
        )
    sizes = np.bincount(numbers)[1:]
    if len(small := np.flatnonzero((sizes < _NOTED_ROWS) & (sizes <= usual / 10))):
        more = f" {len(small) - 1:,} more are as small." if len(small) > 1 else ""
        notes.append(
            f"Period {small[0] + 1} has only {sizes[small[0]]} row(s), where {usual:,} is usual, "
            f"but counts as much as any other in the averages.{more} A number of rows as "
            "data.period makes them even."
        )
    return numbers


def _dates(times: np.ndarray, unit: Unit, notes: list[str]) -> np.ndarray:
    if (dates := times if times.dtype.kind == "M" else as_dates(times, notes)) is None:
        raise InputError(
            f"data.period is '{unit}', but data.time holds the numbers {times.min():g} to "
            f"{times.max():g}, which are not dates. Give data.period as a number of rows."
        )
    units = list(_NUMPY_UNITS)
    for coarser, tick in {"year": "Y", "quarter": "3M", "month": "M", "day": "D"}.items():
        is_finer = units.index(unit) < units.index(coarser)
        if is_finer and (dates.astype(f"M8[{tick}]") == dates).all():
            raise InputError(
                f"data.period is '{unit}', but data.time is coarser: it gives only the {coarser}. "
                f"Set data.period to {coarser}, or list the columns with the rest of the time too, "
                "as in data.time: [date, time] or [year, month, day, hour]."
            )
    return dates


def _ticks(times: Times, unit: Unit, notes: list[str]) -> np.ndarray:
    starts = _dates(times.clock, unit, notes).astype(f"datetime64[{_NUMPY_UNITS[unit]}]")
    # Count hours in UTC, since the end of summer time repeats an hour.
    if unit == "hour" and times.clock.dtype.kind == "M":
        starts = starts - (times.clock - times.values)
    ticks = starts.astype(np.int64)
    # Weeks begin on Monday, and day 0 was a Thursday.
    return (ticks + 3) // 7 if unit == "week" else ticks // 3 if unit == "quarter" else ticks
