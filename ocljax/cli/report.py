"""`ocljax report`."""

from pathlib import Path
from typing import Annotated

import typer

from ocljax.core.errors import InputError


def report(
    folders: Annotated[
        list[str],
        typer.Argument(
            metavar="DIR...", help="The --out folders of runs or sweeps, or one live model's."
        ),
    ],
    out: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="Where to write the report. By default, the first DIR."),
    ] = None,
) -> None:
    """Write report.html, with the finding, the figures and the table of results."""
    paths = [Path(folder).expanduser() for folder in folders]
    live = [p for p in paths if (p / "versions").is_dir() and not (p / "result.json").exists()]
    if live and len(paths) > 1:
        raise InputError(
            f"{live[0]} is a live model, which has a report of its own. Give it alone."
        )
    if live:
        return print(_live_report(live[0], Path(out).expanduser() if out else None))
    from ocljax.report.html import report_of_folders

    print(report_of_folders(folders, out))


def _live_report(path: Path, out: Path | None) -> Path:
    from ocljax.cli.live import history_of
    from ocljax.live.live_model import LiveModel
    from ocljax.live.serving.scores import over_time
    from ocljax.live.storage.folder import read_folder
    from ocljax.report.live_page import write_live_report

    document = history_of(LiveModel(path)) | over_time(read_folder(path))
    return write_live_report(path.resolve(), document, out)
