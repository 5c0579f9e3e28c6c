"""A data frame, an Arrow table or a Hugging Face `Dataset` as a source."""

import hashlib
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ocljax.core.errors import InputError
from ocljax.data.dataset import Dataset
from ocljax.data.encode.roles import Roles
from ocljax.data.given import library_of
from ocljax.data.images.survey import Decoding
from ocljax.data.read.frame import Frame
from ocljax.data.read.memory import memory_frame
from ocljax.data.read.once import kept_files
from ocljax.data.request import Request
from ocljax.data.sources.flat_settings import flat_settings
from ocljax.data.sources.objects import required, with_content
from ocljax.data.sources.table import Scale, from_frame
from ocljax.data.split.arranging import Cutting

_HASHED_ROWS = 2**16


@flat_settings
def frame(
    request: Request,
    /,
    *,
    given: Any = None,
    content: str | None = None,
    roles: Roles,
    cutting: Cutting,
    decoding: Decoding,
    scale: Scale = None,
) -> Dataset:
    """A table that is given in Python, with the settings of the `table` source."""
    for name in ("encoding", "columns", "sheet"):
        if getattr(roles, name) is not None:
            raise InputError(f"data.{name} says how to read a file, not a frame. Remove it.")
    kept, key = kept_files.get(), f"frame {id(required(given, 'frame'))}"
    kept = {} if kept is None else kept
    if key not in kept:
        kept[key] = (read := memory_frame(_plain(given))), content_of(read)
    table, found = kept[key]
    table = roles.completed(table)
    declared = _features(given, "ClassLabel").get(table.find(roles.target, "data.target"))
    if declared and roles.classes is None and roles.task != "regression":
        roles = replace(roles, classes=[*declared.names])
    if len(images := list(_features(given, "Image"))) == 1 and not (roles.text or roles.features):
        roles = replace(roles, image=roles.image or images[0])
    return with_content(from_frame(request, table, roles, cutting, decoding, scale), found, content)


def _features(given: Any, kind: str) -> dict[str, Any]:
    features = given.features if library_of(given) == "datasets" else {}
    return {name: feature for name, feature in features.items() if type(feature).__name__ == kind}


def _plain(given: Any) -> Any:
    """A Hugging Face `Dataset` as an Arrow table, in which a `ClassLabel` is a category."""
    if library_of(given) != "datasets":
        return given
    if given.format["type"] == "custom":
        raise InputError(
            "The Dataset in data.source has a transform, which ocljax would not apply. "
            "Use its map method in place of with_transform."
        )
    table = given.with_format("arrow")[:]
    for name, feature in _features(given, "ClassLabel").items():
        # An unlabelled row has the class -1.
        numbers = pc.if_else(pc.less(table[name], 0), None, table[name]).combine_chunks()
        labels = pa.DictionaryArray.from_arrays(numbers, list(feature.names))
        table = table.set_column(table.column_names.index(name), name, labels)
    return table


def content_of(frame: Frame) -> str:
    """Hash every cell of `frame`, independently of its memory layout."""
    digest = hashlib.sha256()
    for name, cells in frame.columns.items():
        digest.update(f"{name!r} {cells.type}".encode())
        if pa.types.is_primitive(cells.type):
            values = cells.to_numpy(zero_copy_only=False)
            if values.dtype != object:
                digest.update(values.tobytes())
                continue
        step = 64 if pa.types.is_struct(cells.type) else _HASHED_ROWS
        for start in range(0, len(cells), step):
            digest.update(repr(cells[start : start + step].to_pylist()).encode())
    return digest.hexdigest()[:16]
