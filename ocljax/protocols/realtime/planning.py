"""The plan of a chunk of real-time jobs: every row that they will predict, train on or store.

Arrays have a leading axis of jobs, then one of the batches or the updates in a job, then the rows.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import jax
import numpy as np

from ocljax.core.draws import Draw
from ocljax.core.memory import Eviction, MemoryRule, evicted_slots
from ocljax.core.method import Batches, GivesOutputs
from ocljax.core.pools import Pools, Span, ids_at, pick_all, pool_for, size_of
from ocljax.core.randomness import fold, step_key
from ocljax.core.rows import PADDING, Array, Batch, Index, ceil_div, lookup, namespace, put
from ocljax.core.stream import Stream
from ocljax.protocols.loop import Steps, planned, step_numbers
from ocljax.protocols.protocol import Position, Prepared
from ocljax.protocols.trainer import Trainer


class Draws(NamedTuple):
    """The planned batches of one update or memory rule, by draw name, and its random key.

    Attributes:
        places: For a method with payloads or a memory rule: each row's slot in the memory. The
            rows of the regression set are numbered after the slots.
    """

    batches: Batches
    places: dict[str, Array] | None
    key: Array


class Arrival(NamedTuple):
    """A batch to predict, and the `labelled` rows of batch `number`, whose labels arrive now."""

    rows: Batch
    labelled: Batch | None
    number: Array


class Update(NamedTuple):
    draws: Draws
    begins_period: Array


class Storing(NamedTuple):
    """Rows to offer to the memory: with planned `slots`, or with `draws` for a `MemoryRule`."""

    rows: Batch
    offered: Array
    slots: Array
    draws: Draws


class Job(NamedTuple):
    """One planned job: predict the batches that arrive while it runs, and train on `number`."""

    arrivals: Steps
    number: Array
    updates: Steps | None
    storing: Storing | None


class JobChunk(NamedTuple):
    jobs: Steps
    is_last: Array
    after: Position


@dataclass(frozen=True)
class JobPlanner:
    """Plans one protocol's jobs on one stream."""

    trainer: Trainer
    rule: Eviction | MemoryRule
    complexity: Fraction
    label_delay: int
    stream: Stream

    @property
    def most_arrivals(self) -> int:
        """The most batches that a job predicts."""
        batches = ceil_div(self.stream.extent.later, self.trainer.batch_size)
        return max(min(math.ceil(self.complexity), batches), 1)

    @property
    def trains_on_first_arrival(self) -> bool:
        """Whether a job's one training pass can double as the prediction of its first batch."""
        method, is_late = self.trainer.method, self.label_delay or self.stream.delays is not None
        is_plain = method.steps == 1 and method.serves_what_it_trains and not method.observe
        gives_outputs = isinstance(method.update, GivesOutputs) and self.trainer.model.deterministic
        return gives_outputs and is_plain and not (is_late or method.payload)

    def plan(self, position: Position, prepared: Prepared, budget: Index, room: int) -> JobChunk:
        first, held, table = position["job"], position["memory/ids"], prepared["timetable"]
        xp, method, size = namespace(first), self.trainer.method, self.trainer.batch_size
        count = xp.clip(len(table.batch) - first, 0, budget).astype(np.int32)
        numbers = step_numbers(first, count, room)
        job = numbers[:, None, None]
        batch, offered = lookup(table.batch, job), lookup(prepared["offered"], job)
        steps = lookup(table.steps, numbers) * (numbers < first + count)
        arrivals = self._arrivals(prepared, numbers)
        after = {"job": first + count}
        is_last = lookup(table.predicts_from, after["job"]) * size >= self.stream.length.rows
        if method.steps == 0:
            jobs = Job(arrivals, batch.ravel(), None, None)
            return JobChunk(planned(jobs, count, room), is_last, after)

        # An estimator plans each batch as a new stream, so `earlier_jobs` keeps the seeds distinct.
        seed = fold(fold(prepared["seed"], 1), job + prepared.get("earlier_jobs", 0))
        rows = np.arange(size, dtype=np.int32)
        pools = self._pools(prepared, held, batch, offered)
        trained = xp.where(steps[:, None, None] > 0, rows, PADDING)
        trained = self.trainer.locate(self.stream.store, pools["new"], trained)
        key, slots, recall = step_key(seed, -2), None, None
        if not isinstance(self.rule, MemoryRule):
            slots = evicted_slots(self.rule, offered + rows, len(held), key)
            slots = xp.where(trained.mask, slots, PADDING)[:, 0]
            recall, after["memory/ids"] = _written_in_turn(held, slots, trained.x[:, 0])

        turns = np.arange(math.ceil(method.steps), dtype=np.int32)[:, None]
        samples = {name: draw for name, draw in method.draws.items() if name != method.epoch_name}
        positions = pick_all(samples, pools, size, seed, turns)
        positions[method.epoch_name] = xp.broadcast_to(rows, (len(numbers), len(turns), size))
        draws = self._draws(method.draws, pools, positions, recall, step_key(seed, turns)[:, :, 0])
        if self.trains_on_first_arrival:
            # Rows without a label stay in their places as padding, so that they get outputs too.
            whole = arrivals.each.rows.x[:, :1]
            shown = lookup(prepared["is_revealed"], whole)
            y = lookup(self.stream.store.y, xp.where(shown, whole, PADDING))
            new = dataclasses.replace(draws.batches[method.epoch_name], x=whole, y=y, mask=shown)
            draws = draws._replace(batches={**draws.batches, method.epoch_name: new})
        begins = method.begin and (turns.T == 0) & self._begins_period(prepared, numbers)[:, None]

        storing = None
        if self._has_places:
            own = self.rule.draws if isinstance(self.rule, MemoryRule) else {}
            for_rule = self._draws(
                own, pools, pick_all(own, pools, size, seed, -2), None, key[:, 0]
            )
            trained, for_rule = jax.tree.map(lambda x: x[:, 0], (trained, for_rule))
            storing = Storing(trained, offered.ravel(), slots, for_rule)
        jobs = Job(arrivals, batch.ravel(), Steps(Update(draws, begins), steps), storing)
        return JobChunk(planned(jobs, count, room), is_last, after)

    @property
    def _has_places(self) -> bool:
        return bool(self.trainer.method.payload) or isinstance(self.rule, MemoryRule)

    def _arrivals(self, prepared: Prepared, jobs: Array) -> Steps:
        xp, size = namespace(jobs), self.trainer.batch_size
        starts = prepared["timetable"].predicts_from
        first, stop = (xp.take(starts, job, mode="clip") for job in (jobs, jobs + 1))
        numbers = first[:, None] + np.arange(self.most_arrivals, dtype=np.int32)
        sizes = xp.where(numbers < stop[:, None], size, 0)[..., None]
        rows, labelled = np.arange(size, dtype=np.int32), None
        ids = self._stream_rows(numbers[..., None] * size, sizes).at(rows)
        numbers = numbers - self.label_delay
        if self.trainer.method.observe:
            pool = (prepared["feedback"].revealed(numbers[..., None]),)
            labelled = self.trainer.locate(self.stream.store, pool, rows)
        return Steps(Arrival(Batch(ids, None, None, None), labelled, numbers), stop - first)

    def _draws(
        self,
        draws: Mapping[str, Draw],
        pools: Pools,
        positions: Mapping[str, Array],
        recall: Callable[[Array], Array] | None,
        key: Array,
    ) -> Draws:
        """Turn positions into batches. Without `recall`, use the memory as of the chunk's start."""
        batches, places, xp = {}, {}, namespace(key)
        capacity = len(pools["recent"][0].ids)
        first_place = {"recent": 0, "past": 0, "regression": capacity}
        for name, draw in draws.items():
            at, pool = positions[name], pool_for(draw, pools)
            ids, places[name] = ids_at(pool, at), xp.full(at.shape, PADDING, np.int32)
            for part in draw.parts:
                size = size_of(pools[part])
                if part in first_place and pools[part]:
                    inside = (at >= 0) & (at < size)
                    places[name] = xp.where(inside, first_place[part] + at, places[name])
                at = at - size
            if recall and {"recent", "past"} & {*draw.parts}:
                is_slot = (places[name] >= 0) & (places[name] < capacity)
                ids = xp.where(is_slot, recall(places[name]), ids)
            batches[name] = self.trainer.locate(self.stream.store, pool, positions[name], ids)
        return Draws(batches, places if self._has_places else None, key)

    def _pools(self, prepared: Prepared, held: Array, batch: Array, offered: Array) -> Pools:
        feedback, stream, size = prepared["feedback"], self.stream, self.trainer.batch_size
        memory = (Span(held, 0, namespace(offered).minimum(offered, len(held))),)
        pools = {
            "new": (feedback.revealed(batch),),
            "unlabelled": (feedback.hidden(batch),),
            "recent": memory,
            "past": memory,
            "regression": (stream.regression.span(0),) if stream.extent.initial else (),
            "newest": (self._stream_rows((batch + self.label_delay) * size, size),),
        }
        if "pending" in self.trainer.method.pools:
            pools["pending"] = (self._pending(batch, len(held)),)
        return pools

    def _pending(self, batch: Array, room: int) -> Span:
        """The rows still awaiting labels. With per-row delays, only among the `room` newest."""
        xp, stream, size = namespace(batch), self.stream, self.trainer.batch_size
        if stream.delays is None:
            late = min(self.label_delay, ceil_div(stream.extent.later, size))
            return self._stream_rows((batch + 1) * size, late * size)
        places = (batch + self.label_delay + 1) * size - room + np.arange(room, dtype=np.int32)
        ids = self._stream_rows(0, stream.length.rows).at(places)
        waits = (ids >= 0) & (places // size + lookup(stream.delays, ids) > batch)
        ids = xp.take_along_axis(ids, xp.argsort(~waits, stable=True), -1)
        starts = room * np.arange(len(batch), dtype=np.int32).reshape(batch.shape)
        return Span(ids.ravel(), starts, waits.sum(-1, np.int32, keepdims=True), hidden=True)

    def _stream_rows(self, first: Index, count: Index) -> Span:
        """`count` rows of periods 1 to T laid end to end, or as many as are left."""
        offsets = self.stream.train.offsets
        xp = namespace(offsets, first, count)
        start = xp.minimum(offsets[1] + first, offsets[-1])
        return Span(self.stream.train.ids, start, xp.minimum(count, offsets[-1] - start), True)

    def _begins_period(self, prepared: Prepared, jobs: Array) -> Array:
        """Whether a job's batch ends in a later period than the last one that was trained on."""
        xp, offsets, offered = namespace(jobs), self.stream.train.offsets, prepared["offered"]
        before = xp.searchsorted(offered, lookup(offered, jobs)) - 1
        batches = lookup(prepared["timetable"].batch, xp.stack([before, jobs]))
        ends = xp.minimum(offsets[1] + (batches + 1) * self.trainer.batch_size, offsets[-1])
        periods = xp.searchsorted(offsets, ends)
        return (before < 0) | (periods[1] > periods[0])


def _written_in_turn(
    held: Array, slots: Array, ids: Array
) -> tuple[Callable[[Array], Array], Array]:
    """Simulate a chunk's writes to the memory `held`, in which each job writes `ids` to `slots`.

    Returns `recall(slots)`, the ids that each job finds in those slots, and the final memory.

    The writes are sorted by slot and then by job, so that a search finds the latest before a read.
    """
    xp, jobs = namespace(slots), len(slots)
    wide = np.int64 if xp is np else np.int32
    times = (slots.astype(wide) * jobs + xp.arange(jobs)[:, None]).ravel()
    order = xp.argsort(times, stable=True)
    times, slots, ids = times[order], slots.ravel()[order], ids.ravel()[order]

    def recall(wanted: Array) -> Array:
        now = wanted.astype(wide) * jobs + xp.arange(jobs)[:, None, None]
        latest = xp.searchsorted(times, now) - 1
        was_written = lookup(slots, latest, PADDING) == wanted
        return xp.where(was_written, lookup(ids, latest), lookup(held, wanted, PADDING))

    is_final = xp.append(slots[:-1] != slots[1:], True)
    return recall, put(held, xp.where(is_final, slots, PADDING), ids)
