"""The bike configs' rows: for the peers, and ten times over."""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np

import ocljax
from benchmarks.tables.in_ocljax import measure
from benchmarks.tables.work import Measure
from ocljax.data.dataset import Dataset
from ocljax.data.request import Request
from ocljax.data.sources.bike import bike


def arrays() -> dict[str, np.ndarray]:
    """The same encoded rows and split, for the peers."""
    periods, stream = bike(Request()), bike(Request(by_period=False))
    split = periods.split
    return {
        "x": periods.x,
        "stream_x": stream.x,
        "y": periods.y.astype(np.int64),
        "regression_train": split.regression_train,
        "regression_test": split.regression_test,
        **{f"train_{t}": ids for t, ids in enumerate(split.train)},
        **{f"heldout_{t}": ids for t, ids in enumerate(split.heldout)},
    }


@functools.cache
def _ten_years(request: Request, /) -> Dataset:
    year = bike(request)
    train = [year.split.train[0], np.arange(10 * len(year.y))]
    split = dataclasses.replace(year.split, train=train)
    return dataclasses.replace(year, x=np.tile(year.x, (10, 1)), y=np.tile(year.y, 10), split=split)


def ten_times_as_long(data: Mapping[str, np.ndarray]) -> Measure:
    """The seconds are for a tenth of it."""
    whole = measure(ocljax.run("bike-realtime", {"data": {"source": _ten_years}}))
    return whole._replace(seconds=whole.seconds / 10)
