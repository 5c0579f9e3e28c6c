"""One file, a glob or a folder of tables, as one frame."""

import contextlib
import glob
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from ocljax.core.errors import InputError
from ocljax.data.read.conventions import Conventions
from ocljax.data.read.formats import READABLE, read_file
from ocljax.data.read.frame import Frame, column_of, holds_images, normalised
from ocljax.data.read.once import kept_files

_TABLE = re.compile(r"(?is)[^.].*\.(csv|tsv|parquet|pq|jsonl|ndjson)(\.gz)?")
_OTHER = re.compile(
    r"(?is)[^.~].*\.(xls[xmb]?|ods|feather|arrow|arff|(lib)?svm|npz|zip|bz2|xz|zst)"
)
_JSON = re.compile(r"(?is)[^._].*\.json(\.gz)?")
# These table formats keep deleted files on disk, so reading the folder would give stale rows.
_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi", "metadata/*.metadata.json": "Iceberg"}


def read_frame(
    path: str | Path,
    expected: Sequence[str] = (),
    conventions: Conventions | None = None,
    without: Sequence[Path] = (),
    keeps_empty: bool = False,
) -> Frame:
    """Read the files that `path` names, other than those in `without`.

    Args:
        expected: Names of columns that may be there, which help to find the header.
        keeps_empty: Whether a row of empty cells in text or a workbook is a row.
    """
    conventions, cache = conventions or Conventions(), kept_files.get()
    key = repr((path, expected, conventions, without, keeps_empty))
    if cache and key in cache:
        return cache[key]
    given = Path(path).expanduser().absolute()
    files = [file for file in table_files(path) if not any(map(file.samefile, without))]
    files = [file for file in files if file.stat().st_size] or files  # Spark leaves empty parts.
    frames = (read_file(file, expected, conventions, keeps_empty) for file in files)
    if not (filled := [_partitioned(frame, given, expected) for frame in frames if len(frame)]):
        raise InputError(f"{path} has no rows. Check how it was exported.")
    frame = filled[0] if len(filled) == 1 else _joined(filled)
    return frame if cache is None else cache.setdefault(key, frame)


def table_files(path: str | Path, setting: str = "data.path") -> list[Path]:
    """The files that `path` names, in natural order: part-2 comes before part-10."""
    if (given := Path(path).expanduser()).exists() and not given.is_dir():
        return [given]
    # A folder that exists is meant literally, even with brackets in its name.
    root = next(folder for folder in (given, *given.absolute().parents) if folder.is_dir())
    for kind in (kind for log, kind in _LOGS.items() if any(root.glob(log))):
        raise InputError(f"{root} is a {kind} table, which cannot be read. Export it as Parquet.")
    if root == given:
        # An archive or a workbook beside CSV files is more often their source than more data.
        inside = [[f for f in given.glob(where) if f.is_file()] for where in ("*", "*=*/**/*")]
        kinds = itertools.product(inside, (_TABLE, _OTHER, _JSON))
        files = next(filter(None, ([f for f in fs if k.fullmatch(f.name)] for fs, k in kinds)), [])
        held = " and ".join(sorted({f.suffix[1:].upper() for fs in inside for f in fs} - {""})[:4])
        missing = f"The folder {given} holds {held or 'no'} files. Tables must be {READABLE}."
    else:
        pattern = str(given.absolute().relative_to(root))
        found = glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207
        files = [root / name for name in found if (root / name).is_file()]
        missing = f"No file matches {given}." if glob.has_magic(pattern) else f"No file {given}."
    if not files:
        raise InputError(f"{missing} Check {setting}.")
    return sorted(files, key=natural_order)


def is_table_file(file: Path) -> bool:
    return bool(_TABLE.fullmatch(file.name)) and file.is_file()


def is_named_as_table(file: Path) -> bool:
    return any(kind.fullmatch(file.name) for kind in (_TABLE, _OTHER, _JSON))


def natural_order(path: Path) -> tuple[list[str | int], str]:
    parts = re.split(r"([0-9]+)", str(path))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)


def _partitioned(frame: Frame, given: Path, expected: Sequence[str]) -> Frame:
    """Add a column for each Hive partition folder in the file's path, such as day=2024-01-31.

    A folder counts if it is below `given`, or if its key is in `expected`.
    """
    origin, wanted = frame.origins[0], set(map(normalised, expected))
    is_hive, columns = origin.format == "Parquet" or given.is_dir(), {}
    for folder in reversed(origin.path.absolute().parents):
        name, equals, value = map(unquote, folder.name.partition("="))
        is_below = is_hive and not given.is_relative_to(folder)
        if name and equals and name not in frame and (is_below or normalised(name) in wanted):
            columns[name] = pa.repeat(value.replace("__HIVE_DEFAULT_PARTITION__", ""), len(frame))
    if columns and wanted.isdisjoint(map(normalised, columns)):
        frame = frame.noting(
            f"The folders' names give the columns {', '.join(columns)}. The rows come folder by "
            "folder, unless data.time puts them in order."
        )
    return frame.adding(columns) if columns else frame


def _joined(frames: list[Frame]) -> Frame:
    names = {normalised(name): (name, frame) for frame in frames[::-1] for name in frame.columns}
    for (name, has), lacks in itertools.product(names.values(), frames):
        # JSON leaves out a key that has no value.
        if name not in lacks and {has.origins[0].format, lacks.origins[0].format} != {"JSON"}:
            raise InputError(
                f"{has.name} has a column '{name}', but {lacks.name} does not. Give the files the "
                "same columns, or narrow data.path. If one holds the labels of the other's rows, "
                "name it as data.labels."
            )
    return Frame(
        {name: _joined_column(frames, name) for name, _ in names.values()},
        origins=tuple(frame.origins[0] for frame in frames),
        file=np.repeat(np.arange(len(frames)), [len(frame) for frame in frames]),
        line=np.concatenate([frame.line for frame in frames]),
        notes=tuple(dict.fromkeys(note for frame in frames for note in frame.notes)),
    )


def _joined_column(frames: list[Frame], name: str) -> pa.Array:
    parts = [frame[name] if name in frame else pa.nulls(len(frame)) for frame in frames]
    with contextlib.suppress(pa.ArrowException):
        tables = [pa.table([part], [name]) for part in parts]
        cells = pa.concat_tables(tables, promote_options="permissive")[name]
        return cells if holds_images(cells) else cells.combine_chunks()
    values = [value for part in parts for value in part.to_pylist()]
    return column_of([v["number"] or v["text"] if isinstance(v, dict) else v for v in values])
