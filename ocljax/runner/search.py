"""Successive halving along the stream (Jamieson and Talwalkar, 2016).

Each decision follows from scores that the runs' logs and results hold, so a search that was
killed makes the same decisions again, and needs no state of its own.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from ocljax.config.choices import Entry, choose
from ocljax.core.errors import InputError, unknown
from ocljax.core.rows import ceil_div
from ocljax.results.result import Result
from ocljax.runner.loop import TrainedRun
from ocljax.runner.placement import grouped
from ocljax.runner.runner import Runner
from ocljax.runner.spec import RunSpec

Between = Annotated[float, Field(gt=0, lt=1)]


@dataclass(frozen=True)
class Halving:
    """Stop the worse settings early.

    Attributes:
        keep: The share of the settings that goes on from each decision.
        first: The share of the stream before the first decision. Each later decision comes 1/`keep`
            times as far into the stream.
    """

    keep: Between = 0.5
    first: Between = 0.0625


_HALVING = Entry(Halving)


def read_search(raw: Any) -> Halving | None:
    if raw is None:
        return None
    settings = dict(raw) if isinstance(raw, Mapping) else {"name": raw}
    if (name := settings.pop("name", "halving")) != "halving":
        raise unknown("search", name, ["halving"])
    return choose("search", name, _HALVING, settings).build()


@dataclass(frozen=True)
class Bracket:
    """Runs that compete, and the fractions of the stream (`shares`) at which they are compared.

    Attributes:
        is_blind: Whether `select_on` hides the rest of the stream. Scores from there must then
            affect nothing, not even which runs are finished.
    """

    specs: list[RunSpec]
    shares: list[float]
    keep: float
    is_blind: bool


def brackets(specs: Sequence[RunSpec], search: Halving, select_on: float | None) -> list[Bracket]:
    """Group runs into brackets, leaving out baselines: the frozen model, estimators, the oracle."""
    rivals = [spec for spec in specs if spec.functions.method.steps and not spec.config.is_oracle]
    groups = grouped(
        rivals, lambda p: (p.config.protocol.name, p.config.metric, p.config.data.text)
    )
    return [
        Bracket(group, _shares(group, search, select_on), search.keep, bool(select_on))
        for group in groups
    ]


def _shares(specs: list[RunSpec], search: Halving, select_on: float | None) -> list[float]:
    """The fractions of the stream at which to drop the worse settings.

    They fall on whole periods or batches, and none so early that only the initial model is scored.
    """
    if by_period := specs[0].config.protocol.entry.by_period:
        length, unit = specs[0].data.host.periods, "periods after the first"
    else:
        rows = min(ceil_div(p.data.host.extent.later, p.config.batch_size) for p in specs)
        length, unit = rows, "batches"
    # Once a period is learned the next is scored, and a decision reads that score too.
    visible = math.floor((select_on or 1) * length + 0.5)
    last, places = min(visible - by_period, length - 2), [int(not by_period)]
    share = search.first
    while share < 1 and (place := max(round(share * visible), places[-1] + 1)) <= last:
        places.append(place)
        share /= search.keep
    if len(places) == 1:
        chosen = f", of which select_on leaves {visible} to choose on" if select_on else ""
        raise InputError(
            f"The stream is too short to halve from search.first={search.first}: it has {length} "
            f"{unit}{chosen}. Use more of them or a lower search.first, or remove search."
        )
    return [place / length for place in places[1:]]


def halve(
    bracket: Bracket,
    runner: Runner,
    stored: Mapping[str, Result],
    result_of: Callable[[TrainedRun], Result],
    finish: Callable[[RunSpec, Result], None],
) -> None:
    """Carry out the bracket's runs, and hand each one's result to `finish`.

    Args:
        stored: The results of earlier jobs. A stopped run's result is reused if the run loses the
            same round again. In a blind bracket even a finished run has to win each round.
    """
    alive, scores = bracket.specs, {spec.id: dict[str, float | None]() for spec in bracket.specs}

    def searched(trained: TrainedRun) -> Result:
        result = result_of(trained)
        return dataclasses.replace(
            result,
            search={"stopped_at": None, **(result.search or {}), "scores": scores[result.id]},
        )

    for share in bracket.shares:
        name, ending = f"{share:.6g}", dict[str, Result]()
        for spec in alive:
            earlier = stored.get(spec.id)
            if earlier and name in (known := (earlier.search or {}).get("scores", {})):
                scores[spec.id][name], ending[spec.id] = known[name], earlier
            elif earlier and earlier.status != "stopped" and not bracket.is_blind:
                ending[spec.id] = earlier
        for trained in runner.train(
            [p for p in alive if p.id not in ending], until=share, states=True
        ):
            if trained.is_sound and not trained.was_stopped:
                score = trained.recorder.recent_score(trained.snapshot.log, share)
                scores[trained.spec.id][name] = score if math.isfinite(score) else None
                runner.snapshots.put(trained.spec, trained.snapshot)
            ending[trained.spec.id] = searched(trained)

        settings = grouped(alive, lambda spec: (spec.config.setting, spec.content))
        merits = [
            _merit([ending[p.id] for p in runs], [scores[p.id] for p in runs], name)
            for runs in settings
        ]
        ranked = sorted((merit for merit in merits if merit is not None), reverse=True)
        # Settings that tie with the last one kept go on too.
        least = ranked[math.ceil(bracket.keep * len(ranked) - 1e-9) - 1] if ranked else 0
        alive, overshot = [], []
        for runs, merit in zip(settings, merits, strict=True):
            for spec in runs:
                result = ending[spec.id]
                if merit is not None and merit >= least and name in scores[spec.id]:
                    alive.append(spec)
                elif bracket.is_blind and name in scores[spec.id] and _went_on(result, name):
                    overshot.append(spec)
                else:
                    finish(spec, result)
        for trained in runner.train(overshot, until=share):
            finish(trained.spec, searched(trained))

    def has_ended(spec: RunSpec) -> bool:
        return spec.id in stored and stored[spec.id].status != "stopped"

    for spec in filter(has_ended, alive if bracket.is_blind else ()):
        # Store its scores, so that the next search need not train it again.
        search = {"stopped_at": None, "scores": scores[spec.id]}
        if (earlier := stored[spec.id]).search != search:
            finish(spec, dataclasses.replace(earlier, search=search))
    for trained in runner.train([spec for spec in alive if not has_ended(spec)]):
        finish(trained.spec, searched(trained))


def _went_on(result: Result, name: str) -> bool:
    """Whether an earlier job trained this run beyond the decision called `name`."""
    return result.status != "stopped" or list((result.search or {})["scores"])[-1] != name


def _merit(results: list[Result], scores: list[dict[str, float | None]], name: str) -> float | None:
    """A setting's mean score, signed so that more is better. None if it needs no decision."""
    if all(
        result.status == "ok" and name not in own
        for result, own in zip(results, scores, strict=True)
    ):
        return None
    known = [own[name] for own in scores if name in own]
    has_diverged = any(
        r.status == "diverged" and name not in own for r, own in zip(results, scores, strict=True)
    )
    if has_diverged or not known or None in known:
        return -math.inf
    return float(np.mean(known)) * results[0].sign  # type: ignore[arg-type]
