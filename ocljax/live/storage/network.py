"""A stored model's forward pass, from a frame's cells to its outputs."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ocljax.config.choices import Choice
from ocljax.config.methods import build_method
from ocljax.config.models import build_model, build_whole_model, frozen_shapes, frozen_weights
from ocljax.config.schema import Config
from ocljax.config.traced import traced_config
from ocljax.core.errors import InputError
from ocljax.core.host_rows import HostRows
from ocljax.core.model import Weights
from ocljax.core.rows import PyTree, ceil_div
from ocljax.core.task import Task
from ocljax.core.trees import by_name
from ocljax.data.encode.label_history import Facts
from ocljax.live.storage.folder import StateFolder
from ocljax.live.storage.records import Version
from ocljax.protocols.interval import Band
from ocljax.protocols.scoring import SCORING_BATCHES, unscaled
from ocljax.storage.arrays import Arrays, filled, under
from ocljax.storage.program_cache import use_program_cache
from ocljax.streams.arrays import assemble
from ocljax.streams.split import Split

BACKBONE = "model/backbone.safetensors"

_BLOCK_NUMBERS, _MOST_ROWS = 2**19, 4096


@dataclass(frozen=True)
class Network:
    """A model's weights, with everything else needed to predict.

    Attributes:
        scaling: A target's mean and scale.
        past: The labelled rows from which new rows' label-history features are computed.
        band: The conformal state that gives a regression's prediction intervals.
    """

    config: Config
    classes: int | None
    weights: Weights
    scaling: tuple[float, float]
    past: Facts | None = None
    band: Band | None = None

    def outputs(self, x: HostRows) -> np.ndarray:
        forward = functools.partial(self._forward, frozen_weights(self.config.model, x))
        chunks = _in_batches(forward, x, SCORING_BATCHES * self.config.batch_size)
        return np.concatenate([np.zeros((0, self.classes or 1), np.float32), *chunks])

    @property
    def _task(self) -> Task:
        return Task(self.classes, in_logs=self.config.in_logs)

    @functools.cached_property
    def _forward(self) -> Callable[[PyTree, np.ndarray, np.ndarray], jax.Array]:
        use_program_cache()
        # Flatten once: passing the model's settings as a pytree would make each call far slower.
        own_rule = self.config.method if build_method(self.config.method).predict else None
        leaves, tree = jax.tree.flatten(jax.device_put((self.config.model, own_rule, self.weights)))
        return functools.partial(_apply, tree, self._task, leaves)

    def decide(self, outputs: np.ndarray) -> np.ndarray:
        """Turn outputs into class indices, or into values in the target's own units."""
        if self.classes:
            return outputs.argmax(-1)
        return unscaled(self._task.value(outputs).astype(float), *self.scaling)

    def save(self, folder: StateFolder, version: int) -> None:
        arrays = by_name(self.weights) | {"target_scaling": np.array(self.scaling, np.float64)}
        arrays |= by_name({"past": self.past, "band": self.band})
        folder.add_tensors(f"versions/{version}/weights.safetensors", arrays)


