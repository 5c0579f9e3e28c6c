"""The class-incremental scenario: any source's rows, one group of classes after another."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from ocljax.core.errors import InputError, unknown
from ocljax.data.dataset import Dataset
from ocljax.data.request import Request
from ocljax.streams.split import Split

_TASKS = 5


class TaskRequest(Request):
    """Asks a source for a training set and a test set, in any order."""


@dataclass(frozen=True)
class Scenario:
    """The settings that every source gains. See docs/class-incremental.md."""

    scenario: Literal["class-incremental"] | None = None
    tasks: Annotated[int, Field(ge=2)] | None = None
    classes: list[str | int | float] | None = None


def with_scenario(source: Callable[..., Dataset]) -> Callable[..., Dataset]:
    signature = inspect.signature(source, eval_str=True)
    if {"scenario", "tasks"} & signature.parameters.keys():  # A user's, with its own meanings.
        return source
    added = {
        name: parameter.replace(kind=parameter.KEYWORD_ONLY)
        for name, parameter in inspect.signature(Scenario).parameters.items()
        if name not in signature.parameters
    }

    @functools.wraps(source)
    def in_scenario(request: Request, /, **settings: Any) -> Dataset:
        ours = {name: settings.pop(name, None) for name in added}
        if not ours["scenario"]:
            for name in (name for name, value in ours.items() if value):
                raise InputError(
                    f"data.{name} needs data.scenario=class-incremental. Set that too."
                )
            return source(request, **settings)
        dataset = source(TaskRequest(**vars(request)), **settings)
        if dataset.classes is None:
            raise InputError(
                "A class-incremental scenario needs classes, and this is a regression. Set "
                "data.task=classification, or remove data.scenario."
            )
        # A source that takes `classes` itself has numbered them in that order.
        listed = ours.get("classes") or (settings.get("classes") and dataset.classes)
        return _by_task(dataset, ours["tasks"] or _TASKS, listed, settings.get("seed", 0))

    parameters = sorted([*signature.parameters.values(), *added.values()], key=lambda p: p.kind)
    in_scenario.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return in_scenario


def _by_task(dataset: Dataset, count: int, listed: Any, seed: int) -> Dataset:
    names, old, y = dataset.classes or (), dataset.split, dataset.y
    train = np.concatenate([*old.train, old.regression_train])
    test = np.concatenate([*old.heldout, old.regression_test])
    random = np.random.default_rng(seed)
    order = _numbers(listed, names) if listed else random.permutation(len(names))
    order = order[np.isin(order, y[train])]
    if count > len(order):
        raise InputError(
            f"data.tasks is {count}, but the rows hold only {len(order)} classes. Lower it."
        )
    tasks, none = np.array_split(order, count), train[:0]
    trains = [random.permutation(train[np.isin(y[train], task)]) for task in tasks]
    tests = [test[np.isin(y[test], task)] for task in tasks]
    for number in (number for number, ids in enumerate(tests, 1) if not len(ids)):
        raise InputError(
            f"Task {number} has no held-out row to be tested on. Raise data.holdout, or lower "
            "data.tasks."
        )
    unlabelled = np.isnan(y[np.concatenate([train, test])]).sum()
    notes = [f"{unlabelled:,} rows have no class, and so are in no task."] * bool(unlabelled)
    split = Split([none, *trains], [none, *tests], none, none, tasks=tasks)
    resolved = dataset.resolved | {"tasks": count}
    return replace(
        dataset,
        split=split,
        warmup=0,
        times=None,
        moments=None,
        resolved=resolved,
        notes=(*dataset.notes, *notes),
    )


def _numbers(listed: Any, names: tuple[str, ...]) -> np.ndarray:
    listed = list(map(str, listed))
    for name in (name for name in listed if name not in names):
        raise unknown("class in data.classes", name, names)
    if sorted(listed) != sorted(names):
        raise InputError(f"data.classes should list each of the {len(names)} classes once.")
    return np.array([names.index(name) for name in listed])
