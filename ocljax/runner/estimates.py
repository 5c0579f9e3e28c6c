"""What a run or a sweep would cost. Nothing is compiled or trained."""

import collections
import itertools
import statistics
from collections.abc import Mapping
from typing import Any

import jax

from ocljax.config.loading import ConfigSource
from ocljax.config.methods import build_method, published_complexity
from ocljax.core.errors import InputError
from ocljax.core.rows import ceil_div
from ocljax.runner.placement import Wave, schedule
from ocljax.runner.spec import RunSpec, run_spec
from ocljax.runner.sweep import sweep_specs


def cost(config: ConfigSource, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The method's training FLOPs for one batch, and its complexity relative to ER.

    >>> cost("bike-realtime", {"method.steps": 2})["rounded"]
    '2'

    Args:
        config: A dict, the path of a YAML file, or the name of a bundled config.
        overrides: Values by dotted key, such as `{"method.name": "nbo"}`.
    """
    spec = run_spec(config, overrides)
    if spec.config.is_oracle:
        raise InputError(
            "iid-offline trains whole new models, so it has no cost per batch. "
            "`ocljax sweep --dry-run` estimates its total."
        )
    build_method(spec.config.method)  # This refuses a method that has no update rule.
    measured, published = spec.functions.cost, published_complexity(spec.config.method)
    return {
        "format": 1,
        "name": spec.name,
        "model": spec.config.model.name,
        "batch_size": spec.config.batch_size,
        "flops": round(measured.flops),
        "er_flops": round(measured.er_flops),
        "complexity": measured.ratio,
        "rounded": str(measured.complexity),
        "published": published and float(published),
    }


def dry_run(config: ConfigSource, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """A sweep's runs and programs, with their updates, FLOPs and memory."""
    specs = sweep_specs(config, overrides)[0]
    programs, program_of = [], dict[RunSpec, int]()
    waves = list(itertools.chain(*schedule(specs, len(specs))))
    for number, (group, placement) in enumerate(itertools.chain(*waves)):
        first = group[0]
        at_once = min(placement.size * placement.threads, len(group))
        streamed = first.data.is_streamed(first.config.compute)
        held = first.functions.run_bytes * ceil_div(at_once, placement.layout.lanes)
        programs.append(
            {
                "name": first.name,
                "runs": len(group),
                "at_once": at_once,
                "streamed": streamed,
                "bytes_per_device": held + (0 if streamed else first.data.input_bytes),
            }
        )
        program_of |= dict.fromkeys(group, number)

    def work(spec: RunSpec) -> dict[str, Any]:
        if spec not in program_of:  # An estimator, whose FLOPs are not counted.
            return {"program": None, "updates": spec.data.host.periods, "flops": 0}
        updates = spec.protocol.updates(spec.data.host)
        flops = spec.functions.training_flops(updates)
        return {"program": program_of[spec], "updates": updates, "flops": flops}

    runs = [{"id": p.id, "name": p.name, **work(p), "config": p.config.to_dict()} for p in specs]
    initial_models = len({spec.start_id for spec in specs if spec.has_program})
    return {
        "format": 1,
        "runs": runs,
        "programs": programs,
        "initial_models": initial_models,
        "devices": jax.device_count(),
        "device_share": _device_share(waves, {run["id"]: run["flops"] for run in runs}),
    }


def _device_share(waves: list[Wave], flops: Mapping[str, float]) -> float:
    """The estimated fraction of device time spent on useful work, taking time to follow FLOPs."""
    elapsed = 0.0
    for wave in waves:
        busy = collections.defaultdict[Any, float](float)
        for group, placement in wave:
            layout, each = placement.layout, statistics.fmean(flops[spec.id] for spec in group)
            rounds = ceil_div(len(group), layout.lanes) * layout.lanes / len(layout.devices)
            busy[layout.devices] += each * rounds
        elapsed += max(busy.values())
    return sum(flops.values()) / elapsed / jax.device_count() if elapsed else 1.0
