"""The host loop. Between chunks of steps it scores, reports, saves, and stops when asked."""

import collections
import dataclasses
import functools
import itertools
import threading
import time
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import numpy as np

from ocljax.core.randomness import seed_of
from ocljax.core.rows import PyTree, ceil_div
from ocljax.protocols.metrics import Scored
from ocljax.protocols.recorder import Log, Recorder
from ocljax.runner import hosts
from ocljax.runner.initial_models import InitialModels
from ocljax.runner.placement import Placement, TooBigError, Turn, device_bytes, place, schedule
from ocljax.runner.plan import Plan
from ocljax.runner.programs import Programs
from ocljax.runner.progress import Callback, Interrupted, Progress, StopRun
from ocljax.runner.snapshots import Snapshot, Snapshots, lane_of
from ocljax.runner.tracing import WEIGHTS, ProgramKey
from ocljax.storage.arrays import Arrays, filled, under
from ocljax.storage.checkpoints import Checkpoints
from ocljax.storage.program_cache import use_program_cache

T = TypeVar("T")

_FIRST_BUDGET_OF_SMALL_MODELS = 1024
_BRIEF_UPDATES = 30_000  # Fewer take less time than compiling them well would.
_CHUNK_SECONDS = 0.5
# On a CPU each call maps its working memory anew, which can cost a fifth of a deep model's step.
# So slow steps share a call, for as long as a job can still stop within a scheduler's 30 s notice.
_FEW_STEPS, _SLOW_CHUNK_SECONDS = 8, 16


@dataclass(frozen=True)
class Trained:
    """A run that has got as far as it was asked to.

    Attributes:
        served: With `snapshot.state`, only if they were asked for: the weights that predict.
        prepared: The state's fields that follow from the seed and the data.
        compile_seconds: Its share of what the `shared_by` runs of its batch waited for programs.
        was_stopped: A callback stopped it sooner. Its state is then of no use.
    """

    plan: Plan
    snapshot: Snapshot
    served: Arrays
    recorder: Recorder
    prepared: dict[str, PyTree]
    devices: tuple[Any, ...]
    shared_by: int
    compile_seconds: float
    was_stopped: bool

    @property
    def is_sound(self) -> bool:
        return bool(self.snapshot.log["diverged_at"] < 0)


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def program_groups(plans: Iterable[Plan]) -> list[list[Plan]]:
    """Runs that can be mapped together."""
    return grouped(
        plans, lambda p: (p.data, p.key, p.config.metric, p.config.compute, p.keeps_rows)
    )


def scheduled(plans: Iterable[Plan], of: int) -> list[list[Turn]]:
    """For each data set, its turns in a job `of` so many runs. What cannot fit is refused."""
    return [schedule(program_groups(same), of) for same in grouped(plans, lambda p: p.data)]


def briefly_compared(plans: Iterable[Plan]) -> set[ProgramKey]:
    """Where a job has several programs, those that it would spend longer optimising than running.

    They follow from the whole job, and never from what is cached or done, so its bits do too.
    """
    by_key = grouped(plans, lambda plan: plan.key)
    return {same[0].key for same in by_key if len(by_key) > 1 and _are_brief(same)}


def _are_brief(plans: list[Plan]) -> bool:
    updates = itertools.accumulate(plan.protocol.updates(plan.data.host) for plan in plans)
    return all(total <= _BRIEF_UPDATES for total in updates)


class Group:
    """What the runs of one program on one data set share."""

    def __init__(
        self, plan: Plan, placement: Placement, on_rows: Callable[[int, int], None], is_brief: bool
    ) -> None:
        data, compute, layout = plan.data, plan.config.compute, placement.layout
        stream = data.placed(layout, compute, on_rows)
        self.programs = Programs(plan, layout, stream, device_bytes(compute), is_brief)
        self.recorder = plan.protocol.recorder(data.host, plan.scoring)
        self._latest: tuple[Any, Any] = (None, None)

    def prepared(self, plan: Plan) -> dict[str, PyTree]:
        """Runs with the same seed and labels come one after another, so the last one is kept."""
        latest, key = self._latest, (plan.config.seed, plan.traced.protocol.text)
        if latest[0] != key:
            prepared = plan.protocol.prepare(seed_of(plan.config.seed), plan.data.padded)
            latest = self._latest = (key, jax.tree.map(np.asarray, prepared))
        return latest[1]


