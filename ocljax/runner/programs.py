"""Compiling each program once, with a cache in memory and one on disk for later processes."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ocljax.core.debugging import is_debugging
from ocljax.core.errors import InputError
from ocljax.core.rows import PADDING, PyTree, ceil_div
from ocljax.core.store import Store
from ocljax.core.stream import Stream
from ocljax.protocols.scoring import SCORING_BATCHES
from ocljax.runner import hosts
from ocljax.runner.frozen import with_frozen_placed
from ocljax.runner.functions import WEIGHTS, Functions
from ocljax.runner.layout import Layout, too_big, within
from ocljax.runner.spec import RunSpec
from ocljax.runner.streaming import Block, BlockReader, holding, rows_read_by
from ocljax.storage.arrays import Arrays, under
from ocljax.storage.cache import MemoryCache
from ocljax.storage.program_cache import remembered

_MOST_PROGRAMS = 128
_ROWS_A_CALL = 4096

# There are two sets of XLA options for a CPU. Work that is done once needs no optimised code.
_ONCE = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
}
# A small step is dozens of operations of a microsecond each. They are best run in turn on one
# thread, with their matrix products emitted in place and not called from a library.
_SMALL_STEPS = {
    "xla_backend_optimization_level": 1,
    "xla_cpu_enable_concurrency_optimized_scheduler": False,
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_cpu_multi_thread_eigen": False,
    "xla_cpu_parallel_codegen_split_count": 1,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}
_SMALL_ROWS = 256

_PURPOSES = {
    "init": "the model's first weights",
    "start": "the start of {}",
    "advance": "the training loop of {}",
    "serve": "the serving weights of {}",
    "predict": "the model's predictions",
    "outputs": "the model's predictions",
}
_PATIENCE_SECONDS = 1

_log = logging.getLogger("ocljax")
_resident = MemoryCache(_MOST_PROGRAMS)


class Programs:
    """A run's functions, compiled for one stream on one layout. Arrays have an axis of runs."""

    def __init__(self, spec: RunSpec, layout: Layout, stream: Stream, memory: int) -> None:
        self.functions, self.name = spec.functions, spec.name
        self.layout, self.memory = layout, memory
        self._stream, self._blocks = with_frozen_placed(stream, spec.config.model, layout), None
        if stream.store.is_streamed:
            store = dataclasses.replace(stream.store, skips=stream.store.x.skips)
            self._stream = dataclasses.replace(self._stream, store=store)
            self._blocks = BlockReader(store.x, layout)
        self._compiled: dict[tuple[Any, ...], Any] = {}
        self._clock = threading.local()

    @property
    def compile_seconds(self) -> float:
        """The time this thread has spent tracing and compiling, or waiting for another to."""
        return getattr(self._clock, "seconds", 0.0)

    def _options(self, rows: int | None = None) -> dict[str, Any]:
        """XLA's options for a loop with `rows` rows a step, or for one-off work if it is None."""
        if self.layout.devices[0].platform != "cpu":
            return {}
        if rows is None or jax.config.values["jax_disable_most_optimizations"]:
            return _ONCE
        is_small = self.functions.is_tiny and rows <= _SMALL_ROWS and self.layout.mapping == "map"
        return _SMALL_STEPS if is_small else {}

    def room(self, runs: int) -> int:
        """The most steps in a chunk of `runs` runs. Streamed rows must fit in one block."""
        if not self._blocks:
            return self.functions.room
        rows = runs // self.layout.lanes * self.functions.rows_a_step
        return min(self.functions.room, self._blocks.fitting(rows))

    def init(self, model: PyTree, seeds: np.ndarray) -> Arrays:
        return self._call(self.functions.model, "init", self._options(), model, {"seed": seeds})

    def start(self, config: PyTree, weights: Arrays) -> Arrays:
        # A method with `predict` or `payload` may loop over period 0 as it starts.
        loops = self.functions.method.predict or self.functions.method.payload
        options = self._options(self.functions.rows_an_update if loops else None)
        return self._call(self.functions, "start", options, config, weights)

    def advance(self, config: PyTree, state: Arrays, chunks: list[PyTree]) -> tuple[Arrays, Arrays]:
        """Launch one chunk shared by all runs, or one for each. `state` is donated."""
        is_shared, stream, block = len(chunks) == 1, self._stream, None
        if self._blocks and self.functions.plans_every_read:
            stream, block = holding(stream, Block(None, None)), self._blocks.block(_ids_in(chunks))
        else:
            self.read_ahead(chunks)
        work = chunks[0] if is_shared else self.layout.stack(chunks), block
        own, shared = (None, work) if is_shared else (work, None)
        options = self._options(self.functions.rows_an_update)
        return self._call(
            self.functions, "advance", options, (config, own), state, shared, on=stream
        )

    def read_ahead(self, chunks: list[PyTree]) -> None:
        """Start to read these chunks' rows, if they are streamed."""
        if self._blocks and self.functions.plans_every_read:
            self._blocks.read_ahead(_ids_in(chunks))
        # With several hosts, each would read the others' rows too.
        elif self._blocks and hosts.alone():
            self._blocks.rows.start_reading(_ids_in(chunks))

    def serve(self, config: PyTree, state: Arrays) -> Arrays:
        if self.functions.method.serves_what_it_trains and not self.functions.is_schedule_free:
            return under(WEIGHTS, state)
        return self._call(self.functions, "serve", self._options(), config, state)

    def score(self, config: PyTree, state: Arrays, ids: np.ndarray) -> np.ndarray:
        """The runs' current predictions for `ids`, by the method's own `predict` if it has one."""
        if self.functions.method.predict:
            return self._predict(self.functions, config, self.serve(config, state), ids)
        return self.predict(config.model, self.serve(config, state), ids)

    def predict(self, model: PyTree, weights: Arrays, ids: np.ndarray) -> np.ndarray:
        return self._predict(self.functions.model, model, weights, ids)

    def _predict(
        self, functions: Functions, model: PyTree, weights: Arrays, ids: np.ndarray
    ) -> np.ndarray:
        """Predict any number of rows, in fixed-size calls that skip batches of pure padding."""
        size = SCORING_BATCHES * self.functions.config.batch_size
        room = max(_ROWS_A_CALL // size, 1) * size
        room = min(room, self._blocks.fitting(size) * size) if self._blocks else room
        name, found = "outputs" if self.functions.config.keeps_outputs else "predict", []
        options = self._options(size)
        padded = np.full((max(ceil_div(len(ids), room), 1) + 1, room), PADDING, np.int32)
        padded.ravel()[: len(ids)] = ids
        for number, (part, coming) in enumerate(itertools.pairwise(padded)):
            stream, count = self._stream, min(len(ids) - number * room, room)
            if self._blocks:
                stream = holding(stream, self._blocks.block(part))
                self._blocks.read_ahead(coming)
            batches = part.reshape(-1, size), np.int32(ceil_div(count, size))
            outputs = self._call(functions, name, options, model, weights, *batches, on=stream)
            found.append(self.layout.fetch(outputs)["predicted"][:, :count])
        return np.concatenate(found, 1)

    def _call(
        self,
        functions: Functions,
        name: str,
        options: dict,
        fixed: PyTree,
        state: Arrays,
        *more: Any,
        on: Stream | None = None,
    ) -> Any:
        """Call `functions.<name>(fixed, state, stream, *more)`, mapped over `fixed`, `state`."""
        stream = on or self._stream
        if is_debugging():
            return _run_by_run(functions.once(name), fixed, state, stream, *more)
        (leaves, own), (shared, common) = map(jax.tree.flatten, (fixed, (stream, *more)))
        arguments = leaves, state, shared
        form = (name, len(next(iter(state.values()))), *(x.dtype for x in leaves))
        if form not in self._compiled:
            started = time.perf_counter()
            with _announced(_PURPOSES[name].format(self.name)):
                self._compiled[form] = self._program(
                    functions, name, options, (own, common), arguments, stream.store
                )
            self._clock.seconds = self.compile_seconds + time.perf_counter() - started
        outputs = self._compiled[form](*arguments)
        if stream.store.is_streamed:
            jax.block_until_ready(outputs)
            if stream.store.x.error:
                raise stream.store.x.error
        return outputs

    def _program(
        self,
        functions: Functions,
        name: str,
        options: dict,
        trees: tuple[Any, Any],
        arguments: PyTree,
        store: Store,
    ) -> Any:
        layout, calls_back = self.layout, store.is_streamed
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)

        def flat(fixed: list[Any], state: Arrays, shared: list[Any]) -> Any:
            # A user's code has been traced already, to identify the run.
            is_new = functions.text or self._blocks
            traced = getattr(functions, name) if is_new else functions.once(name)
            return traced(trees[0].unflatten(fixed), state, *trees[1].unflatten(shared))

        flat.__name__ = name
        text = functions.text and f"{name} {functions.text} {layout.mapping} {shapes} {store.skips}"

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
            with within(self.memory):
                return lowered.compile(compiler_options=_supported(tuple(options.items())))

        def by_content() -> Any:
            """A user's code is traced in every job, and compiled only if the trace is new."""
            code = (lowered := lower()).as_text()
            if "callback" in code:  # The lowered text does not identify the callback's function.
                return compile_once(lowered)
            content = (hashlib.sha256(code.encode()).digest(), str(shapes), str(lowered.out_tree))
            return cache.get((*content, layout, str(options)), lambda: compile_once(lowered))

        # A program that calls back for streamed rows holds a reference to them. Cache it on the
        # rows, so that both are freed together.
        cache = _resident
        if calls_back:
            cache = store.x.__dict__.setdefault("programs", MemoryCache(_MOST_PROGRAMS))
        make = (lambda: compile_once(lower())) if text else by_content
        key = functions, name, layout, str(shapes), store.skips, str(options)
        program, needed = cache.get(key, lambda: (made := make(), program_bytes(made)))
        if needed > self.memory:
            raise too_big(needed, self.memory)
        return program


