"""The `ocljax` command. Commands import JAX only when they run, so that help is instant."""

import atexit
import gc
import logging
import os
import sys
from typing import Annotated

import typer

import ocljax
from ocljax.cli import advise, cache, catalogue, check, data, demo, live, report, runs
from ocljax.cli.terminal import printable
from ocljax.core.errors import InputError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(demo.demo)
app.command()(advise.advise)
app.command()(runs.run)
app.command()(runs.sweep)
app.command()(report.report)
app.command("list")(catalogue.list_everything)
app.command()(runs.cost)
app.command()(check.check)
app.command()(cache.cache)
app.add_typer(data.app, name="data")
for command in live.COMMANDS:
    app.command(rich_help_panel="A live model")(command)  # type: ignore[type-var]


def _print_version(asked: bool) -> None:
    if asked:
        print(ocljax.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Online continual learning in JAX: keep a model good while its data drifts."""


class _ToStderr(logging.Handler):
    """Prints the library's log messages, such as that it is compiling, to stderr."""

    def emit(self, record: logging.LogRecord) -> None:
        # Look up `sys.stderr` each time, since a progress bar replaces it.
        print(record.getMessage(), file=sys.stderr)


_HANDLER = _ToStderr()


def main() -> None:
    # Importing JAX and tracing make a million lasting objects. Searching them for garbage again and
    # again, and once more at the exit, would take a fifth of a short job.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    # NumPy's and SciPy's idle BLAS threads would each spin for a tenth of a second as they load.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    logging.getLogger("ocljax").addHandler(_HANDLER)
    logging.getLogger("ocljax").setLevel(logging.INFO)
    logging.getLogger("ocljax").propagate = False
    try:
        app(prog_name="ocljax")
    except (InputError, OSError) as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except SystemExit as leaving:
        # Typer turns a KeyboardInterrupt into this status.
        if leaving.code != 130:
            raise
        print("Stopped. The same command goes on from whatever its folder holds.", file=sys.stderr)
        sys.exit(1)
