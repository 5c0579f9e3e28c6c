"""Results for a terminal."""

from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from ocljax.core.keys import dotted, varying
from ocljax.core.metrics import METRICS
from ocljax.results.leaderboard import Standing
from ocljax.results.result import Result

_MEANINGS = {
    "final_accuracy": "on every task's test rows, at the end",
    "forgetting": "how far the earlier tasks end below their best",
    "anytime_accuracy": "on the tasks so far, after each task",
    "worst_case_accuracy": "on each task, at its worst since it ended",
    "avg_online": "on new data, before learning from it",
    "avg_recent": "on the recent past",
    "worst_recent": "on the recent past, at its worst",
    "avg_reg": "on the regression set",
    "worst_reg": "on the regression set, at its worst",
    "final_reg": "on the regression set, at the end",
    "backward_transfer": "of the final model on held-out rows",
    "forward_transfer": "on held-out rows still to come",
}
_LEADERBOARD_COLUMNS = {
    "final_accuracy": "final",
    "forgetting": "forgetting",
    "anytime_accuracy": "anytime",
    "online_first": "first part",
    "online_rest": "the rest",
    "avg_online": "online",
    "worst_recent": "worst recent",
    "worst_reg": "worst reg. set",
}
_MOST_STANDINGS = 20


def plain_table(*columns: str, numbers_from: int = 1) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for number, title in enumerate(columns):
        table.add_column(
            title, justify="right" if number >= numbers_from else "left", overflow="fold"
        )
    return table


def add_row(table: Table, *cells: object) -> None:
    """Add a row as plain text, since brackets in users' names must not be read as markup."""
    table.add_row(*(Text(str(cell)) for cell in cells))


def number(value: object) -> str:
    return "-" if value is None else format(value, ".3f")


def blind_sentence(result: Result) -> str:
    if result.beats_blind is None:
        return ""
    baselines = result.baselines
    if "blind_mae" in baselines:
        guess, measure = "mean", "MAE"
        ours, blind = result.metrics["avg_online_mae"], baselines["blind_mae"]
    else:
        guess, measure = "commonest", result.metric
        ours, blind = result.metrics["avg_online"], baselines["blind"]
    k = baselines["blind_k"]
    rule = "repeats the last label" if k == 1 else f"guesses the {guess} of the last {k} labels"
    if result.metric in METRICS and METRICS[result.metric].needs_probabilities:
        rule = f"guesses the classes' shares of the last {k} labels"
    verdict = "beats" if result.beats_blind else "does not beat"
    return (
        f"The model {verdict} the blind baseline, which never looks at the input and {rule}: "
        f"{measure} {number(ours)} against {number(blind)}."
    )


def _interval_sentence(result: Result) -> str:
    if (coverage := result.metrics.get("coverage")) is None:
        return ""
    return (
        f"The {result.config['interval']:.0%} intervals hold {coverage:.1%} of the targets, and "
        f"are {number(result.metrics['interval_width'])} wide on average."
    )


def run_summary(result: Result) -> RenderableType:
    counts, seconds, protocol = result.counts, result.seconds, result.config["protocol"]["name"]
    suffixes = {"": result.metric}
    if "avg_online_mae" in result.metrics:
        suffixes |= {f"_{name}": name for name in ("mae", "rmse") if name != result.metric}
    table = plain_table("metric", "score", *suffixes.values(), numbers_from=2)
    for name, meaning in _MEANINGS.items():
        scores = [result.metrics.get(name + suffix) for suffix in suffixes]
        if any(score is not None for score in scores):
            add_row(table, name, meaning, *map(number, scores))
    pace = f" at complexity {result.complexity['exact']}" if result.complexity else ""
    per_period = result.metrics["avg_time"]
    lines = [
        f"Trained on {counts['trained_batches']:,} of {counts['batches']:,} "
        f"{'batches' if result.complexity else 'periods'}{pace}, in {counts['updates']:,} updates"
        + ("." if per_period is None else f" (avg_time {per_period:.3g} s a period)."),
        f"Took {seconds['total']:.1f} s: {seconds['compile']:.1f} s compiling, "
        f"{seconds['run']:.2f} s on the stream.",
        _interval_sentence(result),
        "" if result.by_task else blind_sentence(result),
    ]
    title = Text(f"{result.name} under {protocol}: {result.status}\n", style="bold")
    scores_shown: list[RenderableType] = [table, Text()] if table.rows else []
    for column, scores_by_value in (result.slices or {}).items():
        by_value = plain_table(column, f"online {result.metric}")
        for value, score in list(scores_by_value.items())[:_MOST_STANDINGS]:
            add_row(by_value, value, number(score))
        hidden = len(scores_by_value) - by_value.row_count
        scores_shown += [by_value, Text(f"... and {hidden} more.\n" if hidden else "")]
    return Group(title, *scores_shown, *(Text(line) for line in lines if line))


def leaderboard_table(standings: Sequence[Standing]) -> RenderableType:
    """Each cell is a mean over seeds, with the standard deviation in brackets."""
    shown = standings[:_MOST_STANDINGS]
    columns = [name for name in _LEADERBOARD_COLUMNS if any(name in s.metrics for s in shown)]
    paced = any(standing.runs[0].complexity for standing in shown)
    titles = [_LEADERBOARD_COLUMNS[name] for name in columns] + ["complexity"] * paced
    table = plain_table(standings[0].runs[0].metric, *titles)
    for standing in shown:
        label = standing.label + standing.remark
        pace = [(standing.runs[0].complexity or {}).get("exact", "-")] * paced
        add_row(table, label, *(number(standing.metrics.get(name)) for name in columns), *pace)
    hidden = len(standings) - len(shown)
    return Group(table, *([Text(f"... and {hidden} more.")] if hidden else []))


def dry_run_summary(planned: dict[str, Any]) -> RenderableType:
    runs, programs = planned["runs"], planned["programs"]
    settings = [dotted(run["config"]) for run in runs]
    shown = [key for key in varying(settings) if key != "method.name"]
    run_table = plain_table("run", "program", "updates", "FLOPs")
    for run, config in zip(runs, settings, strict=True):
        label = " ".join([run["name"], *(f"{k}={config[k]}" for k in shown if k in config)])
        program, flops = (
            (run["program"], f"{run['flops']:.2e}") if run["program"] is not None else "--"
        )
        add_row(run_table, label, program, f"{run['updates']:,}", flops)
    program_table = plain_table("program", "runs", "at once", "memory a device")
    for index, program in enumerate(programs):
        memory = (
            f"{program['bytes_per_device'] / 1e6:,.0f} MB"
            + " + streamed data" * program["streamed"]
        )
        add_row(
            program_table,
            f"{index}: {program['name']}",
            program["runs"],
            program["at_once"],
            memory,
        )
    total = (
        f"{len(runs)} runs, {len(programs)} programs to compile, {planned['initial_models']} "
        f"initial models, and about {sum(run['flops'] for run in runs):.2e} FLOPs after those."
    )
    if planned["devices"] > 1:
        total += (
            f" {planned['device_share']:.0%} of the {planned['devices']} devices' time is used."
        )
    return Group(run_table, "", program_table, "", total)
