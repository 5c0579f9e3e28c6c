"""Any Flax NNX module as a model."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from ocljax.core.model import Model, Weights, adapted, features_are_wanted, guess_features
from ocljax.core.rows import PyTree
from ocljax.models.linen import accepted_options, modes


def from_nnx(build: Callable[[nnx.Rngs], nnx.Module]) -> Model:
    """Adapt a module whose `__call__` takes a batch, and optionally a flag for its mode and `mask`.

    The module is put in `train()` or `eval()` mode for each call, and is given the flags that
    `from_linen` knows, as arguments or attributes. Variables other than parameters,
    such as batch statistics, become the weights' `stats`. Its random streams are seeded from the
    step's key, so they are no part of the weights. A module with batch norm should pass `mask` on
    to it, or padding reaches its statistics.

    >>> model = from_nnx(lambda rngs: nnx.Linear(3, 2, rngs=rngs))
    >>> model.start(jax.random.key(0), jax.numpy.zeros((1, 3))).params["kernel"].shape
    (3, 2)

    Args:
        build: Makes the module from `nnx.Rngs`.
    """

    @functools.cache
    def outline() -> tuple[nnx.GraphDef, nnx.State, nnx.State, nnx.State, nnx.State]:
        return jax.eval_shape(lambda: _split(build(nnx.Rngs(0))))

    def init(key: jax.Array, x: PyTree) -> Weights:
        _, params, _, _, stats = _split(build(nnx.Rngs(key)))
        return Weights(nnx.to_pure_dict(params), nnx.to_pure_dict(stats))

    def apply(
        weights: Weights, x: PyTree, mask: jax.Array, key: jax.Array | None
    ) -> tuple[jax.Array, PyTree]:
        graph, params, keys, counts, stats = outline()
        module = nnx.merge(
            graph,
            _filled(params, weights.params),
            _reseeded(keys, jax.random.key(0) if key is None else key),
            jax.tree.map(jax.numpy.zeros_like, counts),
            _filled(stats, weights.stats),
        )
        train = key is not None
        (module.train if train else module.eval)(**{n: modes(train)[n] for n in _flags(module)})
        for _, layer in nnx.iter_graph(module) if features_are_wanted() else ():
            if isinstance(layer, nnx.Linear | nnx.LinearGeneral):
                # Changing the class is safe, since the module is this call's own copy.
                object.__setattr__(layer, "__class__", _watched(type(layer)))
        outputs = module(x, **accepted_options(module, **modes(train), mask=mask))
        return outputs, nnx.to_pure_dict(_split(module)[-1]) if train else weights.stats

    def mode_flags() -> set[str]:
        module = nnx.merge(*outline())
        return _flags(module) | accepted_options(module, **modes(True)).keys()

    return adapted(init, apply, mode_flags)


def _flags(module: nnx.Module) -> set[str]:
    """The names of the module's mode flags that NNX's `train()` and `eval()` do not set."""
    layers = [layer for _, layer in nnx.iter_graph(module) if isinstance(layer, nnx.Module)]
    names = ("training", "is_training")
    return {name for name in names for layer in layers if isinstance(vars(layer).get(name), bool)}


@functools.cache
def _watched(layer: Any) -> type:
    class Watched(layer):
        def __call__(self, inputs: jax.Array, *args: Any, **kwargs: Any) -> Any:
            guess_features(inputs)
            return super().__call__(inputs, *args, **kwargs)

    return Watched


def _split(module: nnx.Module) -> tuple:
    return nnx.split(module, nnx.Param, nnx.RngKey, nnx.RngCount, ...)


def _filled(outline: nnx.State, values: PyTree) -> nnx.State:
    return jax.tree.unflatten(jax.tree.structure(outline), jax.tree.leaves(values))


def _reseeded(streams: nnx.State, key: jax.Array) -> nnx.State:
    keys = [
        jax.random.split(jax.random.fold_in(key, number), stream.shape)
        for number, stream in enumerate(jax.tree.leaves(streams))
    ]
    return _filled(streams, keys)
