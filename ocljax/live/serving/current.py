"""Keeping the serving version in memory between calls."""

import threading
from pathlib import Path

from ocljax.live.serving.predicting import Predictor
from ocljax.live.storage.folder import COPY, STATE, StateFolder, read_folder
from ocljax.live.storage.settings import Overrides

_KEPT = 4


class Serving:
    """Caches the folder and its predictors. Unless pinned, it reloads when the state changes."""

    def __init__(self, path: Path, pinned: bool, folder: StateFolder | None = None) -> None:
        self._path, self._pinned = path, pinned
        self._lock = threading.RLock()
        self._predictors: dict[str, Predictor] = {}
        self._stamp = self._stamp_now()
        self._folder = folder or read_folder(path)

    def __reduce__(self) -> tuple[type, tuple]:
        """A pinned model's copy keeps its version. Either copy reads the weights for itself."""
        return Serving, (self._path, self._pinned, self._folder if self._pinned else None)

    def refresh(self) -> StateFolder:
        with self._lock:
            # The stamp is taken first, so that a change in between is seen by the next call.
            stamp = self._stamp_now()
            self._folder, self._stamp = read_folder(self._path), stamp
            self._predictors.clear()
            return self._folder

    def folder(self) -> StateFolder:
        with self._lock:
            is_current = self._pinned or self._stamp == self._stamp_now()
            return self._folder if is_current else self.refresh()

    def predictor(self, overrides: Overrides) -> Predictor:
        key = repr(dict(overrides or {}))
        with self._lock:
            folder = self.folder()
            if key not in self._predictors:
                if len(self._predictors) >= _KEPT:
                    self._predictors.clear()
                self._predictors[key] = Predictor(folder, overrides)
            return self._predictors[key]

    def _stamp_now(self) -> tuple[int, ...]:
        """The state file's inode, size and mtime. Each change replaces it with a longer file."""
        for name in (STATE, COPY):
            try:
                found = (self._path / name).stat()
            except OSError:
                continue
            return found.st_ino, found.st_size, found.st_mtime_ns
        return ()
