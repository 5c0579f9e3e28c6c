"""The pure functions of the two protocols, for a user's own `jit`, `vmap` and `grad`."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ocljax.core.debugging import eval_shape
from ocljax.core.errors import InputError
from ocljax.core.losses import is_poisson
from ocljax.core.metrics import Metric
from ocljax.core.model import Weights
from ocljax.core.randomness import fold, seed_of
from ocljax.core.rows import Array, PyTree, lookup
from ocljax.core.stream import Stream
from ocljax.core.task import Task
from ocljax.protocols.metrics import Scored
from ocljax.protocols.protocol import Protocol


@dataclass(frozen=True)
class OnlineProtocol(Protocol):
    """A protocol that scores each stretch of a stream before it learns from it."""

    def init(self, key: jax.Array, stream: Stream, weights: Weights) -> Any:
        """The state before the stream begins, from the initial model's weights."""
        # `predict` is given no stream, so only the loss can tell a hook that outputs are logs.
        trainer = self.trainer
        if trainer.method.predict and stream.task.in_logs and not is_poisson(trainer.loss):
            raise InputError(
                "This stream was loaded for the poisson loss, and the method has a predict hook. "
                'Give the protocol loss="poisson" too.'
            )
        return self._first_state(seed_of(key), stream, weights)

    def step(self, state: Any, stream: Stream) -> tuple[Any, Any]:
        """Score the next period or job, and learn from it. Past the end it does nothing."""
        state, history = self.run(state, stream, 1)
        return state, jax.tree.map(lambda x: x[0], history)

    def run(self, state: Any, stream: Stream, steps: int | None = None) -> tuple[Any, Any]:
        """A scan of `step`, to the stream's end or for `steps` more.

        Returns the state, and each step's scores stacked. If the state is traced, running to the
        end gives `length(stream)` entries, and those past the stream's end hold only padding.
        """
        rows = len(stream.train.ids if state.digest is None else state.digest)
        if rows != len(stream.train.ids) or not self._fits(state, stream):
            raise InputError(
                f"This state belongs to another stream, of {rows - 1:,} training rows, and this "
                f"one has {len(stream.train.ids) - 1:,}. For a longer stream that begins with the "
                "same rows, use state = protocol.resume(state, stream)."
            )
        if steps is None:
            done = self._steps_done(state)
            steps = self.length(stream) - (0 if _is_traced(done) else int(done))
        elif _is_traced(steps) or steps != int(steps) or steps < 0:
            raise InputError(
                f"steps is {'traced' if _is_traced(steps) else steps}, but it sets the length of "
                "the history, so it must be a Python whole number from 0."
            )
        return self._run(state, jax.tree.map(jnp.asarray, stream), int(steps))

    def metrics(self, history: Any, metric: Metric | str | None = None) -> dict[str, jax.Array]:
        """A result's `metrics`, and `online_loss`, from what `run` gave. NaN if the run diverged.

        Args:
            metric: As in a config. Under a trace it must be one that is built from sums over rows.
        """
        # A set without rows has no score, and is left out as NaN.
        with jax.debug_nans(False):
            online = getattr(history, "online", history).flattened()
            found = self._metrics(history, metric)
            total = online.weighted(online.loss).sum(-1)
            found["online_loss"] = total / online.weighted(1).sum(-1)
            # Multiply by NaN, so that a diverged run's gradient is NaN too.
            factor = jnp.where(online.diverged.any(-1), jnp.nan, 1)
            return {name: value * factor for name, value in found.items()}

    def resume(self, state: Any, stream: Stream) -> Any:
        """Adapt `state` to continue on a longer stream that begins with the same rows.

        Different rows raise an error. Under a trace they cannot, so the run is marked as diverged.
        """
        fresh = self._first_state(state.seed, stream, state.learning.train.weights)
        shorter = len(fresh.digest) < len(state.digest)
        if shorter or _shapes(fresh.learning) != _shapes(state.learning):
            raise InputError(
                "resume needs the protocol that made the state, and a stream with the same task "
                "and at least as many rows."
            )
        seen = jnp.arange(len(state.digest)) < self._rows_seen(state, stream)
        is_same = (~seen | (state.digest == fresh.digest[: len(state.digest)])).all()
        if not (_is_traced(is_same) or is_same):
            raise InputError(
                "This stream does not begin with the rows that the state has learned from. Their "
                "inputs, labels and held-out rows must be the same, and under pds their periods "
                "too: stop before a period that may still grow, with run(state, stream, steps)."
            )
        state = self._resumed(state, fresh, stream)
        return state._replace(learning=state.learning.marked_unless(is_same))

    def predict(self, state: Any, x: PyTree) -> jax.Array:
        """The serving outputs for a batch: logits, or a standardised target or its log."""
        x = jax.tree.map(jnp.asarray, x, is_leaf=lambda node: isinstance(node, list))
        model, mask = self.trainer.model, jnp.ones(len(jax.tree.leaves(x)[0]), bool)
        width = eval_shape(model.apply, state.learning.train.weights, x, mask, None)[0].shape[1]
        task = Task(width if width > 1 else None, in_logs=is_poisson(self.trainer.loss))
        return self.trainer.predictor(task).apply(self.serve(state), x, mask, None)[0]

    @abstractmethod
    def length(self, stream: Stream) -> int:
        """How many times to call `step`."""

    def _first_state(self, seed: Array, stream: Stream, weights: Weights) -> Any:
        state = self.start(stream, weights, seed)._replace(**self.prepare(seed, stream))
        return state._replace(digest=_digest(stream))

    @abstractmethod
    def _run(self, state: Any, stream: Stream, steps: int) -> tuple[Any, Any]: ...

    @abstractmethod
    def _metrics(self, history: Any, metric: Metric | str | None) -> dict[str, jax.Array]: ...

    @abstractmethod
    def _fits(self, state: Any, stream: Stream) -> bool:
        """Whether the state was made for as many steps as this stream has."""

    @abstractmethod
    def _steps_done(self, state: Any) -> Array: ...

    @abstractmethod
    def _rows_seen(self, state: Any, longer: Stream) -> Array:
        """How many of the leading training rows a longer stream must share."""

    @abstractmethod
    def _resumed(self, state: Any, fresh: Any, longer: Stream) -> Any:
        """Copy the progress of `state` into `fresh`, the initial state for the longer stream."""


