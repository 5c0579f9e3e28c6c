"""The search for a method and its settings, on the early periods only."""

import dataclasses
import importlib.util
import itertools
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ocljax.advice.backtests import Backtests
from ocljax.config.grid import expand
from ocljax.config.loading import ConfigSource, read_config
from ocljax.config.overrides import override, section_at
from ocljax.config.schema import Config, validate
from ocljax.core.errors import InputError
from ocljax.core.host_rows import cores
from ocljax.data.read.frame import normalised
from ocljax.data.read.reading import is_named_as_table
from ocljax.live.storage.settings import checked, read_settings
from ocljax.results.differences import difference_over_periods
from ocljax.results.leaderboard import leaderboard
from ocljax.results.result import Result
from ocljax.runner import Callback, RunData, Runner, RunSpec
from ocljax.runner.search import Halving, brackets, read_search
from ocljax.runner.sweep import SELECT_ON, SweepJob

_EARLY_SHARE, _FEWEST_EARLY, _FEWEST_LATER = 0.4, 2, 4
_FEWEST_HALVED, _FEWEST_FOR_AN_INTERVAL = 3, 5
_FEWEST_LABELS = 100
_HALVING = Halving(keep=0.5, first=0.25)
_METHODS = ("er-history", "er-fifo", "nbo")
_NO_UPDATES = ("retrain", "fbo", "iid-offline")
_RATE_FACTORS = (1, 0.1, 0.3, 3)
_DOMINANT = 0.8  # With more of one class than this, accuracy says little.
_EQUAL_CLASSES = ("balanced_accuracy", "macro_f1")
_LIVE_SOURCES = ("table", "images")
_TREE_ROWS_A_THREAD, _MOST_SKLEARN_CATEGORIES = 200_000, 255


@dataclass(frozen=True)
class Chosen:
    """The outcome of the search on the early periods.

    Attributes:
        early: The periods that the search scored on. `later` are the rest, which it never saw.
        given: The config as it came, before any tuning.
        trees: The config of the best retrained estimator, if one could be tried.
        was_searched: Whether `best` comes from the built-in search, not from the config's grid.
        live: The config's `live` section.
    """

    early: range
    later: range
    best: Config
    given: Config
    trees: Config | None
    was_searched: bool
    live: dict[str, Any]
    search: list[Result]
    notes: list[str]


def choose(
    backtests: Backtests,
    source: ConfigSource,
    overrides: Mapping[str, Any],
    callback: Callback | None,
) -> Chosen:
    notes = list[str]()
    raw, estimator = _completed(source, overrides, notes)
    data = backtests.whole(validate(raw))
    early, later = _parts(data.host.periods, raw.get("select_on"))
    _check_enough_labels(data, later)
    raw |= _as_live(raw, data, notes) | _objective(raw, data, early, notes)
    # Every run keeps its predictions, so that the search and the trials share their programs.
    raw["save"] = ["predictions"]
    given = validate(raw)
    is_seeds = isinstance(grid := raw.get("grid"), Mapping) and list(grid) == ["seed"]
    listed = expand(raw, {}) if raw.get("runs") or (grid and not is_seeds) else []
    _check_comparable(listed, given)
    rivals = [c for c in listed if c.method.name == "retrain"]
    rivals += [_retrained(raw, estimator)] if estimator else []
    learners = [c for c in listed if c.method.name not in _NO_UPDATES]

    configs = [*(learners or _around(raw)), *(rivals or _trees(raw, data, notes))]
    specs = {spec.id: spec for spec in (backtests.spec(config, early) for config in configs)}
    incumbent = None if learners else backtests.spec(given, early).id
    search = _searched(specs, incumbent, read_search(raw.get("search")), callback)
    ranked = [s.runs[0] for s in leaderboard(search) if "avg_online" in s.metrics]
    networks = [run for run in ranked if run.config["method"]["name"] != "retrain"]
    if not networks:
        reason = next((r.notes[-1] for r in search if r.status == "diverged"), None)
        raise InputError(
            f"No setting has a score on periods {early[0]} to {early[-1]}. "
            + (reason or f"The {given.metric} is undefined there: choose another metric.")
        )

    def as_given(run: Result) -> Config:
        config = specs[run.id].config
        data = config.data.but(initial_periods=given.data.get("initial_periods"))
        return dataclasses.replace(config, data=data)

    best = as_given(_winner(networks, incumbent))
    trees = next((as_given(r) for r in ranked if r.config["method"]["name"] == "retrain"), None)
    given = backtests.spec(given, early).config
    given = dataclasses.replace(given, data=best.data)
    return Chosen(
        early, later, best, given, trees, not learners, raw.get("live") or {}, search, notes
    )


