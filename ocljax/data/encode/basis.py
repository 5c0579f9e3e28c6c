"""Expanding a table's rows into the inputs of `model: tabular`.

The inputs are, in order: category codes, numbers squashed by arcsinh, missing-value flags, each
number's ramps (its piecewise-linear encoding), and calendar features.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from ocljax.data.encode.features import Features, Number, SparseRows
from ocljax.data.read.conventions import Conventions, Record
from ocljax.data.read.frame import Frame
from ocljax.data.read.times import Time, as_dates, read_times
from ocljax.streams.arrays import mean_and_scale

Cycle: TypeAlias = Literal["day", "hours", "week", "year", "weeks"]
"""`hours` and `weeks` are finer forms of `day` and `year`. Only older live folders have `day`."""

_QUANTILES, _MOST_LEVELS, _MOST_RAMPS = 4, 32, 1024
_BEYOND = np.array([1, 3])  # Extra knots, this many fitted ranges out, for seasons and trends.
_BLOCK_NUMBERS, _YEAR = 2**17, 365.2425


class Basis(Record):
    """The fitted piecewise-linear encoding and calendar features of a table.

    Attributes:
        knots: For each number, in its own units, where its ramps begin and end.
        cycles: The calendar cycles, such as the week, in which a row's position is an input.
    """

    knots: tuple[tuple[float, ...], ...]
    cycles: tuple[Cycle, ...] = ()

    def of_table(
        self, features: Features, plain: SparseRows, dates: np.ndarray | None
    ) -> "TabularRows":
        columns = features.columns
        starts = np.cumsum([0, *(column.width for column in columns[:-1])], dtype=np.int32)
        slots, values = plain.slots - starts, plain.values
        numbers = {n: column for n, column in enumerate(columns) if isinstance(column, Number)}
        others = [n for n in range(len(columns)) if n not in numbers]
        flagged = [n for n, column in numbers.items() if column.flags_missing]
        return self.rows(
            codes=np.where(values[:, others] > 0, slots[:, others] + 1, 0),
            z=np.where(slots[:, [*numbers]] > 0, 0, values[:, [*numbers]]),
            flags=slots[:, flagged] > 0,
            scaling=[(column.mean, column.scale) for column in numbers.values()],
            dates=dates,
        )

    def rows(
        self,
        codes: np.ndarray,
        z: np.ndarray,
        flags: np.ndarray,
        scaling: Sequence[tuple[float, float]],
        dates: np.ndarray | None,
    ) -> "TabularRows":
        """`z` holds the numbers, standardised by each one's mean and scale in `scaling`."""
        ramps = [
            (number, (low - mean) / scale, (high - low) / scale)
            for number, (knots, (mean, scale)) in enumerate(zip(self.knots, scaling, strict=True))
            for low, high in itertools.pairwise(knots)
        ]
        days = np.full(len(z), np.nan) if dates is None else _days(dates)
        table = np.array(ramps, np.float32).reshape(-1, 3).T
        return TabularRows(codes, z, flags, days, table, self.cycles)


