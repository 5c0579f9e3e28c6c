"""The real-time protocol on a stream that is known only up to its newest batch.

Each batch runs as a stream of one job, whose store holds the replay memory's rows, then the batch.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ocljax.config.schema import Config
from ocljax.config.traced import initial_config, traced_config
from ocljax.core.errors import InputError
from ocljax.core.randomness import seed_of
from ocljax.core.stream import Stream
from ocljax.core.task import Task
from ocljax.protocols.initial import trained_on
from ocljax.protocols.trainer import HEALTHY
from ocljax.storage.arrays import Arrays, named, structured
from ocljax.storage.program_cache import use_program_cache
from ocljax.streams.arrays import assemble
from ocljax.streams.split import Split

_FEW_ROWS, _MANY_ROWS = 16, 1024


class Rows(NamedTuple):
    """A model's inputs, class numbers or standardised targets, and weights."""

    x: np.ndarray
    y: np.ndarray
    weight: np.ndarray


class Learned(NamedTuple):
    """All the state that training on a batch changes.

    Attributes:
        state: The protocol's state, as named arrays.
        store: The memory's rows by slot, and room for a batch.
        jobs: The number of batches so far.
        offered: The number of labelled rows trained on so far.
    """

    state: Arrays
    store: Rows
    jobs: int
    offered: int


class Learning:
    """The compiled functions of one config."""

    def __init__(self, config: Config, task: Task, names: tuple[str, ...] | None) -> None:
        use_program_cache()
        self.config, self.task, self.names = config, task, names
        protocol: Any = traced_config(config, names).build(task)
        self.protocol, self.size, self.capacity = protocol, config.batch_size, protocol.capacity
        self.seed = seed_of(config.seed)
        self._step, self._outputs = jax.jit(self._run_job), jax.jit(self._predict)

    def start(self, warmup: Rows) -> Learned:
        """The initial state, with a model trained on `warmup` as a backtest's initial model is."""
        count, none, key = len(warmup.y), np.arange(0), jax.random.key(self.config.seed)
        stream = self._stream(jax.tree.map(lambda x: _padded(x, count + 1), warmup), count, none)
        weights = self.protocol.trainer.model.start(key, stream.example())
        if count:
            training: Any = initial_config(self.config, self.names).build(self.task)
            weights = trained_on(training, key, stream, weights)
        state = jax.jit(self._start)(stream, weights)
        store = jax.tree.map(lambda x: _padded(x[:0], self.capacity + self.size), warmup)
        return self._checked(Learned(named(state), store, 0, 0), "initial.optimizer.lr")

    def after(self, learned: Learned, rows: Rows) -> Learned:
        """A new state, trained on `rows` in batches of `batch_size`. Weight 0 skips a row."""
        state, store, jobs, offered = learned
        store, steps = Rows(*map(np.copy, store)), self.protocol.trainer.method.steps
        for first in range(0, len(rows.y), self.size):
            ids = first + np.flatnonzero(rows.weight[first : first + self.size])
            for part, new in zip(store, rows, strict=True):
                part[self.capacity :][: len(ids)] = new[ids]
            count = math.floor((jobs + 1) * steps) - math.floor(jobs * steps)
            if len(ids) and count:
                state = self._after_batch(state, store, len(ids), count, jobs, offered)
                offered += len(ids)
            jobs += 1
        return self._checked(Learned(state, store, jobs, offered), "optimizer.lr")

    def outputs(self, learned: Learned, x: np.ndarray) -> np.ndarray:
        size = _FEW_ROWS if len(x) <= 4 * _FEW_ROWS else _MANY_ROWS
        blocks = (_padded(x[first : first + size], size) for first in range(0, len(x), size))
        return np.concatenate([self._outputs(learned.state, block) for block in blocks])[: len(x)]

    def _after_batch(
        self, state: Arrays, store: Rows, rows: int, steps: int, jobs: int, offered: int
    ) -> Arrays:
        state = self._step(state, store, np.array([rows, steps, jobs, offered], np.int32))
        # The rows that the memory has taken move to their slots.
        held = np.array(state["memory/ids"])
        slots = np.flatnonzero(held >= self.capacity)
        for part in store:
            part[slots] = part[held[slots]]
        held[slots] = slots
        return state | {"memory/ids": held}

    def _stream(self, rows: Rows, warmup: int, later: np.ndarray) -> Stream:
        split = Split([np.arange(warmup), later], [later[:0]] * 2, later[:0], later[:0])
        return _holding(assemble(rows.x, rows.y, split, self.task, (0.0, 1.0)), rows)

    def _start(self, stream: Stream, weights: Any) -> Any:
        extent = dataclasses.replace(stream.extent, later=self.capacity)
        return self.protocol.start(dataclasses.replace(stream, extent=extent), weights, self.seed)

    def _structured(self, state: Arrays, x: Any) -> Any:
        stream = self._stream(
            Rows(np.zeros((1, x.shape[1]), x.dtype), *np.ones((2, 1))), 0, np.arange(1)
        )
        weights = jax.eval_shape(self.protocol.trainer.model.init, jax.random.key(0), x)
        return structured(jax.eval_shape(self._start, stream, weights), state)

    def _run_job(self, state: Arrays, store: Rows, counts: jax.Array) -> Arrays:
        rows, steps, jobs, offered = counts
        blank = np.zeros(len(store.y))
        stream = self._stream(Rows(blank, blank, blank), 0, self.capacity + np.arange(self.size))
        train = dataclasses.replace(stream.train, offsets=jnp.array([0, 0, rows]))
        stream = jax.tree.map(
            jnp.asarray, dataclasses.replace(_holding(stream, store), train=train)
        )
        prepared = self.protocol.prepare(jnp.asarray(self.seed), stream)
        table = prepared["timetable"]._replace(steps=steps[None])
        prepared |= {"timetable": table, "offered": offered[None], "earlier_jobs": jobs}
        position = {"job": jnp.int32(0), "memory/ids": state["memory/ids"]}
        chunk = self.protocol.plan(position, prepared, stream, jnp.int32(1), 1)
        job = chunk.jobs.each._replace(number=jobs[None])
        if (update := job.updates.each).begins_period is not None:  # The stream is one period.
            update = update._replace(begins_period=update.begins_period & (offered == 0))
            job = job._replace(updates=job.updates._replace(each=update))
        chunk = chunk._replace(jobs=chunk.jobs._replace(each=job))
        return named(self.protocol.run_chunk(self._structured(state, store.x), stream, chunk)[0])

    def _predict(self, state: Arrays, x: jax.Array) -> jax.Array:
        return self.protocol.predict(self._structured(state, x), x)

    @staticmethod
    def _checked(learned: Learned, rate: str) -> Learned:
        if int(learned.state["learning/diverged_at"]) != HEALTHY:
            raise InputError(
                f"Training diverged, so these rows were not learned. Check them for wild values, "
                f"or lower {rate}."
            )
        return learned


def _holding(stream: Stream, rows: Rows) -> Stream:
    y = rows.y.astype(stream.store.y.dtype)
    store = dataclasses.replace(stream.store, x=rows.x, y=y, weight=rows.weight)
    return dataclasses.replace(stream, store=store)


def _padded(array: np.ndarray, rows: int) -> np.ndarray:
    return np.concatenate([array, np.zeros((rows - len(array), *array.shape[1:]), array.dtype)])
