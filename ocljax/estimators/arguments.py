"""An estimator's arguments, checked: its config, and the X, y and weights of a call."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from ocljax.config.methods import build_method, refusal
from ocljax.config.overrides import override
from ocljax.config.schema import SWEEP_KEYS, Config, validate
from ocljax.core.errors import InputError
from ocljax.estimators.table_model import TARGET

_OF_A_BACKTEST = {
    "protocol": ("alpha", "label_delay", "complexity", "speed"),
    "data": ("weight", "holdout", "regression_set", "shuffle", "group", "text", "image", "classes"),
}


def checked_config(params: Mapping[str, Any], task: str) -> Config:
    raw = {"model": "tabular", "protocol": "realtime", "batch_size": 10} | dict(params)
    given = {"source": "frame", "target": TARGET, "task": task}
    raw = override(raw, {f"data.{key}": value for key, value in given.items()})
    if isinstance(raw["protocol"], Mapping):
        raw["protocol"] = {"name": "realtime", **raw["protocol"]}
    config = validate(raw)
    unused = [key for key in (*SWEEP_KEYS, "live", "interval", "save", "slices") if raw.get(key)]
    for section, names in _OF_A_BACKTEST.items():
        unused += [f"{section}.{key}" for key in getattr(config, section).changes if key in names]
    if config.protocol.entry.by_period:
        raise InputError("An estimator learns in real time. For periods, use ocljax.LiveModel.")
    if config.optimizer.get("schedule") not in (None, "constant"):
        unused.append("optimizer.schedule")
    if unused:
        raise InputError(f"{unused[0]} is for a backtest, and an estimator has none. Remove it.")
    is_refitted = config.method.entry.resolver or config.is_oracle
    reason = "it needs the whole stream" if is_refitted else None
    reason = reason or refusal(config.method, config.protocol.entry, config.protocol["memory"])
    if reason or build_method(config.method).real_time_only:
        reason = reason or "it needs the stream's length"
        raise InputError(f"An estimator cannot use {config.method.name}: {reason}. Use er.")
    return config


def as_frame(x: Any, columns: list[str] | None) -> pd.DataFrame:
    """Convert a frame, array or dicts to a data frame. If given, `columns` must match as a set."""
    x = x.to_pandas() if hasattr(x, "to_pandas") else x.toarray() if hasattr(x, "toarray") else x
    x = [x] if isinstance(x, Mapping) else x
    if isinstance(x, list) and x and isinstance(x[0], Mapping):
        x = pd.DataFrame(x)
    if not isinstance(x, pd.DataFrame) or isinstance(x.columns, pd.RangeIndex):
        x = _of_array(x, columns)
    if not x.size:
        raise InputError("X has no rows, or no columns.")
    if list(x.columns) == columns:
        return x
    x = x.rename(columns=str)
    if x.columns.has_duplicates:
        raise InputError(f"X has two columns named '{x.columns[x.columns.duplicated()][0]}'.")
    if columns is not None and (odd := set(columns) ^ set(x.columns)):
        lacking, more = ([c for c in names if c in odd][:5] for names in (columns, x.columns))
        said = [f"lacks {lacking}"] * bool(lacking) + [f"has {more} too"] * bool(more)
        raise InputError(f"X must have the columns that it first had, but it {' and '.join(said)}.")
    return x if columns is None else x[columns]


def _of_array(x: Any, columns: list[str] | None) -> pd.DataFrame:
    if not isinstance(x, pd.DataFrame):
        if (x := x if isinstance(x, np.ndarray) else np.array(x, object)).ndim != 2:
            raise InputError(f"X must be a frame or a 2-D array, but it has the shape {x.shape}.")
        x = pd.DataFrame(x)
    width = x.shape[1]
    if columns is not None and width != len(columns):
        raise InputError(f"X has {width} columns, and it first had {len(columns)}.")
    names = columns or [f"x{number:0{len(str(width - 1))}}" for number in range(width)]
    return x.infer_objects().set_axis(names, axis=1)


def as_labels(y: Any, rows: int, task: str) -> np.ndarray:
    """Convert `y` to floats, or to classes as objects. A missing label is NaN or None."""
    labels = _one_a_row(np.array(y, object), rows, "y")
    labels[pd.isna(labels)] = None
    if task == "classification":
        if any(isinstance(label, float) and label % 1 for label in labels):
            raise InputError("y holds fractions, which are no classes. Use OnlineRegressor.")
        return labels
    try:
        numbers = labels.astype(float)
    except (TypeError, ValueError):
        raise InputError("y must hold numbers. For classes, use OnlineClassifier.") from None
    if np.isinf(numbers).any():
        raise InputError("y holds an infinite value. Use NaN for a row without a label.")
    return numbers


def as_weights(given: Any, rows: int) -> np.ndarray:
    if given is None:
        return np.ones(rows)
    weights = _one_a_row(np.asarray(given), rows, "sample_weight")
    if weights.dtype.kind not in "biuf" or not (np.isfinite(weights) & (weights >= 0)).all():
        raise InputError("sample_weight must hold numbers from 0, and none that is negative.")
    return weights.astype(float)


def _one_a_row(values: np.ndarray, rows: int, name: str) -> np.ndarray:
    if values.shape not in ((rows,), (rows, 1)) and (values.shape, rows) != ((), 1):
        raise InputError(f"X has {rows:,} rows, and {name} has the shape {values.shape}.")
    return values.reshape(rows)
