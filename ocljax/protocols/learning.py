"""Calling a method: the part of the state that updates change, and a phase of epochs."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import is_
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import get_opaque_trace_state

from ocljax.core.draws import Draw, Epoch, batches_in
from ocljax.core.errors import InputError
from ocljax.core.learner import Learner, TrainState, schedule_free_states
from ocljax.core.method import Batches, Diagnostics, Drawn, Method
from ocljax.core.model import Model, Weights
from ocljax.core.pools import (
    Pool,
    Pools,
    epoch_steps,
    ids_at,
    locate,
    pick,
    pool_for,
    size_of,
    with_inputs,
)
from ocljax.core.randomness import fold, key_of
from ocljax.core.rows import PADDING, Batch, Index, PyTree, Scalar, ceil_div, lookup
from ocljax.core.store import Store, UnplannedReadError
from ocljax.core.stream import Stream
from ocljax.core.task import Loss, Task
from ocljax.core.trees import all_finite, narrowed
from ocljax.protocols.loop import AHEAD, CHUNK, has_fixed_loops, kept_if, run_steps
from ocljax.protocols.memory import Memory, with_payloads

Schedule: TypeAlias = Callable[[jax.Array], Scalar]

HEALTHY = -1
_EARLY_BYTES, _EARLY_BYTES_ON_CPU = 2**25, 2**19  # On a CPU they must stay in its cache.


class Learning(NamedTuple):
    """A model in training under a method.

    Attributes:
        diverged_at: How many updates had been made when a loss or a weight stopped being
            finite, or -1.
        totals: The sums of the method's diagnostics over all updates.
        class_counts: For balanced class weights: the labels trained on in this phase, by class.
    """

    train: TrainState
    extra: PyTree
    updates: jax.Array
    diverged_at: jax.Array
    totals: Diagnostics
    class_counts: jax.Array | None = None

    def marked_unless(self, finite: jax.Array) -> "Learning":
        newly = (self.diverged_at == HEALTHY) & ~finite
        return self._replace(diverged_at=jnp.where(newly, self.updates, self.diverged_at))


@dataclass(frozen=True)
class Trainer:
    """A method with everything that it trains with.

    Attributes:
        diagnostics: Their names, for a method and a model that are known to keep their contracts.
            Otherwise `init` traces an update to check them.
        class_weight: `balanced`, or a weight for each class.
        keeps_outputs: Whether a prediction is the model's outputs, from which probabilities follow.
    """

    model: Model
    method: Method
    optimizer: optax.GradientTransformation
    batch_size: int
    schedule: Schedule | None
    diagnostics: tuple[str, ...] = ()
    loss: Loss | None = None
    class_weight: str | tuple[float, ...] | None = None
    keeps_outputs: bool = False

    def learner(self, stream: Stream) -> Learner:
        given = jnp.array(self.class_weight) if isinstance(self.class_weight, tuple) else None
        task = Task(stream.task.classes, self.loss, given)

        def fold_initial(add: Callable[[PyTree, Batch], PyTree], carry: PyTree) -> PyTree:
            pool = (stream.train.span(0), stream.regression.span(0))
            return self.fold_batches(stream.store, pool, add, jax.tree.map(_strongly_typed, carry))

        return Learner(
            *(self.model, task, self.optimizer, stream.initial_classes),
            example=lambda: self._blank(stream.store, self.batch_size),
            fold_initial=fold_initial,
        )

    def predictor(self, stream: Stream) -> Model:
        """The model that predicts with the weights of `serve`."""
        return self.method.predictor(self.model, Task(stream.task.classes, self.loss))

    def init(self, stream: Stream, weights: Weights) -> Learning:
        learner = self.learner(stream)
        train = learner.start(weights)
        extra = self.method.init(learner, train)
        # A Python number would be typed weakly, and retrace once an update had made it an array.
        train, extra = jax.tree.map(_strongly_typed, (train, extra))
        names = self.diagnostics
        if not names:
            _check_outputs(learner, weights, jax.eval_shape(learner.example))
            batches = self.blank_batches(stream, train, extra, self.method.draws)

            def update() -> PyTree:
                updated = self.method.update(learner, train, extra, batches, jax.random.key(0))
                is_whole = isinstance(updated, tuple) and len(updated) == 3
                return (*narrowed(updated[:2], (train, extra)), updated[2]) if is_whole else updated

            names = _diagnostics_of(jax.eval_shape(update), (train, extra))
        totals = {name: jnp.float32(0) for name in names}
        counts = (
            jnp.zeros(stream.task.outputs, jnp.int32) if self.class_weight == "balanced" else None
        )
        learning = Learning(train, extra, jnp.int32(0), jnp.int32(HEALTHY), totals, counts)
        return learning.marked_unless(all_finite(weights))

    def _blank(self, store: Store, rows: int) -> Batch:
        ids = jnp.full(rows, PADDING)
        blank = store.inputs(ids)
        return dataclasses.replace(blank, row_ids=ids) if self.method.has_row_ids else blank

    def blank_batches(
        self, stream: Stream, train: TrainState, extra: PyTree, draws: Mapping[str, Draw]
    ) -> Batches:
        """Batches of padding, in the shapes that `draws` gives."""

        def blank(rows: int) -> Batch:
            payload = self.blank_payload(stream, train, extra, rows)
            return dataclasses.replace(self._blank(stream.store, rows), payload=payload)

        return Drawn({name: blank(batches_in(d) * self.batch_size) for name, d in draws.items()})

    def blank_payload(self, stream: Stream, train: TrainState, extra: PyTree, rows: int) -> PyTree:
        """Zeros for that many rows, or None if the method keeps no payload."""
        if not (payload := self.method.payload):
            return None
        learner = self.learner(stream)
        shapes = jax.eval_shape(lambda: payload(learner, train, extra, learner.example()))
        if {leaf.shape[:1] for leaf in jax.tree.leaves(shapes)} != {(self.batch_size,)}:
            raise InputError(
                f"A method's payload must be arrays with one entry for each of the batch's "
                f"{self.batch_size} rows, but its shapes are {jax.tree.map(jnp.shape, shapes)}."
            )
        return jax.tree.map(lambda leaf: jnp.zeros((rows, *leaf.shape[1:]), leaf.dtype), shapes)

    def locate(
        self, store: Store, pool: Pool, positions: jax.Array, ids: jax.Array | None = None
    ) -> Batch:
        """`pools.locate`, for a batch that the method will see."""
        located = locate(store, pool, positions, ids)
        return dataclasses.replace(located, row_ids=located.x if self.method.has_row_ids else None)

    def gather(self, store: Store, pool: Pool, positions: jax.Array) -> Batch:
        return with_inputs(store, self.locate(store, pool, positions))

    def gather_all(
        self,
        store: Store,
        draws: Mapping[str, Draw],
        pools: Pools,
        positions: Mapping[str, jax.Array],
    ) -> Batches:
        return {n: self.gather(store, pool_for(d, pools), positions[n]) for n, d in draws.items()}

    def fold_batches(
        self, store: Store, pool: Pool, add: Callable[[PyTree, Batch], PyTree], carry: PyTree
    ) -> PyTree:
        """`carry = add(carry, batch)` over the pool's labelled rows, in their order."""
        if store.held is not None:
            raise UnplannedReadError

        def add_batch(step: jax.Array, carry: PyTree) -> PyTree:
            positions = step * self.batch_size + jnp.arange(self.batch_size)
            store.announce(ids_at(pool, positions + AHEAD * self.batch_size))
            known = lookup(store.known, ids_at(pool, positions))
            batch = self.gather(store, pool, jnp.where(known, positions, PADDING))
            return narrowed(add(carry, batch), carry)

        return jax.lax.fori_loop(0, ceil_div(size_of(pool), self.batch_size), add_batch, carry)

    def update(
        self, learner: Learner, learning: Learning, batches: Batches, key: jax.Array, at: Scalar
    ) -> Learning:
        """One update, made when the share `at` of the training phase has gone by."""
        task, counts = learner.task, learning.class_counts
        if counts is not None:
            batch = self._epoch_batch(batches)
            counts += ((batch.y[:, None] == jnp.arange(task.outputs)) & batch.mask[:, None]).sum(0)
            # A class that only the other draws hold counts as seen once.
            each = jnp.maximum(counts, 1)
            weights = jnp.maximum(counts.sum(), 1) / jnp.maximum((counts > 0).sum(), 1) / each
            task = dataclasses.replace(task, class_weights=weights)
        learner = dataclasses.replace(
            learner,
            task=task,
            clock=dataclasses.replace(learner.clock, updates=learning.updates),
            rate=self.schedule(jnp.asarray(at)) if self.schedule else 1.0,
        )
        train, extra, seen = self.method.update(
            learner, learning.train, learning.extra, Drawn(batches), key
        )
        totals = {name: t + jnp.float32(seen[name]) for name, t in learning.totals.items()}
        learning = learning.marked_unless(jnp.isfinite(seen["loss"]))
        updated = Learning(train, extra, learning.updates + 1, learning.diverged_at, totals, counts)
        return narrowed(updated, learning)

    def _epoch_batch(self, batches: Batches) -> Batch:
        return next(batches[n] for n, draw in self.method.draws.items() if isinstance(draw, Epoch))

    def update_with_outputs(
        self, learner: Learner, learning: Learning, batches: Batches, key: jax.Array, at: Scalar
    ) -> tuple[Learning, jax.Array | None]:
        """`update`, and the serving model's outputs for its `Epoch` batch if it computed them."""
        served, trace = jax.tree.leaves(self.serve(learning)), get_opaque_trace_state()
        new = self._epoch_batch(batches)
        found: list[jax.Array] = []

        def watch(used: Learner, weights: Weights, batch: Batch, outputs: jax.Array) -> None:
            same = used.model is self.model and all(map(is_, jax.tree.leaves(weights), served))
            # A value from inside the method's own cond, scan or vmap cannot be taken out of it.
            if same and trace == get_opaque_trace_state():
                start = batch.place_of(new)
                found.extend([] if start is None else [outputs[start : start + len(new.mask)]])

        if self.model.deterministic:
            learner = dataclasses.replace(learner, on_pass=watch)
        return self.update(learner, learning, batches, key, at), next(iter(found), None)

    def steps(self, pools: Pools) -> jax.Array:
        """The length of a phase of epochs over these pools."""
        return self.method.epochs * epoch_steps(self.method.epoch, pools, self.batch_size)

    def run_epochs(
        self,
        learner: Learner,
        learning: Learning,
        store: Store,
        pools: Pools,
        seed: jax.Array,
        between: tuple[Index, Index],
        memory: Memory | None = None,
    ) -> Learning:
        """The steps of the phase that lie `between` two counts. Cutting a phase changes nothing."""
        if self.method.steps == 0:
            return learning
        draws, steps = self.method.draws, self.steps(pools)

        def plan(step: jax.Array) -> PyTree:
            positions = pick_all(draws, pools, self.batch_size, seed, step)
            located = {
                n: self.locate(store, pool_for(d, pools), positions[n]) for n, d in draws.items()
            }
            return read_early(store, located), step_key(seed, step), step / steps

        def body(learning: Learning, step: jax.Array, planned: PyTree) -> Learning:
            batches = with_payloads(memory, read_late(store, planned[0]))
            return self.update(learner, learning, batches, *planned[1:])

        def announce(learning: Learning, planned: PyTree) -> None:
            for batch in planned[0].values():
                store.announce(batch.x)

        start, stop = (jnp.clip(count, 0, steps) for count in between)
        learning = run_steps(
            plan,
            body,
            learning,
            start,
            stop,
            announce=announce if store.is_streamed else None,
            fixed=has_fixed_loops(store, learning.train.weights),
        )
        if schedule_free_states(learning.train.opt_state):
            # The phase's result is its average, and the next phase starts from there.
            ended = learner.start(learning.train.serving)
            learning = learning._replace(train=kept_if(stop >= steps, ended, learning.train))
        return learning.marked_unless((stop < steps) | all_finite(learning.train.weights))

    def serve(self, learning: Learning) -> Weights:
        return self.method.served(learning.train, learning.extra)


