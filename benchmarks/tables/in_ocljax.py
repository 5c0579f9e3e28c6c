"""The work in ocljax. It uses only public names, so that an earlier commit can run it too."""

import os
import time
from collections.abc import Mapping

import numpy as np
import psutil

import ocljax
from benchmarks.tables.work import GRID, HEADS_GRID, PDS_GRID, Measure, features


def measure(result: ocljax.Result) -> Measure:
    return Measure(result.seconds["run"], result.metrics["avg_online"], result.seconds["compile"])


def realtime(data: Mapping[str, np.ndarray]) -> Measure:
    return measure(ocljax.run("bike-realtime"))


def pds(data: Mapping[str, np.ndarray], method: str) -> Measure:
    return measure(ocljax.run("bike-pds", {"method.name": method}))


def _sweep(config: str | dict, overrides: dict) -> Measure:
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


def heads(data: Mapping[str, np.ndarray]) -> Measure:
    x, y = features().values()
    stream = ocljax.make_stream(x, y, np.ones(len(y), int), classes=4, holdout=0.0)
    config = {"data": {"source": stream}, "protocol": "realtime", "model": "linear"}
    return _sweep(config, {"grid": HEADS_GRID, "optimizer.name": "sgd", "batch_size": 10})
