"""The online score over a grid of two settings."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.patches import Rectangle

from ocljax.core.keys import varying
from ocljax.report.comparison import Comparison, is_frozen
from ocljax.report.figure import WIDTH, Chart, new_axes, place, printable
from ocljax.results.leaderboard import Standing, deciding

_MOST_MAPS, _MOST_TICKS, _LONGEST_TICK = 6, 16, 24
_CHARACTER, _ROW, _BESIDE = 0.08, 0.3, 1.15


def heat_maps(comparison: Comparison) -> Iterator[Chart]:
    """A heat map for each method with two varied settings.

    If only one setting varies in all, there is a single map of the methods against it.
    """
    learners = [s for s in comparison.standings if not s.oracle and not is_frozen(s)]
    methods: dict[str, list[Standing]] = {}
    for standing in learners:
        methods.setdefault(standing.method, []).append(standing)
    tried = {method: sorted(varying(map(_settings, own))) for method, own in methods.items()}
    if len(shared := {key for keys in tried.values() for key in keys}) == 1:
        grids = [("", learners, ["method", *shared])]
    else:
        grids = [(f" of {m}", methods[m], keys) for m, keys in tried.items() if len(keys) == 2]
    drawn = 0
    for whose, standings, keys in grids:
        name = "heat-map" + f"-{drawn + 1}" * bool(drawn)
        if drawn < _MOST_MAPS and (chart := _chart(comparison, standings, keys, name, whose)):
            drawn += 1
            yield chart


def _settings(standing: Standing) -> dict[str, str]:
    """A standing's settings, with values as JSON so that lists can be dict keys."""
    settings = deciding(standing.runs[0]) | {"method": standing.method}
    return {key: json.dumps(value, ensure_ascii=False) for key, value in settings.items()}


def _in_order(text: str) -> tuple[int, Any]:
    value = json.loads(text)
    return (0, value) if isinstance(value, int | float) else (1, text)


def _tick(text: str) -> str:
    value = json.loads(text)
    shown = f"{value:.4g}" if isinstance(value, float) else printable(str(value))
    return shown if len(shown) <= _LONGEST_TICK else "…" + shown[1 - _LONGEST_TICK :]


def _chart(
    comparison: Comparison, standings: Sequence[Standing], keys: list[str], name: str, whose: str
) -> Chart | None:
    each = [(_settings(standing), standing) for standing in standings]
    cells = {(s[keys[0]], s[keys[1]]): one for s, one in each if set(keys) <= s.keys()}
    rows, columns = (sorted({cell[axis] for cell in cells}, key=_in_order) for axis in (0, 1))
    # A random search, or settings that move together, would fill only a diagonal.
    if min(len(rows), len(columns)) < 2 or 2 * len(cells) <= len(rows) * len(columns):
        return None
    scale, which = comparison.scale, "final" if comparison.by_task else "online"
    scores = np.full((len(rows), len(columns)), np.nan)
    places = {cell: (rows.index(cell[0]), columns.index(cell[1])) for cell in cells}
    for cell, standing in cells.items():
        if score := standing.metrics.get(comparison.ranked_by):
            scores[places[cell]] = score.mean
    if np.isnan(scores).all():
        return None

    axes = new_axes(printable(keys[1]), printable(keys[0]))
    axes.grid(False)
    colours = "viridis" if scale.sign > 0 else "viridis_r"
    mesh = axes.pcolormesh(scale.factor * scores, cmap=colours)
    widths = []
    for axis, values in ((axes.yaxis, rows), (axes.xaxis, columns)):
        every = math.ceil(len(values) / _MOST_TICKS)
        ticks = [_tick(value) for value in values[::every]]
        axis.set_ticks(np.arange(0, len(values), every) + 0.5, ticks)
        widths.append(_CHARACTER * max(map(len, ticks)))
    left, height = widths[0] + 0.5, min(max(_ROW * len(rows), 2.8), 5)
    cell_width = (WIDTH - left - _BESIDE) / len(columns)
    upright = widths[1] > cell_width
    axes.tick_params("x", labelrotation=90 * upright)
    figure = place(axes, left, _BESIDE, 0.55 + widths[1] * upright, height)
    bar = axes.inset_axes((1.03, 0, 0.035, 1))
    figure.colorbar(mesh, bar, label=f"{which} {scale.title}")

    longest = max(len(scale.number(score)) for score in scores[~np.isnan(scores)])
    legible = 0.8 * _CHARACTER * longest < cell_width and height / len(rows) > 0.15
    for cell, (row, column) in places.items():
        score = scores[row, column]
        if np.isnan(score):
            text, colour = "×" * bool(cells[cell].diverged), "black"
        else:
            brightness = np.dot(mesh.cmap(mesh.norm(scale.factor * score))[:3], (0.3, 0.6, 0.1))
            text, colour = scale.number(score) * legible, "black" if brightness > 0.5 else "white"
        if text:
            axes.text(
                column + 0.5, row + 0.5, text, color=colour, size=7.5, ha="center", va="center"
            )
    top, side = divmod(int(np.nanargmax(scale.sign * scores)), len(columns))
    axes.add_patch(Rectangle((side, top), 1, 1, fill=False, ec="#d55e00", lw=2, clip_on=False))
    part = f" on the first {comparison.select_on:.0%} of the stream" if comparison.select_on else ""
    caption = f"The mean {which} score{part}. Yellow is better, and the best is outlined."
    crossed = " A cross marks a setting that diverged." * any(s.diverged for s in cells.values())
    return Chart(name, f"Two settings{whose}", caption + crossed, figure)
