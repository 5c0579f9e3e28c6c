"""Recording what a method is given, and what it does with it, from inside a compiled loop."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import is_
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ocljax.core.learner import Learner, TrainState
from ocljax.core.memory import MemoryRule, Offer
from ocljax.core.method import Batches, Drawn, Method, Updated
from ocljax.core.model import Weights
from ocljax.core.rows import Batch, PyTree


@dataclass(frozen=True)
class Event:
    """One call into a method, as NumPy arrays.

    Attributes:
        kind: The function called. `virtual` is an update of a labeller's scratch model, and
            `place` is a call of the method's own memory rule.
        position: The index of the current period or stream batch, from 0.
        before: The train state that it received, and `after` the one that an update returned.
        extra: What it returned: the method's state, a payload, or a rule's state and its slots.
        key: The data of an update's key.
    """

    kind: Literal["begin", "update", "virtual", "observe", "place", "payload"]
    position: int
    batches: Batches
    before: TrainState
    after: TrainState
    extra: PyTree
    key: np.ndarray | None = None

    def ids(self, draw: str) -> list[int]:
        """The row numbers in a draw, without padding."""
        batch = self.batches[draw]
        return batch.ids[batch.mask].tolist()


def _is(a: PyTree, b: PyTree) -> bool:
    return all(map(is_, jax.tree.leaves(a), jax.tree.leaves(b)))


@dataclass(frozen=True)
class _Watchful(Learner):
    """A learner that detects a discarded step whose optimiser state or statistics are kept.

    It compares tracers by identity. Counting would not work, as a correct update may keep any
    number of passes and steps.
    """

    steps: list[tuple[TrainState, TrainState]] = field(default_factory=list)
    leaks: set[str] = field(default_factory=set)

    def look_at(self, weights: Weights, opt_state: PyTree = None) -> None:
        for before, after in self.steps:
            if not _is(weights.params, before.params):
                continue
            if opt_state is not None and _is(opt_state, after.opt_state):
                self.leaks.add("optimiser")
            if _is(weights.stats, after.weights.stats) and not _is(weights, before.weights):
                self.leaks.add("statistics")

    def apply(self, state: TrainState, grads: PyTree, stats: PyTree, **extra: Any) -> TrainState:
        self.look_at(*state)
        self.steps.append((state, super().apply(state, grads, stats, **extra)))
        return self.steps[-1][1]


def spied(
    method: Method,
    log: Callable[[Event], None],
    leaks: set[str],
    garbage: jax.Array,
    is_logged: jax.Array | bool,
    kind: str = "update",
) -> Method:
    """`method`, with its calls logged and with `garbage` in every row of padding.

    Args:
        leaks: Gets `optimiser` or `statistics`, if an update keeps those of a virtual step.
    """

    def record(kind: Any, learner: Learner, *seen: PyTree) -> None:
        def on_host(position: jax.Array, *seen: PyTree) -> None:
            log(Event(kind, int(position), *jax.tree.map(np.array, seen)))

        def call() -> None:
            jax.debug.callback(on_host, learner.clock.position, *seen, ordered=True)

        seen = optax.tree.unwrap_random_key_data(seen)
        if is_logged is not False:
            jax.lax.cond(is_logged, call, lambda: None)

    def soiled(batch: Batch) -> Batch:
        """The batch for the method: garbage in its padding, and row ids only if it asked for them.

        The log always has the ids.
        """

        def soil(leaf: jax.Array) -> jax.Array:
            return jnp.where(batch.mask, leaf.T, garbage.astype(leaf.dtype)).T

        y = jnp.where(batch.mask, batch.y, (garbage != 0).astype(batch.y.dtype))
        x, payload = jax.tree.map(soil, (batch.x, batch.payload))
        ids = batch.row_ids if method.has_row_ids else None
        return dataclasses.replace(batch, x=x, y=y, payload=payload, row_ids=ids)

    def all_soiled(batches: Batches) -> Batches:
        return Drawn({name: soiled(batch) for name, batch in batches.items()})

    def init(learner: Learner, state: TrainState) -> PyTree:
        def fold_initial(add: Callable[[PyTree, Batch], PyTree], carry: PyTree) -> PyTree:
            return learner.fold_initial(lambda carry, batch: add(carry, soiled(batch)), carry)

        return method.init(dataclasses.replace(learner, fold_initial=fold_initial), state)

    def update(
        learner: Learner, state: TrainState, extra: PyTree, batches: Batches, key: jax.Array
    ) -> Updated:
        watchful = _Watchful(**vars(learner), leaks=leaks)
        updated = method.update(watchful, state, extra, all_soiled(batches), key)
        if isinstance(updated, tuple) and isinstance(updated[0], TrainState):
            watchful.look_at(*updated[0])
            record(kind, learner, batches, state, *updated[:2], key)
        return updated

    def begin(learner: Learner, state: TrainState, extra: PyTree) -> PyTree:
        extra = method.begin(learner, state, extra) if method.begin else extra
        record("begin", learner, {}, state, state, extra)
        return extra

    def watched(name: str, hook: Callable[..., PyTree], draw: str) -> Callable[..., PyTree]:
        def call(learner: Learner, state: TrainState, extra: PyTree, batch: Batch) -> PyTree:
            result = hook(learner, state, extra, soiled(batch))
            record(name, learner, {draw: batch}, state, state, result)
            return result

        return call

    def predict(learner: Learner, weights: Weights, extra: PyTree, batch: Batch) -> jax.Array:
        assert method.predict
        return method.predict(learner, weights, extra, soiled(batch))

    def place(rule_state: PyTree, offer: Offer) -> tuple[PyTree, jax.Array]:
        assert isinstance(method.memory, MemoryRule)
        dirty = dataclasses.replace(
            offer, batch=soiled(offer.batch), batches=all_soiled(offer.batches)
        )
        placed = method.memory.place(rule_state, dirty)
        state = TrainState(offer.weights, ())
        record(
            "place", offer.learner, {"offered": offer.batch, **offer.batches}, state, state, placed
        )
        return placed

    hooks: dict[str, Any] = {"init": init, "update": update, "row_ids": True}
    if kind == "update":
        hooks["begin"] = begin
    if method.observe:
        hooks["observe"] = watched("observe", method.observe, "scored")
    if method.payload:
        hooks["payload"] = watched("payload", method.payload, "stored")
    if method.predict:
        hooks["predict"] = predict
    if isinstance(method.memory, MemoryRule):
        hooks["memory"] = dataclasses.replace(method.memory, place=place)
    if method.labeller:
        trainer = spied(method.labeller.trainer, log, set(), garbage, is_logged, "virtual")
        hooks["labeller"] = dataclasses.replace(method.labeller, trainer=trainer)
    return dataclasses.replace(method, **hooks)
