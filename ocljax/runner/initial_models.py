"""The weights that runs start from. Large ones live on disk, so that none is trained twice."""

import contextlib
import uuid
from pathlib import Path

import jax

from ocljax.config.models import architecture_of, commit_of
from ocljax.core.cache_folder import cache_folder
from ocljax.runner import hosts
from ocljax.runner.spec import RunSpec
from ocljax.storage.arrays import Arrays
from ocljax.storage.cache import fingerprint_of
from ocljax.storage.checkpoints import is_sound, read_checkpoint, write_checkpoint
from ocljax.storage.files import remove_tree
from ocljax.storage.program_cache import maker

_LARGE_BYTES = 4_000_000


class InitialModels:
    """Caches the initial model's weights (f₀) for each seed, model and recipe."""

    def __init__(self) -> None:
        self._held: dict[str, Arrays] = {}

    def __contains__(self, spec: RunSpec) -> bool:
        return spec.start_id in self._held or bool((folder := _folder(spec)) and is_sound(folder))

    def get(self, spec: RunSpec) -> Arrays:
        if spec.start_id in self._held:
            return self._held[spec.start_id]
        return read_checkpoint(_folder(spec))

    def put(self, spec: RunSpec, weights: Arrays) -> None:
        if folder := _folder(spec):
            draft = folder.with_suffix(f".{uuid.uuid4().hex[:8]}.tmp")
            # A cache that cannot be written costs only time and memory, so that is no error.
            with contextlib.suppress(OSError):
                write_checkpoint(draft, weights)
                remove_tree(folder)
                draft.rename(folder)
                return
            remove_tree(draft)
        self._held[spec.start_id] = weights


def _folder(spec: RunSpec) -> Path | None:
    """The cache folder for the run's initial weights, or None to keep them in memory.

    Only large weights go to disk. A user's model never does, since it can change while its file
    does not. Nor does a multi-host job's, since hosts need not share a disk.
    """
    size = spec.functions.weight_bytes + spec.functions.model.frozen_bytes
    if size < _LARGE_BYTES or spec.config.model.user_code() or not hosts.alone():
        return None
    set_up = f"{maker()} {commit_of(spec.config.model)} {architecture_of(spec.config.model)}"
    set_up += f" {jax.devices()}"
    return cache_folder("initial") / fingerprint_of(spec.start_id, set_up)
