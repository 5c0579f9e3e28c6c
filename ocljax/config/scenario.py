"""What a scenario of tasks changes in a config."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from ocljax.config.choices import Choice
from ocljax.config.methods import build_method
from ocljax.config.sections import SECTIONS
from ocljax.core.errors import InputError
from ocljax.core.memory import MemoryRule

_NAMES = ("class-incremental", "domain-incremental")


def in_scenario(raw: Mapping[str, Any]) -> Mapping[str, Any]:
    """Fill in the literature's protocol as defaults, if the config names a scenario of tasks.

    No batch is skipped. The memory is a reservoir, since a FIFO would hold only the newest task.
    Unless the classes are listed, each seed draws its own order of them.
    """
    data, seed = raw["data"], raw.get("seed")
    if not isinstance(data, Mapping) or data.get("scenario") not in _NAMES:
        return raw
    given = SECTIONS["protocol"].expand("protocol", raw.get("protocol"))
    if given.get("name", "realtime") != "realtime" or given.get("warmup"):
        raise InputError(
            f"A {data['scenario']} stream is seen once, a batch at a time, from its first row. Set "
            "protocol.name=realtime without protocol.warmup, or remove data.scenario."
        )
    protocol = {"name": "realtime", "complexity": 1, "eviction": "reservoir"} | given
    is_drawn = data["scenario"] == "class-incremental" and not data.get("classes")
    if is_drawn and seed and isinstance(seed, Integral) and data.get("seed") is None:
        has_seed = "seed" in SECTIONS["data"].find(data.get("source", "table"))[1].settings
        data = {**data, "seed": seed} if has_seed else data
    return {**raw, "protocol": protocol, "data": data}


def for_method(protocol: Choice, method: Choice, data: Choice) -> Choice:
    """Drop a scenario's reservoir eviction for a method that has its own memory rule."""
    if data.get("scenario") not in _NAMES or protocol["eviction"] != "reservoir":
        return protocol
    if not method.entry.has_update:
        raise InputError(
            f"{method.name} trains a new model for each period, and a {data['scenario']} stream "
            "has none. Choose another method.name, such as er."
        )
    chooses = isinstance(build_method(method).memory, MemoryRule)
    return protocol.but(eviction=None) if chooses else protocol
