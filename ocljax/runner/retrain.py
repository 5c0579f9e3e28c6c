"""`method: retrain`: a user's estimator, fitted anew for each period and scored as any run is."""

import dataclasses
import functools
import inspect
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ocljax.config.choices import Choice
from ocljax.config.methods import METHODS
from ocljax.config.models import weights_identity
from ocljax.config.python_content import python_content
from ocljax.config.schema import Config
from ocljax.core.errors import InputError
from ocljax.core.losses import weights_by_number
from ocljax.core.randomness import seed_of
from ocljax.protocols.metrics import Scored
from ocljax.protocols.pds.recorder import PDSRecorder
from ocljax.results.leaderboard import NETWORK_KEYS
from ocljax.runner.data import RunData
from ocljax.runner.features import cached_features
from ocljax.runner.loop import TrainedRun
from ocljax.runner.progress import Interrupted, Watcher
from ocljax.runner.snapshots import Snapshot
from ocljax.runner.spec import Resolver, RunSpec
from ocljax.storage.cache import fingerprint_of

_LEAST_PROBABILITY = 1e-300  # So that its logarithm is finite.


class RetrainSpec(RunSpec):
    """An estimator's run. Its data, revealed labels and scoring are those of an `fbo` run."""

    has_program = False

    def train_on_host(self, watcher: Watcher) -> TrainedRun:
        return _refit(self, watcher)

    @property
    def name(self) -> str:
        return f"Retrain {str(self.config.method['estimator']).rpartition(':')[2]}"

    @property
    def by_names(self) -> dict[str, Any]:
        named = {key: x for key, x in super().by_names.items() if key not in NETWORK_KEYS}
        return named | ({"model": self.data.frozen.changes} if self.data.frozen else {})

    @functools.cached_property
    def python_content(self) -> str:
        return python_content(self.estimator(seed=0), super().python_content)

    @functools.cached_property
    def traced_content(self) -> str:
        config, frozen = self.config, self.data.frozen
        return fingerprint_of(
            config.method["estimator"].content(config.method["params"] or {}),
            weights_identity(frozen) if frozen else "",
            getattr(config.metric, "answers", ""),
            *config.data.user_code(),
        )

    def estimator(self, seed: int | None = None) -> Any:
        method, seed = self.config.method, self.config.seed if seed is None else seed
        return method["estimator"].new(method["params"] or {}, seed)


def retrain_spec(resolver: Resolver, config: Config, data: RunData | None) -> RetrainSpec:
    """Build the spec of a `retrain` run. `Resolver.spec` finds this through the method's entry."""
    if config.protocol.entry.by_period and config.protocol["memory"]:
        raise InputError("retrain keeps whole periods. Remove protocol.memory; use method.window.")
    if not config.protocol.entry.by_period:
        raise InputError(
            "retrain cannot run under realtime: it refits once a period, and a stream has no "
            "periods. Set protocol.name=pds."
        )
    frozen = Choice("fbo", METHODS["fbo"], {})
    like = resolver.spec(dataclasses.replace(config, method=frozen), data or resolver.data(config))
    save = tuple(kind for kind in config.save if kind != "weights")
    notes = config.notes + ("An estimator has no weights to save.",) * (save != config.save)
    config = dataclasses.replace(like.config, method=config.method, save=save, notes=notes)
    spec = RetrainSpec(config, like.data, like.traced, like.cache)
    _check_suits(spec, spec.estimator())
    return spec


