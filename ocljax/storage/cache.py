"""Caches on disk and in memory, and the fingerprints that serve as their keys."""

import collections
import hashlib
import tempfile
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ocljax.core.cache_folder import cache_folder
from ocljax.core.errors import InputError
from ocljax.storage.arrays import write_rows


def fingerprint_of(*parts: np.ndarray | str) -> str:
    digest = hashlib.sha256()
    for part in parts:
        array = np.ascontiguousarray(
            np.frombuffer(part.encode(), np.uint8) if isinstance(part, str) else part
        )
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(array.data)
    return digest.hexdigest()[:16]


def store_path(kind: str, key: str) -> Path:
    return cache_folder(kind) / f"v1-{key}.npy"


def open_store(path: Path) -> np.ndarray | None:
    """A memory map of the stored rows, or None if they are absent or damaged."""
    try:
        return np.load(path, mmap_mode="r", allow_pickle=False)
    except (OSError, ValueError, EOFError):
        return None


def stored(path: Path, rows: int, chunks: Callable[[], Iterable[np.ndarray]]) -> np.ndarray:
    """Memory-map the rows cached at `path`, first writing `chunks()` atomically if need be."""
    if (found := open_store(path)) is not None:
        return found
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix="partial-") as folder:
            partial = Path(folder) / path.name
            with partial.open("wb") as file:
                write_rows(file, rows, chunks())
            partial.replace(path)
    except OSError as error:
        raise InputError(
            f"Cannot write the cache {path}: {error.strerror}. "
            "Free some space, or point OCLJAX_CACHE_DIR at another folder."
        ) from None
    return np.load(path, mmap_mode="r", allow_pickle=False)


class MemoryCache:
    """A thread-safe LRU cache. A thread waits if another is already computing the same key."""

    def __init__(self, size: int) -> None:
        self._size, self._lock = size, threading.Lock()
        self._entries: collections.OrderedDict[Any, list[Any]] = collections.OrderedDict()

    def get(self, key: Any, make: Callable[[], Any]) -> Any:
        with self._lock:
            entry = self._entries.setdefault(key, [threading.Lock(), None])
            self._entries.move_to_end(key)
            if len(self._entries) > self._size:
                self._entries.popitem(last=False)
        with entry[0]:
            entry[1] = entry[1] or make()
            return entry[1]
