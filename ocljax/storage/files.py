"""Writing files so that a kill or a full disk never leaves half of one."""

import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any, TypeAlias

from ocljax.core.errors import InputError
from ocljax.storage.buckets import BucketPath

AnyPath: TypeAlias = Any
"""A `pathlib.Path`, or for a URL a `BucketPath`, which has the methods that ocljax uses."""


def as_path(location: str | os.PathLike[str]) -> AnyPath:
    if "://" not in str(location):
        return Path(location).expanduser()
    if not str(location).startswith(("gs://", "s3://", "az://")):
        raise InputError(
            f"Cannot write to {location}. Give a folder, or a gs://, s3:// or az:// URL."
        )
    return BucketPath(str(location))


def write_whole(path: AnyPath, content: str | bytes) -> None:
    data = content.encode() if isinstance(content, str) else content
    path.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(path, Path):
        path.write_bytes(data)  # An object in a bucket appears whole or not at all.
        return
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: AnyPath, document: Any) -> None:
    write_whole(path, json.dumps(document, allow_nan=False) + "\n")


def read_versioned(path: AnyPath, newest: int) -> dict[str, Any]:
    """A JSON document whose `format` this version of ocljax knows."""
    try:
        document = json.loads(path.read_bytes())
        version = int(document["format"])
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged, or is not ocljax's. Move it away.") from None
    if version > newest:
        raise NewerFormatError(f"{path} has format {version}, from a newer ocljax. Upgrade ocljax.")
    return document


class NewerFormatError(InputError):
    """A stored file is sound, but this version cannot read it."""


def remove_tree(path: AnyPath) -> None:
    if isinstance(path, Path):
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.rmtree()


def children(folder: AnyPath) -> list[AnyPath]:
    """List a folder, or return [] if it is missing, as an emptied folder in a bucket is."""
    try:
        return sorted(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []
