"""The estimators are the real-time backtest, and behave as scikit-learn's do."""

import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone, is_classifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import ocljax
from ocljax import InputError, OnlineClassifier, OnlineRegressor

SMALL = {"model": {"name": "tabular", "hidden": [8], "members": 2}, "protocol": {"memory": 50}}
STORED = Path(__file__).parent / "stored"


def stream(rows=700):
    """New users keep coming, so the embeddings have to grow."""
    rng = np.random.default_rng(0)
    a, shop = rng.normal(size=rows), rng.integers(3, size=rows)
    users = [f"u{n}" for n in np.maximum(np.arange(rows) - 400, 0)]
    x = pd.DataFrame({"a": a, "shop": np.array([*"xyz"])[shop], "user": users})
    return x, pd.Series(10 + a + 3 * shop + np.sin(np.arange(rows) / 40))


def kinds(y):
    return pd.Series(np.array(["low", "mid", "top"])[np.digitize(y, [11.5, 14.5])])


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        (OnlineRegressor, {"loss": "squared"}),
        (OnlineClassifier, {}),
        (OnlineClassifier, {"model": "linear", "method": "der++"}),
    ],
)
def test_partial_fit_on_the_backtests_batches_is_the_backtest(kind, changes):
    (x, y), is_regression = stream(), kind is OnlineRegressor
    y = y.mask(y.index == 333) if is_regression else kinds(y)
    # Under one-hot inputs a new category has its own random weights only once it is learned from.
    x = x.drop(columns="user") if "model" in changes else x
    config = SMALL | {"batch_size": 10, "save": "predictions"} | changes
    config["protocol"] = {"name": "realtime", "memory": 50, "complexity": 1}
    rows = ocljax.run(config | {"data": {"source": x.assign(y=y), "target": "y"}}).predictions
    model, first, found = kind(**SMALL | changes), 256 if is_regression else 260, []
    for start in range(0, first, first if is_regression else 10):
        stop = first if is_regression else start + 10
        model.partial_fit(x[start:stop], y[start:stop])
    for start in range(first, len(y), 10):
        batch = x[start : start + 10]
        found.append(model.predict(batch) if is_regression else model.predict_proba(batch))
        model.partial_fit(batch, y[start : start + 10])
    rows = rows[rows.row >= first]
    expected = rows.prediction if is_regression else rows.filter(like="probability")
    np.testing.assert_allclose(np.concatenate(found), expected, atol=2e-3)


@pytest.fixture(scope="module")
def fitted():
    x, y = stream()
    return OnlineRegressor(**SMALL, initial={"epochs": 40}).fit(x[:300], y[:300])


def test_it_works_in_a_pipeline_on_arrays():
    x = np.random.default_rng(0).normal(size=(300, 12))
    y = np.where(x[:, 10] > 0, 7, -1)
    pipeline = clone(make_pipeline(StandardScaler(), OnlineClassifier(model="linear")))
    pipeline.set_params(onlineclassifier__initial__epochs=20)
    assert pipeline[-1].get_params() == {"model": "linear", "initial": {"epochs": 20}}
    assert is_classifier(pipeline)
    assert pipeline.fit(x[:200], y[:200]).score(x[200:], y[200:]) > 0.9
    assert pipeline.classes_.tolist() == [-1, 7]
    np.testing.assert_allclose(pipeline.predict_proba(x).sum(1), 1)


def test_a_saved_or_copied_estimator_goes_on_exactly(fitted, tmp_path):
    x, y = stream()
    one = copy.deepcopy(fitted).partial_fit(x[300:335], y[300:335])
    one.save(tmp_path / "model.safetensors")
    other = OnlineRegressor.load(tmp_path / "model.safetensors")
    found = [each.partial_fit(x[335:350], y[335:350]).predict(x[350:]) for each in (one, other)]
    np.testing.assert_array_equal(*found)
    with pytest.raises(InputError, match="other estimator"):
        OnlineClassifier.load(tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="no saved estimator"):
        OnlineRegressor.load(__file__)


def test_one_that_has_seen_few_rows_is_saved_with_them(tmp_path):
    x, _ = stream()
    OnlineClassifier().partial_fit(x[:5], [*"abbbb"]).save(tmp_path / "few")
    found = OnlineClassifier.load(tmp_path / "few").partial_fit(x[5:6], ["c"]).predict_proba(x[:1])
    np.testing.assert_allclose(found, [[2 / 9, 5 / 9, 2 / 9]])


def test_a_stored_file_predicts_the_same_without_scikit_learn():
    program = (
        "import sys; sys.modules['sklearn'] = None; import ocljax, pandas as pd\n"
        "rows = pd.read_csv('format-1.csv'); expected = rows.pop('prediction')\n"
        "model = ocljax.OnlineRegressor.load('format-1.safetensors')\n"
        "print(abs(model.predict(rows) - expected).max())"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=STORED, capture_output=True)
    assert float(done.stdout) < 1e-4, done.stderr


def test_a_row_is_predicted_alike_in_any_form(fitted):
    x, y = stream()
    together = fitted.predict(x[300:400])
    assert abs(together - y[300:400]).mean() < 1
    for row in (x[307:308][x.columns[::-1]], x[307:308].to_numpy(), x.iloc[307].to_dict()):
        assert fitted.predict(row) == pytest.approx(together[7], rel=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, x, y: m.predict(x.drop(columns="a")), r"lacks \['a'\]"),
        (lambda m, x, y: m.partial_fit(x.assign(b=1), y), r"has \['b'\] too"),
        (lambda m, x, y: m.partial_fit(x.to_numpy()[:, :2], y), "has 2 columns"),
        (lambda m, x, y: m.partial_fit(x, y[:3]), "has 10 rows"),
        (lambda m, x, y: m.partial_fit(x, y, sample_weight=-y), "numbers from 0"),
        (lambda m, x, y: m.partial_fit(x.assign(a="many"), y), "is not a number"),
        (lambda m, x, y: m.fit(x, kinds(y)), "must hold numbers"),
        (lambda m, x, y: OnlineRegressor().predict(x), "has seen no rows"),
        (lambda m, x, y: OnlineClassifier().fit(x, y), "Use OnlineRegressor"),
        (lambda m, x, y: OnlineRegressor(protocol="pds").fit(x, y), "learns in real time"),
        (lambda m, x, y: OnlineRegressor(protocol={"alpha": 0.5}).fit(x, y), "for a backtest"),
        (lambda m, x, y: OnlineRegressor(method="polrs").fit(x, y), "cannot use polrs"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(fitted, call, message):
    x, y = (part[:10] for part in stream())
    before = fitted.predict(x)
    with pytest.raises(InputError, match=message):
        call(fitted, x, y)
    np.testing.assert_array_equal(fitted.predict(x), before)