def _run_by_run(function: Callable, fixed: PyTree, state: Arrays, *shared: PyTree) -> PyTree:
    """Call `function` on each run in a Python loop, so that JAX's debugging flags work."""
    own, shared = jax.tree.map(jnp.asarray, ((fixed, state), shared))
    runs = range(len(next(iter(state.values()))))
    each = [function(*jax.tree.map(itemgetter(run), own), *shared) for run in runs]
    return jax.tree.map(lambda *outputs: jnp.stack(outputs), *each)


def _ids_in(chunks: list[PyTree]) -> np.ndarray:
    ids = np.array([rows_read_by(chunk) for chunk in chunks])
    return ids[0] if len(chunks) == 1 else ids


@contextlib.contextmanager
def _announced(purpose: str) -> Iterator[None]:
    """Log what is being compiled, unless it finishes quickly, as on a cache hit."""
    notice = threading.Timer(_PATIENCE_SECONDS, _log.info, ("Compiling %s.", purpose))
    notice.start()
    try:
        yield
    finally:
        notice.cancel()


def _exported(function: Callable, shapes: PyTree, text: str) -> Callable:
    """`function` through `jax.export`, with its trace cached on disk under the key `text`."""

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
    options = _supported(tuple(_ONCE.items())) if jax.default_backend() == "cpu" else None
    return jax.jit(function, compiler_options=options)


@functools.cache
def _supported(options: tuple[tuple[str, Any], ...]) -> dict[str, Any]:
    """The options that this XLA accepts. It renames them at times, and they affect only speed."""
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
