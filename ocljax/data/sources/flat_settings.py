"""Lets sources share dataclasses of settings, while configs keep flat keys."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

from ocljax.data.dataset import Dataset
from ocljax.data.request import Request


def flat_settings(source: Callable[..., Dataset]) -> Callable[..., Dataset]:
    """Replace each keyword parameter that is a dataclass by that class's fields."""
    request, *parameters = inspect.signature(source).parameters.values()
    bundles: dict[str, Any] = {
        p.name: p.annotation for p in parameters if dataclasses.is_dataclass(p.annotation)
    }
    fields = {name: inspect.signature(bundle).parameters for name, bundle in bundles.items()}

    @functools.wraps(source)
    def flat(request: Request, /, **settings: Any) -> Dataset:
        given = {
            name: bundle(**{key: settings.pop(key) for key in fields[name] if key in settings})
            for name, bundle in bundles.items()
        }
        return source(request, **given, **settings)

    spread = [q for p in parameters for q in fields.get(p.name, {p.name: p}).values()]
    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in spread]
    flat.__signature__ = inspect.Signature([request, *keywords])  # type: ignore[attr-defined]
    return flat
