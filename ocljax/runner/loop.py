"""The host's loop over one batch of runs: score, plan, take a chunk of steps, report and save."""

import dataclasses
import time
from collections.abc import Container
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np

from ocljax.core.rows import PyTree
from ocljax.protocols.protocol import Position, Prepared, position_of
from ocljax.protocols.recorder import Log, Recorder
from ocljax.runner import hosts
from ocljax.runner.functions import WEIGHTS
from ocljax.runner.planning import Planner, Rows
from ocljax.runner.programs import Programs
from ocljax.runner.progress import Interrupted, Watcher
from ocljax.runner.snapshots import Snapshot, Snapshots, lane_of
from ocljax.runner.spec import RunSpec
from ocljax.storage.arrays import Arrays, filled, under

_CHUNK_SECONDS = 0.5
# On a CPU each call maps its working memory anew, which can cost a fifth of a deep model's step. So
# even slow steps are run several to a call, as long as the job can still stop within a scheduler's
# 30 s notice.
_FEW_STEPS, _SLOW_CHUNK_SECONDS = 8, 16


@dataclass(frozen=True)
class TrainedRun:
    """A run that has been trained as far as was asked.

    Attributes:
        served: The weights that predict. Empty, as `snapshot.state` is, unless asked for.
        compile_seconds: This run's share of the compile time of its batch of `shared_by` runs.
        was_stopped: Whether a callback stopped the run early. Its state is then unusable.
    """

    spec: RunSpec
    snapshot: Snapshot
    served: Arrays
    recorder: Recorder
    prepared: Prepared
    devices: tuple[Any, ...]
    shared_by: int
    compile_seconds: float
    was_stopped: bool

    @property
    def is_sound(self) -> bool:
        return bool(self.snapshot.log["diverged_at"] < 0)