class Runner:
    """Trains the runs of one job.

    Attributes:
        stop: Set it to have every run save and raise `Interrupted`.
        runs_done: With `runs`, what callbacks are told of the whole job.
        compile_seconds: The time that tracing and compiling have taken, summed over threads.
        snapshots: Where its unfinished runs wait.
    """

    def __init__(
        self,
        runs: int = 1,
        callback: Callback | None = None,
        checkpoints: Checkpoints | None = None,
        brief: Container[ProgramKey] = (),
    ) -> None:
        use_program_cache()
        self.runs, self.runs_done, self.compile_seconds = runs, 0, 0.0
        self.stop, self._lock = threading.Event(), threading.Lock()
        self._callback, self._initial, self._brief = callback, InitialModels(), brief
        self.snapshots = Snapshots(checkpoints)
        self._is_watched = any(hosts.largest(callback is not None))

    def train(
        self,
        plans: Sequence[Plan],
        start: Mapping[str, Snapshot] | None = None,
        until: float = 1.0,
        *,
        states: bool = False,
    ) -> Iterator[Trained]:
        """Take runs to the share `until` of their stream, and give each as it gets there.

        A run begins from its snapshot in `start`, or else from the one that is kept, or else from
        its initial model, which is trained first if need be.

        Args:
            states: Whether to bring their states back from the devices, as well as their logs.
        """
        start, by_data = start or {}, scheduled(plans, self.runs)
        for turns in by_data:
            same_data = [plan for turn in turns for group, _ in turn for plan in group]
            fresh = [p for p in same_data if p.id not in start and p not in self.snapshots]
            self._train_initial_models(fresh)
            for turn in turns:
                yield from self._train_turn(turn, start, until, states)
            if len(by_data) > 1:
                same_data[0].data.release()

    def predict(self, plan: Plan, weights: Arrays, ids: np.ndarray) -> Scored:
        """The rows' predictions beside the truth."""
        group = self._group(plan, place(plan, 1, self.runs))
        model, weights = group.programs.layout.stack([(plan.traced.model, weights)])
        predicted = group.programs.predict(model, weights, ids)[0]
        return group.recorder.beside_truth(ids, group.recorder.in_own_units(predicted))

    def tell(
        self, id: str, name: str, phase: str, done: int, total: int, metrics: Any = None
    ) -> bool:
        """Whether the callback asks for this run to stop."""
        if not self._callback:
            return False
        fields: dict[str, Any] = {"phase": phase, "done": done, "total": total, "runs": self.runs}
        with self._lock:
            try:
                self._callback(
                    Progress(
                        id=id, name=name, metrics=metrics or {}, runs_done=self.runs_done, **fields
                    )
                )
            except StopRun:
                return phase == "stream"
        return False

    def _train_initial_models(self, plans: list[Plan]) -> None:
        distinct = {plan.start_id: plan for plan in plans if plan.starts_trained}
        needed = [plan.initial for plan in distinct.values() if plan not in self._initial]
        for trained in self._train_groups(program_groups(needed), {}, 1.0, states=True):
            weights = trained.served
            if not trained.is_sound:
                # Its training was cut short, so no run may take it for a sound model.
                weights = weights | {
                    name: x * np.nan for name, x in weights.items() if name.startswith("params")
                }
            self._initial.put(distinct[trained.plan.id], weights)

    def _group(self, plan: Plan, placement: Placement) -> Group:
        def on_rows(done: int, total: int) -> None:
            if self.stop.is_set():
                raise Interrupted
            self.tell(plan.data.identity, plan.config.model.name, "features", done, total)

        # A user's method compiles anew after each edit.
        is_trial = self.runs == 1 and bool(plan.traced.method.user_code()) and _are_brief([plan])
        return Group(plan, placement, on_rows, is_trial or plan.key in self._brief)

    def _train_groups(
        self, groups: list[list[Plan]], start: Mapping[str, Snapshot], until: float, states: bool
    ) -> Iterator[Trained]:
        for turn in schedule(groups, self.runs):
            yield from self._train_turn(turn, start, until, states)

    def _train_turn(
        self, turn: Turn, start: Mapping[str, Snapshot], until: float, states: bool
    ) -> Iterator[Trained]:
        """Divide each group into batches, and run as many at once as the devices have room for."""
        tasks = []
        for plans, placement in turn:
            group, size = self._group(plans[0], placement), placement.size
            plans = sorted(plans, key=lambda plan: (plan not in self.snapshots, _trip_counts(plan)))
            batches = (plans[first : first + size] for first in range(0, len(plans), size))
            train = functools.partial(self._train_batch, group, start, until, states, size)
            tasks.append([functools.partial(train, batch) for batch in batches])
        apart = len({placement.layout.devices for _, placement in turn})
        threads = apart if apart > 1 else min(placement.threads for _, placement in turn)
        if threads == 1 or sum(map(len, tasks)) == 1:
            for task in itertools.chain(*tasks):
                yield from task()
        else:
            # Groups take turns, so that their programs compile side by side.
            in_turns = (task for row in itertools.zip_longest(*tasks) for task in row if task)
            yield from _in_threads(in_turns, threads, self.stop)

    def _train_batch(
        self,
        group: Group,
        start: Mapping[str, Snapshot],
        until: float,
        states: bool,
        size: int,
        plans: list[Plan],
    ) -> list[Trained]:
        """Runs that are in step share a program. If that does not fit, they are halved."""
        if self.stop.is_set() and hosts.alone():
            raise Interrupted
        lanes, compiled = group.programs.layout.lanes, group.programs.compile_seconds
        waiting = {plan: self._beginning(group, plan, start.get(plan.id)) for plan in plans}
        in_step = grouped(plans, lambda plan: group.recorder.moment(waiting[plan].log))
        batches = [(batch, size if len(in_step) == 1 else len(batch)) for batch in in_step]
        trained = []
        while batches:
            batch, size = batches.pop(0)
            try:
                width = ceil_div(size, lanes) * lanes
                trained += self._loop(group, batch, waiting, width, until, states)
            except TooBigError:
                if size <= lanes or not waiting[batch[0]].state:
                    raise
                half = ceil_div(size, 2)
                batches[:0] = [(batch[i : i + half], half) for i in range(0, len(batch), half)]
        compiled = group.programs.compile_seconds - compiled
        with self._lock:
            self.compile_seconds += compiled
        return [dataclasses.replace(t, compile_seconds=compiled / len(plans)) for t in trained]

    def _beginning(self, group: Group, plan: Plan, snapshot: Snapshot | None) -> Snapshot:
        """Where a run goes on from, with a whole log that has a leading axis."""
        if (snapshot := snapshot or self.snapshots.get(plan)) is None:
            weights = self._initial.get(plan) if plan.starts_trained else self._random(group, plan)
            snapshot = Snapshot({WEIGHTS + name: x for name, x in weights.items()})
        log = group.recorder.new_log(1)
        for name, value in snapshot.log.items():
            log[name][0] = value
        return dataclasses.replace(snapshot, log=log)

    def _random(self, group: Group, plan: Plan) -> Arrays:
        """Weights from the seed, with any pretrained tensors in place."""
        if plan not in self._initial:
            programs, lanes = group.programs, group.programs.layout.lanes
            model, seeds = programs.layout.stack([(plan.traced.model, plan.config.seed)] * lanes)
            weights = lane_of(programs.layout.fetch(programs.init(model, seeds)), 0)
            weights = plan.key.model.with_pretrained(weights)
            if plan.is_initial or plan.key.weight_bytes > 2**20:
                return weights
            self._initial.put(plan, weights)
        return self._initial.get(plan)

    def _loop(
        self,
        group: Group,
        plans: list[Plan],
        begun: dict[Plan, Snapshot],
        width: int,
        until: float,
        states: bool,
    ) -> list[Trained]:
        """One batch of runs, in `width` lanes. Copies of the last run fill those that are spare."""
        programs, recorder, compute = group.programs, group.recorder, plans[0].config.compute
        layout, lanes = programs.layout, plans + plans[-1:] * (width - len(plans))
        prepared = [group.prepared(plan) for plan in lanes]
        fixed = config, _ = layout.stack([*zip((p.traced for p in lanes), prepared, strict=True)])
        state = _whole_state(programs, config, [begun[plan].state for plan in lanes])
        log = {k: np.concatenate([begun[p].log[k] for p in lanes]) for k in begun[plans[0]].log}
        is_small = plans[0].data.is_dense
        budget = compute.chunk_steps or (_FIRST_BUDGET_OF_SMALL_MODELS if is_small else 1)
        saved, writing, stopped = time.monotonic(), None, dict[int, Log]()

        def clock() -> float:
            return time.perf_counter() - programs.compile_seconds

        while True:
            started = clock()
            if (ids := recorder.rows_to_score(log)) is not None:
                recorder.record_scores(log, programs.score(config, state, ids))
            scored, updates = clock(), log["updates"].max()
            log["run_seconds"] += (scored - started) / len(plans)
            going = (
                log["diverged_at"][lane] < 0 and lane not in stopped for lane in range(len(plans))
            )
            if recorder.has_reached(log, until) or not any(going):
                break

            steps = recorder.chunk_budget(
                log, budget, until, self._is_watched and not compute.chunk_steps
            )
            state, report = programs.advance(fixed, state, log["position"][0], steps)
            seconds = clock() - scored
            for plan in plans:  # A large model's first weights must not stay in memory.
                begun[plan] = dataclasses.replace(begun[plan], state={})
            recorder.record_chunk(log, report, seconds / width)
            log["run_seconds"] += (clock() - scored) / len(plans)
            stopped |= self._tell_chunk(plans, recorder, log, stopped)

            is_due = time.monotonic() - saved >= compute.checkpoint_seconds
            is_busy = writing is not None and not writing.done()
            seconds, due, busy, stopping = hosts.largest(
                seconds, is_due, is_busy, self.stop.is_set()
            )
            if self.snapshots.are_saved and (
                stopping or (due and not busy and not recorder.has_reached(log, 1))
            ):
                _wait(writing)
                writing = self.snapshots.start_saving(plans, layout.fetch(state), log)
                saved = time.monotonic()
            if stopping:
                _wait(writing)
                raise Interrupted
            if not compute.chunk_steps:
                budget = paced(budget, seconds, log["updates"].max() - updates)

        _wait(writing)
        serves = states or any("weights" in plan.config.save for plan in plans)
        served = layout.fetch(programs.serve(config, state)) if serves else {}
        state = layout.fetch(state) if states else {}
        return [
            Trained(
                plan,
                Snapshot(
                    lane_of(state, lane), stopped.get(lane) or lane_of(log, lane), begun[plan].notes
                ),
                lane_of(served, lane),
                recorder,
                prepared[lane],
                layout.devices,
                shared_by=len(plans),
                compile_seconds=0.0,
                was_stopped=lane in stopped,
            )
            for lane, plan in enumerate(plans)
        ]

    def _tell_chunk(
        self, plans: list[Plan], recorder: Recorder, log: Log, stopped: Container[int]
    ) -> dict[int, Log]:
        """Returns the logs, by lane, of the runs that the callback has stopped."""
        stops = [False] * len(plans)
        for lane, plan in enumerate(plans if self._callback else []):
            if lane in stopped:
                continue
            latest = {k: float(v) for k, v in recorder.latest(log, lane).items() if np.isfinite(v)}
            phase = "initial" if plan.is_initial else "stream"
            stops[lane] = self.tell(plan.id, plan.name, phase, *recorder.progress(log), latest)
        if recorder.has_reached(log, 1):
            return {}
        lanes = (lane for lane, stop in enumerate(hosts.largest(*stops)) if stop)
        return {lane: {name: x[lane, ...].copy() for name, x in log.items()} for lane in lanes}


