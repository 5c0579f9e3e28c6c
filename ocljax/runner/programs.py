"""Compiling each program once: in this process, and on disk for the next."""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from ocljax.core.errors import InputError
from ocljax.core.rows import PADDING, PyTree, ceil_div
from ocljax.core.store import Store, UnplannedReadError
from ocljax.core.stream import Stream
from ocljax.protocols.rehearsal import Rehearsal
from ocljax.protocols.scoring import SCORING_BATCHES
from ocljax.runner.feeding import Block, Fed, Feeder, holding, unlearned
from ocljax.runner.frozen import with_frozen_placed
from ocljax.runner.placement import Layout, too_big
from ocljax.runner.plan import Plan
from ocljax.runner.tracing import WEIGHTS
from ocljax.storage.arrays import Arrays, under
from ocljax.storage.program_cache import remembered

_MOST_PROGRAMS = 128
_ROWS_A_CALL = 4096

_SMALL_ROWS = 256

# Options for a CPU. Work that is done once needs no optimised code.
_UNOPTIMISED = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
}
# A small model's step is dozens of operations of a microsecond each, best run in turn.
_SMALL: dict[str, Any] = {
    "xla_backend_optimization_level": 1,
    "xla_cpu_enable_concurrency_optimized_scheduler": False,
    "xla_cpu_parallel_codegen_split_count": 1,
}
# For what is not the bulk of a job: a third of the compiling, for code that is a third slower.
_QUICK: dict[str, Any] = _SMALL | {"xla_cpu_use_fusion_emitters": False}
# Small matrix products are faster emitted in place than called from a library.
_INLINE: dict[str, Any] = _SMALL | {
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_cpu_multi_thread_eigen": False,
}

_PURPOSES = {
    "init": "the model's first weights",
    "start": "the start of {}",
    "advance": "the training loop of {}",
    "rehearse": "the choice of rows for {}",
    "serve": "the serving weights of {}",
    "predict": "the model's predictions",
    "outputs": "the model's predictions",
}
_PATIENCE_SECONDS = 1

_log = logging.getLogger("ocljax")


