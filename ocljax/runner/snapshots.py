"""The states of unfinished runs: in memory between a search's rounds, and in checkpoints."""

import contextlib
import dataclasses
import tempfile
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ocljax.core.cache_folder import cache_folder
from ocljax.core.trees import by_name
from ocljax.protocols.recorder import Log
from ocljax.runner import hosts
from ocljax.runner.functions import tree_bytes
from ocljax.runner.spec import RunSpec
from ocljax.storage.arrays import Arrays, under
from ocljax.storage.checkpoints import Checkpoints

_PAUSED_BYTES = 2**28


@dataclass(frozen=True)
class Snapshot:
    """A run's state and log on the host. The trained weights alone are enough to start a run."""

    state: Arrays
    log: Log = dataclasses.field(default_factory=dict)
    notes: tuple[str, ...] = ()


class Snapshots:
    """Stores the snapshots of one job. Only the leading host has `checkpoints`.

    Attributes:
        are_saved: Whether the job keeps checkpoints.
    """

    def __init__(self, checkpoints: Checkpoints | None) -> None:
        self._checkpoints = checkpoints
        self._on_disk = set(
            hosts.from_leader(lambda: sorted(checkpoints.runs) if checkpoints else [])
        )
        self.are_saved = hosts.from_leader(lambda: checkpoints is not None)
        self._paused: dict[str, Snapshot] = {}
        self._room, self._scratch = _PAUSED_BYTES, contextlib.ExitStack()
        weakref.finalize(self, self._scratch.close)

    def __contains__(self, spec: RunSpec) -> bool:
        return spec.id in self._paused or spec.checkpoint_id in self._on_disk

    def get(self, spec: RunSpec) -> Snapshot | None:
        if spec.id in self._paused or spec not in self:
            return self._paused.get(spec.id)
        checkpoints: Any = self._checkpoints
        arrays, notes = hosts.arrays_from_leader(lambda: checkpoints.load(spec.checkpoint_id))
        # Drop the extra fields of a format 1 checkpoint, which are now recomputed.
        state = {k: x for k, x in under("state/", arrays).items() if k in spec.functions.state}
        return Snapshot(state, under("log/", arrays), tuple(notes))

    def put(self, spec: RunSpec, snapshot: Snapshot) -> None:
        """Keep a run's snapshot for resuming later. If memory is short, it goes to disk."""
        size = tree_bytes((snapshot.state, snapshot.log))
        self._forget(spec)
        if fits := size <= self._room:
            self._paused[spec.id], self._room = snapshot, self._room - size
        if self.are_saved or not fits:
            self._on_disk.add(spec.checkpoint_id)
            if hosts.is_leader():
                self._checkpoints = self._checkpoints or self._scratch_checkpoints()
                self._checkpoints.save(spec.checkpoint_id, _stored(snapshot.state, snapshot.log))

    def discard(self, spec: RunSpec) -> None:
        """Delete the snapshot and checkpoint of a run that will not be resumed."""
        self._forget(spec)
        self._on_disk.discard(spec.checkpoint_id)
        if self._checkpoints:
            self._checkpoints.discard(spec.checkpoint_id)

    def start_saving(self, specs: list[RunSpec], state: Arrays, log: Log) -> Future | None:
        """Write a checkpoint for each run of a batch, in the background."""
        if not (checkpoints := self._checkpoints):
            return None
        # A copy, because on a CPU the fetched arrays are the ones that the next chunk overwrites.
        arrays = {name: array.copy() for name, array in _stored(state, log).items()}

        def write() -> None:
            for lane, spec in enumerate(specs):
                checkpoints.save(spec.checkpoint_id, lane_of(arrays, lane))

        writer = ThreadPoolExecutor(1, "ocljax-checkpoint")
        writing = writer.submit(write)
        writer.shutdown(wait=False)
        return writing

    def _forget(self, spec: RunSpec) -> None:
        if snapshot := self._paused.pop(spec.id, None):
            self._room += tree_bytes((snapshot.state, snapshot.log))

    def _scratch_checkpoints(self) -> Checkpoints:
        (root := cache_folder("paused")).mkdir(parents=True, exist_ok=True)
        return Checkpoints(Path(self._scratch.enter_context(tempfile.TemporaryDirectory(dir=root))))


def lane_of(arrays: Arrays, lane: int) -> Arrays:
    return {name: array[lane, ...] for name, array in arrays.items()}


def _stored(state: Arrays, log: Log) -> Arrays:
    return by_name({"state": state, "log": log})
