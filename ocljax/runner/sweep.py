"""The entry points `run` and `sweep`: train a config once, or once for each point of its grid."""

import contextlib
import dataclasses
import functools
import json
import logging
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

import jax
import yaml
from pydantic import Field

from ocljax.config.grid import expand
from ocljax.config.loading import ConfigSource, read_config
from ocljax.config.overrides import override
from ocljax.config.schema import SWEEP_KEYS
from ocljax.core.errors import InputError
from ocljax.core.settings import Setting
from ocljax.core.stream import Stream
from ocljax.data.read.once import reading_once
from ocljax.results import result as results
from ocljax.results.result import Result
from ocljax.results.saved import FILES
from ocljax.results.sweep import Sweep, joined
from ocljax.results.tables import to_csv
from ocljax.results.winners import winning_configs
from ocljax.runner import hosts
from ocljax.runner.earlier_ids import earlier_ids, is_same_run
from ocljax.runner.loop import TrainedRun
from ocljax.runner.placement import grouped, program_groups, schedule, sharing_rows
from ocljax.runner.progress import Callback, stop_on_signal
from ocljax.runner.record import make_result
from ocljax.runner.runner import Runner
from ocljax.runner.search import Bracket, Halving, brackets, halve, read_search
from ocljax.runner.spec import Resolver, RunSpec, run_spec
from ocljax.storage.cache import fingerprint_of
from ocljax.storage.files import AnyPath, children, read_versioned, write_json, write_whole
from ocljax.storage.folder import Folder, RunIds, open_folder
from ocljax.storage.program_cache import tracer

SELECT_ON = Setting("select_on", Annotated[float, Field(gt=0, lt=1)] | None, None)
_log = logging.getLogger("ocljax")


def run(
    config: ConfigSource,
    overrides: Mapping[str, Any] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    callback: Callback | None = None,
) -> Result:
    """Run a config. Its `grid`, if it has one, is left to `sweep`.

    >>> run("bike-realtime", {"optimizer.lr": 0.01}).beats_blind
    True

    Args:
        config: A dict, the path of a YAML file, or the name of a bundled config.
        overrides: Values by dotted key, such as `{"method.name": "nbo"}`.
        out: A folder or URL for the result and the checkpoints. The same call resumes there.
        callback: Receives a `Progress` after each chunk of work.

    Raises:
        InputError: The config or the data is wrong.
    """
    started = time.perf_counter()
    with _job([run_spec(config, overrides)], "run", out, callback, started) as job:
        return job.run()[0]


def sweep(
    config: ConfigSource,
    overrides: Mapping[str, Any] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    callback: Callback | None = None,
) -> Sweep:
    """Run every member of a config's grid. The arguments are those of `run`.

    With `out`, finished runs are skipped, so a sweep can be resumed or extended. The folder
    keeps the runs of earlier sweeps too, and `load_result` gives them all.

    >>> sweep("bike-realtime", {"grid": {"seed": [0, 1], "optimizer.lr": [0.01, 0.03]}})
    <Sweep of 4 runs>

    Args:
        config: A dict, the path of a YAML file, or the name of a bundled config.
        overrides: Values by dotted key, such as `{"method.name": "nbo"}`.
        out: A folder or URL for the results, the checkpoints and the report.
        callback: Receives a `Progress` after each chunk of work.
    """
    started = time.perf_counter()
    specs, search, select_on = sweep_specs(config, overrides)
    with _job(specs, "sweep", out, callback, started) as job:
        runs = job.run(brackets(job.specs, search, select_on) if search else ())
        seconds = {
            "compile": job.runner.compile_seconds,
            "run": sum(run.seconds["run"] for run in runs),
            "total": time.perf_counter() - started,
        }
        programs = len(program_groups(specs))
        result = Sweep(runs=runs, seconds=seconds, programs=programs, select_on=select_on)
        if job.folder:
            everything = joined([*runs, *job.other_results()])
            _write(job.folder.path, dataclasses.replace(result, runs=everything))
    return result


def load_stream(config: ConfigSource, overrides: Mapping[str, Any] | None = None) -> Stream:
    """The stream that `run` would train on, whole on the device.

    >>> load_stream("bike-pds").task.classes
    4

    Args:
        config: A dict, the path of a YAML file, or the name of a bundled config.
        overrides: Values by dotted key, such as `{"data.holdout": 0}`.
    """
    return run_spec(config, overrides).data.whole()


