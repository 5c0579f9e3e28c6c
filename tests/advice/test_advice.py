"""`advise` on made-up streams whose truth is known."""

import json

import numpy as np
import pandas as pd
import pytest
import yaml
from scipy.stats import chi2_contingency
from tiny import cli, write_config

import ocljax
from ocljax.advice.drift import chance_of_no_drift
from ocljax.core.task import Task
from ocljax.protocols.metrics import Scored

ROWS, PERIOD = 1400, 100


def turning():
    """The target's direction turns by half a circle."""
    rng, angle = np.random.default_rng(0), np.linspace(0, np.pi, ROWS)
    a, b, noise = rng.normal(size=(3, ROWS)).round(3)
    return pd.DataFrame({"a": a, "b": b, "y": a * np.cos(angle) + b * np.sin(angle) + 0.1 * noise})


def config_for(frame, folder):
    frame.to_csv(folder / "t.csv", index=False)
    return {
        "data": {"path": str(folder / "t.csv"), "target": "y", "period": PERIOD},
        "model": "linear",
        "method": "NBO-3",
        "initial": {"epochs": 5, "optimizer": {"lr": 0.05}},
        "runs": [
            {"optimizer.lr": 1e-5},
            {"optimizer.lr": 0.05},
            {"method": {"name": "retrain", "estimator": "sklearn.dummy:DummyRegressor"}},
        ],
    }


@pytest.fixture(scope="module")
def advised(tmp_path_factory):
    folder = tmp_path_factory.mktemp("advice")
    path = write_config(folder / "c.yaml", config_for(turning(), folder))
    status, text, error = cli("advise", path, "--out", folder / "out", "--json")
    assert status == 0, error
    return folder, json.loads(text)


def test_on_a_drifting_stream_it_says_to_update_and_its_config_goes_live(advised):
    folder, advice = advised
    assert advice["sentences"][0].startswith("Update the model every period")
    assert "a frozen model decays" in advice["sentences"][1]
    assert [advice[k] for k in ("drifts", "every", "beats_guessing", "beats_trees")] == [1] * 4
    scores = [advice["options"][k]["score"] for k in ("chosen", "every_2", "every_4", "frozen")]
    assert scores == sorted(set(scores))
    assert (advice["config"]["optimizer"]["lr"], advice["tried"]) == (0.05, 2)
    assert {"advice-frequency.png", "advice-labels.png"} < {
        file.name for file in (folder / "out/figures").iterdir()
    }
    assert cli("init", folder / "out/best.yaml", "--state", folder / "model")[0] == 0


@pytest.mark.parametrize(
    ("option", "changes"),
    [("chosen", {}), ("frozen", {"method": "fbo"}), ("labels_0.1", {"protocol.alpha": 0.1})],
)
def test_an_option_is_the_run_that_starts_where_the_early_stream_ends(advised, option, changes):
    folder, advice = advised
    changes = changes | {"data.initial_periods": advice["periods"][0], "grid.seed": advice["seeds"]}
    curves = [run.curves["online"] for run in ocljax.sweep(folder / "out/best.yaml", changes).runs]
    found = advice["options"][option]["curve"]
    if option == "chosen" and advice["held"]:
        found = found[: advice["periods"].index(advice["held"][0]) + 1]
    np.testing.assert_allclose(found, np.mean(curves, 0)[: len(found)], rtol=1e-5)


def test_sparse_updates_and_the_choice_never_see_later_labels(advised, tmp_path):
    before, frame = advised[1], turning()
    first, options = before["periods"][0], before["options"]
    for k in (2, 4):
        same = np.equal(options[f"every_{k}"]["curve"], options["frozen"]["curve"])
        assert same[: k + 1].tolist() == [True] * k + [False]
    frame.loc[first * PERIOD :, "y"] = turning().y[0] + frame.a  # Now only the low rate would do.
    after = ocljax.advise(config_for(frame, tmp_path))
    assert after.config["optimizer"] == before["config"]["optimizer"]
    assert after.drift.before == before["drift"]["before"]


def test_on_a_shuffled_stream_it_says_that_there_is_no_drift(tmp_path):
    advice = ocljax.advise(config_for(turning(), tmp_path), {"data.shuffle": True})
    assert str(advice).startswith("There is no drift. Updating does not help")
    assert advice.every is None


@pytest.mark.parametrize("shuffle", [False, True])
def test_its_own_search_changes_a_setting_only_for_a_clear_gain(tmp_path, shuffle):
    config = config_for(turning(), tmp_path) | {"select_on": 0.65, "optimizer": {"lr": 1e-3}}
    advice = ocljax.advise(config | {"runs": config["runs"][-1:]}, {"data.shuffle": shuffle})
    assert advice.config["optimizer"]["lr"] == (1e-3 if shuffle else 3e-3)
    assert ("Of 24 settings, none is clearly better" in str(advice)) == shuffle
    assert ("untuned" in advice.options) != shuffle


def test_after_a_late_and_sudden_change_it_does_not_say_to_train_once(tmp_path):
    frame = turning().assign(y=lambda rows: np.where(rows.index < 1100, rows.a, -rows.a))
    advice = ocljax.advise(config_for(frame, tmp_path), {"method": "NBO-9"})
    assert (advice.drifts, advice.updating_helps, advice.every) == (True, None, 1)
    assert "probably helps" in advice.sentences[0]


