"""OCL-PDS: score each period, reveal some of its labels, and learn from them."""

import dataclasses
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ocljax.core.debugging import eval_shape, replayed_on_nan
from ocljax.core.errors import InputError
from ocljax.core.learner import Clock, Learner
from ocljax.core.loops import while_loop
from ocljax.core.losses import read_class_weight
from ocljax.core.memory import Eviction, MemoryRule
from ocljax.core.method import Method
from ocljax.core.metrics import METRICS, Metric
from ocljax.core.model import Model, Weights
from ocljax.core.pools import Pools, Span
from ocljax.core.randomness import fold
from ocljax.core.rows import PADDING, Array, Index, Scalar, ceil_div, lookup, namespace
from ocljax.core.settings import Count, Share, Size, checked
from ocljax.core.stream import Stream
from ocljax.core.trees import narrowed
from ocljax.protocols.epochs import EpochChunk, most_chunks, phase_length, plan_epochs, run_epochs
from ocljax.protocols.feedback import Feedback, as_periods_end, fixed_delay, reveal
from ocljax.protocols.loop import Steps, run_steps
from ocljax.protocols.memory import Memory, rule_for
from ocljax.protocols.metrics import Scored
from ocljax.protocols.online import OnlineProtocol, by_suffix, grown
from ocljax.protocols.pds.labelling import Guesses, Labelling, LabellingChunk
from ocljax.protocols.pds.recorder import PDSRecorder
from ocljax.protocols.pds.remembering import Remembering
from ocljax.protocols.protocol import TRACED_ROOM, Position, Prepared, report
from ocljax.protocols.recorder import Recorder, Report, Scoring
from ocljax.protocols.scoring import SCORING_BATCHES, predict, scored
from ocljax.protocols.trainer import HEALTHY, Schedule, Trainer, TrainerState

NO_LIMIT = 2**31 - 1


class PDSState(NamedTuple):
    """The state of an OCL-PDS run.

    Attributes:
        period: The next period to learn from. `cursor` counts the steps taken in it.
        guesses: A labeller's scratch model and its pseudo-labels.
        feedback: Which labels are revealed.
        digest: A hash of each training row, with which `resume` checks the stream.
    """

    period: jax.Array
    cursor: jax.Array
    learning: TrainerState
    guesses: Guesses | None
    feedback: Any = None
    seed: Array = None
    memory: Memory | None = None
    digest: Array = None


class PeriodChunk(NamedTuple):
    """A planned chunk of one period's steps.

    Attributes:
        begins: Whether this chunk starts the period. `ends` is whether it finishes the period.
        fills_memory: Whether period 0's rows enter the memory now. `start` cannot add them, as it
            does not know which labels are revealed.
        feedback: The revealed labels, if a memory or the method's `observe` needs them.
    """

    begins: Array
    fills_memory: Array
    labelling: LabellingChunk | None
    epochs: EpochChunk
    ends: Array
    feedback: Feedback | None
    seed: Array
    after: Position


class PeriodScores(NamedTuple):
    """How the model did before it learned from a period.

    Attributes:
        online: On the period's training part.
        recent: On the held-out parts of the window's periods, stacked with the oldest first.
        regression: On the test regression set.
    """

    online: Scored
    recent: Scored
    regression: Scored


