"""What the gate must hold back, and what it blames."""

import numpy as np
import pandas as pd
import pytest
from live_data import batch, copy_of_first_version, scrambled, written

from ocljax.core.metrics import METRICS
from ocljax.core.task import Task
from ocljax.live.checks import gate
from ocljax.live.checks.evidence import Evidence
from ocljax.live.live_model import LiveModel
from ocljax.live.wording import sentences

pytestmark = pytest.mark.xdist_group("live")


@pytest.fixture
def model(tmp_path):
    return copy_of_first_version(tmp_path / "model", "size")


def coded(number):
    rows = batch(number)
    return rows.assign(size=rows["size"].where(rows.index % 20 > 0, -9999))


def test_wild_targets_widen_neither_their_own_gate_nor_a_later_one(model, tmp_path):
    twin = copy_of_first_version(tmp_path / "twin", "size")
    still = {"method.epochs": 0}
    for number in (1, 2):
        honest, event = twin.update(batch(number), still), model.update(coded(number), still)
        assert (event.status, event.fault) == ("held_back", "batch")
        assert "such as -9999" in event.reasons[0]
        assert event.checks[1].score > 100
        assert event.checks[1].tolerance < 2 * honest.checks[1].tolerance
        model.accept(number, still)


@pytest.mark.parametrize(
    "damage",
    [
        lambda rows: rows.assign(size=rows["size"] * 1000),
        lambda rows: rows.assign(size=rows["size"] / 2),
        lambda rows: pd.concat([scrambled(rows[:40], "size"), rows[40:]]),
    ],
    ids=["a thousand times", "halved", "a fifth shuffled"],
)
def test_damaged_targets_blame_the_batch(model, damage):
    event = model.update(damage(batch(1)))
    assert (event.status, event.fault, event.alarms[0].column) == ("held_back", "batch", "size")
    assert model.update(batch(1)).status == "promoted"


def test_wild_late_labels_are_held_back(model):
    model.update(batch(1).drop(columns="size"))
    assert model.label(coded(1)).alarms[0].kind == "range"


def test_a_sound_batch_that_is_learned_badly_blames_the_candidate(model):
    event = model.update(batch(1), {"optimizer.lr": 5.0})
    assert (event.status, event.fault, event.alarms) == ("held_back", "candidate", ())
    assert "lower optimizer.lr" in " ".join(sentences(event))


def test_the_tolerance_follows_the_paired_noise_and_a_wild_candidate_cannot_widen_it():
    random = np.random.default_rng(0)
    actual = random.normal(0, 1, 100)

    def check(predicted):
        serving, candidate = (
            Evidence(each, actual, None, Task(None), METRICS["mae"])
            for each in (np.zeros(100), predicted)
        )
        return gate.score_check("recent", 0, gate.Pair(serving, candidate), serving, None)[0]

    near = random.normal(0, 0.25, 100)
    by_formula = (np.abs(actual - near) - np.abs(actual)).std() / 10
    assert check(near).tolerance == pytest.approx(3 * by_formula, rel=0.2)
    wild = check(np.where(np.arange(100) < 2, 1e4, 0))
    assert (wild.passed, wild.tolerance < 0.2) == (False, True)


def payments(seed):
    random = np.random.default_rng(seed)
    is_fraud = np.arange(1000) % 83 == 7
    a, b = random.normal(3 * is_fraud, 1, (2, 1000)).round(2)
    return pd.DataFrame({"a": a, "b": b, "y": np.where(is_fraud, "fraud", "ok")})


@pytest.mark.slow
def test_a_rare_class_that_loses_its_labels_is_guarded_twice(tmp_path):
    data = {"path": written(payments(0), tmp_path / "first.csv"), "target": "y"}
    model = LiveModel.init({"data": data}, tmp_path / "model")
    for lost in ("ok", None):
        event = model.update(payments(1).replace({"y": {"fraud": lost}}))
        assert (event.status, event.alarms[0].kind) == ("held_back", "classes")
    unchecked = {"live.unchecked": ["y"], "method.epochs": 30, "optimizer.lr": 0.01}
    events = [model.update(payments(seed).assign(y="ok"), unchecked) for seed in (2, 3, 4)]
    assert events[-1].lost_classes[0].name == "fraud"
    frauds = payments(9).query("y == 'fraud'")
    assert (model.predict(frauds).prediction == "fraud").mean() >= 0.25
    assert model.update(payments(5)).status == "promoted"


def test_a_class_is_lost_only_by_a_large_and_sure_fall():
    def lost(before, after, rows):
        actual = np.repeat([0, 1], [500, rows])
        pair = (
            Evidence(
                np.repeat([0, 1], [500 + rows - hits, hits]),
                actual,
                None,
                Task(2),
                METRICS["accuracy"],
            )
            for hits in (before, after)
        )
        return [each.name for each in gate.lost_classes(gate.Pair(*pair), ["ok", "fraud"])]

    assert lost(8, 0, 12) == lost(40, 15, 50) == ["fraud"]
    assert lost(8, 4, 12) == lost(40, 30, 50) == lost(5, 0, 50) == lost(2, 0, 2) == []
