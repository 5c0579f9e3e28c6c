"""Training a job's runs: their initial models first, then batch by batch, in threads."""

import collections
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from ocljax.core.rows import ceil_div
from ocljax.protocols.metrics import Scored
from ocljax.runner import hosts
from ocljax.runner.functions import WEIGHTS
from ocljax.runner.initial_models import InitialModels
from ocljax.runner.layout import TooBigError, device_bytes, within
from ocljax.runner.loop import HostLoop, TrainedRun
from ocljax.runner.placement import Placement, Wave, grouped, place, schedule
from ocljax.runner.planning import Planner
from ocljax.runner.programs import Programs
from ocljax.runner.progress import Callback, Interrupted, Watcher
from ocljax.runner.snapshots import Snapshot, Snapshots, lane_of
from ocljax.runner.spec import RunSpec
from ocljax.storage.arrays import Arrays
from ocljax.storage.checkpoints import Checkpoints
from ocljax.storage.program_cache import use_program_cache

T = TypeVar("T")


class Runner:
    """Trains the runs of one job.

    Attributes:
        compile_seconds: The time that tracing and compiling have taken, summed over threads.
        snapshots: The saved states of unfinished runs.
    """

    def __init__(
        self,
        runs: int = 1,
        callback: Callback | None = None,
        checkpoints: Checkpoints | None = None,
    ) -> None:
        use_program_cache()
        self.watcher, self.snapshots = Watcher(runs, callback), Snapshots(checkpoints)
        self.compile_seconds, self._lock, self._initial = 0.0, threading.Lock(), InitialModels()

    def train(
        self,
        specs: Sequence[RunSpec],
        start: Mapping[str, Snapshot] | None = None,
        until: float = 1.0,
        *,
        states: bool = False,
    ) -> Iterator[TrainedRun]:
        """Train runs up to the fraction `until` of their stream, and yield each as it gets there.

        A run begins from its snapshot in `start`, or else from one in `self.snapshots`, or else
        from its initial model, which is trained first if need be.

        Args:
            states: Whether to bring their states back from the devices, as well as their logs.
        """
        start, by_data = start or {}, schedule(specs, self.watcher.runs)
        yield from (spec.train_on_host(self.watcher) for spec in specs if not spec.has_program)
        for waves in by_data:
            same_data = [spec for wave in waves for group, _ in wave for spec in group]
            fresh = [s for s in same_data if s.id not in start and s not in self.snapshots]
            self._train_initial_models(fresh)
            for wave in waves:
                yield from self._train_wave(wave, start, until, states)
            if len(by_data) > 1:
                same_data[0].data.release()

    def predict(self, spec: RunSpec, weights: Arrays, ids: np.ndarray) -> Scored:
        """Predict the rows `ids` with `weights`, and pair the predictions with their targets."""
        loop = self._loop_for([[spec]], place(spec, 1, self.watcher.runs))
        model, weights = loop.programs.layout.stack([(spec.traced.model, weights)])
        predicted = loop.programs.predict(model, weights, ids)[0]
        return loop.recorder.beside_truth(ids, loop.recorder.in_own_units(predicted))

    def _train_initial_models(self, specs: list[RunSpec]) -> None:
        distinct = {spec.start_id: spec for spec in specs if spec.starts_trained}
        needed = [spec.initial for spec in distinct.values() if spec not in self._initial]
        for wave in itertools.chain(*schedule(needed, self.watcher.runs)):
            for trained in self._train_wave(wave, {}, 1.0, states=True):
                weights = trained.served
                if not trained.is_sound:
                    # Make the weights NaN, so that every run that starts from them diverges too.
                    weights |= {k: x * np.nan for k, x in weights.items() if k.startswith("params")}
                self._initial.put(distinct[trained.spec.id], weights)

    def _train_wave(
        self, wave: Wave, start: Mapping[str, Snapshot], until: float, states: bool
    ) -> Iterator[TrainedRun]:
        """Divide each group into batches, and run as many at once as the devices have room for."""
        tasks = []
        for specs, placement in wave:
            # Batch resumed runs apart from new ones, since they are mostly at the same step.
            parts = grouped(specs, lambda spec: spec in self.snapshots)
            batches = [batch for part in parts for batch in placement.batches(part)]
            loop = self._loop_for(batches, placement)
            train = functools.partial(self._train_batch, loop, start, until, states, placement.size)
            tasks.append([functools.partial(train, batch) for batch in batches])
        apart = len({placement.layout.devices for _, placement in wave})
        threads = apart if apart > 1 else min(placement.threads for _, placement in wave)
        if threads == 1 or sum(map(len, tasks)) == 1:
            for task in itertools.chain(*tasks):
                yield from task()
        else:
            # Groups take turns, so that their programs compile side by side.
            in_turns = (task for row in itertools.zip_longest(*tasks) for task in row if task)
            yield from _in_threads(in_turns, threads, self.watcher.stop)

    def _loop_for(self, batches: list[list[RunSpec]], placement: Placement) -> HostLoop:
        spec, layout = batches[0][0], placement.layout
        data, compute = spec.data, spec.config.compute
        on_rows = functools.partial(self.watcher.report_features, spec)
        with within(memory := device_bytes(compute)):
            programs = Programs(spec, layout, data.placed(layout, compute, on_rows), memory)
        return HostLoop(
            programs,
            Planner(data.padded, placement.size * placement.threads),
            spec.protocol.recorder(data.host, spec.scoring),
            all(len({spec.rows_key for spec in batch}) == 1 for batch in batches),
            self.watcher,
            self.snapshots,
        )

    def _train_batch(
        self,
        loop: HostLoop,
        start: Mapping[str, Snapshot],
        until: float,
        states: bool,
        size: int,
        specs: list[RunSpec],
    ) -> list[TrainedRun]:
        """Train runs that are at the same step together, halving a batch that does not fit."""
        if self.watcher.stop.is_set() and hosts.alone():
            raise Interrupted
        programs, trained = loop.programs, []
        lanes, compiled = programs.layout.lanes, programs.compile_seconds

        def beginnings(specs: list[RunSpec]) -> dict[RunSpec, Snapshot]:
            with within(programs.memory):
                return {spec: self._beginning(loop, spec, start.get(spec.id)) for spec in specs}

        waiting = beginnings(specs)
        in_step = grouped(specs, lambda spec: loop.recorder.moment(waiting[spec].log))
        keeps_size = len(in_step) == 1 or programs.layout.mapping == "vmap"
        batches = [(batch, size if keeps_size else len(batch)) for batch in in_step]
        while batches:
            batch, size = batches.pop(0)
            try:
                with within(programs.memory):
                    width = ceil_div(size, lanes) * lanes
                    trained += loop.train(batch, waiting, width, until, states)
            except TooBigError:
                # A host that runs out of memory mid-run cannot tell the others to halve too.
                if size <= lanes or not (hosts.alone() or waiting[batch[0]].state):
                    raise
                waiting |= beginnings([spec for spec in batch if not waiting[spec].state])
                half = ceil_div(size, 2)
                batches[:0] = [(batch[i : i + half], half) for i in range(0, len(batch), half)]
        compiled = loop.programs.compile_seconds - compiled
        with self._lock:
            self.compile_seconds += compiled
        return [dataclasses.replace(t, compile_seconds=compiled / len(specs)) for t in trained]

    def _beginning(self, loop: HostLoop, spec: RunSpec, snapshot: Snapshot | None) -> Snapshot:
        """The snapshot that a run starts from, with a complete log that has an axis of runs."""
        if (snapshot := snapshot or self.snapshots.get(spec)) is None:
            is_trained = spec.starts_trained
            weights = self._initial.get(spec) if is_trained else self._random(loop.programs, spec)
            snapshot = Snapshot({WEIGHTS + name: x for name, x in weights.items()})
        log = loop.recorder.new_log(1)
        for name, value in snapshot.log.items():
            log[name][0] = value
        return dataclasses.replace(snapshot, log=log)

    def _random(self, programs: Programs, spec: RunSpec) -> Arrays:
        """Weights from the seed, with any pretrained tensors in place."""
        if spec not in self._initial:
            layout = programs.layout
            model, seeds = layout.stack([(spec.traced.model, spec.config.seed)] * layout.lanes)
            weights = lane_of(layout.fetch(programs.init(model, seeds)), 0)
            weights = spec.functions.model.with_pretrained(weights)
            if spec.is_initial or spec.functions.weight_bytes > 2**20:
                return weights
            self._initial.put(spec, weights)
        return self._initial.get(spec)


def _in_threads(
    tasks: Iterator[Callable[[], list[T]]], threads: int, stop: threading.Event
) -> Iterator[T]:
    """The tasks' results in order. If one fails the others are stopped, and its error is raised."""

    def run_or_stop_all(task: Callable[[], list[T]]) -> list[T]:
        try:
            return task()
        except BaseException:
            stop.set()
            raise

    errors: list[BaseException] = []
    with ThreadPoolExecutor(threads, "ocljax-run") as pool:
        running = collections.deque(pool.submit(run_or_stop_all, task) for task in tasks)
        try:
            while running:
                future = running.popleft()
                if error := future.exception():
                    errors.append(error)
                else:
                    yield from future.result()
        finally:
            if running:
                stop.set()
    if errors:
        # Raise the real error, and not the `Interrupted` that it caused in the other threads.
        raise min(errors, key=lambda error: isinstance(error, Interrupted))
