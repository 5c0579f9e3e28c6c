"""The output folder of a run or a sweep."""

import contextlib
import itertools
import logging
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from ocljax.core.errors import InputError
from ocljax.core.keys import dotted, varying
from ocljax.storage.checkpoints import Checkpoints
from ocljax.storage.files import (
    AnyPath,
    NewerFormatError,
    as_path,
    children,
    read_versioned,
    write_json,
)
from ocljax.storage.locks import locked

FORMAT = 1
_log = logging.getLogger("ocljax")
_OUTPUTS = (
    "result.json",
    "results.csv",
    "best.yaml",
    "best-per-method.yaml",
    "runs",
    "checkpoints",
)


class RunIds(NamedTuple):
    """A run's ids, for recognising it in a folder that stored it under a different one.

    Attributes:
        unsliced: The id computed without `slices`, which maps each slice column to its fingerprint.
        named: If the run traces user code: an id from only its config and the code's source file.
            Unlike a trace, these do not change with library versions.
        tracer: A fingerprint of the versions and settings that traced the code.
        earlier: `unsliced` and `named` as ocljax 0.1 computed them.
        rows: A fingerprint of its data.
    """

    id: str
    unsliced: str
    slices: dict[str, str]
    named: str
    tracer: str
    earlier: tuple[str, str]
    rows: str

    @property
    def record(self) -> dict[str, Any]:
        own = {"id": self.unsliced, "named": self.named, "tracer": self.tracer}
        return own | ({"slices": self.slices} if self.slices else {})


class Folder:
    """An output folder, whose `ocljax.json` records the runs that own it.

    A sweep keeps each finished run in `runs/`.
    """

    def __init__(self, path: AnyPath, kind: Literal["run", "sweep"]) -> None:
        self.path, self.kind = path, kind
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.runs: list[str] = []  # Set by `claim`: all run ids, the latest job's first.

    def result_file(self, run: str) -> AnyPath:
        return self.path / ("result.json" if self.kind == "run" else f"runs/{run}.json")

    def file(self, run: str, name: str) -> AnyPath:
        """Where one of a run's files goes."""
        return self.path / (name if self.kind == "run" else f"runs/{run}.{name}")

    def claim(
        self,
        runs: list[RunIds],
        first: Mapping[str, Any],
        models: Collection[str],
        is_same: Callable[[str, str], bool],
    ) -> dict[str, str]:
        """Take the folder for these runs and their initial models, unless it is another job's.

        A sweep may join a folder that holds one of its runs, or other runs on the same data.

        Args:
            first: Everything that determines the first run's result. It is stored so that a later
                job that is refused can be told what differs.
            is_same: Given a run's id and the id that version 0.1 stored, confirms that they are the
                same run.

        Returns:
            A map from a run's id to its stored id, for the runs where the two differ.
        """
        marker, known, recorded, renamed = self.path / "ocljax.json", [], {}, {}
        ids, rows = [run.id for run in runs], {run.rows for run in runs}
        if used := [name for name in _OUTPUTS if (self.path / name).exists()]:
            if not marker.exists():
                raise InputError(
                    f"{self.path} already holds another {used[0]}. Choose another --out."
                )
            ours = {id for run in runs for id in (run.id, run.named, *run.earlier) if id}
            owner = _read_marker(marker) or self._recovered_marker(ours, models)
            known, recorded = owner["runs"], owner.get("code", {})
            renamed = _stored_ids(runs, known, recorded, is_same)
            # An older marker knows only its first run's data.
            held = {*owner.get("rows", ()), owner.get("first", {}).get("data", {}).get("content")}
            is_own = not {*ids, *renamed.values()}.isdisjoint(known)
            is_own |= self.kind == "sweep" and not rows.isdisjoint(held)
            if owner["kind"] != self.kind or not is_own:
                why = _difference(owner.get("first", first), first)
                raise InputError(
                    f"{self.path} holds another {owner['kind']} ({why}). Choose another --out, or "
                    "delete that folder."
                )
            rows |= held - {None}
        self.runs = list(dict.fromkeys([*(renamed.get(id, id) for id in ids), *known]))
        for run in runs:
            if (stored := renamed.get(run.id, run.id)) != run.unsliced or run.tracer:
                slices = recorded.get(stored, {}).get("slices", {}) | run.slices
                recorded[stored] = run._replace(slices=slices).record
        owner = {"format": FORMAT, "kind": self.kind, "first": first, "runs": self.runs}
        write_json(
            marker, owner | {"rows": sorted(rows)} | ({"code": recorded} if recorded else {})
        )
        return renamed

    def _recovered_marker(self, runs: set[str], models: Collection[str]) -> dict[str, Any]:
        """Rebuild a damaged `ocljax.json` from the folder's results and checkpoints."""
        stored = {file.stem for file in children(self.path / "runs") if file.suffix == ".json"}
        kind = "sweep" if stored else self.kind
        if not stored and (self.path / "result.json").exists():
            kind, stored = "run", {read_versioned(self.path / "result.json", FORMAT).get("id", "")}
        stored |= {name.partition("-")[0] for name in self.checkpoints.runs}
        if stored <= set(models):
            stored = runs  # Nothing but these runs' own initial models has been saved.
        if kind != self.kind or runs.isdisjoint(stored):
            raise InputError(
                f"{self.path / 'ocljax.json'} is damaged, and the folder holds none of this "
                f"{self.kind}'s results. Choose another --out, or delete that folder."
            )
        return {"kind": kind, "runs": sorted(stored)}