@dataclass(frozen=True)
class PDS(OnlineProtocol):
    """The protocol's pure functions. Make one with `pds`."""

    alpha: Scalar
    window: int
    capacity: int | None
    rule: Eviction | MemoryRule
    label_delay: int | str = 0

    def length(self, stream: Stream) -> int:
        return stream.periods

    def prepare(self, seed: Array, stream: Stream) -> Prepared:
        feedback = reveal_periods(stream, self.alpha, seed)
        delay = fixed_delay(self.label_delay, stream)
        if delay or stream.delays is not None or stream.late:
            known, lane = stream.store.known, fold(seed, 4)
            late = reveal(stream.late, known, self.alpha, lane) if stream.late else None
            feedback = as_periods_end(feedback, late, stream, delay)
        return {"feedback": feedback, "seed": seed}

    def start(self, stream: Stream, weights: Weights, seed: Array) -> PDSState:
        state = PDSState(
            period=jnp.int32(1),
            cursor=jnp.int32(0),
            learning=self.trainer.init(stream, weights, seed),
            guesses=self._labelling.init(stream, weights, seed) if self._labelling else None,
        )
        if not self._remembering:
            return state
        return state._replace(memory=self._remembering.init(stream, state.learning))

    def score(self, state: PDSState, stream: Stream) -> PeriodScores:
        """Score the model on the next period without learning from it: the first half of `step`."""
        period, extent, trainer = state.period, stream.extent, self.trainer
        window = period - jnp.arange(min(self.window, stream.periods), 0, -1, dtype=jnp.int32)
        heldout = jax.vmap(lambda t: stream.heldout.span(t).at(jnp.arange(extent.longest_heldout)))
        ids = (
            stream.train.span(period).at(jnp.arange(extent.longest_period)),
            heldout(window),
            stream.regression.span(1).at(jnp.arange(extent.regression_test)),
        )
        ids = jax.tree.map(lambda ids: jnp.where(period <= stream.periods, ids, PADDING), ids)
        model, size = trainer.predictor(stream.task), SCORING_BATCHES * trainer.batch_size
        outputs = predict(model, self.serve(state), stream, ids, size)
        each = zip(ids, outputs, (period, window[:, None], jnp.int32(0)), strict=True)
        return PeriodScores(*(scored(stream, trainer.task(stream.task), *part) for part in each))

    def advance(self, state: PDSState, stream: Stream, budget: Index) -> PDSState:
        """Train on the period for at most `budget` optimiser steps: the second half of `step`.

        The period advances after its last step. Splitting it over calls gives the same result.
        """
        limit = state.cursor + jnp.minimum(budget, NO_LIMIT - state.cursor)

        def goes_on(now: PDSState) -> jax.Array:
            is_open = (now.period == state.period) & (now.period <= stream.length.periods)
            return is_open & (now.cursor < limit)

        def next_chunk(now: PDSState) -> PDSState:
            steps = jnp.minimum(limit - now.cursor, TRACED_ROOM)
            return self.run_chunk(now, stream, self.plan_traced(now, stream, steps, TRACED_ROOM))[0]

        return while_loop(goes_on, next_chunk, state, self._most_chunks(stream))

    def plan(
        self, position: Position, prepared: Prepared, stream: Stream, budget: Index, room: int
    ) -> PeriodChunk:
        period, cursor, feedback = position["period"], position["cursor"], prepared["feedback"]
        xp, store, seed = namespace(period), stream.store, fold(fold(prepared["seed"], 1), period)
        pools, running = self.pools(period, feedback, stream), xp.asarray(budget > 0)
        fills_memory = running & (cursor == 0) & (position.get("memory/offered") == 0)
        if self._remembering and self.capacity is not None:
            pools = self._remembering.over(
                pools, position["memory/ids"], position["memory/offered"]
            )
            # No draw from the memory can be planned until it has been filled.
            running &= ~fills_memory | (feedback.revealed(0).size == 0)
        stop, first, labelling = cursor + running * budget, np.int32(0), None
        if self._labelling:
            # Steps that train on pseudo-labels cannot be planned until all of those are made.
            first = self._labelling.length(pools)
            stop = xp.where(cursor < first, xp.minimum(stop, first), stop)
            labelling = self._labelling.plan(store, pools, fold(seed, -2), (cursor, stop), room)
            ids, labels, size = (position[f"guesses/{name}"] for name in ("ids", "labels", "size"))
            guessed = Span(ids, 0, size * (cursor > 0), hidden=True, guesses=labels)
            pools = {**pools, "new": (*pools["new"], guessed)}
        epochs = plan_epochs(self.trainer, store, pools, seed, (cursor - first, stop - first), room)
        ends = running & (cursor >= first) & epochs.is_last
        after = {"period": period + ends, "cursor": xp.where(ends, 0, stop).astype(np.int32)}
        kept = feedback if self._remembering or self.trainer.method.observe else None
        begins = running & (cursor == 0)
        return PeriodChunk(
            begins, fills_memory, labelling, epochs, ends, kept, prepared["seed"], after
        )

    def run_chunk(
        self, state: PDSState, stream: Stream, chunk: PeriodChunk
    ) -> tuple[PDSState, Report]:
        clock = Clock(state.learning.updates, state.period - 1, stream.length.periods)
        learner = dataclasses.replace(self.trainer.learner(stream), clock=clock)
        begin = partial(self._begin, learner, state, stream, chunk)
        learning, guesses = replayed_on_nan(
            lambda: jax.lax.cond(chunk.begins, begin, lambda: (state.learning, state.guesses))
        )

        def remember(memory: Memory, is_due: Array, period: Index, *more: Span) -> Memory:
            assert self._remembering
            assert chunk.feedback
            feedback, seed = chunk.feedback, fold(chunk.seed, 1)
            rows = (feedback.revealed(period), *more)
            rows = tuple(dataclasses.replace(span, size=span.size * is_due) for span in rows)
            given = (self.pools(state.period, feedback, stream), fold(fold(seed, period), -3))
            return self._remembering.remember(
                learner, learning, memory, stream.store, *given, *rows
            )

        memory = state.memory
        memory = memory and remember(memory, chunk.fills_memory, 0, stream.regression.span(0))
        if self._labelling and guesses and chunk.labelling:
            guesses = self._labelling.run(learner, guesses, stream.store, chunk.labelling)
            learning = learning.marked_unless(guesses.virtual.diverged_at == HEALTHY)
        learning = run_epochs(self.trainer, learner, learning, stream.store, chunk.epochs, memory)
        memory = memory and remember(memory, chunk.ends, state.period)
        state = state._replace(learning=learning, guesses=guesses, memory=memory)
        return state._replace(**chunk.after), report(learning)

    def updates(self, stream: Stream) -> int:
        feedback = self.prepare(np.uint32(0), stream)["feedback"]
        periods = np.arange(1, stream.periods + 1)
        pools = self.pools(periods, feedback, stream)
        if self._remembering and self.capacity is not None:
            slots = np.broadcast_to(0, self.capacity)
            pools = self._remembering.over(pools, slots, feedback.revealed(0, periods).size)
        if self._labelling:
            pools = {**pools, "new": (*pools["new"], *pools["unlabelled"])}
        return int(np.broadcast_to(phase_length(self.trainer, pools), periods.shape).sum())

    def recorder(self, stream: Stream, scoring: Scoring) -> Recorder:
        return PDSRecorder(stream, scoring, self.window, self.trainer.method.steps > 0)

    def rows_a_step(self, stream: Stream) -> int:
        virtual = self._labelling.virtual.rows_an_update if self._labelling else 0
        return self.trainer.rows_an_update + virtual + self.trainer.batch_size * bool(virtual)

    @property
    def plans_every_read(self) -> bool:
        method = self.trainer.method
        return not (method.payload or method.observe or isinstance(self.rule, MemoryRule))

    def pools(self, period: Index, feedback: Feedback, stream: Stream) -> Pools:
        return {
            "new": (feedback.revealed(period),),
            "unlabelled": (feedback.hidden(period),),
            "recent": (feedback.revealed(period - self.window, period),),
            "past": (feedback.revealed(0, period),),
            "regression": (stream.regression.span(0),),
            "newest": (stream.train.span(period, hidden=True),),
            "pending": (Span(feedback.ids, 0, 0),),
        }

    def _run(self, state: PDSState, stream: Stream, steps: int) -> tuple[PDSState, PeriodScores]:
        def step(state: PDSState, _: Array) -> tuple[PDSState, PeriodScores]:
            scores, state = self.score(state, stream), self.advance(state, stream, NO_LIMIT)
            diverged = scores.online.diverged | (state.learning.diverged_at != HEALTHY)
            online = dataclasses.replace(scores.online, diverged=diverged)
            return state, scores._replace(online=online)

        if steps == 1:
            state, scores = step(state, None)
            return state, jax.tree.map(lambda x: x[None], scores)
        shapes = eval_shape(self.score, state, stream)
        blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        state, history = run_steps(step, state, Steps(jnp.arange(steps + 1), steps), blank=blank)
        return state, jax.tree.map(lambda x: x[:steps], history)

    def _metrics(self, history: PeriodScores, metric: Metric | str | None) -> dict[str, jax.Array]:
        curves = {"online": by_suffix(history.online, metric)}
        recent = history.recent
        if recent.ids.shape[-1] and recent.ids.shape[-2] == self.window:
            is_full = recent.period[..., 0, 0] >= 0
            curves["recent"] = {
                suffix: jnp.where(is_full, jnp.nanmean(scores, -1), jnp.nan)
                for suffix, scores in by_suffix(recent, metric).items()
            }
        if history.regression.ids.shape[-1]:
            curves["reg"] = by_suffix(history.regression, metric)
        found, named = {}, METRICS[metric] if isinstance(metric, str) else metric
        for name, each in curves.items():
            for suffix, curve in each.items():
                found[f"avg_{name}{suffix}"] = jnp.nanmean(curve, -1)
                if name != "online":
                    is_error = suffix or (named and not named.higher_is_better)
                    found[f"worst_{name}{suffix}"] = (jnp.nanmax if is_error else jnp.nanmin)(
                        curve, -1
                    )
        return found

    def _fits(self, state: PDSState, stream: Stream) -> bool:
        return len(state.feedback.revealed_offsets) == len(stream.train.offsets)

    def _steps_done(self, state: PDSState) -> Array:
        return state.period - 1

    def _rows_seen(self, state: PDSState, longer: Stream) -> Array:
        return longer.train.span(0, state.period).size

    def _first_state(self, seed: Array, stream: Stream, weights: Weights) -> PDSState:
        """Also hash each period's size into its rows, so that `resume` refuses a changed period."""
        state, offsets = super()._first_state(seed, stream, weights), stream.train.offsets
        period = jnp.searchsorted(offsets, jnp.arange(len(state.digest)), side="right") - 1
        return state._replace(digest=fold(state.digest, lookup(jnp.diff(offsets), period)))

    def _resumed(self, state: PDSState, fresh: PDSState, longer: Stream) -> PDSState:
        guesses, memory = grown((state.guesses, state.memory), (fresh.guesses, fresh.memory))
        kept: Any = {"period": state.period, "cursor": state.cursor, "learning": state.learning}
        return fresh._replace(**kept, guesses=guesses, memory=memory)

    def _most_chunks(self, stream: Stream) -> int | str:
        """An upper bound on the chunks in any period, however many of its labels are revealed."""
        extent, rows = stream.extent, len(stream.train.ids)
        recent = self.capacity or extent.initial + self.window * extent.longest_period
        sizes = dict.fromkeys(("new", "unlabelled", "newest"), extent.longest_period)
        sizes |= {"recent": min(recent, rows), "past": rows, "regression": extent.initial}
        if stream.delays is not None or stream.late:  # Any number of labels may come at once.
            sizes |= dict.fromkeys(("new", "recent", "past"), len(stream.store.y))
        trainers = [self.trainer, *([self._labelling.virtual] if self._labelling else [])]
        if isinstance(most := most_chunks(trainers, sizes | {"pending": 0}), str):
            return most
        labelled = ceil_div(extent.longest_period, self.trainer.batch_size * TRACED_ROOM)
        # Two more chunks may take no step: one fills the memory, and one ends an unlabelled period.
        return most + labelled * bool(self._labelling) + 2

    def _begin(
        self, learner: Learner, state: PDSState, stream: Stream, chunk: PeriodChunk
    ) -> tuple[TrainerState, Guesses | None]:
        method, learning = self.trainer.method, state.learning
        train, extra = learner.start(learning.train.weights), learning.extra
        if method.observe and chunk.feedback:
            pool, observe = (
                (chunk.feedback.revealed(state.period),),
                partial(method.observe, learner, train),
            )
            extra = self.trainer.fold_batches(stream.store, pool, observe, extra)
        extra = narrowed(method.begin(learner, train, extra), extra) if method.begin else extra
        labelling = self._labelling
        guesses = labelling.begin(learner, stream, train.weights, chunk.seed) if labelling else None
        counts = jax.tree.map(jnp.zeros_like, learning.class_counts)
        return learning._replace(train=train, extra=extra, class_counts=counts), guesses

    @property
    def _remembering(self) -> Remembering | None:
        needed = self.capacity is not None or self.trainer.method.payload
        return Remembering(self.trainer, self.rule, self.capacity) if needed else None

    @property
    def _labelling(self) -> Labelling | None:
        labeller = self.trainer.method.labeller
        return Labelling(labeller, self.trainer) if labeller else None


