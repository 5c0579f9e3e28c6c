"""A validated config, with every default filled in."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from ocljax.config.choices import Choice, Entry, choose, plain
from ocljax.config.losses import read_loss
from ocljax.config.methods import MethodEntry
from ocljax.config.metrics import metric_for, read_metric, written
from ocljax.config.models import recipe_for
from ocljax.config.recipes import Recipe
from ocljax.config.scenario import for_method, in_scenario
from ocljax.config.sections import SECTIONS
from ocljax.core.errors import InputError, unknown
from ocljax.core.losses import ClassWeights, read_class_weight
from ocljax.core.method import Method
from ocljax.core.metrics import Metric
from ocljax.core.settings import Epochs, Seed, Setting, Size
from ocljax.core.task import Task

SWEEP_KEYS = ("grid", "runs", "samples", "select_on", "search")


@dataclass(frozen=True)
class Compute:
    """How a run is carried out. None of it changes which rows are seen.

    Attributes:
        devices: How many devices to use. By default all, except that one run on a table takes one.
        map: How the runs of a grid share a program on one device.
        streaming: Whether to leave the inputs on the host. By default, when they do not fit.
        memory_gb: The memory of one device, in place of what it reports.
        checkpoint_seconds: The time between checkpoints.
        chunk_steps: The steps between returns to the host. By default it adapts.
    """

    devices: Size | None = None
    map: Literal["auto", "vmap", "map"] = "auto"
    streaming: bool | None = None
    memory_gb: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    checkpoint_seconds: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 60.0
    chunk_steps: Size | None = None


@dataclass(frozen=True)
class Initial:
    """The initial model's recipe."""

    epochs: int
    batch_size: int
    optimizer: Choice


@dataclass(frozen=True)
class Config:
    data: Choice
    protocol: Choice
    model: Choice
    initial: Initial
    method: Choice
    optimizer: Choice
    batch_size: int
    seed: int
    metric: Metric | None
    compute: Compute
    loss: Choice | None = None
    class_weight: ClassWeights = None
    interval: float | None = None
    save: tuple[str, ...] = ()
    slices: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    names_model: bool = True

    @property
    def delay_column(self) -> str | None:
        delay = self.protocol.get("label_delay")
        return delay if isinstance(delay, str) else None

    @property
    def in_logs(self) -> bool:
        """Whether the model outputs the logarithm of its prediction."""
        return self.loss is not None and self.loss.name == "poisson"

    @property
    def is_oracle(self) -> bool:
        return self.method.entry.is_oracle

    @property
    def identity(self) -> tuple[Any, ...]:
        """A hashable key that is equal for configs with the same values."""
        parts = [*(getattr(self, key) for key in KEYS), *vars(self.initial).values()]
        own = (part for part in parts if not isinstance(part, Initial))
        return tuple((p.text, p.structure) if isinstance(p, Choice) else p for p in own)

    @property
    def setting(self) -> tuple[Any, ...]:
        """Like `identity`, but ignoring `seed`, `compute`, `save` and `slices`."""
        return dataclasses.replace(self, seed=0, compute=Compute(), save=(), slices=()).identity

    def completed(self, task: Task, encoder: Any) -> "Config":
        """A copy with the data-dependent defaults filled in. Calling it again changes nothing."""
        metric = str(metric_for(self.metric, task))
        model, defaults = self.model.entry.recipe.from_data(self.model, metric, task, encoder)
        unset = {key: value for key, value in defaults.items() if not getattr(self, key)}
        return dataclasses.replace(self, model=model, **unset)

    def to_dict(self) -> dict[str, Any]:
        """The config as it would be written in a file."""
        sections = {key: getattr(self, key) for key in KEYS}
        sections |= {"initial": vars(self.initial), "compute": vars(self.compute), "data": None}
        sections["metric"] = written(self.metric)
        if isinstance(self.class_weight, tuple):
            sections["class_weight"] = dict(self.class_weight)
        sections = {key: value for key, value in sections.items() if value or key not in _OPTIONAL}
        return plain(sections) | {"data": self.data.to_dict("source")}


KEYS = tuple(f.name for f in dataclasses.fields(Config) if f.name not in ("notes", "names_model"))
_OPTIONAL = ("loss", "class_weight", "interval", "save", "slices")
_SAVE = Setting("save", tuple[Literal["predictions", "weights"], ...], ())
_INTERVAL = Setting("interval", Annotated[float, Field(gt=0, lt=1)] | None, None)
_SLICES = Setting("slices", tuple[str, ...], ())
_COMPUTE = Entry(Compute)
_EPOCHS, _SIZE, _SEED = (Setting("", kind, None) for kind in (Epochs, Size, Seed))