def _whole_state(programs: Programs, config: PyTree, begun: list[Arrays]) -> Arrays:
    """The runs' states on the devices. What they do not hold comes from a fresh start."""
    layout, shapes = programs.layout, programs.key.state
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


def _trip_counts(plan: Plan) -> tuple[float, ...]:
    """With equal trip counts no neighbour waits, and with one seed they share their reads."""
    epochs = [value for value in plan.traced.method.leaves if isinstance(value, int)]
    return (*epochs, plan.config.protocol["alpha"], plan.config.seed)


def paced(budget: int, seconds: float, updates: int) -> int:
    """Aim at chunks long enough to hide the host, and short enough to stop promptly."""
    if seconds > (_SLOW_CHUNK_SECONDS if budget <= _FEW_STEPS else 4 * _CHUNK_SECONDS):
        return max(budget // 2, 1)
    # A chunk that ended early says nothing of how long a full one takes.
    was_full = updates == 0 or 2 * updates >= budget
    short = _SLOW_CHUNK_SECONDS / 2 if 2 * budget <= _FEW_STEPS else _CHUNK_SECONDS
    return min(2 * budget, 2**16) if was_full and seconds < short else budget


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
        # Those that were only told to stop hide the one that knows why.
        raise min(errors, key=lambda error: isinstance(error, Interrupted))
