"""A `WILDSDataset` as a source."""

import contextlib
import functools
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd

from ocljax.core.errors import InputError, unknown
from ocljax.data.dataset import Dataset
from ocljax.data.request import Request
from ocljax.data.sources.flat_settings import flat_settings
from ocljax.data.sources.indexed import Choosing, Examples, from_examples
from ocljax.data.sources.objects import with_content
from ocljax.data.split.arranging import Cutting


def from_wilds(dataset: Any) -> Callable[..., Dataset]:
    """A source for `data.source`, from a `WILDSDataset` or one of its subsets.

    Its metadata fields and `split` are the columns for `time`, `group` and `regression_set`.

    >>> poverty = wilds.get_dataset("poverty", root_dir="data")  # doctest: +SKIP
    >>> ocljax.run({"data": {"source": from_wilds(poverty), "time": "year"}})  # doctest: +SKIP

    Args:
        dataset: A WILDS data set with one target for each example.
    """

    @flat_settings
    def wilds_dataset(
        request: Request, /, *, content: str | None = None, choosing: Choosing, cutting: Cutting
    ) -> Dataset:
        examples = _examples(dataset)
        read = from_examples(request, examples, choosing, cutting)
        return with_content(read, examples.content, content)

    return wilds_dataset


@flat_settings
def wilds(
    request: Request, /, *, name: str, path: str, choosing: Choosing, cutting: Cutting
) -> Dataset:
    """Any data set of the wilds package, by `name`, from the root folder `path`."""
    # Importing the package would otherwise ask a server for its latest version.
    sys.modules.setdefault("outdated", None)  # type: ignore[arg-type]
    try:
        import wilds as package
    except ImportError:
        raise InputError("This source needs the wilds package: pip install wilds") from None
    if name not in package.supported_datasets:
        raise unknown("WILDS data set", name, package.supported_datasets)
    try:
        # The package writes numbers into columns of text, which pandas 3 would refuse.
        as_objects = pd.option_context("future.infer_string", False)
        with as_objects, _iso_times() if name == "fmow" else contextlib.nullcontext():
            dataset = package.get_dataset(name, root_dir=path, download=False)
    except FileNotFoundError:
        raise InputError(
            f"{path} does not hold WILDS's {name}. Download it there with "
            f"wilds.get_dataset('{name}', root_dir=..., download=True)."
        ) from None
    examples = replace(_examples(dataset), folder=Path(dataset.data_dir))
    return from_examples(request, examples, choosing, cutting)


def _iso_times() -> contextlib.AbstractContextManager[Any]:
    """Make pandas parse times as ISO 8601, since only some of FMoW's have fractional seconds."""
    parse = functools.partial(pd.to_datetime, format="ISO8601")
    return mock.patch.object(pd, "to_datetime", parse)


def _examples(dataset: Any) -> Examples:
    if dataset.y_size != 1 or isinstance(dataset.y_array, list):
        raise InputError(
            f"{dataset.dataset_name} has several targets for each example, and ocljax learns one. "
            "Subclass it with a y_array of one column."
        )
    names = dataset.metadata_map or {}
    columns = {}
    fields = zip(dataset.metadata_fields, np.asarray(dataset.metadata_array).T, strict=True)
    for field, values in fields:
        # Entries of `metadata_map` may be padded with spaces, or not be strings.
        spelled = np.array([str(name).strip() for name in names.get(field, ())])
        columns[field] = spelled[values.astype(int)] if len(spelled) else values
    split_names = {number: name for name, number in dataset.split_dict.items()}
    splits = np.asarray(dataset.split_array).tolist()
    columns["split"] = [split_names.get(number, "") for number in splits]
    classes = None
    if dataset.n_classes is not None:
        named = len(names.get("y", ())) == dataset.n_classes
        classes = tuple(
            str(name).strip() for name in (names["y"] if named else range(dataset.n_classes))
        )
    y = np.asarray(dataset.y_array, float).ravel()
    # A subset has no `get_input` of its own, and indexing applies its transform.
    return Examples(dataset.dataset_name, lambda index: dataset[index][0], y, classes, columns)