def probabilities_of(outputs: np.ndarray) -> np.ndarray:
    odds = np.exp(outputs - outputs.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def load_network(folder: StateFolder, version: Version, config: Config, x: HostRows) -> Network:
    """A version's model, for rows like `x`."""
    if not folder.has_weights(version.number):
        raise InputError(f"Version {version.number} has been pruned. Use one that is kept.")
    tensors = folder.tensors(f"versions/{version.number}/weights.safetensors")
    names = version.encoder.target.classes
    classes = None if names is None else len(names)
    # Size the model by this version's encoder, whose categories may have grown.
    config = config.completed(Task(classes), version.encoder)
    model = build_model(config.model, classes or 1)
    like = jax.eval_shape(model.init, jax.random.key(0), _example(x))
    if build_method(config.method).predict:
        like = _served_like(config, names, like, x)
    mean, scale = tensors.pop("target_scaling").tolist()
    past, band = _past(tensors), under("band/", tensors)
    weights = {name: x for name, x in tensors.items() if not name.startswith(("past/", "band/"))}
    band_now = Band(**{name: x[()] for name, x in band.items()}) if band else None
    return Network(config, classes, filled(like, weights), (mean, scale), past, band_now)


def load_past(folder: StateFolder, version: Version) -> Facts | None:
    return _past(folder.tensors(f"versions/{version.number}/weights.safetensors"))


def _past(tensors: Arrays) -> Facts | None:
    return Facts(**past) if (past := under("past/", tensors)) else None


def _served_like(config: Config, classes: Any, weights: Weights, x: HostRows) -> Weights:
    """The shapes of the weights together with the state that a method's own `predict` reads."""
    task, row, none = (
        Task(classes and len(classes), in_logs=config.in_logs),
        np.arange(1),
        np.arange(0),
    )
    stream = assemble(_example(x), np.zeros(1), Split([row, row], [none, none], none, none), task)
    trainer = traced_config(config, classes).build(task).trainer

    def served(frozen: PyTree, stream: Any, weights: Weights) -> Weights:
        own = dataclasses.replace(trainer, model=build_model(config.model, task.outputs, frozen))
        return own.serve(own.init(stream, weights))

    return jax.eval_shape(served, frozen_shapes(config.model, x), stream, weights)


def store_backbone(folder: StateFolder, model: Choice, x: HostRows) -> None:
    """Store a frozen backbone's weights once, since every version shares them."""
    weights = build_whole_model(model, 1).start(jax.random.key(0), x[np.arange(1)])
    folder.add_tensors(BACKBONE, by_name(weights))


def trained_inputs(folder: StateFolder, config: Config, x: HostRows) -> Iterator[np.ndarray]:
    """What the model's trained part receives, in chunks: `x`, or a frozen backbone's output."""
    if config.model.get("freeze"):
        return load_backbone(folder, config, x)(x)
    return (x[ids] for ids in _chunks(x.shape[0], SCORING_BATCHES * config.batch_size))


def load_backbone(
    folder: StateFolder, config: Config, x: HostRows
) -> Callable[[HostRows], Iterator[np.ndarray]]:
    """A function from rows like `x` to their features, in chunks."""
    use_program_cache()
    like = jax.eval_shape(build_whole_model(config.model, 1).init, jax.random.key(0), _example(x))
    weights = jax.device_put(filled(like, folder.tensors(BACKBONE)))
    features = functools.partial(_features, config.model, weights)
    return functools.partial(_in_batches, features, size=SCORING_BATCHES * config.batch_size // 2)


def _example(x: HostRows) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype)


def _chunks(rows: int, size: int) -> Iterator[np.ndarray]:
    return (np.arange(start, min(start + size, rows)) for start in range(0, rows, size))


def _in_batches(function: PyTree, x: HostRows, size: int) -> Iterator[np.ndarray]:
    """Apply `function` to `x` in batches padded to one size, so that it compiles only once."""
    size = min(size, _MOST_ROWS)
    # A table's batches are small, so several are encoded and started before any is waited for.
    together = max(_BLOCK_NUMBERS // (size * math.prod(x.shape[1:])), 1)
    for ids in _chunks(x.shape[0], size * together):
        block = np.zeros((ceil_div(len(ids), size), size, *x.shape[1:]), x.dtype)
        block.reshape(-1, *x.shape[1:])[: len(ids)] = x[ids]
        masks = (np.arange(len(block) * size) < len(ids)).reshape(-1, size)
        yield np.concatenate([*map(function, block, masks)])[: len(ids)]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply(
    tree: Any, task: Task, leaves: list[Any], frozen: PyTree, x: jax.Array, mask: jax.Array
) -> jax.Array:
    choice, own_rule, weights = jax.tree.unflatten(tree, leaves)
    model = build_model(choice, task.outputs, frozen)
    model = build_method(own_rule).predictor(model, task) if own_rule else model
    return model.apply(weights, x, mask, None)[0].astype(jnp.float32)


@jax.jit
def _features(model: Choice, weights: Weights, x: jax.Array, mask: jax.Array) -> jax.Array:
    features = build_whole_model(model, 1).features
    assert features
    return features(weights, x).astype(jnp.float32)
