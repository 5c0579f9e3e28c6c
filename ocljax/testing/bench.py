"""Runs a method under one protocol on a tiny model and stream, compiled once for many runs."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import jax
import numpy as np

from ocljax.config.choices import Choice, Entry, choose
from ocljax.config.protocols import PROTOCOLS
from ocljax.core.errors import InputError
from ocljax.core.method import Method
from ocljax.core.model import Model, Weights
from ocljax.core.randomness import seed_of
from ocljax.core.rows import PyTree
from ocljax.core.stream import Stream
from ocljax.protocols.metrics import Scored
from ocljax.protocols.pds.protocol import NO_LIMIT, pds
from ocljax.protocols.realtime.protocol import realtime
from ocljax.runner import unoptimised
from ocljax.testing.probe import BATCH_SIZE, probe_model, probe_optimizer, probe_stream, sample_of
from ocljax.testing.spy import Event, spied

WINDOW, COMPLEXITY, LABEL_DELAY, MEMORY = 2, "3/2", 1, 10


@dataclass(frozen=True)
class Trace:
    """What happened in a run, as NumPy arrays.

    Attributes:
        scored: The ids of the rows that were scored online, in order, with their `predicted`.
        served: The weights that predict at the end.
        state: The protocol's final state.
    """

    events: list[Event]
    scored: np.ndarray
    predicted: np.ndarray
    served: Weights
    state: Any

    @property
    def updates(self) -> list[Event]:
        return [event for event in self.events if event.kind == "update"]


def _usual_model(outputs: int, is_probe: bool) -> Model:
    if is_probe:
        return probe_model(outputs)
    from ocljax.models.table.mlp import mlp  # Imported late, since it loads Flax.

    return mlp(outputs, (8,))


class Bench:
    """Runs `factory(**settings)` on a stream of 91 rows, in batches of 4.

    Under `pds` there are three periods after the first. Under `realtime` the complexity is 3/2,
    labels are one batch late, and the memory holds ten rows.

    Args:
        model: A model to use instead of the tiny default network with batch norm.
        stream: A stream to sample instead of the synthetic one. Its task overrides `task`.

    Attributes:
        leaks: The state that updates wrongly keep from virtual steps: `optimiser`, `statistics`.

    Raises:
        InputError: The method refuses this protocol or task.
    """

    def __init__(
        self,
        factory: Callable[..., Method],
        protocol: Literal["pds", "realtime"] = "pds",
        task: Literal["classification", "regression"] = "classification",
        /,
        *,
        model: Model | None = None,
        stream: Stream | None = None,
        **settings: Any,
    ) -> None:
        if stream is not None:
            task = "regression" if stream.task.is_regression else "classification"
        elif model:
            raise InputError("To check a method on your model, give a stream that suits it too.")
        self.protocol, self.task, self.settings, self._rows = protocol, task, settings, stream
        self.by_period: bool = PROTOCOLS[protocol].by_period
        self._entry, self._events = Entry(factory), list[Event]()
        self.stream = self.repeated(1)
        self.model = model or _usual_model(self.stream.task.outputs, is_probe=stream is None)
        if stream is None:
            self.weights = self.model.init(jax.random.key(0), None)
        else:
            self.weights = self.model.start(jax.random.key(0), self.stream.example())
        self.method: Method = self._choice({}).build()
        self.traces, self.update_traces, self.leaks = 0, 0, set[str]()
        self._init, self._advance = unoptimised(self._first_state), unoptimised(self._next_state)
        self.trace = self.run()
        self.first_update_traces = self.update_traces

    def run(
        self,
        stream: Stream | None = None,
        *,
        alpha: float = 0.75,
        seed: int = 0,
        garbage: float = 0.0,
        stepwise: bool = False,
        settings: dict[str, Any] | None = None,
        events: bool = True,
    ) -> Trace:
        """Run the method again. New shapes, or a new value of an untraced setting, recompile.

        Args:
            garbage: The value of every input in a row of padding.
            stepwise: Return to the host, and score, after every step.
            settings: The method's settings that differ from the bench's.
            events: Whether to record calls into the method, which takes most of a run's time.
        """
        stream, choice = stream or self.stream, self._choice(settings or {})
        self._events = []
        protocol, spying, online = self.build(self.method, alpha), (float(garbage), events), []
        if settings:
            protocol = self.build(choice.build(), alpha)
        stream = jax.device_get(stream)
        prepared = protocol.prepare(seed_of(seed), stream)
        stream, length = jax.device_put(stream), protocol.length(stream)
        state = self._init(choice, stream, prepared, *spying)
        while (position := self._position(state)) < length:
            is_first_look = not self.by_period or int(state.cursor) == 0
            budget = 1 if stepwise else NO_LIMIT
            state, scored, served = self._advance(choice, state, stream, spying, budget)
            online += [jax.device_get(scored)] * bool(is_first_look)
            assert stepwise or self._position(state) > position
        jax.effects_barrier()
        state = jax.device_get(state)
        return Trace(
            events=self._events,
            scored=np.concatenate([scored.ids[scored.mask] for scored in online]),
            predicted=np.concatenate([scored.predicted[scored.mask] for scored in online]),
            served=jax.device_get(served),
            state=state,
        )

    def repeated(self, times: int) -> Stream:
        """The bench's stream, with `times` times as many periods after the first."""
        return (
            probe_stream(self.task, times) if self._rows is None else sample_of(self._rows, times)
        )

    def update_traces_on(self, stream: Stream) -> int:
        """How often a program for this stream would trace the update. Nothing is compiled."""
        choice, before = self._choice({}), self.update_traces
        prepared = self.build(self.method).prepare(seed_of(0), stream)

        def whole_run(stream: Stream, prepared: PyTree, garbage: jax.Array) -> PyTree:
            state = self._first_state(choice, stream, prepared, garbage, False)
            return self._next_state(choice, state, stream, (garbage, False), NO_LIMIT)

        jax.eval_shape(whole_run, stream, prepared, 0.0)
        return self.update_traces - before

    def build(self, method: Method, alpha: float = 1.0) -> Any:
        """The protocol's functions, for `method` on the probe."""
        parts = (self.model, method, probe_optimizer())
        if self.by_period:
            return pds(*parts, batch_size=BATCH_SIZE, alpha=alpha, window=WINDOW)
        return realtime(
            *parts,
            batch_size=BATCH_SIZE,
            alpha=alpha,
            complexity=COMPLEXITY,
            label_delay=LABEL_DELAY,
            memory=MEMORY,
        )

    def _choice(self, changes: dict[str, Any]) -> Choice:
        return choose("method", "the method", self._entry, self.settings | changes)

    def _position(self, state: Any) -> int:
        return int(state.period) - 1 if self.by_period else int(state.job)

    def _spied(self, choice: Choice, garbage: jax.Array, is_logged: Any) -> Any:
        method = choice.build()

        def update(*arguments: Any) -> Any:
            self.update_traces += 1
            return method.update(*arguments)

        counted = dataclasses.replace(method, update=update)
        return self.build(
            spied(counted, lambda event: self._events.append(event), self.leaks, garbage, is_logged)
        )

    def _first_state(
        self, choice: Choice, stream: Stream, prepared: PyTree, garbage: jax.Array, is_logged: Any
    ) -> PyTree:
        protocol = self._spied(choice, garbage, is_logged)
        return protocol.start(stream, self.weights, prepared["seed"])._replace(**prepared)

    def _next_state(
        self, choice: Choice, state: PyTree, stream: Stream, spying: tuple[Any, Any], budget: int
    ) -> tuple[PyTree, Scored, Weights]:
        self.traces += 1
        protocol = self._spied(choice, *spying)
        if self.by_period:
            scored = protocol.score(state, stream).online
            state = protocol.advance(state, stream, budget)
        else:
            state, scored = protocol.step(state, stream)
        return state, scored, protocol.serve(state)
