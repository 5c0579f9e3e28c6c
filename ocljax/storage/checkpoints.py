"""Checkpoints: numbered folders of arrays, with a manifest of checksums that is written last.

Format 3 is written by Orbax, for large models. Format 2 is one safetensors file, for small ones,
because a grid saves hundreds at once and Orbax takes far longer over each. In the older format 1,
the runs of one program shared an Orbax checkpoint.
"""

import contextlib
import functools
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ocljax.core.errors import InputError
from ocljax.storage.arrays import Arrays, load_orbax, load_tensors, save_orbax, save_tensors
from ocljax.storage.buckets import BucketError
from ocljax.storage.files import (
    AnyPath,
    NewerFormatError,
    children,
    read_versioned,
    remove_tree,
    write_json,
)

FORMAT = 3
_MANIFEST, _TENSORS, _ORBAX = "manifest.json", "arrays.safetensors", "arrays"
_DEEP_BYTES = 2**22


class DamagedError(InputError):
    """Stored arrays are not what was written."""


class Checkpoints:
    """Each unfinished run's last two checkpoints, in a folder that is named by its id."""

    def __init__(self, root: AnyPath) -> None:
        self.root = root
        self._members = {path: _members(path) for path in children(root) if path.is_dir()}
        self._shared = {
            run: p for p, runs in self._members.items() for run in runs if run != p.name
        }
        self._last_good: dict[str, AnyPath] = {}
        self._read = functools.lru_cache(1)(read_checkpoint) if self._shared else read_checkpoint
        self.runs = {run for runs in self._members.values() for run in runs}
        self.runs |= {path.name for path in self._members if _complete(path)}

    def load(self, run: str) -> tuple[Arrays, list[str]]:
        """Load the run's newest intact checkpoint. Also return notes on damaged ones skipped."""
        own, shared, notes = self.root / run, self._shared.get(run), []
        for checkpoint in _complete(own) + (_complete(shared) if shared else []):
            try:
                arrays = self._read(checkpoint)
            except DamagedError as error:
                notes.append(f"{error} The run went on from the checkpoint before it.")
                continue
            self._last_good[run] = checkpoint
            if checkpoint.parent == own:
                return arrays, notes
            lane = self._members[shared].index(run)
            return {name: array[lane, ...] for name, array in arrays.items()}, notes
        raise InputError(
            f"Every checkpoint in {shared or own} is damaged. Delete that folder to start again."
        )

    def save(self, run: str, arrays: Mapping[str, np.ndarray]) -> None:
        older = _numbered(self.root / run)
        newest = self.root / run / str(int(older[0].name) + 1 if older else 1)
        write_checkpoint(newest, arrays, members=[run])
        for checkpoint in older:
            if checkpoint != self._last_good.get(run):
                (checkpoint / _MANIFEST).unlink(missing_ok=True)
                remove_tree(checkpoint)
        self._last_good[run] = newest
        self.runs.add(run)

    def discard(self, run: str) -> None:
        if run in self.runs:
            remove_tree(self.root / run)
            self.runs.discard(run)

    def tidy(self, finished: set[str]) -> None:
        """Delete the checkpoints that only the `finished` runs need."""
        for path in children(self.root):
            if path.is_dir() and finished.issuperset(
                run.partition("-")[0] for run in _members(path) or [path.name]
            ):
                remove_tree(path)
        if not children(self.root):
            remove_tree(self.root)


def write_checkpoint(folder: AnyPath, arrays: Mapping[str, np.ndarray], **facts: Any) -> None:
    """Write `arrays`, then a manifest that includes `facts`. On failure, remove the folder."""
    remove_tree(folder)
    is_deep = sum(array.nbytes for array in arrays.values()) > _DEEP_BYTES
    try:
        written = (_write_deep if is_deep else _write_small)(folder, arrays)
        write_json(folder / _MANIFEST, written | facts)
    except OSError as error:
        remove_tree(folder)
        raise OSError(
            f"Could not write {folder}: {error.strerror or error}. If the disk is full, free some "
            "space and run the same command again; what was saved before is intact."
        ) from error


def read_checkpoint(folder: AnyPath) -> Arrays:
    manifest = _read_manifest(folder)
    # Read from a local copy, so that a failed request to a bucket is not mistaken for damage.
    with _downloaded(folder) as local:
        if manifest["format"] == 3:
            arrays = _read_deep(local, manifest["arrays"])
        elif not _matches(local, manifest["files"]):
            arrays = None
        elif manifest["format"] == 2:
            arrays = load_tensors(local / _TENSORS)
        else:
            arrays = {manifest["names"][n]: x for n, x in load_orbax(local / _ORBAX).items()}
    if arrays is None:
        raise DamagedError(f"{folder} is damaged: its files do not match their checksums.")
    return arrays


