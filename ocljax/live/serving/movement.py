"""Which columns differ most between the first batch and the latest."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ocljax.data.encode.encoder import Encoder
from ocljax.data.read.frame import shown
from ocljax.live.storage.columns import BESIDE, TOKENS, Column, Columns
from ocljax.results.display import readable

_NAMED = 3
_BY_CHANCE = 1.63  # The Kolmogorov-Smirnov critical value at 1%, in units of the sampling error.


@dataclass(frozen=True)
class Moved:
    """A drifted column. `distance` is the largest change in a category's share, or in the CDF."""

    column: str
    distance: float
    how: str


def moved_columns(
    first: Columns, last: Columns, first_y: np.ndarray, last_y: np.ndarray, encoder: Encoder
) -> list[Moved]:
    """The three columns that drifted most beyond sampling noise, worst first. The target counts."""
    classes = encoder.target.classes and list(encoder.target.classes)
    pairs = {name: (first[name], last[name]) for name in first if name in last and name != TOKENS}
    pairs[encoder.target.name] = Column(first_y, classes or None), Column(last_y, classes or None)
    found = []
    for name, (before, now) in pairs.items():
        if (counts := np.array([len(before.filled), len(now.filled)])).all():
            distance, how = (_of_numbers if before.keys is None else _of_categories)(before, now)
            if distance > _BY_CHANCE * np.sqrt((1 / counts).sum()):
                found.append(Moved(name.removeprefix(BESIDE), distance, how))
    return sorted(found, key=lambda moved: -moved.distance)[:_NAMED]


def _of_numbers(*columns: Column) -> tuple[float, str]:
    each = [np.sort(column.filled) for column in columns]
    before, now = (
        values.searchsorted(np.concatenate(each), "right") / len(values) for values in each
    )
    means = " to ".join(readable(values.mean(), 3) for values in each)
    return float(abs(before - now).max()), f"its mean went from {means}"


def _of_categories(*columns: Column) -> tuple[float, str]:
    cells = (np.array(column.keys, object)[column.filled.astype(int)] for column in columns)
    shares = pd.concat([pd.Series(x).value_counts(normalize=True) for x in cells], axis=1).fillna(0)
    changes = (shares.iloc[:, 1] - shares.iloc[:, 0]).abs()
    before, now = shares.loc[key := changes.idxmax()]
    return float(changes[key]), f"the share of {shown(key)} went from {before:.0%} to {now:.0%}"
