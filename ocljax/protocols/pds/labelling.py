"""The phase of a period in which a method's `Labeller` pseudo-labels the unlabelled pool."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ocljax.core.debugging import eval_shape
from ocljax.core.learner import Learner
from ocljax.core.method import Labeller
from ocljax.core.model import Weights
from ocljax.core.pools import Pools, size_of, with_inputs
from ocljax.core.randomness import fold, key_of, step_key
from ocljax.core.rows import PADDING, Array, Batch, Index, ceil_div, namespace, put
from ocljax.core.store import Store
from ocljax.core.stream import Stream
from ocljax.protocols.epochs import EpochChunk, phase_length, plan_epochs, run_epochs
from ocljax.protocols.loop import Steps, planned, run_steps, step_numbers
from ocljax.protocols.trainer import Trainer, TrainerState


class Guesses(NamedTuple):
    """The labeller's scratch ("virtual") model, and the `size` rows pseudo-labelled so far."""

    virtual: TrainerState
    ids: jax.Array
    labels: jax.Array
    size: jax.Array


class LabellingChunk(NamedTuple):
    """Planned training steps for the virtual model, then batches to label, each with a key."""

    training: EpochChunk
    batches: Steps


@dataclass(frozen=True)
class Labelling:
    """Trains the virtual model, then pseudo-labels the unlabelled rows, one batch per step."""

    labeller: Labeller
    real: Trainer

    @property
    def virtual(self) -> Trainer:
        known = ("loss",) if self.real.diagnostics else ()
        return dataclasses.replace(self.real, method=self.labeller.trainer, diagnostics=known)

    def init(self, stream: Stream, weights: Weights, seed: Array) -> Guesses:
        room = stream.extent.longest_period
        guesses = Guesses(
            self.virtual.init(stream, weights, seed),
            jnp.full(room, PADDING, jnp.int32),
            jnp.zeros(room, stream.store.y.dtype),
            jnp.int32(0),
        )
        # Trace the labelling once now, so that bad settings fail before anything is compiled.
        learner = self.real.learner(stream)
        batch = learner.example()
        eval_shape(lambda: self.labeller.label(learner, weights, batch, jax.random.key(0)))
        return guesses

    def begin(self, learner: Learner, stream: Stream, weights: Weights, seed: Array) -> Guesses:
        guesses = self.init(stream, weights, seed)
        if not (begin := self.labeller.trainer.begin):
            return guesses
        extra = begin(learner, guesses.virtual.train, guesses.virtual.extra)
        return guesses._replace(virtual=guesses.virtual._replace(extra=extra))

    def length(self, pools: Pools) -> Array:
        batches = ceil_div(size_of(pools["unlabelled"]), self.real.batch_size)
        return phase_length(self.virtual, pools) + batches

    def plan(
        self, store: Store, pools: Pools, seed: Array, between: tuple[Index, Index], room: int
    ) -> LabellingChunk:
        xp, size, trained = namespace(seed), self.real.batch_size, phase_length(self.virtual, pools)
        start, stop = (xp.clip(count, trained, self.length(pools)) - trained for count in between)
        steps = step_numbers(start, stop - start, room)
        positions = steps[:, None] * size + np.arange(size, dtype=np.int32)
        each = (
            self.real.locate(store, pools["unlabelled"], positions),
            step_key(fold(seed, 1), steps),
        )
        training = plan_epochs(self.virtual, store, pools, fold(seed, 0), between, room)
        return LabellingChunk(training, planned(each, stop - start, room))

    def run(
        self, learner: Learner, guesses: Guesses, store: Store, chunk: LabellingChunk
    ) -> Guesses:
        virtual = run_epochs(self.virtual, learner, guesses.virtual, store, chunk.training)
        weights = self.virtual.serve(virtual)

        def label_batch(guesses: Guesses, step: tuple[Batch, Array]) -> tuple[Guesses, None]:
            rows, key = step
            batch = with_inputs(store, rows)
            labels, keep = self.labeller.label(learner, weights, batch, key_of(key))
            keep &= batch.mask
            slots = jnp.where(keep, guesses.size + jnp.cumsum(keep) - 1, PADDING)
            ids, labels = put(guesses.ids, slots, rows.x), put(guesses.labels, slots, labels)
            size = guesses.size + keep.sum(dtype=jnp.int32)
            return guesses._replace(ids=ids, labels=labels, size=size), None

        return run_steps(label_batch, guesses._replace(virtual=virtual), chunk.batches)[0]
