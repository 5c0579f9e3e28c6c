"""What the figures share: their size, their style, the legend, and saving.

Margins are fixed, in inches, because Matplotlib's layout engines draw every figure twice.
"""

import contextlib
import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

WIDTH, _PLOT_HEIGHT = 6.0, 2.8
_LEFT, _RIGHT, _TOP, _BOTTOM = 0.8, 0.25, 0.12, 0.55
_LEGEND_CHARACTERS, _HANDLE_CHARACTERS, _LEGEND_LINE = 68, 6, 0.19
_STYLE: dict[str, Any] = {
    "text.parse_math": False,  # A `$` in a user's name is not a formula.
    "svg.fonttype": "none",  # The browser's fonts cover more scripts than Matplotlib's.
    "svg.hashsalt": "ocljax",
    "pdf.fonttype": 42,  # Many publishers refuse Type 3 fonts.
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#888888",
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
}
# Without a date, the same results give the same bytes.
_SAVING: dict[str, dict[str, Any]] = {
    "svg": {"metadata": {"Date": None}},
    "pdf": {"metadata": {"CreationDate": None}},
    "png": {"pil_kwargs": {"compress_level": 3}},
}


@dataclass(frozen=True)
class Chart:
    """A figure with its title and caption. `name` is the stem of its files."""

    name: str
    title: str
    caption: str
    figure: Figure

    def render(self, kind: str) -> bytes:
        """Return the figure as `png`, `svg` or `pdf` bytes. Call it within `styled`."""
        buffer = io.BytesIO()
        self.figure.savefig(buffer, format=kind, dpi=150, **_SAVING[kind])
        return buffer.getvalue()


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """Apply the report's Matplotlib style, and restore the user's on exit."""
    with matplotlib.style.context(_STYLE, after_reset=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def printable(text: str) -> str:
    """Replace control characters with spaces, since they would make an SVG file invalid."""
    return "".join(character if character.isprintable() else " " for character in text)


def new_axes(x_title: str, y_title: str) -> Axes:
    """Create axes on a new figure. Call `finish` after drawing on them."""
    axes = Figure().add_axes((0, 0, 1, 1))
    axes.set(xlabel=x_title, ylabel=y_title)
    axes.grid(True)
    axes.locator_params(nbins=7, steps=[1, 2, 5, 10])
    return axes


def finish(axes: Axes, entries: Sequence[tuple[Artist, str]]) -> Figure:
    """Size the figure and add a legend under the plot, where it cannot cover the data."""
    room = _LEGEND_CHARACTERS - _HANDLE_CHARACTERS
    labels = [
        textwrap.fill(printable(label), room, max_lines=3, placeholder=" …") for _, label in entries
    ]
    widths = [max(map(len, label.split("\n"))) + _HANDLE_CHARACTERS for label in labels]
    columns = max(
        count
        for count in range(1, len(labels) + 1)
        if sum(column.max() for column in np.array_split(widths, count)) <= _LEGEND_CHARACTERS
    )
    lines = math.ceil(len(labels) / columns) + sum(label.count("\n") for label in labels)
    below = _LEGEND_LINE * lines + 0.1
    figure = place(axes, _LEFT, _RIGHT, below + _BOTTOM, _PLOT_HEIGHT)
    figure.legend(
        [artist for artist, _ in entries],
        labels,
        ncols=columns,
        loc="upper center",
        bbox_to_anchor=(0.5, below / figure.get_figheight()),
        borderaxespad=0,
        columnspacing=1.2,
    )
    return figure


def place(axes: Axes, left: float, right: float, bottom: float, height: float) -> Figure:
    """Size the figure around a plot of this height."""
    figure, whole = axes.figure, bottom + height + _TOP
    assert isinstance(figure, Figure)
    figure.set_size_inches(WIDTH, whole)
    axes.set_position((left / WIDTH, bottom / whole, 1 - (left + right) / WIDTH, height / whole))
    return figure
