"""Turning a finished run's log into a `Result`."""

import dataclasses
import functools
import platform
from importlib import metadata
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

import ocljax
from ocljax.config.choices import plain
from ocljax.config.methods import published_complexity
from ocljax.config.models import commit_of
from ocljax.core.debugging import is_eager
from ocljax.protocols.interval import online_intervals
from ocljax.results.result import Result
from ocljax.runner.loop import TrainedRun
from ocljax.runner.revealing import label_arrivals
from ocljax.runner.spec import RunSpec

if TYPE_CHECKING:
    import pandas as pd

_FIRST_UPDATES = 3


def make_result(trained: TrainedRun, job_seconds: tuple[float, float] | None = None) -> Result:
    """Build a run's `Result`. `job_seconds`, as (compile, total), replaces the run's own times."""
    spec, log, shared_by = trained.spec, trained.snapshot.log, trained.shared_by
    config, dataset, updates = spec.config, spec.data.dataset, int(log["updates"])
    summary = trained.recorder.summarize(log, trained.prepared["feedback"])
    diverged_at = int(log["diverged_at"]) if log["diverged_at"] >= 0 else None
    metrics, curves, gaps = summary.metrics, summary.curves, summary.notes
    recorder, whole = trained.recorder, {name: array[None] for name, array in log.items()}
    status, search, bounds = "ok", None, None
    if config.interval:
        bounds, coverage = _intervals(trained, config.interval)
        metrics = metrics | coverage
    if diverged_at is not None:
        status = "diverged"
        metrics, curves = dict.fromkeys(metrics), {name: [] for name in curves}
        mend = _likely_cause(spec, diverged_at)
        gaps = [f"The run diverged after {diverged_at} updates, so it has no scores. {mend}"]
    elif not recorder.has_reached(whole, 1):
        done, length = recorder.progress(whole)
        status, search = "stopped", {"stopped_at": done / length, "scores": {}}
        metrics, curves = dict.fromkeys(metrics), recorder.cut(curves, log)
        gaps = [
            f"The run was stopped after {done / length:.0%} of the stream, so it has no scores."
        ]
    if shared_by > 1:
        gaps = [*gaps, f"Times are a share: {shared_by} runs ran as one program."]
    compiling, total = job_seconds or (trained.compile_seconds, 0)
    running = float(log["run_seconds"])
    dates, code = recorder.dates(dataset.times), spec.content
    tasks = dataset.split.tasks
    is_positive = getattr(config.metric, "positive", None) is not None
    result = Result(
        id=spec.id,
        name=spec.name,
        status=status,
        diverged_at=diverged_at,
        oracle=config.is_oracle,
        config=config.to_dict(),
        metric=str(config.metric),
        metrics=plain(metrics),
        baselines=plain(summary.baselines),
        counts={
            "rows": len(dataset.y),
            **summary.counts,
            "updates": updates,
            "flops": spec.functions.training_flops(updates)
            if shared_by > 1 and not is_eager()
            else None,
        },
        seconds={
            "compile": compiling,
            "run": running,
            "total": max(total, compiling + running),  # A resumed run began in another process.
            "shared_by": shared_by,
        },
        curves=plain(curves),
        complexity=_complexity(spec),
        data={"fingerprint": dataset.fingerprint, "classes": plain(dataset.classes)}
        | ({"dates": dates} if dates else {})
        | ({"tasks": tasks} if tasks else {})
        | ({"positive": config.data["positive"]} if is_positive else {}),
        environment=_environment(trained.devices)
        | ({"code": code} if code else {})
        | ({"metric": own} if (own := getattr(config.metric, "content", "")) else {})
        | ({"revision": commit} if (commit := commit_of(config.model)) else {}),
        notes=[*config.notes, *dataset.all_notes(), *trained.snapshot.notes, *gaps],
        search=search,
        slices=_slices(trained) if config.slices and status == "ok" else None,
        higher_is_better=recorder.metric.higher_is_better,
    )
    saved = {
        kind: _predictions(trained, bounds) if kind == "predictions" else trained.served
        for kind in result.saved_kinds
    }
    return dataclasses.replace(result, _saved=saved) if saved else result


