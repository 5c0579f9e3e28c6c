"""Whether a config's model, method, loss and metric can serve its data."""

import inspect

from ocljax.config.losses import LOSSES
from ocljax.config.metrics import metric_for
from ocljax.config.schema import Config
from ocljax.core.errors import InputError
from ocljax.core.losses import weights_by_number
from ocljax.core.task import Task
from ocljax.data.dataset import Inputs

_MODELS_FOR = {
    "table": "tabular, mlp or linear",
    "text": "transformer or distilbert",
    "image": "resnet18 or vit",
}


def check_suits(config: Config, inputs: Inputs, classes: tuple[str, ...] | None) -> None:
    model, method, task = (
        config.model,
        config.method,
        Task(None if classes is None else len(classes)),
    )
    if inputs not in model.entry.inputs:
        raise InputError(
            f"The model {model.name} takes {model.entry.inputs[0]} inputs, and this data has "
            f"{inputs} inputs. Set model.name to {_MODELS_FOR[inputs]}."
        )
    if method.entry.needs_images and (inputs != "image" or model.get("freeze")):
        has = "a frozen model's features" if model.get("freeze") else f"{inputs} inputs"
        raise InputError(
            f"{method.name} is FixMatch, which augments images, and this run has {has}. Use "
            f"{method.name[:-3]}-pl, which pseudo-labels without augmenting."
        )
    if method.entry.needs_images and (
        config.data.get("features") or config.data.get("categorical")
    ):
        raise InputError(
            f"{method.name} is FixMatch, which augments images alone, and these have columns "
            f"beside them. Use {method.name[:-3]}-pl, or remove data.features and data.categorical."
        )
    metric_for(config.metric, task)
    weights_by_number(config.class_weight, classes)
    if config.interval and not task.is_regression:
        raise InputError(
            "interval needs a target that is a number, and this one has classes. Remove it and "
            "read the classes' probabilities, or set data.task to regression."
        )
    function = config.data.get("weight") and config.metric and config.metric.function
    if function and "sample_weight" not in inspect.signature(function).parameters:
        raise InputError(
            f"data.weight cannot reach the metric {config.metric}. Give it a parameter named "
            "sample_weight, or remove data.weight."
        )
    kind = "regression" if task.is_regression else "classification"
    if config.loss and config.loss.entry.task not in (None, kind):
        suited = ", ".join(name for name, loss in LOSSES.items() if loss.task == kind)
        raise InputError(f"A {kind} has no {config.loss.name} loss. Set loss to one of: {suited}.")
