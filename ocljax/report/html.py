"""A run or a sweep as one self-contained page."""

import base64
import hashlib
import os
import re
from collections import Counter
from collections.abc import Sequence
from importlib import resources
from typing import Any

import jinja2

from ocljax.report import context
from ocljax.report.comparison import Comparison, comparisons
from ocljax.report.curves import curve_charts
from ocljax.report.figure import Chart, styled
from ocljax.report.findings import findings
from ocljax.report.heat_map import heat_maps
from ocljax.report.published import published_table
from ocljax.report.series import series_of
from ocljax.report.table import paper_table, results_table
from ocljax.report.tasks import task_charts
from ocljax.report.tradeoffs import tradeoff_charts
from ocljax.results.result import Result
from ocljax.results.sweep import Sweep, load_result
from ocljax.storage.files import AnyPath, as_path, children, write_whole

# An earlier report's figures are removed, and a user's own files beside them are not.
_OWN_FIGURE = re.compile(
    r"(pds|realtime)(-\d+)?-(online|recent|reg|worst-recent|worst-reg|time|complexity|tasks|matrix"
    r"|heat-map|backward-transfer|forward-transfer)(-\d+)*\.(svg|png|pdf)"
)


def write_report(location: str | os.PathLike[str], result: Result | Sweep | None = None) -> AnyPath:
    """Write `report.html`, `table.tex` and `figures/` in an output folder; give the page's path.

    >>> import ocljax, tempfile
    >>> folder = tempfile.TemporaryDirectory()
    >>> result = ocljax.run("bike-realtime", out=folder.name)
    >>> write_report(folder.name, result).name
    'report.html'
    >>> folder.cleanup()

    Args:
        location: The folder, or its `result.json`. Results in its `realtime` subfolder, where the
            demo puts them, are shown too.
        result: The folder's result, if it is at hand.
    """
    folder = _folder(location)
    return _write(folder, [result or load_result(location), *_demo_part(folder)])


def report_of_folders(locations: Sequence[str], out: str | None) -> AnyPath:
    """Write one report of all the folders' runs, in `out` or else the first folder."""
    found = [r for at in locations for r in (load_result(at), *_demo_part(_folder(at)))]
    return _write(_folder(out or locations[0]), found)


def _folder(location: str | os.PathLike[str]) -> AnyPath:
    path = as_path(location)
    return path.parent if path.suffix == ".json" and path.exists() and not path.is_dir() else path


def _demo_part(folder: AnyPath) -> list[Result | Sweep]:
    part = folder / "realtime"
    return [load_result(part)] if (part / "result.json").exists() else []


def _write(folder: AnyPath, results: Sequence[Result | Sweep]) -> AnyPath:
    compared = comparisons(*results)
    for file in children(folder / "figures"):
        if _OWN_FIGURE.fullmatch(file.name):
            file.unlink()
    sections, seen = [], Counter[str]()
    for comparison in compared:
        seen[comparison.protocol] += 1
        count = seen[comparison.protocol]
        stem = comparison.protocol + f"-{count}" * (count > 1)
        sections.append(_section(comparison, compared, stem, folder / "figures"))
    tables = (paper_table(one, context.heading(one, compared)) for one in compared)
    write_whole(folder / "table.tex", "\n".join(tables).encode(errors="replace"))
    write_whole(folder / "report.html", page(sections))
    return folder / "report.html"


def _section(
    comparison: Comparison, everything: Sequence[Comparison], stem: str, figures: AnyPath
) -> dict[str, Any]:
    series, charts = series_of(comparison), []
    with styled():
        kinds = (task_charts,) if comparison.by_task else (curve_charts, tradeoff_charts)
        for chart in (
            *(c for kind in kinds for c in kind(comparison, series)),
            *heat_maps(comparison),
        ):
            charts.append(drawn(chart, figures, stem))
    named = {id(one.standing) for one in series}
    return {
        "id": stem,
        "heading": context.heading(comparison, everything),
        "extent": context.extent(comparison),
        "findings": findings(comparison),
        "charts": charts,
        "unnamed": any(id(standing) not in named for standing in comparison.ranked),
        "table": results_table(comparison),
        "published": published_table(comparison),
        "notes": context.notes(comparison),
        "facts": context.facts(comparison),
    }


def drawn(chart: Chart, figures: AnyPath, stem: str) -> dict[str, str]:
    """Write the chart's files, and give what the page needs. Call it within `styled`."""
    files = {kind: chart.render(kind) for kind in ("svg", "png", "pdf")}
    for kind, content in files.items():
        write_whole(figures / f"{stem}-{chart.name}.{kind}", content)
    return {"title": chart.title, "caption": chart.caption, "svg": _base64(files["svg"])}


def page(sections: list[dict[str, Any]]) -> bytes:
    template, style, script = (
        resources.files("ocljax.report").joinpath("page", name).read_text("utf-8")
        for name in ("report.html.jinja", "report.css", "sort.js")
    )
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    script_hash = _base64(hashlib.sha256(script.encode()).digest())
    text = environment.from_string(template).render(
        sections=sections, style=style, script=script, script_hash=script_hash
    )
    return text.encode(errors="replace")


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