@dataclass(frozen=True)
class TabularRows:
    """Compactly stored rows, which are expanded to the model's inputs when indexed.

    Attributes:
        codes: For each categorical column, 0 if the value is missing, and otherwise its slot + 1.
        days: Each row's time in days since 1970, or NaN.
        ramps: Shaped `[3, ramps]`: each ramp's column in `z`, its start and its length.
    """

    codes: np.ndarray
    z: np.ndarray
    flags: np.ndarray
    days: np.ndarray
    ramps: np.ndarray
    cycles: tuple[Cycle, ...]
    dtype = np.dtype(np.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        own = sum(part.shape[1] for part in (self.codes, self.z, self.flags, self.ramps))
        return len(self.z), own + sum(_WIDTHS[cycle] for cycle in self.cycles)

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        """The arrays that determine the rows, for fingerprinting."""
        return self.codes, self.z, self.flags, self.days, self.ramps, np.array(self.shape)

    @classmethod
    def joined(cls, parts: Sequence["TabularRows"]) -> "TabularRows":
        own = zip(*(part.arrays[:4] for part in parts), strict=True)
        codes, z, flags, days = map(np.concatenate, own)
        return cls(codes, z, flags, days, parts[0].ramps, parts[0].cycles)

    def take(self, ids: np.ndarray) -> "TabularRows":
        codes, z, flags, days = (part[ids] for part in self.arrays[:4])
        return TabularRows(codes, z, flags, days, self.ramps, self.cycles)

    def __getitem__(self, ids: np.ndarray, /) -> np.ndarray:
        flat, width = np.ravel(ids), self.shape[1]
        rows, step = np.empty((len(flat), width), self.dtype), max(1, _BLOCK_NUMBERS // width)
        number, begins, length = self.ramps
        for start in range(0, len(flat), step):
            block = flat[start : start + step]
            z, days = self.z[block], self.days[block, None]
            # Piecewise-linear encoding (Gorishniy et al., 2022), centred.
            ramps = np.clip((z[:, number.astype(int)] - begins) / length, 0, 1) - 0.5
            calendar = (np.nan_to_num(_place_in(cycle, days)) for cycle in self.cycles)
            parts = (self.codes[block], np.arcsinh(z), self.flags[block], ramps, *calendar)
            np.concatenate(parts, 1, out=rows[start : start + step], casting="unsafe")
        return rows.reshape(*np.shape(ids), width)


_WIDTHS = {"day": 12, "hours": 24, "week": 7, "year": 2, "weeks": 52}


def _place_in(cycle: Cycle, days: np.ndarray) -> np.ndarray:
    each = np.arange(count := _WIDTHS[cycle])
    if cycle == "week":
        return np.floor(days) % 7 == each
    if cycle == "year":
        return np.cos(2 * np.pi * (days / _YEAR - each / 4))
    turns = days / _YEAR if cycle == "weeks" else days
    apart = np.abs((turns % 1 * count - each + count / 2) % count - count / 2)
    return 2 * np.maximum(1 - apart, 0)


def _days(dates: np.ndarray) -> np.ndarray:
    return (dates.astype("M8[s]") - np.datetime64(0, "s")) / np.timedelta64(1, "D")


def dates_of(frame: Frame, time: Time, conventions: Conventions) -> np.ndarray | None:
    """Return each row's date, or None if the times only give an order.

    Small numbers are not read as years, since they could be row counts.
    """
    utc, clock = read_times(frame, time, conventions)
    if (times := clock if conventions.revised else utc).dtype.kind == "M":
        return times
    known = ~np.isnan(times)
    if not known.any() or times[known].min() < 1e7 or (found := as_dates(times[known])) is None:
        return None
    dates = np.full(len(times), np.datetime64("NaT", "s"))
    dates[known] = found
    return dates


def _fit(z: np.ndarray, scaling: Sequence[tuple[float, float]], dates: np.ndarray | None) -> Basis:
    """Fit knots and calendar cycles to standardised numbers (NaN if missing) and their dates."""
    knots = [
        _knots(column[~np.isnan(column)], *pair) for column, pair in zip(z.T, scaling, strict=True)
    ]
    # A table this wide holds pixels or an embedding, whose columns need no ramps.
    if sum(map(len, knots)) > _MOST_RAMPS:
        knots = [()] * len(knots)
    cycles: list[Cycle] = []
    if dates is not None:
        days = np.unique(_days(dates))
        step = np.diff(days).min(initial=np.inf)
        cycles += ["hours"] if (days % 1).any() and step < 1 else []
        cycles += ["week", "year"] if step < 7 or len(days) == 1 else ["year"]
        # With less than a year of data, week-of-year inputs would only overfit.
        cycles += ["weeks"] if np.ptp(days) > _YEAR and step < 14 else []
    return Basis(knots=tuple(knots), cycles=tuple(cycles))


def _knots(z: np.ndarray, mean: float, scale: float) -> tuple[float, ...]:
    """Place knots at each value of a column of a few integers, such as hours, or at quantiles."""
    levels = np.unique(z) * scale + mean
    if len(levels) < 3:
        return ()
    if len(levels) > _MOST_LEVELS or not np.allclose(levels, levels.round(), rtol=0, atol=1e-3):
        levels = np.unique(np.quantile(z, np.linspace(0, 1, _QUANTILES + 1))) * scale + mean
    beyond = _BEYOND * np.ptp(levels)
    return tuple(np.unique([*levels[0] - beyond, *levels, *levels[-1] + beyond]).tolist())


def basis_for(features: Features, plain: SparseRows, dates: np.ndarray | None) -> Basis:
    """Fit a `Basis` to the fitting rows, which `features` has encoded as `plain`."""
    numbers = [column for column in features.columns if isinstance(column, Number)]
    rows = Basis(knots=((),) * len(numbers)).of_table(features, plain, None)
    z, flagged = rows.z.astype(float), [n for n, c in enumerate(numbers) if c.flags_missing]
    z[:, flagged] = np.where(rows.flags, np.nan, z[:, flagged])
    return _fit(z, [(column.mean, column.scale) for column in numbers], dates)


def numbers_as_rows(x: np.ndarray, fitting: np.ndarray, dates: np.ndarray | None) -> TabularRows:
    """Encode a numeric array for `tabular`, fitting the scales and basis on its `fitting` rows."""
    scaling = [mean_and_scale(column) for column in x[fitting].T.astype(float)]
    mean, scale = np.array(scaling).T
    z, none = ((x - mean) / scale).astype(np.float32), np.zeros((len(x), 0), np.int32)
    basis = _fit(z[fitting].astype(float), scaling, None if dates is None else dates[fitting])
    return basis.rows(none, z, none, scaling, dates)
