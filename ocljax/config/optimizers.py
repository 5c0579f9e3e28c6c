"""The optimisers and schedules that a config can name."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import jax
import optax

from ocljax.config.choices import Choice, Entry
from ocljax.config.user_code import load_factory, source_fingerprint
from ocljax.core.errors import InputError, unknown
from ocljax.core.rows import PyTree
from ocljax.core.settings import BelowOne, Count, Positive, Setting, Strength, Traced
from ocljax.data.given import described
from ocljax.protocols.trainer import Schedule


def sgd(
    lr: Strength = 0.01, momentum: Traced[BelowOne] = 0.9, weight_decay: Strength = 0.0
) -> optax.GradientTransformation:
    """Gradient descent with momentum. Weight decay is added to the gradient."""
    return optax.chain(optax.add_decayed_weights(weight_decay), optax.sgd(lr, momentum))


def adam(
    lr: Strength = 1e-3,
    b1: Traced[BelowOne] = 0.9,
    b2: Traced[BelowOne] = 0.999,
    eps: Positive = 1e-8,
    weight_decay: Strength = 0.0,
) -> optax.GradientTransformation:
    """Adam. Weight decay is added to the gradient."""
    return optax.chain(optax.add_decayed_weights(weight_decay), optax.adam(lr, b1, b2, eps))


def adamw(
    lr: Strength = 1e-3,
    b1: Traced[BelowOne] = 0.9,
    b2: Traced[BelowOne] = 0.999,
    eps: Positive = 1e-8,
    weight_decay: Strength = 0.01,
) -> optax.GradientTransformation:
    """Adam with decoupled weight decay, which spares biases and norms."""

    def is_matrix(params: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: leaf.ndim > 1, params)

    return optax.adamw(lr, b1, b2, eps, weight_decay=weight_decay, mask=is_matrix)


# Each maps the share of a training phase that is done to a factor on the rate.
_SCHEDULES: dict[str, Schedule | None] = {
    "constant": None,
    "linear": optax.linear_schedule(1.0, 0.0, 1),
    "cosine": optax.cosine_decay_schedule(1.0, 1),
    # The milestones are slightly early, so that rounding cannot delay one that falls on a step.
    "multistep": optax.piecewise_constant_schedule(1.0, {0.6 - 1e-6: 0.1, 0.8 - 1e-6: 0.1}),
}

_Clip: TypeAlias = Traced[Positive | None]
_Rate: TypeAlias = Traced[Strength | None]
_COMMON = (
    Setting("clip", _Clip, None),
    Setting("schedule", Literal["constant", "linear", "cosine", "multistep"], "constant"),
    Setting("warmup", Count, 0),
)

OPTIMIZERS = {factory.__name__: Entry(factory, extra=_COMMON) for factory in (sgd, adam, adamw)}


_RATES = ("learning_rate", "lr")


def optimizer_entry(name: str) -> Entry:
    if ":" in name:
        return own_optimizer(load_factory(name))
    if name not in OPTIMIZERS:
        raise InputError(f"{unknown('optimizer', name, OPTIMIZERS)} Or name one as optax:lion.")
    return OPTIMIZERS[name]


@functools.cache
def own_optimizer(function: Callable[..., Any]) -> Entry:
    """The entry for a user's function that builds an Optax optimiser.

    Its `learning_rate` becomes the traced setting `lr`. A null setting keeps the function's
    default.
    """
    parameters = inspect.signature(function).parameters
    rate = next((name for name in _RATES if name in parameters), None)

    def factory(**settings: Any) -> Any:
        given = {rate if key == "lr" else key: v for key, v in settings.items() if v is not None}
        return function(**given)  # type: ignore[arg-type]

    def setting(parameter: inspect.Parameter) -> inspect.Parameter:
        default, kind = parameter.default, parameter.annotation
        if default is not parameter.empty and not isinstance(default, bool | int | float | str):
            default = None
        if parameter.name == rate:
            kind = _Rate
        elif not Setting("", kind, None).traced:
            kind = Any
        name = "lr" if parameter.name == rate else parameter.name
        return inspect.Parameter(name, parameter.KEYWORD_ONLY, default=default, annotation=kind)

    named = (p for p in parameters.values() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
    factory.__signature__ = inspect.Signature(list(map(setting, named)))  # type: ignore[attr-defined]
    extra = tuple(common for common in _COMMON if common.name not in parameters)
    return Entry(factory, extra=extra, code=source_fingerprint(function))


def build_optimizer(choice: Choice) -> tuple[optax.GradientTransformation, Schedule | None]:
    optimizer, common = choice.build(), {s.name: choice[s.name] for s in choice.entry.extra}
    if not isinstance(optimizer, optax.GradientTransformation):
        raise InputError(
            f"The optimizer {choice.name} returned {described(optimizer)}, but it should return an "
            "Optax transformation, such as optax.adam(learning_rate)."
        )
    if common.get("clip") is not None:
        optimizer = optax.chain(optax.clip_by_global_norm(common["clip"]), optimizer)
    if steps := common.get("warmup"):
        rising = optax.linear_schedule(1 / steps, 1, steps - 1 or 1)
        optimizer = optax.chain(optimizer, optax.scale_by_schedule(rising))
    return optimizer, _SCHEDULES[common.get("schedule", "constant")]
