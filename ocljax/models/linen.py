"""Any Flax Linen module as a model."""

import contextlib
import dataclasses
import inspect
from typing import Any

import flax.linen as nn
import jax

from ocljax.core.model import Model, Weights, adapted, features_are_wanted, guess_features
from ocljax.core.rows import PyTree

_IN_TRAINING = dict.fromkeys(("train", "training", "is_training"), True)
_IN_TRAINING |= dict.fromkeys(("deterministic", "use_running_average"), False)


def modes(train: bool) -> dict[str, bool]:
    """The usual names of a module's train/eval flag, each with its value in this mode."""
    return {name: value == train for name, value in _IN_TRAINING.items()}


def accepted_options(module: Any, **offered: Any) -> dict[str, Any]:
    """Those of the `offered` arguments that the module's `__call__` names."""
    accepted = inspect.signature(module.__call__).parameters
    return {name: value for name, value in offered.items() if name in accepted}


def from_linen(module: nn.Module) -> Model:
    """Adapt a module whose `__call__` takes a batch, and optionally a flag for its mode and `mask`.

    The flag may be an argument or a field, named `train`, `training`, `is_training`,
    `deterministic` or `use_running_average`.
    Collections other than `params`, such as `batch_stats`, become the weights' `stats`. Dropout
    draws from the `dropout` stream. A module with batch norm should pass `mask` on to it, or
    padding reaches its statistics.

    >>> import flax.linen as nn, jax, numpy as np
    >>> from_linen(nn.Dense(2)).start(jax.random.key(0), np.ones((1, 3))).params["kernel"].shape
    (3, 2)

    Args:
        module: A Flax Linen module.
    """
    arguments = accepted_options(module, **modes(True)).keys()
    fields = modes(True).keys() & {field.name for field in dataclasses.fields(module)}

    def in_mode(train: bool, mask: jax.Array) -> tuple[nn.Module, dict[str, Any]]:
        # Flax refuses a flag that is given both as a field and as an argument.
        own: Any = {name: None if name in arguments else modes(train)[name] for name in fields}
        return module.clone(**own), accepted_options(module, **modes(train), mask=mask)

    def init(key: jax.Array, x: PyTree) -> Weights:
        mask = jax.numpy.ones(len(jax.tree.leaves(x)[0]), bool)
        network, options = in_mode(False, mask)
        variables = dict(network.init(key, x, **options))
        return Weights(variables.pop("params"), variables)

    def apply(
        weights: Weights, x: PyTree, mask: jax.Array, key: jax.Array | None
    ) -> tuple[jax.Array, PyTree]:
        network, options = in_mode(train := key is not None, mask)
        with nn.intercept_methods(_watch) if features_are_wanted() else contextlib.nullcontext():
            outputs, stats = network.apply(
                {"params": weights.params, **weights.stats},
                x,
                rngs=None if key is None else {"dropout": key},
                mutable=list(weights.stats) if train else [],
                **options,
            )
        return outputs, dict(stats) if train else weights.stats

    return adapted(init, apply, lambda: arguments | fields)


def _watch(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
    if isinstance(context.module, nn.Dense | nn.DenseGeneral) and context.method_name == "__call__":
        guess_features(args[0] if args else kwargs["inputs"])
    return call(*args, **kwargs)
