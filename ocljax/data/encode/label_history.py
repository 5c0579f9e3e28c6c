"""Features made from recent labels. A row sees only labels that arrived before its prediction.

The columns are in the order that `tabular` expects: plain inputs, then either hints (scores for
each class, added to the logits) or a regression's anchor (a level and a scale for its output).
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ocljax.core.task import Task
from ocljax.data.encode.basis import TabularRows
from ocljax.data.encode.series import Earlier, find_series, series_numbers
from ocljax.data.read.conventions import Record

_WINDOWS, _CATEGORY_WINDOWS, _SERIES_WINDOWS = (1, 10, 100), (1, 10), (1, 4, 64)
_ANCHOR_WINDOW, _NEIGHBOURS, _BLOCK_ROWS = 64, 1000, 256
_MOST_CLASSES, _MOST_CATEGORIES, _MOST_NUMBERS = 128, 8, 32
_FIRST_PARTS, _PANEL = 8, 1 / 3
_GRID, _FARTHEST = 2**20, 1000
_FAR = 10  # In standard deviations. Beyond this, label means grow only logarithmically.


@dataclass(frozen=True)
class Beside:
    """Tabular rows with extra columns appended on the right."""

    left: TabularRows
    right: np.ndarray
    dtype = np.dtype(np.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.left.shape[0], self.left.shape[1] + self.right.shape[1]

    def take(self, ids: np.ndarray) -> "Beside":
        return Beside(self.left.take(ids), self.right[ids])

    def __getitem__(self, ids: np.ndarray, /) -> np.ndarray:
        return np.concatenate([self.left[ids], self.right[ids]], -1)


class Facts(NamedTuple):
    """The row data that history features use. `y` has class numbers or standardised targets."""

    codes: np.ndarray
    z: np.ndarray
    days: np.ndarray
    y: np.ndarray

    @classmethod
    def of(cls, x: TabularRows, y: np.ndarray | None = None) -> "Facts":
        y = np.zeros(len(x.z)) if y is None else y
        return cls(x.codes.astype(np.int64), np.arcsinh(x.z), x.days, y.astype(np.float32))

    def take(self, rows: Any) -> "Facts":
        return Facts(*(part[rows] for part in self))

    def join(self, later: "Facts") -> "Facts":
        return Facts(*map(np.concatenate, zip(self, later, strict=True)))


class History(Record):
    """The label-history features, as fitted on the initial rows.

    Attributes:
        in_real_time: Whether labels arrive soon enough to inform rows outside their own series.
        series: The categorical columns that together identify a series in panel data.
        slow: The numeric columns that change slowly from row to row. `slow_in_series` has those
            that do so within a series.
        spread: How far a series' labels usually lie from their median.
        step: The usual days between a row and the last label of its series.
        scaling: A regression's mean and scale, by which the labels are standardised.
        in_logs: Whether the model's output is a logarithm.
    """

    classes: int | None
    reads_labels: bool
    in_real_time: bool
    series: tuple[int, ...] = ()
    categories: int = 0
    slow: tuple[int, ...] = ()
    slow_in_series: tuple[int, ...] = ()
    spread: float = 1
    step: float = 1
    scaling: tuple[float, float] = (0, 1)
    in_logs: bool = False

    @property
    def layout(self) -> dict[str, Any]:
        """The settings by which `tabular` finds these columns."""
        hints = sum(len(windows) for _, windows in self._groups) + 1
        return {"anchored": self.classes is None, "hints": hints * self._has_hints}

    def columns(self, rows: Facts, past: Facts, counts: np.ndarray | None = None) -> np.ndarray:
        """Compute the history features of `rows`. They are zero where no label is available.

        Args:
            past: The labelled rows, in the order in which their labels arrive.
            counts: For each row, how many of those labels had arrived. By default all.
        """
        counts = np.full(len(rows.y), len(past.y)) if counts is None else counts
        labels, inputs, means = _as_columns(past.y, self.classes), [rows.z[:, :0]], []
        level, unit = np.zeros((len(counts), 1)), np.ones((len(counts), 1))
        for columns, windows in self._groups:
            earlier = _earlier(rows, past, counts, columns)
            found = earlier.means(labels, *windows)
            if windows is _WINDOWS:
                inputs += _moves(rows, past, earlier, self.slow, 1, self.step)
            if windows is _SERIES_WINDOWS:
                inputs += _moves(rows, past, earlier, self.slow_in_series, 4, self.step)
                inputs.append(np.minimum(earlier.counts / _ANCHOR_WINDOW, 1))
                if self.classes is None:
                    level, unit = _level_and_spread(earlier, past.y, self.spread)
                    found = [np.arcsinh((mean - level) / unit) for mean in found]
                    inputs += [np.arcsinh(level), np.log(unit / self.spread) / 2]
                    if self.in_logs:
                        (mean,) = earlier.means(labels, _ANCHOR_WINDOW)
                        level, unit = np.log(mean + 0.1) * (earlier.counts > 0), unit**0
            means += found
        if self._has_hints:
            # The network adds the last hint to its logits from the start, and learns the others.
            votes = _votes(rows, past, counts, labels > 0) if self._has_neighbours else None
            means.append(0 * means[0] if votes is None else np.log(votes + 0.02))
        if self.classes is None:
            means = [_FAR * np.arcsinh(mean / _FAR) for mean in means]
            zero = np.float32(-self.scaling[0] / self.scaling[1])
            is_unsigned = (counts <= np.append(past.y < zero, True).argmax())[:, None]
            is_unsigned &= zero > -_FARTHEST and not self.in_logs
            means += [level, unit, zero * is_unsigned, is_unsigned]
        return np.concatenate(inputs + means, 1, dtype=np.float32, casting="unsafe")

    def trimmed(self, past: Facts) -> Facts:
        """Drop the rows of `past` that no later row's features can depend on."""
        kept = np.arange(len(past.y))[::-1] < _NEIGHBOURS * self._has_neighbours
        if self.classes is None and len(past.y):
            kept[past.y.argmin()] = True
        for columns, windows in self._groups:
            newest_first = past.take(slice(None, None, -1))
            later = _earlier(newest_first, newest_first, np.arange(len(kept)), columns).counts
            kept |= later[::-1, 0] < max(windows)
        return past.take(kept)

    @property
    def _has_hints(self) -> bool:
        return (self.classes or 0) > 2 and bool(self._groups)

    @property
    def _has_neighbours(self) -> bool:
        return self.in_real_time and self._has_hints

    @property
    def _groups(self) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
        """The groupings to average labels over: the categorical columns, and the window sizes."""
        groups: list[Any] = [(self.series, _SERIES_WINDOWS)] if self.series else []
        if self.reads_labels and self.in_real_time:
            groups += [((), _WINDOWS), *(((n,), _CATEGORY_WINDOWS) for n in range(self.categories))]
        return groups


