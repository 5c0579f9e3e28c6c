"""What a compiled program needs of a config, as a pytree whose leaves are the traced numbers."""

import dataclasses
import functools
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, TypeAlias

import jax

from ocljax.config.choices import Choice, Entry
from ocljax.config.methods import METHODS, build_method
from ocljax.config.models import build_model
from ocljax.config.optimizers import build_optimizer
from ocljax.config.protocols import SUPPLIED
from ocljax.config.schema import Config
from ocljax.core.losses import weights_by_number
from ocljax.core.task import Task
from ocljax.protocols.initial import initial_training
from ocljax.protocols.pds.oracle import iid_offline
from ocljax.protocols.protocol import Protocol
from ocljax.protocols.realtime.protocol import realtime

Classes: TypeAlias = tuple[str, ...] | None

_INITIAL = Choice("initial", Entry(initial_training), {})
_PACED, _ORACLE = Entry(realtime, SUPPLIED), Entry(iid_offline)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TracedConfig:
    """The compiled part of a config. Configs with the same tree structure share their programs."""

    model: Choice
    method: Choice
    optimizer: Choice
    protocol: Choice
    loss: Choice | None
    batch_size: int = field(metadata={"static": True})
    class_weight: str | tuple[float, ...] | None = field(metadata={"static": True})
    keeps_outputs: bool = field(default=False, metadata={"static": True})
    seed: int = 0

    def build(self, task: Task) -> Protocol:
        optimizer, schedule = build_optimizer(self.optimizer)
        method = build_method(self.method)
        method = self.model.entry.recipe.serving(self.model, method)
        parts = (build_model(self.model, task.outputs), method, optimizer)
        protocol = self.protocol.build(*parts, batch_size=self.batch_size, schedule=schedule)
        is_rule = not isinstance(self.class_weight, tuple)
        by_number = tuple((str(n), weight) for n, weight in enumerate(self.class_weight or ()))
        trainer = dataclasses.replace(
            protocol.trainer,
            diagnostics=() if self.has_user_code else self.method.entry.diagnostics,
            loss=self.loss and self.loss.build(),
            class_weight=self.class_weight if is_rule else by_number,
            keeps_outputs=self.keeps_outputs,
        )
        return dataclasses.replace(protocol, trainer=trainer)

    @property
    def choices(self) -> list[Choice]:
        return [c for c in (self.model, self.method, self.optimizer, self.protocol, self.loss) if c]

    @property
    def has_user_code(self) -> bool:
        return any(choice.user_code() for choice in self.choices)

    @property
    def structure(self) -> tuple[Any, ...]:
        static = (self.batch_size, self.class_weight, self.keeps_outputs)
        return *(choice.structure for choice in self.choices), *static


def initial_config(config: Config, classes: Classes, protocol: Choice = _INITIAL) -> TracedConfig:
    """The traced config for plain supervised training by the config's `initial` recipe."""
    recipe, weights = config.initial, weights_by_number(config.class_weight, classes)
    method = Choice("nbo", METHODS["nbo"], {"epochs": recipe.epochs})
    choices = (config.model, method, recipe.optimizer, protocol, config.loss)
    return TracedConfig(*choices, recipe.batch_size, weights)


def traced_config(
    config: Config, classes: Classes, complexity: Fraction = Fraction(1)
) -> TracedConfig:
    """The traced config of a run. In real time, `complexity` replaces the config's own value."""
    method, protocol = config.method, config.protocol
    needed = "predictions" in config.save or (config.metric and config.metric.needs_probabilities)
    keeps_outputs = bool(needed and classes)
    if config.is_oracle:
        oracle = Choice(method.name, _ORACLE, {**method.values, "alpha": protocol["alpha"]})
        return dataclasses.replace(
            initial_config(config, classes, oracle), keeps_outputs=keeps_outputs
        )
    if "complexity" in protocol.values:
        values = {key: value for key, value in protocol.values.items() if key in _PACED.settings}
        protocol = _paced(protocol.name, **values | {"complexity": complexity})
    choices = (config.model, method, config.optimizer, protocol, config.loss)
    weights = weights_by_number(config.class_weight, classes)
    return TracedConfig(*choices, config.batch_size, weights, keeps_outputs, config.seed)


@functools.lru_cache(maxsize=256, typed=True)
def _paced(name: str, /, **values: Any) -> Choice:
    return Choice(name, _PACED, values)
