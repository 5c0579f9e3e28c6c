"""Plans: NumPy's are JAX's, cutting them changes nothing, and they foresee the memory."""

import dataclasses

import jax
import numpy as np
import optax
import pytest

import ocljax
from ocljax.core.trees import by_name
from ocljax.protocols.protocol import position_of

X = np.random.default_rng(0).normal(size=(300, 2)).astype(np.float32)
STREAM = ocljax.make_stream(X, X[:, 0] > 0, period=np.arange(300) // 75, classes=2)
STREAM = jax.device_get(STREAM.delayed(np.arange(300) % 4))
MODEL, KEY = ocljax.linear(2), jax.random.key(0)
DRAWS = {
    "new": ocljax.Epoch(),
    "replay": ocljax.Sample("recent", 2, replace=False),
    "waiting": ocljax.Sample("pending"),
}


def started(make, method, **settings):
    protocol = make(MODEL, method, optax.sgd(0.1), batch_size=4, alpha=0.75, **settings)
    return protocol, jax.device_get(protocol.init(KEY, STREAM, MODEL.init(KEY, STREAM.example())))


def in_real_time(eviction):
    method = dataclasses.replace(ocljax.er(steps="3/2"), draws=DRAWS)
    return started(ocljax.realtime, method, memory=7, eviction=eviction, complexity="4/3")


@pytest.mark.parametrize("eviction", ["fifo", "reservoir", None])
def test_numpy_plans_what_jax_does(eviction):
    protocol, state = in_real_time(eviction) if eviction else started(ocljax.pds, ocljax.mir(6))
    on_host = protocol.plan(position_of(by_name(state)), state._asdict(), STREAM, np.int32(16), 16)
    traced = jax.jit(lambda *both: protocol.plan_traced(*both, 16, 16))(state, STREAM)
    assert not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(on_host))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-6), on_host, traced)


@pytest.mark.parametrize("eviction", ["fifo", "reservoir"])
def test_a_chunk_replays_what_the_memory_would_hold_job_by_job(eviction):
    protocol, state = in_real_time(eviction)
    position, trained = position_of(by_name(state)), []
    whole = protocol.plan(position, state._asdict(), STREAM, np.int32(32), 32)
    for job in range(32):
        alone = protocol.plan(position, state._asdict(), STREAM, np.int32(1), 1)
        batches = whole.jobs.each.updates.each.draws.batches
        for name, batch in alone.jobs.each.updates.each.draws.batches.items():
            np.testing.assert_array_equal(batch.x[0], batches[name].x[job])
        replayed = set(batches["replay"].x[job, 0]) - {-1}
        assert replayed == set(position["memory/ids"]) - {-1}
        assert replayed == set(trained[-7:]) if eviction == "fifo" else replayed <= set(trained)
        trained += [row for row in batches["new"].x[job, 0] if row >= 0]
        position |= alone.after
    assert len(trained) > 50
    np.testing.assert_array_equal(position["memory/ids"], whole.after["memory/ids"])
