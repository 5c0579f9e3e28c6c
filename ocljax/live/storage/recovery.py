"""Writing a damaged `state.json` anew, from its copy or from the files beside it."""

import contextlib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open

from ocljax.config.loading import ConfigSource, read_config
from ocljax.core.errors import InputError
from ocljax.live.storage.assets import store_settings, stored_settings
from ocljax.live.storage.batches import read_inputs
from ocljax.live.storage.folder import (
    CONFIG,
    COPY,
    PARTS,
    STATE,
    StateFolder,
    digest,
    holds_model,
    read_folder,
    read_state,
)
from ocljax.live.storage.network import load_network
from ocljax.live.storage.records import Event, State, StoredBatch, Version
from ocljax.live.storage.settings import read_settings
from ocljax.live.storage.upkeep import migrate
from ocljax.storage.files import write_whole
from ocljax.storage.locks import locked

_REBUILT = "This entry was rebuilt from the folder, so its time and scores are lost."


def recover(path: Path, config: ConfigSource | None) -> list[str]:
    """Rebuild `state.json`, keeping the old one as `state.damaged` and every version and batch."""
    if not holds_model(path):
        read_folder(path)
    with locked(path):
        if read_state(path / STATE):
            return [f"{path / STATE} is sound. Nothing has changed."]
        copy = read_state(path / COPY)
        folder = StateFolder(path, copy or read_state(path / CONFIG) or _given_config(path, config))
        said = [f"{STATE} was restored from its copy."] if copy else []
        said += _adopt_files(folder)
        # Weights that do not fit the config are refused here, before anything is written.
        version = folder.version()
        x, _ = read_inputs(folder, version.periods[-1:], version.encoder)
        load_network(folder, version, stored_settings(folder).config, x)
        if (path / STATE).is_file():
            write_whole(path / "state.damaged", (path / STATE).read_bytes())
        migrate(folder)
        folder.write_state()
    return [*said, f"Version {version.number} is serving."]


def _given_config(path: Path, config: ConfigSource | None) -> State:
    if config is None:
        raise InputError(
            f"{path} has lost its config too. Give the one that init was given, with the same "
            f"settings: `ocljax recover --state {path} CONFIG`."
        )
    # Only a folder of format 1 was written without the config's own file.
    folder = StateFolder(
        path, State(config={}, folds_ids=not (path / "batches/0/batch.json").exists())
    )
    store_settings(folder, read_settings(read_config(config)))
    # Do not keep the given config yet, since it may prove to be the wrong one.
    (path / CONFIG).unlink()
    return State(config=folder.state.config, folds_ids=folder.folds_ids)


def _adopt_files(folder: StateFolder) -> list[str]:
    """Add versions and batches that the state does not list. The newest intact one then serves."""
    path, state = folder.path, folder.state
    count = {part: _numbered(path / part) for part in ("versions", "batches")}
    numbers = range(state.versions, count["versions"])
    versions = [version for number in numbers if (version := _whole_version(path, number))]
    if not versions and not state.versions:
        raise InputError(f"{path} has no whole version. Restore it from a copy of the folder.")
    if not numbers and count["batches"] <= len(state.batches):
        return []
    batches, latest = list(state.batches), versions[-1] if versions else folder.version()
    batches += [_batch(path, n, latest) for n in range(len(batches), count["batches"])]
    # An event's file is found by its place in the history, which is lost.
    files = (file for part in PARTS if part != "events" for file in (path / part).rglob("*"))
    found = {file.relative_to(path).as_posix(): digest(file) for file in files if file.is_file()}
    folder.state = state.but(
        serving=latest.number,
        versions=max(count["versions"], state.versions),
        batches=tuple(batches),
        history=(*state.history, *(_event(version, batches) for version in versions)),
        files=found | state.files,
    )
    said = [
        f"{len(versions):,} versions and {len(batches) - len(state.batches):,} batches were found "
        "in the folder. Their scores and any rollback are lost, so roll back again if you had."
    ]
    if any(not batch.fingerprint for batch in batches):
        said.append("A batch that was learned before now is no longer noticed if it comes again.")
    return said


def _numbered(folder: Path) -> int:
    return 1 + max((int(e.name) for e in folder.glob("*") if e.name.isdecimal()), default=-1)


def _whole_version(path: Path, number: int) -> Version | None:
    folder = path / "versions" / str(number)
    try:
        for name in ("weights", "method"):
            safe_open(folder / f"{name}.safetensors", "numpy")
        return Version.model_validate_json((folder / "version.json").read_bytes())
    except (OSError, SafetensorError, ValidationError):
        return None


def _batch(path: Path, number: int, version: Version) -> StoredBatch:
    folder = path / "batches" / str(number)
    with contextlib.suppress(OSError, ValidationError):
        return StoredBatch.model_validate_json((folder / "batch.json").read_bytes())
    try:
        rows = pq.ParquetFile(folder / "rows.parquet").read()
    except (OSError, pa.ArrowException):
        rows = pa.table({"label": []})
    return StoredBatch(
        number=number,
        kind="labels" if "batch" in rows.column_names else "rows",
        file="unknown",
        fingerprint="",
        rows=len(rows),
        labelled=len(rows) - rows["label"].null_count,
        conventions=version.encoder.conventions,
    )


def _event(version: Version, batches: list[StoredBatch]) -> Event:
    number = max(*version.periods, *version.labels, 0)
    if number >= len(batches):
        raise InputError(f"Batch {number} is missing. Restore it from a copy of the folder.")
    batch = batches[number]
    later = "label" if batch.kind == "labels" else "update"
    return Event(
        action="init" if version.parent is None else later,  # type: ignore[arg-type]
        status="promoted",
        version=version.number,
        batch=batch.number,
        file=batch.file,
        rows=batch.rows,
        labelled=batch.labelled,
        notes=(_REBUILT,),
    )
