"""Ranking a sweep's settings by their mean over seeds."""

import json
import math
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ocljax.core.keys import dotted, varying
from ocljax.results.result import Result

NETWORK_KEYS = ("model", "initial", "optimizer", "batch_size", "loss")
"""The config sections that do not affect the estimator of the `retrain` method."""

_MARKS: dict[str, Callable[[Result], str]] = {
    "code": lambda run: run.environment.get("code", ""),
    "data": lambda run: run.data["fingerprint"],
}
_SETTINGS_IN_NAME = re.compile(r"(-\d[\d.]*(e[-+]\d+)?)+$")


@dataclass(frozen=True)
class Spread:
    """A mean, and the sample standard deviation if there are several values."""

    mean: float
    sd: float | None
    by_seed: dict[tuple[int, int], float] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def of(cls, runs: Sequence[Result], values: Sequence[Any]) -> "Spread | None":
        """Summarise one value per run, or return None if any value is None."""
        if None in values:
            return None
        by_seed = {seeds_of(run): value for run, value in zip(runs, values, strict=True)}
        sd = statistics.stdev(values) if len(values) > 1 else None
        return cls(statistics.fmean(values), sd, by_seed)

    def __format__(self, spec: str) -> str:
        return format(self.mean, spec) + ("" if self.sd is None else f" ({self.sd:{spec}})")


@dataclass(frozen=True)
class Standing:
    """The runs that differ only in `seed` or `data.seed`.

    Attributes:
        settings: The config values that distinguish this setting, except those that its name shows.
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
        """The earliest share of the stream at which one of the runs was stopped, or None."""
        return min((r.stopped_at for r in self.runs if r.stopped_at is not None), default=None)

    @property
    def remark(self) -> str:
        """The suffix that a table adds to the label: diverged, oracle or stopped."""
        if self.diverged:
            return f" ({self.diverged} of {len(self.runs)} diverged)"
        stopped = "" if self.stopped_at is None else f" (stopped at {self.stopped_at:.0%})"
        return " (oracle)" * self.oracle + stopped

    @property
    def oracle(self) -> bool:
        return self.runs[0].oracle

    @property
    def method(self) -> str:
        """The method's name without its hyperparameters, plus the name of any method it wraps."""
        name = _SETTINGS_IN_NAME.sub("", self.name)
        base = self.runs[0].config["method"].get("base")
        return f"{name} of {base['name']}" if isinstance(base, dict) else name


def seeds_of(run: Result) -> tuple[int, int]:
    return run.config["seed"], run.config["data"].get("seed") or 0


def champions(standings: Sequence[Standing]) -> list[Standing]:
    """From a leaderboard, each method's best setting that has scores."""
    best: dict[str, Standing] = {}
    for standing in standings:
        if standing.metrics:
            best.setdefault(standing.method, standing)
    return list(best.values())


def comparable(runs: Sequence[Result]) -> list[list[Result]]:
    """Groups of runs that were scored on the same stream, by one protocol and one metric."""
    groups: dict[str, list[Result]] = {}
    for run in runs:
        groups.setdefault(_scoring(run), []).append(run)
    return list(groups.values())


def _scoring(run: Result) -> str:
    # Two metric functions may share a name, so the environment's record is compared too.
    metric = [run.metric, run.environment.get("metric")]
    # A file may have grown between two sweeps.
    stream = [_data(run), run.counts["rows"]]
    return json.dumps([run.config["protocol"]["name"], metric, stream], sort_keys=True)


def _data(run: Result) -> dict[str, Any]:
    """The run's `data` config without `seed` or unset keys, which older results may lack."""
    return {k: v for k, v in run.config["data"].items() if k != "seed" and v is not None}


