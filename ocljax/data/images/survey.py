"""Finding the missing and unreadable images before training, and decoding the rest only once."""

import contextlib
import hashlib
import io
import math
import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Annotated, Literal, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from ocljax.core.cache_folder import cache_folder
from ocljax.core.errors import InputError
from ocljax.core.host_rows import HostRows, cores
from ocljax.data import limits
from ocljax.data.images.decoding import UnreadableError
from ocljax.data.images.files import ImageFiles
from ocljax.storage.cache import fingerprint_of, open_store, store_path, stored

Side: TypeAlias = Annotated[int, Field(ge=1, le=limits.IMAGE_SIDE)]
ImageSize: TypeAlias = Side | Annotated[list[Side], Field(min_length=2, max_length=2)]

_DECODED_FILES = 200_000
_STAMPED_FILES = 1_000_000
_CACHED_BYTES = 2**31
_CHUNK_BYTES = 2**25
_UNREADABLE = 0


@dataclass(frozen=True)
class Decoding:
    """How image files are read.

    Attributes:
        verify: What is checked before training. By default every file is decoded, or past 200,000
            files only looked for.
        cache: Whether decoded pixels are kept on disk. By default up to 2 GB, and arrays of bands
            up to half the free disk.
    """

    size: ImageSize | None = None
    skip_unreadable: bool = False
    verify: Literal["decode", "exists", "none"] | None = None
    cache: bool | None = None


@dataclass(frozen=True)
class Survey:
    """The result of checking image files. `rows` has a row per file, zero if not `readable`."""

    rows: HostRows
    readable: np.ndarray
    fingerprint: str
    content: str
    notes: list[str]


def survey(files: ImageFiles, decoding: Decoding) -> Survey:
    count, names = len(files.names), _names_digest(files)
    is_small = count <= _DECODED_FILES
    verify = decoding.verify or ("decode" if is_small else "exists")
    key = fingerprint_of(names, _stamp(files))
    digests_path, pixels_path = store_path("image-checks", key), store_path("images", key)

    def checked() -> np.ndarray | None:
        if decoding.cache or (decoding.cache is None and verify == "decode" and _fits_cache(files)):
            if open_store(digests_path) is None or open_store(pixels_path) is None:
                forget()
            found: list[np.ndarray] = []
            stored(pixels_path, count, lambda: _decoded(files, found))
            stored(digests_path, count, lambda: found)
        elif verify == "decode":
            stored(digests_path, count, lambda: _digests(files))
        # What an earlier, more thorough pass has found is used, whatever is asked for now.
        return open_store(digests_path)

    def forget() -> None:
        digests_path.unlink(missing_ok=True)
        pixels_path.unlink(missing_ok=True)

    digests = checked()
    if digests is not None and _any_readable(files, digests == _UNREADABLE):
        # A file that failed before now reads, as after a network fault, so check all again.
        forget()
        digests = checked()
    if digests is not None:
        readable = np.asarray(digests != _UNREADABLE)
    elif verify == "exists" and not files.embedded:
        readable = np.array(stored(store_path("image-lists", key), count, lambda: _exist(files)))
    else:
        readable = np.ones(count, bool)
    if digests is None and decoding.skip_unreadable:
        files = replace(files, damage=cache_folder("image-damage") / key)
    cached = None if decoding.cache is False else open_store(pixels_path)
    by_content = digests is not None and is_small and verify == "decode"
    shape = files.pixels.model_dump_json()
    return Survey(
        rows=replace(files, readable=readable) if cached is None else cached,
        readable=readable,
        fingerprint=fingerprint_of(shape, np.asarray(digests)) if by_content else names,
        content="" if by_content else _bytes_digest(files, key),
        notes=_report(files, readable, decoding.skip_unreadable),
    )


def _any_readable(files: ImageFiles, among: np.ndarray) -> bool:
    for row in np.flatnonzero(among).tolist():
        with contextlib.suppress(UnreadableError):
            files.decode(row)
            return True
    return False


def _bytes_digest(files: ImageFiles, key: str) -> str:
    """Hash files without decoding them: by their bytes, or by their sizes if they are many.

    Past a million files, return an empty string.
    """
    count = len(files.names)

    def digests() -> Iterator[np.ndarray]:
        for name in files.names.to_pylist():
            path, found = files.root / name, ""
            with contextlib.suppress(OSError, ValueError):
                is_read = count <= _DECODED_FILES
                found = (
                    hashlib.sha256(path.read_bytes()).hexdigest()
                    if is_read
                    else str(path.stat().st_size)
                )
            yield np.array([found], "S16")

    if count > _STAMPED_FILES:
        return ""
    return fingerprint_of(stored(store_path("image-checks", f"{key}-bytes"), count, digests))


