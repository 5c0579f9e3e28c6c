"""An indexable TensorFlow Datasets data set as a source. TensorFlow itself is not needed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ocljax.core.errors import InputError, unknown
from ocljax.data.dataset import Dataset
from ocljax.data.read.reading import natural_order
from ocljax.data.request import Request
from ocljax.data.sources.flat_settings import flat_settings
from ocljax.data.sources.indexed import Choosing, Examples, from_examples
from ocljax.data.sources.objects import with_content
from ocljax.data.split.arranging import Cutting


@dataclass(frozen=True)
class Keys:
    """The features that hold the input and the target: by default, the supervised keys."""

    input: str | None = None
    target: str | None = None


def from_tfds(source: Any) -> Callable[..., Dataset]:
    """A source for `data.source`, from one split of `tfds.data_source(...)`.

    Its scalar features are the columns for `time`, `group` and `regression_set`.

    >>> digits = tfds.data_source("mnist", split="train")  # doctest: +SKIP
    >>> ocljax.run({"data": {"source": from_tfds(digits), "period": 6000}})  # doctest: +SKIP

    Args:
        source: A TFDS data source, whose examples can be read by index.
    """

    @flat_settings
    def tfds_source(
        request: Request,
        /,
        *,
        content: str | None = None,
        keys: Keys,
        choosing: Choosing,
        cutting: Cutting,
    ) -> Dataset:
        dataset, examples = _dataset(request, source, keys, choosing, cutting)
        return with_content(dataset, examples.content, content)

    return tfds_source


@flat_settings
def tfds(
    request: Request,
    /,
    *,
    name: str,
    path: str | None = None,
    split: str = "train",
    keys: Keys,
    choosing: Choosing,
    cutting: Cutting,
) -> Dataset:
    """A TensorFlow Datasets data set, such as cifar10, prepared as ArrayRecord under `path`."""
    try:
        import tensorflow_datasets as package
    except ImportError:
        raise InputError(
            "This source needs the tfds extra: pip install tensorflow-datasets importlib-resources"
        ) from None
    root = Path(path or package.core.constants.DATA_DIR).expanduser()
    # Loading by name would look for the data set in Google's bucket, so go by the folder.
    folder = root.joinpath(*name.replace(":", "/").split("/"))
    infos = sorted(folder.glob("**/dataset_info.json"), key=natural_order)
    prepared = [info.parent for info in infos if any(info.parent.glob("*.array_record*"))]
    if not prepared:
        raise InputError(
            f"{root} holds no {name} in ArrayRecord form. Set data.path to the TFDS folder, or "
            f"prepare it, with TensorFlow installed: tfds.data_source('{name}', data_dir='{root}', "
            "builder_kwargs={'file_format': 'array_record'})."
        )
    if len({version.parent for version in prepared}) > 1:
        raise unknown("TFDS config", name, sorted({f"{name}/{p.parent.name}" for p in prepared}))
    builder = package.builder_from_directory(prepared[-1])
    try:
        source = builder.as_data_source(split=split)
    except (ValueError, KeyError, AssertionError):
        raise unknown("split", split, map(str, builder.info.splits)) from None
    return _dataset(request, source, keys, choosing, cutting, prepared[-1])[0]


def _dataset(
    request: Request,
    source: Any,
    keys: Keys,
    choosing: Choosing,
    cutting: Cutting,
    folder: Path | None = None,
) -> tuple[Dataset, Examples]:
    info = source.dataset_info
    supervised = info.supervised_keys or (None, None)
    given, target = str(keys.input or supervised[0]), str(keys.target or supervised[1])
    for setting, key in (("input", given), ("target", target)):
        if key not in info.features:
            raise unknown(f"feature for data.{setting}", key, info.features.keys())
    asked = [target, choosing.time, cutting.group, *(cutting.regression_set or ())]
    wanted = [name for name in dict.fromkeys(asked) if name and name in info.features]
    values: dict[str, list[Any]] = {name: [] for name in wanted}
    for index in range(len(source)):
        example = source[index]
        for name in wanted:
            values[name].append(example[name])
    columns = {name: _spelled(info.features[name], values[name]) for name in wanted}
    y, classes = np.asarray(values[target]), getattr(info.features[target], "names", None)
    if y.ndim != 1 or y.dtype.kind not in "biuf":
        raise InputError(f"'{target}' is neither a class nor one number. Set data.target.")
    if classes is not None:
        y = np.where(y < 0, np.nan, y)  # TFDS gives unlabelled examples the class -1.
    examples = Examples(
        info.name,
        lambda index: source[index][given],
        y,
        classes and tuple(classes),
        columns,
        folder,
    )
    dataset = from_examples(request, examples, choosing, cutting)

    def column(name: str) -> np.ndarray:
        if name not in info.features:
            raise unknown("column", name, info.features.keys())
        rows = range(len(dataset.y)) if dataset.input_rows is None else dataset.input_rows
        cells = _spelled(info.features[name], [source[int(row)][name] for row in rows])
        return np.array(list(map(str, cells)), object)

    resolved = dataset.resolved | {"input": given, "target": target}
    return replace(dataset, resolved=resolved, column=column), examples


def _spelled(feature: Any, values: list[Any]) -> list[Any]:
    if names := getattr(feature, "names", None):
        return [names[value] if value >= 0 else "" for value in values]
    return [
        value.decode() if isinstance(value, bytes) else np.asarray(value).tolist()
        for value in values
    ]
