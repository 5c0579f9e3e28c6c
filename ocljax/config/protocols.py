"""The protocols that a config can name."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any

from pydantic import PlainValidator

from ocljax.config.choices import Entry
from ocljax.core.method import Method
from ocljax.core.settings import Count, Setting, positive_fraction
from ocljax.protocols.pds import protocol as pds
from ocljax.protocols.realtime import protocol as realtime

SUPPLIED = ("batch_size", "schedule", "loss", "class_weight")
"""The protocols' arguments that a config gives in other sections."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ProtocolEntry(Entry):
    """A protocol's factory.

    Attributes:
        by_period: Whether it learns from whole periods, and not from a stream of batches.
        refusal: `(method, memory)` to the reason why the method cannot run under it, or None.
    """

    supplied: tuple[str, ...] = SUPPLIED
    by_period: bool
    default_method: str
    refusal: Callable[[Method, int | None], str | None]


def _complexity(value: object) -> str | Fraction:
    if value in ("published", "measured"):
        return str(value)
    try:
        return positive_fraction(value)
    except ValueError:
        raise ValueError(
            "should be published, measured, or a number or fraction greater than 0"
        ) from None


PROTOCOLS = {
    "pds": ProtocolEntry(
        pds.pds,
        extra=(Setting("reuse_heldout", bool, False),),
        by_period=True,
        default_method="er-fifo",
        refusal=pds.refusal,
    ),
    "realtime": ProtocolEntry(
        realtime.realtime,
        extra=(
            Setting("complexity", Annotated[Any, PlainValidator(_complexity)], "published"),
            Setting("warmup", Count | None, None),
        ),
        by_period=False,
        default_method="er",
        refusal=realtime.refusal,
    ),
}
