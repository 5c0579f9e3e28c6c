"""The defaults that come with a model. Those of `tabular` follow from the data and the metric."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ocljax.config.choices import Choice
from ocljax.config.losses import read_loss
from ocljax.core.errors import InputError
from ocljax.core.method import Method
from ocljax.core.task import Task
from ocljax.data.request import Tabular
from ocljax.methods.threshold import with_threshold

if TYPE_CHECKING:
    from ocljax.data.encode.encoder import Encoder

TRY_TABULAR = "The model is mlp, the default. On a table, model=tabular is usually more accurate."

_METHOD = {"name": "er-history", "epochs": 6, "max_steps": 40, "recency": True}
_METHOD |= {"cover": "1/3", "pace": 2}
# The initial model sees few rows many times, and so needs more decay than the updates. A fresh Adam
# takes full steps at once, so without a warm-up a small period would move the model too far.
_BY_PERIOD = {"weight_decay": 0.1, "warmup": 40}
# A stream has no end for a schedule to aim at, and momentum would lag behind its drift.
_IN_REAL_TIME = {"weight_decay": 0.01, "schedule": "constant", "lr": 2e-3, "b1": 0.2}
_LOSSES: dict[str, Any] = {
    "mae": {"name": "huber", "delta": 0.01},
    "rmse": "squared",
    "r2": "squared",
}
_EQUAL_CLASSES = ("balanced_accuracy", "macro_f1")


@dataclass(frozen=True)
class Recipe:
    """A model's defaults for initial training, which also set a run's optimiser and batch size."""

    epochs: int
    batch_size: int
    optimizer: Mapping[str, Any]

    def method(self, protocol: Choice) -> Mapping[str, Any]:
        return {"name": protocol.entry.default_method}

    def stream_optimizer(self, protocol: Choice) -> Mapping[str, Any]:
        return self.optimizer

    def encoding(self, model: Choice) -> Tabular | None:
        """The encoding that the model needs for a table's rows, or None for plain numbers."""
        return None

    def from_data(
        self, model: Choice, metric: str, task: Task, encoder: "Encoder | None"
    ) -> tuple[Choice, dict[str, Any]]:
        """The model with its data-dependent settings filled in, and defaults for other sections."""
        width = encoder.beside.width if encoder and encoder.beside else 0
        is_set = model.values.get("table_width", width) == width
        return model if is_set else model.but(table_width=width), {}

    def serving(self, model: Choice, method: Method) -> Method:
        """Wrap the method in any post-processing of predictions, such as a tuned threshold."""
        return method


class TabularRecipe(Recipe):
    def method(self, protocol: Choice) -> Mapping[str, Any]:
        return _METHOD if protocol.entry.by_period else super().method(protocol)

    def stream_optimizer(self, protocol: Choice) -> Mapping[str, Any]:
        return {**self.optimizer, **(_BY_PERIOD if protocol.entry.by_period else _IN_REAL_TIME)}

    def encoding(self, model: Choice) -> Tabular | None:
        return Tabular(model["calendar"])

    def from_data(
        self, model: Choice, metric: str, task: Task, encoder: "Encoder | None"
    ) -> tuple[Choice, dict[str, Any]]:
        if encoder and encoder.code_counts is not None:
            model = model.but(categories=encoder.code_counts)
        elif model["categories"]:
            raise InputError(
                "model.categories is found from a table's columns, and this data is arrays of "
                "numbers. Remove it, or give a data frame and list its data.categorical."
            )
        if model["threshold"] == "auto":
            model = model.but(threshold=metric if metric in _EQUAL_CLASSES else None)
        if not task.is_regression:
            return model, {"class_weight": "balanced"} if metric in _EQUAL_CLASSES else {}
        if model["threshold"]:
            raise InputError("model.threshold needs classes, and this is a regression. Remove it.")
        return model, {"loss": read_loss(_LOSSES.get(metric, "huber"))}

    def serving(self, model: Choice, method: Method) -> Method:
        from ocljax.models.table.tabular import shifted  # Imported late, since it loads Flax.

        # A method with its own way to predict does not read the output layer.
        is_trained = method.steps > 0 and not method.predict
        aim = model["threshold"]
        return with_threshold(method, aim, shifted) if aim and is_trained else method
