"""A live model with the table recipe."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from live_data import ROWS, batch, written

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