def _difference(stored: Mapping[str, Any], asked: Mapping[str, Any]) -> str:
    if "jax" not in stored:
        return "it is from version 0.1, with other runs or results that CHANGELOG.md corrects"
    changed = varying([dotted(stored), dotted(asked)], or_absent=True)
    return f"it differs in {', '.join(changed[:6])}" if changed else "it has other runs"


def _stored_ids(
    runs: list[RunIds],
    known: list[str],
    recorded: Mapping[str, Any],
    is_same: Callable[[str, str], bool],
) -> dict[str, str]:
    """Map run ids to the different ids they are stored under, where the match is unambiguous."""
    entries = {id: {"id": id, "named": id} | recorded.get(id, {}) for id in known}
    by: dict[tuple[str, str], list[str]] = {}
    for stored, key in itertools.product(entries, ("id", "named")):
        by.setdefault((key, entries[stored][key]), []).append(stored)

    def candidates(run: RunIds) -> tuple[list[str], str]:
        """Return the stored runs that may be `run`, and which kind of id matched."""
        for key, own, how in (
            ("id", run.unsliced, "content"),
            ("id", run.earlier[0], "earlier content"),
            ("named", run.named, "names"),
            ("named", run.earlier[1], "earlier names"),
        ):
            found = [
                stored
                for stored in (by.get((key, own), []) if own else [])
                if all(
                    run.slices.get(n, x) == x for n, x in entries[stored].get("slices", {}).items()
                )
                # Under the same tracer, traces are comparable, so a match by name is not enough.
                and (key == "id" or entries[stored].get("tracer") != run.tracer)
            ]
            if found:
                return found, how
        return [], ""

    matches, renamed = {run.id: candidates(run) for run in runs}, {}
    rivals = Counter(stored for found, _ in matches.values() for stored in found)
    for id, (found, how) in matches.items():
        if len(found) != 1 or rivals[found[0]] > 1 or found == [id]:
            continue
        if "earlier" not in how or is_same(id, found[0]):
            renamed[id] = found[0]
        if id in renamed and "names" in how:
            _log.warning(
                "Run %s was stored by other versions of ocljax or JAX, so only the file that "
                "defines its code is known to be unchanged. If other code or weights have "
                "changed, choose another --out.",
                found[0],
            )
    return renamed


def _read_marker(marker: AnyPath) -> dict[str, Any] | None:
    try:
        owner = read_versioned(marker, FORMAT)
    except NewerFormatError:
        raise
    except InputError:
        return None
    parts = {"kind": str, "first": dict, "runs": list}
    return owner if all(isinstance(owner.get(key), kind) for key, kind in parts.items()) else None


@contextlib.contextmanager
def open_folder(
    location: str | os.PathLike[str], kind: Literal["run", "sweep"]
) -> Iterator[Folder]:
    with locked(path := as_path(location)):
        yield Folder(path, kind)