def _check_suits(spec: RetrainSpec, estimator: Any) -> None:
    config, name = spec.config, spec.config.method["estimator"]
    if config.method["frame"] and spec.data.dataset.inputs != "table":
        raise InputError("method.frame needs a table, and this data is none. Remove it.")
    if not spec.data.is_dense:
        raise InputError(
            f"retrain needs rows of numbers, and this data has {spec.data.dataset.inputs} inputs. "
            "Set model.freeze=true, to fit it on the model's features."
        )
    try:
        kind = estimator.__sklearn_tags__().estimator_type
    except AttributeError:
        kind = getattr(estimator, "_estimator_type", None)
    if kind not in (None, "regressor" if spec.data.dataset.task.is_regression else "classifier"):
        raise _wrong_task(spec)
    if config.metric and config.metric.needs_probabilities and not _gives_odds(estimator):
        raise InputError(
            f"{config.metric} needs probabilities, and {name} has no predict_proba. Choose "
            "another metric or method.estimator."
        )
    takes_weights = "sample_weight" in inspect.signature(estimator.fit).parameters
    if spec.data.dataset.weights is not None and not takes_weights:
        raise InputError(
            f"data.weight cannot reach {name}, whose fit takes no sample_weight. Choose another "
            "method.estimator, or remove data.weight."
        )
    if config.class_weight and not takes_weights:
        raise InputError(
            f"class_weight cannot reach {name}, whose fit takes no sample_weight. Set "
            "class_weight to null for this run, and weight the classes in method.params."
        )


def _gives_odds(estimator: Any) -> bool:
    return hasattr(estimator, "predict_proba")


def _wrong_task(spec: RunSpec) -> InputError:
    name, is_regression = str(spec.config.method["estimator"]), spec.data.dataset.task.is_regression
    task, wrong, right = "classification", "Regressor", "Classifier"
    if is_regression:
        task, wrong, right = "regression", right, wrong
    other = name.replace(wrong, right) if wrong in name else f"a {right.lower()}"
    return InputError(
        f"This task is a {task}, and {name} is no {right.lower()}. Set method.estimator to "
        f"{other}, or change data.task."
    )


class _RetrainRecorder(PDSRecorder):
    """Records the predicted class in a column after the logits, as it need not be their argmax."""

    def blank_predictions(self, runs: int, rows: int) -> np.ndarray:
        if self.scoring.keeps_outputs:
            return np.zeros((runs, rows, self.stream.task.outputs + 1))
        return super().blank_predictions(runs, rows)

    def beside_truth(self, ids: np.ndarray, predicted: np.ndarray) -> Scored:
        if not self.scoring.keeps_outputs or predicted.shape[-1] == self.stream.task.outputs:
            return super().beside_truth(ids, predicted)
        scored = super().beside_truth(ids, predicted[..., :-1])
        return dataclasses.replace(scored, predicted=predicted[..., -1].astype(np.int32))


def _refit(spec: RetrainSpec, watcher: Watcher) -> TrainedRun:
    """Refit and score the estimator in each period. A fit's time counts for the period served."""
    config, data, stream = spec.config, spec.data, spec.data.host
    on_rows = functools.partial(watcher.report_features, spec)
    x = cached_features(data.frozen, data.dataset, on_rows) if data.frozen else data.dataset.x
    rows: Any = _frame_rows(x) if config.method["frame"] else x.__getitem__
    prepared = jax.tree.map(np.asarray, spec.protocol.prepare(seed_of(config.seed), data.padded))
    revealed, offsets = prepared["feedback"].history, prepared["feedback"].revealed_offsets
    recorder = _RetrainRecorder(stream, spec.scoring, config.protocol["window"], trains=True)
    log, started, was_stopped = recorder.new_log(1), time.perf_counter(), False
    for period in range(1, stream.periods + 1):
        if watcher.stop.is_set():
            raise Interrupted
        first = max(period - (config.method["window"] or period), 0)
        ids = revealed[offsets[first] : offsets[period]]
        # If no label has arrived since the last fit, keep that fit.
        is_due = period == 1 or offsets[period] > offsets[period - 1]
        try:
            began = time.perf_counter()
            if is_due:
                ids = np.sort(np.concatenate([ids, stream.regression.rows(0)]))
                predict = _fitted(spec, rows(ids), ids)
            seconds = time.perf_counter() - began
            recorder.record_scores(log, predict(rows(recorder.rows_to_score(log)))[None])
        except InputError:
            raise
        except Exception as error:  # Each library has its own, such as LightGBMError.
            raise InputError(
                f"{config.method['estimator']} failed before period {period}, with {len(ids):,} "
                f"labelled rows: {' '.join(str(error).split())[:300].rstrip('.')}. Check "
                "method.params and method.window."
            ) from error
        report = {"period": period + 1, "loss_total": np.nan, "diverged_at": -1}
        arrays = {name: np.array([value]) for name, value in report.items()}
        recorder.record_chunk(log, arrays | {"updates": log["updates"] + is_due}, seconds)
        if was_stopped := watcher.report_chunk(spec, recorder, log, 0):
            break
    log["run_seconds"] += time.perf_counter() - started
    notes: tuple[str, ...] = ()
    if spec.scoring.keeps_outputs and not _gives_odds(spec.estimator()):
        notes = ("The estimator has no predict_proba, so its saved probabilities are 0 or 1.",)
    snapshot = Snapshot({}, {name: array[0, ...] for name, array in log.items()}, notes)
    devices = tuple(jax.local_devices()[:1])
    return TrainedRun(spec, snapshot, {}, recorder, prepared, devices, 1, 0.0, was_stopped)


