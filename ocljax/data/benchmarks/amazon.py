"""Amazon-WPDS: sentiment, as reviews of 3 and 5 stars give way to those of 1, 2 and 4."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ocljax.core.errors import InputError, unknown
from ocljax.data.benchmarks import loaders
from ocljax.data.benchmarks.catalogue import locate
from ocljax.data.benchmarks.metadata import read_columns
from ocljax.data.benchmarks.wpds import Design, Scale, build, draw
from ocljax.data.dataset import Dataset
from ocljax.data.request import Request

_TEST_POOL, _TRAINING_POOL, _CATEGORIES = 1000, 3000, 10
_DESIGN = Design(
    sizes={"1, 2 and 4 stars": 193_900 + 1_087_385, "3 and 5 stars": 377_039 + 2_343_846},
    schedule=[
        (0, 50000),
        *[(500, 4500)] * 2,
        *[(1550, 3450)] * 3,
        *[(2950, 2050)] * 4,
        *[(4250, 750)] * 4,
        *[(5000, 0)] * 4,
    ],
    heldout=(1000, 1000),
    reserved=(0, _TEST_POOL + _TRAINING_POOL),
)


def amazon(
    request: Request,
    /,
    *,
    path: str | None = None,
    scale: Scale = 1.0,
    categories: list[str] | None = None,
) -> Dataset:
    """Amazon-WPDS: 18 periods of reviews. Ten product categories are the regression set."""
    index, notes = locate(path, "amazon")
    columns = read_columns(index, {"overall": pa.float64(), "category": pa.string()})
    stars, category = columns["overall"], columns["category"]
    split = read_columns(index.parent / "splits" / "user.csv", {"split": pa.float64()})["split"]
    if len(split) != len(stars):
        raise InputError(
            f"{index} has {len(stars):,} rows, but splits/user.csv has {len(split):,}. "
            "Fetch the benchmark again."
        )
    drawn = draw(_DESIGN, np.where(split == -1, -1, np.isin(stars, (3, 5))))
    counts = Counter(category[split != -1].tolist())
    ranked = sorted(counts, key=lambda name: (-counts[name], name))
    categories = categories or ranked[:_CATEGORIES]
    for name in categories:
        if name not in counts:
            raise unknown("product category", name, ranked)
    pool = drawn.pools[1]
    train, test = pool[-_TEST_POOL - _TRAINING_POOL : -_TEST_POOL], pool[-_TEST_POOL:]
    regression = (
        train[np.isin(category[train], categories)],
        test[np.isin(category[test], categories)],
    )
    load, classes = loaders.texts(request, index, "reviewText"), ("negative", "positive")
    dataset = build(request, drawn, regression, stars >= 4, classes, load, scale, notes, index)
    return replace(dataset, resolved={"categories": categories})
