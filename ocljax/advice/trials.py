"""What would have happened had the model gone live where the early stream ends.

As under `ocljax init`, its first version is trained on all the rows up to then. Each option is
scored on the same later periods, which no choice has seen.
"""

import dataclasses
import itertools
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from ocljax.advice.backtests import Backtests
from ocljax.advice.choosing import Chosen, written
from ocljax.advice.drift import chance_of_no_drift
from ocljax.advice.result import EVERY, LABEL_SHARES, Advice, Drift, Option
from ocljax.advice.rivals import gated_rows, guessed_rows
from ocljax.config.choices import Choice, plain
from ocljax.config.methods import METHODS
from ocljax.config.schema import Config
from ocljax.core.errors import InputError
from ocljax.core.metrics import METRICS, Metric
from ocljax.data.dataset import Dataset
from ocljax.protocols.metrics import Scored
from ocljax.results.differences import difference_over_periods
from ocljax.results.leaderboard import leaderboard
from ocljax.runner import WEIGHTS, Callback, Runner, RunSpec, Snapshot, TrainedRun, make_result

SEEDS = 3


def try_on_the_rest(
    backtests: Backtests, chosen: Chosen, callback: Callback | None, started: float
) -> Advice:
    best, first = chosen.best, chosen.later.start
    assert best.metric
    metric, seeds = best.metric, [best.seed + n for n in range(SEEDS)]

    def specs_of(config: Config, every: int = 1) -> list[RunSpec]:
        configs = (dataclasses.replace(config, seed=seed) for seed in seeds)
        return [backtests.spec(config, chosen.later[::every]) for config in configs]

    fbo = Choice("fbo", METHODS["fbo"], {})
    # A constant guess has no correlation, so guessing is then judged by its error.
    guessed = METRICS["mae"] if metric.name == "pearson" else metric
    specs = {
        "frozen": specs_of(dataclasses.replace(best, method=fbo, metric=guessed)),
        "chosen": specs_of(best),
        "untuned": specs_of(chosen.given),
    }
    if specs["untuned"][0].id == specs["chosen"][0].id:
        del specs["untuned"]
    data, notes = specs["chosen"][0].data, [*chosen.notes, *best.notes]
    periods, every = data.dataset.split.train[1:], [k for k in EVERY if k < data.host.periods]
    options_tried = len(specs) + len(LABEL_SHARES) + len(every)
    runner = Runner(SEEDS * options_tried + bool(chosen.trees), callback)
    runs = _trained(runner, specs, {})

    def cut(own: list[TrainedRun]) -> list[list[Scored]]:
        return [_cut(t.recorder.online(t.snapshot.log), periods) for t in own]

    def merit(own: list[TrainedRun]) -> float:
        is_sound = all(t.is_sound for t in own)
        return metric.sign * _mean(_scores(cut(own), metric).mean(0)) if is_sound else -np.inf

    if "untuned" in runs and chosen.was_searched and merit(runs["untuned"]) > merit(runs["chosen"]):
        best, runs["chosen"] = chosen.given, runs.pop("untuned")
        notes.append("The best early setting does worse later than the untuned one, which is kept.")
    fewer = {
        share: dataclasses.replace(best, protocol=best.protocol.but(alpha=share))
        for share in LABEL_SHARES
    }
    runs |= _trained(runner, {f"labels_{share}": specs_of(c) for share, c in fewer.items()}, {})
    sparse = {f"every_{k}": specs_of(best, k) for k in every}
    # The same rows trained their first version, so it need not be trained again.
    weights = {t.spec.config.seed: t.served for t in runs["frozen"]}
    starts = {
        spec.id: Snapshot({WEIGHTS + name: x for name, x in weights[spec.config.seed].items()})
        for own in sparse.values()
        for spec in own
    }
    runs |= _trained(runner, sparse, starts)
    if chosen.trees:
        runs["trees"] = list(runner.train([backtests.spec(chosen.trees, chosen.later)]))

    notes += data.dataset.all_notes()
    for name, broken in [(n, t) for n, own in runs.items() for t in own if not t.is_sound]:
        if name in ("frozen", "chosen"):
            raise InputError(f"The best early setting fails later. {make_result(broken).notes[-1]}")
        if runs.pop(name, None):
            notes.append(f"The option {name} diverged, and is left out.")

    rows, config = {name: cut(own) for name, own in runs.items()}, written(best, chosen.live)
    ours = _scores(rows["chosen"], metric)
    if np.isnan(ours).any(0).sum() > len(periods) - 2:
        raise InputError(
            f"The {metric} is undefined in nearly all later periods, as it is without labels or "
            "with one class. Choose another metric, or a longer data.period."
        )
    gated, held = _through_the_gate(config, data.dataset, rows["chosen"][0], notes)

    def as_run(metric: Metric) -> np.ndarray:
        """The chosen setting's scores with the gate, whose effect is measured on one seed."""
        scores = _scores(rows["chosen"], metric)
        return scores + _scores([gated], metric) - scores[0]

    # The cheaper ways are run without the gate, and so are compared without it.
    options = {
        name: _option(
            _scores(own, metric),
            ours if name.startswith(("labels_", "every_")) else as_run(metric),
            metric,
        )
        for name, own in rows.items()
    }
    options["chosen"] = _option(as_run(metric), as_run(metric), metric)
    blind = np.array([make_result(t).curves["blind"] for t in runs["frozen"]], float)
    by_series = guessed_rows(
        data.dataset, runs["frozen"][0].prepared["feedback"], rows["frozen"][0]
    )
    guesses = [blind, *(_scores([each] * SEEDS, guessed) for each in by_series)]
    blind = max(
        guesses, key=lambda scores: np.nan_to_num(guessed.sign * _mean(scores.mean(0)), nan=-np.inf)
    )
    options["guessing"] = _option(blind, as_run(guessed), guessed)
    return Advice(
        metric=str(metric),
        higher_is_better=metric.higher_is_better,
        early_periods=list(chosen.early),
        periods=list(range(first, first + len(periods))),
        dates=runs["chosen"][0].recorder.dates(data.dataset.times),
        seeds=seeds,
        tried=_tried(chosen),
        method=best.method.entry.label,
        estimator=chosen.trees.method.to_dict() if chosen.trees else None,
        config=config,
        held=None if held is None else [first + number for number in held],
        drift=_drift(first, runner, runs["frozen"], rows["frozen"], metric),
        options=options,
        regression_set=_regression_set(runs["chosen"]),
        notes=notes,
        seconds=time.perf_counter() - started,
    )


