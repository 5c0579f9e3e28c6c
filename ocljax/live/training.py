"""Trains a live model's first version and its updates, with the same programs as a backtest."""

import dataclasses
from dataclasses import dataclass

import jax
import numpy as np

from ocljax.config.methods import build_method
from ocljax.config.models import build_model
from ocljax.config.schema import Config
from ocljax.core.trees import by_name
from ocljax.data.dataset import Dataset
from ocljax.data.encode.label_history import Beside, Facts
from ocljax.live.storage.folder import StateFolder
from ocljax.live.storage.network import Network, load_network
from ocljax.live.storage.records import Version
from ocljax.live.storage.retained import Retained
from ocljax.protocols.interval import Band
from ocljax.runner import (
    WEIGHTS,
    Callback,
    Progress,
    RunData,
    Runner,
    RunSpec,
    Snapshot,
    TrainedRun,
    make_spec,
)
from ocljax.storage.arrays import Arrays, filled, misfit, under


@dataclass(frozen=True)
class Candidate:
    """A model that may be promoted.

    Attributes:
        method: The method's state, plus its training weights if they differ from the served ones.
    """

    network: Network
    method: Arrays
    updates: int
    diverged: bool

    def with_band(self, band: Band | None) -> "Candidate":
        return dataclasses.replace(self, network=dataclasses.replace(self.network, band=band))

    def save(self, folder: StateFolder, version: int) -> None:
        self.network.save(folder, version)
        folder.add_tensors(f"versions/{version}/method.safetensors", self.method)


def train_first(config: Config, dataset: Dataset, callback: Callback | None) -> Candidate:
    spec = live_spec(config, dataset)
    (trained,) = Runner(callback=callback).train([spec], until=0, states=True)
    first = np.sort(dataset.split.initial)
    band = Band.first(dataset.y[first], config.interval) if config.interval else None
    return _candidate(trained, _past_after(spec, None, first), band)


def train_on(
    folder: StateFolder,
    start: Version,
    config: Config,
    rows: Retained,
    periods: range,
    callback: Callback | None,
) -> Candidate:
    """Continue training the stored version `start` through `periods` of the stream."""
    # Only the `newest` pool distinguishes a period's own rows from older rows learned in it.
    dataset = rows.as_they_came() if "newest" in build_method(config.method).pools else rows.dataset
    network = load_network(folder, start, config, dataset.x)
    # Keep the target scaling that the weights were trained with, even if labels have changed since.
    spec = live_spec(config, dataclasses.replace(dataset, scaling=network.scaling))
    stored = folder.tensors(f"versions/{start.number}/method.safetensors")
    weights = under("trained/", stored) or by_name(network.weights)
    old, new = (own.model.get("categories") for own in (network.config, spec.config))
    if old != new and not config.model.user_code():
        from ocljax.models.table.tabular import regrown

        stored, weights = (regrown(arrays, old, new) for arrays in (stored, weights))
    if dataset.task.classes != network.classes:
        # A new class gets fresh weights beside the old ones.
        init = build_model(spec.config.model, dataset.task.outputs).init
        fresh = jax.jit(init)(jax.random.key(spec.config.seed), spec.data.host.example())
        weights = by_name(filled(jax.device_get(fresh), weights))
    carried = {name: array for name, array in stored.items() if not name.startswith("trained/")}
    if unmatched := _carried(spec.functions.state).keys() ^ carried.keys():
        raise misfit(min(unmatched))
    state = {
        **{WEIGHTS + name: array for name, array in weights.items()},
        **{"learning/" * name.startswith("extra") + name: x for name, x in carried.items()},
        "learning/updates": np.int32(start.updates),
        "period": np.int32(periods.start),
    }

    def of_these_periods(progress: Progress) -> None:
        assert callback
        done = progress.done + 1 - periods.start
        callback(dataclasses.replace(progress, id=str(periods[-1]), done=done, total=len(periods)))

    log = {"position": np.array(periods.start - 1), "scored": np.array(periods.start)}
    until = periods[-1] / (len(dataset.split.train) - 1)
    runner = Runner(callback=callback and of_these_periods)
    (trained,) = runner.train([spec], {spec.id: Snapshot(state, log)}, until, states=True)
    taught = np.concatenate([rows.dataset.split.train[period] for period in periods])
    return _candidate(trained, _past_after(spec, network.past, taught), network.band)


def live_spec(config: Config, dataset: Dataset) -> RunSpec:
    # The data set holds the labels that the user has given, each in the period that learns it.
    protocol = config.protocol.but(alpha=1.0, label_delay=0, reuse_heldout=False)
    return make_spec(dataclasses.replace(config, protocol=protocol), RunData(dataset))


def _carried(state: Arrays) -> Arrays:
    """The part of a run's state that is kept between updates: the method's state and memory."""
    arrays = {name.removeprefix("learning/"): array for name, array in state.items()}
    return {name: x for name, x in arrays.items() if name.partition("/")[0] in ("extra", "memory")}


def _past_after(spec: RunSpec, past: Facts | None, taught: np.ndarray) -> Facts | None:
    x, store, history = spec.data.dataset.x, spec.data.host.store, spec.data.dataset.history
    if not (history and isinstance(x, Beside)):
        return None
    do_count = store.known if store.weight is None else store.known & (store.weight > 0)
    new = Facts.of(x.left, store.y).take(taught[do_count[taught]])
    return history.trimmed(past.join(new) if past else new)


def _candidate(trained: TrainedRun, past: Facts | None, band: Band | None) -> Candidate:
    spec, state, stream = trained.spec, trained.snapshot.state, trained.spec.data.host
    method = _carried(state)
    if not spec.functions.method.serves_what_it_trains:
        method |= {f"trained/{name}": array for name, array in under(WEIGHTS, state).items()}
    scaling = (stream.target_mean.item(), stream.target_scale.item())
    weights = filled(spec.functions.served, trained.served)
    network = Network(spec.config, stream.task.classes, weights, scaling, past, band)
    return Candidate(
        network, method, int(state["learning/updates"]), bool(state["learning/diverged_at"] >= 0)
    )
