"""The class that `average_precision` scores."""

import dataclasses
import re

import numpy as np

from ocljax.config.metrics import metric_for
from ocljax.config.schema import Config
from ocljax.core.errors import InputError, unknown
from ocljax.core.metrics import Metric, Ranking
from ocljax.data.dataset import Dataset

_YES = {"1", "true", "t", "yes", "y", "on", "positive", "pos"}
_NO = {"0", "-1", "false", "f", "no", "n", "off", "negative", "neg"}


def metric_on(config: Config, dataset: Dataset) -> tuple[Metric, tuple[str, ...]]:
    """The config's metric with its positive class set, and a note if the class was guessed."""
    metric, given = metric_for(config.metric, dataset.task), config.data.get("positive")
    if given is not None and dataset.classes is None:
        raise InputError("data.positive names a class, and this is a regression. Remove it.")
    classes, notes = dataset.classes or (), tuple[str, ...]()
    positive = None if given is None else _named(given, classes)
    if not isinstance(metric, Ranking) or metric.name != "average_precision":
        return metric, notes
    if positive is None and len(classes) == 2 and (positive := _by_names(classes)) is None:
        first = dataset.y[dataset.fitting_rows]
        positive = int((first == 1).sum() <= (first == 0).sum())
        notes = (
            f"average_precision scores '{classes[positive]}', the rarer class in the first rows. "
            "To score the other, set data.positive.",
        )
    return dataclasses.replace(metric, positive=positive), notes


def _named(given: str | int | float | bool, classes: tuple[str, ...]) -> int:
    if str(given) in classes:
        return classes.index(str(given))
    # YAML reads an unquoted yes or no as a truth value, and 1 as a number.
    spellings = (_YES if given else _NO) if isinstance(given, bool) else {_folded(str(given))}
    found = np.flatnonzero([_folded(name) in spellings for name in classes])
    if len(found) != 1:
        raise unknown("class in data.positive", given, classes)
    return int(found[0])


def _by_names(classes: tuple[str, ...]) -> int | None:
    """The index of the positive class, if the two names tell: yes and no, or spam and not spam."""
    names = list(map(_folded, classes))
    for number, (name, other) in enumerate((names, names[::-1])):
        if (name in _YES and other in _NO) or re.fullmatch(
            f"no[tn]?[-_ ]?{re.escape(name)}", other
        ):
            return number
    return None


def _folded(name: str) -> str:
    return re.sub(r"^\+|(?<=[0-9])\.0*$", "", name.strip().casefold())