def _through_the_gate(
    config: dict[str, Any], dataset: Dataset, periods: list[Scored], notes: list[str]
) -> tuple[list[Scored], list[int] | None]:
    """What a live model would serve, and the periods that it would hold back, if one can be run."""
    if config.get("live", {}).get("gate") is False:
        return periods, []
    if dataset.frame is None or dataset.encoder is None or dataset.groups:
        return periods, None
    try:
        return gated_rows(config, dataset, periods)
    except InputError as error:
        notes.append(f"The scores are without the gate, as no live model could be run: {error}")
        return periods, None


def _tried(chosen: Chosen) -> int:
    board = leaderboard(chosen.search)
    return sum(standing.runs[0].config["method"]["name"] != "retrain" for standing in board)


def _trained(
    runner: Runner, specs: dict[str, list[RunSpec]], starts: dict[str, Snapshot]
) -> dict[str, list[TrainedRun]]:
    done = {}
    for trained in runner.train([p for own in specs.values() for p in own], starts, states=True):
        if trained.was_stopped:
            raise InputError("A callback stopped a run that the advice needs. Let each one finish.")
        done[trained.spec] = trained
        runner.watcher.runs_done += 1
    return {name: [done[spec] for spec in own] for name, own in specs.items()}


def _cut(rows: Scored, parts: Sequence[np.ndarray]) -> list[Scored]:
    """Split `rows` into `parts` by id, since `rows` lacks any image that could not be read."""
    edges = np.isin(np.concatenate(parts), rows.ids).cumsum()
    edges = np.append(0, edges)[np.cumsum([0, *map(len, parts)])]
    return [rows.take(slice(*pair)) for pair in itertools.pairwise(edges)]


def _scores(rows: list[list[Scored]], metric: Metric) -> np.ndarray:
    """The metric for each seed and period, shaped `[seeds, periods]`."""
    return np.array([[period.score(metric) for period in seed] for seed in rows], float)


def _option(scores: np.ndarray, chosen: np.ndarray, metric: Metric) -> Option:
    curve = scores.mean(0)
    loss = difference_over_periods(metric.sign * chosen, metric.sign * scores)
    return Option(str(metric), _mean(curve), plain(curve), loss)


def _mean(curve: np.ndarray) -> float:
    return float(np.nan if np.isnan(curve).all() else np.nanmean(curve))


def _regression_set(chosen: list[TrainedRun]) -> dict[str, float] | None:
    results = [make_result(trained) for trained in chosen]
    scores = np.array([(r.curves["reg"][0], r.metrics["worst_reg"]) for r in results], float)
    first, worst = scores.mean(0).tolist()
    return None if np.isnan(first) else {"first": first, "worst": worst}


def _drift(
    blocks: int, runner: Runner, frozen: list[TrainedRun], rows: list[list[Scored]], metric: Metric
) -> Drift:
    """Measure drift by the frozen model's scores on later periods against earlier unseen rows."""
    dataset = frozen[0].spec.data.dataset
    split, is_table = dataset.split, dataset.inputs == "table"
    # Removing a regression set makes the held-out rows differ from later ones even without drift.
    if is_held_out := len(held := split.heldout[0]) >= blocks and not len(split.regression_test):
        parts = np.array_split(held, blocks)
        before, after = [_cut(runner.predict(t.spec, t.served, held), parts) for t in frozen], rows
    else:
        half = len(rows[0]) // 2
        before, after = [seed[:half] for seed in rows], [seed[half:] for seed in rows]
    start, end = _scores(before, metric), _scores(after, metric)
    return Drift(
        p_value=chance_of_no_drift([*before[0], *after[0]], dataset.x if is_table else None),
        is_held_out=is_held_out,
        before=_mean(start.mean(0)),
        after=_mean(end.mean(0)),
        decay=difference_over_periods(metric.sign * start, metric.sign * end, paired=False),
    )