def _fits_cache(files: ImageFiles) -> bool:
    """Whether to cache decoded pixels by default.

    Arrays of bands are slow to unpack, so they may exceed the limit, up to half the free disk.
    """
    size = math.prod(files.shape) * files.dtype.itemsize
    if size <= _CACHED_BYTES or not files.pixels.bands:
        return size <= _CACHED_BYTES
    folder = next(f for f in cache_folder("images").absolute().parents if f.exists())
    return size <= shutil.disk_usage(folder).free / 2


def _names_digest(files: ImageFiles) -> str:
    digest = hashlib.sha256(files.pixels.model_dump_json().encode())
    for names in files.name_batches():
        # Arrow joins them without making a Python string of each.
        joined = pc.binary_join(
            pa.ListArray.from_arrays([0, len(names)], names.cast("string")), "\0"
        )
        digest.update(joined[0].as_buffer())
    return digest.hexdigest()


def _stamp(files: ImageFiles) -> str:
    """Hash the files' sizes and times. Past a million files, hash only the root's entries."""
    few = len(files.names) <= _STAMPED_FILES
    names = files.names.to_pylist() if few else sorted(p.name for p in files.root.glob("*"))
    digest = hashlib.sha256(os.fsencode(files.root.resolve()))
    for name in names:
        try:
            status = (files.root / name).stat()
            digest.update(f"{status.st_size},{status.st_mtime_ns},{status.st_ctime_ns};".encode())
        except (OSError, ValueError):
            digest.update(b";")
    return digest.hexdigest()


def _exist(files: ImageFiles) -> Iterator[np.ndarray]:
    # Path objects would cost more than the system calls do.
    root = f"{files.root}{os.sep}"
    for names in files.name_batches():
        paths = (name if name.startswith("/") else root + name for name in names.to_pylist())
        yield np.fromiter(map(os.path.isfile, paths), bool, len(names))


def _digests(files: ImageFiles) -> Iterator[np.ndarray]:
    found: list[np.ndarray] = []
    for _ in _decoded(files, found):
        yield found.pop()


def _decoded(files: ImageFiles, digests: list[np.ndarray]) -> Iterator[np.ndarray]:
    """Chunks of pixels, zero where unreadable. Each chunk adds its files' digests to `digests`."""

    def read(row: int) -> tuple[np.ndarray, int]:
        with contextlib.suppress(UnreadableError, OSError, ValueError):
            held = files.held(row)
            content = held.getvalue() if held else files.path(row).read_bytes()
            digest = int.from_bytes(hashlib.sha256(content).digest()[:7]) + 1
            return files.pixels.decode(files.path(row), io.BytesIO(content)), digest
        return np.zeros(files.pixels.shape, files.dtype), _UNREADABLE

    count = len(files.names)
    step = min(4096, max(8, _CHUNK_BYTES // (math.prod(files.pixels.shape) * files.dtype.itemsize)))
    with ThreadPoolExecutor(cores()) as pool:
        for start in range(0, count, step):
            rows, found = zip(*pool.map(read, range(start, min(start + step, count))), strict=True)
            digests.append(np.array(found, np.int64))
            yield np.stack(rows)


def _report(files: ImageFiles, readable: np.ndarray, skip: bool) -> list[str]:
    bad = np.flatnonzero(~readable)
    if not len(bad):
        return []
    examples = []
    for row in bad[:3]:
        try:
            files.decode(row)
            examples.append(f"{files.path(row)} could not be read when it was checked")
        except UnreadableError as reason:
            examples.append(f"{files.path(row)} {reason}")
    summary = f"{len(bad):,} of {len(readable):,} images are missing or unreadable"
    listed = "; ".join(examples) + ("; ..." if len(bad) > 3 else "")
    if len(bad) == len(readable):
        raise InputError(f"{summary}: {listed}. Check data.path.")
    if not skip:
        raise InputError(
            f"{summary}: {listed}. Replace them, or set data.skip_unreadable=true to go without."
        )
    return [f"{summary}, and are left out: {listed}."]