def _frame_rows(x: Any) -> Callable[[np.ndarray], Any]:
    """Return a function from ids to a data frame of `TabularRows` `x`, encoded for tree models."""
    import pandas as pd

    columns: dict[str, Any] = {f"category_{n}": pd.Categorical(c) for n, c in enumerate(x.codes.T)}
    columns |= {f"number_{n}": z for n, z in enumerate(x.z.T)}
    columns |= {f"missing_{n}": flags for n, flags in enumerate(x.flags.T)}
    if x.cycles:
        dates = pd.to_datetime(x.days, unit="D")
        calendar = {
            "hour": 24 * (x.days % 1),
            "weekday": dates.day_of_week,
            "day": dates.day_of_year,
        }
        columns |= calendar | {"days": x.days}
    return pd.DataFrame(columns).take


def _fitted(
    spec: RetrainSpec, x: np.ndarray, ids: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """Fit a new estimator, and return a function that predicts rows in the recorder's format."""
    estimator, stream, y = spec.estimator(), spec.data.host, spec.data.y[ids]
    weights = spec.data.dataset.weights
    weighted = {} if weights is None else {"sample_weight": weights[ids]}

    def ask(what: str, rows: np.ndarray) -> np.ndarray:
        with warnings.catch_warnings():  # LightGBM warns about feature names that it made up.
            warnings.filterwarnings("ignore", "X does not have valid feature names")
            answer = np.asarray(getattr(estimator, what)(rows), float).reshape(len(rows), -1)
        if not np.isfinite(answer).all():
            raise ValueError(f"its {what} gave a value that is not finite")
        return answer if what == "predict_proba" else answer.reshape(len(rows))

    if stream.task.is_regression:
        estimator.fit(x, y, **weighted)
        if hasattr(estimator, "classes_"):
            raise _wrong_task(spec)
        return lambda rows: (ask("predict", rows) - stream.target_mean) / stream.target_scale

    # Some libraries want classes numbered without gaps, and most refuse a single one.
    seen, codes, counts = np.unique(y.astype(int), return_inverse=True, return_counts=True)
    if len(seen) > 1:
        given = weights_by_number(spec.config.class_weight, spec.data.dataset.classes)
        each = np.take(given, seen) if isinstance(given, tuple) else len(y) / len(seen) / counts
        if given:
            weighted = {"sample_weight": each[codes] * weighted.get("sample_weight", 1)}
        estimator.fit(x, codes, **weighted)

    def predict(rows: np.ndarray) -> np.ndarray:
        chosen = ask("predict", rows) if len(seen) > 1 else np.zeros(len(rows))
        if not np.isin(chosen, range(len(seen))).all():
            raise _wrong_task(spec)
        classes = seen[chosen.astype(int)]
        if not spec.scoring.keeps_outputs:
            return classes
        shares = np.eye(stream.task.outputs)[classes]
        if len(seen) > 1 and _gives_odds(estimator):
            shares[:, seen] = ask("predict_proba", rows)
        return np.column_stack([np.log(np.maximum(shares, _LEAST_PROBABILITY)), classes])

    return predict