def validate(raw: Mapping[str, Any], seen: dict[Any, Any] | None = None) -> Config:
    """Check every key and value, before any data is read.

    Args:
        seen: A cache of validated sections, to share between the configs of a grid.
    """
    seen = {} if seen is None else seen

    def once(check: Callable[..., Any], *arguments: Any) -> Any:
        if (key := (check, _frozen(arguments))) not in seen:
            # Hold a reference, so that Python cannot reuse these objects' `id()`.
            seen[key] = check(*arguments), arguments
        return seen[key][0]

    _check_keys("", raw, (*KEYS, *SWEEP_KEYS, "live"))
    if not raw.get("data"):
        raise InputError("The config has no data section. Add one, such as data: {source: bike}.")
    raw = in_scenario(raw)
    protocol = once(_choice, "protocol", raw.get("protocol"), {"name": "pds"})
    model = once(_choice, "model", raw.get("model"), {"name": "mlp"})
    usual = model.entry.recipe.method(protocol)
    method, notes = once(_method, "method", raw.get("method"), protocol, usual)
    if method.entry.resolver and model.entry.recipe.encoding(model):
        # An estimator gets the plain columns, and none of the network's defaults.
        model = once(_choice, "model", None, {"name": "mlp"})
    recipe = recipe_for(model)
    initial = once(_initial, raw.get("initial"), recipe)
    optimizer = dict(recipe.stream_optimizer(protocol))
    return Config(
        data=(data := once(_data, raw["data"])),
        protocol=once(for_method, protocol, method, data),
        model=model,
        initial=initial,
        method=method,
        optimizer=once(_choice, "optimizer", raw.get("optimizer"), optimizer),
        batch_size=_SIZE.validate(raw.get("batch_size", recipe.batch_size), "batch_size"),
        seed=_SEED.validate(raw.get("seed", 0), "seed"),
        metric=once(read_metric, raw.get("metric")),
        loss=once(read_loss, raw.get("loss")),
        class_weight=once(read_class_weight, raw.get("class_weight")),
        interval=_INTERVAL.validate(raw.get("interval"), "interval"),
        save=once(_names, _SAVE, raw.get("save")),
        slices=once(_names, _SLICES, raw.get("slices")),
        compute=once(_compute, raw.get("compute")),
        notes=notes,
        names_model=raw.get("model") is not None or bool(method.entry.resolver),
    )


def _frozen(value: Any) -> Any:
    """A hashable key that compares plain values by equality, and other objects by identity."""
    kind = type(value)
    if kind is dict:
        return kind, *((key, _frozen(item)) for key, item in value.items())
    if kind in (list, tuple):
        return kind, *map(_frozen, value)
    return (kind, value) if kind in (str, int, float, bool) else id(value)


def _initial(raw: Any, recipe: Recipe) -> Initial:
    given = _mapping("initial", raw)
    _check_keys("initial.", given, ("epochs", "batch_size", "optimizer"))
    return Initial(
        _EPOCHS.validate(given.get("epochs", recipe.epochs), "initial.epochs"),
        _SIZE.validate(given.get("batch_size", recipe.batch_size), "initial.batch_size"),
        _choice("initial.optimizer", given.get("optimizer"), recipe.optimizer),
    )


def _names(setting: Setting, raw: Any) -> tuple[str, ...]:
    listed = [] if raw is None else [raw] if isinstance(raw, str) else raw
    return tuple(dict.fromkeys(setting.validate(listed, setting.name)))


def _compute(raw: Any) -> Compute:
    return choose("compute", "compute", _COMPUTE, _mapping("compute", raw)).build()


def _check_keys(prefix: str, section: Mapping[str, Any], known: tuple[str, ...]) -> None:
    for key in section:
        if key not in known:
            raise unknown("config key", f"{prefix}{key}", (prefix + name for name in known))


def _mapping(key: str, raw: Any) -> Mapping[str, Any]:
    if raw is not None and not isinstance(raw, Mapping):
        raise InputError(f"{key} is {raw!r}, but it should be a mapping of settings.")
    return raw or {}


def _choice(key: str, raw: Any, default: Mapping[str, Any]) -> Choice:
    """Validate the section `key`. The settings in `default` apply unless it names another entry."""
    section = SECTIONS[key]
    given = section.expand(key, raw)
    if given.get(section.name_key, default[section.name_key]) == default[section.name_key]:
        given = {**default, **given}
    name, entry = section.find(given.pop(section.name_key))
    return choose(key, name, entry, given)


def _data(raw: Any) -> Choice:
    given = SECTIONS["data"].expand("data", raw)
    if isinstance(given.get("path"), str | Path) and "://" not in str(given["path"]):
        given["path"] = str(Path(given["path"]).expanduser().absolute())
    return _choice("data", given, {"source": "table"})


def _method(
    key: str, raw: Any, protocol: Choice, default: Mapping[str, Any]
) -> tuple[Choice, tuple[str, ...]]:
    """Validate a method, dropping the settings of the other protocol with a note on any given."""
    section = SECTIONS["method"]
    given = section.expand(key, raw)
    if given.get("name", default["name"]) == default["name"]:
        given = {**default, **given}
    name, entry = section.find(given.pop("name"))
    assert isinstance(entry, MethodEntry)
    settings, notes = entry.settings, list[str]()
    for setting in settings.values():
        if setting.annotation is Method:
            base = given.get(setting.name)
            given[setting.name], inner = _method(f"{key}.{setting.name}", base, protocol, default)
            notes += inner
            if given[setting.name].entry.is_oracle:
                raise InputError(f"{key}.{setting.name} is an oracle, which has no update to wrap.")
        elif setting.name in given and not setting.applies_under(protocol.name):
            notes.append(
                f"{key}.{setting.name} has no meaning under {protocol.name}, and is ignored."
            )
    choice = choose(key, name, entry, {**entry.defaults.get(protocol.name, {}), **given})
    values = {n: v for n, v in choice.values.items() if settings[n].applies_under(protocol.name)}
    return Choice(name, entry, values), tuple(notes)
