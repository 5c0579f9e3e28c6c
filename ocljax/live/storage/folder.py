"""A live model's folder. Files are only added, and are committed by a write of `state.json`."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar

from pydantic import ValidationError

from ocljax.core.errors import InputError
from ocljax.data.read.conventions import Record
from ocljax.live.storage.records import FORMAT, Event, State, Version
from ocljax.storage.arrays import Arrays, load_tensors, save_tensors
from ocljax.storage.files import NewerFormatError, read_versioned, remove_tree, write_whole
from ocljax.storage.locks import locked

R = TypeVar("R", bound=Record)

STATE, COPY, CONFIG = "state.json", "state.copy.json", "config.json"
PARTS = ("batches", "versions", "model", "code", "events")
_UNLESS = " If a newer ocljax has used the folder, upgrade instead."
_UNFINISHED = ".unfinished"


class StateFolder:
    """The folder as it stood at one moment, with whatever this job has added since."""

    def __init__(self, path: Path, state: State) -> None:
        self.path, self.state = path, state
        self.notes: list[str] = []
        self._verified: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self.state.files

    def file(self, name: str) -> Path:
        """The path of a stored file, after verifying its checksum."""
        path = self.path / name
        if name not in self._verified:
            if not (path.is_file() and digest(path) == self.state.files.get(name)):
                raise InputError(
                    f"{path} is missing or damaged. Restore it from a copy of the folder, or roll "
                    "back to a version that does not need it."
                )
            self._verified.add(name)
        return path

    @contextlib.contextmanager
    def adding(self, name: str) -> Iterator[BinaryIO]:
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            yield file
        with path.open("rb+") as file:
            os.fsync(file.fileno())
        self.state = self.state.but(files=self.state.files | {name: digest(path)})
        self._verified.add(name)

    def add(self, name: str, content: bytes) -> None:
        with self.adding(name) as file:
            file.write(content)

    def add_tensors(self, name: str, arrays: Arrays) -> None:
        with self.adding(name):
            save_tensors(self.path / name, arrays)

    def tensors(self, name: str) -> Arrays:
        return load_tensors(self.file(name))

    def version(self, number: int | None = None) -> Version:
        """Read version `number`'s record, by default the serving version's."""
        number = self.state.serving if number is None else number
        return self.record(Version, f"versions/{number}/version.json")

    @property
    def folds_ids(self) -> bool:
        return self.state.folds_ids or self.state.format == 1

    def has_weights(self, version: int) -> bool:
        """Whether the version still has its weights, which `prune` removes."""
        return f"versions/{version}/weights.safetensors" in self

    def before_last_period(self, version: Version) -> Version | None:
        """The version's latest ancestor with fewer periods, if there is one."""
        count = len(version.periods)
        while version.parent is not None and len(version.periods) == count:
            version = self.version(version.parent)
        return version if len(version.periods) < count else None

    def record(self, kind: type[R], name: str) -> R:
        path = self.file(name)
        advice = "Restore it from a copy of the folder, or upgrade ocljax."
        return _parsed(kind, json.loads(path.read_bytes()), path, advice)

    def history(self) -> list[Event]:
        events = list(self.state.history)
        for number in range(len(events)):
            # Format 1 kept alarms in files. Without its file, an event still has its reasons.
            if (name := f"events/{number}.json") in self:
                with contextlib.suppress(InputError):
                    events[number] = self.record(Event, name)
        return events

    def add_version(self, version: Version) -> None:
        self.add(f"versions/{version.number}/version.json", version.model_dump_json().encode())
        self.state = self.state.but(versions=version.number + 1)

    def commit(self, event: Event) -> Event:
        """Record `event` and write the state: the one atomic step that applies a change."""
        self.state = self.state.but(serving=event.version, history=(*self.state.history, event))
        self.write_state()
        return event

    def write_state(self) -> None:
        """Write `state.json` and its copy. The copy goes first, so that it is never behind."""
        text = self.state.model_dump_json(indent=1) + "\n"
        for name in (COPY, STATE):
            write_whole(self.path / name, text)