def by_suffix(scored: Scored, metric: Metric | str | None) -> dict[str, jax.Array]:
    """Scores keyed by name suffix: "" for `metric`, plus `_mae` and `_rmse` for a regression."""
    errors = ("mae", "rmse") if scored.task.is_regression else ()
    return {"": scored.score(metric)} | {f"_{name}": scored.score(name) for name in errors}


def grown(old: PyTree, fresh: PyTree) -> PyTree:
    """Copy each array of `old` into the start of the matching, larger array of `fresh`."""
    return jax.tree.map(lambda a, b: jax.lax.dynamic_update_slice(b, a, (0,) * a.ndim), old, fresh)


def _is_traced(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


def _shapes(tree: PyTree) -> list[tuple[int, ...]]:
    return [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]


@jax.jit
def _digest(stream: Stream) -> jax.Array:
    """A hash of each training row: its id, its period, its inputs and its label."""
    ids, store = stream.train.ids, stream.store
    period = jnp.searchsorted(stream.train.offsets, jnp.arange(len(ids)), side="right")
    digest = fold(ids.astype(np.uint32), period)
    for column in jax.tree.leaves((store.x, store.y, store.known)):
        cells = column.reshape(len(column), -1).astype(np.float32).view(np.uint32)
        rows = fold(cells, jnp.arange(cells.shape[1])).sum(1, np.uint32)
        digest = fold(digest, lookup(rows, ids))
    return digest
