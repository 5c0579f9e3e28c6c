"""Every contender's score on a stream, and the warm loops beside LightGBM's refits."""

import json
import os
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import pandas as pd

import ocljax
from benchmarks.recipe import in_lightgbm, in_ocljax, in_river
from benchmarks.recipe.streams import BATCH, Stream

_TABLES = {"pds": "By period", "realtime": "In real time"}
_TIMED_CALLS = 200


class Entry(NamedTuple):
    """A cell of a table. `values` has one for each seed or round."""

    table: str
    column: str
    stream: str
    variant: str
    values: list[float]


class Peers:
    """The peers' scores. They take an hour, so a file may keep them from one run to the next."""

    def __init__(self, kept: Path | None) -> None:
        lines = kept.read_text().splitlines() if kept and kept.exists() else []
        self._kept, self._scores = kept, dict(map(json.loads, lines))

    def lightgbm(self, stream: Stream) -> tuple[Entry, pd.DataFrame, str]:
        """Its best variant, chosen in hindsight, with that one's inputs and name."""
        inputs = _inputs(stream, "pds")
        scores = {
            (variant, given): self._score(
                f"LightGBM, {stream.name}, {variant}, {given}",
                in_lightgbm.refit,
                stream,
                variant,
                x,
            )
            for given, x in inputs.items()
            for variant in in_lightgbm.variants(stream)
        }
        variant, given = best = max(scores, key=lambda key: stream.sign * scores[key])
        entry = Entry("By period", "LightGBM", stream.name, ", ".join(best), [scores[best]])
        return entry, inputs[given], variant

    def river(self, stream: Stream, seeds: int) -> Entry:
        """Only the first seed's best variant gets the other seeds."""
        inputs, warmup = _inputs(stream, "realtime"), in_ocljax.warmup(stream)

        def score(name: str, given: str, seed: int = 0) -> float:
            key = f"river, {stream.name}, {name}, {given}, {seed}"
            return self._score(key, in_river.learn, stream, name, seed, warmup, inputs[given])

        variants = [(name, "plain") for name in in_river.models(stream)]
        variants += [(name, "recent labels") for name in in_river.models(stream, wide_rows=True)]
        variants += [("wide forest", "calendar")] * ("calendar" in inputs)
        best = max(variants, key=lambda pair: stream.sign * score(*pair))
        values = [score(*best, seed) for seed in range(seeds)]
        return Entry("In real time", "river", stream.name, ", ".join(best), values)

    def _score(self, key: str, compute: Callable, *arguments: object) -> float:
        if key not in self._scores:
            self._scores[key] = compute(*arguments)[0]
            if self._kept:
                with self._kept.open("a") as file:
                    print(json.dumps([key, self._scores[key]]), file=file)
        return self._scores[key]


def _inputs(stream: Stream, protocol: str) -> dict[str, pd.DataFrame]:
    """The table as it is, with the calendar, and with our recent labels too."""
    plain, dated = (stream.features(stream.rows(), calendar=wanted) for wanted in (False, True))
    history = in_ocljax.history(stream, protocol)
    inputs = {"plain": plain} | ({"calendar": dated} if stream.time else {})
    return inputs | ({"recent labels": dated.join(history)} if history.size else {})


def ours(stream: Stream, seeds: int) -> Iterator[Entry]:
    changes = {"interval": 0.9} if stream.is_regression else {}
    for protocol, table in _TABLES.items():
        runs = [in_ocljax.run(stream, protocol, seed, **changes) for seed in range(seeds)]
        yield Entry(table, "tabular", stream.name, "", [r.metrics["avg_online"] for r in runs])
        if stream.is_regression:
            yield Entry("Coverage", table, stream.name, "", [r.metrics["coverage"] for r in runs])
    if stream.name == "hotel":
        for column, changes in (("updated", {}), ("frozen", {"method": "fbo"})):
            each = pd.DataFrame(in_ocljax.hotel_by_day(seed, **changes) for seed in range(seeds))
            yield from (Entry("Hotel by day", column, name, "", [*each[name]]) for name in each)


def seconds(stream: Stream, peers: Peers, rounds: int) -> Iterator[Entry]:
    """The contenders take turns, and LightGBM has its best number of threads."""
    _, x, variant = peers.lightgbm(stream)
    own: list[float] = []
    theirs: dict[int, list[float]] = {count: [] for count in sorted({1, os.cpu_count() or 1})}
    in_ocljax.run(stream, "pds", 0)
    for _ in range(rounds):
        own.append(in_ocljax.run(stream, "pds", 0).seconds["run"])
        for count, times in theirs.items():
            times.append(in_lightgbm.refit(stream, variant, x, count)[1])
    count = min(theirs, key=lambda count: statistics.median(theirs[count]))
    yield Entry("Seconds", "tabular", stream.name, "", own)
    yield Entry("Seconds", "LightGBM", stream.name, f"{count} threads", theirs[count])
    yield Entry("Seconds", "partial_fit", stream.name, "", _calls(stream))


def _calls(stream: Stream) -> list[float]:
    """Each is of one batch, once the estimator has taken in half of the stream."""
    rows, data = stream.rows(), {"time": stream.time, "categorical": list(stream.categorical)}
    x, y = rows.drop(columns=[stream.target, *stream.unused]), rows[stream.target]
    kind = ocljax.OnlineRegressor if stream.is_regression else ocljax.OnlineClassifier
    half, times = len(y) // 2, []
    model = kind(data=data, metric=stream.metric, initial={"epochs": 1}).fit(x[:half], y[:half])
    known = {} if stream.is_regression else {"classes": y.unique()}
    for start in range(half, len(y), BATCH)[:_TIMED_CALLS]:
        batch, began = (x[start : start + BATCH], y[start : start + BATCH]), time.perf_counter()
        model.partial_fit(*batch, **known)
        times.append(time.perf_counter() - began)
    return times[1:]
