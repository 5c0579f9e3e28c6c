"""Formats a live model's events as text for the terminal."""

from collections.abc import Sequence

from ocljax.live.storage.records import Event, Monitored
from ocljax.results.display import readable

HISTORY_COLUMNS = ("time", "action", "result", "file", "version", "batch", "labelled")
SCORE_COLUMNS = ("served", "recent", "regression set")

_SETS = {"regression": "regression set", "recent": "recent rows"}


def _number(value: float | None) -> str:
    return "-" if value is None else readable(value)


def history_row(event: Event) -> Sequence[str]:
    result = event.status.replace("_", " ") + " (alarm)" * bool(event.alarms)
    result += " (shift)" * event.shift
    batch = ("-", "-") if event.batch is None else (event.batch, f"{event.labelled}/{event.rows}")
    served = (event.served or event.online).get(event.metric or "")
    scores = (served, event.recent, event.regression)
    cells = (event.time, event.action, result, event.file or "-", event.version, *batch)
    return [*map(str, cells), *map(_number, scores)]


def sentences(event: Event) -> list[str]:
    if event.status == "rolled_back":
        return [f"Version {event.version} is serving."]
    if event.batch is None:
        return [f"Version {event.version} has all of these labels already. Nothing has changed."]
    if event.status == "duplicate":
        return [
            f"This is batch {event.batch} ({event.file}), which version {event.version} has "
            "already learned from. Nothing has changed."
        ]
    lines = [
        f"Batch {event.batch} ({event.file}): {event.labelled:,} of {event.rows:,} rows labelled."
    ]
    if online := [f"{name} {_number(v)}" for name, v in event.online.items() if v is not None]:
        lines.append(f"As its rows were served: {', '.join(online)}.")
    compared = {str(check.name): check for check in event.checks}
    for name, score in (("recent", event.recent), ("regression", event.regression)):
        if score is not None:
            line = f"On the {_SETS[name]}: {event.metric} {_number(score)}"
            if check := compared.get(name):
                line += f" (version {check.version}: {_number(check.reference)})"
            if flips := event.negative_flips.get(name):
                line += f", with {flips.count:,} negative flips in {flips.rows:,} rows"
            lines.append(line + ".")
    lines += event.reasons
    if event.status == "promoted":
        despite = " all the same" * bool(event.reasons)
        return [*lines, f"Promoted{despite}: version {event.version} is serving."]
    lines.append(f"Held back: version {event.version} is still serving.")
    if event.fault == "batch":
        lines.append("The batch looks broken. Correct it at its source, and send it again.")
    elif [check.name for check in event.checks if not check.passed] == ["regression"]:
        lines.append(
            "Nothing was found wrong with the batch, but the candidate forgets the regression set. "
            "Train more gently, or accept the batch if the set's answers are out of date."
        )
    elif not event.diverged:
        lines.append(
            "Nothing was found wrong with the batch, but the candidate is worse. Send it again "
            "with a lower optimizer.lr or other method.epochs."
        )
    mend = "is quarantined" if event.diverged else "is quarantined until you run `ocljax accept`"
    return [*lines, f"Batch {event.batch} {mend}."]


def monitor_sentences(found: Monitored) -> list[str]:
    lines = [f"{found.file}: {found.rows:,} rows, checked against version {found.version}."]
    lines += [f"Alarm: {alarm.message}" for alarm in found.alarms] or ["No alarms."]
    if estimated := found.estimated:
        lines.append(
            f"Estimated {estimated.metric}: {estimated.score:.1%} ({estimated.low:.1%} to "
            f"{estimated.high:.1%}), against {estimated.usual:.1%} lately. The estimate cannot "
            "see a change in what the right answers are."
        )
    return lines
