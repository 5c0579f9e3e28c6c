"""One run of a bike config. It uses only public names, so an earlier commit can run it too."""

from collections.abc import Mapping

import numpy as np

import ocljax
from benchmarks.tables.work import Measure


def measure(result: ocljax.Result) -> Measure:
    return Measure(result.seconds["run"], result.metrics["avg_online"], result.seconds["compile"])


def realtime(data: Mapping[str, np.ndarray]) -> Measure:
    return measure(ocljax.run("bike-realtime"))


def pds(data: Mapping[str, np.ndarray], method: str) -> Measure:
    return measure(ocljax.run("bike-pds", {"method.name": method}))
