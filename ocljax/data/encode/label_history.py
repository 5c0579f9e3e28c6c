"""Recent labels as inputs. A row is told only of labels that had arrived when it was predicted."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ocljax.core.host_rows import HostRows
from ocljax.data.encode.series import recent_sums

if TYPE_CHECKING:
    from ocljax.data.encode.basis import TabularRows

_WINDOWS, _CATEGORY_WINDOWS = (1, 10, 100), (1, 10)
_MOST_CLASSES, _MOST_COLUMNS = 64, 32
_GRID = 2**16
_FAR = 10  # In standard deviations. Beyond it, a wild label counts by its logarithm.


@dataclass(frozen=True)
class Beside:
    """Rows with more columns."""

    left: HostRows
    right: np.ndarray
    dtype = np.dtype(np.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.left.shape[0], self.left.shape[1] + self.right.shape[1]

    def __getitem__(self, ids: np.ndarray, /) -> np.ndarray:
        return np.concatenate([self.left[ids], self.right[ids]], -1)


@dataclass(frozen=True)
class Arrivals:
    """When labels arrive.

    Attributes:
        labelled: The ids of the rows whose labels ever arrive, in the order in which they do.
        counts: For every row, how many of those had come when it was predicted.
        places: For every row, its place in the stream.
        usual_gap: About how many rows lie between a row and the last label.
    """

    labelled: np.ndarray
    counts: np.ndarray
    places: np.ndarray
    usual_gap: float


def label_history(
    x: "TabularRows", y: np.ndarray, classes: int | None, arrivals: Arrivals, fitting: np.ndarray
) -> np.ndarray:
    """The further columns of every row. They are zero where there is nothing to tell.

    Args:
        y: Class numbers, or standardised targets.
        fitting: The rows on which it is decided which numbers move slowly.
    """
    labelled, counts, places = arrivals.labelled, arrivals.counts, arrivals.places
    if classes is None:
        labels = _FAR * np.arcsinh(y[labelled, None] / _FAR)
    else:
        shown = np.arange(classes == 2, classes if classes <= _MOST_CLASSES else 0)
        labels = 2 * ((y[labelled, None] == shown) - 1 / classes)
    # On this grid running sums are exact, so a later label cannot change even a rounding.
    labels = np.round(labels.astype(float) * _GRID) / _GRID

    def means(series: np.ndarray, windows: tuple[int, ...]) -> list[np.ndarray]:
        each = (recent_sums(series, labelled, labels, counts, window) for window in windows)
        return [sums / np.maximum(found, 1) for sums, found in each]

    parts = means(np.zeros(len(counts), np.int64), _WINDOWS)
    for codes in x.codes.T[: _MOST_COLUMNS // len(_CATEGORY_WINDOWS) // max(labels.shape[1], 1)]:
        parts += means(codes.astype(np.int64), _CATEGORY_WINDOWS)
    last, has_last = np.append(0, labelled)[counts], (counts > 0)[:, None]
    gap = np.log(np.maximum(places - places[last], 1) / arrivals.usual_gap)
    # How a number has moved since the last label says how that label is out of date.
    z = np.arcsinh(x.z[:, _slow_columns(x.z[fitting])])
    parts += [has_last * np.arcsinh(2 * part) for part in (gap[:, None], z - z[last])]
    return np.concatenate(parts, 1, dtype=np.float32)


def _slow_columns(z: np.ndarray) -> np.ndarray:
    """Those in which neighbouring rows correlate by more than a half."""
    if len(z) < 2:
        return np.zeros(0, int)
    return np.flatnonzero((np.diff(z, axis=0) ** 2).mean(0) <= z.var(0))[:_MOST_COLUMNS]
