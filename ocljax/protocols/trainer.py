"""`Trainer`, which initialises a method and runs its updates, and the state that they change."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ocljax.core.debugging import eval_shape
from ocljax.core.draws import Draw, batches_in
from ocljax.core.errors import InputError
from ocljax.core.learner import Learner, TrainState
from ocljax.core.loops import fori_loop
from ocljax.core.losses import ClassWeights, loss_for, weights_by_number
from ocljax.core.method import Batches, Diagnostics, Drawn, GivesOutputs, Method
from ocljax.core.model import Model, Weights
from ocljax.core.pools import Pool, Pools, ids_at, locate, pool_for, size_of, with_inputs
from ocljax.core.randomness import fold, key_of, step_key
from ocljax.core.rows import PADDING, Array, Batch, PyTree, Scalar, ceil_div, lookup
from ocljax.core.store import Store
from ocljax.core.stream import Stream
from ocljax.core.task import Loss, Task
from ocljax.core.trees import all_finite, narrowed

Schedule: TypeAlias = Callable[[jax.Array], Scalar]

HEALTHY = -1
_NO_SEED, _INIT_LANE = np.uint32(0), 3


class TrainerState(NamedTuple):
    """A model in training under a method.

    Attributes:
        train: The weights that are trained, and the optimiser's state.
        extra: The method's own state.
        updates: The number of updates so far.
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

    def marked_unless(self, finite: jax.Array) -> "TrainerState":
        newly = (self.diverged_at == HEALTHY) & ~finite
        return self._replace(diverged_at=jnp.where(newly, self.updates, self.diverged_at))


