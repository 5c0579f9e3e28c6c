"""The bike grids in batched PyTorch: eager, and with each step compiled into one CUDA graph."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch.nn.functional import cross_entropy, pad

from benchmarks.accelerator.work import Grid
from benchmarks.tables import in_batched_torch as batched
from benchmarks.tables.in_torch import DEVICE, tensors

_MOST_STEPS = 4096


class Steps:
    """Trains every run on planned ids, -1 for padding. The host only replays a graph."""

    def __init__(self, layers: list, x: torch.Tensor, y: torch.Tensor, method: str) -> None:
        self.layers, self.x, self.y, self.method = layers, x, y, method
        runs, width = len(layers[0]), {"er": 20, "er-fifo": 32, "gem-pds": 288}[method]
        self.spec = torch.zeros(_MOST_STEPS, runs, width, dtype=torch.long, device=DEVICE)
        self.moments = [[torch.zeros_like(layer) for layer in layers] for _ in range(2)]
        self.rates, self.hits = torch.zeros(runs, 1, 1, device=DEVICE), x.new_zeros(runs)
        self.turn = torch.zeros(1, dtype=torch.long, device=DEVICE)
        self.step = self._step
        if DEVICE == "cuda":
            step, graph = torch.compile(self._step, dynamic=False), torch.cuda.CUDAGraph()
            for _ in range(3):
                step()
            with torch.cuda.graph(graph):
                step()
            self.step = graph.replay

    def run(self, spec: torch.Tensor, rates: torch.Tensor) -> None:
        """With a fresh optimiser."""
        torch._foreach_zero_([*self.moments[0], *self.moments[1], self.turn, self.hits])
        self.spec[: len(spec)], self.rates[:, 0, 0] = spec, rates
        for _ in range(len(spec)):
            self.step()

    def _gradient(self, ids: torch.Tensor) -> tuple[list, torch.Tensor]:
        def loss(layers: list) -> tuple[torch.Tensor, torch.Tensor]:
            outputs = batched.forward(layers, self.x[ids])
            each = cross_entropy(outputs.mT, self.y[ids], reduction="none")
            return ((each * (ids >= 0)).sum(1) / (ids >= 0).sum(1)).sum(), outputs

        return torch.func.grad(loss, has_aux=True)(self.layers)

    def _step(self) -> None:
        ids = self.spec[self.turn][0]
        if self.method == "gem-pds":
            grads = batched.project([self._gradient(i)[0] for i in ids.split([32, 128, 128], 1)])
        else:
            grads, outputs = self._gradient(ids)
        self.turn += 1
        if self.method == "er":
            self.hits += ((outputs.argmax(2) == self.y[ids]) & (ids >= 0))[:, :10].sum(1)
        for layer, grad, mean, square in zip(self.layers, grads, *self.moments, strict=True):
            if self.method == "er":
                layer -= self.rates * mean.mul_(0.9).add_(grad)
            else:
                spread = square.lerp_(grad**2, 0.001) / (1 - 0.999**self.turn)
                scale = self.rates / (1 - 0.9**self.turn) / (spread.sqrt() + 1e-8)
                layer -= scale * mean.lerp_(grad, 0.1)


def eager(row: Grid, data: dict[str, np.ndarray]) -> Callable[[], float]:
    train = functools.partial(batched.pds, method=row.method) if row.method else batched.realtime
    return lambda: train(data, row.grid["optimizer.lr"], len(row.grid["seed"]))


def graphed(row: Grid, data: dict[str, np.ndarray]) -> Callable[[], float]:
    parts = tensors(data)
    x, y = parts["x" if row.method else "stream_x"], parts["y"]
    rates = torch.tensor(row.grid["optimizer.lr"], device=DEVICE).repeat(len(row.grid["seed"]))
    layers = [layer.detach() for layer in batched.networks(x.shape[1], len(rates))]
    methods = {"er-fifo", row.method} if row.method else {"er"}
    steps = {method: Steps(layers, x, y, method) for method in methods}

    def sweep() -> float:
        fresh = batched.networks(x.shape[1], len(rates))
        torch._foreach_copy_(layers, [layer.detach() for layer in fresh])
        return _pds(steps, parts, rates, row.method) if row.method else _realtime(steps, rates)

    return sweep


def _realtime(steps: dict[str, Steps], rates: torch.Tensor) -> float:
    rows = len(steps["er"].y)
    new = pad(torch.arange(rows, device=DEVICE), (0, -rows % 10), value=-1).view(-1, 1, 10)
    first, noise = new[:, :, :1], torch.rand(len(new), len(rates), 10, device=DEVICE)
    replay = first - 1 - (noise * first.clamp(max=1000)).long()
    steps["er"].run(torch.cat([new.expand_as(replay), replay], 2), rates)
    return float(steps["er"].hits.mean()) / rows


def _pds(steps: dict[str, Steps], parts: dict, rates: torch.Tensor, method: str) -> float:
    """As `in_torch.Periods`."""
    runs, erm = len(rates), steps["er-fifo"]

    def shuffled(ids: torch.Tensor, times: int) -> torch.Tensor:
        order = torch.rand(times, *ids.shape, device=DEVICE).argsort(2)
        return ids.expand_as(order).gather(2, order)

    def epochs(ids: torch.Tensor, count: int) -> torch.Tensor:
        padded = pad(shuffled(ids, count), (0, -ids.shape[1] % 32), value=-1)
        return padded.unflatten(2, (-1, 32)).transpose(1, 2).flatten(0, 1)

    def drawn(pool: torch.Tensor, count: int) -> torch.Tensor:
        places = torch.randint(pool.shape[1], (count, runs, 128), device=DEVICE)
        return pool.expand(count, -1, -1).gather(2, places)

    labelled, online = [parts["train_0"].expand(runs, -1)], []
    protected = parts["regression_train"].expand(runs, -1)
    erm.run(epochs(torch.cat([labelled[0], protected], 1), 30), torch.full_like(rates, 1e-3))
    for t in range(1, sum(name.startswith("train_") for name in parts)):
        rows, heldout = parts[f"train_{t}"], (f"heldout_{s}" for s in range(max(t - 3, 0), t))
        ids = torch.cat([rows, parts["regression_test"], *(parts[name] for name in heldout)])
        hits = batched.forward(erm.layers, erm.x[ids].expand(runs, -1, -1)).argmax(2) == erm.y[ids]
        online.append(hits[:, : len(rows)].float().mean())
        new = shuffled(rows.expand(runs, -1), 1)[0, :, : round(len(rows) / 2)]
        recent = torch.cat(labelled[-3:], 1)
        if method == "er-fifo":
            erm.run(epochs(torch.cat([new, recent, protected], 1), 10), rates)
        else:
            spec = epochs(new, 10)
            draws = (drawn(pool, len(spec)) for pool in (recent, protected))
            steps[method].run(torch.cat([spec, *draws], 2), rates)
        labelled.append(new)
    return float(torch.stack(online).mean())
