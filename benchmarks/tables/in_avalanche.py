"""Real-time ER in Avalanche 0.6, with its logging and metrics off."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin, ReplayPlugin
from avalanche.training.storage_policy import ExemplarsBuffer

from benchmarks.tables.in_torch import DEVICE, network
from benchmarks.tables.work import Measure


class Newest(ExemplarsBuffer):
    """A FIFO memory, which Avalanche lacks."""

    def post_adapt(self, agent: Any, experience: Any) -> None:
        self.buffer = self.buffer.concat(experience.dataset)
        self.resize(agent, self.max_size)

    def update(self, strategy: Any, **_: Any) -> None:
        self.post_adapt(strategy, strategy.experience)

    def resize(self, strategy: Any, new_size: int) -> None:
        held = len(self.buffer)
        self.buffer = self.buffer.subset(range(max(held - new_size, 0), held))


def realtime(data: Mapping[str, np.ndarray]) -> Measure:
    x, y = torch.as_tensor(data["stream_x"]), torch.as_tensor(data["y"])
    # The third column is the task label that Avalanche's strategies expect.
    table = torch.utils.data.TensorDataset(x, y, torch.zeros_like(y))
    rows = AvalancheDataset([table], data_attributes=[DataAttribute(y.tolist(), "targets")])
    stream = benchmark_from_datasets(train=[rows]).train_stream
    model = network(x.shape[1], 0)
    strategy = Naive(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, fused=True),
        train_mb_size=10,
        plugins=[ReplayPlugin(1000, batch_size=10, batch_size_mem=10, storage_policy=Newest(1000))],
        evaluator=EvaluationPlugin(loggers=[]),
        device=DEVICE,
    )
    started, right, x, y = time.perf_counter(), 0, x.to(DEVICE), y.to(DEVICE)
    batches = split_online_stream(stream, 10, shuffle=False, drop_last=False)
    for first, experience in zip(range(0, len(y), 10), batches, strict=True):
        with torch.no_grad():
            right += (model(x[first : first + 10]).argmax(1) == y[first : first + 10]).sum()
        strategy.train(experience, num_workers=0)
    accuracy = int(right) / len(y)
    return Measure(time.perf_counter() - started, accuracy)
