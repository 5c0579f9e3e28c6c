"""A config joined to its data, and checked against it before anything is compiled."""

import contextlib
import dataclasses
import functools
import json
import logging
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, ClassVar

import jax

from ocljax.config.choices import Choice, plain
from ocljax.config.loading import ConfigSource, read_config
from ocljax.config.methods import build_method, notation, published_complexity, refusal
from ocljax.config.models import commit_of, weights_identity
from ocljax.config.overrides import override
from ocljax.config.positive import metric_on
from ocljax.config.protocols import PROTOCOLS
from ocljax.config.recipes import TRY_TABULAR
from ocljax.config.schema import SWEEP_KEYS, Config, validate
from ocljax.config.traced import TracedConfig, initial_config, traced_config
from ocljax.core.debugging import is_eager
from ocljax.core.errors import InputError
from ocljax.data import limits
from ocljax.protocols.protocol import Protocol
from ocljax.protocols.recorder import Scoring
from ocljax.runner.data import DataCache, RunData
from ocljax.runner.functions import FunctionCache, RunFunctions
from ocljax.runner.revealing import Views
from ocljax.storage.arrays import under
from ocljax.storage.cache import fingerprint_of
from ocljax.storage.program_cache import numeric_settings

_log = logging.getLogger("ocljax")


