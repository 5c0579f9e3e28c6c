"""Metrics, saved predictions and weights, slices and diagnostics."""

import json
import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from test_resume import interrupt
from tiny import cli, config_for, outcome, write_config, write_table

import ocljax


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Out of time order, with three classes besides the two, and some targets missing."""

    def change(rows):
        for number, row in enumerate(rows):
            row["level"] = (
                ""
                if number % 50 == 49
                else ("low", "mid", "top")[np.digitize(row["amount"], [45, 55])]
            )
            row["day"] = np.datetime64("2024-01-01") + np.timedelta64(number, "D")
        rows.reverse()

    return write_table(tmp_path_factory.mktemp("outputs") / "t.csv", change)


def saving(table, protocol, target):
    config = config_for(table, protocol, "regression" if target == "amount" else "classification")
    config["data"] |= {"target": target, "time": "day"}
    config["protocol"] |= {"warmup": 40} if protocol == "realtime" else {}
    return config | {"save": ["predictions", "weights"], "optimizer": {"name": "sgd", "lr": 0.02}}


def calibration_error(actual, shares):
    right, confidence = shares.argmax(1) == actual, shares.max(1)
    bins = [(confidence > i / 15) & (confidence <= (i + 1) / 15) for i in range(15)]
    return sum(b.mean() * abs(right[b].mean() - confidence[b].mean()) for b in bins if b.any())


def by_scikit_learn(name, rows):
    rows = rows.dropna()
    if rows["target"].dtype == float:
        return {
            "pearson": lambda a, p: np.corrcoef(a, p)[0, 1],
            "mae": metrics.mean_absolute_error,
            "rmse": metrics.root_mean_squared_error,
            "r2": metrics.r2_score,
        }[name](rows["target"], rows["prediction"])
    actual, predicted = (rows[column].cat.codes.to_numpy() for column in ("target", "prediction"))
    shares = rows.filter(like="probability_").to_numpy()
    given = shares[:, 1] if shares.shape[1] == 2 else shares
    return {
        "accuracy": lambda: metrics.accuracy_score(actual, predicted),
        "balanced_accuracy": lambda: metrics.balanced_accuracy_score(actual, predicted),
        "macro_f1": lambda: metrics.f1_score(actual, predicted, average="macro"),
        "roc_auc": lambda: metrics.roc_auc_score(actual, given, multi_class="ovr"),
        "average_precision": lambda: metrics.average_precision_score(actual, given),
        "log_loss": lambda: metrics.log_loss(actual, given),
        "brier": lambda: metrics.brier_score_loss(actual, given),
        "ece": lambda: calibration_error(actual, shares),
    }[name]()


OF_CLASSES = "accuracy balanced_accuracy macro_f1 roc_auc average_precision log_loss brier ece"


@pytest.mark.parametrize("protocol", ["pds", "realtime"])
@pytest.mark.parametrize("target", ["high", "level", "amount"])
def test_every_metric_is_scikit_learns_on_the_saved_predictions(table, protocol, target):
    names = "pearson mae rmse r2" if target == "amount" else OF_CLASSES
    config = saving(table, protocol, target) | {"grid": {"metric": names.split()}, "slices": "shop"}
    source = pd.read_csv(table)
    for run in ocljax.sweep(config).runs:
        rows = run.predictions
        scores = [by_scikit_learn(run.metric, period) for _, period in rows.groupby("period")]
        assert run.metrics["avg_online"] == pytest.approx(np.mean(scores), rel=1e-5), run.metric
        shops = rows.groupby(source["shop"][rows["row"]].to_numpy())
        expected = {shop: by_scikit_learn(run.metric, own) for shop, own in shops}
        assert run.slices["shop"] == pytest.approx(expected, rel=1e-5)
        assert run.beats_blind in (True, False)
    assert rows["row"].is_monotonic_decreasing
    assert list(map(str, rows["target"])) == list(map(str, source[target][rows["row"]]))


@pytest.mark.parametrize("method", ["er-fifo", "iid-offline"])
def test_saving_changes_no_score_and_no_id(table, method):
    config = saving(table, "pds", "level") | {"method": method}
    saved, plain = ocljax.run(config), ocljax.run(config, {"save": None})
    assert (saved.id, outcome(saved)) == (plain.id, outcome(plain))
    assert (plain.predictions, plain.weights) == (None, None)
    right = saved.predictions.dropna().eval("right = target == prediction")
    assert right.groupby("period")["right"].mean().tolist() == pytest.approx(saved.curves["online"])


def test_the_saved_weights_are_those_that_serve_at_the_end(table):
    config = saving(table, "realtime", "high")
    result, data = ocljax.run(config), ocljax.runner.run_spec(config).data.dataset
    ids = data.split.regression_test
    outputs, _ = ocljax.mlp(2, (6,)).apply(result.weights, data.x[ids], ids >= 0, None)
    assert np.mean(outputs.argmax(1) == data.y[ids]) == pytest.approx(result.metrics["final_reg"])
    assert pickle.loads(pickle.dumps(result)).predictions.equals(result.predictions)


@pytest.mark.parametrize("call", [ocljax.run, ocljax.sweep])
def test_a_folder_gains_what_a_later_call_asks_to_save(table, tmp_path, call):
    config = saving(table, "pds", "high") | {"compute": {"chunk_steps": 4}}
    interrupt(config | {"save": None}, tmp_path, 3, call=call)
    interrupt(config, tmp_path, 8, call=call)
    call(config | {"save": None}, out=tmp_path)
    call(config, out=tmp_path)
    expected, stored = ocljax.run(config), ocljax.load_result(tmp_path)
    stored = stored.runs[0] if call is ocljax.sweep else stored
    pd.testing.assert_frame_equal(stored.predictions, expected.predictions)
    np.testing.assert_equal(stored.weights.params, expected.weights.params)
    (file,) = tmp_path.rglob("*predictions.parquet")
    file.unlink()
    call(config, out=tmp_path)
    assert file.exists()
    assert not (tmp_path / "checkpoints").exists()


def test_a_function_is_a_metric_and_its_direction_is_found(table, tmp_path):
    config = saving(table, "pds", "amount") | {"grid": {"optimizer.lr": [0, 0.003, 0.02]}}
    own = ocljax.sweep(config | {"metric": metrics.mean_absolute_error})
    bundled = ocljax.sweep(config | {"metric": "mae"})
    ranks = [[s.settings for s in ocljax.leaderboard(sweep.runs)] for sweep in (own, bundled)]
    assert ranks[0] == ranks[1]
    assert own.runs[0].metrics == pytest.approx(
        bundled.runs[0].metrics | {"avg_time": own.runs[0].metrics["avg_time"]}
    )
    assert ocljax.run(own.runs[0].config).id == own.runs[0].id
    assert "lower is better" in ocljax.write_report(tmp_path, own).read_text()
    auc = [
        ocljax.run(saving(table, "pds", "high"), {"metric": m})
        for m in (metrics.roc_auc_score, "roc_auc")
    ]
    assert auc[0].curves["online"] == pytest.approx(auc[1].curves["online"])


def test_a_period_of_one_class_has_no_auc_and_a_note(tmp_path):
    table = write_table(
        tmp_path / "t.csv", lambda rows: [r.update(high=True) for r in rows[120:180]]
    )
    result = ocljax.run(config_for(table), {"metric": "roc_auc"})
    assert [score is None for score in result.curves["online"]] == [False, True, False]
    assert any("roc_auc is undefined in 1 of 3 periods" in note for note in result.notes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"metric": "r2"}, "A classification has no r2"),
        ({"metric": "roc_auc", "data.target": "amount", "data.task": None}, "no roc_auc"),
        ({"metric": lambda actual, predicted: actual}, "give one number"),
        ({"metric": lambda actual, predicted: 1}, "which way is better"),
        ({"metric": 3}, "should be a name"),
        ({"slices": ["shopp"]}, "Did you mean 'shop'"),
        ({"save": ["logits"]}, "'predictions' or 'weights'"),
    ],
)
def test_what_cannot_be_scored_is_refused(table, change, message):
    with pytest.raises(ocljax.InputError, match=message):
        ocljax.run(config_for(table), change)


def counting():
    def update(learner, state, extra, batches, key):
        return state, extra, {"loss": jnp.float32(0), "step": learner.clock.updates}

    return ocljax.Method(update=update)


@pytest.mark.parametrize("protocol", ["pds", "realtime"])
def test_a_methods_diagnostics_reach_the_curves_and_the_callback(table, protocol):
    reported = []
    config = config_for(table, protocol) | {"method": counting}
    config["protocol"] |= {"complexity": 1} if protocol == "realtime" else {}
    result = ocljax.run(config, callback=reported.append)
    expected = (
        np.arange(9).reshape(3, 3).mean(1)
        if protocol == "pds"
        else (3 * np.arange(10) + 1).repeat(3)
    )
    assert result.to_frame()["step"].tolist() == expected.tolist()
    assert [p.metrics["step"] for p in reported if p.phase == "stream"] == sorted(set(expected))


def test_results_show_well_and_reports_have_dates(table, tmp_path):
    config = saving(table, "pds", "high") | {"grid": {"seed": [0, 1]}, "slices": ["shop"]}
    result = ocljax.sweep(config)
    assert result.runs[0].data["dates"][-1].startswith("2024-08-2")
    assert "ER-FIFO-2" in result._repr_html_()
    assert f"{result.runs[0].metrics['worst_reg']:.4g}" in result.runs[0]._repr_html_()
    assert len(repr(result) + repr(result.runs[0])) < 120
    ocljax.write_report(tmp_path, result)
    assert "Jun" in (tmp_path / "figures/pds-online.svg").read_text()
    file = write_config(tmp_path / "c.yaml", config)
    assert "online accuracy" in cli("run", file)[1]
    assert set(json.loads(cli("run", file, "--json")[1])["slices"]["shop"]) == set("xyz")
