"""Losses, class weights and optimisers, against what a few steps give in NumPy or Optax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import softmax
from tiny import config_for, outcome, write_table

import ocljax
from ocljax.runner import run_spec


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("objectives") / "t.csv")


def bias_alone(outputs):
    def apply(weights, x, mask, key):
        return jnp.broadcast_to(weights.params, (len(x), outputs)), ()

    return ocljax.Model(lambda key, x: ocljax.Weights(jnp.zeros(outputs), ()), apply)


def six_steps(table, task, **changes):
    """The final bias, and the targets of the six batches that led to it."""
    config = config_for(table, "realtime", task) | {"model": bias_alone, "method": "nbo"}
    config |= {"optimizer": {"name": "sgd", "lr": 0.5, "momentum": 0}, "save": "weights"}
    config |= {"batch_size": 32, "initial": {"epochs": 0}, **changes}
    config["protocol"] |= {"warmup": 48, "complexity": 1}
    config["data"]["regression_set"] = None
    return ocljax.run(config).weights.params, run_spec(config).data.host.store.y[48:].reshape(6, 32)


@pytest.mark.parametrize(
    ("loss", "slope"),
    [
        ("absolute", np.sign),
        ({"name": "huber", "delta": 0.3}, lambda error: error.clip(-0.3, 0.3)),
        (optax.log_cosh, np.tanh),
    ],
)
def test_a_regressions_loss_is_the_named_one(table, loss, slope):
    found, batches = six_steps(table, "regression", loss=loss)
    bias = 0.0
    for y in batches:
        bias -= 0.5 * slope(bias - y).mean()
    assert found[0] == pytest.approx(bias, abs=1e-5)


@pytest.mark.parametrize("class_weight", ["balanced", {True: 5}])
def test_class_weights_follow_the_labels_so_far_or_the_config(table, class_weight):
    found, batches = six_steps(table, "classification", class_weight=class_weight)
    bias, counts = np.zeros(2), np.zeros(2)
    for y in batches:
        counts += np.bincount(y)
        weights = counts.sum() / 2 / counts if class_weight == "balanced" else np.array([1, 5])
        bias -= 0.5 * (weights[y, None] * (softmax(bias) - np.eye(2)[y])).mean(0)
    np.testing.assert_allclose(found, bias, atol=1e-5)


@pytest.mark.parametrize(
    ("optimizer", "made"),
    [
        ({"name": "optax:lion", "lr": 0.1, "b1": 0.5}, optax.lion(0.1, b1=0.5)),
        ({"name": "optax:polyak_sgd", "max_learning_rate": 0.2}, optax.polyak_sgd(0.2)),
        (optax.lbfgs, optax.lbfgs()),
    ],
)
def test_any_optax_optimiser_takes_its_own_steps(table, optimizer, made):
    found, batches = six_steps(table, "regression", optimizer=optimizer)

    @jax.jit
    def step(bias, state, y):
        def loss(bias):
            return ((bias - y) ** 2).mean()

        value, grad = jax.value_and_grad(loss)(bias)
        updates, state = made.update(grad, state, bias, value=value, grad=grad, value_fn=loss)
        return bias + updates, state

    bias, state = jnp.zeros(1), made.init(jnp.zeros(1))
    for y in batches:
        bias, state = step(bias, state, y)
    np.testing.assert_allclose(found, bias, atol=1e-4)


def test_an_optimisers_rate_is_traced_and_its_config_reruns(table):
    config = config_for(table, "realtime") | {"optimizer": optax.contrib.muon}
    result = ocljax.sweep(config, {"grid": {"optimizer.lr": [0.01, 0.1]}})
    assert result.programs == 1
    assert outcome(result.runs[0]) != outcome(result.runs[1])
    assert run_spec(result.runs[1].config).id == result.runs[1].id


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimizer": lambda lr=1: "adam"}, "should return an Optax transformation"),
        ({"optimizer": "optax:lion"}, "needs optimizer.lr"),
        ({"optimizer": "lion"}, "optax:lion"),
        ({"optimizer": optax.adam(0.1)}, "Give the function that builds it"),
        ({"optimizer": optax.lbfgs, "method": "gem-pds"}, "needs more than the method gives"),
        ({"loss": "huber"}, "A classification has no huber loss"),
        ({"loss": "hubber"}, "Did you mean 'huber'"),
        ({"loss": lambda outputs, y: outputs.sum()}, "one number for each row"),
        ({"class_weight": {"Ture": 2}}, "Did you mean 'True'"),
        ({"class_weight": "equal"}, "balanced"),
        ({"class_weight": "balanced", "data.target": "amount", "data.task": None}, "needs classes"),
    ],
)
def test_what_cannot_train_is_refused(table, change, message):
    with pytest.raises(ocljax.InputError, match=message):
        ocljax.run(config_for(table), change)


def by_optax(batches, bias):
    """Schedule-free steps on a bias under the squared error, and the weights to score then."""
    optimizer = optax.contrib.schedule_free_sgd(0.3)
    state = optimizer.init(bias)
    for y in batches:
        updates, state = optimizer.update(2 * (bias - y.mean()), state, bias)
        bias += updates
    return optax.contrib.schedule_free_eval_params(state, bias)


SCHEDULE_FREE = {"name": "optax.contrib:schedule_free_sgd", "lr": 0.3}


def test_a_schedule_free_optimiser_serves_its_average_in_real_time(table):
    found, batches = six_steps(table, "regression", optimizer=SCHEDULE_FREE)
    assert found[0] == pytest.approx(by_optax(batches, jnp.zeros(1)).item(), abs=1e-5)


def test_each_period_and_the_initial_model_end_at_a_schedule_free_average(table):
    config = config_for(table, "pds", "regression") | {"model": bias_alone, "method": "NBO-3"}
    config |= {"optimizer": SCHEDULE_FREE, "batch_size": 64, "save": ["weights", "predictions"]}
    config["initial"] = {"epochs": 3, "batch_size": 64, "optimizer": SCHEDULE_FREE}
    changes = {"data.regression_set": None, "protocol.alpha": 1}
    result, stream = ocljax.run(config, changes), run_spec(config, changes).data.host
    biases = [jnp.zeros(1)]
    for period in range(4):
        biases.append(by_optax([stream.store.y[stream.train.rows(period)]] * 3, biases[-1]))
    served = result.predictions.groupby("period")["prediction"].first()
    expected = np.ravel(biases[1:4]) * stream.target_scale + stream.target_mean
    np.testing.assert_allclose(served, expected, rtol=1e-5)
    assert result.weights.params[0] == pytest.approx(biases[4].item(), abs=1e-5)