def fit_history(
    first: Facts,
    counts: np.ndarray,
    *,
    task: Task,
    scaling: tuple[float, float],
    reads_labels: bool,
    in_real_time: bool,
) -> History:
    """Fit a `History` to the initial training rows. `counts` is as for `History.columns`."""
    classes = task.classes
    reads_labels = reads_labels and (classes or 0) <= _MOST_CLASSES
    history = History(
        classes=classes,
        reads_labels=reads_labels,
        in_real_time=in_real_time,
        categories=min(first.codes.shape[1], _MOST_CATEGORIES if (classes or 0) <= 2 else 2),
        slow=_slow_columns(first.z),
        scaling=scaling,
        in_logs=task.in_logs,
    )
    series = _panel(first, counts, classes) if reads_labels else ()
    earlier = _earlier(first, first, counts, series)
    history = history.but(step=_typical(first.days - earlier.last(first.days, 1)[:, 0]))
    if not series:
        return history
    in_series = np.argsort(series_numbers(first.codes[:, series]), kind="stable")
    return history.but(
        series=series,
        slow_in_series=_slow_columns(first.z[in_series]),
        spread=_typical(_level_and_spread(earlier, first.y, 0)[1][earlier.counts > 1]),
    )


def _panel(first: Facts, counts: np.ndarray, classes: int | None) -> tuple[int, ...]:
    """Return the columns that identify a series, if its recent labels explain most of the target.

    Otherwise return (), since embeddings then do better.
    """
    labels, later = _as_columns(first.y, classes), slice(len(counts) // 2, None)
    if not (series := tuple(find_series(first.codes, labels, counts))):
        return ()
    guesses = (*_earlier(first, first, counts, series).means(labels, 4), labels.mean(0))
    own, overall = (np.abs(labels - guess)[later].sum() for guess in guesses)
    return series if own < _PANEL * overall else ()


def first_counts(
    labelled: np.ndarray, ages: np.ndarray | None, moments: np.ndarray | None
) -> np.ndarray:
    """For each row of period 0, count the `labelled` rows whose labels it may see.

    Labels are delayed as they will be in the stream, so that the initial model learns how far to
    trust them. Unless period 0 merges at least four periods, it is cut into equal parts for this.

    Args:
        ages: For each row, how many merged periods came after its own.
        moments: Equal for rows of one time.
    """
    places = np.arange(len(labelled))
    starts = places if moments is None else moments.searchsorted(moments)
    parts = starts * _FIRST_PARTS // len(places) if ages is None or ages.max() < 3 else -ages
    return np.append(0, labelled.cumsum())[parts.searchsorted(parts)]


def _as_columns(y: np.ndarray, classes: int | None) -> np.ndarray:
    shown = np.arange(classes == 2, classes if classes and classes <= _MOST_CLASSES else 0)
    labels = y[:, None] if classes is None else 2 * ((y[:, None] == shown) - 1 / classes)
    return _on_grid(labels)


def _on_grid(values: np.ndarray) -> np.ndarray:
    """Round to a fixed grid, so that running sums are exact and later rows cannot affect them."""
    return np.round(np.clip(values.astype(float), -_FARTHEST, _FARTHEST) * _GRID) / _GRID


def _earlier(rows: Facts, past: Facts, counts: np.ndarray, columns: tuple[int, ...]) -> Earlier:
    if len(columns) == 1:
        return Earlier(rows.codes[:, columns[0]], past.codes[:, columns[0]], counts)
    series = series_numbers(np.concatenate([rows.codes[:, columns], past.codes[:, columns]]))
    return Earlier(series[: len(counts)], series[len(counts) :], counts)


def _moves(
    rows: Facts, past: Facts, earlier: Earlier, slow: tuple[int, ...], window: int, step: float
) -> list[np.ndarray]:
    """Return staleness features: the last label's age, and the change in the `slow` columns."""
    ages = np.nan_to_num(np.maximum(rows.days[:, None] - earlier.last(past.days, 1), 0) / step)
    (before,) = earlier.means(_on_grid(past.z[:, slow]), window)
    moved = np.arcsinh(2 * (rows.z[:, slow] - before)) * (earlier.counts > 0)
    return [np.arcsinh(ages), moved]


def _level_and_spread(
    earlier: Earlier, y: np.ndarray, usual: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return each series' recent median and mean deviation from it, both robust to one outlier."""
    recent, count = np.sort(earlier.last(y, _ANCHOR_WINDOW)), earlier.counts.clip(1, _ANCHOR_WINDOW)
    middle = np.take_along_axis(recent, np.concatenate([(count - 1) // 2, count // 2], 1), 1)
    level = np.nan_to_num(middle.mean(1, keepdims=True))
    distances = np.nan_to_num(np.abs(recent - level))
    total = distances.sum(1, keepdims=True) - distances.max(1, keepdims=True)
    return level, np.where(earlier.counts > 0, (total + usual) / np.maximum(count - 1, 1), 1)


def _votes(rows: Facts, past: Facts, counts: np.ndarray, is_class: np.ndarray) -> np.ndarray:
    """Return each class's share of a distance-weighted vote among the latest labelled rows."""
    votes = np.zeros((len(counts), is_class.shape[1]))
    order = np.argsort(counts)
    for ids in (order[at : at + _BLOCK_ROWS] for at in range(0, len(order), _BLOCK_ROWS)):
        voters, known = (
            np.arange(max(counts[ids[0]] - _NEIGHBOURS, 0), counts[ids[-1]]),
            counts[ids],
        )
        a, b = rows.z[ids].astype(float), past.z[voters].astype(float)
        distances = (a * a).sum(1, keepdims=True) - 2 * a @ b.T + (b * b).sum(1) + 1e-3
        may_vote = (voters < known[:, None]) & (voters >= known[:, None] - _NEIGHBOURS)
        weights = may_vote / np.square(np.square(distances))
        votes[ids] = weights @ is_class[voters] / (weights.sum(1, keepdims=True) + 1e-300)
    return votes


def _slow_columns(z: np.ndarray) -> tuple[int, ...]:
    """Return the columns whose correlation between consecutive rows is at least 0.5."""
    if len(z) < 2:
        return tuple(range(z.shape[1]))[:_MOST_NUMBERS]
    is_slow = (np.diff(z, axis=0) ** 2).mean(0) <= z.var(0)
    return tuple(np.flatnonzero(is_slow).tolist()[:_MOST_NUMBERS])


def _typical(values: np.ndarray) -> float:
    positive = values[values > 0]
    return float(np.median(positive)) if len(positive) else 1.0
