"""Statistics of the rows that a version has learned from, to compare later batches with."""

import contextlib
from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import Field

from ocljax.core.errors import InputError
from ocljax.data.encode import wild
from ocljax.data.read.conventions import Record
from ocljax.live.storage.batches import read_columns, read_rows, targets_of
from ocljax.live.storage.columns import Column, Columns
from ocljax.live.storage.folder import StateFolder
from ocljax.live.storage.records import Version

FEWEST_FOR_SIZE = 20
FAR_TARGET, FAR_FEATURE = 3, 5
"""How far outside the known range a value is an outlier, in widths of that range."""

_STRETCHES, _STRETCH_ROWS = 12, 100
_MOST_KNOWN, _MOST_CODES = 5000, 8
_LATEST = 48


class Usual(Record):
    """Summary statistics of one column's past values.

    Attributes:
        empty: How many of its `rows` were empty. `lately_empty` is that share of the latest rows.
        changes: How often a value differed from the one before it. A month's number rarely does.
        commonest: The highest share that a single value had in any chunk of consecutive rows.
        span: The minimum and maximum, without outliers. `core` also drops the outer 1% at each end.
        sizes: The minimum and maximum of `size_of` over chunks of consecutive rows.
        codes: Sentinel values: outliers that repeat, in batches that were accepted.
        known: Its categories, the latest and commonest first.
        novel: The expected share of a batch's values that are not in `known`.
    """

    rows: int = 0
    empty: int = 0
    lately_empty: float = 0
    changes: int = 0
    commonest: float = 0
    span: tuple[float, float] | None = None
    core: tuple[float, float] | None = None
    sizes: tuple[float, float] | None = None
    whole: bool = True
    codes: tuple[float, ...] = ()
    known: tuple[str, ...] = ()
    novel: float = 0

    def beyond(self, values: np.ndarray) -> np.ndarray:
        """Each value's distance outside `span`, in span widths. Zeros for a constant column."""
        low, high = self.span or (0, 0)
        if low == high:
            return np.zeros(len(values))
        # In an integer column the next integer, such as next year, counts as inside.
        distance = (np.maximum(low - values, values - high) - self.whole) / (high - low)
        return np.where(np.isin(values, self.codes), 0, distance) if self.codes else distance

    def unseen(self, column: Column) -> np.ndarray:
        """For each filled cell, whether its category is new."""
        known = set(self.known)
        is_new = np.array([key not in known for key in column.keys or ()], bool)
        return is_new[column.filled.astype(int)]


class Share(Record):
    """A class's `count`, and its lowest and highest share in a chunk of rows, net of noise."""

    count: int = 0
    lowest: float = 1
    highest: float = 0


class Reference(Record):
    """The statistics of a version's inputs and targets, stored as `versions/N/reference.json`.

    Attributes:
        misses: The latest errors of the estimated accuracy.
        disorders: The `Evidence.disorder` of the predictions served for each recent batch.
    """

    format: Literal[1] = 1
    columns: dict[str, Usual] = Field(default_factory=dict)
    target: Usual = Usual()
    classes: dict[str, Share] = Field(default_factory=dict)
    misses: tuple[float, ...] = ()
    disorders: tuple[float, ...] = ()

    def with_inputs(self, columns: Columns) -> "Reference":
        grown = {
            name: _with_column(self.columns.get(name, Usual()), column, is_target=False)
            for name, column in columns.items()
        }
        return self.but(columns=self.columns | grown)

    def with_targets(self, y: np.ndarray, classes: Sequence[str] | None) -> "Reference":
        y = y[~np.isnan(y)]
        if not len(y):
            return self
        if classes is None:
            return self.but(target=_with_column(self.target, Column(y), is_target=True))
        parts = _stretches(y.astype(int))
        counts = np.array([np.bincount(part, minlength=len(classes)) for part in parts])
        rows, margin = counts.sum(1, keepdims=True), 2 * np.sqrt(counts) + 3
        lowest, highest = ((counts + margin) / rows).min(0), ((counts - margin) / rows).max(0)
        shares = {}
        for name, count, low, high in zip(classes, counts.sum(0), lowest, highest, strict=True):
            old = self.classes.get(name, Share())
            shares[name] = Share(
                count=old.count + count, lowest=min(old.lowest, low), highest=max(old.highest, high)
            )
        return self.but(classes=shares)


def load_reference(folder: StateFolder, version: Version) -> Reference:
    """Read a version's reference, or rebuild it from its batches if the file is lost or damaged."""
    with contextlib.suppress(InputError):
        return folder.record(Reference, _name(version))
    reference = with_batches(Reference(), folder, version, version.periods[:1])
    for batch in (*version.periods[1:][-_LATEST:], *version.labels[-_LATEST:]):
        # Skip a damaged batch: once it has left the training window, losing it must not be fatal.
        with contextlib.suppress(InputError):
            reference = with_batches(reference, folder, version, [batch])
    return reference


