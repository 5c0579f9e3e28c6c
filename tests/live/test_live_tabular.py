"""A live model with the table recipe."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from live_data import ROWS, batch, sales, written

import ocljax

GOLDEN = Path(__file__).parent / "golden"


def weekly(number):
    """Weekends add 40, and only the date says which they are."""
    rows = batch(number)
    return rows.assign(size=rows["size"] + 40 * (rows.day.dt.day_of_week > 4))


def config(path):
    data = {"path": path, "target": "size", "time": "day", "period": ROWS}
    return {
        "data": data | {"features": ["a", "b", "shop"]},
        "protocol": {"name": "pds", "alpha": 1.0, "window": 1},
        "model": {"name": "tabular", "hidden": [16]},
        "initial": {"epochs": 60},
        "metric": "mae",
    }


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tabular")
    return ocljax.LiveModel.init(config(written(weekly(0), folder / "0.csv")), folder / "model")


@pytest.fixture
def model(first, tmp_path):
    return ocljax.LiveModel(shutil.copytree(first.path, tmp_path / "model"))


def test_it_is_the_backtest(model, tmp_path):
    events = [model.update(weekly(number)) for number in range(1, 5)]
    assert [event.status for event in events] == ["promoted"] * 4
    whole = written(pd.concat(map(weekly, range(5))), tmp_path / "all.csv")
    online = ocljax.run(config(whole), {"protocol.reuse_heldout": True}).curves["online"]
    np.testing.assert_allclose([event.online["mae"] for event in events], online, rtol=1e-3)
    assert online[-1] < 5


def test_a_row_is_predicted_alike_in_any_form_and_by_its_date(first):
    rows = weekly(1)[:20]
    together = first.predict(rows).prediction
    row = rows.iloc[0].to_dict() | {"day": str(rows.day[0].date())}
    assert first.predict(row).prediction[0] == pytest.approx(together[0], rel=1e-5)
    friday, saturday = (
        first.predict(row | {"day": f"2024-08-{n}"}).prediction[0] for n in (16, 17)
    )
    assert saturday - friday == pytest.approx(40, abs=10)
    assert np.isfinite(first.predict(row | {"shop": "west", "a": None}).prediction[0])


def test_it_needs_the_date(first):
    with pytest.raises(ocljax.InputError, match=r"model\.calendar"):
        first.predict(weekly(1).drop(columns="day"))


@pytest.mark.parametrize("cells", [None, 7])
def test_rows_without_a_date_raise_an_alarm(first, cells):
    rows = weekly(1).assign(day=cells)
    assert [(alarm.kind, alarm.column) for alarm in first.monitor(rows).alarms] == [
        ("missing", "day")
    ]
    assert "no date in 'day'" in first.predict(rows[:1]).attrs["notes"][0]
    assert not first.monitor(weekly(1)).alarms


def of_sales(path, **rest):
    data = {"path": path, "target": "sold", "time": "day", "period": 100, "weight": "share"}
    model = {"name": "tabular", "hidden": [8], "members": 2}
    return {"data": data, "model": model, "metric": "mae", "interval": 0.8, **rest}


@pytest.mark.parametrize("loss", [None, "poisson"])
def test_a_weighted_panel_with_new_categories_is_the_backtest(tmp_path, loss):
    first = written(pd.concat(map(sales, range(5))), tmp_path / "0.csv")
    config = of_sales(first, loss=loss, live={"gate": False})
    config["data"] |= {"holdout": 0}
    model, served = ocljax.LiveModel.init(config, tmp_path / "model"), []
    for rows in map(sales, range(5, 9)):
        served.append(model.predict(rows.drop(columns=["sold", "share"])))
        model.update(rows)
    whole = written(pd.concat(map(sales, range(9))), tmp_path / "all.csv")
    changes = {"data.path": whole, "data.initial_periods": 5, "protocol.alpha": 1}
    result = ocljax.run(config | {"save": "predictions"}, changes)
    served = pd.concat(served)
    np.testing.assert_allclose(served, result.predictions[served.columns], rtol=0.02, atol=0.5)
    scores = [event.served["mae"] for event in model.history()[1:]]
    np.testing.assert_allclose(scores, result.curves["online"], rtol=0.01)
    model.rollback(0)
    np.testing.assert_array_equal(model.predict(sales(5)), served[:100])
    with pytest.raises(ocljax.InputError, match="is no weight"):
        model.update(sales(9).assign(share=-1))


def test_a_stored_panel_predicts_the_same_and_goes_on_learning(tmp_path):
    model = ocljax.LiveModel(shutil.copytree(GOLDEN / "format-4-panel", tmp_path / "model"))
    expected = pd.read_csv(GOLDEN / "format-4-panel.csv")
    predicted = model.predict(expected)
    np.testing.assert_allclose(predicted, expected[["prediction", "low", "high"]], rtol=1e-4)
    assert model.update(sales(6), {"live.gate": False}).status == "promoted"


def test_a_stored_folder_predicts_the_same_and_learns_late_labels_and_a_new_class(tmp_path):
    model = ocljax.LiveModel(shutil.copytree(GOLDEN / "tabular", tmp_path / "model"))
    predicted = model.predict(GOLDEN / "tabular.csv")
    expected = pd.read_csv(GOLDEN / "tabular.csv")[predicted.columns]
    pd.testing.assert_frame_equal(predicted, expected, check_dtype=False, atol=1e-5)
    rows = batch(2).assign(kind=lambda rows: rows.kind.mask(rows["size"] < 70, "tiny"))
    assert model.update(rows.drop(columns="kind")).status == "promoted"
    assert model.label(rows[["id", "kind"]], {"live.new_classes": True}).status == "promoted"
    later = batch(3)
    assert (model.predict(later[later["size"] < 55]).prediction == "tiny").mean() > 0.8
