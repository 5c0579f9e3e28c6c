"""The config sections that name a factory: how each finds its entry."""

import functools
import inspect
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import optax

from ocljax.config.choices import Entry
from ocljax.config.methods import METHODS, method_entry, parse_notation, user_method
from ocljax.config.models import MODELS, model_entry, user_model
from ocljax.config.optimizers import OPTIMIZERS, optimizer_entry, own_optimizer
from ocljax.config.protocols import PROTOCOLS
from ocljax.config.user_code import load_factory, name_of, source_fingerprint
from ocljax.core.errors import InputError, unknown
from ocljax.core.settings import Setting
from ocljax.data.catalogue import OBJECT_SOURCES, SOURCES
from ocljax.data.given import described, mend_for, source_name
from ocljax.data.split.tasks import with_scenario


class _Source(Entry):
    @functools.cached_property
    def factory(self) -> Callable[..., Any]:
        return with_scenario(super().factory)


_POSITIVE = (Setting("positive", bool | int | float | str | None, None),)
DATA = {name: _Source(target, extra=_POSITIVE) for name, target in SOURCES.items()}


@functools.cache
def _user_source(factory: Callable[..., Any]) -> Entry:
    extra = () if "positive" in inspect.signature(factory).parameters else _POSITIVE
    return _Source(factory, ("request",), extra, code=source_fingerprint(factory))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GivenData(Entry):
    """A frame or a stream in `data.source`. It is read anew in each job, as it may have changed."""

    name: str
    value: Any = None

    @property
    def factory(self) -> Callable[..., Any]:
        return functools.partial(_OBJECTS[self.name].factory, given=self.value)

    @property
    def settings(self) -> dict[str, Setting]:
        return _OBJECTS[self.name].settings

    def __repr__(self) -> str:
        return f"a {self.name}"


_OBJECTS = {name: _Source(target, ("given",), _POSITIVE) for name, target in OBJECT_SOURCES.items()}
_given: weakref.WeakValueDictionary[int, GivenData] = weakref.WeakValueDictionary()


def _as_source(value: Any) -> Any:
    """Wrap a frame or stream in its `GivenData` entry, and return any other value unchanged.

    An object always gets the same entry, so that a grid reads it once. The cache holds it weakly.
    """
    if (name := source_name(value)) is None:
        return value
    entry = GivenData(OBJECT_SOURCES[name], extra=_POSITIVE, code=name, name=name, value=value)
    return _given.setdefault(id(value), entry)


def _source_entry(name: str) -> Entry:
    if ":" in name:
        return _user_source(load_factory(name))
    return _OBJECTS.get(name) or _listed("data source", DATA, name)


def _listed(kind: str, entries: Mapping[str, Entry], name: str) -> Entry:
    if name not in entries:
        raise unknown(kind, name, entries)
    return entries[name]


@dataclass(frozen=True)
class Section:
    """The registered entries of a section, and how to find one by name or from a function."""

    entries: Mapping[str, Entry]
    by_name: Callable[[str], Entry]
    by_function: Callable[[Callable[..., Any]], Entry] | None = None
    name_key: str = "name"

    def expand(self, key: str, raw: Any) -> dict[str, Any]:
        """Return the section as a mapping, expanding a bare name or the paper's notation."""
        if raw is None:
            return {}
        section = dict(raw) if isinstance(raw, Mapping) else {self.name_key: raw}
        name = section.get(self.name_key, "")
        if self.entries is DATA:
            for value in (raw, name):
                if mend := mend_for(value):
                    raise InputError(f"data.source cannot be {described(value)}. {mend}")
            for setting, value in section.items():
                if setting != "source" and source_name(value):
                    raise InputError(
                        f"data.{setting} is {described(value)}. Give it as data.source, and name "
                        "its columns in the other settings."
                    )
            if isinstance(entry := _as_source(name), GivenData):
                return section | {"source": entry}
        if isinstance(name, optax.GradientTransformation):
            raise InputError(
                f"{key} is an optimiser that is already built. Give the function that builds it, "
                'as in {"name": optax.adam, "lr": 0.001}, so that a grid can vary its rate.'
            )
        if not isinstance(name, str) and not (callable(name) and self.by_function):
            raise InputError(
                f"{key} is {described(raw)}, but it should be a name, or a mapping with a "
                f"{self.name_key} and settings. `ocljax list` shows the names."
            )
        if name and isinstance(name, str) and self.entries is METHODS:
            name, settings = parse_notation(name)
            return settings | section | {self.name_key: name}
        return section

    def find(self, name: Any) -> tuple[str, Entry]:
        if isinstance(name, GivenData):
            return name.name, name
        if isinstance(name, str) or not self.by_function:
            return name, self.by_name(name)
        return name_of(name), self.by_function(name)


_OPTIMIZER = Section(OPTIMIZERS, optimizer_entry, own_optimizer)
SECTIONS = {
    "data": Section(DATA, _source_entry, _user_source, name_key="source"),
    "protocol": Section(PROTOCOLS, functools.partial(_listed, "protocol", PROTOCOLS)),
    "model": Section(MODELS, model_entry, user_model),
    "method": Section(METHODS, method_entry, user_method),
    "optimizer": _OPTIMIZER,
    "initial.optimizer": _OPTIMIZER,
}
