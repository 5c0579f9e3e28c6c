"""The first model, and one period of the protocol, by the programs that a backtest runs."""

import dataclasses
from dataclasses import dataclass

import jax
import numpy as np

from ocljax.config.models import build_model
from ocljax.config.schema import Config
from ocljax.core.errors import InputError
from ocljax.core.trees import by_name
from ocljax.data.dataset import Dataset
from ocljax.live.network import Network
from ocljax.live.records import Version
from ocljax.live.state_folder import StateFolder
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
    first = _candidate(trained)
    if first.diverged:
        raise InputError("The first model's training diverged. Lower initial.optimizer.lr.")
    return first


def train_next(
    folder: StateFolder, parent: Version, serving: Network, dataset: Dataset, tell: Callback | None
) -> Candidate:
    """Go on from the serving version, through the stream's last period."""
    spec, period = _spec(serving.config, dataset), len(dataset.split.train) - 1
    stored = folder.tensors(f"versions/{parent.number}/method.safetensors")
    weights = under("trained/", stored) or by_name(serving.weights)
    if dataset.task.classes != serving.classes:
        # A new class gets fresh weights beside the old ones.
        init, example = (
            build_model(spec.config.model, dataset.task.outputs).init,
            spec.data.host.example(),
        )
        fresh = jax.device_get(jax.jit(init)(jax.random.key(spec.config.seed), example))
        weights = by_name(filled(fresh, weights))
    carried = {name: array for name, array in stored.items() if not name.startswith("trained/")}
    if unmatched := _carried(spec.functions.state).keys() ^ carried.keys():
        raise misfit(min(unmatched))
    state = {
        **{WEIGHTS + name: array for name, array in weights.items()},
        **{"learning/" * name.startswith("extra") + name: x for name, x in carried.items()},
        "learning/updates": np.int32(parent.updates),
        "period": np.int32(period),
    }

    def of_this_period(progress: Progress) -> None:
        assert tell
        tell(
            dataclasses.replace(progress, id=str(period), done=progress.done + 1 - period, total=1)
        )

    start = Snapshot(state, {"position": np.array(period - 1), "scored": np.array(period)})
    (trained,) = Runner(callback=tell and of_this_period).train(
        [spec], {spec.id: start}, states=True
    )
    return _candidate(trained)


def _spec(config: Config, dataset: Dataset) -> RunSpec:
    # The rows that a user has labelled are the ones that are revealed.
    config = dataclasses.replace(config, protocol=config.protocol.but(alpha=1.0))
    return make_spec(config, RunData(dataset))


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
