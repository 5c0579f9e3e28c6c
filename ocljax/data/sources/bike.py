"""The bundled stream: hourly bike rentals in Washington, 2011. Its credit is in bundled/NOTICE."""

import csv
import gzip
from importlib import resources
from typing import Literal

import numpy as np

from ocljax.core.errors import unknown
from ocljax.core.settings import BelowOne, Seed
from ocljax.data.dataset import Dataset
from ocljax.data.request import Request
from ocljax.data.split.cutting import cut_by_time
from ocljax.storage.cache import fingerprint_of
from ocljax.streams.arrays import mean_and_scale

_CATEGORIES = {
    "hr": [str(hour) for hour in range(24)],
    "weekday": [str(day) for day in range(7)],
    "weathersit": ["clear", "cloudy/misty", "light rain/snow", "heavy rain/snow"],
}
_NUMBERS = ("workingday", "holiday", "temp", "atemp", "hum", "windspeed")
_CLASS_LIMITS = (31, 109, 211)
_CLASSES = ("0-31", "32-109", "110-211", "212+")
_INITIAL_DAYS, _PERIOD_DAYS = 71, 14
_RUSH_HOURS = (7, 8, 17, 18)


def bike(
    request: Request,
    /,
    *,
    task: Literal["classification", "regression"] = "classification",
    holdout: BelowOne | None = None,
    seed: Seed = 0,
) -> Dataset:
    """A year of hourly bike rentals, by the fortnight. Rush hours are the regression set."""
    columns = _read_columns()
    day, hour, count = (columns[name].astype(int) for name in ("day", "hr", "bikers"))
    is_regression = task == "regression"
    y = (count if is_regression else np.searchsorted(_CLASS_LIMITS, count)).astype(float)
    cut = cut_by_time(
        request,
        lambda: np.maximum((day - _INITIAL_DAYS - 1) // _PERIOD_DAYS + 1, 0),
        y,
        is_regression=is_regression,
        protected=(columns["workingday"] == "1") & np.isin(hour, _RUSH_HOURS),
        holdout=holdout,
        seed=seed,
    )
    # √k gives each of k one-hot columns about the variance of a standardised number.
    features = [
        (columns[name][:, None] == values) * len(values) ** 0.5
        for name, values in _CATEGORIES.items()
    ]
    for name in _NUMBERS:
        values = columns[name].astype(float)
        mean, scale = mean_and_scale(values[cut.fitting_rows(len(y))])
        features.append((values - mean) / scale)
    x = np.column_stack(features).astype(np.float32)

    def column(name: str) -> np.ndarray:
        if name not in columns:
            raise unknown("column", name, columns)
        return columns[name].astype(object)

    return Dataset(
        x=x,
        y=y,
        split=cut.split,
        classes=None if is_regression else _CLASSES,
        inputs="table",
        fingerprint=fingerprint_of(x, y),
        resolved={"holdout": cut.holdout},
        warmup=cut.warmup,
        times=np.datetime64("2011-01-01", "us") + (24 * (day - 1) + hour).astype("m8[h]"),
        column=column,
    )


def _read_columns() -> dict[str, np.ndarray]:
    packed = (resources.files("ocljax.data") / "bundled" / "bikeshare.csv.gz").read_bytes()
    header, *rows = csv.reader(gzip.decompress(packed).decode().splitlines())
    return dict(zip(header, map(np.array, zip(*rows, strict=True)), strict=True))
