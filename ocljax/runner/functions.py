"""The functions that the runner compiles, and the shapes and costs found by tracing them.

They take and return a state as a flat dict of named arrays. So with a warm cache, the host never
needs to run the code that builds the state's pytree.
"""

import contextlib
import dataclasses
import functools
import json
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ocljax.config.choices import Choice
from ocljax.config.methods import build_method
from ocljax.config.models import architecture_of, frozen_shapes
from ocljax.config.traced import TracedConfig
from ocljax.core.debugging import eval_shape, is_eager, tracing
from ocljax.core.errors import InputError
from ocljax.core.learner import schedule_free_states
from ocljax.core.method import Method
from ocljax.core.model import Weights
from ocljax.core.randomness import seed_of
from ocljax.core.rows import PADDING, PyTree, device_dtype
from ocljax.core.stream import FixedLength, Stream
from ocljax.core.trees import by_name
from ocljax.methods.er import er
from ocljax.protocols.cost import Cost, flops_per_batch
from ocljax.protocols.protocol import position_of
from ocljax.protocols.scoring import predict_batches
from ocljax.runner.data import RunData
from ocljax.runner.frozen import frozen_in, model_on, protocol_on, with_frozen
from ocljax.runner.identity import program_fingerprint
from ocljax.runner.streaming import holding
from ocljax.storage.arrays import Arrays, filled, named, structured, under
from ocljax.storage.cache import MemoryCache
from ocljax.storage.program_cache import jax_settings, remembered

WEIGHTS = "learning/train/weights/"
"""The prefix of the trained weights' names in a run's state."""

_TRACED_ROWS = 64
_PLANNED_ROWS, _MOST_STEPS = 2**15, 1024
_bundled = MemoryCache(256)


