"""Taking a group of same-shaped runs through one kind of training, a cohort at a time."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import jax
import numpy as np

from ocljax.core.model import Weights
from ocljax.core.rows import PyTree, ceil_div
from ocljax.core.stream import Stream
from ocljax.experiment import hosts
from ocljax.experiment.cohorts import divide
from ocljax.experiment.courses.course import Course, Log
from ocljax.experiment.devices import Layout, device_bytes
from ocljax.experiment.driver import Driver
from ocljax.experiment.folder import Folder
from ocljax.experiment.interrupts import Interrupted
from ocljax.experiment.plan import Plan, Shape, abstract_state
from ocljax.experiment.programs import Programs, TooBigError
from ocljax.experiment.spec import stack

_FIRST_BUDGET_OF_SMALL_MODELS = 1024


@dataclass(frozen=True, kw_only=True)
class Stage:
    """Trains initial models, or runs a protocol, for plans that share their data and shape.

    Attributes:
        interrupted: The ids in each cohort that has a checkpoint. Those resume as they were.
        weights_of: What a plan starts from, on the host.
        finish: Receives each cohort's plans, driver, final state and log.
    """

    course: Course
    layout: Layout
    stream: Stream
    folder: Folder | None
    interrupted: list[list[str]]
    stop: threading.Event
    id_of: Callable[[Plan], str]
    shape_of: Callable[[Plan], Shape]
    weights_of: Callable[[Plan], Weights]
    on_chunk: Callable[[list[Plan], Log], None]
    finish: Callable[[list[Plan], Driver, PyTree, Log], None]

    def run(self, plans: list[Plan]) -> None:
        fresh = {self.id_of(plan): plan for plan in plans}
        resumed = [
            [fresh.pop(run) for run in ids] for ids in self.interrupted if fresh.keys() >= set(ids)
        ]
        waiting = list(fresh.values())
        division = divide(self.shape_of(plans[0]), plans[0], self.layout, max(len(waiting), 1))
        size = division.size
        cohorts = [(cohort, len(cohort)) for cohort in resumed]
        cohorts += [(waiting[first : first + size], size) for first in range(0, len(waiting), size)]
        if division.threads == 1 or len(cohorts) == 1:
            for cohort in cohorts:
                self._run_or_halve(*cohort)
        else:
            self._run_in_threads(cohorts, division.threads)

    def _run_in_threads(self, cohorts: list[tuple[list[Plan], int]], threads: int) -> None:
        def run_or_stop_all(cohort: tuple[list[Plan], int]) -> None:
            try:
                self._run_or_halve(*cohort)
            except BaseException:
                self.stop.set()
                raise

        with ThreadPoolExecutor(threads, "ocljax-run") as pool:
            try:
                running = [pool.submit(run_or_stop_all, cohort) for cohort in cohorts]
                errors = [error for future in running if (error := future.exception())]
            except KeyboardInterrupt:
                self.stop.set()
                raise
        if errors:
            # Those that were only told to stop hide the one that knows why.
            raise min(errors, key=lambda error: isinstance(error, Interrupted))

    def _run_or_halve(self, plans: list[Plan], size: int) -> None:
        try:
            self._run_cohort(plans, ceil_div(size, self.layout.lanes) * self.layout.lanes)
        except TooBigError:
            if size <= self.layout.lanes:
                raise
            half = ceil_div(size, 2)
            for first in range(0, len(plans), half):
                self._run_or_halve(plans[first : first + half], half)

    def _run_cohort(self, plans: list[Plan], lanes: int) -> None:
        if self.stop.is_set() and hosts.alone():
            raise Interrupted
        first, compute = plans[0], plans[0].config.compute
        specs = [self.shape_of(plan).spec for plan in plans]
        specs += specs[-1:] * (lanes - len(specs))
        ids = [self.id_of(plan) for plan in plans]
        driver = Driver(
            course=self.course,
            programs=Programs(self.layout, stack(specs), self.stream, device_bytes(compute)),
            runs=len(plans),
            one_state=abstract_state(self.shape_of(first)),
            compute=compute,
            first_budget=_FIRST_BUDGET_OF_SMALL_MODELS if first.material.is_dense else 1,
            checkpoints=self.folder.checkpoints(ids) if self.folder else None,
            stop=self.stop,
            on_chunk=lambda log: self.on_chunk(plans, log),
        )
        state, log = driver.run(
            lambda: jax.tree.map(lambda *leaves: np.stack(leaves), *map(self.weights_of, plans))
        )
        self.finish(plans, driver, state, log)
