"""The `Dataset` that a data source returns.

A source is a function `source(request, /, **settings) -> Dataset`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from ocljax.core.host_rows import HostRows
from ocljax.core.mixed_rows import without_columns
from ocljax.core.task import Task
from ocljax.streams.split import Split

if TYPE_CHECKING:
    from ocljax.data.encode.encoder import Encoder
    from ocljax.data.encode.label_history import History
    from ocljax.data.read.frame import Frame

Inputs: TypeAlias = Literal["table", "text", "image"]

SCALING_ROWS = 256
"""Without a warm-up, a table's scaling is fitted on this many leading rows."""


@dataclass(frozen=True)
class Groups:
    """The groups of a stream that follows a schedule. `of_row` indexes `names`, or is -1."""

    names: tuple[str, ...]
    of_row: np.ndarray


@dataclass(frozen=True)
class Dataset:
    """A stream's inputs, targets and split, on the host.

    Attributes:
        x: float32 features, int32 token ids, or images (uint8 RGB or float32), rows first.
        y: Class numbers or targets in their own units, as float64. NaN where there is none.
        split: Under `realtime`, period 0 is the warm-up and the later periods are the stream.
        classes: The class names, or None for a regression.
        fingerprint: Changes whenever `x` or `y` does.
        resolved: The values that the source chose for settings that were left unset.
        warmup: Under `realtime`, the leading rows that became period 0.
        notes: What the user should know of how the data was read.
        encoder: For a user's files: the fitted preprocessing, which encodes later files alike.
        wild_values: The entries of `notes` about outliers that may make training diverge.
        input_rows: Each row's position in the user's input, from 0. None is the same order.
        times: Each row's local time as datetime64, if the time is a date. May be unsorted.
        moments: If some rows share a time: each row's rank among the distinct times.
        content: Where `fingerprint` covers only some of `x`, a digest of all of it.
        column: Gives an input column by name, as a string for each row, empty where it has none.
        frame: The cells of a user's table, in the stream's order.
        ages: If period 0 merges several periods: how many of them came after each row's own.
        due: For each row, the period in which its label arrives, in place of any `label_delay`.
        scaling: A fixed mean and scale for the target, in place of those of period 0.
        history: How the last columns of `x` were made from earlier labels, if they were.
        is_complete: Whether `x` already has all the model's inputs, so no label history is added.
        weights: Each row's sample weight, on any scale.
        in_logs: Whether the model gives the logarithm of the target, as the Poisson loss needs.
    """

    x: HostRows
    y: np.ndarray
    split: Split
    classes: tuple[str, ...] | None
    inputs: Inputs
    fingerprint: str
    resolved: dict[str, Any] = field(default_factory=dict)
    warmup: int = 0
    groups: Groups | None = None
    notes: tuple[str, ...] = ()
    encoder: "Encoder | None" = None
    wild_values: tuple[str, ...] = ()
    input_rows: np.ndarray | None = None
    times: np.ndarray | None = None
    moments: np.ndarray | None = None
    content: str = ""
    column: Callable[[str], np.ndarray] | None = None
    frame: "Frame | None" = None
    ages: np.ndarray | None = None
    due: np.ndarray | None = None
    scaling: tuple[float, float] | None = None
    history: "History | None" = None
    is_complete: bool = False
    weights: np.ndarray | None = None
    in_logs: bool = False

    def all_notes(self) -> list[str]:
        """Return `notes`, plus notes on any images found unreadable during training."""
        files = getattr(rows := without_columns(self.x), "rows", rows)
        return [*self.notes, *(files.damage_notes() if hasattr(files, "damage_notes") else ())]

    @property
    def fitting_rows(self) -> np.ndarray:
        initial = self.split.initial
        return initial if len(initial) else np.arange(min(SCALING_ROWS, len(self.y)))

    @property
    def labels(self) -> list[Any]:
        """The class labels in their original type, such as int, bool or str."""
        target = self.encoder.target if self.encoder else None
        names = list(self.classes or ())
        if target:
            return target.but(classes=tuple(names)).values
        return list(range(len(names))) if names == list(map(str, range(len(names)))) else names

    @property
    def task(self) -> Task:
        return Task(None if self.classes is None else len(self.classes), in_logs=self.in_logs)