def is_sound(folder: Path) -> bool:
    """Whether a local checkpoint holds just what was written to it."""
    try:
        read_checkpoint(folder)
    except InputError:
        return False
    return True


def _write_small(folder: AnyPath, arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    with _uploaded(folder) as local:
        save_tensors(local / _TENSORS, arrays)
        return {"format": 2, "files": {_TENSORS: _checksum(local / _TENSORS)}}


def _write_deep(folder: AnyPath, arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    # Of the buckets, Orbax can write only to Google's.
    is_reached = str(folder).startswith("gs://")
    with contextlib.nullcontext(folder) if is_reached else _uploaded(folder) as target:
        save_orbax(target / _ORBAX, {n: x for n, x in enumerate(arrays.values()) if x.size})
    return {"format": 3, "arrays": {name: _described(name, x) for name, x in arrays.items()}}


def _read_deep(folder: Path, described: Mapping[str, list]) -> Arrays | None:
    """Load an Orbax checkpoint, or return None if it is unreadable or fails its checksums."""
    try:
        found = load_orbax(folder / _ORBAX)
        arrays = {
            name: found[n] if n in found else np.zeros(shape, dtype)
            for n, (name, (shape, dtype, _)) in enumerate(described.items())
        }
    except (MemoryError, ImportError, PermissionError):
        raise
    except Exception:  # Orbax's error depends on which of its files is broken.
        return None
    return arrays if all(_described(k, x) == described[k] for k, x in arrays.items()) else None


def _described(name: str, array: np.ndarray) -> list:
    checksum = zlib.crc32(array.ravel().view(np.uint8).data, zlib.crc32(name.encode()))
    return [list(array.shape), array.dtype.name, checksum]


def _read_manifest(folder: AnyPath) -> dict[str, Any]:
    try:
        manifest = read_versioned(folder / _MANIFEST, FORMAT)
        if manifest["format"] == 3 and manifest["arrays"]:
            return manifest
        paths = [Path(name) for name in manifest["files"]]
        is_whole = manifest["names"] if manifest["format"] == 1 else _TENSORS in manifest["files"]
        if is_whole and not any(".." in p.parts or p.is_absolute() for p in paths):
            return manifest
    except (NewerFormatError, BucketError):
        raise
    except (InputError, OSError, KeyError, TypeError):
        pass
    raise DamagedError(f"The manifest of {folder} is damaged or missing.")


def _members(folder: AnyPath) -> list[str]:
    """Return the ids of the runs checkpointed in `folder`, or [] if no manifest lists them."""
    for checkpoint in _complete(folder):
        with contextlib.suppress(DamagedError, KeyError):
            return _read_manifest(checkpoint)["members"]
    return []


def _numbered(folder: AnyPath) -> list[AnyPath]:
    found = [path for path in children(folder) if path.name.isdecimal() and path.is_dir()]
    return sorted(found, key=lambda path: -int(path.name))


def _complete(folder: AnyPath) -> list[AnyPath]:
    """List the checkpoints, newest first, skipping interrupted writes, which lack a manifest."""
    return [checkpoint for checkpoint in _numbered(folder) if (checkpoint / _MANIFEST).exists()]


@contextlib.contextmanager
def _downloaded(folder: AnyPath) -> Iterator[Path]:
    """Yield `folder` if it is local, or a temporary local copy if it is in a bucket."""
    if isinstance(folder, Path):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        _copy(folder, Path(scratch))
        yield Path(scratch)


@contextlib.contextmanager
def _uploaded(folder: AnyPath) -> Iterator[Path]:
    """A local folder to write in, whose files then go to `folder` if that is in a bucket."""
    if isinstance(folder, Path):
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(scratch)
        _copy(Path(scratch), folder)


def _matches(folder: Path, checksums: Mapping[str, int]) -> bool:
    files = {folder / name: crc for name, crc in checksums.items()}
    return all(file.is_file() and _checksum(file) == crc for file, crc in files.items())


def _checksum(file: Path) -> int:
    crc = 0
    with file.open("rb") as stream:
        while block := stream.read(2**24):
            crc = zlib.crc32(block, crc)
    return crc


def _copy(source: AnyPath, target: AnyPath) -> None:
    target.mkdir(exist_ok=True)
    for child in children(source):
        if not child.is_dir():
            with child.open("rb") as reader, (target / child.name).open("wb") as writer:
                shutil.copyfileobj(reader, writer)
        elif child.name != "..":  # An object in a bucket may have any name.
            _copy(child, target / child.name)
