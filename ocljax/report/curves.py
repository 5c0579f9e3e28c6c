"""Scores along the stream, with a band over seeds."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num
from matplotlib.ticker import MaxNLocator

from ocljax.report.comparison import Comparison, curve_over_seeds
from ocljax.report.figure import Chart, finish, new_axes
from ocljax.report.series import Series
from ocljax.results.leaderboard import Standing


class _Kind(NamedTuple):
    """A chart's texts. `along` names the curve of x values; without one they are evenly spaced."""

    title: str
    caption: str
    x_title: str
    along: str | None


def _forward(third: int) -> _Kind:
    return _Kind(
        f"Forward transfer from {third}/3 of the stream",
        "The running score of the model of that moment on the held-out rows still to come.",
        "later held-out rows, nearest first (%)",
        None,
    )


_KINDS = {
    "pds": {
        "online": _Kind(
            "Online", "The score on each new period, before learning from it.", "period", "period"
        ),
        "recent": _Kind(
            "Recent", "The score on held-out rows of the last few periods.", "period", "period"
        ),
        "reg": _Kind(
            "Regression set", "The score on the rows that must not get worse.", "period", "period"
        ),
    },
    "realtime": {
        "online": _Kind(
            "Online",
            "The running score over every row so far, skipped batches included.",
            "batch",
            "batch",
        ),
        "backward_transfer": _Kind(
            "Backward transfer",
            "The final model's running score on held-out rows.",
            "held-out rows, newest first (%)",
            None,
        ),
        "forward_transfer_1_3": _forward(1),
        "forward_transfer_2_3": _forward(2),
    },
}


def curve_charts(comparison: Comparison, series: Sequence[Series]) -> Iterator[Chart]:
    for name, kind in _KINDS[comparison.protocol].items():
        if chart := _chart(comparison, series, name, kind):
            yield chart


def _chart(
    comparison: Comparison, series: Sequence[Series], name: str, kind: _Kind
) -> Chart | None:
    scale = comparison.scale
    lines = [(one, curve) for one in series if (curve := curve_over_seeds(one.standing, name))]
    if not lines:
        return None
    first = lines[0][0].standing
    if name == "online" and (blind := curve_over_seeds(first, "blind")):
        lines.append((Series(first, "blind baseline", "#999999", "", ":"), blind))
    # Batch numbers are not comparable across batch sizes, so plot against rows if those differ.
    by_row = kind.along == "batch" and len({_batch_size(one.standing) for one in series}) > 1
    by_date = bool(kind.along) and all(one.standing.runs[0].data.get("dates") for one, _ in lines)
    axes = new_axes("date" if by_date else "row" if by_row else kind.x_title, scale.title)
    if by_date:
        axes.xaxis.set_major_locator(ticks := AutoDateLocator(minticks=3, maxticks=7))
        axes.xaxis.set_major_formatter(ConciseDateFormatter(ticks))
    else:
        axes.xaxis.set_major_locator(
            MaxNLocator(6, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10])
        )
    entries: list[tuple[Artist, str]] = []
    for one, (mean, sd) in lines:
        x = np.arange(1, len(mean) + 1) * 100 / len(mean)
        if by_date:
            x = date2num(np.array(one.standing.runs[0].data["dates"], "datetime64[s]"))
        elif kind.along:
            x = np.array(one.standing.runs[0].curves[kind.along])
            x = x * _batch_size(one.standing) if by_row else x
        if kind.along == "batch":  # A costly running score is computed only at some batches.
            x, mean, sd = (values[~np.isnan(mean)] for values in (x, mean, sd))
        mean, sd = scale.factor * mean, scale.factor * sd
        if np.nanmax(sd) > 0:
            axes.fill_between(x, mean - sd, mean + sd, color=one.colour, alpha=0.15, linewidth=0)
        # A line needs two points, so a score between nulls would otherwise not show.
        defined = np.pad(~np.isnan(mean), 1)
        alone = defined[1:-1] & ~defined[:-2] & ~defined[2:]
        dots = {"marker": "o", "markevery": list(alone), "ms": 4} if alone.any() else {}
        (line,) = axes.plot(x, mean, one.dashes, color=one.colour, linewidth=1.5)
        line.set(**dots)
        entries.append((line, one.label))
    caption = kind.caption + " Bands are one sd over seeds." * bool(axes.collections)
    return Chart(name.replace("_", "-"), kind.title, caption, finish(axes, entries))


def _batch_size(standing: Standing) -> int:
    return standing.runs[0].config["batch_size"]