def reveal_periods(stream: Stream, alpha: Scalar, seed: Array) -> Feedback:
    """Reveal all of period 0's labels, and the share α of each later period's."""
    shares = namespace(alpha).where(np.arange(stream.train.count) == 0, 1, alpha)
    return reveal(stream.train, stream.store.known, shares, fold(seed, 0))


def refusal(method: Method, memory: int | None = None) -> str | None:
    """Why `method` makes no sense under OCL-PDS, if it does not."""
    if isinstance(method.memory, MemoryRule) and memory is None:
        return "it chooses what a memory keeps, and storage is unlimited without protocol.memory"
    if method.real_time_only:
        return "it follows the score of each stream batch, and pds scores whole periods"
    if method.steps not in (0, 1):
        return "it sets the steps for each stream batch, and pds trains by epochs"
    return None


@checked
def pds(
    model: Model,
    method: Method,
    optimizer: optax.GradientTransformation,
    /,
    *,
    batch_size: Size = 32,
    schedule: Schedule | None = None,
    alpha: Share = 0.5,
    window: Size = 3,
    label_delay: Count | str = 0,
    memory: Size | None = None,
    eviction: Eviction | None = None,
    loss: Any = None,
    class_weight: Any = None,
) -> PDS:
    """Learn from periods of partly labelled data (Zhai et al., 2023).

    >>> import numpy as np, ocljax, optax
    >>> x = np.random.default_rng(0).normal(size=(200, 3))
    >>> stream = ocljax.make_stream(x, x[:, 0] > 0, period=np.arange(200) // 50, classes=2)
    >>> int(pds(ocljax.mlp(2), ocljax.er_fifo(), optax.adam(1e-3)).length(stream))
    3

    Args:
        model: Such as `mlp(outputs)`.
        method: Such as `er()`.
        optimizer: Any Optax transformation.
        batch_size: The new rows in a step.
        schedule: Maps the share of a period's steps that are done to a factor on the rate.
        alpha: The share of each period's labels that is revealed.
        window: How many periods count as recent.
        label_delay: The labels of period t are learned from in period t + label_delay. In a config
            it may name a column of dates. `stream.delayed(delays)` gives each row its own delay.
        memory: The most rows that are kept. They then take the place of the recent and the past
            periods' rows in every draw. By default storage is unlimited.
        eviction: What a full memory forgets, in place of the method's own choice.
        loss: A function `(outputs, targets)` that gives each row's loss, or a name as in a config.
        class_weight: `balanced`, or weights by class: by name for a stream from `load_stream`, and
            by number for one from `make_stream`.
    """
    if reason := refusal(method, memory):
        raise InputError(f"This method cannot run under pds: {reason}. Use the realtime protocol.")
    if eviction and memory is None:
        raise InputError("protocol.eviction needs a bounded memory. Set protocol.memory too.")
    objective = {"loss": loss, "class_weight": read_class_weight(class_weight)}
    trainer = Trainer(model, method, optimizer, batch_size, schedule, **objective)
    return PDS(trainer, alpha, window, memory, rule_for(method, eviction), label_delay)
