"""A study's runs as Markdown tables and figures. Scores are in hundredths."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from benchmarks.findings.studies import DEARER, RIVALS

TRADE_OFFS = {"worst_recent": "Worst recent", "worst_reg": "Worst regression set"}


def markdown(cells: pd.DataFrame) -> str:
    lines = [["", *cells.columns], ["---"] * (1 + cells.shape[1]), *cells.itertuples()]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def spread(scores: pd.Series) -> str:
    if scores.isna().any():
        return f"{scores.isna().sum()} diverged"
    return f"{100 * scores.mean():.1f} ({100 * scores.std():.1f})"


def by_stream(runs: pd.DataFrame, metric: str) -> pd.DataFrame:
    cells = runs.groupby(["label", "stream"], sort=False)[metric].agg(spread).unstack()
    return cells.loc[runs.label.unique(), runs.stream.unique()].fillna("")


def correlations(runs: pd.DataFrame) -> pd.DataFrame:
    """Over the learners' means. FBO is left out, since it alone would decide them."""
    means = runs[runs.method != "fbo"].groupby(["stream", "label"], sort=False)
    means = means[["avg_online", *TRADE_OFFS]].mean().groupby("stream", sort=False)
    found = means.apply(lambda one: one.corr().avg_online[list(TRADE_OFFS)])
    return found.rename(columns=TRADE_OFFS).T.map("{:+.2f}".format)


def beside_er(runs: pd.DataFrame, slow: bool) -> pd.DataFrame:
    """Each rival, and after it ER with as many steps as the rival costs."""
    runs = runs[runs.slow == slow]
    matched = runs[runs.method == "er"]
    parts = [runs[(runs.steps == "1") & runs.method.isin(["er", "er-ace"])]]
    for rival, steps in RIVALS.items():
        er = matched[matched.steps == steps]
        parts += [runs[runs.method == rival], er.assign(label=er.label + f", {steps} steps")]
    return by_stream(pd.concat(parts), "avg_online")


def further_tables(runs: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """The score is the online one, or a class-incremental stream's final accuracy."""
    final = runs.get("final_accuracy", runs.avg_online)
    runs = runs.assign(score=final.where(runs.stream == "mnist", runs.avg_online))
    fast, slow, parts = runs[~runs.slow], runs[runs.slow], []
    for rival in DEARER:
        costs = fast[fast.method == rival].groupby("stream").complexity.first()
        own = slow[slow.method == rival]
        er = slow[(slow.method == "er") & (slow.steps == slow.stream.map(costs))]
        parts += [own, er.assign(label=f"ER++, at {own.label.max()}'s cost")]
    costs = fast.pivot_table("complexity", "label", "stream", "first", sort=False)
    return {
        "Fast stream": by_stream(fast, "score"),
        "Slow stream": by_stream(pd.concat(parts), "score"),
        "Measured complexity": costs.fillna(""),
    }


def tables(study: str, runs: pd.DataFrame) -> dict[str, pd.DataFrame]:
    if study == "further":
        return further_tables(runs)
    if study == "mixture":
        speeds = {"Nothing skipped": runs[runs.slow], "Equal compute": runs[~runs.slow]}
        costs = runs[~runs.slow].pivot_table("complexity", "label", "stream", "first", sort=False)
        found = {title: by_stream(each, "avg_online") for title, each in speeds.items()}
        return found | {"Measured complexity": costs}
    if study == "realtime":
        return {"Fast stream": beside_er(runs, False), "Slow stream": beside_er(runs, True)}
    found = {"Online": by_stream(runs, "avg_online")}
    if study == "methods":
        found |= {title: by_stream(runs, metric) for metric, title in TRADE_OFFS.items()}
        found["Correlation with the online score"] = correlations(runs)
    return found


def draw_trade_offs(runs: pd.DataFrame, file: Path) -> None:
    streams, labels = runs.stream.unique(), runs.label.unique()
    figure = Figure((3 * len(streams) + 1.5, 5), layout="constrained")
    grid = figure.subplots(2, len(streams), sharex="col", squeeze=False)
    for column, stream in zip(grid.T, streams, strict=True):
        for number, label in enumerate(labels[labels != "FBO"]):
            own = runs[(runs.stream == stream) & (runs.label == label)]
            for axes, metric in zip(column, TRADE_OFFS, strict=True):
                x, y = 100 * own.avg_online, 100 * own[metric]
                style = {"marker": "osD^v"[number % 5], "elinewidth": 0.6, "linestyle": ""}
                axes.errorbar(x.mean(), y.mean(), y.sem(), x.sem(), label=label, **style)
        column[0].set_title(stream)
        column[1].set_xlabel("Online")
    for axes, title in zip(grid[:, 0], TRADE_OFFS.values(), strict=True):
        axes.set_ylabel(title)
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside right", frameon=False)
    figure.savefig(file, dpi=90)
