"""A live model's settings: a run's config, and the `live` section beside it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias

from pydantic import Field

from ocljax.config.choices import Entry, choose, plain
from ocljax.config.methods import refusal
from ocljax.config.overrides import override
from ocljax.config.schema import Config, validate
from ocljax.core.errors import InputError, unknown
from ocljax.data.encode.encoder import Encoder
from ocljax.live.storage.records import Alarm

Overrides: TypeAlias = Mapping[str, Any] | None
Tolerance: TypeAlias = Annotated[float, Field(ge=0, allow_inf_nan=False)]

_SOURCES = ("table", "images")
SPELLINGS = ("decimal", "date_order", "encoding")
_ADJUSTABLE = (
    "live",
    "optimizer",
    "batch_size",
    "compute",
    *(f"data.{name}" for name in ("skip_unreadable", *SPELLINGS)),
)
_ADJUSTABLE_IN_METHOD = ("epochs", "epochs_v", "epochs_r", "lbd", "kr_size", "max_steps", "pace")


@dataclass(frozen=True)
class Live:
    """The `live` section.

    Attributes:
        id: A column that names each row, so that its label can follow later.
        gate: Whether an update that scores worse is held back. One that diverges always is.
        regression_tolerance: The loss that is allowed on the regression set, in the gate's metric.
            By default it follows the set's sampling noise.
        recent_tolerance: The loss that is allowed on the held-out rows of the recent batches.
        new_classes: Whether a label that was never seen becomes a class, or is refused.
        unchecked: Columns that raise no alarm, since they are meant to jump.
    """

    id: str | None = None
    gate: bool = True
    regression_tolerance: Tolerance | None = None
    recent_tolerance: Tolerance | None = None
    new_classes: bool = False
    unchecked: tuple[str, ...] = ()


_LIVE = Entry(Live)


@dataclass(frozen=True)
class Settings:
    config: Config
    live: Live

    def to_dict(self) -> dict[str, Any]:
        return self.config.to_dict() | {"live": plain(vars(self.live))}


def checked(alarms: list[Alarm], live: Live, encoder: Encoder) -> list[Alarm]:
    """Drop the alarms about columns in `live.unchecked`, and reject unknown names in that list."""
    for name in live.unchecked:
        if name not in (names := [*encoder.needed, encoder.target.name]):
            raise unknown("column in live.unchecked", name, names)
    return [alarm for alarm in alarms if alarm.column not in live.unchecked]


def read_settings(raw: Mapping[str, Any]) -> Settings:
    """Validate a config, and refuse one that cannot be live."""
    section = raw.get("live") or {}
    if not isinstance(section, Mapping):
        raise InputError(f"live is {section!r}, but it should be a mapping of settings.")
    config = validate({key: value for key, value in raw.items() if key != "live"})
    if config.data.name not in _SOURCES:
        raise InputError(
            f"A live model reads your own files, and the source {config.data.name} has no file "
            "that later batches could resemble. Set data.source to table or images."
        )
    if not config.protocol.entry.by_period:
        raise InputError(
            "A live model learns a batch at a time, which is the pds protocol; realtime simulates "
            "a stream that does not wait. Set protocol.name=pds."
        )
    oracle = config.is_oracle and "it is an oracle, which trains on labels from the future"
    if reason := oracle or refusal(config.method, config.protocol.entry, config.protocol["memory"]):
        raise InputError(
            f"{config.method.name} cannot update a live model: {reason}. Choose another "
            "method.name, such as er-fifo."
        )
    return Settings(config, choose("live", "live", _LIVE, section).build())


def adjusted(stored: Mapping[str, Any], overrides: Overrides) -> dict[str, Any]:
    """Apply one command's overrides to the stored config, refusing keys that cannot change."""
    allowed = (*_ADJUSTABLE, *(f"method.{name}" for name in _ADJUSTABLE_IN_METHOD))
    for key in overrides or {}:
        if not any(f"{key}.".startswith(f"{prefix}.") for prefix in allowed):
            raise InputError(
                f"{key} cannot change once a model is live; only {', '.join(allowed)} can. For "
                "anything else, run init with a new --state folder."
            )
    return override(stored, overrides or {})
