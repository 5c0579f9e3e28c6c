"""What a live model serves over a whole stream: lasting changes, late labels and repeated rows."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from live_data import batch, config, copy_of_first_version, scrambled, weights, written
from tiny import cli

import ocljax
from ocljax import LiveModel

pytestmark = pytest.mark.xdist_group("live")


@pytest.fixture
def model(tmp_path):
    return copy_of_first_version(tmp_path / "model")


def started(tmp_path, rows, target="kind", **changes):
    settings = config(written(rows, tmp_path / "first.csv"), target)
    changes = {"data.regression_set": None} | {
        k.replace("_", ".", 1): v for k, v in changes.items()
    }
    return LiveModel.init(settings, tmp_path / "own", changes)


@pytest.mark.parametrize(("column", "factor", "held"), [("size", 1.6, 2), ("a", 100, 3)])
def test_a_lasting_change_is_learned_unasked(tmp_path, column, factor, held):
    model = started(tmp_path, batch(0), "size", optimizer_lr=0.1)
    changed = [batch(n).assign(**{column: lambda r: r[column] * factor}) for n in range(1, 6)]
    model.update(changed[0])
    events = [model.update(rows) for rows in changed[: held + 1]]
    assert [event.status for event in events] == ["held_back"] * held + ["promoted"]
    assert events[-1].adopted == (held - 1, held)
    last = changed[4]
    assert (model.predict(last).prediction - last["size"]).abs().mean() < 12


def test_lasting_nonsense_stays_out_and_the_report_says_so_first(tmp_path):
    model = started(tmp_path, batch(0))
    assert [model.update(scrambled(batch(n))).status for n in range(1, 5)] == ["held_back"] * 4
    page = Path(cli("report", model.path)[1].strip()).read_text()
    said = "The last 4 batches (1, 2, 3, 4) were held back"
    assert page.index(said) < page.index("ocljax accept 1") < page.index("is serving")
    assert said in cli("history", "--state", model.path)[1]


def test_the_report_has_served_scores_and_moved_columns(tmp_path):
    def priced(number, shift=0):
        rows = batch(number)
        return rows.assign(size=1000 * rows["size"], b=rows.b + shift)

    model, rows = started(tmp_path, priced(0), "size"), priced(1, shift=4)
    error = (model.predict(rows).prediction - rows["size"]).abs().mean()
    model.update(rows)
    page = Path(cli("report", model.path)[1].strip()).read_text()
    assert f"the served MAE is {error:,.0f}" in page
    assert "<li>b: its mean went from" in page
    assert "<li>a:" not in page
    assert "e+0" not in page + cli("history", "--state", model.path)[1]


def test_a_row_is_scored_by_the_version_that_served_it(model):
    rows, gate_off = batch(1), {"live.gate": False}
    accuracy = (model.predict(rows).prediction == rows.kind).mean()
    model.update(rows.drop(columns="kind"))
    flipped = batch(2).assign(kind=lambda r: np.where(r.kind == "small", "=large", "small"))
    model.update(flipped, gate_off | {"optimizer.lr": 0.3})
    assert (model.predict(rows).prediction == rows.kind).mean() < accuracy - 0.1
    assert model.history()[1].served_rows == 0
    assert model.label(rows, gate_off).online["accuracy"] == pytest.approx(accuracy)
    assert model.history()[1].served["accuracy"] == pytest.approx(accuracy)


def test_labels_give_one_model_however_they_are_sent(model, tmp_path):
    twin, rows = copy_of_first_version(tmp_path / "twin"), batch(1)
    twin.update(rows)
    model.update(rows.drop(columns="kind"))
    for part in (rows[:120], rows[120:]):
        assert model.label(part).status == "promoted"
    assert weights(model) == weights(twin)


def test_labels_that_come_sooner_for_one_class_do_not_bias_the_model(tmp_path):
    model, rows = started(tmp_path, batch(0), optimizer_lr=0.1), batch(1)
    model.update(rows.drop(columns="kind"))
    early = rows[rows.kind == "=large"][:80]
    assert model.label(early).status == "promoted"
    later = batch(2)
    share = model.predict(later)["probability_=large"].mean()
    assert share == pytest.approx((later.kind == "=large").mean(), abs=0.03)


def test_rows_given_to_init_take_late_labels(tmp_path):
    rows = batch(0)
    model = started(tmp_path, rows.assign(size=rows["size"].where(rows.index < 8)), "size")

    def error():
        return (model.predict(batch(5)).prediction - batch(5)["size"]).abs().mean()

    before, event = error(), model.label(rows)
    assert (event.status, event.labelled, event.online["mae"]) == ("promoted", 192, None)
    assert error() < min(4, before / 2)


def counting():
    """Counts the labelled rows that it is given as new."""

    def update(learner, state, count, batches, key):
        return state, count + batches["new"].mask.sum(), {"loss": 0.0}

    return ocljax.Method(init=lambda learner, state: 0, update=update)


def test_held_out_rows_are_trained_on_once_the_window_has_passed(tmp_path):
    model, counts = started(tmp_path, batch(0), method=counting), []
    for number in (1, 2, 3):
        model.update(batch(number))
        stored = safetensors.numpy.load_file(model.path / f"versions/{number}/method.safetensors")
        counts.append(int(stored["extra"]))
    assert np.diff([0, *counts]).tolist() == [150, 200, 200]


def tosses(seed, rows, levels=None):
    rng = np.random.default_rng(seed)
    x = rng.integers(levels, size=(rows, 2)) if levels else rng.normal(size=(rows, 2)).round(3)
    return pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "kind": rng.choice(["h", "t"], rows)})


@pytest.mark.parametrize("levels", [None, 2, 12])
def test_without_an_id_or_a_time_stored_rows_are_told_from_honest_repeats(tmp_path, levels):
    first, new = tosses(0, 300, levels), tosses(1, 40, levels)
    data = {"path": written(first, tmp_path / "first.csv"), "target": "kind"}
    settings = {"data": data, "model": "linear", "live": {"gate": False}}
    model = LiveModel.init(settings, tmp_path / "model")
    export = pd.concat([first, new])
    event = model.update(export if levels else export.sample(frac=1, random_state=0))
    assert (event.rows, "300 of the 340 rows are stored" in event.notes[-1]) == (40, True)
    assert model.update(tosses(2, 400, levels)).rows == 400


@pytest.mark.parametrize("dropped", [[], ["id"], ["day"]])
def test_a_cumulative_export_gives_its_new_rows_and_its_new_labels(model, dropped):
    rows = batch(1)
    model.update(rows.assign(kind=rows.kind.where(rows.index < 150)).drop(columns=dropped))
    export = pd.concat([batch(0)[100:], rows, batch(2)]).drop(columns=dropped)
    event = model.update(export)
    assert (event.status, event.rows) == ("promoted", 200)
    assert model.history()[1].served_rows == 200
    assert model.update(export).status == model.update(export[:350]).status == "duplicate"


def test_a_held_batch_within_an_export_stays_held_and_a_corrected_one_is_learned(model):
    broken = scrambled(batch(1))
    model.update(broken)
    event = model.update(pd.concat([broken, batch(2)]))
    assert (event.status, event.rows) == ("promoted", 200)
    assert (model.update(batch(1)).rows, model.version) == (200, 2)
