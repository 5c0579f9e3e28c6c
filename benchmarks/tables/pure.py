"""`bike-realtime` through the pure layer: one run, its gradient, and a mapped grid."""

import functools
import time
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ocljax
from benchmarks.tables.work import GRID, Measure


def _scores(rate: jax.Array, key: jax.Array, stream: ocljax.Stream) -> tuple[jax.Array, jax.Array]:
    model = ocljax.mlp(stream.task.outputs)
    protocol = ocljax.realtime(model, ocljax.er(), optax.sgd(rate, 0.9))
    state = protocol.init(key, stream, model.start(key, stream.example()))
    metrics = protocol.metrics(protocol.run(state, stream)[1])
    return metrics["online_loss"], metrics["avg_online"]


_RUN = jax.jit(_scores)
_GRADIENT = jax.jit(jax.grad(_scores, has_aux=True))
_GRID = jax.jit(jax.vmap(jax.vmap(_scores, (0, None, None)), (None, 0, None)))


@functools.cache
def _stream(years: int) -> ocljax.Stream:
    store = ocljax.load_stream("bike-realtime").store
    x, y = np.tile(store.x, (years, 1)), np.tile(store.y, years)
    return ocljax.make_stream(x, y, np.ones(len(y), int), classes=4, holdout=0.0)


def _timed(function: Callable, *arguments: object) -> Measure:
    started = time.perf_counter()
    accuracy = float(jax.block_until_ready(function(*arguments))[1].mean())
    return Measure(time.perf_counter() - started, accuracy)


def run(data: Mapping[str, np.ndarray]) -> Measure:
    return _timed(_RUN, 0.02, jax.random.key(0), _stream(1))


def gradient(data: Mapping[str, np.ndarray], years: str) -> Measure:
    return _timed(_GRADIENT, 0.02, jax.random.key(0), _stream(int(years)))


def grid(data: Mapping[str, np.ndarray]) -> Measure:
    keys = jax.vmap(jax.random.key)(jnp.array(GRID["seed"]))
    return _timed(_GRID, jnp.array(GRID["optimizer.lr"]), keys, _stream(1))