def shapes_of(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def tree_bytes(tree: PyTree) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


class Functions:
    """The functions to compile for one config and stream. They depend on shapes, not on values.

    Attributes:
        text: The key in the disk cache. None for a user's code, which can change while no file
            does, and so is traced again in each job.
    """

    def __init__(self, config: PyTree, stream: Stream, model: Choice, is_users: bool) -> None:
        self.config, self.stream, self._facts = config, stream, dict[str, Any]()
        self._jitted: dict[str, Any] = {}
        self.text = None if is_users else f"{config.structure} {architecture_of(model)} {stream}"

    def once(self, name: str) -> Callable[..., Any]:
        """The method `name` under `jax.jit`, so that it is traced once for each set of shapes."""
        return self._jitted.setdefault(name, jax.jit(getattr(self, name), inline=True))

    def traced(self, name: str, *arguments: Any) -> Any:
        def stored(x: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(np.shape(x), device_dtype(x))

        return self.once(name).trace(*jax.tree.map(stored, arguments))  # type: ignore[attr-defined]

    def jaxpr(self, name: str, *arguments: Any) -> Any:
        return self.traced(name, *arguments).jaxpr

    def fact(self, name: str, trace: Callable[[], Any]) -> Any:
        if name not in self._facts:
            text = self.text and f"{name} {self.text}"
            self._facts[name] = json.loads(remembered(text, lambda: json.dumps(trace()).encode()))
        return self._facts[name]


class ModelFunctions(Functions):
    """Initialising a model and predicting with it. All methods on that model share these."""

    def __init__(self, model: Choice, stream: Stream) -> None:
        super().__init__(model, stream, model, bool(model.user_code()))

    @functools.cached_property
    def weights(self) -> Weights:
        """The shapes of the model's weights."""
        return eval_shape(self._init, self.config, 0, self.stream)

    def _init(self, model: Choice, seed: jax.Array, stream: Stream) -> Weights:
        return model_on(model, stream).init(jax.random.key(seed), stream.example())

    def init(self, model: Choice, seed: Arrays, stream: Stream) -> Arrays:
        return named(self._init(model, seed["seed"], stream))

    def predict(
        self, model: Choice, weights: Arrays, stream: Stream, ids: jax.Array, count: jax.Array
    ) -> Arrays:
        network, tree = model_on(model, stream), structured(self.weights, weights)
        return {"predicted": predict_batches(network, tree, stream, ids, count).ravel()}

    def outputs(
        self, model: Choice, weights: Arrays, stream: Stream, ids: jax.Array, count: jax.Array
    ) -> Arrays:
        network, tree = model_on(model, stream), structured(self.weights, weights)
        found = predict_batches(network, tree, stream, ids, count, keeps_outputs=True)
        return {"predicted": found.reshape(-1, stream.task.outputs)}

    @functools.cached_property
    def content(self) -> str:
        """A fingerprint of what a user's model computes, and of the weights that it starts from."""
        if self.text or is_eager():
            return "".join(self.config.user_code())
        shapes, ids = jax.eval_shape(named, self.weights), np.zeros((1, 2), np.int32)
        return program_fingerprint(
            self.jaxpr("init", self.config, {"seed": 0}, self.stream),
            self.jaxpr("outputs", self.config, shapes, self.stream, ids, 0),
            list(
                self.with_pretrained(
                    {k: np.zeros(x.shape, x.dtype) for k, x in shapes.items()}
                ).values()
            ),
        )

    def with_pretrained(self, weights: Arrays) -> Arrays:
        if pretrained := model_on(self.config, self.stream).pretrained:
            return jax.device_get(by_name(pretrained(filled(self.weights, weights))))
        return weights

    @property
    def frozen_bytes(self) -> int:
        """The size of the frozen weights, which all of the model's runs on a device share."""
        return tree_bytes(frozen_in(self.stream))

    def activation_bytes(self, rows: int) -> int:
        """The size of the activations that a forward pass over `rows` rows saves for backprop."""

        def residuals(model: Choice, weights: Weights, stream: Stream) -> PyTree:
            batch, key = stream.store.inputs(jnp.full(rows, PADDING)), jax.random.key(0)
            apply = model_on(model, stream).apply
            return jax.vjp(
                lambda p: apply(weights._replace(params=p), batch.x, batch.mask, key)[0],
                weights.params,
            )[1]

        def trace() -> int:
            with tracing():
                kept = jax.eval_shape(residuals, self.config, self.weights, self.stream)
            return max(tree_bytes(kept) - tree_bytes(self.weights) - self.frozen_bytes, 0)

        return self.fact(f"activations {rows}", trace)


class RunFunctions(Functions):
    """Starting, advancing and serving a run. Runs that share these share programs and cost."""

    config: TracedConfig

    def __init__(
        self, config: TracedConfig, stream: Stream, model: ModelFunctions, length: FixedLength
    ) -> None:
        super().__init__(config, stream, config.model, config.has_user_code)
        protocol = protocol_on(config, stream)
        trainer, self.rows_a_step = protocol.trainer, protocol.rows_a_step(stream)
        self.model, self.method, self.mappable = model, trainer.method, trainer.model.mappable
        self.rows_an_update, self.plans_every_read = (
            trainer.rows_an_update,
            protocol.plans_every_read,
        )
        self._length = length

    def start(self, config: TracedConfig, weights: Arrays, stream: Stream) -> Arrays:
        return named(self.once("_start")(config, structured(self.model.weights, weights), stream))

    def _start(self, config: TracedConfig, weights: Weights, stream: Stream) -> PyTree:
        return protocol_on(config, stream).start(stream, weights, seed_of(config.seed))

    def advance(
        self, own: tuple[TracedConfig, PyTree], state: Arrays, stream: Stream, shared: PyTree
    ) -> tuple[Arrays, Arrays]:
        """Run one chunk of steps, and return the new state and a report.

        The pair of the chunk and its block of streamed rows (or None) is `own[1]` if each run has
        its own, and otherwise `shared`.
        """
        config, (chunk, block) = own[0], own[1] or shared
        stream, whole = holding(stream, block) if block else stream, structured(self._state, state)
        with self._explaining():
            protocol = protocol_on(config, stream)
            try:
                whole, report = protocol.run_chunk(whole, stream, chunk)
            except TypeError:
                if self.text:
                    raise
                # A user's method may need `clock.length` as a Python number.
                stream = dataclasses.replace(stream, unpadded=self._length)
                whole, report = protocol.run_chunk(whole, stream, chunk)
        state = named(whole)
        return state, report | position_of(state)

    def blank_chunk(self, data: RunData) -> PyTree:
        """An empty chunk with the shapes of a real one, for tracing."""
        protocol, stream = self.config.build(self.stream.task), data.padded
        position = {name: np.zeros(x.shape, x.dtype) for name, x in position_of(self.state).items()}
        prepared = protocol.prepare(np.uint32(0), stream)
        return protocol.plan(position, prepared, stream, np.int32(0), self.room)

    @property
    def room(self) -> int:
        """The most steps in a chunk. A power of two, so that a loop's stride divides it."""
        return min(1 << (_PLANNED_ROWS // self.rows_a_step | 1).bit_length() - 1, _MOST_STEPS)

    def serve(self, config: TracedConfig, state: Arrays, stream: Stream) -> Arrays:
        return named(protocol_on(config, stream).serve(structured(self._state, state)))

    def predict(
        self, config: TracedConfig, served: Arrays, stream: Stream, ids: jax.Array, count: jax.Array
    ) -> Arrays:
        """Predict by the method's own `predict`. Other methods use `ModelFunctions.predict`."""
        trainer, weights = protocol_on(config, stream).trainer, structured(self.served, served)
        model = trainer.predictor(stream.task)
        found = predict_batches(model, weights, stream, ids, count, trainer.keeps_outputs)
        return {"predicted": jax.lax.collapse(found, 0, 2)}

    outputs = predict

    @functools.cached_property
    def served(self) -> Weights:
        """The shapes of what `serve` gives."""
        if not self.method.predict:
            return self.model.weights
        return eval_shape(protocol_on(self.config, self.stream).serve, self._state)

    @property
    def is_schedule_free(self) -> bool:
        is_own = bool(self.config.optimizer.user_code())
        return is_own and bool(schedule_free_states(self._state.learning.train.opt_state))

    @functools.cached_property
    def _state(self) -> PyTree:
        if is_eager():
            return eval_shape(self._start, self.config, self.model.weights, self.stream)
        with self._explaining():
            return self.traced("_start", self.config, self.model.weights, self.stream).out_info

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except jax.errors.ConcretizationTypeError as error:
            if not self.config.method.user_code():
                raise
            raise InputError(
                f"{self.config.method.name} uses a traced value where Python needs a concrete one. "
                f"Use jnp.where or lax.cond there. {str(error).partition('See https')[0].strip()}"
            ) from None

    @functools.cached_property
    def state(self) -> Arrays:
        """The shapes of a run's state."""

        def trace() -> dict[str, Any]:
            shapes = jax.eval_shape(named, self._state)
            return {name: (leaf.shape, leaf.dtype.name) for name, leaf in shapes.items()}

        found = self.fact("state", trace).items()
        return {
            name: jax.ShapeDtypeStruct(tuple(shape), np.dtype(dtype))
            for name, (shape, dtype) in found
        }

    def content(self, data: RunData) -> str:
        """A fingerprint of what a user's code computes here, regardless of its name and file."""
        if self.text or is_eager():
            return "".join(code for choice in self.config.choices for code in choice.user_code())
        if "content" not in self._facts:
            chunk = self.blank_chunk(data), None
            self._facts["content"] = program_fingerprint(
                self.model.content,
                self.jaxpr("start", self.config, under(WEIGHTS, self.state), self.stream),
                self.jaxpr("advance", (self.config, None), self.state, self.stream, chunk),
                self.jaxpr("serve", self.config, self.state, self.stream),
                *([self._predict_jaxpr()] if self.method.predict else []),
            )
        return self._facts["content"]

    def _predict_jaxpr(self) -> Any:
        ids = np.zeros((1, 2), np.int32)
        return self.jaxpr("predict", self.config, by_name(self.served), self.stream, ids, 0)

    @functools.cached_property
    def cost(self) -> Cost:
        def flops(method: Method | None = None) -> float:
            own = protocol_on(self.config, self.stream).trainer
            # Rebuild the plain method: a model's extras, such as a tuned threshold, are not counted
            # in a method's cost.
            method = method or build_method(self.config.method)
            parts = (own.model, method, own.optimizer, self.stream)
            return flops_per_batch(*parts, own.batch_size)

        # ER's cost does not depend on the method. Cache it with the model where possible, so that
        # it is not traced again for each user's method.
        optimizer = self.config.optimizer
        keeper = self if optimizer.user_code() else self.model
        of_er = f"ER's flops {optimizer.structure} {self.config.batch_size}"
        return Cost(self.fact("flops", flops), keeper.fact(of_er, lambda: flops(er())))

    @functools.cached_property
    def weight_bytes(self) -> int:
        return tree_bytes([x for name, x in self.state.items() if name.startswith(WEIGHTS)])

    @property
    def is_tiny(self) -> bool:
        """Whether a step takes microseconds, so that overheads count for more than arithmetic."""
        return self.weight_bytes + self.model.frozen_bytes < 2**17

    @functools.cached_property
    def run_bytes(self) -> int:
        """One run's estimated memory: its state, two more copies of the weights, activations."""
        rows = self.rows_an_update
        activations = self.model.activation_bytes(min(rows, _TRACED_ROWS)) * max(
            rows / _TRACED_ROWS, 1
        )
        return int(tree_bytes(self.state) + 2 * self.weight_bytes + activations)

    def training_flops(self, updates: float) -> int:
        steps = float(self.method.steps)
        return int(updates * self.cost.flops / steps) if steps else 0


class FunctionCache:
    """Caches one job's `RunFunctions`. Those without user code are also shared between jobs."""

    def __init__(self) -> None:
        self._known: dict[Any, Any] = {}

    def get(self, config: TracedConfig, data: RunData) -> RunFunctions:
        if (seen := (config.structure, data)) not in self._known:
            self._known[seen] = self._make(config, data)
        return self._known[seen]

    def _make(self, config: TracedConfig, data: RunData) -> RunFunctions:
        stream = with_frozen(shapes_of(data.padded), frozen_shapes(config.model, data.inputs))
        model = self._shared(ModelFunctions(config.model, stream))
        made = RunFunctions(config, stream, model, FixedLength(*data.host.length))  # type: ignore[misc]
        return self._shared(made) if made.text else made

    def _shared(self, made: Any) -> Any:
        if made.text is None:
            return self._known.setdefault((made.config.structure, str(made.stream)), made)
        return _bundled.get(f"{jax_settings()} {made.text}", lambda: made)
