"""Recording what a method is given, and what it does with it, from inside a compiled loop."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ocljax.core.learner import Learner, TrainState
from ocljax.core.memory import MemoryRule, Offer
from ocljax.core.method import Batches, Method, Updated
from ocljax.core.rows import Batch, PyTree


@dataclass(frozen=True)
class Event:
    """One call into a method, as NumPy arrays.

    Attributes:
        kind: The function called. `virtual` is an update of a labeller's scratch model, and
            `place` is a call of the method's own memory rule.
        position: The period or stream batch in hand, from 0.
        before: The train state that it received, and `after` the one that an update returned.
        extra: The state that it returned; for `place`, the rule's state and the slots.
    """

    kind: Literal["begin", "update", "virtual", "observe", "place"]
    position: int
    batches: Batches
    before: TrainState
    after: TrainState
    extra: PyTree

    def ids(self, draw: str) -> list[int]:
        """The row numbers in a draw of the probe stream, without padding."""
        batch = self.batches[draw]
        return batch.x[batch.mask, -1].astype(int).tolist()


def spied(
    method: Method, log: Callable[[Event], None], garbage: jax.Array, kind: str = "update"
) -> Method:
    """`method`, with its calls logged and with `garbage` in every row of padding."""

    def record(kind: Any, learner: Learner, *seen: PyTree) -> None:
        def on_host(position: jax.Array, *seen: PyTree) -> None:
            log(Event(kind, int(position), *jax.tree.map(np.array, seen)))

        seen = optax.tree.unwrap_random_key_data(seen)
        jax.debug.callback(on_host, learner.clock.position, *seen, ordered=True)

    def soiled(batch: Batch) -> Batch:
        x = jnp.where(batch.mask[:, None], batch.x, garbage)
        y = jnp.where(batch.mask, batch.y, (garbage != 0).astype(batch.y.dtype))
        return dataclasses.replace(batch, x=x, y=y)

    def all_soiled(batches: Batches) -> Batches:
        return {name: soiled(batch) for name, batch in batches.items()}

    def update(
        learner: Learner, state: TrainState, extra: PyTree, batches: Batches, key: jax.Array
    ) -> Updated:
        updated = method.update(learner, state, extra, all_soiled(batches), key)
        record(kind, learner, batches, state, *updated[:2])
        return updated

    def begin(learner: Learner, state: TrainState, extra: PyTree) -> PyTree:
        extra = method.begin(learner, state, extra) if method.begin else extra
        record("begin", learner, {}, state, state, extra)
        return extra

    def observe(learner: Learner, state: TrainState, extra: PyTree, batch: Batch) -> PyTree:
        assert method.observe
        extra = method.observe(learner, state, extra, soiled(batch))
        record("observe", learner, {"scored": batch}, state, state, extra)
        return extra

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

    hooks: dict[str, Any] = {"update": update, "begin": begin}
    if method.observe:
        hooks["observe"] = observe
    if isinstance(method.memory, MemoryRule):
        hooks["memory"] = dataclasses.replace(method.memory, place=place)
    if method.labeller:
        trainer = spied(method.labeller.trainer, log, garbage, "virtual")
        hooks["labeller"] = dataclasses.replace(method.labeller, trainer=trainer)
    return dataclasses.replace(method, **hooks)
