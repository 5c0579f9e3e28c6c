"""Scenarios: any source's rows as one task after another, by their classes or by their groups."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from ocljax.core.errors import InputError, unknown
from ocljax.core.settings import Seed
from ocljax.data.dataset import Dataset
from ocljax.data.request import DomainRequest, Request, TaskRequest
from ocljax.streams.split import Split

_TASKS = 5


@dataclass(frozen=True)
class Scenario:
    """The settings that every source gains. See docs/class-incremental.md."""

    scenario: Literal["class-incremental", "domain-incremental"] | None = None
    tasks: Annotated[int, Field(ge=2)] | None = None
    classes: list[str | int | float] | None = None
    seed: Seed | None = None


def with_scenario(source: Callable[..., Dataset]) -> Callable[..., Dataset]:
    signature = inspect.signature(source, eval_str=True)
    # A user's source may have settings of these names, with meanings of its own.
    if {"scenario", "tasks"} & signature.parameters.keys():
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
        by_group = ours["scenario"] == "domain-incremental"
        dataset = source((DomainRequest if by_group else TaskRequest)(**vars(request)), **settings)
        if dataset.classes is None:
            raise InputError(
                f"A {ours['scenario']} scenario needs classes, and this is a regression. Set "
                "data.task=classification, or remove data.scenario."
            )
        random = np.random.default_rng((settings | ours).get("seed") or 0)
        if by_group:
            return _by_group(dataset, ours["tasks"], random)
        # A source with its own `classes` setting has already numbered them in the listed order.
        listed = ours.get("classes") or (settings.get("classes") and dataset.classes)
        return _by_class(dataset, ours["tasks"] or _TASKS, listed, random)

    parameters = sorted([*signature.parameters.values(), *added.values()], key=lambda p: p.kind)
    in_scenario.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return in_scenario


def _by_class(dataset: Dataset, count: int, listed: Any, random: np.random.Generator) -> Dataset:
    names, old = dataset.classes or (), dataset.split
    order = _numbers(listed, names) if listed else random.permutation(len(names))
    order = order[np.isin(order, dataset.y[np.concatenate([*old.train, old.regression_train])])]
    if count > len(order):
        raise InputError(
            f"data.tasks is {count}, but the rows hold only {len(order)} classes. Lower it."
        )
    tasks = np.array_split(order, count)
    rows = [np.isin(dataset.y, task) for task in tasks]
    dataset = replace(dataset, resolved=dataset.resolved | {"tasks": count})
    return _in_tasks(dataset, rows, [[names[n] for n in task] for task in tasks], random)


def _by_group(dataset: Dataset, count: int | None, random: np.random.Generator) -> Dataset:
    if (groups := dataset.groups) is None or count:
        raise InputError(
            "A domain-incremental scenario has a task for each group. Name their column with "
            "data.group, and give no data.tasks."
        )
    rows = [(groups.of_row == n) & ~np.isnan(dataset.y) for n in range(len(groups.names))]
    return _in_tasks(dataset, rows, [[name] for name in groups.names], random)


def _in_tasks(
    dataset: Dataset, rows: list[np.ndarray], tasks: list[list[str]], random: np.random.Generator
) -> Dataset:
    """Split the data set into one period for each task.

    `rows` has a mask for each task, and `tasks` the names of its classes or of its group.
    """
    old = dataset.split
    train = np.concatenate([*old.train, old.regression_train])
    test = np.concatenate([*old.heldout, old.regression_test])
    trains = [random.permutation(train[mask[train]]) for mask in rows]
    tests, none = [test[mask[test]] for mask in rows], train[:0]
    for number in (number for number, ids in enumerate(tests, 1) if not len(ids)):
        raise InputError(
            f"Task {number} has no held-out row to be tested on. Raise data.holdout, or have "
            "fewer tasks."
        )
    unlabelled = np.isnan(dataset.y[np.concatenate([train, test])]).sum()
    notes = [f"{unlabelled:,} rows have no class, and so are in no task."] * bool(unlabelled)
    split = Split([none, *trains], [none, *tests], none, none, tasks=tasks)
    return replace(
        dataset, split=split, warmup=0, times=None, moments=None, notes=(*dataset.notes, *notes)
    )


def _numbers(listed: Any, names: tuple[str, ...]) -> np.ndarray:
    listed = list(map(str, listed))
    for name in (name for name in listed if name not in names):
        raise unknown("class in data.classes", name, names)
    if sorted(listed) != sorted(names):
        raise InputError(f"data.classes should list each of the {len(names)} classes once.")
    return np.array([names.index(name) for name in listed])
