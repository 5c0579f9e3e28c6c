"""A sweep's runs, in groups whose scores can be compared."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ocljax.report.scale import Scale
from ocljax.results.differences import Difference, difference_of
from ocljax.results.leaderboard import Spread, Standing, comparable, leaderboard
from ocljax.results.result import Result
from ocljax.results.sweep import Sweep, joined


@dataclass(frozen=True)
class Comparison:
    """Settings that were scored on the same stream, by one protocol and one metric, best first."""

    standings: list[Standing]
    select_on: float | None

    @cached_property
    def runs(self) -> list[Result]:
        return [run for standing in self.standings for run in standing.runs]

    @property
    def protocol(self) -> str:
        return self.runs[0].config["protocol"]["name"]

    @property
    def by_period(self) -> bool:
        return self.runs[0].complexity is None

    @property
    def by_task(self) -> bool:
        return self.runs[0].by_task

    @property
    def scale(self) -> Scale:
        if self.by_task:
            return Scale("accuracy")
        return Scale(self.runs[0].metric, self.runs[0].higher_is_better)

    @property
    def ranked_by(self) -> str:
        if self.by_task:
            return "final_accuracy"
        return "online_first" if self.select_on else "avg_online"

    @cached_property
    def ranked(self) -> list[Standing]:
        """The settings that can win: those that have a score and are not oracles."""
        needed = {self.ranked_by} if self.by_task else {self.ranked_by, "avg_online"}
        return [s for s in self.standings if needed <= s.metrics.keys() and not s.oracle]

    @property
    def rivals(self) -> int:
        """How many settings the best one is compared with."""
        return max(sum(not standing.oracle for standing in self.standings) - 1, 1)

    def difference(self, one: Spread, other: Spread) -> Difference:
        return difference_of(one, other, self.rivals)

    def is_in_doubt(self, one: Spread, other: Spread) -> bool:
        """Whether the difference has a confidence interval, and that interval includes zero."""
        found = self.difference(one, other)
        return found.pairs > 1 and not found.is_clear

    @cached_property
    def frozen(self) -> Standing | None:
        """The frozen baseline (FBO), preferably one with the best learner's initial model."""
        frozen = [standing for standing in self.ranked if is_frozen(standing)]
        best = next((standing for standing in self.ranked if not is_frozen(standing)), None)
        alike = [standing for standing in frozen if best and same_start(standing, best)]
        return next(iter(alike + frozen), None)

    @cached_property
    def oracle(self) -> Standing | None:
        return next((s for s in self.standings if s.oracle and "avg_online" in s.metrics), None)


def comparisons(*results: Result | Sweep) -> list[Comparison]:
    """Group runs into comparisons. Each takes `select_on` from its first sweep that sets it."""
    sweeps = [result for result in results if isinstance(result, Sweep) and result.select_on]
    shares = {run.id: sweep.select_on for sweep in reversed(sweeps) for run in sweep.runs}
    runs = [run for one in results for run in (one.runs if isinstance(one, Sweep) else [one])]
    found = []
    for group in comparable(joined(runs)):
        select_on = next((shares[run.id] for run in group if run.id in shares), None)
        found.append(Comparison(leaderboard(group, select_on), select_on))
    return found


def method_of(standing: Standing) -> str:
    return standing.runs[0].config["method"]["name"]


def is_frozen(standing: Standing) -> bool:
    return method_of(standing) == "fbo"


def complexity_of(standing: Standing) -> float:
    return (standing.runs[0].complexity or {}).get("value", 1.0)


def same_start(one: Standing, other: Standing) -> bool:
    def start(config: dict[str, Any]) -> list[Any]:
        return [config["model"], config["initial"], config["protocol"].get("warmup")]

    return start(one.runs[0].config) == start(other.runs[0].config)


def over_seeds(standing: Standing, read: Callable[[Result], Any]) -> Spread | None:
    """The mean and sd of `read(run)` over seeds, or None unless every seed has a value."""
    return Spread.of(standing.runs, [read(run) for run in standing.runs])


def curve_over_seeds(standing: Standing, name: str) -> tuple[np.ndarray, np.ndarray] | None:
    """A curve's mean and sd over seeds: NaN where any seed has a null, and None if all NaN."""
    curves = [run.curves.get(name, []) for run in standing.runs]
    if len({len(curve) for curve in curves}) > 1:
        return None
    values = np.array(curves, float)
    mean = values.mean(0)
    return None if np.isnan(mean).all() else (mean, values.std(0, ddof=min(len(values) - 1, 1)))


def pareto_front(standings: Sequence[Standing], other: str, sign: int) -> list[Standing]:
    """The settings that none beats on both the online score and `other`, best online first."""

    def merits(standing: Standing) -> tuple[float, float]:
        return sign * standing.metrics["avg_online"].mean, sign * standing.metrics[other].mean

    front: list[Standing] = []
    for standing in sorted((s for s in standings if other in s.metrics), key=merits, reverse=True):
        if not front or merits(standing)[1] > merits(front[-1])[1]:
            front.append(standing)
    return front


def compromise(comparison: Comparison) -> Standing | None:
    """The learner whose gain on the regression set most exceeds its online loss to the best."""
    learners = [s for s in comparison.ranked if not is_frozen(s) and "worst_reg" in s.metrics]
    if not learners or learners[0] is not comparison.ranked[0]:
        return None
    sign, first = comparison.scale.sign, learners[0].metrics["worst_reg"]
    safer = [
        standing
        for standing in learners
        if sign * (standing.metrics["worst_reg"].mean - first.mean) > 0
        and not comparison.is_in_doubt(standing.metrics["worst_reg"], first)
    ]
    chosen = max(
        [learners[0], *safer],
        key=lambda s: sign * (s.metrics["avg_online"].mean + s.metrics["worst_reg"].mean),
    )
    return None if chosen is learners[0] else chosen
