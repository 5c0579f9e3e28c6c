"""A config's `metric`: a name, a `Metric`, or a function as scikit-learn writes them."""

import dataclasses
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from ocljax.config.python_content import python_content
from ocljax.config.user_code import load_factory, name_of
from ocljax.core.errors import InputError, unknown
from ocljax.core.metrics import METRICS, Metric
from ocljax.core.task import Task
from ocljax.data.given import described

_OF_PROBABILITIES = ("y_score", "y_prob", "y_proba", "probabilities", "proba", "probs", "scores")


@dataclasses.dataclass(frozen=True)
class OwnMetric(Metric):
    """A user's metric.

    Attributes:
        source: How a config names it.
        is_declared: Whether the user has said which way is better.
        content: A fingerprint of its code, and of everything that the code refers to.
        answers: Its scores on synthetic rows, which reveal a change in a file that it reads.
    """

    source: str = ""
    is_declared: bool = True
    content: str = ""
    answers: str = ""


def read_metric(raw: Any) -> Metric | None:
    if raw is None or (isinstance(raw, str) and raw in METRICS):
        return None if raw is None else METRICS[raw]
    if isinstance(raw, str) and ":" not in raw:
        raise unknown("metric", raw, METRICS)
    found = load_factory(raw) if isinstance(raw, str) else raw
    if not callable(found):
        raise InputError(
            f"metric is {described(raw)}, but it should be a name, a function or an ocljax.Metric."
        )
    given = found if isinstance(found, Metric) else Metric(found, needs=_needs(found))
    source = raw if isinstance(raw, str) else name_of(given.function)
    # Rename it if it would collide with a bundled metric's key in a result.
    name = f"own_{given}" if str(given) in METRICS else str(given)
    fields: dict[str, Any] = {f.name: getattr(given, f.name) for f in dataclasses.fields(Metric)}
    fields["name"] = name
    content = python_content(given.function, given.needs, given.higher_is_better)
    return OwnMetric(**fields, source=source, is_declared=given is found, content=content)


def _needs(function: Callable[..., Any]) -> Any:
    second = list(inspect.signature(function).parameters)[1:2]
    return "probabilities" if second and second[0] in _OF_PROBABILITIES else "predictions"


def written(metric: Metric | None) -> str | None:
    return (
        metric.source if isinstance(metric, OwnMetric) else None if metric is None else metric.name
    )


def metric_for(metric: Metric | None, task: Task) -> Metric:
    """The task's default, or `metric` once it is known to suit the task."""
    suited = [name for name, known in METRICS.items() if known.suits(task.is_regression)]
    if metric is None:
        return METRICS[suited[0]]
    if not metric.suits(task.is_regression):
        kind = "regression" if task.is_regression else "classification"
        raise InputError(f"A {kind} has no {metric}. Set metric to one of: {', '.join(suited)}.")
    return _tried(metric, task) if isinstance(metric, OwnMetric) else metric


def _tried(metric: OwnMetric, task: Task) -> OwnMetric:
    """Try the metric on good and poor synthetic predictions, and infer which way is better."""
    random, rows = np.random.default_rng(0), max(200, 4 * task.outputs)
    actual: Any = np.arange(rows) % task.outputs
    if task.is_regression:
        actual = np.exp(random.normal(2, 2, rows))
    answers = []
    for noise in (0.01, 0.5, 3):
        if task.is_regression:
            predicted = actual * np.exp(random.normal(0, noise, rows))
        else:
            odds = np.exp(
                4 * (np.eye(task.outputs)[actual] + random.normal(0, noise, (rows, task.outputs)))
            )
            predicted = (
                odds / odds.sum(1, keepdims=True) if metric.needs_probabilities else odds.argmax(1)
            )
            predicted = predicted[:, 1] if predicted.shape[1:] == (2,) else predicted
        try:
            with warnings.catch_warnings(action="ignore"):
                answers.append(metric(actual, predicted))
        except (TypeError, ValueError, IndexError) as error:
            raise InputError(
                f"The metric {metric} should take (actual, {metric.needs}) of this task and give "
                f"one number, but on made-up rows it failed: {str(error)[:300]}"
            ) from None
    if not metric.is_declared:
        if not abs(answers[0] - answers[-1]) > 0:
            raise InputError(
                f"The metric {metric} scores good and poor predictions alike, so say which way is "
                "better: give ocljax.Metric(function, higher_is_better=...)."
            )
        metric = dataclasses.replace(metric, higher_is_better=answers[0] > answers[-1])
    return dataclasses.replace(metric, answers=" ".join(f"{answer:.9g}" for answer in answers))
