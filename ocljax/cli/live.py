"""The commands of a live model."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ocljax.cli import options
from ocljax.cli.terminal import printable, progress_bars, show, show_json, stdout_kept_clean, warn
from ocljax.core.errors import InputError

if TYPE_CHECKING:
    from ocljax.live.live_model import LiveModel
    from ocljax.live.storage.records import Event
    from ocljax.runner.progress import Callback

HELD_BACK = 3

State = Annotated[str, typer.Option(metavar="DIR", help="The live model's folder.")]
File = Annotated[
    str, typer.Argument(metavar="FILE", help="A table, a glob, or a folder of tables or images.")
]


def _open(state: str) -> "LiveModel":
    from ocljax.live.live_model import LiveModel

    return LiveModel(state)


@contextlib.contextmanager
def _training(overrides: list[str] | None) -> Iterator[tuple[dict[str, Any], "Callback | None"]]:
    from ocljax.config.overrides import parse_overrides

    changes = parse_overrides(overrides or [])
    with stdout_kept_clean(), progress_bars() as callback:
        yield changes, callback


def _report(event: "Event", as_json: bool) -> None:
    from ocljax.live.wording import sentences

    if as_json:
        show_json(event.to_dict())
    else:
        print(*map(printable, sentences(event)), sep="\n")
    warn(event.notes)
    if event.status == "held_back":
        raise typer.Exit(HELD_BACK)


def init(
    config: options.Config,
    state: State,
    overrides: options.Overrides = None,
    as_json: options.Json = False,
) -> None:
    """Train a live model's first version on all of a config's data."""
    from ocljax.live.live_model import LiveModel

    with _training(overrides) as (changes, callback):
        model = LiveModel.init(config, state, changes, callback=callback)
    _report(model.history()[0], as_json)


def predict(
    file: File,
    state: State,
    overrides: options.Overrides = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the CSV here, not to stdout.")
    ] = None,
) -> None:
    """Write the live model's prediction for each row of a file, as CSV."""
    from ocljax.config.overrides import parse_overrides
    from ocljax.data.encode.target import Target
    from ocljax.results.tables import to_csv
    from ocljax.storage.files import write_whole

    if out and (out.is_dir() or out.resolve() == Path(file).resolve()):
        raise InputError(f"--out is {out}, which is a folder or the input. Name another file.")
    with stdout_kept_clean():
        table = _open(state).predict(file, parse_overrides(overrides or []))
    # A file of predictions spells the classes as the user's own file does.
    classes = tuple(name.removeprefix("probability_") for name in table.loc[:, "prediction":])[1:]
    labels = Target(name="prediction", classes=classes).values
    spelled = dict(zip(labels, classes, strict=True))
    if spelled:
        table["prediction"] = [spelled.get(label, label) for label in table["prediction"]]
    # Convert to text first, so that a float32 is written with its shortest digits.
    text = to_csv(table.astype(str).where(table.notna(), "").to_dict("records"))
    if out:
        write_whole(out, text)
    else:
        # Sanitise only for a terminal: piped labels are data, and must not change.
        sys.stdout.write(printable(text) if sys.stdout.isatty() else text)
    warn(table.attrs["notes"])


def monitor(
    file: File, state: State, overrides: options.Overrides = None, as_json: options.Json = False
) -> None:
    """Check a batch without its labels, and estimate a classifier's accuracy on it."""
    from ocljax.config.overrides import parse_overrides
    from ocljax.live.wording import monitor_sentences

    with stdout_kept_clean():
        found = _open(state).monitor(file, parse_overrides(overrides or []))
    if as_json:
        show_json(found.to_dict())
    else:
        print(*map(printable, monitor_sentences(found)), sep="\n")
    warn(found.notes)
    if found.alarms:
        raise typer.Exit(HELD_BACK)


def update(
    file: File, state: State, overrides: options.Overrides = None, as_json: options.Json = False
) -> None:
    """Score a new batch, learn from it, and promote the result if it passes the gate."""
    with _training(overrides) as (changes, callback):
        event = _open(state).update(file, changes, callback=callback)
    _report(event, as_json)


def label(
    file: File, state: State, overrides: options.Overrides = None, as_json: options.Json = False
) -> None:
    """Add late labels to earlier batches by id, and learn from them through the gate."""
    with _training(overrides) as (changes, callback):
        event = _open(state).label(file, changes, callback=callback)
    _report(event, as_json)


def accept(
    batch: Annotated[int, typer.Argument(help="A batch's number, from `ocljax history`.")],
    state: State,
    overrides: options.Overrides = None,
    as_json: options.Json = False,
) -> None:
    """Learn from a quarantined batch, and promote the result whatever its scores."""
    with _training(overrides) as (changes, callback):
        event = _open(state).accept(batch, changes, callback=callback)
    _report(event, as_json)


def history_of(model: "LiveModel") -> dict[str, Any]:
    from ocljax.live.storage.records import OUTPUT_FORMAT

    with stdout_kept_clean():
        events = model.history()
    return {
        "format": OUTPUT_FORMAT,
        "serving": events[-1].version,
        "quarantined": [batch.number for batch in model.quarantined()],
        "history": [event.to_dict() for event in events],
    }


def history(state: State, as_json: options.Json = False) -> None:
    """List a live model's versions and batches."""
    from ocljax.live.wording import HISTORY_COLUMNS, SCORE_COLUMNS, history_row
    from ocljax.report.held import held_run
    from ocljax.report.text import add_row, plain_table

    model = _open(state)
    if as_json:
        return show_json(history_of(model))
    events, waiting = model.history(), [batch.number for batch in model.quarantined()]
    serving = events[-1].version
    metric = next((event.metric for event in events if event.metric), "not known")
    table = plain_table(*HISTORY_COLUMNS, *SCORE_COLUMNS, numbers_from=4)
    for event in events:
        add_row(table, *history_row(event))
    show(table, "", f"Scores are {metric}. Version {serving} is serving.")
    if run := held_run([event.to_dict() for event in events]) if waiting else None:
        show(run)
    if waiting:
        show(f"Quarantined batches: {', '.join(map(str, waiting))}.")


def rollback(
    state: State,
    version: Annotated[
        int | None, typer.Argument(help="By default, the one that the serving version came from.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Make an earlier version serve again."""
    _report(_open(state).rollback(version), as_json)


def prune(
    state: State,
    keep: Annotated[int, typer.Option(help="How many of the latest versions stay.")] = 5,
    as_json: options.Json = False,
) -> None:
    """Remove the weights of old versions."""
    from ocljax.live.storage.records import OUTPUT_FORMAT

    pruned = _open(state).prune(keep)
    if as_json:
        show_json({"format": OUTPUT_FORMAT, "pruned": pruned})
    else:
        print(f"Pruned versions: {', '.join(map(str, pruned)) or 'none'}.")


def recover(
    state: State,
    config: Annotated[
        str | None,
        typer.Argument(metavar="[CONFIG]", help="What init was given, if the folder has lost it."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Write a damaged state.json anew, from its copy or from the folder."""
    from ocljax.live.live_model import LiveModel
    from ocljax.live.storage.records import OUTPUT_FORMAT

    with stdout_kept_clean():
        notes = LiveModel.recover(state, config)
    if as_json:
        show_json({"format": OUTPUT_FORMAT, "serving": _open(state).version, "notes": notes})
    else:
        print(*map(printable, notes), sep="\n")


COMMANDS = [init, predict, monitor, update, label, accept, history, rollback, prune, recover]
