"""A method's random key and its own parameters, the mixture's members, and a user's own bench."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from tiny import config_for, write_table

import ocljax
from ocljax.testing import check_method
from ocljax.testing.probe import probe_stream

KEY, MODEL = jax.random.key(0), ocljax.mlp(3, (5,))
STREAM = probe_stream("classification")
WEIGHTS = MODEL.start(KEY, STREAM.example())


def projecting():
    """Trains a head of its own to give the inputs back from the features."""

    def init(learner, state):
        width = learner.features(state.weights, learner.example()).shape[1]
        head = jax.random.normal(learner.key, (width, learner.example().x.shape[1]))
        return learner.start(ocljax.Weights(head, ()))

    def update(learner, state, head, batches, key):
        new = batches["new"]

        def loss(outputs, features, head):
            return new.mean(((features @ head - new.x) ** 2).sum(-1))

        (state, head), value = learner.step((state, head), new, key, loss=loss, features=True)
        return state, head, {"loss": value, "corner": head.params[0, 0]}

    return ocljax.Method(init=init, update=update)


def test_own_parameters_take_the_step_that_one_model_of_both_would():
    protocol = ocljax.realtime(MODEL, projecting(), optax.sgd(0.1), batch_size=4)
    before = protocol.init(KEY, STREAM, WEIGHTS)
    after, scored = protocol.step(before, STREAM)
    x = STREAM.store.x[scored.ids]

    def loss(both):
        layer = both[0]["Dense_0"]
        return ((jax.nn.relu(x @ layer["kernel"] + layer["bias"]) @ both[1] - x) ** 2).sum() / 4

    both, found = ((s.learning.train.params, s.learning.extra.params) for s in (before, after))
    expected = optax.tree.add_scale(both, -0.1, jax.grad(loss)(both))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, expected)


def test_init_gets_a_key_that_follows_the_seed(tmp_path):
    config = config_for(write_table(tmp_path / "t.csv"), "realtime")
    config |= {"method": {"name": projecting}, "optimizer": {"name": "sgd", "lr": 0}}
    config["protocol"] |= {"complexity": 1}
    corners = [
        r.curves["corner"][0] for r in ocljax.sweep(config | {"grid": {"seed": [0, 1]}}).runs
    ]
    assert corners[0] != corners[1]
    stream, model = ocljax.load_stream(config), ocljax.mlp(2, (6,))
    protocol = ocljax.realtime(model, projecting(), optax.sgd(0))
    state = protocol.init(jax.random.key(1), stream, model.start(KEY, stream.example()))
    assert state.learning.extra.params[0, 0] == pytest.approx(corners[1])


def test_a_method_is_checked_on_a_users_model_and_data():
    def centring():
        def update(learner, state, extra, batches, key):
            new = batches["new"]
            assert new.x["image"].shape == (4, 3, 3)
            x = {"image": new.x["image"] - new.x["image"].mean(0)}
            state, loss = learner.step(state, ocljax.Batch(x, new.y, new.mask, new.pseudo), key)
            return state, extra, {"loss": loss}

        return ocljax.Method(update=update)

    def apply(weights, x, mask, key):
        return jnp.einsum("rij,ijo->ro", x["image"], weights.params), ()

    model = ocljax.Model(lambda key, x: ocljax.Weights(jnp.zeros((3, 3, 2)), ()), apply)
    images = np.random.default_rng(0).normal(size=(300, 3, 3))
    y, periods = images[:, 0, 0] > 0, np.arange(300) // 100
    own = {"model": model, "stream": ocljax.make_stream({"image": images}, y, periods, classes=2)}
    assert [bench.protocol for bench in check_method(ocljax.er, epochs=1, **own)] == [
        "pds",
        "realtime",
    ]
    with pytest.raises(AssertionError, match="Padding reached"):
        check_method(centring, **own)


def ended(make, method, rate, stream=STREAM, model=MODEL):
    protocol = make(model, method, optax.sgd(rate, 0.9), batch_size=4, memory=12)
    state = protocol.init(KEY, stream, model.start(KEY, stream.example()))
    state, history = jax.jit(protocol.run)(state, stream)
    return protocol.predict(state, stream.store.x), state, protocol.metrics(history)


BOTH = [pytest.param(ocljax.pds, marks=pytest.mark.slow), ocljax.realtime]


@pytest.mark.parametrize("make", BOTH)
def test_a_mixtures_member_is_its_base_at_that_rate(make):
    base = ocljax.ema(ocljax.der_pp(epochs=2), 0.5)
    members = ended(make, ocljax.mixture(base, (0.5, 2)), 0.05)[1].learning.extra
    alone = ended(make, base, 0.1)[1].learning
    jax.tree.map(
        lambda both, one: np.testing.assert_allclose(both[1], one, atol=1e-5),
        (members.states.weights, members.extras),
        (alone.train.weights, alone.extra),
    )


@pytest.mark.parametrize("make", BOTH)
def test_a_member_that_diverges_gets_no_weight(make):
    given = {"stream": probe_stream("regression"), "model": ocljax.mlp(1, (5,))}
    outputs, state, metrics = ended(make, ocljax.mixture(ocljax.er(3), (1e30, 1)), 0.02, **given)
    np.testing.assert_allclose(outputs, ended(make, ocljax.er(3), 0.02, **given)[0], atol=1e-5)
    assert state.learning.diverged_at < 0
    assert metrics["avg_online_mae"] < 2
    assert state.learning.totals["weight_1"] >= state.learning.updates - 1
    every_one = ended(make, ocljax.mixture(ocljax.er(3), (1e30, 1e31)), 0.02, **given)
    assert np.isnan(every_one[2]["avg_online_mae"])
