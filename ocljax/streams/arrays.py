"""Streams from NumPy arrays."""

from typing import Any

import jax
import numpy as np

from ocljax.core.errors import InputError
from ocljax.core.rows import PADDING, PyTree
from ocljax.core.settings import BelowOne, Seed, Size, checked
from ocljax.core.store import Store
from ocljax.core.stream import Extent, Parts, Stream
from ocljax.core.task import Task
from ocljax.streams.split import Split, split_rows


@checked
def make_stream(
    x: Any,
    y: Any,
    period: Any,
    *,
    classes: Size | None,
    holdout: BelowOne = 0.2,
    regression_set: Any = None,
    seed: Seed = 0,
) -> Stream:
    """A stream on the device, from rows in time order.

    >>> x, y = np.zeros((100, 3)), np.arange(100) % 2
    >>> make_stream(x, y, period=np.arange(100) // 25, classes=2).periods
    3

    Args:
        x: An array, or a dict of arrays, rows first. It is used as it is: scale it beforehand.
        y: Class numbers from 0, or regression targets. NaN marks a row without a target.
        period: Each row's period number. Period 0 trains the initial model, and may be empty.
        classes: The number of classes, or None for a regression.
        holdout: The share of each period that is held out.
        regression_set: A mask of rows. Those in period 0 become the regression set, half for
            training and half for testing.
        seed: Chooses the held-out rows and the halves.
    """
    x = jax.tree.map(np.asarray, x, is_leaf=lambda node: isinstance(node, list))
    period = np.asarray(period)
    try:
        y = np.asarray(y, float)
    except (TypeError, ValueError):
        raise InputError("y must hold numbers: class numbers from 0, or targets.") from None
    protected = np.zeros(y.shape, bool) if regression_set is None else np.asarray(regression_set)
    _check_arrays(x, y, period, protected, classes)
    split = split_rows(period, ~np.isnan(y), protected, holdout, seed)
    x = jax.tree.map(lambda leaf: leaf.astype(np.float32) if leaf.dtype == float else leaf, x)
    return jax.device_put(assemble(x, y, split, Task(classes)))


def _check_arrays(
    x: PyTree, y: np.ndarray, period: np.ndarray, protected: np.ndarray, classes: int | None
) -> None:
    shapes = [leaf.shape[:1] for leaf in jax.tree.leaves(x)]
    if len({*shapes, y.shape, period.shape, protected.shape}) != 1:
        raise InputError(
            "x, y, period and regression_set must each have one entry a row, but their shapes "
            f"are {jax.tree.map(np.shape, x)}, {y.shape}, {period.shape} and {protected.shape}."
        )
    if not np.issubdtype(period.dtype, np.integer) or (period < 0).any():
        raise InputError("period must hold whole numbers from 0.")
    if protected.dtype != bool:
        raise InputError("regression_set must be a boolean mask, with one entry a row.")
    if not all(
        leaf.dtype.kind in "biuf" and np.isfinite(leaf).all() for leaf in jax.tree.leaves(x)
    ):
        raise InputError("x must hold finite numbers. Encode text and fill missing values first.")
    targets = y[~np.isnan(y)]
    if np.isinf(targets).any():
        raise InputError("y holds an infinite value. Use NaN for a row without a target.")
    if classes is not None and not np.isin(targets, np.arange(classes)).all():
        raise InputError(f"With classes={classes}, y must hold whole numbers 0 to {classes - 1}.")


def assemble(
    x: PyTree, y: np.ndarray, split: Split, task: Task, scaling: tuple[float, float] | None = None
) -> Stream:
    """A stream of host arrays. A regression's target is standardised, by default on period 0."""
    known = ~np.isnan(y)
    mean, scale = scaling or scaling_of(y[split.initial], task)
    targets = np.where(known, (y - mean) / scale, 0)
    return Stream(
        store=Store(x, targets.astype(np.float32 if task.is_regression else np.int32), known),
        train=_parts(split.train),
        heldout=_parts(split.heldout),
        regression=_parts([split.regression_train, split.regression_test]),
        spare=None if split.spare is None else _parts(split.spare),
        late=None if split.late is None else _parts(split.late),
        initial_classes=np.isin(np.arange(task.outputs), y[split.initial]) | task.is_regression,
        target_mean=np.asarray(mean, np.float32),
        target_scale=np.asarray(scale, np.float32),
        task=task,
        extent=Extent(
            initial=len(split.initial),
            later=sum(map(len, split.train[1:])),
            longest_period=max(map(len, split.train[1:])),
            longest_heldout=max(map(len, split.heldout)),
            regression_test=len(split.regression_test),
        ),
    )


def scaling_of(y: np.ndarray, task: Task) -> tuple[float, float]:
    """The target's offset and scale, from period 0's `y`. Counts are only divided by their mean."""
    if not (task.is_regression and len(y)):
        return 0.0, 1.0
    return (0.0, float(y.mean()) or 1.0) if task.in_logs else mean_and_scale(y)


def mean_and_scale(values: np.ndarray) -> tuple[float, float]:
    """The mean and scale that standardise `values`. A constant's scale is max(1, |value|)."""
    mean = float(values.mean())
    if is_constant(values):
        return float(values[0]), max(1.0, abs(mean))
    return mean, float(values.std())


def is_constant(values: np.ndarray) -> bool:
    """Whether `values` differ by no more than round-off, as 0.3 and 0.1 + 0.2 do."""
    size = 1.0 if (values == 0).any() else np.abs(values).max()
    return bool(np.ptp(values) <= 1e-13 * size)


def _parts(lists: list[np.ndarray]) -> Parts:
    # The trailing padding keeps the array from being empty, which a gather refuses.
    ids = np.concatenate([*lists, [PADDING]]).astype(np.int32)
    offsets = np.cumsum([0, *map(len, lists)]).astype(np.int32)
    return Parts(ids, offsets)
