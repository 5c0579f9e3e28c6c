"""Recognising data that is passed as a Python object, without importing its library."""

from typing import Any

from ocljax.core.stream import Stream

_LIBRARIES = ("pandas", "polars", "pyarrow", "datasets")
_MENDS = {
    "DatasetDict": "Choose a split, as in dataset['train'].",
    "IterableDatasetDict": "Load one split, without streaming=True.",
    "IterableDataset": "Load it without streaming=True.",
    "LazyFrame": "Call its collect method.",
    "RecordBatchReader": "Call its read_all method.",
    "ndarray": "Put arrays through ocljax.make_stream.",
}


def library_of(value: Any) -> str | None:
    packages = (kind.__module__.partition(".")[0] for kind in type(value).__mro__)
    return next((package for package in packages if package in _LIBRARIES), None)


def source_name(value: Any) -> str | None:
    """Return "stream" or "frame" if `value` can be a `data.source`, and otherwise None."""
    if isinstance(value, Stream):
        return "stream"
    kinds = {kind.__name__ for kind in type(value).__mro__}
    is_table = library_of(value) and kinds & {"DataFrame", "Table", "RecordBatch", "Dataset"}
    return "frame" if is_table else None


def mend_for(value: Any) -> str | None:
    """Return advice on turning a near miss, such as a `LazyFrame`, into a valid source."""
    return _MENDS.get(type(value).__name__)


def described(value: Any) -> str:
    """Describe `value` for a message. Data may be large or private, so only its type is shown."""
    if library_of(value) or source_name(value) or mend_for(value):
        return f"a {type(value).__name__}"
    if isinstance(value, list):
        return f"[{', '.join(map(described, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {described(item)}" for key, item in value.items()) + "}"
    return repr(value)
