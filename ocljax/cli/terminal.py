"""Printing: results go to stdout, and progress and warnings to stderr."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from rich import progress
from rich.console import Console, RenderableType
from rich.segment import Segment, Segments

if TYPE_CHECKING:
    from ocljax.runner.progress import Callback, Progress

# Control characters other than tab and line feed, plus the marks that change text direction.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Replace control characters, since a user's file may hold terminal escape codes."""
    return _CONTROLS.sub("\ufffd", text.replace("\r\n", "\n"))


def show(*parts: RenderableType) -> None:
    # A pipe has no width, and wrapped lines would only get in a script's way.
    console = Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 200)
    for part in parts:
        pieces = console.render(part)
        console.print(Segments(Segment(printable(text), style) for text, style, _ in pieces))


def show_json(document: Any) -> None:
    print(json.dumps(document, allow_nan=False))


def warn(notes: Iterable[str]) -> None:
    for note in dict.fromkeys(notes):
        print(f"Note: {printable(note)}", file=sys.stderr)


@contextlib.contextmanager
def stdout_kept_clean() -> Iterator[None]:
    """Send to stderr whatever a user's method, or a native library, prints meanwhile."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


@contextlib.contextmanager
def progress_bars() -> Iterator["Callback | None"]:
    """A callback that draws bars, if stderr is a terminal."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield None
        return
    columns = (
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(*columns, console=console, transient=True) as bars:
        current = bars.add_task("reading and compiling", total=None)
        overall = bars.add_task("runs", visible=False)

        def draw(now: "Progress") -> None:
            name = now.name + (f"  {now.metrics['online']:.3f}" if "online" in now.metrics else "")
            bars.update(current, description=printable(name), completed=now.done, total=now.total)
            bars.update(overall, completed=now.runs_done, total=now.runs, visible=now.runs > 1)

        yield draw
