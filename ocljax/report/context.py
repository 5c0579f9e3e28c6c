"""What was run, for the reader who wants to check it or repeat it."""

import json
from collections.abc import Sequence
from typing import Any

from ocljax.core.keys import dotted, varying
from ocljax.report.comparison import Comparison
from ocljax.results.result import Result

_PROTOCOLS = {"pds": "Period by period (OCL-PDS)", "realtime": "In real time"}
_MOST_CLASSES, _MOST_NOTES, _MOST_OWNERS = 30, 30, 3


def heading(comparison: Comparison, others: Sequence[Comparison]) -> str:
    """A section's title: the protocol, the data, and any data settings that set it apart."""
    peers = [_data(other) for other in others if other.protocol == comparison.protocol]
    own = _data(comparison)
    differing = set(varying(peers, or_absent=True)) - {"data.source", "data.seed"}
    telling = [f"{key}={_plain(value)}" for key, value in own.items() if key in differing]
    kind = (
        own["data.scenario"].capitalize() if comparison.by_task else _PROTOCOLS[comparison.protocol]
    )
    title = f"{kind}: {own.get('data.path') or own['data.source']}"
    return ", ".join([title, *telling])


def extent(comparison: Comparison) -> str:
    first, runs = comparison.runs[0], len(comparison.runs)
    parts = [f"{first.counts['rows']:,} rows"]
    if comparison.by_period and comparison.ranked:
        parts.append(f"{comparison.ranked[0].runs[0].counts['batches']:,} periods")
    if runs > 1:
        settings = len(comparison.standings)
        parts.append(f"{runs:,} runs of {settings:,} setting{'s' * (settings > 1)}")
    return " · ".join(parts)


def notes(comparison: Comparison) -> list[str]:
    """The runs' distinct notes, each prefixed with its settings' labels unless all share it."""
    owners: dict[str, list[str]] = {}
    sound = [standing for standing in comparison.standings if standing.metrics]
    for standing in sound or comparison.standings[:1]:
        for note in dict.fromkeys(note for run in standing.runs for note in run.notes):
            owners.setdefault(note, []).append(standing.label)
    said = [
        note if len(labels) >= len(sound) else f"{', '.join(_cut(labels, _MOST_OWNERS))}: {note}"
        for note, labels in owners.items()
    ]
    return _cut(said, _MOST_NOTES)


def facts(comparison: Comparison) -> dict[str, str]:
    first = comparison.runs[0]
    versions = first.environment.get("versions", {})
    found = {
        "classes": ", ".join(_cut(first.data.get("classes") or [], _MOST_CLASSES)),
        "tasks": "; ".join(", ".join(_cut(t, _MOST_CLASSES)) for t in first.data.get("tasks", [])),
        "data fingerprint": first.data.get("fingerprint", ""),
        "devices": ", ".join(first.environment.get("devices", [])),
        "versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
    }
    return {name: text for name, text in found.items() if text} | _common_settings(comparison.runs)


def _common_settings(runs: Sequence[Result]) -> dict[str, str]:
    configs = [dotted(run.config) for run in runs]
    differing = varying(configs, or_absent=True)
    sections: dict[str, list[str]] = {}
    for key, value in configs[0].items():
        section, _, setting = key.partition(".")
        if key not in differing and value is not None and section != "compute":
            sections.setdefault(section, []).append(f"{setting}=" * bool(setting) + _plain(value))
    return {section: ", ".join(settings) for section, settings in sections.items()}


def _data(comparison: Comparison) -> dict[str, Any]:
    first = comparison.runs[0]
    return dotted(first.config["data"], "data.") | {
        "metric": first.metric,
        "rows": first.counts["rows"],
    }


def _plain(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _cut(items: Sequence[Any], most: int) -> list[str]:
    more = [f"and {len(items) - most:,} more"] if len(items) > most else []
    return [*map(str, items[:most]), *more]
