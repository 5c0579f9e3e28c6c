"""LightGBM with 100 trees, fitted anew before each period."""

import itertools
import time

import lightgbm
import numpy as np
import pandas as pd

from benchmarks.recipe.streams import Stream


def variants(stream: Stream) -> dict[str, tuple[int | None, dict]]:
    """By name: how many periods it is fitted on, and its settings."""
    if stream.is_regression:
        kinds = {"squared": {"objective": "l2"}, "absolute": {"objective": "l1"}}
    else:
        task = {"objective": "binary", "is_unbalance": stream.metric == "balanced_accuracy"}
        if (classes := stream.rows()[stream.target].max() + 1) > 2:
            task = {"objective": "multiclass", "num_class": int(classes)}
        kinds = {f"{leaves} leaves": task | {"num_leaves": leaves} for leaves in (4, 8, 31)}
    windows = {"all history": None, "4 periods": 4}
    pairs = itertools.product(kinds.items(), windows.items())
    return {f"{kind}, {span}": (window, params) for (kind, params), (span, window) in pairs}


def refit(stream: Stream, variant: str, x: pd.DataFrame, threads: int = 1) -> tuple[float, float]:
    """The mean of the periods' scores, and the seconds spent fitting and predicting.

    It draws nothing at random with these settings, so it takes no seed.
    """
    rows, (window, params) = stream.rows(), variants(stream)[variant]
    # As an array, since a data frame would be converted again at every fit.
    categories = [n for n, kind in enumerate(x.dtypes) if kind == "category"]
    x = x.apply(lambda cells: cells.cat.codes if cells.dtype == "category" else cells)
    x, y, periods = x.to_numpy(float), rows[stream.target].to_numpy(), stream.periods(rows)
    params = params | {"verbosity": -1, "num_threads": threads, "force_col_wise": True}
    starts, scores, seconds = periods.searchsorted(np.arange(periods[-1] + 2)), [], 0.0
    for period in range(stream.initial, periods[-1] + 1):
        past = slice(starts[max(period - (window or period), 0)], starts[period])
        now, began = slice(*starts[period : period + 2]), time.perf_counter()
        fitted = lightgbm.Dataset(x[past], y[past], categorical_feature=categories)
        predicted = lightgbm.train(params, fitted).predict(x[now], num_threads=threads)
        seconds += time.perf_counter() - began
        if predicted.ndim == 2:
            predicted = predicted.argmax(1)
        elif "accuracy" in stream.metric:
            predicted = predicted > 0.5
        scores.append(stream.score(predicted, y[now]))
    return float(np.nanmean(scores)), seconds
