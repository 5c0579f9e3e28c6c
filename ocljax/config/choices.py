"""A config section names a factory and gives its settings."""

import functools
import json
import math
import os
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import jax
import numpy as np

from ocljax.core.errors import InputError, unknown
from ocljax.core.settings import REQUIRED, Setting, settings_of


@dataclass(frozen=True, eq=False)
class Entry:
    """A factory that a config can name.

    Attributes:
        target: The factory, or its import path if it should load only when it is used.
        supplied: Parameters that come from elsewhere than this section.
        extra: Settings that the runner reads, and that are not passed to the factory.
        code: For a user's factory, a fingerprint of its source.
    """

    target: Callable[..., Any] | str
    supplied: tuple[str, ...] = ()
    extra: tuple[Setting, ...] = ()
    code: str | None = None

    @functools.cached_property
    def factory(self) -> Callable[..., Any]:
        return pkgutil.resolve_name(self.target) if isinstance(self.target, str) else self.target

    @functools.cached_property
    def settings(self) -> dict[str, Setting]:
        own = {n: s for n, s in settings_of(self.factory).items() if n not in self.supplied}
        return own | {setting.name: setting for setting in self.extra}

    @property
    def summary(self) -> str:
        return (self.factory.__doc__ or "").strip().partition("\n")[0]


@dataclass(frozen=True)
class Choice:
    """An entry with a value for each setting.

    As a pytree its leaves are the traced settings, so choices that differ only in those share a
    compiled program and can be stacked.
    """

    name: str
    entry: Any
    values: Mapping[str, Any]

    def __getitem__(self, setting: str) -> Any:
        return self.values[setting]

    def get(self, setting: str) -> Any:
        return self.values.get(setting)

    def build(self, *args: Any, **supplied: Any) -> Any:
        extra = {setting.name for setting in self.entry.extra}
        own = {
            name: value.build() if isinstance(value, Choice) else value
            for name, value in self.values.items()
            if name not in extra
        }
        return self.entry.factory(*args, **own, **supplied)

    def to_dict(self, name_key: str = "name") -> dict[str, Any]:
        return {name_key: self.name, **json.loads(self._values_json)}

    @functools.cached_property
    def changes(self) -> dict[str, Any]:
        """The name, and the settings that are not at their defaults."""
        settings = self.entry.settings
        return {"name": self.name} | {
            name: value.changes if isinstance(value, Choice) else plain(value)
            for name, value in self.values.items()
            if plain(value) != plain(settings[name].default)
        }

    def but(self, **values: Any) -> "Choice":
        """A copy with these settings changed. Names that it does not have are ignored."""
        return Choice(self.name, self.entry, {k: values.get(k, v) for k, v in self.values.items()})

    @functools.cached_property
    def text(self) -> str:
        return f"{self.name} {self._values_json}"

    @functools.cached_property
    def _values_json(self) -> str:
        return json.dumps(plain(self.values))

    @functools.cached_property
    def leaves(self) -> list[Any]:
        return jax.tree.leaves(self)

    @functools.cached_property
    def structure(self) -> tuple[Any, ...]:
        """A hashable key of everything but the traced values.

        For a bundled entry, the key's `repr` is the same in every process.
        """
        children, shape = self._flat
        inner = (child.structure for child in children if isinstance(child, Choice))
        owner = self.entry if self.entry.code else None
        return self.name, owner, shape.traced, shape.static_json, *inner

    @functools.cached_property
    def _flat(self) -> tuple[list[Any], "_Static"]:
        settings = self.entry.settings
        traced = {
            name: value
            for name, value in self.values.items()
            if isinstance(value, Choice) or (settings[name].traced and value is not None)
        }
        static = {name: value for name, value in self.values.items() if name not in traced}
        text = json.dumps(plain(static), sort_keys=True)
        shape = _Static(self.name, self.entry.target, tuple(traced), text, static, self.entry)
        return list(traced.values()), shape

    def user_code(self) -> list[str]:
        codes = [self.entry.code] if self.entry.code else []
        for value in self.values.values():
            codes += value.user_code() if isinstance(value, Choice) else []
        return codes


def choose(key: str, name: str, entry: Entry, given: Mapping[str, Any]) -> Choice:
    """Validate the settings `given` in the section `key`, and fill in the defaults."""
    settings = entry.settings
    for wrong in (setting for setting in given if setting not in settings):
        raise unknown(f"setting of {name}", f"{key}.{wrong}", (f"{key}.{s}" for s in settings))
    values = {}
    for setting in settings.values():
        if setting.name in given:
            value = given[setting.name]
            is_nested = isinstance(value, Choice)
            values[setting.name] = (
                value if is_nested else setting.validate(value, f"{key}.{setting.name}")
            )
        elif setting.default is REQUIRED:
            raise InputError(f"{name} needs {key}.{setting.name}. Add it to the config.")
        else:
            values[setting.name] = setting.default
    return Choice(name, entry, values)


def plain(value: Any) -> Any:
    """Convert a value to JSON types. NaN and infinity become None."""
    match value:
        case None | bool() | int() | str():
            return value
        case float():
            return float(value) if math.isfinite(value) else None
        case np.ndarray() if value.dtype.kind in "iuf" and np.isfinite(value).all():
            return value.tolist()
        case Choice():
            return value.to_dict()
        case Mapping():
            return {str(key): plain(item) for key, item in value.items()}
        case list() | tuple():
            return [plain(item) for item in value]
        case np.generic() | np.ndarray():
            return plain(value.tolist())
        case Fraction():
            return value.numerator if value.denominator == 1 else str(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


@dataclass(frozen=True)
class _Static:
    """The static part of a `Choice` as a pytree: everything but its traced values."""

    name: str
    factory: Any
    traced: tuple[str, ...]
    static_json: str
    static: Mapping[str, Any] = field(compare=False)
    entry: Entry = field(compare=False)


def _unflatten(shape: _Static, leaves: Any) -> Choice:
    traced = dict(zip(shape.traced, leaves, strict=True))
    return Choice(shape.name, shape.entry, {**shape.static, **traced})


jax.tree_util.register_pytree_node(Choice, lambda choice: choice._flat, _unflatten)
