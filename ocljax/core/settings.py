"""Settings are a factory's annotated parameters: one signature gives defaults, limits and help."""

import functools
import inspect
import types
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any, ParamSpec, TypeAlias, TypeVar

import jax
import numpy as np
from pydantic import ConfigDict, Field, PlainValidator, TypeAdapter, ValidationError

from ocljax.core.errors import InputError

T = TypeVar("T")
P = ParamSpec("P")


@dataclass(frozen=True)
class Only:
    """Marks a setting that has a meaning under one protocol alone."""

    protocol: str


def positive_fraction(value: object) -> Fraction:
    """Read 2, 2.5 or "4/3" exactly."""
    try:
        fraction = Fraction(str(value))
    except (ValueError, ZeroDivisionError):
        raise ValueError("should be a number or a fraction such as 4/3") from None
    if fraction <= 0:
        raise ValueError("should be greater than 0")
    # A float such as 4 / 3 stands for the simple fraction next to it.
    simple = fraction.limit_denominator(1_000_000)
    return simple if float(simple) == value else fraction


_TRACED = "traced"
_LARGEST = 2**31 - 1

Traced: TypeAlias = Annotated[T, _TRACED]
"""Marks a number that reaches its factory as a JAX scalar, so a new value needs no new program."""

Count: TypeAlias = Annotated[int, Field(ge=0, le=_LARGEST)]
Size: TypeAlias = Annotated[int, Field(ge=1, le=_LARGEST)]
Seed: TypeAlias = Annotated[int, Field(ge=0, le=_LARGEST)]
Epochs: TypeAlias = Annotated[Traced[int], Field(ge=0, le=100_000), Only("pds")]
Strength: TypeAlias = Annotated[Traced[float], Field(ge=0, allow_inf_nan=False)]
Positive: TypeAlias = Annotated[Traced[float], Field(gt=0, allow_inf_nan=False)]
Share: TypeAlias = Annotated[Traced[float], Field(ge=0, le=1)]
BelowOne: TypeAlias = Annotated[float, Field(ge=0, lt=1)]
Ratio: TypeAlias = Annotated[Fraction | float | str, PlainValidator(positive_fraction)]

REQUIRED = inspect.Parameter.empty


@dataclass(frozen=True)
class Setting:
    """One parameter of a factory."""

    name: str
    annotation: Any
    default: Any

    @functools.cached_property
    def traced(self) -> bool:
        return _TRACED in self._marks

    def applies_under(self, protocol: str) -> bool:
        return all(mark.protocol == protocol for mark in self._marks if isinstance(mark, Only))

    def validate(self, value: Any, key: str) -> Any:
        """Return the value as its annotated type, or explain what `key` must be."""
        if isinstance(value, np.generic):
            value = value.item()
        try:
            # YAML has no tuples, and strict validation would refuse a list in place of one.
            strict = not isinstance(value, list | tuple | dict)
            return self._adapter.validate_python((value,), strict=strict)[0]
        except ValidationError as error:
            reasons = dict.fromkeys(_reason(problem["msg"]) for problem in error.errors())
            raise InputError(f"{key} is {value!r}, but it {', or it '.join(reasons)}.") from None

    @property
    def _marks(self) -> tuple[Any, ...]:
        return getattr(self.annotation, "__metadata__", ())

    @functools.cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        # In a tuple, because pydantic takes no config beside a bare dataclass or model.
        boxed: Any = types.GenericAlias(tuple, (self.annotation,))
        return TypeAdapter(boxed, config=ConfigDict(arbitrary_types_allowed=True))


def _reason(message: str) -> str:
    return message.removeprefix("Input ").removeprefix("Value error, ")


@functools.cache
def settings_of(factory: Callable[..., Any]) -> dict[str, Setting]:
    """The parameters of `factory` that can be given by name."""
    signature = inspect.signature(factory, eval_str=True)
    return {
        name: Setting(name, Any if p.annotation is p.empty else p.annotation, p.default)
        for name, p in signature.parameters.items()
        if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
    }


def checked(factory: Callable[P, T]) -> Callable[P, T]:
    """Validate a factory's arguments by their annotations. JAX arrays pass, as they may be traced.

    >>> checked(lambda size=1: size)(3)
    3

    Args:
        factory: Gives a method or a model.
    """
    signature = inspect.signature(factory)

    @functools.wraps(factory)
    def checked_factory(*args: P.args, **kwargs: P.kwargs) -> T:
        bound = signature.bind(*args, **kwargs)
        settings = settings_of(checked_factory)
        for name, value in bound.arguments.items():
            if name in settings and not isinstance(value, jax.Array) and not callable(value):
                bound.arguments[name] = settings[name].validate(value, name)
        return factory(*bound.args, **bound.kwargs)

    return checked_factory
