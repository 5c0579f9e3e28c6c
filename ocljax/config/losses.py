"""The losses that a config can name."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax

from ocljax.config.choices import Choice, Entry, choose
from ocljax.config.user_code import load_factory, name_of, source_fingerprint
from ocljax.core import losses
from ocljax.core.errors import InputError, unknown
from ocljax.data.given import described


@dataclass(frozen=True, eq=False, kw_only=True)
class LossEntry(Entry):
    task: str | None = None


LOSSES = {name: LossEntry(loss, task=task) for name, (loss, task) in losses.LOSSES.items()}


def read_loss(raw: Any) -> Choice | None:
    if raw is None:
        return None
    settings = dict(raw) if isinstance(raw, Mapping) else {"name": raw}
    name = settings.pop("name", None)
    if callable(name):
        return choose("loss", name_of(name), _own(name), settings)
    if not isinstance(name, str):
        raise InputError(f"loss is {described(raw)}, but it should be a name or a function.")
    if ":" not in name and name not in LOSSES:
        raise unknown("loss", name, LOSSES)
    return choose("loss", name, LOSSES.get(name) or _own(load_factory(name)), settings)


@functools.cache
def _own(function: Callable[..., jax.Array]) -> LossEntry:
    return LossEntry(lambda: function, code=source_fingerprint(function))