def read_folder(path: Path) -> StateFolder:
    """Read a folder's state. No lock is needed, as no file that `state.json` names ever changes."""
    if not holds_model(path):
        raise InputError(
            f"{path} holds no live model. Check --state, or make one with `ocljax init`."
        )
    advice = f"Run `ocljax recover --state {path}`, which finds the versions that are intact."
    try:
        document = read_versioned(path / STATE, FORMAT)
    except NewerFormatError:
        raise
    except (InputError, FileNotFoundError):
        copy = read_state(path / COPY)
        # An earlier release adds versions without keeping the copy.
        if copy is None or any(part.exists() for part in _uncommitted(path, copy)):
            raise InputError(f"{path / STATE} is missing or damaged. {advice}") from None
        folder = StateFolder(path, copy)
        folder.notes.append(
            f"{path / STATE} was missing or damaged, so its copy was read. The next update, or "
            "`ocljax recover`, writes it anew."
        )
        return folder
    return StateFolder(path, _parsed(State, document, path / STATE, advice + _UNLESS))


def read_state(file: Path) -> State | None:
    """Parse a state file, or return None if it is missing or damaged."""
    try:
        return State.model_validate(read_versioned(file, FORMAT))
    except NewerFormatError:
        raise
    except (InputError, FileNotFoundError, ValidationError):
        return None


def holds_model(path: Path) -> bool:
    """Whether `path` holds a live model, even one that has lost its `state.json`."""
    if (path / STATE).is_file():
        return True
    return any(path.glob("versions/*/version.json")) and not (path / _UNFINISHED).exists()


@contextlib.contextmanager
def holding(path: Path) -> Iterator[StateFolder]:
    """Lock the folder. Files added but not committed are removed, on exit or by the next job."""
    read_folder(path)
    with locked(path):
        folder = read_folder(path)
        _remove_uncommitted(folder)
        try:
            yield folder
        finally:
            _remove_uncommitted(read_folder(path))


@contextlib.contextmanager
def creating(path: Path) -> Iterator[StateFolder]:
    """Lock a folder for `init`. It must be new, empty, or left by an interrupted `init`."""
    _refuse_if_used(path)
    with locked(path):
        _refuse_if_used(path)
        (path / _UNFINISHED).touch()
        _clear(path)
        try:
            yield StateFolder(path, State(config={}))
        finally:
            if not (path / STATE).exists():
                _clear(path)
            (path / _UNFINISHED).unlink()


def _refuse_if_used(path: Path) -> None:
    if holds_model(path):
        raise InputError(
            f"{path} already holds a live model. Use `ocljax update` to teach it, or give another "
            "--state folder."
        )
    used = path.is_dir() and any(entry.name not in (".lock", ".lease") for entry in path.iterdir())
    if used and not (path / _UNFINISHED).exists():
        raise InputError(f"{path} holds other files. Give a new or empty folder as --state.")


def _clear(path: Path) -> None:
    for part in PARTS:
        remove_tree(path / part)
    for name in (COPY, CONFIG):
        (path / name).unlink(missing_ok=True)


def _uncommitted(path: Path, state: State) -> list[Path]:
    """The paths that an interrupted update may leave: a version, and batches of rows and labels."""
    batches = (path / "batches" / str(len(state.batches) + n) for n in (0, 1))
    return [*batches, path / "versions" / str(state.versions)]


def _remove_uncommitted(folder: StateFolder) -> None:
    path = folder.path
    # A job that died between the two writes left a copy that lists the files removed below.
    if not folder.notes and (path / COPY).exists():
        text = (path / STATE).read_bytes()
        if (path / COPY).read_bytes() != text:
            write_whole(path / COPY, text)
    for part in _uncommitted(path, folder.state):
        remove_tree(part)
    drafts = [path / _UNFINISHED, *path.glob(".state.*.tmp")]
    if folder.state.format < FORMAT:  # Remove the files of an uncommitted migration.
        added = path.glob("batches/*/*.safetensors")
        drafts += [file for file in added if file.relative_to(path).as_posix() not in folder]
    for draft in drafts:
        draft.unlink(missing_ok=True)


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _parsed(kind: type[R], document: object, path: Path, advice: str) -> R:
    try:
        return kind.model_validate(document)
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))
        raise InputError(
            f"{path} is damaged, or is from a newer ocljax (at '{where}'). {advice}"
        ) from None
