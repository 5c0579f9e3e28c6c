"""The bike grids in PyTorch, with many runs in each matrix product.

`BENCH_RUNS` runs are trained at once, in each of `BENCH_PROCESSES` processes that share the cores.
"""

import functools
import itertools
import multiprocessing
import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from benchmarks.tables.in_torch import DEVICE, tensors
from benchmarks.tables.work import GRID, HEADS_GRID, PDS_GRID, Measure, features

Data = Mapping[str, np.ndarray]
Layers = list[torch.Tensor]


def networks(inputs: int, count: int, hidden: tuple[int, ...] = (64, 64)) -> Layers:
    """Kernels and biases in turn, each with a leading axis of runs."""
    layers = []
    for rows, columns in itertools.pairwise((inputs, *hidden, 4)):
        kernel = (2 * torch.rand(count, rows, columns, device=DEVICE) - 1) / rows**0.5
        layers += [kernel, torch.zeros(count, 1, columns, device=DEVICE)]
    return [layer.requires_grad_() for layer in layers]


def forward(layers: Layers, x: torch.Tensor) -> torch.Tensor:
    for kernel, bias in zip(layers[:-2:2], layers[1:-2:2], strict=True):
        x = torch.baddbmm(bias, x, kernel).relu_()
    return torch.baddbmm(layers[-1], x, layers[-2])


def gradients(layers: Layers, outputs: torch.Tensor, y: torch.Tensor) -> Sequence[torch.Tensor]:
    loss = cross_entropy(outputs.mT, y, reduction="sum") / y.shape[1]
    return torch.autograd.grad(loss, layers)


def stepper(kind: Callable, layers: Layers, rates: Sequence[float]) -> Callable:
    """A fused optimiser with a group for each rate, over views of the stacked layers."""
    views = list(zip(*(layer.detach().chunk(len(rates)) for layer in layers), strict=True))
    groups = [{"params": own, "lr": rate} for own, rate in zip(views, rates, strict=True)]
    optimizer = kind(groups, fused=True)

    def step(grads: Sequence[torch.Tensor]) -> None:
        for number, grad in enumerate(grads):
            for own, part in zip(views, grad.contiguous().chunk(len(rates)), strict=True):
                own[number].grad = part
        optimizer.step()

    return step


def realtime(
    data: Data, rates: Sequence[float], seeds: int, hidden: tuple[int, ...] = (64, 64)
) -> float:
    x, y = (tensors(data)[name] for name in ("stream_x", "y"))
    runs, right = len(rates) * seeds, 0
    layers = networks(x.shape[1], runs, hidden)
    step = stepper(functools.partial(torch.optim.SGD, momentum=0.9), layers, rates)
    for first in range(0, len(y), 10):
        ids = new = torch.arange(first, min(first + 10, len(y)), device=DEVICE).expand(runs, -1)
        if first:
            replay = torch.randint(max(first - 1000, 0), first, (runs, 10), device=DEVICE)
            ids = torch.cat([new, replay], 1)
        outputs, labels = forward(layers, x[ids]), y[ids]
        right += (outputs.argmax(2) == labels)[:, : new.shape[1]].sum()
        step(gradients(layers, outputs, labels))
    return int(right) / len(y) / runs


def project(grads: list[Sequence[torch.Tensor]]) -> list[torch.Tensor]:
    """GEM-PDS's projection for every run, from the inner products of its three gradients."""
    flat = torch.cat([g.flatten(1) for own in grads for g in own], 1).unflatten(1, (3, -1))
    gram = flat @ flat.mT
    n1, n2 = (gram[:, i, i].sqrt().clamp_min(1e-30) for i in (1, 2))
    a, d, c = gram[:, 0, 1] / n1, gram[:, 0, 2] / n2, gram[:, 1, 2] / n1 / n2
    both = torch.stack([a - d * c, d - a * c], 1) / (1 - c * c).clamp_min(1e-6)[:, None]
    off = torch.where(((d < 0) & (a - d * c >= 0))[:, None], torch.stack([0 * d, d], 1), both)
    off = torch.where(((a < 0) & (d - a * c >= 0))[:, None], torch.stack([a, 0 * a], 1), off)
    off = off * ((a < 0) | (d < 0))[:, None] / torch.stack([n1, n2], 1)
    projected = torch.cat([torch.ones_like(a)[:, None], -off], 1)[:, None] @ flat
    parts = projected[:, 0].split([g[0].numel() for g in grads[0]], 1)
    return [part.reshape(g.shape) for part, g in zip(parts, grads[0], strict=True)]


