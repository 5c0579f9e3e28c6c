"""`data.weight`, the Poisson loss and `interval`, beside scikit-learn and closed forms."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.linear_model import LinearRegression, PoissonRegressor
from sklearn.neighbors import NearestCentroid

import ocljax
from ocljax.methods.class_means import Moments
from ocljax.protocols.interval import online_intervals


def table(rows=600):
    """The heavy rows follow another line than the light ones."""
    rng = np.random.default_rng(0)
    a, w = rng.normal(size=rows), rng.choice([0, 10, 90], rows)
    y = np.select([w == 0, w == 10], [20 - a, -a], a) + 0.3 * rng.normal(size=rows)
    return pd.DataFrame({"a": a, "w": w, "y": y})


def config_for(frame, protocol="pds", **rest):
    data = {"source": frame, "target": "y", "period": 300, "holdout": 0}
    initial = {"epochs": 60, "optimizer": {"lr": 0.03, "schedule": "cosine"}}
    config = {"data": data | ({"weight": "w"} if "w" in frame else {}), "initial": initial}
    protocol = {"name": protocol, "alpha": 1}
    return config | {"protocol": protocol, "model": "linear", "save": "predictions", **rest}


@pytest.mark.parametrize("method", ["fbo", {"name": "retrain", "estimator": LinearRegression}])
def test_training_is_weighted_least_squares(method):
    frame = table()
    fitted = LinearRegression().fit(frame[["a"]][:300], frame.y[:300], frame.w[:300])
    found = ocljax.run(config_for(frame, method=method)).predictions.prediction
    np.testing.assert_allclose(found, fitted.predict(frame[["a"]][300:]), atol=0.03)


SCORES = {
    "mae": metrics.mean_absolute_error,
    "rmse": metrics.root_mean_squared_error,
    "r2": metrics.r2_score,
    "accuracy": metrics.accuracy_score,
    "balanced_accuracy": metrics.balanced_accuracy_score,
    "macro_f1": lambda *pair, **weights: metrics.f1_score(*pair, average="macro", **weights),
    "roc_auc": metrics.roc_auc_score,
    "average_precision": metrics.average_precision_score,
    "log_loss": metrics.log_loss,
    "brier": metrics.brier_score_loss,
}


@pytest.mark.parametrize("protocol", ["pds", "realtime"])
@pytest.mark.parametrize("names", [[*SCORES][:3], [*SCORES][3:]])
def test_scores_are_weighted(protocol, names):
    frame = table()
    frame["y"] = frame.y if "mae" in names else (frame.y > 0) * 1
    for name in names:
        result = ocljax.run(config_for(frame, protocol, metric=name, method="fbo"))
        rows = result.predictions
        given = rows.probability_1 if name in [*SCORES][6:] else rows.prediction
        expected = SCORES[name](rows.target, given, sample_weight=frame.w[rows.row])
        assert result.metrics["avg_online"] == pytest.approx(expected, rel=1e-5)


def test_the_pure_layer_weights_alike():
    config = config_for(table(), method="fbo", metric="mae")
    stream, model, key = ocljax.load_stream(config), ocljax.linear(1), jax.random.key(0)
    schedule = optax.cosine_decay_schedule(1.0, 1)
    weights = ocljax.fit(key, stream, model, optax.adam(0.03), epochs=60, schedule=schedule)
    protocol = ocljax.pds(model, ocljax.fbo(), optax.sgd(0))
    found = protocol.metrics(protocol.run(protocol.init(key, stream, weights), stream)[1], "mae")
    assert found["avg_online"] == pytest.approx(ocljax.run(config).metrics["avg_online"], 1e-4)


def test_class_means_count_a_row_as_often_as_its_weight():
    rng = np.random.default_rng(0)
    x, y, w = rng.normal(size=(20, 3)), np.arange(20) % 2, rng.integers(1, 4, 20)
    batch = ocljax.Batch(x, y, y >= 0, y < 0, weight=w / 100)
    found = Moments(np.zeros(2), np.zeros((2, 3)), np.zeros((3, 3))).add(x, batch)
    means = NearestCentroid().fit(x.repeat(w, 0), y.repeat(w)).centroids_
    np.testing.assert_allclose(found.means, means, atol=1e-5)
    gaps = (x - means[y]).repeat(w, 0)
    np.testing.assert_allclose(found.scatter, gaps.T @ gaps / 100, atol=1e-5)


def counts():
    rng = np.random.default_rng(0)
    a = rng.normal(size=600)
    return pd.DataFrame({"a": a, "y": rng.poisson(np.exp(a - 1)) * 1.0})


def test_the_poisson_loss_fits_a_poisson_regression():
    frame, config = counts(), config_for(counts(), method="fbo", loss="poisson")
    config["data"] |= {"task": "regression"}
    fitted = PoissonRegressor(alpha=0).fit(frame[["a"]][:300], frame.y[:300])
    found = ocljax.run(config).predictions.prediction
    np.testing.assert_allclose(found, fitted.predict(frame[["a"]][300:]), rtol=0.03)
    stream = ocljax.load_stream(config, {"loss": None})
    with pytest.raises(ocljax.InputError, match="load_stream"):
        ocljax.fit(jax.random.key(0), stream, ocljax.linear(1), optax.sgd(1), loss="poisson")


def test_a_strong_teacher_holds_a_poisson_model_where_it_began():
    frame = counts()
    frame.loc[200:, "y"] *= 3
    config = config_for(frame, method={"name": "lwf", "alpha": 1000}, loss="poisson")
    config["data"] |= {"task": "regression", "period": 200}
    fitted = PoissonRegressor(alpha=0).fit(frame[["a"]][:200], frame.y[:200])
    found = ocljax.run(config, {"optimizer.lr": 0.01}).predictions.prediction[200:]
    np.testing.assert_allclose(found, fitted.predict(frame[["a"]][400:]), rtol=0.1)


@pytest.mark.parametrize("loss", ["poisson", {"name": "poisson"}])
def test_the_pure_functions_predict_the_log_of_a_poisson_mean(loss):
    config = config_for(counts(), loss="poisson")
    stream, key = ocljax.load_stream(config, {"data.task": "regression"}), jax.random.key(0)
    model, x = ocljax.linear(1), stream.example()
    protocol = ocljax.pds(model, ocljax.nbo(), optax.sgd(0.1), loss=loss)
    weights = model.start(key, x)
    found = protocol.predict(protocol.init(key, stream, weights), x + 1)
    np.testing.assert_allclose(found, model.apply(weights, x + 1, np.ones(1, bool), None)[0])


def doubled():
    """Its `predict` depends on whether the model's outputs are logs."""

    def predict(learner, weights, extra, batch):
        outputs = learner.model.apply(weights, batch.x, batch.mask, None)[0]
        return jnp.log(2 * learner.task.value(outputs))[:, None]

    return dataclasses.replace(ocljax.nbo(), predict=predict)