def test_an_id_is_no_feature_and_a_regression_set_is_reported(tmp_path):
    config = config_for(turning().assign(order=range(ROWS), c=[*"uv"] * (ROWS // 2)), tmp_path)
    config["data"]["regression_set"] = {"c": "u"}
    advice = ocljax.advise(config | {"live": {"id": "order"}})
    assert advice.config["data"]["features"] == ["a", "b", "c"]
    assert advice.config["live"] == {"id": "order"}
    assert advice.regression_set["worst"] > advice.regression_set["first"]
    assert not advice.drift.is_held_out


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", [False, True])
def test_from_a_real_table_to_a_live_model(real_data, tmp_path, shuffle):
    data = {"target": "cnt", "time": "dteday", "period": "month", "shuffle": shuffle}
    changes = {f"data.{key}": value for key, value in data.items()}
    advice = ocljax.advise(real_data / "streams/bike.csv", changes, out=tmp_path / "out")
    assert (advice.drifts, advice.every) == ((False, None) if shuffle else (True, 1))
    assert advice.config["model"]["name"] == "tabular"
    assert advice.beats("guessing")
    assert cli("init", tmp_path / "out/best.yaml", "--state", tmp_path / "model")[0] == 0


def test_where_an_estimator_wins_it_says_so(tmp_path):
    frame = turning().assign(y=lambda rows: rows.y + 3 * abs(rows.a))
    trees = {"name": "retrain", "estimator": "sklearn.tree:DecisionTreeRegressor", "window": 2}
    config = config_for(frame, tmp_path) | {"method": trees, "runs": [{"method": "NBO-3"}]}
    assert "trees win" in ocljax.advise(config).sentences[0]


@pytest.mark.parametrize("shift", [0, 0.005, 0.01, 0.05])
def test_on_classes_the_drift_test_is_the_chi_squared_test(shift):
    rng, guess, known = np.random.default_rng(0), np.zeros(500, int), np.ones(500, bool)
    labels = [(rng.random(500) < 0.3 + shift * t).astype(int) for t in range(5)]
    found = chance_of_no_drift([Scored(guess, guess, y, known, Task(2)) for y in labels])
    assert found == pytest.approx(chi2_contingency([np.bincount(y) for y in labels])[1], abs=0.04)


@pytest.mark.parametrize(
    ("override", "mend"),
    [
        ("protocol=realtime", "protocol.name=pds"),
        ("data.period=400", "shorter data.period"),
        ("grid.data.period=[50, 100]", "grid=null"),
        ("data.holdout=0.9", "80 labelled rows"),
        ("grid=3", "should map dotted keys"),
        ("live.id=order", "Unknown column 'order'"),
        ("live.gates=false", "live.gate"),
        ("runs=[{optimizer: {name: sgd, lr: 1e9}}]", "diverged"),
    ],
)
def test_refusals_name_the_mend(advised, override, mend):
    status, _, error = cli("advise", advised[0] / "c.yaml", override)
    assert status == 2
    assert mend in error


def test_it_takes_a_table_and_leaves_others_files_alone(advised, tmp_path):
    assert "needs data.target" in cli("advise", advised[0] / "t.csv")[2]
    assert "No file" in cli("advise", tmp_path / "absent.xlsx", "data.target=y")[2]
    (tmp_path / "best.yaml").write_text(yaml.safe_dump({"mine": 1}))
    assert "another --out" in cli("advise", advised[0] / "c.yaml", "--out", tmp_path)[2]


def test_labels_that_come_to_depend_on_an_input_are_drift():
    rng = np.random.default_rng(0)
    x, known = rng.normal(size=(1200, 2)), np.ones(200, bool)
    noise, guesses = rng.integers(2, size=(2, 1200))

    def chance(y):
        periods = np.arange(1200).reshape(6, 200)
        return chance_of_no_drift([Scored(i, guesses[i], y[i], known, Task(2)) for i in periods], x)

    assert chance(np.where(np.arange(1200) < 600, noise, x[:, 0] > 0)) < 0.01 < chance(noise)


def test_the_promise_counts_the_gate_and_late_labels_and_guessing_knows_the_series(tmp_path):
    frame = turning().assign(shop=[*"abcd"] * (ROWS // 4))
    frame["y"] += 20 * frame.shop.map({"a": 0, "b": 1, "c": 2, "d": 3})
    frame.loc[800:899, "a"] *= 100
    config = config_for(frame, tmp_path) | {"protocol": {"label_delay": 1}}
    gated, ungated = (ocljax.advise(config, {"live.gate": gate}) for gate in (True, False))
    assert (8 in gated.held, ungated.held) == (True, [])
    assert "gate, which holds back" in str(gated)
    same = np.equal(gated.options["chosen"].curve, ungated.options["chosen"].curve)
    assert same.tolist() == [period <= gated.held[0] for period in gated.periods]
    assert gated.options["guessing"].score < 2 < np.mean(abs(frame.y - frame.y.mean()))
