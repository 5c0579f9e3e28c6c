"""The bike configs' grids in ocljax, and their rows for the peers."""

import dataclasses
import functools
import os
import time
from collections.abc import Mapping

import numpy as np
import psutil

import ocljax
from benchmarks.tables.one_run import measure
from benchmarks.tables.work import GRID, PDS_GRID, Measure
from ocljax.data.dataset import Dataset, Request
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


def _sweep(config: str, overrides: dict) -> Measure:
    """The whole call: reading, planning, initial models, and every result."""
    in_xla, started = _cpu_seconds_in_xla(), time.perf_counter()
    result = ocljax.sweep(config, overrides)
    seconds, in_xla = time.perf_counter() - started, _cpu_seconds_in_xla() - in_xla
    accuracy = np.mean([run.metrics["avg_online"] for run in result.runs])
    assert result.programs == 1
    host_share = 1 - in_xla / seconds / (os.cpu_count() or 1)
    return Measure(seconds, float(accuracy), result.seconds["compile"], host_share)


def _cpu_seconds_in_xla() -> float:
    """Of the threads that outlive a sweep, all but the main one are XLA's."""
    threads = psutil.Process().threads()
    return sum(t.user_time + t.system_time for t in threads if t.id != os.getpid())


def grid(data: Mapping[str, np.ndarray]) -> Measure:
    return _sweep("bike-realtime", {"grid": GRID})


def large_grid(data: Mapping[str, np.ndarray]) -> Measure:
    grid(data)  # Compiles the program that runs share, which a lone run does not use.
    rates = np.geomspace(0.001, 0.05, 250).tolist()
    return _sweep("bike-realtime", {"grid": GRID | {"optimizer.lr": rates}})


def pds_grid(data: Mapping[str, np.ndarray], method: str) -> Measure:
    return _sweep("bike-pds", {"grid": PDS_GRID, "method.name": method})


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
