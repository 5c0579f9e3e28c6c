"""river's models, which predict each batch and then learn the labels that have come."""

import time
from typing import Any

import numpy as np
import pandas as pd
from river import compose, forest, imblearn, linear_model, optim, preprocessing, tree

from benchmarks.recipe.streams import BATCH, Stream

_SCALING_ROWS = 256


def models(stream: Stream) -> list[str]:
    """A regression's leaves hold linear models, which scaling sometimes helps."""
    return ["forest", "wide forest", "tree", "linear", *["scaled forest"] * stream.is_regression]


def _model(stream: Stream, name: str, nominal: list[str], seed: int) -> Any:
    """At river's defaults, except that a wide forest's splits try more of the features."""
    trees = {"nominal_attributes": nominal, "seed": seed}
    encoder = compose.Discard(*nominal) | preprocessing.StandardScaler()
    if nominal:
        encoder += compose.Select(*nominal) | preprocessing.OneHotEncoder(drop_zeros=True)
    if stream.is_regression:
        # A squared loss diverges on some of these streams.
        linear = linear_model.LinearRegression(optim.SGD(0.003), optim.losses.Huber())
        return {
            "forest": forest.ARFRegressor(**trees),
            "scaled forest": forest.ARFRegressor(**trees),
            "wide forest": forest.ARFRegressor(max_features=0.6, leaf_prediction="mean", **trees),
            "tree": tree.HoeffdingAdaptiveTreeRegressor(**trees),
            "linear": encoder | preprocessing.TargetStandardScaler(linear),
        }[name]
    model = {
        "forest": forest.ARFClassifier(**trees),
        "wide forest": forest.ARFClassifier(max_features=0.6, **trees),
        "tree": tree.HoeffdingAdaptiveTreeClassifier(**trees),
        "linear": encoder | linear_model.LogisticRegression(),
    }[name]
    if stream.metric == "accuracy":
        return model
    return imblearn.RandomUnderSampler(model, {False: 0.5, True: 0.5}, seed=seed)


def learn(
    stream: Stream, name: str, seed: int, warmup: int, history: np.ndarray | None
) -> tuple[float, float]:
    """The score after the warm-up, and the seconds spent predicting and learning.

    Args:
        history: The label history that ocljax reads. With it, the calendar is given too.
    """
    rows = stream.rows()
    x = stream.features(rows, calendar=history is not None)
    if stream.is_regression and name in ("scaled forest", "tree"):
        numbers = x.select_dtypes("number")
        first = numbers[:_SCALING_ROWS]
        x[numbers.columns] = (numbers - first.mean()) / first.std().where(lambda std: std > 1e-9, 1)
    if stream.is_regression:
        x = pd.get_dummies(x, dtype=float)
    if history is not None:
        x = x.join(pd.DataFrame(history, dtype=float).add_prefix("history "))
    model = _model(stream, name, list(x.select_dtypes("category")), seed)
    cells = [{k: v for k, v in row.items() if v == v} for row in x.to_dict("records")]
    y = rows[stream.target].astype(float if stream.is_regression else bool).tolist()
    for row in range(warmup):
        model.learn_one(cells[row], y[row])
    # As in ocljax, a label comes once every row of its time has been predicted.
    times = pd.factorize(rows[stream.time])[0] if stream.time else np.arange(len(y))
    known = np.append(times.searchsorted(times), len(y))
    predicted, began = [], time.perf_counter()
    for start in range(warmup, len(y), BATCH):
        stop = min(start + BATCH, len(y))
        predicted += [model.predict_one(row) or 0 for row in cells[start:stop]]
        for row in range(known[start], known[stop]):
            model.learn_one(cells[row], y[row])
    return stream.score(predicted, y[warmup:]), time.perf_counter() - began
