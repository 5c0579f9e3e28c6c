"""The defaults of `model: tabular` that follow from the protocol, the data and the metric."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ocljax.config.choices import Choice
from ocljax.config.losses import read_loss
from ocljax.config.metrics import metric_for
from ocljax.core.errors import InputError
from ocljax.core.task import Task
from ocljax.data.dataset import Tabular

if TYPE_CHECKING:
    from ocljax.config.schema import Config
    from ocljax.data.encode.encoder import Encoder

TRY_TABULAR = "The model is mlp, the default. On a table, model=tabular is usually more accurate."

_METHOD = {"name": "er-history", "epochs": 6, "max_steps": 40, "recency": True, "cover": "1/3"}
# The initial model sees few rows many times, and so needs more decay than the updates.
_BY_PERIOD = {"weight_decay": 0.1}
# A stream has no end for a schedule to aim at.
_IN_REAL_TIME = _BY_PERIOD | {"schedule": "constant", "lr": 2e-3}
_LOSSES: dict[str, Any] = {
    "mae": {"name": "huber", "delta": 0.1},
    "rmse": "squared",
    "r2": "squared",
}
_EQUAL_CLASSES = ("balanced_accuracy", "macro_f1")


def is_tabular(model: Choice) -> bool:
    return model.name == "tabular"


def tabular_request(model: Choice) -> Tabular | None:
    return Tabular(model["calendar"]) if is_tabular(model) else None


def default_method(model: Choice, protocol: Choice) -> Mapping[str, Any]:
    if is_tabular(model) and protocol.entry.by_period:
        return _METHOD
    return {"name": protocol.entry.default_method}


def optimizer_changes(model: Choice, protocol: Choice) -> Mapping[str, Any]:
    """How the stream's optimiser differs from the initial model's."""
    if not is_tabular(model):
        return {}
    return _BY_PERIOD if protocol.entry.by_period else _IN_REAL_TIME


def completed(config: "Config", task: Task, encoder: "Encoder | None") -> "Config":
    """With what was left to the data filled in. Doing so again changes nothing."""
    model, width = config.model, encoder.beside.width if encoder and encoder.beside else 0
    if not is_tabular(model):
        is_set = model.values.get("table_width", width) == width
        return config if is_set else dataclasses.replace(config, model=model.but(table_width=width))
    metric, loss, weights = str(metric_for(config.metric, task)), config.loss, config.class_weight
    if encoder and encoder.code_counts is not None:
        model = model.but(categories=encoder.code_counts)
    elif model["categories"]:
        raise InputError(
            "model.categories is found from a table's columns, and this data is arrays of "
            "numbers. Remove it, or give a data frame and list its data.categorical."
        )
    if model["threshold"] == "auto":
        model = model.but(threshold=metric if metric in _EQUAL_CLASSES else None)
    if task.is_regression:
        loss = loss or read_loss(_LOSSES.get(metric, "huber"))
        if model["threshold"]:
            raise InputError("model.threshold needs classes, and this is a regression. Remove it.")
    elif metric in _EQUAL_CLASSES:
        weights = weights or "balanced"
    return dataclasses.replace(config, model=model, loss=loss, class_weight=weights)
