"""Ranking a sweep's settings by their mean over seeds."""

import json
import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ocljax.core.keys import dotted, varying
from ocljax.results.result import Result

NETWORK_KEYS = ("model", "initial", "optimizer", "batch_size", "loss")
"""The parts of a config that do not reach an estimator which is retrained."""


@dataclass(frozen=True)
class Spread:
    """A mean, and the sample standard deviation if there are several values."""

    mean: float
    sd: float | None
    by_seed: dict[int, float] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def of(cls, runs: Sequence[Result], values: Sequence[Any]) -> "Spread | None":
        """None unless every run has its value."""
        if None in values:
            return None
        by_seed = {run.config["seed"]: value for run, value in zip(runs, values, strict=True)}
        sd = statistics.stdev(values) if len(values) > 1 else None
        return cls(statistics.fmean(values), sd, by_seed)

    def __format__(self, spec: str) -> str:
        return format(self.mean, spec) + ("" if self.sd is None else f" ({self.sd:{spec}})")


@dataclass(frozen=True)
class Standing:
    """The runs that differ only in their seed.

    Attributes:
        settings: The config keys that tell it from the others, less those that its name gives.
        metrics: Each metric over the seeds; empty unless all of them finished. With `select_on`,
            `online_first` and `online_rest` are the scores before and after the cut.
    """

    name: str
    settings: dict[str, Any]
    runs: tuple[Result, ...]
    metrics: dict[str, Spread]

    @property
    def label(self) -> str:
        return " ".join([self.name, *(f"{key}={value}" for key, value in self.settings.items())])

    @property
    def diverged(self) -> int:
        return sum(run.status == "diverged" for run in self.runs)

    @property
    def stopped_at(self) -> float | None:
        """The share of the stream at which the first of its runs was stopped, if any was."""
        return min((r.stopped_at for r in self.runs if r.stopped_at is not None), default=None)

    @property
    def remark(self) -> str:
        """What a table says after its label."""
        if self.diverged:
            return f" ({self.diverged} of {len(self.runs)} diverged)"
        stopped = "" if self.stopped_at is None else f" (stopped at {self.stopped_at:.0%})"
        return " (oracle)" * self.oracle + stopped

    @property
    def oracle(self) -> bool:
        return self.runs[0].oracle


def comparable(runs: Sequence[Result]) -> list[list[Result]]:
    """Groups of runs that were scored on the same stream, by one protocol and one metric."""
    groups: dict[str, list[Result]] = {}
    for run in runs:
        groups.setdefault(_scoring(run), []).append(run)
    return list(groups.values())


def _scoring(run: Result) -> str:
    # Two functions may have one name.
    metric = [run.metric, run.environment.get("metric")]
    return json.dumps([run.config["protocol"]["name"], metric, run.config["data"]], sort_keys=True)


def leaderboard(runs: Sequence[Result], select_on: float | None = None) -> list[Standing]:
    """The best first. Then come oracles, stopped settings, and those that diverged.

    Scores of different data, protocols or metrics cannot be compared, so each such group is
    ranked on its own, and the groups follow in the order of their first runs. The score is the
    online one, or in a class-incremental scenario the final accuracy.

    >>> import ocljax
    >>> grid = {"method.name": ["er", "fbo"], "seed": [0, 1, 2]}
    >>> [s.label for s in leaderboard(ocljax.sweep("bike-realtime", {"grid": grid}).runs)]
    ['ER', 'FBO']

    Args:
        runs: Results. Those that differ only in their seed are one setting.
        select_on: Rank by this leading share of the stream.
    """
    # Closures of one function have the same config, so only their code tells them apart.
    named = [(json.dumps([run.metric, deciding(run)], sort_keys=True), run) for run in runs]
    repeats = Counter((key, run.config["seed"]) for key, run in named)
    shared = {key for (key, _), count in repeats.items() if count > 1}
    groups: dict[tuple[str, str | None], list[Result]] = {}
    for key, run in named:
        groups.setdefault((key, run.environment.get("code") if key in shared else None), []).append(
            run
        )
    firsts = [group[0] for group in groups.values()]
    order = {_scoring(group[0]): number for number, group in enumerate(comparable(firsts))}
    anywhere = varying(map(deciding, firsts))
    # An estimator's parameters have no default in the config, so one may be absent.
    estimators = (deciding(r) for r in firsts if r.config["method"]["name"] == "retrain")
    params = {k for k in varying(estimators, or_absent=True) if k.startswith("method.params.")}
    by_name = {
        name: set(varying(deciding(r) for r in firsts if r.name == name))
        for name in {r.name for r in firsts}
    }

    def standing(key: tuple[str, str | None], group: list[Result]) -> Standing:
        name, settings = group[0].name, deciding(group[0])
        shown = by_name[name] | {k for k in anywhere if not k.startswith("method.")}
        telling = {
            k: value for k, value in settings.items() if k in shown - {"method.params"} | params
        }
        telling |= {"code": key[1][:6]} if key[1] else {}
        return Standing(name, telling, tuple(group), _spreads(group, select_on))

    def rank(standing: Standing) -> tuple[Any, ...]:
        score = standing.metrics.get("online_first" if select_on else "avg_online")
        sign = -standing.runs[0].sign
        if standing.runs[0].by_task:
            score, sign = standing.metrics.get("final_accuracy"), -1
        group = order[_scoring(standing.runs[0])]
        if score:
            return group, False, standing.oracle, sign * score.mean
        lasted = 0 if standing.diverged else standing.stopped_at or 0
        judged = [
            [None, *(run.search or {}).get("scores", {}).values()][-1] for run in standing.runs
        ]
        known = [sign * score for score in judged if score is not None]
        return group, True, -lasted, statistics.fmean(known or [math.inf])

    return sorted(map(standing, groups, groups.values()), key=rank)


def deciding(run: Result) -> dict[str, Any]:
    """By dotted key, all that decides its result but the seed."""
    idle = {"seed", "compute", "save", "slices"}
    if run.config["method"]["name"] == "retrain":
        idle |= {*NETWORK_KEYS} - ({"model"} if run.config["model"].get("freeze") else set())
    return dotted({key: value for key, value in run.config.items() if key not in idle})


def _spreads(group: list[Result], select_on: float | None) -> dict[str, Spread]:
    if any(run.status != "ok" for run in group):
        return {}
    scores = [run.metrics | (_halves(run, select_on) if select_on else {}) for run in group]
    spreads = {name: Spread.of(group, [score[name] for score in scores]) for name in scores[0]}
    return {name: spread for name, spread in spreads.items() if spread}


def _halves(run: Result, share: float) -> dict[str, float | None]:
    """The mean online score of the periods, or stretches of batches, on each side of the cut."""
    curve = run.curves.get("windowed", run.curves["online"])
    cut = min(max(math.floor(share * len(curve) + 0.5), 1), len(curve) - 1)
    parts = {"online_first": curve[:cut], "online_rest": curve[cut:]}
    defined = {name: [s for s in part if s is not None] for name, part in parts.items()}
    return {name: statistics.fmean(part) if part else None for name, part in defined.items()}
