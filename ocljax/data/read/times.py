"""Cells as times. A time is a date, or a number that gives an order."""

import contextlib
import functools
import re
from collections.abc import Sequence
from datetime import date, datetime, timedelta
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser

from ocljax.core.errors import InputError
from ocljax.data.read.conventions import Conventions, DateOrder
from ocljax.data.read.frame import Frame, normalised
from ocljax.data.read.numbers import is_text, read_numbers, scan_numbers, texts_in

Time: TypeAlias = str | Sequence[str] | None
"""One column, or several from the largest unit to the smallest."""

_DATE = re.compile(r"(?<![\d:])(\d{4}|\d\d?)([-/. ]) ?(\d\d?)\2 ?(\d{4}|\d\d?)(?!\d)", re.ASCII)
_QUARTER = re.compile(r"([0-9]{4})[- ]?Q([1-4])|Q([1-4])[- /]?([0-9]{4})")
_ZONE_HOURS = {
    **{"UTC": 0, "GMT": 0, "Z": 0, "WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2, "EET": 2},
    **{"EEST": 3, "MSK": 3, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11, "EST": -5, "EDT": -4},
    **{"CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7},
}
_SHARED_ZONE = re.compile(r"\b(CST|CDT|BST)\b")
_DIGITS = {"%Y": (1e3, 3e3), "%Y%m": (1e5, 2.2e5), "%Y%m%d": (1e7, 2.2e7)}
_DIGITS |= {"%Y%m%d%H%M%S": (1.9e13, 2.2e13)}
_UNIX = {"s": (1e8, 1e10), "ms": (1e11, 1e13), "us": (1e14, 1e16), "ns": (1e17, 9e18)}
_SPREADSHEET_DAYS = (20_000, 60_000)
# Each part's NumPy unit, and its least and greatest value.
_PARTS = {"month": ("M", 1, 12), "day": ("D", 1, 31), "hour": ("h", 0, 24)}
_PARTS |= {"minute": ("m", 0, 59), "second": ("s", 0, 60)}
_PART_NAME = re.compile("(year|week|quarter|month|day|hour|minute|second)s?")
_ORDER = f"List the columns of data.time in the order year, {', '.join(_PARTS)}; or date, time."


class Times(NamedTuple):
    """Times as UTC `datetime64[us]` or as numbers, and in `clock` the same in local time."""

    values: np.ndarray
    clock: np.ndarray

    def take(self, rows: np.ndarray) -> "Times":
        return Times(self.values[rows], self.clock[rows])


class _Words(parser.parserinfo):
    def convertyear(self, year: int, century_specified: bool = False) -> int:
        return year if century_specified or year > 99 else _with_century(year)


def _with_century(year: int) -> int:
    return (year + 31) % 100 + 1969


def time_columns(time: Time) -> list[str]:
    return [time] if isinstance(time, str) else list(time or ())


def read_times(
    frame: Frame, time: Time, conventions: Conventions, notes: list[str] | None = None
) -> Times:
    """Parse the time columns, with NaT or NaN for missing cells. Assumptions go to `notes`."""
    first, *others = (frame.find(name, "data.time") for name in time_columns(time))
    notes, parts = [] if notes is None else notes, list(_PARTS)[2:]
    times = _column(frame, first, conventions, notes)
    if others and (numbers := times.values).dtype.kind != "M":
        known = ~np.isnan(numbers)
        if np.all(numbers[known] < 100) and not re.fullmatch("month|day|hour", normalised(first)):
            numbers = _with_century(numbers)  # type: ignore[arg-type, assignment]
        if (dates := as_dates(numbers[known], notes) if known.any() else None) is None:
            raise frame.refuse(first, known.argmax(), f"is neither a year nor a date. {_ORDER}")
        parts = list(_PARTS)[sum(numbers[known].max() > _DIGITS[f][1] for f in ("%Y", "%Y%m")) :]
        times = Times(*[np.full(len(frame), np.datetime64("NaT", "us"))] * 2)
        times.values[known] = dates
    if others and (timed := times.clock > times.clock.astype("M8[D]")).any():
        problem = "has a time of day already. Name this column alone as data.time."
        raise frame.refuse(first, timed.argmax(), problem)
    for name in others:
        is_word = _PART_NAME.fullmatch(normalised(name))
        if not parts or (is_word and is_word[1] != parts[0]):
            raise InputError(f"'{name}' is out of place in data.time. {_ORDER}")
        steps = _steps(times.clock, frame, name, parts.pop(0), conventions)
        times = Times(times.values + steps.values, times.clock + steps.clock)
    return times


def _steps(clock: np.ndarray, frame: Frame, name: str, part: str, known: Conventions) -> Times:
    """Return the offset that column `name`, a `part` such as the month, adds to each time."""
    (unit, least, most), are_words = _PARTS[part], not scan_numbers(frame, name, known).are_most
    texts, index = _folded(frame, name, known) if are_words else ([], clock)
    if are_words and part == "hour":
        # A clock may be written 14.30.00, and a spreadsheet may put a day of its own before it.
        clocks = (re.sub(r"^(\d\d?)\.(\d\d)\.", r"\1:\2:", text) for text in texts)
        texts = [text and "2000-01-01 " + re.sub(r"^\S{10}[ T]", "", text) for text in clocks]
        parsed = _parsed(frame, name, texts, index, None)
        return Times(*(times - np.datetime64("2000") for times in parsed))
    if are_words and part == "month":
        months = [_Words().month(text.rstrip(".")) or 0 if text else np.nan for text in texts]
        numbers = np.array(months, float)[index]
    else:
        numbers = read_numbers(frame, name, known, _ORDER)
    added = (clock.astype(f"M8[{unit}]") + (numbers - least).astype(f"m8[{unit}]")).astype("M8[us]")
    wrong = (numbers < least) | (numbers > most) | (numbers % 1 > 0)
    if (wrong := wrong | (part == "day") & (added.astype("M8[M]") > clock.astype("M8[M]"))).any():
        raise frame.refuse(name, wrong.argmax(), f"cannot be the {part}. {_ORDER}")
    return Times(added - clock, added - clock)


def as_dates(numbers: np.ndarray, notes: list[str] | None = None) -> np.ndarray | None:
    """Convert numbers to dates, or return None if they fit no known form.

    Their range tells years, digits such as 20240131, Unix times and spreadsheet days apart.
    """

    def within(bounds: tuple[float, float]) -> bool:
        return bool(bounds[0] <= numbers.min() and numbers.max() <= bounds[1])

    for layout in (layout for layout, bounds in _DIGITS.items() if within(bounds)):
        if not np.isnan(dates := _from_digits(numbers, layout)).any():
            return dates
    for tick in (tick for tick, bounds in _UNIX.items() if within(bounds)):
        return numbers.astype(np.int64).astype(f"M8[{tick}]").astype("M8[us]")
    if not within(_SPREADSHEET_DAYS):
        return None
    dates = np.datetime64("1899-12-30", "us") + np.round(numbers * 86_400).astype("m8[s]")
    ([] if notes is None else notes).append(
        f"data.time holds numbers that are taken for a spreadsheet's days: {numbers.min():g} is "
        f"{dates.min().astype('M8[D]')}. If they are not, give data.period as a number of rows."
    )
    return dates


def _from_digits(numbers: np.ndarray, layout: str) -> np.ndarray:
    distinct, index = np.unique(numbers, return_inverse=True)
    digits = [f"{number:0{len(f'{date(2000, 1, 1):{layout}}')}.15g}" for number in distinct]
    return pd.to_datetime(digits, format=layout, errors="coerce").to_numpy("M8[us]")[index]


def _column(frame: Frame, name: str, conventions: Conventions, notes: list[str]) -> Times:
    if times := _by_arrow(frame[name], conventions):
        return times
    if scan_numbers(frame.head(1000), name, conventions).are_most:
        numbers, order = read_numbers(frame, name, conventions, ""), conventions.date_order
        known = ~np.isnan(numbers)
        if order and known.any() and as_dates(numbers[known]) is None:  # Such as 31012024.
            layout = "%" + "%".join(order).replace("y", "yY"[int(np.nanmax(numbers) >= 1e6)])
            if not np.isnan((dates := _from_digits(numbers, layout))[known]).any():
                return Times(dates, dates)
        return Times(numbers, numbers)
    texts, index = _folded(frame, name, conventions)
    conventions = with_date_order(frame, name, conventions, notes)
    notes += [
        f"Column '{name}' names the time zone {zone}, which is taken as UTC{_ZONE_HOURS[zone]:+}. "
        "If another zone of that name is meant, write its offset instead."
        for zone in sorted(set(_SHARED_ZONE.findall(" ".join(texts))))
    ]
    return _parsed(frame, name, texts, index, conventions.date_order)


def _by_arrow(cells: pa.Array, conventions: Conventions) -> Times | None:
    """Read typed times or ISO 8601 text quickly with Arrow, or return None.

    Text is left to the slow parser if `conventions.missing` lists a date.
    """
    if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
        clock = pc.local_timestamp(cells) if getattr(cells.type, "tz", None) else cells
        return Times(*(np.asarray(times).astype("M8[us]") for times in (cells, clock)))
    is_plain = is_text(cells) and not any(text[4:5] == "-" for text in conventions.missing or ())
    for zone in (None, "UTC") if is_plain else ():
        with contextlib.suppress(pa.ArrowInvalid):
            # Try a few cells first, since Arrow is slow to fail on a whole column.
            cells[:100].cast(kind := pa.timestamp("us", zone))
            clock = pc.replace_substring_regex(cells, r"(Z|[-+][0-9:]+)$", "") if zone else cells
            return Times(np.asarray(cells.cast(kind)), np.asarray(clock.cast("timestamp[us]")))
    return None


def _folded(frame: Frame, name: str, conventions: Conventions) -> tuple[list[str], np.ndarray]:
    (cells, index), missing = frame.distinct(name), conventions.missing_values()
    return ["" if text in missing else text.upper() for text in map(normalised, cells)], index


def _parsed(
    frame: Frame, name: str, texts: list[str], index: np.ndarray, order: DateOrder | None
) -> Times:
    clocks, offsets = np.full(len(texts), "NaT", "M8[us]"), np.zeros(len(texts), "m8[us]")
    for position in filter(texts.__getitem__, range(len(texts))):
        try:
            moment = _moment(texts[position], order)
        except (ValueError, OverflowError, KeyError):
            what = f"a date with data.date_order {order}" if order else "a date or a time"
            problem = f"is not {what}. Write it like 2024-01-31 14:30:00, or empty the cell."
            raise frame.refuse(name, (index == position).argmax(), problem) from None
        clocks[position] = moment.replace(tzinfo=None)
        offsets[position] = moment.utcoffset() or timedelta()
    return Times(clocks - offsets, clocks).take(index)


def _moment(text: str, order: DateOrder | None) -> datetime:
    def offset(zone: str | None, seconds: int | None) -> int | None:
        return seconds if seconds is not None or zone is None else _ZONE_HOURS[zone] * 3600

    if match := _QUARTER.fullmatch(text):
        return datetime(int(match[1] or match[4]), 3 * int(match[2] or match[3]) - 2, 1)
    if match := _DATE.search(text):
        if (day := _date(match[0], order or "dmy")) is None:
            raise ValueError("no such date")
        # pandas writes a week as its first day and its last.
        text = f"{text[: match.start()]}{day}{re.sub('^/[-0-9]{10}$', '', text[match.end() :])}"
    with contextlib.suppress(ValueError):
        return datetime.fromisoformat(re.sub(r" (?=[0-9]:)", " 0", text))
    # dateutil would read GMT+2 as POSIX does, two hours behind, which no exported file means.
    text = re.sub(r"(?:GMT|UTC)(?=[-+][0-9])| \([A-Z ]+\)$", "", text)
    words = _Words(yearfirst=order == "ymd")
    if (moment := parser.parse(text, words, default=datetime(1, 1, 1), tzinfos=offset)).year == 1:
        raise ValueError("no year")
    return moment


@functools.lru_cache(2**16)
def _date(text: str, order: DateOrder) -> date | None:
    fields = re.findall("[0-9]+", text)
    parts = dict(zip("ymd" if len(fields[0]) == 4 else order, fields, strict=True))
    year, month, day = (int(parts[letter]) for letter in "ymd")
    with contextlib.suppress(ValueError, KeyError):
        return date({2: _with_century(year), 4: year}[len(parts["y"])], month, day)
    return None


def with_date_order(
    frame: Frame, name: str, conventions: Conventions, notes: list[str]
) -> Conventions:
    """Return `conventions` with the order of dates like 03/04/2020 inferred, if it matters."""
    # Most columns have no ambiguous date, and Arrow rules that out far faster than Python.
    unsure = pc.match_substring_regex(
        texts_in(frame, name), r"(^|[^0-9:-])[0-9]{1,2}[-/. ] ?[0-9]{1,2}[-/. ]"
    )
    if conventions.date_order or not pc.any(unsure).as_py():
        return conventions
    texts, index = _folded(frame, name, conventions)
    found = {
        m[0]: n for n, m in reversed([*enumerate(map(_DATE.search, texts))]) if m and len(m[1]) < 4
    }
    written, orders = sorted(found, key=found.__getitem__), list[DateOrder](["dmy", "mdy", "ymd"])
    read = {order: [_date(text, order) for text in written] for order in orders}
    fewest = min(dates.count(None) for dates in read.values())
    best = [order for order in orders if read[order].count(None) == fewest]
    if not fewest and "ymd" in best[1:] and written and _are_days(read["ymd"], read[best[0]]):
        best.remove("ymd")
    doubts = [text for text in written if len({_date(text, order) for order in best}) > 1]
    if len(best) == 1 or fewest or not doubts:
        return conventions.but(date_order=best[0] if len(best) == 1 or fewest else None)
    # Where dates have dots, hardly anybody puts the month first.
    if "." in doubts[0] and "ymd" not in best:
        notes.append(
            f"Column '{name}' has dates such as {doubts[0]}, which are read with the day first. If "
            "the month is first, set data.date_order to mdy."
        )
        return conventions.but(date_order="dmy")
    problem = "can be read as more than one date, and no other row tells which"
    mend = f"Set data.date_order to {' or '.join(best)}."
    raise frame.refuse(name, (index == found[doubts[0]]).argmax(), f"{problem}. {mend}")


def _are_days(year_first: list, other: list) -> bool:
    """Whether dates' first field is the day: read as the year, it scatters rows over decades."""
    spans = [(max(dates) - min(dates)).days for dates in (year_first, other)]
    is_in_order = [dates in (sorted(dates), sorted(dates)[::-1]) for dates in (year_first, other)]
    return spans[0] > max(3650, spans[1]) and is_in_order[0] <= is_in_order[1]