def pick_all(
    draws: Mapping[str, Draw], pools: Pools, batch_size: int, seed: jax.Array, step: Index
) -> dict[str, jax.Array]:
    """Each draw's positions. Methods that make the same draws see the same rows."""
    samples = [name for name, draw in draws.items() if not isinstance(draw, Epoch)]
    lanes = {name: 2 + number for number, name in enumerate(samples)}
    return {
        name: pick(draw, pools, batch_size, fold(seed, lanes.get(name, 1)), step)
        for name, draw in draws.items()
    }


def step_key(seed: jax.Array, step: Index) -> jax.Array:
    return key_of(fold(fold(seed, 0), step))


def _reads_early(store: Store, located: Batches) -> bool:
    """Whether a whole chunk's inputs are small enough to gather before its loop."""
    if store.is_streamed or store.batch_sharding:
        return False
    row = sum(math.prod(x.shape[1:]) * x.dtype.itemsize for x in jax.tree.leaves(store.x))
    most = _EARLY_BYTES_ON_CPU if jax.default_backend() == "cpu" else _EARLY_BYTES
    return CHUNK * row * sum(len(batch.mask) for batch in located.values()) <= most


def read_early(store: Store, located: Batches) -> Batches:
    """For a step's plan. Exactly one of this and `read_late` reads the inputs."""
    if _reads_early(store, located):
        return {name: with_inputs(store, batch) for name, batch in located.items()}
    return located


