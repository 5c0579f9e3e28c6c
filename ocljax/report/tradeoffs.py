"""The online score against what it costs: in the recent past, in forgetting and in compute."""

from collections.abc import Callable, Iterator, Sequence

from matplotlib.artist import Artist
from matplotlib.axes import Axes

from ocljax.report.comparison import Comparison, complexity_of, method_of, over_seeds, pareto_front
from ocljax.report.figure import Chart, finish, new_axes
from ocljax.report.series import Series
from ocljax.results.leaderboard import Spread, Standing

_Entries = list[tuple[Artist, str]]


def tradeoff_charts(comparison: Comparison, series: Sequence[Series]) -> Iterator[Chart]:
    scale = comparison.scale
    bars = " Bars are one sd over seeds." * any(len(s.runs) > 1 for s in comparison.ranked)
    corner = "upper right" if scale.sign > 0 else "lower left"

    def against(metric: str, title: str, factor: int) -> tuple[Axes, _Entries] | None:
        return _scatter(comparison, series, lambda s: s.metrics.get(metric), title, factor)

    if drawn := against("worst_recent", f"worst recent {scale.title}", scale.factor):
        caption = f"Whether keeping up with new data costs the recent past. The {corner} is best."
        yield Chart("worst-recent", "Online against worst recent", caption + bars, finish(*drawn))

    if drawn := against("worst_reg", f"worst regression-set {scale.title}", scale.factor):
        axes, entries = drawn
        front = pareto_front(comparison.ranked, "worst_reg", scale.sign)
        x, y = (
            [scale.factor * standing.metrics[name].mean for standing in front]
            for name in ("worst_reg", "avg_online")
        )
        (line,) = axes.plot(x, y, ".-", color="#555555", ms=6, lw=1, zorder=1.8)
        yield Chart(
            "worst-reg",
            "Online against worst regression set",
            f"The {corner} is best. Nothing beats a point on the Pareto front on both.{bars}",
            finish(axes, [*entries, (line, "Pareto front")]),
        )

    # Among settings that do the same work, the times differ only by noise.
    works = set(map(_work, comparison.ranked))
    if len(works) > 1 and (drawn := against("avg_time", "seconds of training a period", 1)):
        caption = "What each setting's score costs in compute."
        yield Chart("time", "Online against training time", caption + bars, finish(*drawn))

    if not comparison.by_period and (
        drawn := _scatter(
            comparison, series, lambda s: Spread(complexity_of(s), None), "complexity", 1
        )
    ):
        axes, entries = drawn
        if blind := over_seeds(comparison.ranked[0], lambda run: run.baselines.get("blind")):
            level = axes.axhline(scale.factor * blind.mean, color="#999999", linestyle=":")
            entries.append((level, "blind baseline"))
        yield Chart(
            "complexity",
            "Online against complexity",
            f"A method of complexity C has time to train on one batch in C.{bars}",
            finish(axes, entries),
        )


def _work(standing: Standing) -> str:
    run = standing.runs[0]
    shapes = run.config["model"], run.config["batch_size"], run.config["method"].get("kr_size")
    return repr((method_of(standing), run.counts["updates"], shapes))


def _scatter(
    comparison: Comparison,
    series: Sequence[Series],
    cost_of: Callable[[Standing], Spread | None],
    x_title: str,
    x_factor: int,
) -> tuple[Axes, _Entries] | None:
    """Plot online score against cost, or None for under two points. Unnamed settings are grey."""
    costs = {id(s): cost for s in comparison.ranked if (cost := cost_of(s))}
    if len(costs) < 2:
        return None
    factor = comparison.scale.factor
    axes = new_axes(x_title, f"online {comparison.scale.title}")
    axes.margins(0.08)
    entries: _Entries = []
    for one in series:
        if cost := costs.pop(id(one.standing), None):
            online = one.standing.metrics["avg_online"]
            x, y = x_factor * cost.mean, factor * online.mean
            across, up = x_factor * (cost.sd or 0), factor * (online.sd or 0)
            if across or up:
                axes.errorbar(x, y, up, across, fmt="none", ecolor=one.colour, elinewidth=1)
            # Hollow, so that two settings with the same scores both show.
            (point,) = axes.plot(x, y, one.marker, color=one.colour, mfc="none", mew=1.8, ms=8)
            entries.append((point, one.label))
    if rest := [standing for standing in comparison.ranked if id(standing) in costs]:
        xs = [x_factor * costs[id(standing)].mean for standing in rest]
        ys = [factor * standing.metrics["avg_online"].mean for standing in rest]
        (dots,) = axes.plot(xs, ys, "o", color="#b5b5b5", ms=3.5, zorder=1.5)
        entries.append((dots, f"{len(rest):,} more"))
    return axes, entries
