"""The published results on the four WPDS benchmarks, beside ours.

published_results.csv holds the figures of Zhai, Schroedl, Galstyan, Kumar, Ver Steeg and
Natarajan, "Online Continual Learning for Progressive Distribution Shift (OCL-PDS): A
Practitioner's Perspective" (ICLR 2023 workshop on domain generalization). A cell is empty where
the figure was not published or not legible.
"""

import csv
import re
from importlib import resources

from ocljax.report.comparison import Comparison
from ocljax.report.table import SCORES, Cell, Table, score_cell, seconds_cell
from ocljax.results.leaderboard import Spread

_SCORES = ("avg_online", "avg_recent", "worst_recent", "avg_reg", "worst_reg")
_CAPTION = (
    "Published figures are from Zhai et al., “Online Continual Learning for Progressive "
    "Distribution Shift (OCL-PDS): A Practitioner’s Perspective” (2023): the mean ± sd of 5 seeds, "
    "timed on a V100. Rows are matched by name alone, so they are comparable only if the data, "
    "the model and the protocol are set as in the paper."
)


def published(benchmark: str) -> dict[str, dict[str, Spread]]:
    """Each method's metrics, by its name in the paper's notation."""
    text = resources.files("ocljax.report").joinpath("published_results.csv").read_text("utf-8")
    methods = {
        row["method"]: {
            name: Spread(float(row[name]), float(row[f"{name}_sd"]))
            for name in (*_SCORES, "avg_time")
            if row[name]
        }
        for row in csv.DictReader(text.splitlines())
        if row["benchmark"] == benchmark
    }
    return {method: metrics for method, metrics in methods.items() if metrics}


def published_table(comparison: Comparison) -> Table | None:
    """A table with our rows above the published row of the same name, then the other methods."""
    source, scale = comparison.runs[0].config["data"]["source"], comparison.scale
    metric = "pearson" if source == "poverty" else "accuracy"
    if not comparison.by_period or scale.metric != metric or not (theirs := published(source)):
        return None

    def row(name: str, whose: str, metrics: dict[str, Spread]) -> list[Cell]:
        scores = [score_cell(scale, metrics.get(key)) for key in _SCORES]
        return [Cell(name), Cell(whose), *scores, seconds_cell(metrics.get("avg_time"))]

    matched: list[list[Cell]] = []
    unmatched: list[list[Cell]] = []
    for name, metrics in theirs.items():
        ours = [
            row(standing.label, "ours", standing.metrics)
            for standing in comparison.standings
            if _same_method(standing.name, name)
        ]
        (matched if ours else unmatched).extend([*ours, row(name, "published", metrics)])
    columns = ["method", "source", *(SCORES[key] for key in _SCORES), "seconds a period"]
    return Table(columns, matched + unmatched, _CAPTION, names=2)


def _same_method(ours: str, theirs: str) -> bool:
    """Whether two names match, allowing λ as 1 or 1.0, and no `kr_size` in the paper's EWC.

    The paper omits `kr_size` on Poverty.
    """
    mine, printed = (re.sub(r"\.0(?=-|$)", "", name).lower().split("-") for name in (ours, theirs))
    return mine == printed or (mine[0] == "ewc" and mine[:-1] == printed)