def test_a_predict_hook_knows_that_poisson_outputs_are_logs():
    config = config_for(counts(), loss="poisson")
    stream, key = ocljax.load_stream(config, {"data.task": "regression"}), jax.random.key(0)
    model, x = ocljax.linear(1), stream.example()
    weights = model.start(key, x)
    protocol = ocljax.pds(model, doubled(), optax.sgd(0.1), loss="poisson")
    found = protocol.predict(protocol.init(key, stream, weights), x)
    plain = model.apply(weights, x, np.ones(1, bool), None)[0]
    np.testing.assert_allclose(found, plain + np.log(2), atol=1e-6)
    with pytest.raises(ocljax.InputError, match='loss="poisson"'):
        ocljax.pds(model, doubled(), optax.sgd(0.1)).init(key, stream, weights)


def test_a_live_models_predict_hook_knows_that_poisson_outputs_are_logs(tmp_path):
    counts().to_csv(path := tmp_path / "counts.csv", index=False)
    config = config_for(counts(), loss="poisson")
    config["data"] |= {"source": "table", "path": str(path), "task": "regression"}
    plain, twice = (
        ocljax.LiveModel.init(config | {"method": method}, tmp_path / name).predict(path).prediction
        for name, method in (("plain", "nbo"), ("twice", doubled))
    )
    np.testing.assert_allclose(twice, 2 * plain, rtol=1e-4)


@pytest.mark.parametrize("batch", [1, 10, 500])
@pytest.mark.parametrize("coverage", [0.5, 0.9])
def test_intervals_keep_their_coverage_while_the_noise_grows(batch, coverage):
    rng, ids = np.random.default_rng(0), np.arange(4000 if batch == 1 else 20_000)
    predicted = np.exp(rng.normal(size=len(ids)))
    y = predicted * (1 + np.geomspace(0.05, 1, len(ids)) * rng.standard_t(3, len(ids)))
    predicted[:500] = np.nan
    low, high = online_intervals(predicted, y, ids, ids // batch * batch, coverage)[:, 500:]
    predicted, y = predicted[500:], y[500:]
    inside = (low <= y) & (y <= high)
    assert inside.mean() == pytest.approx(coverage, abs=0.02)
    for rows in (predicted < 1, predicted > 1):
        assert inside[rows].mean() == pytest.approx(coverage, abs=0.08)


@pytest.mark.parametrize(("protocol", "first"), [("pds", 500), ("realtime", 400)])
def test_an_interval_uses_only_labels_that_have_arrived(protocol, first):
    frame = table().drop(columns="w").assign(y=lambda rows: rows.y.abs())
    later = frame.assign(y=frame.y.mask(frame.index >= 350, 9))
    changes = {"data.period": 100, "batch_size": 32}
    changes["protocol"] = {"name": protocol, "label_delay": 1}
    changes["protocol"] |= {"warmup": 80} if protocol == "realtime" else {"alpha": 1}
    one, other = (
        ocljax.run(config_for(rows, protocol, method="fbo", interval=0.8), changes)
        for rows in (frame, later)
    )
    rows = one.predictions
    assert rows.row[rows.high != other.predictions.high].min() == first
    assert one.metrics["coverage"] == rows.target.between(rows.low, rows.high).mean()
    assert rows.low.min() == 0


@pytest.mark.parametrize(
    ("frame", "changes", "message"),
    [
        (table().assign(w=lambda rows: rows.w - 1), {}, "is no weight"),
        (table().assign(w=lambda rows: rows.w.mask(rows.index == 400)), {}, "is no weight"),
        (table().assign(w=0), {}, "data.weight is 0 in all"),
        (
            table(),
            {"metric": lambda actual, predicted: abs(actual - predicted).max()},
            "sample_weight",
        ),
        (table(), {"loss": "poisson"}, "needs targets from 0"),
        (table().assign(y=[*"ab"] * 300), {"interval": 0.9}, "interval needs a target that is a"),
        (table(), {"interval": 90}, "interval"),
    ],
)
def test_bad_input_is_refused(frame, changes, message):
    with pytest.raises(ocljax.InputError, match=message):
        ocljax.run(config_for(frame), changes)
