"""A scenario's figures: the accuracy so far, and each setting's matrix."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.ticker import MaxNLocator

from ocljax.report.comparison import Comparison
from ocljax.report.figure import Chart, finish, new_axes, place
from ocljax.report.series import Series

_MOST_MATRICES, _MOST_LEGIBLE = 5, 12


def task_charts(comparison: Comparison, series: Sequence[Series]) -> Iterator[Chart]:
    if not series:
        return
    matrices = [100 * np.array([r.curves["matrix"] for r in s.standing.runs]) for s in series]
    axes, entries = new_axes("after task", "accuracy (%)"), list[tuple[Artist, str]]()
    axes.xaxis.set_major_locator(MaxNLocator(10, integer=True))
    for one, seeds in zip(series, matrices, strict=True):
        tasks = np.arange(1, seeds.shape[1] + 1)
        so_far = seeds.mean(2, where=np.tri(len(tasks), dtype=bool))
        mean = so_far.mean(0)
        if len(seeds) > 1:
            sd = so_far.std(0, ddof=1)
            axes.fill_between(tasks, mean - sd, mean + sd, color=one.colour, alpha=0.15, lw=0)
        (line,) = axes.plot(tasks, mean, one.dashes, color=one.colour, marker=one.marker, ms=4)
        entries.append((line, one.label))
    caption = "The mean accuracy on the test rows of the tasks seen so far."
    caption += " Bands are one sd over seeds." * bool(axes.collections)
    yield Chart("tasks", "Accuracy after each task", caption, finish(axes, entries))
    for number, (one, seeds) in enumerate(zip(series[:_MOST_MATRICES], matrices, strict=False), 1):
        yield _matrix(f"matrix-{number}", one.label, seeds.mean(0))


def _matrix(name: str, label: str, matrix: np.ndarray) -> Chart:
    axes, edges = new_axes("on task", "after task"), np.arange(len(matrix) + 1) + 0.5
    axes.grid(False)
    mesh = axes.pcolormesh(edges, edges, matrix, vmin=0, vmax=100)
    axes.invert_yaxis()
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(_MOST_LEGIBLE, integer=True))
    for (after, on), score in np.ndenumerate(matrix) if len(matrix) <= _MOST_LEGIBLE else ():
        colour = "black" if score > 55 else "white"
        axes.text(on + 1, after + 1, f"{score:.0f}", color=colour, ha="center", va="center")
    figure = place(axes, 0.8, 1.15, 0.55, 2.8)
    figure.colorbar(mesh, axes.inset_axes((1.03, 0, 0.035, 1)), label="accuracy (%)")
    caption = "A column shows what becomes of one task's test rows as later tasks are learned."
    return Chart(name, f"Accuracy matrix of {label}", caption, figure)
