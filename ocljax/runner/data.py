"""A config's data: read once, padded to round sizes, and put on the devices when it is needed."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ocljax.config.choices import Choice
from ocljax.config.models import framing_for, tokenizer_for
from ocljax.config.schema import Compute, Config
from ocljax.config.suitability import check_suits
from ocljax.core.errors import InputError
from ocljax.core.host_rows import Streamed
from ocljax.core.rows import PADDING, ceil_div
from ocljax.core.stream import Extent, Length, Parts, Stream
from ocljax.data.dataset import Dataset
from ocljax.data.delays import read_delays
from ocljax.data.request import Request, Tabular
from ocljax.runner.features import cached_features, feature_width
from ocljax.runner.layout import Layout, device_bytes
from ocljax.storage.cache import fingerprint_of
from ocljax.streams.arrays import assemble, scaling_of
from ocljax.streams.split import Split

_RESIDENT_SHARE = 0.4
_RESIDENT_FILE_BYTES = 2**30
_SPARE_BYTES = 2**26
_MOST_SLICES = 10_000
_NEARLY_ALL = 0.9
_FEWEST, _CHEAP = 1024, 2**16


def bucket(count: int, bytes_each: int = 16) -> int:
    """Round `count` up to a power of two, so that data of similar sizes share a program.

    Where that could waste much memory, round up to a multiple of a sixteenth of that power.
    """
    power = 1 << max(count - 1, 0).bit_length()
    if max(power, _FEWEST) // 2 * bytes_each <= _SPARE_BYTES:
        return max(power, _FEWEST)
    step = max(power // 16, 1)
    return ceil_div(count, step) * step


class RunData:
    """A data set as one run sees it.

    Attributes:
        frozen: The frozen backbone whose features replace the inputs, if there is one.
        delays: How late each row's label is, in stream batches or in periods.
        taught: The training targets, if they differ from the data's own (outliers are clipped).
    """

    def __init__(
        self,
        dataset: Dataset,
        frozen: Choice | None = None,
        delays: np.ndarray | None = None,
        taught: np.ndarray | None = None,
    ) -> None:
        self.dataset, self.frozen, self.delays, self.taught = dataset, frozen, delays, taught
        self._inputs: dict[tuple[Any, ...], Any] = {}
        self._columns: dict[str, Any] = {}

    def but(self, **changes: Any) -> "RunData":
        own = {name: getattr(self, name) for name in ("dataset", "frozen", "delays", "taught")}
        other = RunData(**own | changes)
        other._columns = self._columns
        other._inputs = self._inputs if other.dataset.x is self.dataset.x else {}
        return other

    @property
    def y(self) -> np.ndarray:
        """The targets that are trained on."""
        return self.dataset.y if self.taught is None else self.taught

    @functools.cached_property
    def written(self) -> np.ndarray | None:
        """The original targets on the stream's scale, for scoring. None unless `taught` is set."""
        if self.taught is None:
            return None
        scaled = (self.dataset.y - self.host.target_mean) / self.host.target_scale
        return np.nan_to_num(scaled.astype(np.float32))

    @functools.cached_property
    def may_have_wild_targets(self) -> bool:
        """Whether any target could be clipped as an outlier, in any order of arrival.

        It is enough to try the smallest and the largest target as the first label to arrive.
        """
        y, first, encoder = self.y, self.dataset.split.initial, self.dataset.encoder
        if not (encoder and encoder.target.is_bounded and len(first)):
            return False
        from ocljax.data.encode.wild import bounded_targets

        ends = (np.array([end]) for end in (np.nanargmin(y), np.nanargmax(y)))
        return any(np.nansum(abs(bounded_targets(y, first, end) - y)) for end in ends)

    def training_on(self, ids: np.ndarray) -> "RunData":
        """The same rows on the same devices, with `ids` as period 0 and nothing after it."""
        none = ids[:0]
        split = Split([ids, none], [none, none], none, none)
        other = self.but(dataset=dataclasses.replace(self.dataset, split=split), delays=None)
        trained = assemble(self.inputs, self.y, split, self.dataset.task)
        kept = {name: getattr(self.host, name) for name in ("store", "target_mean", "target_scale")}
        other.host = dataclasses.replace(trained, **kept)
        return other

    def column(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """An input column's distinct values, and each row's index into them."""
        if self.dataset.column is None:
            raise InputError(f"slices names '{name}', but this data source has no named columns.")
        if name not in self._columns:
            self._columns[name] = np.unique(self.dataset.column(name), return_inverse=True)
        if (count := len(self._columns[name][0])) > _MOST_SLICES:
            raise InputError(
                f"slices names '{name}', which has {count:,} values, and the limit is "
                f"{_MOST_SLICES:,}. Use save: [predictions], and group those yourself."
            )
        return self._columns[name]

    @property
    def is_dense(self) -> bool:
        """Whether rows are short vectors, for which models are small."""
        return self.dataset.inputs == "table" or self.frozen is not None

    @functools.cached_property
    def imbalance(self) -> str | None:
        """A warning that accuracy will mislead, if nearly all labels are of one class."""
        y, classes = self.dataset.y, self.dataset.classes
        if not classes or len(classes) < 2:
            return None
        counts = np.bincount(y[~np.isnan(y)].astype(int), minlength=1)
        if counts.max() <= _NEARLY_ALL * counts.sum():
            return None
        return (
            f"{counts.max() / counts.sum():.1%} of the labels are '{classes[counts.argmax()]}', so "
            "always answering that has as high an accuracy. If the other classes matter, set "
            "metric to balanced_accuracy or macro_f1."
        )

    @functools.cached_property
    def identity(self) -> str:
        """A fingerprint of the rows, their split, their label delays and the training targets."""
        split = self.dataset.split
        parts = (*split.train, *split.heldout, split.regression_train, split.regression_test)
        parts += () if self.delays is None else (np.asarray(self.host.delays),)
        parts += tuple(split.late or ())
        rows: list[Any] = [self.dataset.fingerprint, *(ids.astype(np.int32) for ids in parts)]
        return fingerprint_of(*rows, *([] if self.taught is None else [self.taught]))

    @functools.cached_property
    def content(self) -> str:
        """`identity`, plus what else a result depends on, such as class names and times."""
        data = self.dataset
        times = "" if data.times is None else data.times.astype("M8[us]").view(np.int64)
        places = "" if data.input_rows is None else data.input_rows.astype(np.int64)
        return fingerprint_of(
            self.identity, data.content, str([data.classes, data.labels]), times, places
        )

    def column_content(self, name: str) -> str:
        if (key := f"content of {name}") not in self._columns:
            values, places = self.column(name)
            self._columns[key] = fingerprint_of(str(values.tolist()), places.astype(np.int32))
        return self._columns[key]

    @functools.cached_property
    def inputs(self) -> jax.ShapeDtypeStruct:
        x = self.dataset.x
        if self.frozen:
            return jax.ShapeDtypeStruct((x.shape[0], feature_width(self.frozen, x)), np.float32)
        return jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype))

    @functools.cached_property
    def host(self) -> Stream:
        """The stream in NumPy, with a shape in place of the inputs and float64 target scaling."""
        data = self.dataset
        first, weight = data.split.initial, None
        if data.weights is not None:
            from ocljax.data.encode.weights import relative  # Imported late, since it loads Arrow.

            first, weight = (
                first[data.weights[first] > 0],
                relative(data.weights, data.fitting_rows),
            )
        scaling = data.scaling or scaling_of(self.y[first], data.task)
        stream = assemble(self.inputs, self.y, data.split, data.task, scaling)
        stream = dataclasses.replace(stream, store=dataclasses.replace(stream.store, weight=weight))
        if self.delays is not None:
            stream = stream.delayed(self.delays)
        mean, scale = (np.array([value]) for value in scaling)
        return dataclasses.replace(stream, target_mean=mean, target_scale=scale)

    @functools.cached_property
    def padded(self) -> Stream:
        """`host` padded to round sizes, so that a slightly longer file needs no new program."""
        stream, count = self.host, len(self.dataset.y)
        rows, periods = bucket(count), bucket(stream.train.count)

        def room(size: int) -> int:
            return max(bucket(size), min(rows, _CHEAP))

        def parts(old: Parts, ids: int, count: int) -> Parts:
            offsets = _extended(old.offsets, count + 1, old.offsets[-1])
            return Parts(_extended(old.ids, ids + 1, PADDING), offsets)

        shape = (bucket(count, self.input_bytes // max(count, 1)), *self.inputs.shape[1:])
        x = jax.ShapeDtypeStruct(shape, self.inputs.dtype)
        labels = dataclasses.replace(stream.store, x=None)
        return dataclasses.replace(
            stream,
            store=dataclasses.replace(jax.tree.map(lambda a: _extended(a, rows), labels), x=x),
            train=parts(stream.train, max(rows, bucket(len(stream.train.ids) - 1)), periods),
            # The program needs no held-out rows, since the host names the rows to score.
            heldout=Parts(np.full(1, PADDING, np.int32), np.zeros(1, np.int32)),
            regression=parts(stream.regression, room(len(stream.regression.ids)), 2),
            spare=stream.spare and parts(stream.spare, room(len(stream.spare.ids)), periods),
            late=stream.late and parts(stream.late, rows, periods),
            target_mean=np.float32(0),
            target_scale=np.float32(1),
            extent=Extent(
                initial=min(stream.extent.initial, 1),
                later=max(rows, bucket(stream.extent.later)),
                longest_period=room(stream.extent.longest_period),
                longest_heldout=0,
                regression_test=0,
            ),
            delays=None if stream.delays is None else _extended(stream.delays, rows),
            unpadded=Length(*np.array(stream.length, np.int32)),
        )

    @property
    def input_bytes(self) -> int:
        return math.prod(self.inputs.shape) * self.inputs.dtype.itemsize

    def is_streamed(self, compute: Compute) -> bool:
        if compute.streaming is not None:
            return compute.streaming
        # On a CPU, a resident copy of a large file would only take the page cache's place.
        in_files = type(self.dataset.x) is not np.ndarray
        if jax.default_backend() == "cpu" and in_files and self.input_bytes > _RESIDENT_FILE_BYTES:
            return True
        return self.input_bytes > _RESIDENT_SHARE * device_bytes(compute)

    def placed(
        self, layout: Layout, compute: Compute, on_rows: Callable[[int, int], None]
    ) -> Stream:
        """Put the `padded` stream and its inputs on the layout's devices."""
        key = (layout.devices, layout.spread, self.is_streamed(compute))
        if key not in self._inputs:
            rows = self._rows(on_rows)
            # A device holds the inputs once, however many layouts it takes part in.
            for other in [k for k in self._inputs if not set(k[0]).isdisjoint(layout.devices)]:
                del self._inputs[other]
            if key[-1]:
                self._inputs[key] = Streamed(rows)
            else:
                rows = _extended(_in_memory(rows), self.padded.store.x.shape[0])
                self._inputs[key] = layout.put(rows, per_run=False)
        store = dataclasses.replace(self.padded.store, x=None, batch_sharding=layout.batch_sharding)
        stream = layout.put(dataclasses.replace(self.padded, store=store), per_run=False)
        store = dataclasses.replace(stream.store, x=self._inputs[key])
        return dataclasses.replace(stream, store=store)

    def whole(self) -> Stream:
        """The unpadded stream with all its inputs, on the default device."""
        host = self.host
        store = dataclasses.replace(host.store, x=_in_memory(self._rows(lambda *_: None)))
        scaling: Any = {
            name: np.float32(getattr(host, name)[0]) for name in ("target_mean", "target_scale")
        }
        return jax.device_put(
            dataclasses.replace(host, store=store, labels=self.dataset.classes, **scaling)
        )

    def _rows(self, on_rows: Callable[[int, int], None]) -> Any:
        return (
            cached_features(self.frozen, self.dataset, on_rows) if self.frozen else self.dataset.x
        )

    def release(self) -> None:
        self._inputs.clear()


def _in_memory(rows: Any) -> np.ndarray:
    return rows if isinstance(rows, np.ndarray) else rows[np.arange(rows.shape[0])]


def _extended(array: np.ndarray, length: int, fill: Any = 0) -> np.ndarray:
    extended = np.zeros((length, *array.shape[1:]), array.dtype)
    extended[: len(array)] = array
    if fill:
        extended[len(array) :] = fill
    return extended


def _as_tabular(dataset: Dataset, tabular: Tabular) -> Dataset:
    """Convert to `TabularRows`. Plain arrays have no column types, so all columns are numeric."""
    # Imported late, since it loads pandas.
    from ocljax.data.encode.basis import TabularRows, numbers_as_rows

    if isinstance(dataset.x, TabularRows):
        return dataset
    x = np.asarray(dataset.x[np.arange(len(dataset.y))]).reshape(len(dataset.y), -1)
    rows = numbers_as_rows(x, dataset.fitting_rows, dataset.times if tabular.calendar else None)
    fingerprint = fingerprint_of(dataset.fingerprint, *rows.arrays)
    return dataclasses.replace(dataset, x=rows, fingerprint=fingerprint)


class DataCache:
    """Reads each data set once, however many configs name it."""

    def __init__(self) -> None:
        self._datasets: dict[str, Dataset] = {}
        self._data: dict[str, RunData] = {}

    def get(self, config: Config) -> RunData:
        # An estimator that takes a frame needs the categories' codes and the dates.
        as_frame = (
            Tabular(calendar=True)
            if config.method.entry.resolver and config.method["frame"]
            else None
        )
        request = Request(
            by_period=config.protocol.entry.by_period,
            warmup=config.protocol.get("warmup"),
            tokenizer=tokenizer_for(config.model),
            oracle=config.is_oracle,
            delays=config.delay_column,
            framing=framing_for(config.model),
            tabular=as_frame or config.model.entry.recipe.encoding(config.model),
        )
        tokens = request.tokenizer.name if request.tokenizer else None
        asked = (request.by_period, request.warmup, tokens, request.oracle, request.tabular)
        key = (
            f"{config.data.text} {id(config.data.entry)} {asked} {request.delays} {request.framing}"
        )
        if key not in self._datasets:
            self._datasets[key] = config.data.build(request)
        dataset = self._datasets[key]
        check_suits(config, dataset.inputs, dataset.classes)
        frozen = config.model if config.model.get("freeze") else None
        key += frozen.text if frozen else ""
        if key not in self._data:
            if request.tabular:
                dataset = _as_tabular(dataset, request.tabular)
            in_batches = None if request.by_period else request.delays
            delays = read_delays(dataset, in_batches) if in_batches else None
            self._data[key] = RunData(dataset, frozen, delays)
        return self._data[key]
