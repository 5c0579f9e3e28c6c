"""`ocljax report`."""

from typing import Annotated

import typer


def report(
    folder: Annotated[
        str, typer.Argument(metavar="DIR", help="The --out folder of a run or a sweep.")
    ],
) -> None:
    """Write DIR/report.html, with the finding, the figures and the table of results."""
    from ocljax.report.html import write_report

    print(write_report(folder))
