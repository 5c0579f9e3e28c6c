"""river's models, which predict each batch and then learn the labels that have come."""

import time
from typing import Any

import numpy as np
import pandas as pd
from river import (
    compose,
    ensemble,
    forest,
    imblearn,
    linear_model,
    neighbors,
    optim,
    preprocessing,
    tree,
)

from benchmarks.recipe.streams import BATCH, Stream

_SCALING_ROWS, _MOST_ROWS_FOR_NEIGHBOURS = 256, 5000


def models(stream: Stream, wide_rows: bool = False) -> list[str]:
    """Ensembles are too slow in Python for `wide_rows`, and neighbours for a long stream."""
    names = ["linear", "tree", *["wide forest"] * (not wide_rows)]
    if stream.is_regression:
        return names
    y = stream.rows()[stream.target]
    names += [] if wide_rows else ["forest", "bagging"]
    names += ["ALMA"] * (y.nunique() == 2 and stream.metric != "roc_auc")
    return names + ["neighbours"] * (len(y) <= _MOST_ROWS_FOR_NEIGHBOURS and not wide_rows)


def _model(stream: Stream, name: str, nominal: list[str], classes: int, seed: int) -> Any:
    """At river's defaults, except that a wide forest's splits try more of the features."""
    trees = {"nominal_attributes": nominal, "seed": seed}
    encoder = compose.Discard(*nominal) | preprocessing.StandardScaler()
    if nominal:
        encoder += compose.Select(*nominal) | preprocessing.OneHotEncoder(drop_zeros=True)
    if stream.is_regression:
        # A squared loss diverges on some of these streams.
        linear = linear_model.LinearRegression(optim.SGD(0.003), optim.losses.Huber())
        return {
            "wide forest": forest.ARFRegressor(max_features=0.6, leaf_prediction="mean", **trees),
            "tree": tree.HoeffdingAdaptiveTreeRegressor(**trees),
            "linear": encoder.clone() | preprocessing.TargetStandardScaler(linear),
        }[name]
    linear = linear_model.LogisticRegression() if classes == 2 else linear_model.SoftmaxRegression()
    member = tree.HoeffdingTreeClassifier(nominal_attributes=nominal)
    model = {
        "forest": forest.ARFClassifier(**trees),
        "wide forest": forest.ARFClassifier(max_features=0.6, **trees),
        "tree": tree.HoeffdingAdaptiveTreeClassifier(**trees),
        "bagging": ensemble.LeveragingBaggingClassifier(member, seed=seed),
        "linear": encoder.clone() | linear,
        "ALMA": encoder.clone() | linear_model.ALMAClassifier(),
        "neighbours": encoder.clone() | neighbors.KNNClassifier(engine=neighbors.LazySearch(1000)),
    }[name]
    if stream.metric != "balanced_accuracy":
        return model
    return imblearn.RandomUnderSampler(model, {False: 0.5, True: 0.5}, seed=seed)


def learn(
    stream: Stream, name: str, seed: int, warmup: int, x: pd.DataFrame
) -> tuple[float, float]:
    """The score after the warm-up, and the seconds spent predicting and learning."""
    rows, numbers = stream.rows(), x.select_dtypes("number")
    # river's forests fail on a row that lacks a number.
    gaps = numbers.isna().loc[:, lambda flags: flags.any()].add_prefix("no ").astype(float)
    numbers = numbers.ffill().fillna(0)
    x = pd.concat([x.select_dtypes("category"), numbers, gaps], axis=1)
    if stream.is_regression and name == "tree":  # Its leaves hold linear models.
        first = numbers[:_SCALING_ROWS]
        scaled = (numbers - first.mean()) / first.std().where(lambda std: std > 1e-9, 1)
        x = pd.get_dummies(x.assign(**scaled), dtype=float)
    classes = rows[stream.target].nunique()
    model = _model(stream, name, nominal := list(x.select_dtypes("category")), classes, seed)
    cells = x.assign(**{name: x[name].cat.codes for name in nominal}).to_dict("records")
    kind = float if stream.is_regression else bool if classes == 2 else int
    y = rows[stream.target].astype(kind).tolist()

    def predict(row: dict) -> Any:
        if stream.metric == "roc_auc":
            return model.predict_proba_one(row).get(True, 0)
        return model.predict_one(row) or 0

    for row in range(warmup):
        model.learn_one(cells[row], y[row])
    # As in ocljax, a label comes once every row of its time has been predicted.
    times = pd.factorize(rows[stream.time])[0] if stream.time else np.arange(len(y))
    known = np.append(times.searchsorted(times), len(y))
    predicted, began = [], time.perf_counter()
    for start in range(warmup, len(y), BATCH):
        stop = min(start + BATCH, len(y))
        predicted += map(predict, cells[start:stop])
        for row in range(known[start], known[stop]):
            model.learn_one(cells[row], y[row])
    return stream.score(predicted, y[warmup:]), time.perf_counter() - began