def leaderboard(runs: Sequence[Result], select_on: float | None = None) -> list[Standing]:
    """Rank settings, best first, followed by oracles, stopped settings and diverged ones.

    Scores of different data, protocols or metrics cannot be compared, so each such group is
    ranked on its own, and the groups follow in the order of their first runs. The score is the
    online one, or in a scenario of tasks the final accuracy.

    >>> import ocljax
    >>> grid = {"method.name": ["er", "fbo"], "seed": [0, 1, 2]}
    >>> [s.label for s in leaderboard(ocljax.sweep("bike-realtime", {"grid": grid}).runs)]
    ['ER', 'FBO']

    Args:
        runs: Results. Those that differ only in `seed` or `data.seed` are one setting, and one
            that is given twice counts once.
        select_on: Rank by this leading share of the stream.
    """
    groups = list(_settings(runs))
    firsts = [group[0] for _, group in groups]
    order = {_scoring(group[0]): number for number, group in enumerate(comparable(firsts))}
    anywhere = varying(map(deciding, firsts))
    anywhere += [k for k in varying(map(deciding, firsts), or_absent=True) if k.startswith("data.")]
    # An estimator's parameters have no default in the config, so one may be absent.
    estimators = (deciding(r) for r in firsts if r.config["method"]["name"] == "retrain")
    params = {k for k in varying(estimators, or_absent=True) if k.startswith("method.params.")}
    by_name = {
        name: set(varying(deciding(r) for r in firsts if r.name == name))
        for name in {r.name for r in firsts}
    }

    def standing(marks: dict[str, str], group: list[Result]) -> Standing:
        name, settings = group[0].name, deciding(group[0])
        shown = by_name[name] | {k for k in anywhere if not k.startswith("method.")}
        telling = {
            k: value for k, value in settings.items() if k in shown - {"method.params"} | params
        }
        return Standing(name, telling | marks, tuple(group), _spreads(group, select_on))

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

    return sorted((standing(*group) for group in groups), key=rank)


def _settings(runs: Sequence[Result]) -> Iterator[tuple[dict[str, str], list[Result]]]:
    """Group runs by setting. Yield the code or data digests that set a group apart, and its runs.

    The config is not enough: closures of one function share one, as do runs on an edited file.
    """
    by_config: dict[str, list[Result]] = {}
    for run in runs:
        key = json.dumps([_scoring(run), deciding(run)], sort_keys=True)
        by_config.setdefault(key, []).append(run)
    for alike in by_config.values():
        differing = {
            name
            for name, read in _MARKS.items()
            if len({(seeds_of(run), read(run)) for run in alike}) > len(set(map(seeds_of, alike)))
        }
        groups: dict[tuple[tuple[str, str], ...], dict[tuple[int, int], Result]] = {}
        for run in alike:
            marks = tuple((name, _MARKS[name](run)[:6]) for name in sorted(differing))
            group = groups.setdefault(marks, {})
            # One sweep's search may have stopped a run that another sweep finished.
            if group.setdefault(seeds_of(run), run).status == "stopped":
                group[seeds_of(run)] = run
        yield from ((dict(marks), list(group.values())) for marks, group in groups.items())


def deciding(run: Result) -> dict[str, Any]:
    """Return the config values that affect the run's result, except seeds, by dotted key."""
    idle = {"seed", "compute", "save", "slices"}
    if run.config["method"]["name"] == "retrain":
        idle |= {*NETWORK_KEYS} - ({"model"} if run.config["model"].get("freeze") else set())
    config = run.config | {"data": _data(run)}
    return dotted({key: value for key, value in config.items() if key not in idle})


def _spreads(group: list[Result], select_on: float | None) -> dict[str, Spread]:
    if any(run.status != "ok" for run in group):
        return {}
    scores = [run.metrics | (_halves(run, select_on) if select_on else {}) for run in group]
    spreads = {name: Spread.of(group, [score[name] for score in scores]) for name in scores[0]}
    return {name: spread for name, spread in spreads.items() if spread}


def _halves(run: Result, share: float) -> dict[str, float | None]:
    """Return the mean online score before and after the leading `share` of the run's curve."""
    curve = run.curves.get("windowed", run.curves["online"])
    cut = min(max(math.floor(share * len(curve) + 0.5), 1), len(curve) - 1)
    parts = {"online_first": curve[:cut], "online_rest": curve[cut:]}
    defined = {name: [s for s in part if s is not None] for name, part in parts.items()}
    return {name: statistics.fmean(part) if part else None for name, part in defined.items()}
