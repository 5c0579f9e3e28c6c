"""The layer beneath the config: streams from arrays, and `step` under a user's own transforms."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ocljax
from ocljax.testing.probe import probe_stream

STREAM = jax.device_put(probe_stream("classification"))
MODEL = ocljax.mlp(3, (5,), dropout=0.2, batch_norm=True)


@pytest.fixture(scope="module")
def weights():
    return ocljax.fit(jax.random.key(0), STREAM, MODEL, optax.adam(0.05), epochs=5, batch_size=4)


@pytest.mark.parametrize("make", [ocljax.pds, ocljax.realtime])
@pytest.mark.accelerator
def test_jit_scan_and_vmap_agree(make, weights):
    def protocol(rate, lbd):
        return make(MODEL, ocljax.l2reg(2, lbd), optax.sgd(rate), batch_size=4, alpha=0.5)

    def scanned(rate, lbd, key):
        p = protocol(rate, lbd)
        state = p.init(key, STREAM, weights)
        return p.serve(
            jax.lax.scan(lambda s, _: p.step(s, STREAM), state, length=p.length(STREAM))[0]
        )

    keys = jax.random.split(jax.random.key(1))
    mapped = jax.jit(jax.vmap(scanned))(jnp.array([0.1, 0.02]), jnp.array([0.0, 1.0]), keys)

    alone = protocol(0.02, 1.0)
    step, state = jax.jit(alone.step), jax.jit(alone.init)(keys[1], STREAM, weights)
    for _ in range(alone.length(STREAM) + 2):  # Steps past the end do nothing.
        state, _ = step(state, STREAM)
    assert step._cache_size() == 1
    for both, one in zip(*map(jax.tree.leaves, (mapped, alone.serve(state))), strict=True):
        np.testing.assert_allclose(both[1], one, atol=1e-5)
    assert not np.allclose(*mapped.params["Dense_1"]["kernel"])


def test_each_score_is_taken_on_the_right_rows_before_learning(weights):
    protocol = ocljax.pds(MODEL, ocljax.nbo(3), optax.sgd(0.3), batch_size=4, window=2)
    step, state = jax.jit(protocol.step), jax.jit(protocol.init)(jax.random.key(0), STREAM, weights)
    train, heldout, regression = (
        [ids.tolist() for ids in np.split(np.array(parts.ids), parts.offsets[1:])]
        for parts in (STREAM.train, STREAM.heldout, STREAM.regression)
    )
    for t in (1, 2, 3):
        before = np.argmax(
            MODEL.apply(protocol.serve(state), STREAM.store.x, np.ones(91, bool), None)[0], 1
        )
        state, scores = jax.device_get(step(state, STREAM))
        assert scores.online.ids[scores.online.mask].tolist() == train[t]
        assert scores.regression.ids.tolist() == regression[1]
        window = [ids[ids >= 0].tolist() for ids in scores.recent.ids]
        assert window == [heldout[t - 2] if t > 1 else [], heldout[t - 1]]
        for scored in scores:
            assert (scored.predicted == before[scored.ids])[scored.mask].all()


def test_no_row_is_in_two_parts_and_later_rows_move_no_earlier_one():
    parts = [STREAM.train.ids[:-1], STREAM.heldout.ids[:-1], STREAM.regression.ids[:-1]]
    assert sorted(np.concatenate(parts)) == list(range(91))
    longer = probe_stream("classification", repeats=2)
    assert (longer.heldout.ids[: len(parts[1])] == parts[1]).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": [0, 1, 2, 0]}, "whole numbers 0 to 1"),
        ({"y": ["a"] * 4}, "y must hold numbers"),
        ({"y": [0, 1]}, "one entry a row"),
        ({"x": [[np.nan]] * 4}, "finite numbers"),
        ({"period": [0, 0, 0, 0]}, "at least two periods"),
        ({"period": [0, 0.5, 1, 1]}, "whole numbers from 0"),
        ({"holdout": 1}, "less than 1"),
    ],
)
def test_bad_arrays_are_refused(change, message):
    good = {"x": [[0.0]] * 4, "y": [0, 1, 1, 0], "period": [0, 0, 1, 1], "classes": 2}
    with pytest.raises(ocljax.InputError, match=message):
        ocljax.make_stream(**good | change)


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda learner, state, extra, batches, key: (state, extra), "must return"),
        (lambda learner, state, extra, batches, key: (state, extra, {}), "named 'loss'"),
        (
            lambda learner, state, extra, batches, key: (state, 1.0, {"loss": 0.0}),
            "extra must keep",
        ),
    ],
)
def test_a_method_that_breaks_the_contract_is_told_how(update, message, weights):
    protocol = ocljax.pds(MODEL, ocljax.Method(update=update), optax.sgd(1))
    with pytest.raises(ocljax.InputError, match=message):
        jax.eval_shape(protocol.init, jax.random.key(0), STREAM, weights)


def with_doubled_inputs(base):
    """A user's wrapper, whose training pass is no prediction for the incoming rows."""

    def update(learner, state, extra, batches, key):
        doubled = {name: dataclasses.replace(b, x=2 * b.x) for name, b in batches.items()}
        return base.update(learner, state, extra, doubled, key)

    return dataclasses.replace(base, update=update)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        (ocljax.er(), {}),
        (ocljax.er_ace(), {"alpha": 0.5, "complexity": "5/2"}),
        (ocljax.nbo(), {"alpha": 0.1}),
        (ocljax.gss(2), {"memory": 6, "alpha": 0.75}),
        (with_doubled_inputs(ocljax.er()), {}),
    ],
)
def test_a_prediction_from_the_training_pass_is_the_one_made_apart(method, settings):
    known = np.arange(91) % 11 != 0
    stream = dataclasses.replace(STREAM, store=dataclasses.replace(STREAM.store, known=known))
    model, key = ocljax.mlp(3, (5,)), jax.random.key(0)

    @functools.partial(jax.jit, static_argnums=0)
    def run(model, stream):
        protocol = ocljax.realtime(model, method, optax.sgd(0.5), batch_size=4, **settings)
        state = protocol.init(key, stream, model.init(key, stream.example()))
        length = protocol.length(stream)
        state, scored = jax.lax.scan(lambda s, _: protocol.step(s, stream), state, length=length)
        return protocol.serve(state), scored.ids, scored.predicted * (scored.ids >= 0)

    shared, apart = run(model, stream), run(dataclasses.replace(model, deterministic=False), stream)
    assert len(np.unique(apart[2])) > 1
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), shared, apart)
