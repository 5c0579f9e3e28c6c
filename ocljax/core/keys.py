"""Configs as flat mappings with dotted keys."""

from collections.abc import Iterable, Mapping
from typing import Any


def dotted(mapping: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in mapping.items():
        is_section = isinstance(value, dict) and key not in ("regression_set", "schedule")
        flat |= dotted(value, f"{prefix}{key}.") if is_section else {prefix + key: value}
    return flat


def varying(configs: Iterable[Mapping[str, Any]], *, or_absent: bool = False) -> list[str]:
    """The keys whose values differ among `configs`. With `or_absent`, absence counts as None."""
    configs = list(configs)
    keys = dict.fromkeys(key for config in configs for key in config)
    return [k for k in keys if len({repr(c.get(k)) for c in configs if or_absent or k in c}) > 1]