class Programs:
    """One key's programs, over one stream on one layout. Arrays have a leading axis of runs."""

    def __init__(
        self, plan: Plan, layout: Layout, stream: Stream, memory: int, is_brief: bool
    ) -> None:
        """Brief training is compiled quickly, and not well."""
        key = plan.key
        self.key, self.name, self.layout, self.memory = key, plan.name, layout, memory
        stream = with_frozen_placed(stream, plan.config.model, layout)
        self._stream, self._feeder, self._rehearsal = stream, None, None
        if stream.store.is_streamed:
            store = dataclasses.replace(stream.store, skips=stream.store.x.skips)
            self._stream = dataclasses.replace(stream, store=store)
            self._feeder = Feeder(store.x, layout)
            self._rehearsal = Rehearsal(plan.protocol, 1) if plan.protocol.knows_its_rows else None
        self._compiled: dict[tuple[Any, ...], Any] = {}
        self._clock = threading.local()
        on_cpu = layout.devices[0].platform == "cpu"
        is_small = on_cpu and key.is_tiny
        self._once, self._scoring = _UNOPTIMISED if on_cpu else {}, _QUICK if is_small else {}
        self._training = self._scoring
        if is_small and not (plan.is_initial or is_brief):
            self._training = _INLINE if key.rows_a_step <= _SMALL_ROWS else _SMALL
        if jax.config.values["jax_disable_most_optimizations"]:
            self._training = self._scoring = self._once

    @property
    def compile_seconds(self) -> float:
        """What this thread has spent tracing and compiling, or waiting for one that was."""
        return getattr(self._clock, "seconds", 0.0)

    def init(self, model: PyTree, seeds: np.ndarray) -> Arrays:
        key = self.key.model
        return self._call(key, key.init, self._once, model, {"seed": seeds})

    def start(self, config: PyTree, weights: Arrays) -> Arrays:
        # Such a method may pass over period 0 as it starts.
        options = (
            self._scoring if self.key.method.predict or self.key.method.payload else self._once
        )
        return self._call(self.key, self.key.start, options, config, weights)

    def advance(
        self, fixed: PyTree, state: Arrays, position: int, budget: int
    ) -> tuple[Arrays, Arrays]:
        """The new state takes over the memory of the old."""
        if self._rehearsal:
            try:
                return self._advance_fed(fixed, state, position, budget)
            except UnplannedReadError:
                self._rehearsal = None
        counts = np.int32(position), np.int32(budget)
        state, report = self._call(
            self.key, self.key.advance, self._training, fixed, state, *counts
        )
        return state, self.layout.fetch(report)

    def _advance_fed(
        self, fixed: PyTree, state: Arrays, position: int, budget: int
    ) -> tuple[Arrays, Arrays]:
        """As many of the steps as a block of rows has room for."""
        assert self._feeder
        assert self._rehearsal
        runs = len(next(iter(state.values()))) // self.layout.lanes
        fed = Fed(self.key, self._feeder.fitting(runs * self._rehearsal.room))
        bare, steps = holding(self._stream, Block(None, None)), np.int32(min(budget, fed.most))

        def rehearse(state: Arrays, position: int) -> tuple[Arrays, Arrays]:
            counts = np.int32(position), steps
            after, found = self._call(fed, fed.rehearse, self._once, fixed, state, *counts, on=bare)
            return after, self.layout.fetch(found)

        after, now = rehearse(unlearned(state), position)
        block = self._feeder.block(now["ids"], rehearse(after, now["at"].min())[1]["ids"])
        arguments = (fixed, block), state, np.int32(position), steps
        state, report = self._call(fed, fed.advance, self._training, *arguments, on=bare)
        return state, self.layout.fetch(report)

    def serve(self, config: PyTree, state: Arrays) -> Arrays:
        if self.key.method.serves_what_it_trains and not self.key.is_schedule_free:
            return under(WEIGHTS, state)
        return self._call(self.key, self.key.serve, self._once, config, state)

    def score(self, config: PyTree, state: Arrays, ids: np.ndarray) -> np.ndarray:
        """What the runs predict now, by the method's own rule if it has one."""
        if self.key.method.predict:
            return self._predict(self.key, config, self.serve(config, state), ids)
        return self.predict(config.model, self.serve(config, state), ids)

    def predict(self, model: PyTree, weights: Arrays, ids: np.ndarray) -> np.ndarray:
        return self._predict(self.key.model, model, weights, ids)

    def _predict(self, key: Any, model: PyTree, weights: Arrays, ids: np.ndarray) -> np.ndarray:
        """Any number of rows, in calls of one size that compute only the batches they need."""
        size = SCORING_BATCHES * self.key.config.batch_size
        room = max(_ROWS_A_CALL // size, 1) * size
        room = min(room, self._feeder.fitting(size) * size) if self._feeder else room
        function, found = key.outputs if self.key.config.keeps_outputs else key.predict, []
        for first in range(0, max(len(ids), 1), room):
            padded, part = np.full(room, PADDING, np.int32), ids[first : first + room]
            padded[: len(part)] = part
            batches = padded.reshape(-1, size), np.int32(ceil_div(len(part), size))
            stream, coming = self._stream, ids[first + room : first + 2 * room]
            if self._feeder:
                coming = np.pad(coming, (0, room - len(coming)), constant_values=PADDING)
                stream = holding(stream, self._feeder.block(padded, coming))
            outputs = self._call(key, function, self._scoring, model, weights, *batches, on=stream)
            found.append(self.layout.fetch(outputs)["predicted"][:, : len(part)])
        return np.concatenate(found, 1)

    def _call(
        self,
        key: Any,
        function: Callable,
        options: dict,
        fixed: PyTree,
        state: Arrays,
        *more: Any,
        on: Stream | None = None,
    ) -> Any:
        stream = on or self._stream
        (leaves, own), (shared, common) = map(jax.tree.flatten, (fixed, (stream, *more)))
        arguments, rows = (
            (leaves, state, shared),
            stream.store.x if stream.store.is_streamed else None,
        )
        name = (function.__name__, len(next(iter(state.values()))), *(x.dtype for x in leaves))
        if name not in self._compiled:
            started = time.perf_counter()
            with _announced(_PURPOSES[function.__name__].format(self.name)):
                self._compiled[name] = self._program(
                    key, function, options, (own, common), arguments, stream.store
                )
            self._clock.seconds = self.compile_seconds + time.perf_counter() - started
        outputs = self._compiled[name](*arguments)
        if rows:
            jax.block_until_ready(outputs)
            if rows.error:
                raise rows.error
        return outputs

    def _program(
        self,
        key: Any,
        function: Callable,
        options: dict,
        trees: tuple[Any, Any],
        arguments: PyTree,
        store: Store,
    ) -> Any:
        name, layout, calls_back = function.__name__, self.layout, store.is_streamed
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)

        def flat(fixed: list[Any], state: Arrays, shared: list[Any]) -> Any:
            # A user's code has been traced already, to identify the run.
            traced = function if key.text or self._feeder else key.once(name)
            return traced(trees[0].unflatten(fixed), state, *trees[1].unflatten(shared))

        flat.__name__ = name
        text = key.text and f"{name} {key.text} {layout.mapping} {shapes} {store.skips}"

        def lower() -> Any:
            over_runs = layout.over_runs(flat)
            if text and len(layout.devices) == 1 and not calls_back:
                over_runs = _exported(over_runs, shapes, text)
            return jit_over_runs(over_runs, layout, donate=name == "advance").lower(*shapes)

        def compile_once(lowered: Any) -> Any:
            platforms = jax.config.values["jax_platforms"] or "cpu"
            if calls_back and "cpu" not in platforms and "callback" in lowered.as_text():
                raise InputError(
                    f"{self.name} chooses its rows as it learns, and JAX brings such rows from the "
                    f"host only through its CPU backend. Set JAX_PLATFORMS={platforms},cpu."
                )
            try:
                return lowered.compile(compiler_options=_supported(tuple(options.items())))
            except jax.errors.JaxRuntimeError as error:
                if "RESOURCE_EXHAUSTED" not in str(error):
                    raise
                raise too_big(None, self.memory) from None

        def by_content() -> Any:
            """A user's code is traced in every job, and compiled only if the trace is new."""
            code = (lowered := lower()).as_text()
            if "callback" in code:  # The text does not say which Python function that calls.
                return compile_once(lowered)
            content = (hashlib.sha256(code.encode()).digest(), str(shapes), str(lowered.out_tree))
            return cache.get((*content, layout, str(options)), lambda: compile_once(lowered))

        # A program that reads streamed rows holds on to them, so it must go when they do.
        cache = store.x.__dict__.setdefault("programs", _Cache()) if calls_back else _resident
        make = (lambda: compile_once(lower())) if text else by_content
        program = cache.get((key, name, layout, str(shapes), store.skips, str(options)), make)
        if (needed := program_bytes(program)) > self.memory:
            raise too_big(needed, self.memory)
        return program


