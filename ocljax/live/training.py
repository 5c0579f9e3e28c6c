"""The first model, and later periods of the protocol, by the programs that a backtest runs."""

import dataclasses
from dataclasses import dataclass

import jax
import numpy as np

from ocljax.config.models import build_model
from ocljax.config.schema import Config
from ocljax.core.trees import by_name
from ocljax.data.dataset import Dataset
from ocljax.live.storage.folder import StateFolder
from ocljax.live.storage.network import Network, load_network
from ocljax.live.storage.records import Version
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
        method: The method's own state, and the weights that it trains if it serves others.
    """

    network: Network
    method: Arrays
    updates: int
    diverged: bool

    def save(self, folder: StateFolder, version: int) -> None:
        self.network.save(folder, version)
        folder.add_tensors(f"versions/{version}/method.safetensors", self.method)


def train_first(config: Config, dataset: Dataset, callback: Callback | None) -> Candidate:
    (trained,) = Runner(callback=callback).train([_spec(config, dataset)], until=0, states=True)
    return _candidate(trained)


def train_on(
    folder: StateFolder,
    start: Version,
    config: Config,
    dataset: Dataset,
    periods: range,
    callback: Callback | None,
) -> Candidate:
    """Go on from a stored version, through those periods of the stream."""
    network = load_network(folder, start, config, dataset.x)
    # The weights were trained for this scale, whatever labels have been added or corrected since.
    spec = _spec(config, dataclasses.replace(dataset, scaling=network.scaling))
    stored = folder.tensors(f"versions/{start.number}/method.safetensors")
    weights = under("trained/", stored) or by_name(network.weights)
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
    return _candidate(trained)


def _spec(config: Config, dataset: Dataset) -> RunSpec:
    # The data set holds the labels that the user has given, each in the period that learns it.
    protocol = config.protocol.but(alpha=1.0, label_delay=0, reuse_heldout=False)
    return make_spec(dataclasses.replace(config, protocol=protocol), RunData(dataset))


def _carried(state: Arrays) -> Arrays:
    """The method's own state, and any memory."""
    arrays = {name.removeprefix("learning/"): array for name, array in state.items()}
    return {name: x for name, x in arrays.items() if name.partition("/")[0] in ("extra", "memory")}


def _candidate(trained: TrainedRun) -> Candidate:
    spec, state, stream = trained.spec, trained.snapshot.state, trained.spec.data.host
    method = _carried(state)
    if not spec.functions.method.serves_what_it_trains:
        method |= {f"trained/{name}": array for name, array in under(WEIGHTS, state).items()}
    scaling = (stream.target_mean.item(), stream.target_scale.item())
    weights = filled(spec.functions.served, trained.served)
    network = Network(spec.config, stream.task.classes, weights, scaling)
    return Candidate(
        network, method, int(state["learning/updates"]), bool(state["learning/diverged_at"] >= 0)
    )