def _completed(stored: Any, now: Any) -> Any:
    """A stored config section, with the settings that it lacks at any depth taken from `now`."""
    if not (isinstance(stored, dict) and isinstance(now, dict)):
        return stored
    return now | {key: _completed(value, now.get(key)) for key, value in stored.items()}


def sweep_specs(
    config: ConfigSource, overrides: Mapping[str, Any] | None
) -> tuple[list[RunSpec], Halving | None, float | None]:
    """Every distinct run, checked against its data, and the config's `search` and `select_on`."""
    raw, overrides, resolver = read_config(config), overrides or {}, Resolver()
    own = {k: v for k, v in overrides.items() if k.partition(".")[0] in SWEEP_KEYS}
    own = override(raw, own, unread=())
    select_on, search = (
        SELECT_ON.validate(own.get("select_on"), "select_on"),
        read_search(own.get("search")),
    )
    with reading_once():
        each = map(resolver.spec, expand(raw, overrides))
        specs = list({spec.id: spec for spec in each}.values())
    if (search or select_on) and any(spec.scoring.by_task for spec in specs):
        raise InputError(
            "search and select_on judge by the online score, which in a scenario of tasks "
            "rewards forgetting. Remove them, and tune on other seeds."
        )
    if search:
        brackets(specs, search, select_on)  # A stream that is too short is refused now.
    return sharing_rows(specs), search, select_on


class SweepJob:
    """Carries out runs, and keeps each result in the folder as soon as it exists.

    Only the leading process has the `folder`.
    """

    def __init__(
        self, specs: list[RunSpec], folder: Folder | None, runner: Runner, started: float
    ) -> None:
        self.specs, self.folder, self.runner, self.started = specs, folder, runner, started
        found = hosts.from_leader(self._read_results).items()
        self.stored = {id: self._with_files(Result.from_dict(document)) for id, document in found}
        self.done = {id: result for id, result in self.stored.items() if result.status != "stopped"}
        self._finished, runner.watcher.runs_done = set(self.done), len(self.done)
        if folder and self.done:
            _log.warning(
                "Reusing %s of %s results from %s.", len(self.done), len(specs), folder.path
            )

    def run(self, searched: Sequence[Bracket] = ()) -> list[Result]:
        # Scheduling refuses what cannot fit, before anything else is said or done.
        if schedule(self._waiting, len(self.specs)) and hosts.is_leader():
            # Name the devices, since JAX falls back to the CPU if it cannot use an accelerator.
            _log.info("Devices: %d × %s.", jax.device_count(), jax.devices()[0].device_kind)
        for bracket in searched:
            halve(bracket, self.runner, self.stored, self._result_of, self._finish)
        for trained in self.runner.train(self._waiting):
            self._finish(trained.spec, self._result_of(trained))
        if self.folder:
            self.folder.checkpoints.tidy({id for p in self.specs for id in (p.id, p.start_id)})
        for same_data in grouped(self.specs, lambda spec: spec.config.data.text):
            self._align(same_data)
        return [self.done[spec.id] for spec in self.specs]

    def other_results(self) -> Iterator[Result]:
        """The results that earlier sweeps left in the folder, apart from this job's."""
        assert self.folder
        for id in self.folder.runs:
            if id not in self.done and (file := self.folder.result_file(id)).exists():
                yield Result.from_dict(read_versioned(file, results.FORMAT))

    @property
    def _waiting(self) -> list[RunSpec]:
        return [spec for spec in self.specs if spec.id not in self.done]

    def _align(self, specs: list[RunSpec]) -> None:
        """Update stored results' configs, which may have an old data path or lack new settings.

        Otherwise they would be ranked apart from the new results.
        """
        for spec in (spec for spec in specs if spec.id in self.stored):
            result, now = self.done[spec.id], spec.config.to_dict()
            keys = ("protocol", "model", "initial", "method", "optimizer")
            added = {key: _completed(result.config[key], now[key]) for key in keys}
            self.done[spec.id] = dataclasses.replace(result, config=result.config | added)
        found = [self.done[spec.id] for spec in specs]
        if any(result.config["data"] != found[0].config["data"] for result in found):
            data = {"data": specs[0].config.to_dict()["data"]}
            self.done |= {r.id: dataclasses.replace(r, config=r.config | data) for r in found}

    def _read_results(self) -> dict[str, Any]:
        """The stored results that have every file and slice that their config now asks for."""
        found = {}
        for spec in self.specs:
            if self.folder and (file := self.folder.result_file(spec.id)).exists():
                document = read_versioned(file, results.FORMAT)
                kinds, had = Result.from_dict(document).saved_kinds, document["config"]
                files = (self.folder.file(spec.id, FILES[kind]) for kind in kinds)
                asked = (
                    {*getattr(spec.config, key)} <= {*had.get(key, ())}
                    for key in ("save", "slices")
                )
                if all(asked) and all(file.exists() for file in files):
                    found[spec.id] = document
        return found

    def _with_files(self, result: Result) -> Result:
        return (
            result.with_files(functools.partial(self.folder.file, result.id))
            if self.folder
            else result
        )

    def _result_of(self, trained: TrainedRun) -> Result:
        # A single run reports the whole job's time.
        whole = self.runner.compile_seconds, time.perf_counter() - self.started
        return make_result(trained, whole if len(self.specs) == 1 else None)

    def _finish(self, spec: RunSpec, result: Result) -> None:
        is_new = result is not self.stored.get(spec.id)
        # A search may stop a run that an earlier job has finished, and that result must stay.
        is_less = result.status == "stopped" and spec.id in self._finished
        if is_new and self.folder and not is_less:
            self.folder.result_file(spec.id).parent.mkdir(parents=True, exist_ok=True)
            result = result.write_files(functools.partial(self.folder.file, spec.id))
            write_json(self.folder.result_file(spec.id), result.to_dict())
        self.done[spec.id] = result
        self.runner.watcher.runs_done, batches = len(self.done), int(result.counts["batches"] or 0)
        if is_new:
            self.runner.snapshots.discard(spec)
            scores = {name: value for name, value in result.metrics.items() if value is not None}
            whole = {"phase": "done", "done": batches, "total": batches, "metrics": scores}
            self.runner.watcher.report(id=result.id, name=result.name, **whole)