@dataclass(frozen=True)
class Trainer:
    """A method with everything that it trains with.

    Attributes:
        diagnostics: The names of the method's diagnostics, if it and the model are known to be
            valid. If empty, `init` traces an update to check both and to find the names.
        loss: A function, or the name of one with any settings.
        class_weight: `balanced`, or weights by the classes' names or numbers.
        keeps_outputs: Whether predictions are kept as raw outputs, so that they give probabilities.
    """

    model: Model
    method: Method
    optimizer: optax.GradientTransformation
    batch_size: int
    schedule: Schedule | None
    diagnostics: tuple[str, ...] = ()
    loss: Loss | str | Mapping[str, Any] | None = None
    class_weight: ClassWeights = None
    keeps_outputs: bool = False

    @property
    def rows_an_update(self) -> int:
        return self.batch_size * sum(map(batches_in, self.method.draws.values()))

    def task(self, task: Task) -> Task:
        """`task` with this trainer's loss."""
        return Task(task.classes, loss_for(task, self.loss), in_logs=task.in_logs)

    def learner(self, stream: Stream) -> Learner:
        task, numbers = self.task(stream.task), [str(n) for n in range(stream.task.classes or 0)]
        given = weights_by_number(self.class_weight, stream.labels or numbers or None)
        if isinstance(given, tuple):
            task = dataclasses.replace(task, class_weights=jnp.array(given))

        def fold_initial(add: Callable[[PyTree, Batch], PyTree], carry: PyTree) -> PyTree:
            pool = (stream.train.span(0), stream.regression.span(0))
            return self.fold_batches(stream.store, pool, add, jax.tree.map(_strongly_typed, carry))

        return Learner(
            *(self.model, task, self.optimizer, stream.initial_classes),
            example=lambda: self._blank(stream.store, self.batch_size),
            fold_initial=fold_initial,
        )

    def predictor(self, task: Task) -> Model:
        """The model that predicts with the weights of `serve`."""
        return self.method.predictor(self.model, self.task(task))

    def init(self, stream: Stream, weights: Weights, seed: Array = _NO_SEED) -> TrainerState:
        learner = self.learner(stream)
        train, key = learner.start(weights), key_of(step_key(fold(seed, _INIT_LANE), 0))
        extra = self.method.init(dataclasses.replace(learner, key=key), train)
        # A Python number would be typed weakly, and retrace once an update had made it an array.
        train, extra = jax.tree.map(_strongly_typed, (train, extra))
        names = self.diagnostics
        if not names:
            _check_outputs(learner, weights)
            batches = self.blank_batches(stream, train, extra, self.method.draws)

            def update() -> PyTree:
                updated = self.method.update(learner, train, extra, batches, jax.random.key(0))
                is_whole = isinstance(updated, tuple) and len(updated) == 3
                return (*narrowed(updated[:2], (train, extra)), updated[2]) if is_whole else updated

            names = _diagnostics_of(eval_shape(update), (train, extra))
        totals = {name: jnp.float32(0) for name in names}
        counts = (
            jnp.zeros(stream.task.outputs, jnp.int32) if self.class_weight == "balanced" else None
        )
        learning = TrainerState(train, extra, jnp.int32(0), jnp.int32(HEALTHY), totals, counts)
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
        """A payload of zeros for `rows` rows, or None if the method keeps no payload."""
        if not (payload := self.method.payload):
            return None
        learner = self.learner(stream)
        shapes = eval_shape(lambda: payload(learner, train, extra, learner.example()))
        if {leaf.shape[:1] for leaf in jax.tree.leaves(shapes)} != {(self.batch_size,)}:
            raise InputError(
                f"A method's payload must be arrays with one entry for each of the batch's "
                f"{self.batch_size} rows, but its shapes are {jax.tree.map(jnp.shape, shapes)}."
            )
        return jax.tree.map(lambda leaf: jnp.zeros((rows, *leaf.shape[1:]), leaf.dtype), shapes)

    def locate(self, store: Store, pool: Pool, positions: Array, ids: Array = None) -> Batch:
        """Like `pools.locate`, but also sets `row_ids` if the method asks for them."""
        located = locate(store, pool, positions, ids)
        return dataclasses.replace(located, row_ids=located.x if self.method.has_row_ids else None)

    def locate_all(
        self, store: Store, draws: Mapping[str, Draw], pools: Pools, positions: Mapping[str, Array]
    ) -> Batches:
        return {n: self.locate(store, pool_for(d, pools), positions[n]) for n, d in draws.items()}

    def fold_batches(
        self, store: Store, pool: Pool, add: Callable[[PyTree, Batch], PyTree], carry: PyTree
    ) -> PyTree:
        """`carry = add(carry, batch)` over the pool's labelled rows, in their order."""

        def add_batch(step: jax.Array, carry: PyTree) -> PyTree:
            positions = step * self.batch_size + jnp.arange(self.batch_size)
            known = lookup(store.known, ids_at(pool, positions))
            located = self.locate(store, pool, jnp.where(known, positions, PADDING))
            return narrowed(add(carry, with_inputs(store, located)), carry)

        most = ceil_div(sum(len(span.ids) for span in pool), self.batch_size)
        return fori_loop(ceil_div(size_of(pool), self.batch_size), add_batch, carry, most)

    def update(
        self, learner: Learner, learning: TrainerState, batches: Batches, key: jax.Array, at: Scalar
    ) -> tuple[TrainerState, jax.Array | None]:
        """One update, made when the share `at` of the training phase has gone by.

        Returns the new state, and the model's outputs for the `Epoch` batch if the method has them.
        """
        task, counts = learner.task, learning.class_counts
        if counts is not None:
            batch = batches[self.method.epoch_name]
            counts += ((batch.y[:, None] == jnp.arange(task.outputs)) & batch.mask[:, None]).sum(0)
            # A class that never came up in the `Epoch` batches counts as seen once.
            each = jnp.maximum(counts, 1)
            weights = jnp.maximum(counts.sum(), 1) / jnp.maximum((counts > 0).sum(), 1) / each
            task = dataclasses.replace(task, class_weights=weights)
        learner = dataclasses.replace(
            learner,
            task=task,
            clock=dataclasses.replace(learner.clock, updates=learning.updates),
            rate=self.schedule(jnp.asarray(at)) if self.schedule else 1.0,
        )
        update, arguments = (
            self.method.update,
            (learning.train, learning.extra, Drawn(batches), key),
        )
        if isinstance(update, GivesOutputs):
            train, extra, seen, outputs = update.with_outputs(learner, *arguments)
        else:
            (train, extra, seen), outputs = update(learner, *arguments), None
        totals = {name: t + jnp.float32(seen[name]) for name, t in learning.totals.items()}
        learning = learning.marked_unless(jnp.isfinite(seen["loss"]))
        updated = TrainerState(
            train, extra, learning.updates + 1, learning.diverged_at, totals, counts
        )
        return narrowed(updated, learning), outputs

    def serve(self, learning: TrainerState) -> Weights:
        return self.method.served(learning.train, learning.extra)


def _strongly_typed(leaf: Scalar) -> jax.Array:
    array = jnp.asarray(leaf)
    return array.astype(array.dtype) if array.weak_type else array


def _check_outputs(learner: Learner, weights: Weights) -> None:
    batch = eval_shape(learner.example)
    shape = eval_shape(lambda batch: learner.outputs(weights, batch), batch).shape
    if shape != (len(batch.mask), learner.task.outputs):
        raise InputError(
            f"The model gave outputs of shape {shape} for {len(batch.mask)} rows, but the task "
            f"needs {learner.task.outputs} a row. Build it with outputs=stream.task.outputs."
        )


def _diagnostics_of(updated: PyTree, state: PyTree) -> tuple[str, ...]:
    """Check an update's result against the `Method` contract, and return its diagnostics' names."""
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
