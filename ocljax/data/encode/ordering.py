"""A frame's rows in time order."""

import numpy as np

from ocljax.core.errors import InputError
from ocljax.data.encode.column_kinds import settle_decimal
from ocljax.data.read.conventions import Conventions
from ocljax.data.read.frame import Frame
from ocljax.data.read.times import Time, Times, read_times, time_columns, with_date_order


def in_time_order(
    frame: Frame, time: Time, conventions: Conventions
) -> tuple[Frame, Times | None, Conventions]:
    """The rows that have a time, oldest first; their times; and the conventions as now known.

    Rows with the same time keep the file's order, or its reverse if the file runs newest first.
    """
    if not time_columns(time):
        return frame, None, conventions
    first, notes = frame.find(time_columns(time)[0], "data.time"), list[str]()
    conventions = with_date_order(frame, first, settle_decimal(frame, [first], conventions), notes)
    times = read_times(frame, time, conventions, notes)
    if (timeless := np.isnan(times.values)).all():
        raise InputError(f"Column {time!r} of {frame.name} is empty. Check data.time.")
    if timeless.any():
        notes.append(
            f"{timeless.sum():,} of {len(frame):,} rows have no time and are left out "
            f"(the first: {frame.place(int(timeless.argmax()))})."
        )
    known = times.values[rows := np.flatnonzero(~timeless)]
    if known[0] > known[-1] and (known[1:] <= known[:-1]).all():
        rows = rows[::-1]
    rows = rows[np.argsort(times.values[rows], kind="stable")]
    return frame.noting(*dict.fromkeys(notes)).take(rows), times.take(rows), conventions
