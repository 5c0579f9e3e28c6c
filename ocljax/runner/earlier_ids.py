"""Finding runs that version 0.1 stored, under ids that hashed less than today's ids do."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from ocljax.config.choices import plain
from ocljax.config.models import commit_of
from ocljax.core.metrics import Ranking
from ocljax.core.model import Adapted
from ocljax.runner.spec import RunSpec
from ocljax.storage.cache import fingerprint_of

_ADDED, _ADDED_TO_DATA = ("python", "revision", "jax"), ("ties", "numeric", "positive")
_log = logging.getLogger("ocljax")


def earlier_ids(spec: RunSpec) -> tuple[str, str]:
    """The run's ids in version 0.1: by its code's content, and by its config's names.

    Both are empty if that version computed a wrong result for this run.
    """
    if _was_corrected(spec):
        return "", ""
    named = {key: part for key, part in spec.by_names.items() if key not in _ADDED}
    data = {key: value for key, value in named["data"].items() if key not in _ADDED_TO_DATA}
    named["data"] = data | {"content": spec.data.identity}
    whole = named | ({"code": [spec.traced_content]} if spec.traced_content else {})
    by_content, by_names = (fingerprint_of(json.dumps(x, sort_keys=True)) for x in (whole, named))
    return by_content, "" if spec.python_content else by_names


def _was_corrected(spec: RunSpec) -> bool:
    config = spec.config
    if isinstance(config.metric, Ranking) or config.delay_column:
        return True
    if not spec.has_program:
        return False
    if spec.functions.is_schedule_free or (
        spec.starts_trained and spec.initial.functions.is_schedule_free
    ):
        return True
    model = spec.protocol.trainer.model if config.model.user_code() else None
    return isinstance(model, Adapted) and bool(model.mode_flags() - {"train"})


def is_same_run(spec: RunSpec, result: Mapping[str, Any] | None) -> bool:
    """Whether the stored `result` matches `spec` in the details that version 0.1's ids left out."""
    dataset = spec.data.dataset
    if result:
        dates = spec.protocol.recorder(spec.data.host, spec.scoring).dates(dataset.times)
        revision = result["environment"].get("revision")
        if (
            result["data"]["classes"] != plain(dataset.classes)
            or result["data"].get("dates", dates) != dates
            or revision not in (None, commit_of(spec.config.model))
        ):
            return False
    if spec.python_content or dataset.content or spec.config.slices:
        _log.warning(
            "%s was stored by an earlier version, which did not record all of its images, slices "
            "or Python code. If those have changed, choose another --out.",
            spec.name,
        )
    return True
