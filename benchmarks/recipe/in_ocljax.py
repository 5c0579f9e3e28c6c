"""ocljax at its defaults, with every label revealed and no row held out."""

import numpy as np

import ocljax
from benchmarks.recipe.streams import BATCH, Stream
from ocljax.runner import run_spec


def config_for(stream: Stream, protocol: str, model: str = "tabular") -> dict:
    config = stream.config() | {"model": model, "protocol": {"name": protocol, "alpha": 1}}
    config["data"]["holdout"] = 0
    return config | ({"batch_size": BATCH} if protocol == "realtime" else {})


def run(stream: Stream, protocol: str, model: str, seed: int) -> ocljax.Result:
    return ocljax.run(config_for(stream, protocol, model), {"seed": seed})


def warmup_and_history(stream: Stream) -> tuple[int, np.ndarray]:
    """The leading rows that are not scored in real time, and every row's label history."""
    dataset = run_spec(config_for(stream, "realtime")).data.dataset
    return dataset.warmup, dataset.x.right
