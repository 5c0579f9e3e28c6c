"""The public streams of docs/tables.md, in `$OCLJAX_TEST_DATA/streams`."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

BATCH = 10
_FREQUENCIES = {"day": "D", "week": "W", "month": "M", "quarter": "Q", "year": "Y"}


@dataclass(frozen=True)
class Stream:
    """A table and how it is cut.

    Attributes:
        period: A unit of the calendar, or a number of rows.
        initial: How many periods come before the first that is scored.
        unused: Columns that are no features.
        categorical: Columns of numbers that are categories.
    """

    name: str
    target: str
    time: str | None
    period: str | int
    metric: str
    initial: int = 1
    unused: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()

    @property
    def path(self) -> Path:
        return next((Path(os.environ["OCLJAX_TEST_DATA"]) / "streams").glob(f"{self.name}.csv*"))

    @property
    def is_regression(self) -> bool:
        return self.metric == "mae"

    @property
    def sign(self) -> int:
        """A score times this is higher when it is better."""
        return -1 if self.is_regression else 1

    def config(self) -> dict:
        data = {"path": self.path, "target": self.target, "time": self.time, "period": self.period}
        data |= {"task": "regression" if self.is_regression else "classification"}
        data |= {"initial_periods": self.initial, "categorical": list(self.categorical)}
        if self.unused:
            data["features"] = list(self.features(pd.read_csv(self.path, nrows=0), calendar=False))
        return {"data": data, "metric": self.metric}

    def rows(self) -> pd.DataFrame:
        rows = pd.read_csv(self.path)
        return rows.sort_values(self.time, kind="stable", ignore_index=True) if self.time else rows

    def periods(self, rows: pd.DataFrame) -> np.ndarray:
        """Each row's, from 0."""
        if isinstance(self.period, int):
            return np.arange(len(rows)) // self.period
        dates = pd.to_datetime(rows[self.time])
        return pd.factorize(dates.dt.to_period(_FREQUENCIES[self.period]))[0]

    def features(self, rows: pd.DataFrame, *, calendar: bool) -> pd.DataFrame:
        """For a peer. Columns of text become categories."""
        x = rows.drop(columns=[self.target, *filter(None, [self.time]), *self.unused])
        x = x.astype(
            dict.fromkeys([*x.select_dtypes(exclude="number"), *self.categorical], "category")
        )
        if not (calendar and self.time):
            return x
        dates = pd.to_datetime(rows[self.time]).dt
        days = (dates.normalize() - dates.normalize().min()).dt.days
        x = x.assign(in_week=dates.day_of_week, in_year=dates.day_of_year, since_start=days)
        return x.assign(in_day=dates.hour + dates.minute / 60) if dates.hour.any() else x

    def score(self, predicted: np.ndarray, actual: np.ndarray) -> float:
        """Computed here, apart from ocljax's own arithmetic."""
        predicted, actual = np.asarray(predicted, float), np.asarray(actual, float)
        if self.is_regression:
            return float(np.abs(predicted - actual).mean())
        if self.metric == "roc_auc":
            return float(roc_auc_score(actual, predicted)) if np.ptp(actual) else np.nan
        hits = pd.Series(predicted == actual)
        return float((hits if self.metric == "accuracy" else hits.groupby(actual).mean()).mean())


STREAMS = {
    stream.name: stream
    for stream in (
        Stream("bike", "cnt", "dteday", "month", "mae"),
        Stream("pollution", "pm25", "date", "quarter", "mae"),
        Stream("elec", "class", None, 2266, "accuracy"),
        Stream("flights", "cancelled", "date", "month", "balanced_accuracy"),
        Stream("houses", "price", "date", "month", "mae"),
        Stream("parking", "Occupancy", "LastUpdated", "week", "mae"),
        Stream("ozone", "ozone", "date", "year", "roc_auc"),
        Stream("outdoor", "target", None, 200, "accuracy"),
        Stream("traffic", "traffic_volume", "date_time", "quarter", "mae"),
        Stream("avocado", "volume", "Date", "month", "mae", 19),
        Stream(
            "hotel", "is_canceled", "booked", "month", "roc_auc", 10, ("id", "known"), ("agent",)
        ),
    )
}
FIRST_FOUR = ("bike", "pollution", "elec", "flights")
"""Those on which the slower benchmarks run."""
