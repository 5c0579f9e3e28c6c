"""Real-time ER as a bare `lax.scan` over ids that NumPy made: the floor for the engine.

It predicts from its training pass. A grid maps 16 rates over one plan, on a thread for each core.
"""

import functools
import itertools
import os
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import optax

from benchmarks.tables.work import GRID, Measure

_OPTIONS = {"xla_cpu_enable_concurrency_optimized_scheduler": False}
_MAPPED = 16


def forward(params: Any, x: jax.Array) -> jax.Array:
    for w, b in params[:-1]:
        x = jax.nn.relu(x @ w + b)
    return x @ params[-1][0] + params[-1][1]


def run(rate: jax.Array, params: Any, x: jax.Array, y: jax.Array, ids: jax.Array) -> jax.Array:
    optimizer = optax.sgd(rate, momentum=0.9)

    def loss(params: Any, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
        outputs = forward(params, x[ids])
        return optax.softmax_cross_entropy(outputs, jax.nn.one_hot(y[ids], 4)).mean(), outputs[:10]

    def step(state: Any, ids: jax.Array) -> tuple[Any, jax.Array]:
        params, opt_state = state
        grads, outputs = jax.grad(loss, has_aux=True)(params, ids)
        updates, opt_state = optimizer.update(grads, opt_state)
        return (optax.apply_updates(params, updates), opt_state), outputs

    outputs = jax.lax.scan(step, (params, optimizer.init(params)), ids)[1]
    return (outputs.argmax(-1) == y[ids[:, :10]]).mean()


_jit = functools.partial(
    jax.jit, compiler_options=_OPTIONS if jax.default_backend() == "cpu" else {}
)
_one, _mapped = _jit(run), _jit(jax.vmap(run, (0, None, None, None, None)))


def accuracy(data: Mapping[str, np.ndarray], seed: int, rates: float | Sequence[float]) -> float:
    rng, x, y = np.random.default_rng(seed), data["stream_x"], data["y"].astype(np.int32)
    params = [
        (np.float32(rng.uniform(-1, 1, (rows, columns)) / rows**0.5), np.zeros(columns, "float32"))
        for rows, columns in itertools.pairwise((x.shape[1], 64, 64, 4))
    ]
    new = np.arange(len(y) // 10 * 10).reshape(-1, 10)
    replay = rng.integers(np.maximum(new[:, :1] - 1000, 0), np.maximum(new[:, :1], 1), new.shape)
    ids = np.hstack([new, replay]).astype(np.int32)
    return float(
        np.mean((_mapped if np.ndim(rates) else _one)(np.float32(rates), params, x, y, ids))
    )


def realtime(data: Mapping[str, np.ndarray]) -> Measure:
    started = time.perf_counter()
    found = accuracy(data, 0, 0.02)
    return Measure(time.perf_counter() - started, found)


def grid(data: Mapping[str, np.ndarray]) -> Measure:
    started, rates = time.perf_counter(), np.reshape(GRID["optimizer.lr"], (-1, _MAPPED))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        sets = itertools.product(GRID["seed"], rates)
        found = list(pool.map(lambda each: accuracy(data, *each), sets))
    return Measure(time.perf_counter() - started, float(np.mean(found)))
