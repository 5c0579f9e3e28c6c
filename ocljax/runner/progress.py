"""What a run tells its caller between chunks of work, and how it is asked to stop."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, TypeAlias

import numpy as np

from ocljax.protocols.recorder import Log, Recorder
from ocljax.runner import hosts
from ocljax.runner.spec import RunSpec


@dataclass(frozen=True, kw_only=True)
class Progress:
    """One run's position. In a sweep, callbacks come from several threads, one at a time.

    Attributes:
        id: The run's id, as in its result. Initial models and features have ids of their own.
        phase: `features`, `initial`, `stream` or `done`.
        done: Rows, steps, periods or batches so far, out of `total`.
        metrics: What is new since the last call, such as `online` and `loss`.
        runs_done: How many runs of the job have finished, out of `runs`.
    """

    id: str
    name: str
    phase: str
    done: int
    total: int
    metrics: dict[str, float] = field(default_factory=dict)
    runs_done: int = 0
    runs: int = 1


Callback: TypeAlias = Callable[[Progress], None]


class StopRun(Exception):
    """Raise it from a callback, in the `stream` phase, to stop that run alone.

    The run's result has the status `stopped`, and the rest of the sweep goes on.
    """


class Interrupted(KeyboardInterrupt):
    """The job stopped on request, after saving what it could."""


class Watcher:
    """Reports a job's progress to its callback, and holds the flag that stops the job.

    Attributes:
        stop: Set it to have every run save and raise `Interrupted`.
        is_watched: Whether any of the job's processes has a callback.
    """

    def __init__(self, runs: int, callback: Callback | None) -> None:
        self.runs, self.runs_done, self._callback = runs, 0, callback
        self.stop, self._lock = threading.Event(), threading.Lock()
        self.is_watched = any(hosts.largest(callback is not None))

    def report(self, **fields: Any) -> bool:
        """Call the callback with `Progress(**fields)`. Returns whether it stops that run."""
        if not self._callback:
            return False
        with self._lock:
            try:
                self._callback(Progress(runs=self.runs, runs_done=self.runs_done, **fields))
            except StopRun:
                return fields["phase"] == "stream"
        return False

    def report_chunk(self, spec: RunSpec, recorder: Recorder, log: Log, lane: int) -> bool:
        if not self._callback:
            return False
        latest = {k: float(v) for k, v in recorder.latest(log, lane).items() if np.isfinite(v)}
        (done, total), phase = recorder.progress(log), "initial" if spec.is_initial else "stream"
        return self.report(
            id=spec.id, name=spec.name, phase=phase, done=done, total=total, metrics=latest
        )

    def report_features(self, spec: RunSpec, done: int, total: int) -> None:
        if self.stop.is_set():
            raise Interrupted
        name = spec.config.model.name
        self.report(id=spec.data.identity, name=name, phase="features", done=done, total=total)


@contextlib.contextmanager
def stop_on_signal(stop: threading.Event) -> Iterator[None]:
    """Set `stop` on the first SIGINT or SIGTERM. A second signal goes to the previous handler."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def request_stop(number: int, frame: FrameType | None) -> None:
        stop.set()
        restore()

    previous = {n: signal.signal(n, request_stop) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        restore()
