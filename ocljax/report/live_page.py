"""A live model's history as one self-contained page.

It reads what `history --json` prints, with each batch's scores and the columns that have moved.
"""

import base64
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, TypeAlias

import jinja2
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import MaxNLocator

from ocljax.report.figure import Chart, finish, new_axes, styled
from ocljax.report.held import held_run
from ocljax.report.scale import Scale
from ocljax.results.display import readable
from ocljax.storage.files import write_whole

Event: TypeAlias = Mapping[str, Any]

_X_TITLE = "entry in the history"
_LINES = {
    "served": ("served", "#0072b2", "-"),
    "frozen": ("the first model, never updated", "#222222", "--"),
    "guessing": ("guessing from recent labels", "#999999", ":"),
}
_HELD, _ALARM = "#d55e00", "#e69f00"


def write_live_report(folder: Path, history: Mapping[str, Any], out: Path | None = None) -> Path:
    """Write `report.html` in `out` or else the model's folder, and give its path."""
    events = history["history"]
    metric = next((event["metric"] for event in events if event["metric"]), None)
    scale = Scale(metric or "score")
    with styled():
        charts = [
            {**vars(chart), "svg": base64.b64encode(chart.render("svg")).decode()}
            for chart in _charts(history, scale)
        ]
    rows = [
        {**event, "scores": ["–" if v is None else scale.score(v) for v in _scores(event)]}
        for event in events
    ]
    latest = {event["batch"]: event for event in events}
    template, style = (
        resources.files("ocljax.report").joinpath("page", name).read_text("utf-8")
        for name in ("live.html.jinja", "report.css")
    )
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    page = environment.from_string(template).render(
        name=folder.name,
        serving=history["serving"],
        metric=scale.name,
        events=rows,
        waiting=[(batch, latest.get(batch)) for batch in history["quarantined"]],
        charts=charts,
        held=held_run(events),
        served=_served(history["batches"], scale),
        moved=history["moved"],
        style=style,
    )
    write_whole(file := (out or folder) / "report.html", page.encode(errors="replace"))
    return file


def _scores(event: Event) -> tuple[float | None, ...]:
    served = (event["served"] or event["online"]).get(event["metric"])
    return served, event["recent"], event["regression"]


def _served(batches: Sequence[Event], scale: Scale) -> str | None:
    """Describe the mean and latest served scores, and the frozen and guessing baselines."""
    if not (scored := [b for b in batches if None not in map(b.get, _LINES)]):
        return None
    served, frozen, guessing = (scale.score(np.mean([b[name] for b in scored])) for name in _LINES)
    return (
        f"Over {len(scored):,} labelled batch{'es' * (len(scored) > 1)} the served {scale.name} is "
        f"{served}, and on the latest {scale.score(scored[-1]['served'])}. The first model would "
        f"have scored {frozen}, and guessing {guessing}."
    )


def _over_time(history: Mapping[str, Any], scale: Scale) -> Chart:
    batches = history["batches"]
    is_dated = all(batch["date"] for batch in batches)
    x = np.array(
        [b["date" if is_dated else "batch"] for b in batches], "M8[s]" if is_dated else int
    )
    axes, order = (
        new_axes("date" if is_dated else "batch", scale.title),
        np.argsort(x, kind="stable"),
    )
    scores = {name: scale.factor * np.array([b[name] for b in batches], float) for name in _LINES}
    entries: list[tuple[Artist, str]] = [
        (axes.plot(x[order], scores[name][order], marker=".", c=colour, ls=dashes)[0], label)
        for name, (label, colour, dashes) in _LINES.items()
    ]
    if (held := np.isin([batch["batch"] for batch in batches], history["quarantined"])).any():
        entries.append(
            (axes.plot(x[held], scores["served"][held], "x", c=_HELD, ms=8)[0], "held back")
        )
    ticks = AutoDateLocator(minticks=3, maxticks=7) if is_dated else MaxNLocator(integer=True)
    axes.xaxis.set_major_locator(ticks)
    if is_dated:
        axes.xaxis.set_major_formatter(ConciseDateFormatter(ticks))
    axes.yaxis.set_major_formatter(lambda value, _: readable(value, 6))
    caption = (
        "Each batch, scored by the version that served when it came, on all its labels so far."
    )
    return Chart("scores", "Served scores", caption, finish(axes, entries))


def _charts(history: Mapping[str, Any], scale: Scale) -> Iterator[Chart]:
    events = history["history"]
    if any(batch["served"] is not None for batch in history["batches"]):
        yield _over_time(history, scale)
    axes = new_axes(_X_TITLE, "version")
    (line,) = axes.step(
        range(len(events)), [event["version"] for event in events], ".-", where="post"
    )
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure = finish(axes, [(line, "serving"), *_marks(axes, events)])
    yield Chart("versions", "Versions", "The version that served after each command.", figure)


def _marks(axes: Axes, events: Sequence[Event]) -> list[tuple[Artist, str]]:
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    marks: dict[str, Artist] = {}
    for step, event in enumerate(events):
        if event["status"] == "held_back":
            marks["held back"] = axes.axvline(step, color=_HELD, linestyle=":")
        if event["alarms"]:
            top = axes.get_xaxis_transform()
            (marks["alarm"],) = axes.plot(step, 1, "v", color=_ALARM, transform=top, clip_on=False)
    return [(artist, name) for name, artist in marks.items()]
