"""`ocljax report`."""

from pathlib import Path
from typing import Annotated

import typer


def report(
    folder: Annotated[
        str,
        typer.Argument(
            metavar="DIR", help="The --out folder of a run or a sweep, or a live model's."
        ),
    ],
) -> None:
    """Write DIR/report.html, with the finding, the figures and the table of results."""
    path = Path(folder).expanduser()
    if (path / "versions").is_dir() and not (path / "result.json").exists():
        from ocljax.cli.live import history_of
        from ocljax.live.live_model import LiveModel
        from ocljax.live.serving.scores import over_time
        from ocljax.live.storage.folder import read_folder
        from ocljax.report.live_page import write_live_report

        document = history_of(LiveModel(path)) | over_time(read_folder(path))
        return print(write_live_report(path.resolve(), document))
    from ocljax.report.html import write_report

    print(write_report(folder))