def pds(data: Data, rates: Sequence[float], seeds: int, method: str) -> float:
    """As `in_torch.Periods`. The runs of one seed share their initial model."""
    parts, runs = tensors(data), len(rates) * seeds
    x, y = parts["x"], parts["y"]

    def shuffled(ids: torch.Tensor) -> torch.Tensor:
        return ids.gather(1, torch.rand(ids.shape, device=DEVICE).argsort(1))

    def erm(ids: torch.Tensor) -> Sequence[torch.Tensor]:
        return gradients(layers, forward(layers, x[ids]), y[ids])

    def gem(ids: torch.Tensor) -> Sequence[torch.Tensor]:
        pools = (recent, protected)
        draws = (p.gather(1, torch.randint(p.shape[1], (runs, 128), device=DEVICE)) for p in pools)
        return project([erm(ids), *map(erm, draws)])

    def train(ids: torch.Tensor, epochs: int, rule: Callable, rates: Sequence[float]) -> None:
        step = stepper(torch.optim.Adam, layers, rates)
        for _ in range(epochs):
            for batch in shuffled(ids).split(32, 1):
                step(rule(batch))

    layers = networks(x.shape[1], seeds)
    first = torch.cat([parts["train_0"], parts["regression_train"]])
    train(first.expand(seeds, -1), 30, erm, [1e-3])
    layers = [layer.detach().repeat(len(rates), 1, 1).requires_grad_() for layer in layers]
    labelled, online = [parts["train_0"].expand(runs, -1)], []
    protected = parts["regression_train"].expand(runs, -1)
    for t in range(1, sum(name.startswith("train_") for name in parts)):
        rows, heldout = parts[f"train_{t}"], (f"heldout_{s}" for s in range(max(t - 3, 0), t))
        scored = [rows, parts["regression_test"], *(parts[name] for name in heldout)]
        with torch.no_grad():
            hits = [forward(layers, x[i].expand(runs, -1, -1)).argmax(2) == y[i] for i in scored]
        accuracies = [right.float().mean(1) for right in hits]
        online.append(accuracies[0])
        new = shuffled(rows.expand(runs, -1))[:, : round(len(rows) / 2)]
        recent = torch.cat(labelled[-3:], 1)
        if method == "er-fifo":
            train(torch.cat([new, recent, protected], 1), 10, erm, rates)
        else:
            train(new, 10, gem, rates)
        labelled.append(new)
    return float(torch.stack(online).mean())


@functools.cache
def _workers() -> ProcessPoolExecutor:
    """Already started, and with PyTorch loaded."""
    count = int(os.environ["BENCH_PROCESSES"])
    threads = max((os.cpu_count() or 1) // count, 1)
    context = multiprocessing.get_context("spawn")
    workers = ProcessPoolExecutor(count, context, _start_worker, (threads,))
    list(workers.map(time.sleep, [0.5] * 2 * count))
    return workers


def _start_worker(threads: int) -> None:
    torch.set_num_threads(threads)
    rows = {"stream_x": np.zeros((20, 2), np.float32), "y": np.zeros(20, np.int64)}
    realtime(rows, [0.1], 1)


def _sweep(train: Callable[..., float], data: Data, grid: Mapping[str, list]) -> Measure:
    """A set of runs has every rate, or as many as it has room for, and some seeds of each."""
    rates, seeds = grid["optimizer.lr"], len(grid["seed"])
    at_once, workers = int(os.environ["BENCH_RUNS"]), _workers()
    # Without initial models to share, few rates a set make for fewer calls of the optimiser.
    each = seeds if grid is not PDS_GRID else max(at_once // len(rates), 1)
    count = at_once // each
    sets = [rates[i : i + count] for i in range(0, len(rates), count)] * (seeds // each)
    started = time.perf_counter()
    accuracies = list(workers.map(functools.partial(train, dict(data), seeds=each), sets))
    return Measure(time.perf_counter() - started, float(np.mean(accuracies)))


def grid(data: Data) -> Measure:
    return _sweep(realtime, data, GRID)


def heads(data: Data) -> Measure:
    return _sweep(functools.partial(realtime, hidden=()), features(), HEADS_GRID)


def pds_grid(data: Data, method: str) -> Measure:
    return _sweep(functools.partial(pds, method=method), data, PDS_GRID)