def _completed(
    source: ConfigSource, overrides: Mapping[str, Any], notes: list[str]
) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The config as a live model would run it, and any estimator that it names as its method."""
    is_table = isinstance(source, str | os.PathLike) and is_named_as_table(Path(source))
    given = {"data": {"path": source}} if is_table else read_config(source)
    raw = override(given, overrides, unread=())
    data, protocol, method = (section_at(raw, key) for key in ("data", "protocol", "method"))
    if protocol.get("name", "pds") != "pds" or data.get("scenario"):
        raise InputError(
            "advise is for a model that is updated period by period. Set protocol.name=pds, "
            "without data.scenario; or compare methods with `ocljax sweep`."
        )
    if protocol.get("alpha", 1) != 1:
        notes.append("protocol.alpha is set aside: the advice starts from every label.")
    raw["protocol"] = protocol | {"alpha": 1, "reuse_heldout": True}
    if method.get("name") in _NO_UPDATES:
        del raw["method"]
    if not (raw.get("model") or data.get("text") or data.get("image")):
        raw["model"] = "mlp" if data.get("source") == "images" else "tabular"
    return raw, method if method.get("name") == "retrain" else None


def _parts(periods: int, select_on: Any) -> tuple[range, range]:
    if periods < (least := _FEWEST_EARLY + _FEWEST_LATER):
        raise InputError(
            f"advise needs at least {least} periods after the first, to choose on some and judge "
            f"on the others, and this stream has {periods}. Choose a shorter data.period."
        )
    share = SELECT_ON.validate(select_on, "select_on") or _EARLY_SHARE
    last = min(max(round(share * periods), _FEWEST_EARLY), periods - _FEWEST_LATER)
    # A first model from period 0 alone has much to learn, and would favour too high a rate.
    merged = max(min(last // 3, last - _FEWEST_HALVED), 0)
    return range(merged + 1, last + 1), range(last + 1, periods + 1)


def _check_enough_labels(data: RunData, later: range) -> None:
    """Refuse a stream whose later periods have too few labels to reveal any drift."""
    count = data.host.store.known[data.host.train.rows(later.start, later.stop)].sum()
    if count < _FEWEST_LABELS:
        raise InputError(
            f"advise judges on periods {later[0]} to {later[-1]}, which have {count} labelled "
            f"rows, and it needs {_FEWEST_LABELS}. Give it more, or lower select_on."
        )


def _as_live(raw: dict[str, Any], data: RunData, notes: list[str]) -> dict[str, Any]:
    """Refuse now what `init` would, and leave out the id column, which a live model never reads."""
    if validate(raw).data.name not in _LIVE_SOURCES:
        notes.append("`ocljax init` reads files: for that, set data.source=table and data.path.")
        return {}
    live, encoder = read_settings(raw).live, data.dataset.encoder
    if not (encoder and data.dataset.column):
        return {}
    checked([], live, encoder)
    if live.id is None:
        return {}
    try:
        data.dataset.column(live.id)
    except InputError as error:
        raise InputError(f"live.id: {error}") from None
    features = [n for n in encoder.inputs.names if normalised(n) != normalised(live.id)]
    if len(features) == len(encoder.inputs.names):
        return {}
    return {"data": section_at(raw, "data") | {"features": features}}


def _objective(
    raw: dict[str, Any], data: RunData, early: range, notes: list[str]
) -> dict[str, Any]:
    metric = raw.get("metric") or _metric_for(data, early, notes)
    is_balanced = metric in _EQUAL_CLASSES and not data.dataset.task.is_regression
    weights = raw.get("class_weight", "balanced" if is_balanced else None)
    return {"metric": metric, "class_weight": weights}


def _metric_for(data: RunData, early: range, notes: list[str]) -> str:
    if data.dataset.task.is_regression:
        return "mae"
    y = data.dataset.y[data.host.train.rows(0, early.stop)]
    counts = np.bincount(y[~np.isnan(y)].astype(int))
    if (share := counts.max() / counts.sum()) <= _DOMINANT:
        return "accuracy"
    notes.append(
        f"{share:.0%} of the early rows are of one class, so the metric is balanced accuracy. "
        "Set metric to choose another."
    )
    return "balanced_accuracy"


def _around(base: dict[str, Any]) -> list[Config]:
    """The default search grid: a few methods, at rates and epochs around the config's own.

    Each method must be compiled, but rates and epochs are traced, so varying them costs little.
    """
    own = validate(base)
    others = [validate(base | {"method": name}) for name in _METHODS if name != own.method.name]
    configs, rate, usual = [], own.optimizer.get("lr"), own.method.get("epochs") or 10
    for config, factor, epochs in itertools.product(
        [own, *others], _RATE_FACTORS, (usual, max(usual // 3, 1))
    ):
        optimizer = config.optimizer.but(lr=rate and float(f"{rate * factor:.6g}"))
        method = config.method.but(epochs=epochs)
        configs.append(dataclasses.replace(config, method=method, optimizer=optimizer))
    return configs


def _check_comparable(configs: list[Config], given: Config) -> None:
    def stream(config: Config) -> tuple[Any, ...]:
        return config.data.text, config.protocol.text, config.metric

    if any(stream(config) != stream(given) for config in configs):
        raise InputError(
            "advise searches the config's grid, which here varies the data, the protocol or the "
            "metric. Take those out of it, or set grid=null runs=null."
        )


def _trees(base: dict[str, Any], data: RunData, notes: list[str]) -> list[Config]:
    """Boosted trees as a practitioner would try them: two windows, by two losses or two sizes."""
    if not data.is_dense:
        return []
    is_regression = data.dataset.task.is_regression
    kind, params = "Regressor" if is_regression else "Classifier", dict[str, Any]()
    if importlib.util.find_spec("lightgbm"):
        name, absolute, small = f"lightgbm:LGBM{kind}", {"objective": "l1"}, {"num_leaves": 4}
        params["n_jobs"] = min(1 + len(data.dataset.y) // _TREE_ROWS_A_THREAD, cores())
    elif importlib.util.find_spec("sklearn"):
        name = f"sklearn.ensemble:HistGradientBoosting{kind}"
        absolute, small = {"loss": "absolute_error"}, {"max_leaf_nodes": 4}
        params["early_stopping"] = False
        counts = data.dataset.encoder.code_counts if data.dataset.encoder else None
        if max(counts or (), default=0) > _MOST_SKLEARN_CATEGORIES:
            params["categorical_features"] = None
    else:
        notes.append("To compare with retrained trees: pip install lightgbm")
        return []
    shared = {"name": "retrain", "estimator": name, "frame": data.dataset.inputs == "table"}
    methods = (
        shared | {"window": window, "params": params | own}
        for window in (None, 4)
        for own in ({}, absolute if is_regression else small)
    )
    return [_retrained(base, method) for method in methods]


def _retrained(base: dict[str, Any], method: dict[str, Any]) -> Config:
    """The config for a retrained estimator, whose own window replaces the memory limit."""
    protocol = base["protocol"] | {"memory": None, "eviction": None}
    return validate(base | {"method": method, "protocol": protocol})


def _searched(
    specs: dict[str, RunSpec],
    incumbent: str | None,
    search: Halving | None,
    callback: Callback | None,
) -> list[Result]:
    job = SweepJob(list(specs.values()), None, Runner(len(specs), callback), time.perf_counter())
    periods = job.specs[0].data.host.periods
    # Protect the user's setting from successive halving, unless there are too few periods for any
    # other to beat it clearly.
    halved = [p for p in job.specs if p.id != incumbent or periods < _FEWEST_FOR_AN_INTERVAL]
    return job.run(brackets(halved, search or _HALVING, None) if periods >= _FEWEST_HALVED else ())


def _winner(ranked: list[Result], incumbent: str | None) -> Result:
    """The best run if it clearly beats the user's setting, else that one: a lead may be luck."""
    best, own = ranked[0], next((run for run in ranked if run.id == incumbent), None)
    if own is None:
        return best
    # The first period scores the model that both start from.
    scores = (run.sign * np.array([run.curves["online"][1:]], float) for run in (best, own))
    return best if difference_over_periods(*scores).low > 0 else own


def written(config: Config, live: dict[str, Any]) -> dict[str, Any]:
    """The config for `best.yaml`: every model and training setting, and changed data settings."""
    whole = config.to_dict()
    whole["data"] = {
        k: v for k, v in whole["data"].items() if k in {"source", *config.data.changes}
    }
    whole["model"].pop("categories", None)  # Each reading of the data counts them anew.
    kept = {key: value for key, value in whole.items() if key not in ("save", "compute")}
    return kept | ({"live": live} if live else {})
