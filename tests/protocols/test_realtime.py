"""The timetable, read off a model that predicts how many updates it has had."""

import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ocljax

COUNTER = ocljax.Model(None, lambda weights, x, mask, key: (0 * x + weights.params, ()))


def watch(rows, batch_size=2, steps=1, **settings):
    """For each update its new and its replayed ids, and for each row the updates visible."""
    seen = []

    def update(learner, state, extra, batches, key):
        jax.debug.callback(lambda b: seen.append(jax.device_get(b)), batches, ordered=True)
        counted = state._replace(weights=ocljax.Weights(state.params + 1, ()))
        return counted, extra, {"loss": jnp.float32(0)}

    draws = {"new": ocljax.Epoch(), "replay": ocljax.Sample("retention", 8)}
    method = ocljax.Method(update=update, draws=draws, steps=Fraction(steps))
    ids = np.arange(rows)
    stream = ocljax.make_stream(ids[:, None] * 1.0, ids, 0 * ids + 1, classes=None, holdout=0)
    protocol = ocljax.realtime(COUNTER, method, optax.sgd(1), batch_size=batch_size, **settings)

    @jax.jit
    def run(stream):
        state = protocol.init(jax.random.key(0), stream, ocljax.Weights(0.0, ()))
        length = protocol.length(stream)
        return jax.lax.scan(lambda s, _: protocol.step(s, stream), state, length=length)[1]

    scored = jax.device_get(run(stream))
    jax.effects_barrier()
    assert scored.ids[scored.mask].tolist() == list(range(rows))
    new, replayed = ([b[d].x[b[d].mask, 0].astype(int).tolist() for b in seen] for d in draws)
    return new, replayed, scored.predicted[scored.mask].astype(int).tolist()


@pytest.mark.parametrize(
    ("complexity", "trained", "visible"),
    [
        (1, [0, 1, 2], [0, 1, 2, 3]),
        (2, [0, 2, 4], [0, 0, 1, 1, 2]),
        ("4/3", [0, 1, 2, 4, 5, 6], [0, 1, 2, 2, 3, 4, 5, 5]),
        (2.5, [0, 2, 5, 7, 10], [0, 0, 1, 1, 1, 2, 2, 3, 3, 3]),
    ],
)
def test_the_skip_table(complexity, trained, visible):
    new, replayed, updates = watch(25, complexity=complexity)
    assert new[: len(trained)] == [[2 * batch, 2 * batch + 1] for batch in trained]
    assert updates[: 2 * len(visible)] == np.repeat(visible, 2).tolist()
    for number, rows in enumerate(replayed):
        assert set(rows) <= {row for earlier in new[:number] for row in earlier}
    assert len(replayed[-1]) == 16


def test_speed_multiplies_the_complexity_and_below_one_nothing_is_skipped():
    assert watch(12, complexity=4 / 3, speed=1.5)[0] == [[0, 1], [4, 5], [8, 9]]
    assert watch(6, complexity=2, speed="1/6")[0] == [[0, 1], [2, 3], [4, 5]]


def test_late_labels_delay_every_update_and_the_last_never_arrive():
    new, _, updates = watch(9, batch_size=1, complexity=2, label_delay=3)
    assert new == [[0], [2], [4]]
    assert updates == [0, 0, 0, 0, 0, 1, 1, 2, 2]
    assert watch(4, label_delay=100) == ([], [], [0, 0, 0, 0])


def test_fractional_steps_reuse_the_batch_with_a_fresh_replay_draw():
    new, replayed, updates = watch(12, steps="4/3")
    assert [rows[0] // 2 for rows in new] == [0, 1, 2, 2, 3, 4, 5, 5]
    assert updates[::2] == [0, 1, 2, 4, 5, 6]
    assert replayed[-1] != replayed[-2]


def test_only_revealed_rows_are_trained_on_and_the_memory_is_bounded():
    new, replayed, _ = watch(40, batch_size=4, alpha=0.5, memory=3)
    assert [[row // 4 for row in rows] for rows in new] == [[i, i] for i in range(10)]
    assert set(replayed[-1]) == {new[-3][1], *new[-2]}


def test_a_stream_shorter_than_a_batch_is_scored():
    assert watch(3, batch_size=10, complexity=6) == ([[0, 1, 2]], [[]], [0, 0, 0])


@pytest.mark.parametrize(
    "setting",
    [
        {"complexity": 0},
        {"complexity": "1/0"},
        {"speed": -1},
        {"speed": math.nan},
        {"label_delay": -1},
    ],
)
def test_impossible_timing_is_refused(setting):
    with pytest.raises(ocljax.InputError, match=f"{next(iter(setting))} is"):
        ocljax.realtime(COUNTER, ocljax.er(), optax.sgd(1), **setting)
