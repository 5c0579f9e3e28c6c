"""A retrained estimator, against a plain scikit-learn loop and the networks' own labels."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import log_loss, mean_absolute_error
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from tiny import cli, config_for, outcome, write_config, write_table

import ocljax

LOGISTIC = "sklearn.linear_model:LogisticRegression"


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("retrain") / "t.csv")


def retrained(table, estimator, task="classification", **settings):
    method = {"name": "retrain", "estimator": estimator, **settings}
    return config_for(table, task=task) | {"method": method}


@pytest.mark.parametrize("window", [None, 1])
def test_a_regression_is_the_plain_loop(table, window):
    config = retrained(table, LinearRegression, "regression", window=window)
    config["data"] |= {"features": ["a", "b"], "holdout": 0, "regression_set": None}
    result = ocljax.run(config, {"protocol.alpha": 1, "metric": "mae", "save": "predictions"})
    frame, expected = pd.read_csv(table), []
    for start in (60, 120, 180):
        past, now = frame[start - 60 if window else 0 : start], frame[start : start + 60]
        model = LinearRegression().fit(past[["a", "b"]], past.amount)
        expected.append(model.predict(now[["a", "b"]]))
    np.testing.assert_allclose(result.predictions.prediction, np.concatenate(expected), rtol=1e-5)
    error = mean_absolute_error(frame.amount[60:], np.concatenate(expected))
    assert result.metrics["avg_online"] == pytest.approx(error, rel=1e-4)
    assert (result.name, result.counts["updates"]) == ("Retrain LinearRegression", 3)


class Spy:
    fits: list = []  # noqa: RUF012

    def fit(self, x, y):
        self.fits.append(y)

    def predict(self, x):
        return np.zeros(len(x))


def test_it_sees_the_labels_that_a_network_sees_and_no_others(table):
    from ocljax.runner import Runner, run_spec

    Spy.fits.clear()
    result = ocljax.run(retrained(table, Spy, "regression"), {"seed": 3})
    spec = run_spec(config_for(table, task="regression"), {"seed": 3, "method": "fbo"})
    (network,) = Runner().train([spec])
    feedback, data = network.prepared["feedback"], spec.data.dataset
    for fitted, stop in zip(Spy.fits, feedback.revealed_offsets[1:4], strict=True):
        ids = np.sort([*feedback.ids[:stop], *data.split.regression_train])
        np.testing.assert_array_equal(fitted, data.y[ids])
    assert np.diff([len(y) for y in Spy.fits]).tolist() == [24, 24]
    assert result.metrics["worst_reg_mae"] > 0


def test_saving_keeps_the_estimators_own_decisions_and_probabilities(table):
    wary = FixedThresholdClassifier(LogisticRegression(), threshold=0.9)
    plain = ocljax.run(retrained(table, wary))
    saved = ocljax.run(retrained(table, wary), {"save": ["predictions", "weights"]})
    assert outcome(plain) == outcome(saved)
    rows = saved.predictions
    odds = rows.iloc[:, -1]
    assert ((odds > 0.5) & (odds < 0.9)).any()
    np.testing.assert_array_equal(rows.prediction.cat.codes, odds >= 0.9)
    scored = ocljax.run(retrained(table, wary), {"metric": "log_loss"})
    each = [log_loss(p.target.cat.codes, p.iloc[:, -1]) for _, p in rows.groupby("period")]
    np.testing.assert_allclose(scored.curves["online"], each)


def test_class_weights_reach_the_fit(table):
    config = retrained(table, LOGISTIC) | {"metric": "brier"}
    ours = ocljax.run(config, {"class_weight": "balanced"})
    its_own = ocljax.run(config, {"method.params.class_weight": "balanced"})
    np.testing.assert_allclose(ours.curves["online"], its_own.curves["online"], rtol=1e-3)
    assert ours.curves["online"] != ocljax.run(config).curves["online"]


def test_a_class_may_be_late_and_labels_may_never_come(tmp_path):
    def one_class_at_first(rows):
        for row in rows[:60]:
            row["high"] = True

    config = retrained(write_table(tmp_path / "t.csv", one_class_at_first), LOGISTIC, window=1)
    rows = ocljax.run(config, {"save": "predictions"}).predictions
    assert rows.groupby("period").prediction.nunique().tolist() == [1, 2, 2]
    assert ocljax.run(config, {"protocol.alpha": 0}).counts["updates"] == 1


def test_in_a_search_it_runs_once_and_to_the_end(table, tmp_path):
    config = config_for(table) | {"search": {"first": 0.25}}
    config["data"]["period"] = 30
    config["grid"] = {
        "method": ["ER-FIFO-2", {"name": "retrain", "estimator": LOGISTIC}],
        "method.params.C": [1e-6, 10],
        "optimizer.lr": [0.001, 0.05],
    }
    path, out = write_config(tmp_path / "c.yaml", config), tmp_path / "out"
    status, text, _ = cli("sweep", path, "--out", out, "--json")
    runs = json.loads(text)["runs"]
    assert status == 0
    assert sorted(run["status"] for run in runs[:2]) == ["ok", "stopped"]
    assert [run["status"] for run in runs[2:]] == ["ok", "ok"]
    assert "Retrain LogisticRegression method.params.C=10<" in (out / "report.html").read_text()
    assert outcome(ocljax.run(runs[3]["config"])) == outcome(runs[3])
    assert "4 runs, 1 programs" in cli("sweep", path, "--dry-run")[1]
    assert json.loads(cli("sweep", path, "--out", out, "--json")[1])["runs"] == runs


def test_estimators_that_differ_deep_inside_are_other_runs(table):
    def pipeline(strength):
        return lambda: make_pipeline(*["passthrough"] * 9, LogisticRegression(C=strength))

    grid = {"method.estimator": [pipeline(1e-6), pipeline(1)]}
    weak, strong = ocljax.sweep(retrained(table, LOGISTIC), {"grid": grid}).runs
    assert weak.metrics["avg_online"] < strong.metrics["avg_online"]


@pytest.mark.parametrize(
    ("command", "override", "mend"),
    [
        ("run", "protocol=realtime", "protocol.name=pds"),
        ("run", "method.estimator=sklearn.svm:SVR", "Set method.estimator to a classifier"),
        ("run", "method.estimator=sklearn.tree:DecisionTreeRegressor", "DecisionTreeClassifier"),
        ("run", "method.estimator=catboost:CatBoostClassifier", "pip install catboost"),
        ("run", "method.estimator=sklearn.svm:SVD", "Did you mean"),
        ("run", "method.estimator=lightgbm", "module:name"),
        ("run", "method.estimator=sklearn.preprocessing:StandardScaler", "lacks fit or predict"),
        ("run", "method.params.depth=3", "Check method.params"),
        ("run", "method.params.C=-1", "failed before period 1"),
        ("cost", "seed=0", "no update rule"),
    ],
)
def test_refusals_name_the_mend(table, tmp_path, command, override, mend):
    path = write_config(tmp_path / "c.yaml", retrained(table, LOGISTIC))
    status, _, error = cli(command, path, override)
    assert status == 2
    assert mend in error.splitlines()[-1]


def test_it_cannot_go_live_or_give_probabilities_that_it_lacks(table, tmp_path):
    path = write_config(tmp_path / "c.yaml", retrained(table, "sklearn.svm:LinearSVC"))
    assert "go live" in cli("init", path, "--state", tmp_path / "state")[2]
    assert "no predict_proba" in cli("run", path, "metric=roc_auc")[2]