def read_late(store: Store, planned: Batches) -> Batches:
    if _reads_early(store, planned):
        return planned
    return {name: with_inputs(store, batch) for name, batch in planned.items()}


def announce_all(
    store: Store, draws: Mapping[str, Draw], pools: Pools, positions: Mapping[str, jax.Array]
) -> None:
    for name, at in positions.items():
        store.announce(ids_at(pool_for(draws[name], pools), at))


def _strongly_typed(leaf: Scalar) -> jax.Array:
    array = jnp.asarray(leaf)
    return array.astype(array.dtype) if array.weak_type else array


def _check_outputs(learner: Learner, weights: Weights, batch: Batch) -> None:
    shape = jax.eval_shape(lambda batch: learner.outputs(weights, batch), batch).shape
    if shape != (len(batch.mask), learner.task.outputs):
        raise InputError(
            f"The model gave outputs of shape {shape} for {len(batch.mask)} rows, but the task "
            f"needs {learner.task.outputs} a row. Build it with outputs=stream.task.outputs."
        )


def _diagnostics_of(updated: PyTree, state: PyTree) -> tuple[str, ...]:
    """The names of an update's diagnostics, once its result is known to fit the contract."""
    if not (isinstance(updated, tuple) and len(updated) == 3 and isinstance(updated[2], dict)):
        raise InputError("A method's update must return (state, extra, {'loss': loss}).")
    if "loss" not in updated[2] or any(leaf.shape for leaf in jax.tree.leaves(updated[2])):
        raise InputError("A method's diagnostics must be scalars, and one must be named 'loss'.")
    before, after = (
        jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", tree)
        for tree in (state, updated[:2])
    )
    for part, was, now in zip(("state", "extra"), before, after, strict=True):
        if was != now:
            raise InputError(
                f"A method's {part} must keep its shapes and dtypes, but update turned {was} "
                f"into {now}."
            )
    return tuple(updated[2])
