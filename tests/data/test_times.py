"""Dates however they are written, the times' own clock, and rows that share a time."""

import numpy as np
import pandas as pd
import pytest
from data_files import write_csv

import ocljax
from ocljax.data.read.conventions import Conventions
from ocljax.data.read.reading import read_frame
from ocljax.data.read.times import read_times
from ocljax.data.request import Request, Tabular
from ocljax.data.sources.table import table
from ocljax.runner import run_spec

DAYS = pd.date_range("2024-01-01 14:30", periods=300, freq="D")


def times_of(tmp_path, moments, layouts, order=None):
    names = list("abcd")[: len(layouts)]
    rows = [[moment.strftime(layout) for layout in layouts] for moment in moments]
    frame = read_frame(write_csv(tmp_path / "t.csv", rows, names))
    return read_times(frame, names, Conventions(date_order=order)).values


@pytest.mark.parametrize("around", ["{} %H:%M", "%H:%M {}", "%a {} %H:%M", "%A, {}, %I:%M %p"])
@pytest.mark.parametrize(
    ("order", "layout"),
    [("dmy", "%d/%m/%Y"), ("mdy", "%m/%d/%y"), ("dmy", "%d.%m.%y"), ("ymd", "%y/%m/%d")],
)
def test_the_order_holds_wherever_the_date_stands(tmp_path, around, order, layout):
    layouts = [around.format(layout)]
    np.testing.assert_array_equal(times_of(tmp_path, DAYS[:12], layouts, order), DAYS[:12])
    if order != "ymd":
        np.testing.assert_array_equal(times_of(tmp_path, DAYS, layouts), DAYS)


@pytest.mark.parametrize("layout", ["%y/%m/%d", "%y.%m.%d", "%y-%m-%d"])
@pytest.mark.parametrize("moments", [DAYS, pd.date_range("2001", periods=200, freq="MS")])
def test_a_year_that_comes_first_is_never_taken_for_a_day(tmp_path, layout, moments):
    with pytest.raises(ocljax.InputError, match=r"data\.date_order to .*ymd"):
        times_of(tmp_path, moments, [layout])


@pytest.mark.parametrize(
    ("layouts", "order"),
    [
        (["%d-%b-%y"], None),
        (["%b %d, %y"], None),
        (["%y-%b-%d"], "ymd"),
        (["%d/%m/%y"], None),
        (["%d%m%Y"], "dmy"),
        (["%Y.%m.%d"], "dmy"),
        (["%y", "%m", "%d"], None),
        (["%Y", "%B", "%d"], None),
        (["%y", "%b", "%d"], None),
    ],
    ids=str,
)
def test_two_digit_years_and_month_names(tmp_path, layouts, order):
    days = pd.DatetimeIndex(["1969-01-31", "1975-05-20", "2003-02-01", "2068-12-13"])
    np.testing.assert_array_equal(times_of(tmp_path, days, layouts, order), days)


def written(tmp_path, moments, form="t.csv"):
    frame = pd.DataFrame({"at": moments, "x": np.arange(len(moments)) % 7, "y": 0})
    path = tmp_path / form
    frame.to_parquet(path) if form == "t.parquet" else frame.to_csv(path, index=False)
    return {"path": str(path), "target": "y", "time": "at", "holdout": 0}


@pytest.mark.parametrize("zone", ["Europe/London", "Asia/Kolkata", "America/Los_Angeles"])
@pytest.mark.parametrize("form", ["t.csv", "t.parquet", "spelled.csv"])
def test_periods_and_the_calendar_follow_the_times_own_clock(tmp_path, zone, form):
    moments = pd.date_range("2023-01-01", "2023-12-31", freq="7h", tz=zone)
    cells = moments.strftime("%a, %d %b %Y %H:%M %z") if form == "spelled.csv" else moments
    request, wall = Request(tabular=Tabular(True)), moments.tz_localize(None)
    data = table(request, **written(tmp_path, cells, form), period="month")
    assert [len(ids) for ids in data.split.train] == np.bincount(moments.month)[1:].tolist()
    naive = table(request, **written(tmp_path, wall), period="month")
    rows = np.arange(len(wall))
    np.testing.assert_array_equal(data.x[rows], naive.x[rows])


def test_an_hour_that_the_clock_repeats_is_two_periods_in_their_true_order(tmp_path):
    moments = pd.date_range("2023-10-28 22:00", periods=36, freq="10min", tz="UTC")
    local = moments.tz_convert("Europe/Berlin")
    data = table(Request(), **written(tmp_path, local[np.arange(36) * 5 % 36]), period="hour")
    assert [len(ids) for ids in data.split.train] == [6] * 6
    np.testing.assert_array_equal(data.times, local.tz_localize(None))


def tosses(tmp_path, flipped=None, days=40, each=25):
    """A coin is tossed for each day, and is the label of all its rows."""
    random = np.random.default_rng(0)
    coins = random.integers(2, size=days) ^ (np.arange(days) == flipped)
    frame = pd.DataFrame({"day": np.arange(days).repeat(each), "y": coins.repeat(each)})
    frame.assign(x=random.normal(size=len(frame))).to_csv(tmp_path / "t.csv", index=False)
    data = {"path": str(tmp_path / "t.csv"), "target": "y", "time": "day", "period": 60}
    config = {"data": data, "batch_size": 10, "initial": {"epochs": 1}, "save": ["predictions"]}
    return config | {"model": "tabular"}


@pytest.mark.parametrize(
    "protocol",
    [
        {"name": "pds", "alpha": 1},
        {"name": "realtime", "warmup": 30},
        {"name": "realtime", "warmup": 30, "label_delay": 1, "complexity": "3/2"},
    ],
    ids=str,
)
def test_no_label_reaches_a_row_of_its_own_time(tmp_path, protocol):
    before = ocljax.run(tosses(tmp_path) | {"protocol": protocol}).predictions
    for day in (1, 2, 7):
        after = ocljax.run(tosses(tmp_path, day) | {"protocol": protocol}).predictions
        differs = before["probability_1"] != after["probability_1"]
        assert before["row"][differs].min() >= 25 * (day + 1)


def test_the_blind_baseline_and_recent_labels_wait_too_unless_ties_are_ordered(tmp_path):
    config = tosses(tmp_path, days=200) | {"protocol": {"name": "realtime", "warmup": 30}}
    waiting, ordered = ocljax.run(config), ocljax.run(config, {"data.ties": "ordered"})
    assert max(waiting.baselines["blind"], waiting.metrics["avg_online"]) < 0.6
    assert min(ordered.baselines["blind"], ordered.metrics["avg_online"]) > 0.7


@pytest.mark.parametrize("day", [0, 1, 5])
def test_warm_up_and_held_out_rows_hear_nothing_of_their_own_time(tmp_path, day):
    changes = {"protocol": {"name": "realtime", "warmup": 60}, "data.holdout": 0.3}
    rows = np.arange(25 * (day + 1))
    inputs = [run_spec(tosses(tmp_path, d), changes).data.dataset.x[rows] for d in (None, day)]
    np.testing.assert_array_equal(*inputs)


def test_rows_of_one_time_alone_are_refused_with_the_setting(tmp_path):
    config = tosses(tmp_path, days=1, each=200)
    for protocol in ({"name": "pds"}, {"name": "realtime", "warmup": 30}):
        with pytest.raises(ocljax.InputError, match=r"data\.ties to ordered"):
            run_spec(config | {"protocol": protocol})
