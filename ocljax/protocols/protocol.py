"""The interface through which the runner drives every kind of training."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from ocljax.core.model import Weights
from ocljax.core.rows import Array, Index, PyTree
from ocljax.core.stream import Stream
from ocljax.core.trees import by_name
from ocljax.protocols.recorder import Recorder, Report, Scoring
from ocljax.protocols.trainer import Trainer, TrainerState

Prepared: TypeAlias = Mapping[str, PyTree]
"""The fields of a state that follow from the seed and the data, and never change."""

Position: TypeAlias = dict[str, Array]
"""The few arrays of a state that say which rows come next, by name."""

_COUNTERS = ("job", "period", "fold", "cursor")
_CHOSEN_ROWS = ("memory/ids", "memory/offered", "guesses/ids", "guesses/labels", "guesses/size")

TRACED_ROOM = 64
"""The steps that are planned at once under a user's `jit`."""


@dataclass(frozen=True)
class Protocol(ABC):
    """Pure functions over a state, which is a named tuple with a `learning` field.

    Training alternates two functions: `plan` chooses the rows of the next chunk of steps, and
    `run_chunk` takes those steps.
    """

    trainer: Trainer

    def serve(self, state: Any) -> Weights:
        """The weights that predict now."""
        return self.trainer.serve(state.learning)

    @abstractmethod
    def prepare(self, seed: Array, stream: Stream) -> Prepared:
        """Compute the state's constant fields from the seed and data; in NumPy, given NumPy."""

    @abstractmethod
    def start(self, stream: Stream, weights: Weights, seed: Array) -> Any:
        """The state without its prepared fields. It is what a checkpoint holds."""

    @abstractmethod
    def plan(
        self, position: Position, prepared: Prepared, stream: Stream, budget: Index, room: int
    ) -> Any:
        """The next chunk: at most `budget` steps, in arrays with `room` for at least as many.

        The chunk's `after` field holds the counters once it has run. NumPy inputs give NumPy.
        """

    @abstractmethod
    def run_chunk(self, state: Any, stream: Stream, chunk: Any) -> tuple[Any, Report]:
        """The state after the chunk, and what the recorder needs."""

    @abstractmethod
    def updates(self, stream: Stream) -> int:
        """How many updates a run on this host stream makes, or a bound if the model decides."""

    @abstractmethod
    def recorder(self, stream: Stream, scoring: Scoring) -> Recorder:
        """The recorder that logs and scores runs on `stream`, which must be on the host."""

    def rows_a_step(self, stream: Stream) -> int:
        """The maximum number of rows that one step reads."""
        return self.trainer.rows_an_update

    @property
    def plans_every_read(self) -> bool:
        """Whether a planned chunk lists every row whose inputs it reads."""
        return True

    def plan_traced(self, state: Any, stream: Stream, budget: Index, room: int) -> Any:
        position = jax.tree.map(jnp.asarray, position_of(by_name(state)))
        return self.plan(position, state._asdict(), stream, budget, room)


def position_of(state: Mapping[str, Array]) -> Position:
    """Pick the `Position` entries out of a state that has been flattened to arrays by name."""
    return {name: state[name] for name in (*_COUNTERS, *_CHOSEN_ROWS) if name in state}


def report(learning: TrainerState, **more: Array) -> Report:
    """The few numbers that come back from the device after each chunk."""
    counts = {"updates": learning.updates, "diverged_at": learning.diverged_at}
    return counts | {f"{name}_total": total for name, total in learning.totals.items()} | more
