"""`ocljax data fetch`, `prepare` and `inspect`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import progress
from rich.console import Console
from rich.table import Table

from ocljax.cli import options
from ocljax.cli.terminal import show, show_json, stdout_kept_clean, warn
from ocljax.core.errors import unknown

if TYPE_CHECKING:
    from ocljax.data.dataset import Dataset

app = typer.Typer(no_args_is_help=True, help="Download, cache and look at data.")

_MOST_LISTED = 30


@app.command()
def fetch(
    name: Annotated[
        str,
        typer.Argument(help="civilcomments, civilcomments-jigsaw, amazon, fmow, poverty or cloc."),
    ],
    root: Annotated[
        Path | None, typer.Option(help="Where its folder goes. By default, in the cache.")
    ] = None,
    url: Annotated[str | None, typer.Option(help="Another address for the same files.")] = None,
    archive: Annotated[Path | None, typer.Option(help="Unpack this copy instead.")] = None,
) -> None:
    """Download a benchmark, verify it and unpack it. The same command resumes."""
    from ocljax.data.benchmarks.fetch import fetch as fetch_benchmark

    console = Console(stderr=True)
    columns = (*progress.Progress.get_default_columns(), progress.DownloadColumn())
    with progress.Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bars:
        bar = bars.add_task("fetching", total=None)
        folder = fetch_benchmark(
            name,
            root,
            url=url,
            archive=archive,
            on_bytes=lambda done, total: bars.update(bar, completed=done, total=total),
        )
    show(f"{name} is in {folder}." + (f" Run with data.path={folder}." if root else ""))


@app.command()
def prepare(config: options.Config, overrides: options.Overrides = None) -> None:
    """Tokenise a config's texts, or decode its images, once, into a memory-mapped cache."""
    from ocljax.config.loading import read_config
    from ocljax.config.overrides import parse_overrides
    from ocljax.core.cache_folder import cache_folder
    from ocljax.core.mixed_rows import without_columns

    with stdout_kept_clean(), Console(stderr=True).status("Reading"):
        dataset = _dataset(read_config(config), parse_overrides(overrides or []), prepare=True)
    warn(dataset.notes)
    rows = getattr(x := without_columns(dataset.x), "rows", x)
    if file := getattr(rows, "filename", None):
        size = Path(file).stat().st_size / 1e6
        show(f"{len(dataset.y):,} rows are cached in {file} ({size:,.0f} MB). Runs will use it.")
    else:
        show(f"{len(dataset.y):,} rows were read. They need no copy in {cache_folder('')}.")


@app.command()
def inspect(
    source: Annotated[
        str, typer.Argument(metavar="FILE|CONFIG", help="A table, a glob, a folder or a config.")
    ],
    overrides: options.Overrides = None,
    as_json: options.Json = False,
) -> None:
    """Show how a file is understood; with a config or data.target=NAME, the stream too."""
    from ocljax.config.overrides import parse_overrides
    from ocljax.data.read.once import reading_once

    with stdout_kept_clean(), reading_once():
        found = _inspected(source, parse_overrides(overrides or []))
    if as_json:
        return show_json(found)
    if found["file"]:
        _show_file(found["file"])
    if found["stream"]:
        _show_stream(found["stream"])
    warn(note for part in found.values() if part for note in part["notes"])


def _dataset(raw: dict[str, Any], changes: dict[str, Any], *, prepare: bool) -> "Dataset":
    import numpy as np

    from ocljax.config.models import framing_for, tokenizer_for
    from ocljax.config.overrides import override
    from ocljax.config.schema import validate
    from ocljax.data.request import Request, Tokenizer

    config = validate(override(raw, changes))
    tokenizer, settings = tokenizer_for(config.model), dict(config.data.values)
    if not prepare:
        # Looking at a file should need no model, nor a download of its vocabulary.
        tokenizer = Tokenizer("none", lambda texts: np.zeros((len(texts), 1), np.int32))
    elif "cache" in settings:
        settings |= {"cache": settings["cache"] is not False, "verify": "decode"}
    request = Request(
        config.protocol.entry.by_period,
        config.protocol.get("warmup"),
        tokenizer,
        delays=config.delay_column,
        framing=framing_for(config.model) if prepare else None,
    )
    return config.data.but(**settings).build(request)


def _inspected(source: str, changes: dict[str, Any]) -> dict[str, Any]:
    from ocljax.config.loading import bundled_configs, read_config
    from ocljax.config.overrides import override, section_at
    from ocljax.core.settings import settings_of
    from ocljax.data.encode.roles import Roles
    from ocljax.data.inspection import describe_file, describe_stream

    is_config = source.lower().endswith((".yaml", ".yml")) or source in bundled_configs()
    raw = read_config(source) if is_config else {"data": {"path": source}}
    data = section_at(override(raw, changes), "data")
    if not is_config and not {"target", "source"} & data.keys():
        offered = {f"data.{name}": setting for name, setting in settings_of(Roles).items()}
        if strange := [key for key in changes if key not in offered]:
            raise unknown("setting without data.target", strange[0], offered)
        given = {offered[key].name: offered[key].validate(v, key) for key, v in changes.items()}
        roles = Roles(target="", **given)
        return {"file": describe_file(roles.read(source), roles.conventions, None), "stream": None}
    dataset = _dataset(raw, changes, prepare=False)
    encoder, file = dataset.encoder, None
    if encoder is not None:
        given = {name: value for name, value in data.items() if name in settings_of(Roles)}
        given["target"] = encoder.target.name
        if encoder.inputs.kind == "image" and not given.get("labels"):
            frame = encoder.read(data["path"])
        else:
            frame = Roles(**given).read(data["path"])
        file = describe_file(frame, encoder.conventions, encoder)
    return {"file": file, "stream": describe_stream(dataset)}


def _show_file(file: dict[str, Any]) -> None:
    for origin in file["files"][:5]:
        show(f"{origin['path']}: {origin['format']}")
    facts = [f"{file['rows']:,} rows in {len(file['files'])} file(s)"]
    facts += [
        f"{key.replace('_', ' ')} '{file[key]}'" for key in ("decimal", "date_order") if file[key]
    ]
    table = Table("column", "use", "holds", "missing", "values", box=None, pad_edge=False)
    for column in file["columns"]:
        table.add_row(*("" if value is None else str(value) for value in column.values()))
    show(", ".join(facts), "", table, "")


def _show_stream(stream: dict[str, Any]) -> None:
    def listed(items: Any) -> str:
        texts = list(map(str, items))
        return ", ".join(texts[:_MOST_LISTED]) + (", ..." if len(texts) > _MOST_LISTED else "")

    rows, *shape = stream["shape"]
    each = "" if stream["inputs"] == "text" else f" of {' × '.join(map(str, shape))} numbers"
    show(f"Inputs: {stream['inputs']}, {rows:,} rows{each}")
    classes = stream["classes"]
    if classes is None:
        show("Task: regression")
    else:
        show(f"{len(classes)} classes: {listed(f'{c} ({n:,})' for c, n in classes.items())}")
    if stream["groups"]:
        show(f"Groups: {listed(stream['groups'])}")
    show(
        f"{len(stream['periods'])} periods, with training rows: {listed(stream['periods'])}",
        f"Held out: {sum(stream['heldout']):,} rows",
        "Regression set: {:,} training and {:,} test rows".format(*stream["regression_set"]),
    )