def _likely_cause(spec: RunSpec, diverged_at: int) -> str:
    """Advice for a run that diverged. `diverged_at` is 0 if its initial model diverged."""
    if wild := spec.data.dataset.wild_values:
        return f"The likely cause is in the data. {wild[0]}"
    if spec.traced.has_user_code and diverged_at <= _FIRST_UPDATES:
        return (
            "A NaN that is there from the first steps usually comes from the arithmetic, such as "
            "0/0 or the gradient of a norm at 0. Run with JAX_DEBUG_NANS=1 to find the line."
        )
    return f"Lower {'initial.' * (diverged_at == 0)}optimizer.lr, or set optimizer.clip."


def _slices(trained: TrainedRun) -> dict[str, dict[str, float | None]]:
    """For each column in `slices`, the online score of the rows with each of its values."""
    online, found = trained.recorder.online(trained.snapshot.log), {}
    for column in trained.spec.config.slices:
        values, codes = trained.spec.data.column(column)
        order = np.argsort(codes[online.ids], kind="stable")
        present, starts = np.unique(codes[online.ids][order], return_index=True)
        scores = (
            online.take(rows).score(trained.recorder.metric) for rows in np.split(order, starts[1:])
        )
        found[column] = plain(dict(zip(values[present], scores, strict=False)))
    return found


def _intervals(trained: TrainedRun, coverage: float) -> tuple[np.ndarray, dict[str, float]]:
    """The interval around each online prediction, and the intervals' coverage and mean width."""
    spec, online = trained.spec, trained.recorder.online(trained.snapshot.log)
    y = spec.data.dataset.y
    predicted = np.full(len(y), np.nan)
    predicted[online.ids] = online.predicted if trained.is_sound else np.nan
    bounds = online_intervals(predicted, y, *label_arrivals(spec.config, spec.data), coverage)
    (low, high), actual = bounds[:, online.ids[online.mask]], y[online.ids[online.mask]]
    each = {"coverage": (low <= actual) & (actual <= high), "interval_width": high - low}
    return bounds[:, online.ids], {n: x.mean() if len(x) else np.nan for n, x in each.items()}


def _predictions(trained: TrainedRun, bounds: np.ndarray | None) -> "pd.DataFrame":
    import pandas as pd

    dataset, offsets = trained.spec.data.dataset, trained.recorder.stream.train.offsets
    online, period = (
        trained.recorder.online(trained.snapshot.log),
        np.zeros(len(dataset.y), np.int32),
    )
    period[trained.recorder.ids] = np.repeat(np.arange(1, len(offsets) - 1), np.diff(offsets[1:]))
    columns = {
        "row": np.int64(
            online.ids if dataset.input_rows is None else dataset.input_rows[online.ids]
        ),
        "period": period[online.ids],
        "target": dataset.y[online.ids],
        "prediction": online.predicted,
    }
    if bounds is not None:
        columns |= {"low": bounds[0], "high": bounds[1]}
    if classes := dataset.classes:
        codes = {"target": np.where(online.mask, online.actual, -1), "prediction": online.predicted}
        columns |= {name: pd.Categorical.from_codes(x, dataset.labels) for name, x in codes.items()}
        shares = zip(classes, online.probabilities.T, strict=True)
        columns |= {f"probability_{name}": share for name, share in shares}
    return pd.DataFrame(columns, copy=False)


def _complexity(spec: RunSpec) -> dict[str, Any] | None:
    if (slowness := spec.slowness) is None:
        return None
    published = published_complexity(spec.config.method)
    return {
        "value": float(slowness),
        "exact": str(slowness),
        "published": published and float(published),
    }


@functools.cache
def _environment(devices: tuple[Any, ...]) -> dict[str, Any]:
    packages = {
        name: metadata.version(name) for name in ("jax", "jaxlib", "flax", "optax", "numpy")
    }
    return {
        "versions": {"ocljax": ocljax.__version__, "python": platform.python_version(), **packages},
        "devices": [device.device_kind for device in devices],
        "processes": jax.process_count(),
    }
