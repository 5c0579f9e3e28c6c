"""Expanding a config's `grid`, `runs` and random search into single configs."""

import itertools
import math
import re
import zlib
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from ocljax.config.overrides import displaces, override, section_at
from ocljax.config.schema import SWEEP_KEYS, Config, validate
from ocljax.config.sections import SECTIONS
from ocljax.core.errors import InputError
from ocljax.core.settings import Setting, Size
from ocljax.data.given import described

_Point: TypeAlias = Mapping[str, Any]

MOST_RUNS = 100_000
_RANGES = ("log_uniform", "uniform")
_SAMPLES = Setting("samples", Size, 20)


def expand(raw: Mapping[str, Any], overrides: Mapping[str, Any]) -> list[Config]:
    """Every distinct run. An override wins over the config's own `grid` and `runs`."""
    fixed = {k: v for k, v in overrides.items() if k.partition(".")[0] not in SWEEP_KEYS}
    raw = override(raw, {k: v for k, v in overrides.items() if k not in fixed}, unread=())
    points = [_merged(*parts, overrides, fixed) for parts in _points(raw)]
    _check_used(raw, overrides)
    lacking = [_lacking(raw, point) for point in points]
    # A setting that applies to no run is a mistake. Keep its key, so that validation reports it.
    used = {
        key for point, lacks in zip(points, lacking, strict=True) for key in point.keys() - lacks
    }
    seen: dict[Any, Any] = {}
    configs = []
    for point, lacks in zip(points, lacking, strict=True):
        kept = {key: value for key, value in point.items() if key not in lacks & used}
        configs.append(validate(override(raw, kept, unread=(*SWEEP_KEYS, "live")), seen))
    return list({config.identity: config for config in configs}.values())


def _merged(cell: _Point, run: _Point, overrides: _Point, fixed: _Point) -> dict[str, Any]:
    """Merge one run's values: the grid's, then its `runs` entry's, then the overrides'."""
    given = {k: v for k, v in cell.items() if "grid" in overrides or f"grid.{k}" in overrides}
    own = {k: v for k, v in cell.items() if k not in given}
    # Refuse an override that another would hide.
    for key, value in given.items():
        for other in (*fixed, *given.keys() - {key}):
            is_renamed = other.startswith(f"{key}.") and other.endswith((".name", ".source"))
            is_replaced = other in fixed and _replaces(other, fixed[other], key)
            if is_replaced or (is_renamed and displaces(key, value, other)):
                hider = other if other in fixed else f"grid.{other}"
                raise InputError(f"The override {hider} would undo grid.{key}. Remove one of them.")
    if "runs" in overrides:
        for key, other in itertools.product(run, fixed):
            if _replaces(other, fixed[other], key):
                raise InputError(f"The override {other} would undo {key} in runs. Remove one.")
        given |= run
    else:
        own |= run
    point = {k: v for k, v in own.items() if not any(displaces(*g, k) for g in given.items())}
    kept = {k: v for k, v in point.items() if not any(_replaces(*f, k) for f in fixed.items())}
    return kept | given | dict(fixed)


def _replaces(key: str, value: Any, other: str) -> bool:
    """Whether overriding `key` with `value` for every run cancels the grid's key `other`.

    Overriding a whole section cancels all of that section's settings.
    """
    return other.rpartition(".")[0] == key or displaces(key, value, other)


def _check_used(raw: _Point, overrides: _Point) -> None:
    grid = raw.get("grid") or {}
    if "samples" in overrides and not any(isinstance(axis, Mapping) for axis in grid.values()):
        raise InputError(
            "samples is the number of draws from the grid's ranges, and it has none. Remove it, or "
            "add one, such as grid.optimizer.lr={log_uniform: [1e-4, 1e-1]}."
        )
    for key, values in grid.items():
        is_given = "grid" in overrides or f"grid.{key}" in overrides
        if is_given and "runs" in overrides and all(key in run for run in raw["runs"] or [{}]):
            raise InputError(f"The override runs would undo grid.{key}. Remove one of them.")
        if is_given and key.partition(".")[0] == "compute" and len(values) > 1:
            raise InputError(
                f"grid.{key} does not change a result, so its runs would be one. Give {key} one "
                "value, and a sweep for each."
            )


def _lacking(raw: Mapping[str, Any], point: Mapping[str, Any]) -> set[str]:
    """The point's keys that name a setting which its method, model or optimiser does not have."""
    applied, lacking = override(raw, point), set()
    for key in point:
        above, _, setting = re.sub(r"(?<=^method\.params)\..*", "", key).rpartition(".")
        if above in SECTIONS and setting != SECTIONS[above].name_key:
            name = section_at(applied, above).get(SECTIONS[above].name_key)
            if name and setting not in SECTIONS[above].find(name)[1].settings:
                lacking.add(key)
    return lacking


def _points(raw: Mapping[str, Any]) -> list[tuple[_Point, _Point]]:
    """Each run's values from the grid, and its entry of `runs`."""
    grid, runs = raw.get("grid") or {}, raw.get("runs") or [{}]
    if not isinstance(grid, Mapping) or not all(isinstance(key, str) for key in grid):
        raise InputError("grid should map dotted keys to lists, as in grid: {seed: [0, 1, 2]}.")
    if not isinstance(runs, list | tuple) or not all(isinstance(run, Mapping) for run in runs):
        raise InputError("runs should be a list of overrides, as in runs: [{method.steps: 2}].")
    axes, ranges = [list(runs)], {}
    for key, values in grid.items():
        if isinstance(values, Mapping) and len(values) == 1 and next(iter(values)) in _RANGES:
            ranges[key] = values
        elif isinstance(values, list | tuple | range | np.ndarray) and len(values):
            axes.append([{key: value} for value in values])
        else:
            raise InputError(
                f"The grid's {key} is {described(values)}, but it should be a list with at least "
                "one value, or a range such as {log_uniform: [1e-4, 1e-1]}."
            )
    samples = _SAMPLES.validate(raw.get("samples", _SAMPLES.default), "samples") if ranges else 1
    if (count := samples * math.prod(map(len, axes))) > MOST_RUNS:
        raise InputError(f"The grid has {count:,} runs, and the limit is {MOST_RUNS:,}. Split it.")
    drawn = {key: _draw(key, spread, samples) for key, spread in ranges.items()}
    axes.insert(1, [{key: values[i] for key, values in drawn.items()} for i in range(samples)])
    return [
        ({key: value for part in rest for key, value in part.items()}, run)
        for run, *rest in itertools.product(*axes)
    ]


def _draw(key: str, spread: Mapping[str, Any], samples: int) -> list[float]:
    """Sample a range. The seed is the key's hash, so more samples keep the earlier ones."""
    ((kind, limits),) = spread.items()
    least = 0 if kind == "log_uniform" else -math.inf
    is_pair = isinstance(limits, list | tuple) and len(limits) == 2
    if not (is_pair and all(isinstance(x, int | float) for x in limits)) or not (
        least < limits[0] < limits[1] < math.inf
    ):
        above = " above 0" if kind == "log_uniform" else ""
        raise InputError(
            f"The grid's {key} has {kind}: {limits}. Give [low, high]{above}, in order."
        )
    low, high = limits
    shares = np.random.default_rng(zlib.crc32(key.encode())).random(samples)
    values = low * (high / low) ** shares if kind == "log_uniform" else low + (high - low) * shares
    return [min(max(float(f"{value:.4g}"), low), high) for value in values]