@contextlib.contextmanager
def _job(
    specs: list[RunSpec],
    kind: Literal["run", "sweep"],
    out: str | os.PathLike[str] | None,
    callback: Callback | None,
    started: float,
) -> Iterator[SweepJob]:
    folder = None
    with contextlib.ExitStack() as stack:

        def claim() -> dict[str, str]:
            nonlocal folder
            if out is None:
                return {}
            folder = stack.enter_context(open_folder(out, kind))
            by_id, models = {spec.id: spec for spec in specs}, {spec.start_id for spec in specs}

            def is_same(id: str, stored: str) -> bool:
                assert folder
                file = folder.result_file(stored)
                result = read_versioned(file, results.FORMAT) if file.exists() else None
                return is_same_run(by_id[id], result)

            return folder.claim(list(map(_known_by, specs)), specs[0].description, models, is_same)

        if renamed := hosts.from_leader(claim):
            specs = [dataclasses.replace(spec, stored_id=renamed.get(spec.id)) for spec in specs]
        checkpoints = folder.checkpoints if folder else None
        runner = Runner(len(specs), callback, checkpoints)
        if out is not None:
            stack.enter_context(stop_on_signal(runner.watcher.stop))
        yield SweepJob(specs, folder, runner, started)


def _known_by(spec: RunSpec) -> RunIds:
    is_traced = spec.traced.has_user_code or spec.initial.traced.has_user_code
    named = fingerprint_of(json.dumps(spec.by_names, sort_keys=True)) if is_traced else ""
    by_content, by_names = earlier_ids(spec)
    earlier = by_content, by_names if spec.traced_content else ""
    code = named, tracer() if is_traced else "", earlier
    return RunIds(spec.id, spec.unsliced_id, spec.slices, *code, spec.data.content)


def _write(folder: AnyPath, result: Sweep) -> None:
    write_whole(folder / "results.csv", to_csv([run.to_row() for run in result.runs]))
    for stale in children(folder):
        if re.fullmatch(r"best(-\d+|-per-method)?\.yaml", stale.name):
            stale.unlink()
    for name, config in winning_configs(result):
        write_whole(folder / name, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
    write_json(folder / "result.json", result.to_dict())