@dataclass(frozen=True)
class HostLoop:
    """Trains the runs of one program on one data set.

    Attributes:
        shares_plans: Whether the runs within each batch all read the same rows.
    """

    programs: Programs
    planner: Planner
    recorder: Recorder
    shares_plans: bool
    watcher: Watcher
    snapshots: Snapshots

    def train(
        self,
        specs: list[RunSpec],
        begun: dict[RunSpec, Snapshot],
        width: int,
        until: float,
        states: bool,
    ) -> list[TrainedRun]:
        """Train one batch of runs, padded to `width` with copies of the last run."""
        programs, recorder, compute = self.programs, self.recorder, specs[0].config.compute
        layout, lanes = programs.layout, specs + specs[-1:] * (width - len(specs))
        rows = list(map(self.planner.rows_of, lanes))
        config = layout.stack([spec.traced for spec in lanes])
        state = _whole_state(programs, config, [begun[spec].state for spec in lanes])
        log = {k: np.concatenate([begun[s].log[k] for s in lanes]) for k in begun[specs[0]].log}
        # A copy, because on a CPU the fetched arrays are the ones that the next chunk overwrites.
        position = {name: x.copy() for name, x in layout.fetch(position_of(state)).items()}
        room = programs.room(width)
        budget = compute.chunk_steps or (room if specs[0].data.is_dense else 1)
        saved, writing, stopped = time.monotonic(), None, dict[int, Log]()

        def clock() -> float:
            return time.perf_counter() - programs.compile_seconds

        while True:
            started = clock()
            if (ids := recorder.rows_to_score(log)) is not None:
                recorder.record_scores(log, programs.score(config, state, ids))
            scored, updates = clock(), log["updates"].max()
            log["run_seconds"] += (scored - started) / len(specs)
            going = (log["diverged_at"][n] < 0 and n not in stopped for n in range(len(specs)))
            if recorder.has_reached(log, until) or not any(going):
                break

            is_watched = self.watcher.is_watched and not compute.chunk_steps
            budget = min(budget, room)
            steps = recorder.chunk_budget(log, budget, until, is_watched)
            state, report = self._advance(rows, config, state, position, log, steps)
            position, seconds = position_of(report), clock() - scored
            for spec in specs:  # A large model's first weights must not stay in memory.
                begun[spec] = dataclasses.replace(begun[spec], state={})
            recorder.record_chunk(log, report, seconds / width)
            log["run_seconds"] += (clock() - scored) / len(specs)
            stopped |= self._report_progress(specs, log, stopped)

            is_due = time.monotonic() - saved >= compute.checkpoint_seconds
            is_busy = writing is not None and not writing.done()
            seconds, due, busy, stopping = hosts.largest(
                seconds, is_due, is_busy, self.watcher.stop.is_set()
            )
            if self.snapshots.are_saved and (
                stopping or (due and not busy and not recorder.has_reached(log, 1))
            ):
                _wait(writing)
                writing = self.snapshots.start_saving(specs, layout.fetch(state), log)
                saved = time.monotonic()
            if stopping:
                _wait(writing)
                raise Interrupted
            if not compute.chunk_steps:
                budget = paced(budget, seconds, log["updates"].max() - updates)

        _wait(writing)
        serves = states or any("weights" in spec.config.save for spec in specs)
        served = layout.fetch(programs.serve(config, state)) if serves else {}
        state = layout.fetch(state) if states else {}
        return [
            TrainedRun(
                spec,
                Snapshot(
                    lane_of(state, lane), stopped.get(lane) or lane_of(log, lane), begun[spec].notes
                ),
                lane_of(served, lane),
                recorder,
                rows[lane].prepared,
                layout.devices,
                shared_by=len(specs),
                compile_seconds=0.0,
                was_stopped=lane in stopped,
            )
            for lane, spec in enumerate(specs)
        ]

    def _advance(
        self,
        rows: list[Rows],
        config: PyTree,
        state: Arrays,
        position: Position,
        log: Log,
        steps: int,
    ) -> tuple[Arrays, Arrays]:
        """Plan and run a chunk. While it runs, plan the next one and prefetch its rows."""
        room = self.programs.room(len(rows))

        def plan(positions: list[Position], budgets: list[int]) -> list[PyTree]:
            each = zip(rows, positions, budgets, strict=True)
            return [self.planner.plan(*lane, room) for lane in each]

        def distinct(chunks: list[PyTree]) -> list[PyTree]:
            is_one = self.shares_plans and all(chunk is chunks[0] for chunk in chunks)
            return chunks[:1] if is_one else chunks

        now = [lane_of(position, lane) for lane in range(len(rows))]
        chunks = plan(now, [0 if self.recorder.is_waiting(log, own) else steps for own in now])
        state, report = self.programs.advance(config, state, distinct(chunks))
        following = [own | chunk.after for own, chunk in zip(now, chunks, strict=True)]
        self.programs.read_ahead(distinct(plan(following, [steps] * len(rows))))
        return state, self.programs.layout.fetch(report)

    def _report_progress(
        self, specs: list[RunSpec], log: Log, stopped: Container[int]
    ) -> dict[int, Log]:
        """Returns the logs, by lane, of the runs that the callback has stopped."""
        stops = [
            lane not in stopped and self.watcher.report_chunk(spec, self.recorder, log, lane)
            for lane, spec in enumerate(specs)
        ]
        if self.recorder.has_reached(log, 1):
            return {}
        lanes = (lane for lane, stop in enumerate(hosts.largest(*stops)) if stop)
        return {lane: {name: x[lane, ...].copy() for name, x in log.items()} for lane in lanes}


def _whole_state(programs: Programs, config: PyTree, begun: list[Arrays]) -> Arrays:
    """Stack the runs' states on the devices, taking any missing arrays from a fresh start."""
    layout, shapes = programs.layout, programs.functions.state
    if all(
        s.keys() == shapes.keys() and all(s[k].shape == shapes[k].shape for k in s) for s in begun
    ):
        return layout.stack([filled(shapes, state) for state in begun])
    weights = [filled(under(WEIGHTS, shapes), under(WEIGHTS, state)) for state in begun]
    state = programs.start(config, layout.stack(weights))
    if all(len(own) == len(weights[0]) for own in begun):
        return state
    fetched, whole = layout.fetch(state), []
    for lane, own in enumerate(begun):
        fresh = lane_of(fetched, lane)
        whole.append(filled(fresh, fresh | own))
    return layout.stack(whole)


def _wait(writing: Future | None) -> None:
    if writing:
        writing.result()


def paced(budget: int, seconds: float, updates: int) -> int:
    """The next chunk's steps: enough to hide the host's overhead, few enough to stop promptly."""
    if seconds > (_SLOW_CHUNK_SECONDS if budget <= _FEW_STEPS else 4 * _CHUNK_SECONDS):
        return max(budget // 2, 1)
    # A chunk that ended early says nothing of how long a full one takes.
    was_full = updates == 0 or 2 * updates >= budget
    short = _SLOW_CHUNK_SECONDS / 2 if 2 * budget <= _FEW_STEPS else _CHUNK_SECONDS
    return 2 * budget if was_full and seconds < short else budget
