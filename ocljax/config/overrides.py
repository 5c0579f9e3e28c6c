"""Changing a config by dotted keys."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ocljax.config.loading import parse_yaml
from ocljax.config.schema import SWEEP_KEYS
from ocljax.config.sections import SECTIONS
from ocljax.core.errors import InputError
from ocljax.data.given import described, source_name

_NAME_KEYS = {f"{key}.{section.name_key}": key for key, section in SECTIONS.items()}


def parse_overrides(arguments: Iterable[str]) -> dict[str, Any]:
    """Read `KEY=VALUE` arguments, whose values are YAML."""
    overrides = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals or not all(key.split(".")):
            raise InputError(f"'{argument}' is not KEY=VALUE, as in optimizer.lr=0.01.")
        overrides[key] = parse_yaml(text, f"The value of {key}")
    return overrides


def override(
    raw: Mapping[str, Any], overrides: Mapping[str, Any], *, unread: Collection[str] = SWEEP_KEYS
) -> dict[str, Any]:
    """A copy of `raw` with these values. Whole sections change first, then names, then settings.

    Args:
        unread: The top-level keys that the caller does not act on, which no override may set.
    """
    raw = dict(raw)
    for key, value in overrides.items():
        if (top := key.partition(".")[0]) in unread and value is not None:
            user = "a live model" if top == "live" else "a sweep"
            raise InputError(f"{key} is for {user}, and would do nothing here. Remove it.")
    for key in sorted(overrides, key=lambda key: (key.count("."), key not in _NAME_KEYS)):
        if key in _NAME_KEYS:
            raw = _renamed(raw, _NAME_KEYS[key], overrides[key])
        else:
            # A key inside `grid` is itself dotted, so split only once.
            path = key.split(".", 1) if key.startswith("grid.") else key.split(".")
            raw = _with_value(raw, path, overrides[key])
    if source_name(raw.get("data")):
        raw["data"] = section_at(raw, "data")
    return raw


def section_at(raw: Mapping[str, Any], key: str) -> dict[str, Any]:
    found: Any = raw
    for part in key.split("."):
        found = found.get(part) if isinstance(found, Mapping) else None
    return SECTIONS[key].expand(key, found)


def displaces(key: str, value: Any, other: str) -> bool:
    """Whether the dotted key `other`, applied with or after `key`, would undo part of `value`.

    >>> [displaces("method", "MIR-3", f"method.{name}") for name in ("name", "epochs", "kr_size")]
    [True, True, False]
    """
    if _is_within(key, other):
        return key == other
    return any(_is_within(other, leaf) or _is_within(leaf, other) for leaf in _leaves(key, value))


def _is_within(key: str, above: str) -> bool:
    return f"{key}.".startswith(f"{above}.")


def _leaves(key: str, value: Any) -> list[str]:
    """The dotted keys to which `value` gives a value."""
    if key in _NAME_KEYS:
        key, value = _NAME_KEYS[key], {key.rpartition(".")[2]: value}
    if key in SECTIONS:
        value = SECTIONS[key].expand(key, value)
    if not isinstance(value, Mapping):
        return [key]
    parts = {f"{key}.{name}": item for name, item in value.items()}
    return [
        leaf
        for part, item in parts.items()
        for leaf in ([part] if part in _NAME_KEYS else _leaves(part, item))
    ]


def _with_value(raw: Any, path: list[str], value: Any, above: str = "") -> dict[str, Any]:
    if above in SECTIONS or (above.startswith("method.") and isinstance(raw, str)):
        raw = SECTIONS.get(above, SECTIONS["method"]).expand(above, raw)
    if above == "search" and isinstance(raw, str):
        raw = {"name": raw}
    if raw is not None and not isinstance(raw, Mapping):
        raise InputError(
            f"Cannot set {above}.{path[0]}, because {above} is {described(raw)}, not a mapping."
        )
    first, *rest = path
    raw = dict(raw or {})
    here = f"{above}.{first}".lstrip(".")
    return raw | {first: _with_value(raw.get(first), rest, value, here) if rest else value}


def _renamed(raw: Mapping[str, Any], key: str, name: Any) -> dict[str, Any]:
    """Switch section `key` to the entry `name`, dropping the old settings that it lacks.

    A misspelt setting is kept, so that validation reports it.
    """
    section = SECTIONS[key]
    old, new = section_at(raw, key), section.expand(key, {section.name_key: name})
    old_name = old.pop(section.name_key, None)
    if old_name != new[section.name_key]:
        if key == "data" and re.fullmatch("[0-9a-f]{16}", str(old.get("content"))):
            del old["content"]  # That digest was of the old source's rows.
        offered = section.find(new[section.name_key])[1].settings
        if lacking := [setting for setting in old if setting not in offered]:
            others = [section.find(old_name)[1]] if old_name else section.entries.values()
            known = {setting for entry in others for setting in entry.settings}
            old = {s: value for s, value in old.items() if s not in lacking or s not in known}
    return _with_value(raw, key.split("."), old | new)
