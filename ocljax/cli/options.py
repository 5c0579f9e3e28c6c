"""The arguments that several commands share."""

from typing import Annotated

import typer

Config = Annotated[
    str, typer.Argument(metavar="CONFIG", help="A YAML file, or the name of a bundled config.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY=VALUE]...", help="Dotted keys with YAML values: optimizer.lr=0.01"
    ),
]
Out = Annotated[
    str | None,
    typer.Option(
        metavar="DIR", help="A folder or gs:// URL for results. The same command resumes."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document instead of a table.")]
TensorBoard = Annotated[
    str | None, typer.Option("--tensorboard", metavar="DIR", help="Log scores for TensorBoard.")
]

_HOSTS = "Several hosts"
Distributed = Annotated[
    bool,
    typer.Option("--distributed", help="Join a TPU pod or a Slurm job.", rich_help_panel=_HOSTS),
]
Coordinator = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="Process 0's address.", rich_help_panel=_HOSTS),
]
Processes = Annotated[int | None, typer.Option(help="How many there are.", rich_help_panel=_HOSTS)]
ProcessId = Annotated[int | None, typer.Option(help="This one, from 0.", rich_help_panel=_HOSTS)]
