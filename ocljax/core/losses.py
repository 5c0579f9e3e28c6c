"""The losses that have names, and class weights. A loss takes each row's output and its target."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
import optax
from jax.scipy.special import xlogy
from pydantic import Field

from ocljax.core.errors import InputError, unknown
from ocljax.core.settings import Positive, Setting, checked, settings_of
from ocljax.core.task import Loss, Task, bounded_exp

ClassWeights: TypeAlias = str | tuple[tuple[str, float], ...] | None
"""`balanced`, `none`, or pairs of a class's name and its weight."""


def squared() -> Loss:
    """(f − y)², the default for a regression."""
    return lambda outputs, y: (outputs - y) ** 2


def absolute() -> Loss:
    """|f − y|."""
    return lambda outputs, y: abs(outputs - y)


def huber(delta: Positive = 1.0) -> Loss:
    """Squared up to an error of δ standard deviations of the target, and absolute beyond."""
    return lambda outputs, y: optax.huber_loss(outputs, y, delta=delta)


def poisson() -> Loss:
    """Half the Poisson deviance, for counts. The model's output is then the log of the mean."""
    return lambda outputs, y: bounded_exp(outputs) - y * outputs + xlogy(y, y) - y


def check_counts(y: np.ndarray) -> None:
    if (negative := y[y < 0]).size:
        raise InputError(
            f"The poisson loss needs targets from 0, and {negative.size:,} are negative, such as "
            f"{negative[0]:g}. Correct them, or choose another loss."
        )


def cross_entropy() -> None:
    """Softmax cross-entropy, the default for a classification."""


LOSSES: dict[str, tuple[Any, str]] = {
    **{loss.__name__: (loss, "regression") for loss in (squared, absolute, huber, poisson)},
    "cross_entropy": (cross_entropy, "classification"),
}
"""Each named loss's factory, and the task that it is for."""

_Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_CLASS_WEIGHT = Setting(
    "class_weight", Literal["balanced", "none"] | dict[str, _Weight] | None, None
)


def is_poisson(given: Loss | str | Mapping[str, Any] | None) -> bool:
    return (given.get("name") if isinstance(given, Mapping) else given) == "poisson"


def loss_for(task: Task, given: Loss | str | Mapping[str, Any] | None) -> Loss | None:
    """Resolve a function, a name, or a mapping of `name` and settings to a loss (None: default)."""
    if callable(given) or (given is None and not task.in_logs):
        return given
    given = given or "poisson"
    settings = dict(given) if isinstance(given, Mapping) else {"name": given}
    if (name := str(settings.pop("name", None))) not in LOSSES:
        raise unknown("loss", name, LOSSES)
    factory, suited = LOSSES[name]
    if (suited == "regression") != task.is_regression:
        raise InputError(f"The loss {name} is for a {suited}, and this stream is not one.")
    if (name == "poisson") != task.in_logs:
        raise InputError(
            "The poisson loss and its stream go together, as the targets are scaled for it. Make "
            "the stream with load_stream, from a config that has the same loss."
        )
    for wrong in settings.keys() - settings_of(factory).keys():
        raise unknown(f"setting of {name}", wrong, settings_of(factory))
    return checked(factory)(**settings)


def read_class_weight(raw: Any) -> ClassWeights:
    named = {str(name): weight for name, weight in raw.items()} if isinstance(raw, Mapping) else raw
    valid = _CLASS_WEIGHT.validate(named, "class_weight")
    return tuple(sorted(valid.items())) if isinstance(valid, dict) else valid


def weights_by_number(class_weight: ClassWeights, classes: Sequence[str] | None) -> Any:
    """A weight for each class in order, 1 if not given. `balanced` and None pass through."""
    if class_weight == "none":
        return None
    if class_weight is not None and classes is None:
        raise InputError("class_weight needs classes, and this is a regression. Remove it.")
    if not isinstance(class_weight, tuple) or classes is None:
        return class_weight
    for name in (name for name, _ in class_weight if name not in classes):
        raise unknown("class in class_weight", name, classes)
    return tuple(dict(class_weight).get(name, 1.0) for name in classes)
