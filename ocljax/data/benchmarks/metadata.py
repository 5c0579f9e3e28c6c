"""Reading a benchmark's CSV files, whose form is known but which may be gigabytes long."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from ocljax.core.errors import InputError, unknown
from ocljax.data.encode.text import cached_tokens
from ocljax.data.request import Request
from ocljax.storage.cache import fingerprint_of


@contextlib.contextmanager
def _batches(path: Path, types: Mapping[str, pa.DataType]) -> Iterator[pa.RecordBatchReader]:
    # Text columns keep "NA" and empty cells as text, which is Arrow's default.
    options = csv.ConvertOptions(include_columns=list(types), column_types=dict(types))
    try:
        with csv.open_csv(
            path,
            csv.ReadOptions(block_size=2**24),
            csv.ParseOptions(newlines_in_values=True),
            options,
        ) as reader:
            yield reader
    except (pa.ArrowException, OSError) as error:
        raise InputError(
            f"{path} is missing, damaged or of another version: {str(error)[:200]}. "
            "Fetch the benchmark again."
        ) from None


def read_columns(path: Path, types: Mapping[str, pa.DataType]) -> dict[str, np.ndarray]:
    with _batches(path, types) as reader:
        table = reader.read_all()
    return {name: table[name].to_numpy() for name in types}


def read_strings(path: Path, rows: np.ndarray, name: str) -> np.ndarray:
    """Read the given `rows` of column `name` as unparsed text."""
    with _batches(path, {}) as reader:
        names = reader.schema.names
    if name not in names:
        raise unknown("column", name, names)
    return read_columns(path, {name: pa.large_string()})[name][rows]


def read_tokens(
    request: Request, path: Path, column: str, rows: np.ndarray
) -> tuple[np.ndarray, str]:
    """The token ids of some rows of a text column, and their fingerprint."""

    def texts() -> pa.Array:
        ascending, parts, start = np.sort(rows), [], 0
        with _batches(path, {column: pa.large_string()}) as reader:
            for batch in reader:
                first, last = np.searchsorted(ascending, [start, start + len(batch)])
                parts.append(batch[column].take(ascending[first:last] - start))
                start += len(batch)
        return pa.concat_arrays(parts).take(np.searchsorted(ascending, rows))

    status = path.stat()
    key = fingerprint_of(f"{path.resolve()},{status.st_size},{status.st_mtime_ns}", rows)
    tokens = cached_tokens(request.tokenizer, key, len(rows), texts)
    return tokens, fingerprint_of(tokens)
