"""A user's own table: numbers and categories, or a column of text."""

from typing import Any

import numpy as np

from ocljax.core.errors import InputError
from ocljax.core.settings import BelowOne, Seed, Size
from ocljax.data.cutting import cut_by_time
from ocljax.data.dataset import Dataset, Request, fingerprint_of
from ocljax.data.encoding.fitting import Roles, labelled
from ocljax.data.encoding.target import TaskName
from ocljax.data.files.conventions import Conventions, DateOrder, DecimalMark
from ocljax.data.files.matching import matching_rows
from ocljax.data.periods import Period, default_period, period_numbers


def table(
    request: Request,
    /,
    *,
    path: str,
    target: str,
    task: TaskName | None = None,
    classes: list[str | int | float] | None = None,
    time: str | None = None,
    period: Period | None = None,
    initial_periods: Size = 1,
    holdout: BelowOne | None = None,
    features: list[str] | None = None,
    categorical: list[str] | None = None,
    text: str | None = None,
    regression_set: dict[str, Any] | None = None,
    decimal: DecimalMark | None = None,
    date_order: DateOrder | None = None,
    encoding: str | None = None,
    missing: list[str | int | float] | None = None,
    seed: Seed = 0,
) -> Dataset:
    """Your own CSV, TSV, Parquet or JSON Lines: one file, a glob or a folder."""
    conventions = Conventions(
        decimal=decimal,
        date_order=date_order,
        encoding=encoding,
        missing=None if missing is None else tuple(map(str, missing)),
    )
    roles = Roles(
        target=target,
        task=task,
        classes=None if classes is None else list(map(str, classes)),
        time=time,
        features=features,
        categorical=categorical or [],
        text=text,
        conventions=conventions,
    )
    rows = labelled(roles.read(path), roles)
    count = len(rows.y)
    length = period or default_period(count)
    cut = cut_by_time(
        request,
        lambda: period_numbers(count, rows.times, length, initial_periods),
        rows.y,
        is_regression=rows.target.classes is None,
        protected=matching_rows(rows.frame, regression_set or {}, rows.conventions),
        holdout=holdout,
        seed=seed,
    )
    if regression_set and request.protocol == "pds" and not len(cut.split.regression_test):
        raise InputError("data.regression_set matches fewer than two rows of period 0. Widen it.")
    encoder, notes = rows.fit(cut.fitting_rows(count))
    x, encoder = encoder.x(rows.frame, request.tokenizer)
    return Dataset(
        x=x,
        y=rows.y,
        split=cut.split,
        classes=rows.target.classes,
        inputs=encoder.inputs.kind,
        fingerprint=fingerprint_of(x[np.arange(count)], rows.y),
        resolved={"task": rows.target.task, "period": length, "holdout": cut.holdout},
        warmup=cut.warmup,
        notes=tuple(notes),
    )
