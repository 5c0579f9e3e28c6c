"""What a class-incremental scenario changes in a config's protocol."""

from collections.abc import Mapping
from typing import Any

from ocljax.config.choices import Choice
from ocljax.config.methods import build_method
from ocljax.config.sections import SECTIONS
from ocljax.core.errors import InputError
from ocljax.core.memory import MemoryRule

_NAME = "class-incremental"


def in_scenario(raw: Mapping[str, Any]) -> Mapping[str, Any]:
    """The config, with the literature's protocol wherever it leaves that open.

    Nothing is skipped, and the memory is a reservoir: the newest rows are all of the newest task.
    """
    if not isinstance(raw["data"], Mapping) or raw["data"].get("scenario") != _NAME:
        return raw
    given = SECTIONS["protocol"].expand("protocol", raw.get("protocol"))
    if given.get("name", "realtime") != "realtime" or given.get("warmup"):
        raise InputError(
            "A class-incremental stream is seen once, a batch at a time, from its first row. Set "
            "protocol.name=realtime without protocol.warmup, or remove data.scenario."
        )
    protocol = {"name": "realtime", "complexity": 1, "eviction": "reservoir"} | given
    return {**raw, "protocol": protocol}


def for_method(protocol: Choice, method: Choice, data: Choice) -> Choice:
    """A method that chooses what its memory keeps still does so in a scenario."""
    if data.get("scenario") != _NAME or protocol["eviction"] != "reservoir":
        return protocol
    if not method.entry.has_update:
        raise InputError(
            f"{method.name} trains a new model for each period, and a class-incremental stream "
            "has none. Choose another method.name, such as er."
        )
    chooses = isinstance(build_method(method).memory, MemoryRule)
    return protocol.but(eviction=None) if chooses else protocol