@dataclass(frozen=True, eq=False)
class RunSpec:
    """One run, or one initial model's training, ready to start. Its config is fully resolved."""

    config: Config
    data: RunData
    traced: TracedConfig
    cache: FunctionCache
    is_initial: bool = False
    shares_rows: bool = False  # See `sharing_rows`.
    stored_id: str | None = None  # Its id in an output folder from an earlier version.
    has_program: ClassVar[bool] = True

    @functools.cached_property
    def functions(self) -> RunFunctions:
        return self.cache.get(self.traced, self.data)

    @functools.cached_property
    def rows_key(self) -> tuple[str, str, int]:
        """Equal for runs of one program that plan the same rows."""
        return build_method(self.traced.method).demand, self.traced.protocol.text, self.config.seed

    def train_on_host(self, watcher: Any) -> Any:
        """Train a run that has no compiled program, such as an estimator's."""
        raise NotImplementedError

    @property
    def protocol(self) -> Protocol:
        return self.traced.build(self.data.host.task)

    @functools.cached_property
    def initial(self) -> "RunSpec":
        """The spec for training the initial model that this run starts from."""
        traced = initial_config(self.config, self.data.dataset.classes)
        return RunSpec(self.config, self.data, traced, self.cache, is_initial=True)

    @property
    def starts_trained(self) -> bool:
        return not (self.is_initial or self.config.is_oracle) and self.data.host.extent.initial > 0

    @property
    def by_names(self) -> dict[str, Any]:
        """The settings that identify the run, with a user's code identified by its source file.

        A file may move, so its content stands for its path. Defaults are left out, so that a
        setting added in a later version does not orphan what was stored before it.
        """
        config = self.config
        data = {key: value for key, value in config.data.changes.items() if key != "labels"}
        parts = (config.data, config.model, config.method)
        return {
            "data": data | {"path": None, "content": self.data.content},
            "protocol": config.protocol.changes,
            "model": config.model.changes,
            "initial": self._initial_recipe,
            "method": config.method.changes,
            "optimizer": config.optimizer.changes,
            "batch_size": config.batch_size,
            "seed": config.seed,
            "metric": str(config.metric),
            "code": [code for part in parts for code in part.user_code()],
            **self._objective,
            "python": self.python_content,
            "revision": self._revision,
            "jax": numeric_settings(),
            **({"interval": config.interval} if config.interval else {}),
        } | ({"slowness": str(self.slowness)} if self._pays_for_observing else {})

    @property
    def _pays_for_observing(self) -> bool:
        """Whether the run's complexity is measured, and includes the method's `observe`.

        Version 0.1 left `observe` out of the measurement, so these runs need new ids.
        """
        asked = self.config.protocol.get("complexity")
        is_measured = asked == "measured" or (
            asked == "published" and not published_complexity(self.config.method)
        )
        return is_measured and bool(self.functions.method.observe)

    @property
    def _revision(self) -> str | None:
        # Without its weights a run cannot start, but can still be checked and costed.
        with contextlib.suppress(InputError):
            return commit_of(self.config.model)
        return None

    @property
    def description(self) -> dict[str, Any]:
        """What the run's id hashes: `by_names`, with a user's code and weights by `content`."""
        return self.by_names | ({"code": [self.content]} if self.content else {})

    @property
    def content(self) -> str:
        """A fingerprint of the user's own code and weights, if there are any."""
        traced, python = self.traced_content, self.python_content
        return fingerprint_of(traced, python) if python else traced

    @property
    def python_content(self) -> str:
        """A fingerprint of the user's code that runs on the host, such as a metric."""
        return getattr(self.config.metric, "content", "")

    @functools.cached_property
    def traced_content(self) -> str:
        """A fingerprint of what the user's traced code computes, and of local weights."""
        config, initial = self.config, self.initial.traced if self.starts_trained else None
        # What is saved must not change a run's id.
        traced = [dataclasses.replace(self.traced, keeps_outputs=False), initial]
        own = [each for each in traced if each and each.has_user_code]
        parts = [self.cache.get(each, self.data).content(self.data) for each in own]
        # Add the rows that the method asks for, since its traced program does not show them.
        parts += [build_method(each.method).demand for each in own]
        # Add traced settings even at their defaults, which a user can edit or bind with
        # `functools.partial`.
        parts += [_values(choice) for each in own for choice in each.choices if choice.user_code()]
        parts += [weights_identity(config.model), getattr(config.metric, "answers", "")]
        return fingerprint_of(*parts, *config.data.user_code()) if any(parts) else ""

    @property
    def _initial_recipe(self) -> dict[str, Any]:
        return vars(self.config.initial) | {"optimizer": self.config.initial.optimizer.changes}

    @property
    def _objective(self) -> dict[str, Any]:
        loss, weights = self.config.loss, self.config.class_weight
        return ({"loss": loss.changes} if loss else {}) | (
            {"class_weight": weights} if weights else {}
        )

    @functools.cached_property
    def id(self) -> str:
        if self.is_initial:
            return self._start_id(trained=True)
        sliced = self.slices and fingerprint_of(self.unsliced_id, json.dumps(self.slices))
        return self.stored_id or sliced or self.unsliced_id

    @functools.cached_property
    def unsliced_id(self) -> str:
        return fingerprint_of(json.dumps(self.description, sort_keys=True))

    @property
    def slices(self) -> dict[str, str]:
        """A fingerprint of each column that the score is sliced by."""
        return {name: self.data.column_content(name) for name in sorted(self.config.slices)}

    @property
    def checkpoint_id(self) -> str:
        """`id` plus which predictions are kept, as a run cannot resume from one that kept less."""
        kept = "-outputs" if self.traced.keeps_outputs else "-rows" * self.keeps_rows
        return self.id + kept

    @property
    def keeps_rows(self) -> bool:
        return not self.is_initial and (
            "predictions" in self.config.save or bool(self.config.slices or self.config.interval)
        )

    @property
    def scoring(self) -> Scoring:
        config, dataset = self.config, self.data.dataset
        assert config.metric
        totals = (
            name for name in under("learning/totals/", self.functions.state) if name != "loss"
        )
        places, keeps_outputs = dataset.split.heldout_position, self.traced.keeps_outputs
        kept = (keeps_outputs, self.keeps_rows, tuple(totals))
        return Scoring(config.metric, places, *kept, bool(dataset.split.tasks), self.data.written)

    @functools.cached_property
    def start_id(self) -> str:
        """The id of the starting weights. Runs with the same id share them."""
        return self._start_id(self.starts_trained)

    def _start_id(self, trained: bool) -> str:
        model, recipe = self.config.model, trained and self._initial_recipe | self._objective
        named = json.dumps([model.changes, recipe, self.config.seed], sort_keys=True)
        code = [self.functions.model.content, _values(model)] if model.user_code() else []
        if trained and (initial := self if self.is_initial else self.initial).traced.has_user_code:
            code += [initial.functions.content(self.data), _values(initial.traced.optimizer)]
        rows = self.data.identity + self.data.dataset.content
        return fingerprint_of(rows, named, *code, weights_identity(model))

    @property
    def name(self) -> str:
        method = self.config.method
        if self.is_initial:
            return "initial model"
        if self.config.protocol.entry.by_period:
            return notation(method)
        if method.name == "er" and method["steps"] > 1:
            return "ER++" if self.slowness == 1 else "ER--"
        return method.entry.label

    @property
    def slowness(self) -> Fraction | None:
        """Under a protocol that skips batches, how many arrive while one is trained on."""
        protocol = self.traced.protocol
        if "complexity" not in protocol.values:
            return None
        return max(protocol["complexity"] * protocol["speed"], Fraction(1))