@contextlib.contextmanager
def _announced(purpose: str) -> Iterator[None]:
    """Say what is being compiled, unless a cache answers at once."""
    notice = threading.Timer(_PATIENCE_SECONDS, _log.info, ("Compiling %s.", purpose))
    notice.start()
    try:
        yield
    finally:
        notice.cancel()


def _exported(function: Callable, shapes: PyTree, text: str) -> Callable:
    """`function` as it was traced, by this process or an earlier one."""

    def trace() -> bytes:
        return bytes(jax.export.export(jax.jit(function))(*shapes).serialize())

    exported = jax.export.deserialize(bytearray(remembered(text, trace)))

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        return exported.call(*arguments)

    return call


def jit_over_runs(function: Callable[..., PyTree], layout: Layout, donate: bool) -> Any:
    per_run, shared = layout.sharding(per_run=True), layout.sharding(per_run=False)
    return jax.jit(
        function,
        in_shardings=(per_run, per_run, shared),
        out_shardings=per_run,
        donate_argnums=(1,) if donate else (),
    )


def unoptimised(function: Callable[..., Any]) -> Any:
    """`jax.jit`, for a function that takes far longer to compile than to run."""
    options = _supported(tuple(_UNOPTIMISED.items())) if jax.default_backend() == "cpu" else None
    return jax.jit(function, compiler_options=options)


@functools.cache
def _supported(options: tuple[tuple[str, Any], ...]) -> dict[str, Any]:
    """XLA renames its options now and then, and only speed depends on these."""
    try:
        jax.jit(lambda: 0).lower().compile(compiler_options=dict(options))
    except jax.errors.JaxRuntimeError:
        if len(options) == 1:
            return {}
        return {key: value for option in options for key, value in _supported((option,)).items()}
    return dict(options)


def program_bytes(program: Any) -> int:
    """The memory that a compiled program takes on each device."""
    sizes = program.memory_analysis()
    if sizes is None:
        return 0
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return held + sizes.temp_size_in_bytes


class _Cache:
    """The programs that were used last. A thread waits for another that is compiling the same."""

    def __init__(self) -> None:
        self._entries: collections.OrderedDict[Any, list[Any]] = collections.OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Any, make: Callable[[], Any]) -> Any:
        with self._lock:
            entry = self._entries.setdefault(key, [threading.Lock(), None])
            self._entries.move_to_end(key)
            if len(self._entries) > _MOST_PROGRAMS:
                self._entries.popitem(last=False)
        with entry[0]:
            entry[1] = entry[1] or make()
            return entry[1]


_resident = _Cache()