def save_reference(folder: StateFolder, version: Version, reference: Reference) -> None:
    folder.add(_name(version), reference.model_dump_json().encode())


def with_batches(
    reference: Reference, folder: StateFolder, version: Version, batches: Sequence[int]
) -> Reference:
    """Return `reference` updated with the inputs and targets of `batches`."""
    for batch in batches:
        if folder.state.batches[batch].kind == "rows":
            reference = reference.with_inputs(read_columns(folder, batch, version.encoder))
        y, encoder = targets_of(read_rows(folder, batch)["label"].to_numpy(), version.encoder)
        reference = reference.with_targets(y, encoder.target.classes)
    return reference


def _name(version: Version) -> str:
    return f"versions/{version.number}/reference.json"


def size_of(values: np.ndarray) -> float:
    """A robust scale: the 75th percentile of the nonzero magnitudes."""
    return float(np.quantile(np.abs(values[values != 0]), 0.75))


def commonest_of(values: np.ndarray) -> tuple[float, float]:
    """The commonest value, and its share."""
    distinct, counts = np.unique(values, return_counts=True)
    return float(distinct[counts.argmax()]), float(counts.max() / len(values))


def codes_among(values: np.ndarray) -> np.ndarray:
    """Outliers that occur at least three times, as a sentinel for a missing value does."""
    return np.array([far for far in wild.outliers(values) if (values == far).sum() >= 3])


def _stretches(values: np.ndarray) -> list[np.ndarray]:
    """Split values into consecutive chunks, so that each season in a long batch counts as usual."""
    return np.array_split(values, max(1, min(_STRETCHES, len(values) // _STRETCH_ROWS)))


def _with_column(usual: Usual, column: Column, *, is_target: bool) -> Usual:
    rows, values = len(column.values), column.filled
    if not rows:
        return usual
    grown = usual.but(
        rows=usual.rows + rows,
        empty=usual.empty + rows - len(values),
        lately_empty=float(np.isnan(_stretches(column.values)[-1]).mean()),
        changes=usual.changes + int((values[1:] != values[:-1]).sum()),
    )
    if not len(values):
        return grown
    if len(values) >= FEWEST_FOR_SIZE or not usual.rows:
        shares = [commonest_of(part)[1] for part in _stretches(values)]
        grown = grown.but(commonest=max(usual.commonest, *shares))
    if column.keys is not None:
        return _with_categories(grown, column)
    return _with_numbers(grown, values, is_target)


def _with_categories(usual: Usual, column: Column) -> Usual:
    assert column.keys is not None
    counts = np.bincount(column.filled.astype(int), minlength=len(column.keys))
    order = np.argsort(-counts, kind="stable")
    # Good-Turing estimate: the chance of a new category is about the share of singletons.
    novel = (counts[order[:_MOST_KNOWN]] == 1).sum() + counts[order[_MOST_KNOWN:]].sum()
    share = float(usual.unseen(column).mean() if usual.known else novel / counts.sum())
    known = dict.fromkeys([*(column.keys[index] for index in order), *usual.known])
    # A small batch gives a noisy share, so it gets less weight.
    weight = min(1, counts.sum() / _STRETCH_ROWS) if usual.known else 1
    share = float(usual.novel + weight * (share - usual.novel))
    return usual.but(known=tuple(known)[:_MOST_KNOWN], novel=share)


def _with_numbers(usual: Usual, values: np.ndarray, is_target: bool) -> Usual:
    """Update the numeric ranges without outliers, so that one accepted batch excuses no other."""
    codes = codes_among(values)
    if usual.span is None or not is_target:
        usual = usual.but(
            codes=tuple(dict.fromkeys([*usual.codes, *codes.tolist()]))[-_MOST_CODES:]
        )
    is_wild = np.isin(values, codes)
    if usual.span is None:
        is_wild |= wild.unfit(values)[0]
    else:
        is_wild |= usual.beyond(values) > (FAR_TARGET if is_target else FAR_FEATURE)
    # If most are far, the column has moved, and the user has accepted that.
    values = values if is_wild.mean() > 0.5 else values[~is_wild]
    parts = [part for part in _stretches(values) if np.count_nonzero(part) >= FEWEST_FOR_SIZE]
    if not parts and values.any() and not usual.sizes:
        parts = [values]
    return usual.but(
        span=_widened(usual.span, [values.min(), values.max()]),
        core=_widened(usual.core, np.quantile(values, [0.01, 0.99]).tolist()),
        sizes=_widened(usual.sizes, list(map(size_of, parts))),
        whole=usual.whole and not (values % 1).any(),
    )


def _widened(span: tuple[float, float] | None, values: list[float]) -> tuple[float, float] | None:
    values = [*(span or ()), *values]
    return (float(min(values)), float(max(values))) if values else None