class Resolver:
    """Makes the specs of one job, which share loaded data and traced functions."""

    def __init__(self) -> None:
        self._data, self._cache = DataCache(), FunctionCache()
        self._accepted: set[Any] = set()
        self._sections: dict[Any, Any] = {}
        self._views = Views()

    def data(self, config: Config) -> RunData:
        return self._data.get(config)

    def spec(self, config: Config, data: RunData | None = None) -> RunSpec:
        if resolve := config.method.entry.resolver:
            return pkgutil.resolve_name(resolve)(self, config, data)
        if (pair := (config.method.structure, config.protocol.structure)) not in self._accepted:
            _check_method_suits(config)
            self._accepted.add(pair)
        data = data or self.data(config)
        _check_batch_sizes(config, len(data.dataset.y))
        key = (data, config.data.text, config.protocol.text, config.metric, config.slices)
        if key not in self._sections:
            self._sections[key] = _resolved_sections(config, data)
        sections, guessed = self._sections[key]
        config = dataclasses.replace(config, **sections)
        config = config.completed(data.dataset.task, data.dataset.encoder)
        if notes := guessed + _notes(config, data):
            config = dataclasses.replace(config, notes=tuple(dict.fromkeys(config.notes + notes)))
        data = self._views.of(config, data)
        if history := data.dataset.history:
            config = dataclasses.replace(config, model=config.model.but(**history.layout))
        traced = traced_config(config, data.dataset.classes, self._complexity(config, data))
        spec = RunSpec(config, data, traced, self._cache)
        spec.functions.state  # noqa: B018  Tracing lets a method refuse the task.
        return spec

    def _complexity(self, config: Config, data: RunData) -> Fraction:
        asked = config.protocol.values.get("complexity", Fraction(1))
        if isinstance(asked, Fraction):
            return asked
        published = published_complexity(config.method) if asked == "published" else None
        if published:
            return published
        try:
            return self._cache.get(
                traced_config(config, data.dataset.classes), data
            ).cost.complexity
        except jax.errors.JAXTypeError:
            if not is_eager():
                raise
        _log.warning(
            "%s cannot be traced for its complexity, so that is taken as 1.", config.method.name
        )
        return Fraction(1)


def make_spec(config: Config, data: RunData | None = None) -> RunSpec:
    """Build the spec of one run, on `data` or else on the data that the config names."""
    return Resolver().spec(config, data)


def run_spec(config: ConfigSource, overrides: Mapping[str, Any] | None = None) -> RunSpec:
    """Read and check the config and its data."""
    raw = override(read_config(config), overrides or {}, unread=(*SWEEP_KEYS, "live"))
    return make_spec(validate(raw))


def _check_method_suits(config: Config) -> None:
    if reason := refusal(config.method, config.protocol.entry, config.protocol["memory"]):
        (other,) = PROTOCOLS.keys() - {config.protocol.name}
        raise InputError(
            f"{config.method.name} cannot run under {config.protocol.name}: {reason}. Set "
            f"protocol.name={other}, or choose another method from `ocljax list`."
        )


def _check_batch_sizes(config: Config, rows: int) -> None:
    """Refuse a batch size far beyond the data's size, since padding takes memory as rows do."""
    sizes = {"batch_size": config.batch_size, "initial.batch_size": config.initial.batch_size}
    for name, size in sizes.items():
        if size > max(rows, limits.BATCH_ROWS):
            raise InputError(
                f"{name} is {size:,}, and the data has {rows:,} rows. Lower {name} to that, or "
                f"to {limits.BATCH_ROWS:,} at most."
            )


def _resolved_sections(config: Config, data: RunData) -> tuple[dict[str, Any], tuple[str, ...]]:
    """The metric, data and protocol with the values that the data decides, and notes on guesses."""
    decided, (metric, notes) = plain(data.dataset.resolved), metric_on(config, data.dataset)
    if (positive := getattr(metric, "positive", None)) is not None and data.dataset.classes:
        decided["positive"] = data.dataset.classes[positive]
    for column in config.slices:
        data.column(column)
    protocol = config.protocol.but(warmup=data.dataset.warmup)
    return {"metric": metric, "data": config.data.but(**decided), "protocol": protocol}, notes


def _notes(config: Config, data: RunData) -> tuple[str, ...]:
    """Warnings about defaults that may not suit this data."""
    dataset, notes = data.dataset, []
    if str(config.metric) == "accuracy" and (warning := data.imbalance):
        notes.append(warning)
    if dataset.encoder and dataset.inputs == "table" and not config.names_model:
        notes.append(TRY_TABULAR)
    return tuple(notes)


def _values(choice: Choice) -> str:
    """The values of a choice's traced settings, which its traced program does not contain."""
    return str(choice.leaves)
