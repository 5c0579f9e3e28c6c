"""Bringing an older folder to today's format, and removing old versions."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from ocljax.core.errors import InputError
from ocljax.live.storage.assets import stored_settings
from ocljax.live.storage.folder import StateFolder, holding
from ocljax.live.storage.records import FORMAT
from ocljax.live.storage.served import add_keys, add_served, read_keys, read_served

_PRUNED = ("weights.safetensors", "method.safetensors", "reference.json")


@contextlib.contextmanager
def changing(path: Path) -> Iterator[StateFolder]:
    """Lock the folder for a change, first migrating it if its format is old."""
    with holding(path) as folder:
        if folder.state.format < FORMAT:
            migrate(folder)
        yield folder


def migrate(folder: StateFolder) -> None:
    """Upgrade a folder's format. Files are only added, so old versions predict as before."""
    # A damaged part must not stop a rollback away from it.
    for batch in (batch.number for batch in folder.state.batches if batch.kind == "rows"):
        with contextlib.suppress(InputError):
            if f"batches/{batch}/keys.safetensors" in folder:
                continue
            add_keys(folder, batch, read_keys(folder, batch, folder.version(0).encoder))
            if served := read_served(folder, stored_settings(folder).config, batch):
                add_served(folder, batch, served)
    files = {name: x for name, x in folder.state.files.items() if not name.startswith("events/")}
    folder.state = folder.state.but(
        format=FORMAT, folds_ids=folder.folds_ids, history=tuple(folder.history()), files=files
    )


def prune(folder: StateFolder, keep: int) -> list[int]:
    """Remove the weights of all but the latest `keep` versions and those that are still needed."""
    serving, count = folder.version(), folder.state.versions
    needed = {0, serving.number, *range(count - keep, count)}
    needed |= {other.number for other in [folder.before_last_period(serving)] if other}
    needed |= {serving.best.version} if serving.best else set()
    old = [number for number in range(count) if number not in needed]
    names = {f"versions/{number}/{name}" for number in old for name in _PRUNED}
    pruned = [number for number in old if folder.has_weights(number)]
    files = {name: digest for name, digest in folder.state.files.items() if name not in names}
    folder.state = folder.state.but(files=files)
    folder.write_state()
    for name in names:
        (folder.path / name).unlink(missing_ok=True)
    return pruned
