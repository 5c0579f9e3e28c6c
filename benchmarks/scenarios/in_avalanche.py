"""A scenario in Avalanche 0.6, a batch an experience, with its logging and metrics off."""

import time
from collections.abc import Mapping

import numpy as np
import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from avalanche.models import SlimResNet18
from avalanche.training import DER, Naive
from avalanche.training.plugins import EvaluationPlugin, MIRPlugin, ReplayPlugin
from avalanche.training.storage_policy import ReservoirSamplingBuffer
from avalanche.training.templates import SupervisedTemplate
from torch import nn

from benchmarks.tables.in_torch import DEVICE


def network(name: str, classes: int) -> nn.Module:
    """With its weights drawn as ocljax draws them."""
    if name == "mlp":
        hidden = nn.Linear(784, 400), nn.ReLU(), nn.Linear(400, 400), nn.ReLU()
        model = nn.Sequential(*hidden, nn.Linear(400, classes))
    else:
        model = SlimResNet18(classes)
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            nn.init.zeros_(layer.bias)
        elif isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out")
    return model.to(DEVICE)


def strategy_for(config: dict, classes: int) -> SupervisedTemplate:
    model, method = network(config["model"]["name"], classes), config["method"]
    batch, memory = config["batch_size"], config["protocol"]["memory"]
    common = {
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), config["optimizer"]["lr"], fused=True),
        "criterion": nn.CrossEntropyLoss(),
        "train_mb_size": batch,
        "evaluator": EvaluationPlugin(loggers=[]),
        "device": DEVICE,
    }
    if method["name"] == "der++":
        return DER(**common, mem_size=memory, alpha=method["alpha"], beta=method["beta"])
    plugins = {
        "nbo": [],
        "er": [ReplayPlugin(memory, storage_policy=ReservoirSamplingBuffer(memory))],
        "mir": [MIRPlugin(batch, memory, subsample=5 * batch)],
    }
    return Naive(**common, plugins=plugins[method["name"]])


def run(data: Mapping[str, np.ndarray], config: dict) -> tuple[float, np.ndarray]:
    """The loop's seconds, and the accuracy after each task on each, for a result's `config`."""
    torch.manual_seed(config["seed"])
    x, y = torch.as_tensor(data["x"]), torch.as_tensor(data["y"])
    if x.ndim == 4:
        mean, sd = (torch.tensor(config["model"][key]) for key in ("mean", "sd"))
        x = ((x / 255 - mean) / sd).permute(0, 3, 1, 2).contiguous()
    strategy, tests = strategy_for(config, int(y.max()) + 1), x[data["test"]].to(DEVICE)
    tasks = []
    for ids in data["train"]:
        # Avalanche's strategies expect a task label, which is always 0 with a single head.
        attributes = [
            DataAttribute(y[ids].tolist(), "targets"),
            DataAttribute([0] * len(ids), "targets_task_labels", use_in_getitem=True),
        ]
        table = torch.utils.data.TensorDataset(x[ids], y[ids])
        tasks.append(AvalancheDataset([table], data_attributes=attributes))
    started, matrix = time.perf_counter(), []
    for task in benchmark_from_datasets(train=tasks).train_stream:
        for batch in split_online_stream(
            [task], config["batch_size"], shuffle=False, drop_last=False
        ):
            strategy.train(batch, num_workers=0)
        strategy.model.eval()
        with torch.no_grad():
            predicted = torch.stack([strategy.model(rows).argmax(-1) for rows in tests]).cpu()
        matrix.append((predicted == y[data["test"]]).float().mean(1))
    return time.perf_counter() - started, np.array(matrix)
