"""The checks that tell a broken feed from a season."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from live_data import batch, contents, copy_of_first_version, strict_json, written
from tiny import cli

from ocljax import InputError
from ocljax.core.metrics import METRICS
from ocljax.core.task import Task
from ocljax.data.encode.encoder import Encoder
from ocljax.live.checks.alarms import input_alarms, target_alarms
from ocljax.live.checks.estimate import confidence_alarms, estimate
from ocljax.live.checks.evidence import Evidence
from ocljax.live.checks.reference import Reference
from ocljax.live.live_model import LiveModel
from ocljax.live.storage.columns import Column, measured_columns, measures
from ocljax.live.storage.records import FORMAT

pytestmark = pytest.mark.xdist_group("live")


@pytest.fixture
def model(tmp_path):
    return copy_of_first_version(tmp_path / "model")


def named(alarms):
    return [(alarm.column, alarm.kind) for alarm in alarms]


def encoder(inputs=None, classes=None):
    return Encoder(
        inputs=inputs or {"kind": "table", "columns": []},
        target={"name": "y", "classes": classes},
        time=None,
        conventions={},
    )


@pytest.mark.parametrize(
    ("change", "column", "kind"),
    [
        (lambda rows: np.nan, "a", "missing"),
        (lambda rows: rows.a.where(rows.index % 2 > 0), "a", "missing"),
        (lambda rows: None, "shop", "missing"),
        (lambda rows: rows.b * 100, "b", "scale"),
        (lambda rows: rows.b * 1e6, "b", "scale"),
        (lambda rows: rows.b / 100, "b", "scale"),
        (lambda rows: rows.a.where(rows.index > 9, -999), "a", "range"),
        (lambda rows: 0.0, "a", "stuck"),
        (lambda rows: "east", "shop", "stuck"),
        (lambda rows: rows.shop.str[0], "shop", "categories"),
    ],
)
def test_every_command_names_a_broken_column(model, change, column, kind):
    rows = batch(1).drop(columns="kind").assign(**{column: change})
    assert named(model.monitor(rows).alarms) == [(column, kind)]
    assert f"Column '{column}'" in model.predict(rows).attrs["notes"][-1]
    event = model.update(rows)
    assert (event.status, event.fault, model.version) == ("held_back", "batch", 0)
    assert named(event.alarms) == [(column, kind)]


def test_an_alarm_can_be_accepted_or_switched_off(model):
    first, second = (batch(number).assign(b=lambda rows: rows.b / 100) for number in (1, 2))
    assert not model.monitor(first, {"live.unchecked": ["b"]}).alarms
    with pytest.raises(InputError, match=r"live\.unchecked"):
        model.monitor(first, {"live.unchecked": ["c"]})
    assert model.accept(model.update(first).batch).status == "promoted"
    assert not model.monitor(second).alarms
    model.rollback()
    assert model.monitor(second).alarms


def test_one_far_row_is_enough_for_predict_to_warn(model):
    row = {"a": 0.5, "b": 0.7, "shop": "east"}
    assert model.predict(row).attrs["notes"] == []
    assert model.predict(row | {"b": 70}).attrs["alarms"][0]["column"] == "b"


def test_monitor_ignores_labels_changes_nothing_and_exits_3_on_an_alarm(model, tmp_path):
    before, rows = contents(model.path), batch(1)
    command = ("monitor", "--state", model.path, tmp_path / "rows.csv")
    written(rows.assign(kind="no such class"), command[-1])
    status, out, _ = cli(*command, "--json")
    found, accuracy = strict_json(out), (model.predict(rows).prediction == rows.kind).mean()
    assert (status, found["alarms"]) == (0, [])
    assert found["estimated"]["low"] <= accuracy <= found["estimated"]["high"]
    written(rows.assign(a=None), command[-1])
    status, out, _ = cli(*command)
    assert (status, "Alarm: Column 'a' is empty" in out) == (3, True)
    assert contents(model.path) == before


def test_a_released_folder_gains_the_checks_and_migrates_when_it_is_written(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "golden/format-1", tmp_path / "model")
    model, before = LiveModel(folder), strict_json((folder / "state.json").read_text())
    broken = batch(4).assign(a=lambda rows: rows.a * 100)
    assert not model.monitor(batch(4)).alarms
    assert named(model.update(broken).alarms) == named(model.history()[-1].alarms) != []
    after = strict_json((folder / "state.json").read_text())
    assert after["format"] == FORMAT
    for old, new in zip(before["history"], after["history"], strict=False):
        assert old.items() <= new.items()


def weather(month):
    random = np.random.default_rng(month)
    hours = np.arange(720)
    columns = {
        "month": np.full(720, month % 12 + 1),
        "year": np.full(720, 2020 + month // 12),
        "serial": 720 * month + hours,
        "celsius": 10 - 12 * np.cos((month + hours / 720) * np.pi / 6) + random.normal(0, 4, 720),
        "rain": random.exponential(1, 720) * (random.random(720) < 0.02 + 0.01 * (month % 12)),
    }
    found = {name: Column(values.astype(float)) for name, values in columns.items()}
    return found | {"name of month": Column(np.zeros(720), [f"m{month % 12}"])}


@pytest.mark.parametrize("start", [0, 5, 11])
def test_seasons_trends_and_calendars_raise_no_alarm(start):
    reference = Reference().with_inputs(weather(start))
    for month in range(start + 1, start + 26):
        assert input_alarms(reference, weather(month), encoder()) == []
        kelvin = {"celsius": Column(weather(month)["celsius"].values + 273)}
        assert len(input_alarms(reference, kelvin, encoder())) == 1
        reference = reference.with_inputs(weather(month))


def test_a_long_tail_seldom_alarms_and_a_code_always_does():
    random = np.random.default_rng(0)
    reference, alarmed = Reference().with_targets(random.lognormal(0, 1.5, 2000), None), 0
    for _ in range(40):
        y = random.lognormal(0, 1.5, 500)
        alarmed += len(target_alarms(reference, y, encoder()))
        assert named(target_alarms(reference, np.append(y, [-99] * 5), encoder())) == [
            ("y", "range")
        ]
        reference = reference.with_targets(y, None)
    assert alarmed <= 2


def test_a_rare_class_is_missed_only_where_it_should_have_come():
    def alarms(frauds, rows):
        y = (np.arange(rows) < frauds).astype(float)
        return named(target_alarms(reference, y, encoder(classes=classes)))

    classes = ("ok", "fraud")
    reference = Reference().with_targets((np.arange(1000) % 84 == 0).astype(float), classes)
    assert alarms(0, 1000) == alarms(300, 1000) == [("y", "classes")]
    assert alarms(0, 100) == alarms(6, 1000) == alarms(25, 1000) == []


def test_texts_that_are_empty_or_in_other_words():
    def texts(seed, low=5, words=6):
        tokens = np.zeros((100, 12), int)
        tokens[:, 1 : words + 1] = np.random.default_rng(seed).integers(low, low + 50, (100, words))
        tokens[:, 0], tokens[:, words + 1] = 2, 3
        return measured_columns(measures(tokens, "text"))

    reference, text = Reference().with_inputs(texts(0)), encoder({"kind": "text", "name": "t"})
    assert input_alarms(reference, texts(1), text) == []
    assert named(input_alarms(reference, texts(1, words=0), text)) == [("t", "missing")]
    assert named(input_alarms(reference, texts(1, low=500), text)) == [("t", "categories")]


def test_the_estimate_follows_a_calibrated_model_onto_harder_rows():
    def rows(seed, spread):
        random = np.random.default_rng(seed)
        chance = 1 / (1 + np.exp(-random.normal(0, spread, 2000)))
        actual, shares = (random.random(2000) < chance) * 1, np.stack([1 - chance, chance], 1)
        return Evidence(shares.argmax(1), actual, shares, Task(2), METRICS["accuracy"])

    known, alike, harder = rows(0, 6), rows(1, 6), rows(2, 1.5)
    same, lower = (estimate(known, each.probabilities, ()) for each in (alike, harder))
    assert same.low < alike.score < same.high < same.low + 0.08
    assert abs(lower.score - harder.score) < 0.1 < known.score - harder.score
    assert (confidence_alarms(same), named(confidence_alarms(lower))) == (
        [],
        [(None, "confidence")],
    )
    wide = estimate(known, alike.probabilities, (0.1, -0.1))
    assert wide.low == pytest.approx(same.score - 0.2, abs=0.01)
    flattered = estimate(known, alike.probabilities, [0.1] * 9)
    assert same.score == known.score
    assert flattered.score == pytest.approx(same.score - 0.075)


def test_the_estimate_survives_a_model_that_is_always_sure():
    predicted, actual = np.zeros(100, int), (np.arange(100) < 20) * 1
    known = Evidence(predicted, actual, np.eye(2)[predicted], Task(2), METRICS["accuracy"])
    assert estimate(known, known.probabilities, ()).score == pytest.approx(0.8)


def test_the_report_shows_a_held_batch_and_keeps_users_text_as_text(model, tmp_path):
    model.update(batch(1))
    model.update(written(batch(2).assign(shop=lambda r: "<i>" + r.shop), tmp_path / "<b>.csv"))
    status, out, _ = cli("report", model.path)
    page = Path(out.strip()).read_text()
    assert (status, page.count("data:image/svg+xml")) == (0, 2)
    assert "Batch 2 (&lt;b&gt;.csv), for a fault in the batch: Column &#39;shop&#39;" in page
    assert "<i>" not in page
    assert f"{pd.Series(model.history()[1].served).accuracy:.1%}" in page
