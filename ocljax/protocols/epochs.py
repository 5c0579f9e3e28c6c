"""Plans and runs a phase of training epochs: the initial model's, or one OCL-PDS period's."""

from typing import NamedTuple

import jax
import numpy as np

from ocljax.core.learner import Learner, schedule_free_states
from ocljax.core.method import Batches
from ocljax.core.pools import Pools, Span, epoch_steps, pick_all, with_inputs
from ocljax.core.randomness import key_of, step_key
from ocljax.core.rows import Array, Index, ceil_div, namespace
from ocljax.core.store import Store
from ocljax.core.trees import all_finite
from ocljax.protocols.loop import Steps, kept_if, masks_steps, planned, run_steps, step_numbers
from ocljax.protocols.memory import Memory, with_payloads
from ocljax.protocols.protocol import TRACED_ROOM
from ocljax.protocols.trainer import Trainer, TrainerState


class Update(NamedTuple):
    """One planned step. `at` is the share of the phase that has gone by."""

    batches: Batches
    key: Array
    at: Array


class EpochChunk(NamedTuple):
    updates: Steps
    is_last: Array


def phase_length(trainer: Trainer, pools: Pools) -> Array:
    steps = epoch_steps(trainer.method.epoch, pools, trainer.batch_size)
    return steps * namespace(steps).asarray(trainer.method.epochs, np.int32)


def most_chunks(trainers: list[Trainer], most_rows: dict[str, int]) -> int | str:
    """An upper bound on the chunks in these trainers' phases, for differentiating a `while_loop`.

    If the number of epochs is traced there is no bound, and this returns an error message.
    """
    if any(isinstance(trainer.method.epochs, jax.core.Tracer) for trainer in trainers):
        return (
            "A gradient cannot go through a traced number of epochs, since the loop's length is "
            "then unknown. Give epochs as a Python number."
        )
    pools = {name: (Span(None, 0, rows),) for name, rows in most_rows.items()}
    return sum(ceil_div(int(phase_length(trainer, pools)), TRACED_ROOM) for trainer in trainers)


def plan_epochs(
    trainer: Trainer,
    store: Store,
    pools: Pools,
    seed: Array,
    between: tuple[Index, Index],
    room: int,
) -> EpochChunk:
    """Plan the phase's steps in the range `between`. Chunking does not change any step."""
    xp, draws, length = namespace(seed), trainer.method.draws, phase_length(trainer, pools)
    start, stop = (xp.clip(count, 0, length) for count in between)
    steps = step_numbers(start, stop - start, room)
    positions = pick_all(draws, pools, trainer.batch_size, seed, steps[:, None])
    batches = trainer.locate_all(store, draws, pools, positions)
    updates = Update(batches, step_key(seed, steps), steps / xp.maximum(length, 1))
    return EpochChunk(planned(updates, stop - start, room), stop >= length)


def run_epochs(
    trainer: Trainer,
    learner: Learner,
    learning: TrainerState,
    store: Store,
    chunk: EpochChunk,
    memory: Memory | None = None,
) -> TrainerState:
    if trainer.method.steps == 0:
        return learning

    def step(learning: TrainerState, update: Update) -> tuple[TrainerState, None]:
        read = {name: with_inputs(store, rows) for name, rows in update.batches.items()}
        batches, key = with_payloads(memory, read), key_of(update.key)
        return trainer.update(learner, learning, batches, key, update.at)[0], None

    masked = masks_steps(store, learning.train.weights)
    learning, _ = run_steps(step, learning, chunk.updates, masked=masked)
    if schedule_free_states(learning.train.opt_state):
        # A schedule-free phase ends on its averaged weights, and the next phase starts from those.
        ended = learner.start(learning.train.serving)
        learning = learning._replace(train=kept_if(chunk.is_last, ended, learning.train))
    return learning.marked_unless(~chunk.is_last | all_finite(learning.train.weights))
