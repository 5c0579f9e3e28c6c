"""Dirt is bounded or named, guesses are said, and clean data gets no note."""

import re

import numpy as np
import pandas as pd
import pytest
from data_files import real_file

import ocljax
from ocljax.core.randomness import seed_of
from ocljax.data.request import Request
from ocljax.data.sources.table import table
from ocljax.runner import run_spec

ROWS = 600


def columns(seed=0):
    random = np.random.default_rng(seed)
    a, b = random.normal(size=(2, ROWS)).round(3)
    return pd.DataFrame({"a": a, "b": b, "y": (10 + a - b + random.normal(0, 0.2, ROWS)).round(3)})


@pytest.fixture
def read(tmp_path):
    def read(frame, protocol="pds", **settings):
        frame.to_csv(tmp_path / "t.csv", index=False)
        settings = {"target": "y", "period": 100, "holdout": 0, **settings}
        return table(Request(protocol == "pds"), path=str(tmp_path / "t.csv"), **settings)

    return read


def with_cells(name, rows, value):
    frame = columns()
    frame.loc[rows, name] = value
    return frame


def only_note(data, pattern):
    assert len(data.notes) == 1
    return re.search(pattern, data.notes[0])


@pytest.mark.parametrize("protocol", ["pds", "realtime"])
@pytest.mark.parametrize(
    ("rows", "value"),
    [
        *(([350], 9999), ([7], 12345.6), ([7], 1e35), ([3], 60), ([350], 60), ([400], -30)),
        *((range(5, ROWS, 4), -999), (range(2, ROWS, 5), -20), (range(300, 600), 500)),
    ],
    ids=str,
)
def test_a_wild_feature_is_read_as_an_empty_cell_and_named(read, protocol, rows, value):
    data = read(with_cells("a", rows, value), protocol)
    np.testing.assert_array_equal(data.x, read(with_cells("a", rows, np.nan), protocol).x)
    assert only_note(data, rf"line {rows[0] + 2}: column 'a'.*counts as missing.*data\.missing")
    assert data.wild_values == ()


def test_a_wild_feature_can_be_kept(read):
    data, first = read(with_cells("a", [350], 9999), wild="keep"), columns().a[:100]
    assert data.x[350, 0] == pytest.approx((9999 - first.mean()) / first.std(ddof=0))
    assert data.wild_values == data.notes
    assert only_note(data, "line 352: column 'a'.*used as it is")


@pytest.mark.parametrize("first", [0, 300])
@pytest.mark.parametrize("code", [-999, -99.9])
def test_a_negative_code_among_large_counts_is_no_value(read, first, code):
    counts = columns().assign(a=np.random.default_rng(0).uniform(0, 5000, ROWS))
    coded = counts.assign(a=counts.a.mask((counts.index >= first) & (counts.index % 9 == 0), code))
    assert read(coded).fingerprint == read(coded.replace(code, np.nan)).fingerprint


@pytest.mark.parametrize(
    ("rows", "value"),
    [(range(2, ROWS, 5), -20), (range(2, ROWS, 5), 9999), ([400], -999), (range(300, 350), -999)],
    ids=str,
)
def test_a_code_among_targets_is_no_label(read, rows, value):
    data = read(with_cells("y", rows, value))
    assert data.fingerprint == read(with_cells("y", rows, np.nan)).fingerprint
    assert re.search(rf"line {rows[0] + 2}: .*code for no label.*data\.wild", data.notes[0])
    assert (read(with_cells("y", rows, value), wild="keep").y[rows] == value).all()


def test_a_code_among_classes_is_no_label(read):
    frame = columns().assign(y=[0, 1, -999] * 200)
    assert read(frame).classes == ("0", "1")
    assert read(frame, classes=[0, 1, -999]).classes == ("0", "1", "-999")


def errors(tmp_path, frame, **changes):
    frame.to_csv(tmp_path / "t.csv", index=False)
    data = {"path": str(tmp_path / "t.csv"), "target": "y", "period": 100, "holdout": 0}
    config = {"data": data, "metric": "mae", "save": ["predictions"], "protocol": {"alpha": 1}}
    result = ocljax.run(config, changes)
    rows = result.predictions.set_index("row")
    return result, rows, (rows["prediction"] - columns().y).abs().dropna()


@pytest.mark.parametrize(("row", "value"), [(40, 999999), (40, -30), (150, 999999), (150, 60)])
def test_a_wild_target_is_not_learned_and_is_scored_as_written(tmp_path, row, value):
    clean, _, usual = errors(tmp_path, columns())
    result, rows, gaps = errors(tmp_path, with_cells("y", [row], value))
    assert gaps.mean() < 1.1 * usual.mean()
    assert any(f"line {row + 2}" in note and "as written" in note for note in result.notes)
    written = (rows["prediction"] - rows["target"]).abs().mean()
    assert result.metrics["avg_online"] == pytest.approx(written, rel=1e-5)
    assert (rows["target"].max() == value) == (row > 100)
    assert result.baselines["blind"] < 1.1 * clean.baselines["blind"] + value / 500 * (row > 100)


@pytest.mark.parametrize("moved", [lambda y: y + 40, lambda y: 0 * y], ids=["level", "closed"])
def test_a_target_that_moves_for_good_is_learned(tmp_path, moved):
    frame = columns().assign(y=lambda f: f.y + 100)
    frame.loc[200:, "y"] = moved(frame.y[200:])
    result = errors(tmp_path, frame, **{"method": "NBO-30", "optimizer.lr": 0.02})[0]
    assert result.curves["online"][-1] < result.curves["online"][1] / 10


def test_a_label_that_is_never_revealed_has_no_say_in_what_is_wild(tmp_path):
    frame = with_cells("y", range(500, 600, 40), 80)
    frame.to_csv(tmp_path / "t.csv", index=False)
    config = {"data": {"path": str(tmp_path / "t.csv"), "target": "y", "period": 100}}
    spec = run_spec(config)
    revealed = spec.protocol.prepare(seed_of(0), spec.data.padded)["feedback"].history
    hidden = np.setdiff1d(np.arange(100, 500), revealed)
    frame.loc[hidden, "y"] = np.linspace(12, 90, len(hidden))
    frame.to_csv(tmp_path / "t.csv", index=False)
    assert spec.data.y[revealed].max() < 20
    np.testing.assert_array_equal(run_spec(config).data.y[revealed], spec.data.y[revealed])


def test_a_feature_that_moves_for_good_is_followed_without_a_note(read):
    values = columns().a + 40 * (np.arange(ROWS) >= 300)
    data = read(columns().assign(a=values))
    np.testing.assert_allclose(
        data.x[310:, 0], (values[310:] - values[:100].mean()) / values[:100].std(ddof=0), rtol=1e-5
    )
    assert data.notes == ()


@pytest.mark.parametrize(
    "make",
    [
        lambda random: random.lognormal(0, 1, ROWS),
        lambda random: np.arange(ROWS) ** 3 + 0.5,
        lambda random: random.exponential(size=ROWS) * (random.random(ROWS) < 0.1),
        lambda random: random.normal(size=ROWS) * 1e-15,
        lambda random: 1.7e12 + random.normal(size=ROWS) * 20,
        lambda random: random.choice([0, 1, 2, 500], ROWS),
        lambda random: random.normal(random.choice([0, 400], ROWS)),
    ],
    ids=["long tail", "trend", "rain", "tiny", "offset", "levels", "two sites"],
)
def test_an_odd_but_honest_column_is_only_standardised(read, make):
    values = make(np.random.default_rng(1))
    data = read(columns().assign(a=values))
    expected = (values - values[:100].mean()) / values[:100].std()
    np.testing.assert_allclose(data.x[:, 0], expected, rtol=1e-4, atol=1e-4)
    assert data.notes == ()


def test_a_later_row_never_decides_what_is_wild(read):
    frame = with_cells("a", [150], 900)
    before = read(frame).x
    frame.loc[200:, "a"] = np.linspace(3, 2000, 400)
    np.testing.assert_array_equal(read(frame).x[:200], before[:200])


@pytest.mark.parametrize("first", [[0, 0], [0.3, 0.1 + 0.2], [0, 0.1 + 0.2 - 0.3]], ids=str)
def test_a_constant_that_later_moves_is_bounded_whatever_its_unit(read, first):
    later = np.random.default_rng(0).uniform(1, 5, 300)
    xs = []
    for unit in (1e3, 1e9):
        data = read(columns().assign(c=np.r_[np.resize(first, 300), unit * later]))
        assert only_note(data, r"line 302: column 'c'.*data\.initial_periods")
        xs.append(data.x[:, 2])
    np.testing.assert_allclose(*xs, atol=1e-3)
    assert np.abs(xs[0]).max() == pytest.approx(3)
    assert np.corrcoef(xs[0][300:], later)[0, 1] > 0.95


def test_a_constant_that_moves_less_stays_small_and_a_flag_stays_as_it_is(read):
    is_late = np.arange(ROWS) >= 300
    assert 3 < read(columns().assign(c=30 * is_late)).x[:, 2].max() < 6
    flagged = read(columns().assign(c=1 * is_late))
    assert (flagged.x[:, 2].tolist(), flagged.notes) == (is_late.tolist(), ())


def test_a_target_that_was_constant_is_named_when_it_moves(read):
    frame = columns().assign(y=lambda f: np.r_[np.zeros(300), np.linspace(1, 5000, 300)])
    assert re.search(r"column 'y'.*data\.initial_periods", read(frame).wild_values[0])


def test_dirt_costs_a_run_almost_nothing(tmp_path):
    still = columns().assign(c=0.0)
    dirty = still.assign(c=np.r_[np.zeros(300), np.linspace(1000, 5000, 300)])
    dirty.loc[350, "a"] = 9999
    errors = []
    for frame in (still, dirty):
        frame.to_csv(tmp_path / "t.csv", index=False)
        data = {"path": str(tmp_path / "t.csv"), "target": "y", "period": 100}
        result = ocljax.run({"data": data, "metric": "mae"})
        errors.append(result.metrics["avg_online"])
    assert errors[1] < 1.25 * errors[0] < 0.4


def test_a_last_period_of_one_row_is_merged(read):
    data = read(columns()[:501])
    assert [len(ids) for ids in data.split.train] == [100] * 4 + [101]
    assert only_note(data, "last period has only 1 row")
    assert len(read(columns()[:520]).split.train) == 6


@pytest.mark.parametrize(
    ("days", "note"), [([1, 300, 299], "Period 0"), ([300, 2, 298], "Period 1")]
)
def test_another_small_period_is_named(read, days, note):
    frame = columns().assign(day=np.repeat(["2024-01-05", "2024-01-06", "2024-01-07"], days))
    assert read(frame, time="day", period="day").notes[-1].startswith(f"{note} has only")


def test_numbered_classes_taken_as_a_regression_are_named(read):
    frame = columns().assign(y=np.random.default_rng(0).integers(0, 30, ROWS))
    assert only_note(read(frame), r"30 different whole numbers.*data\.task")
    assert read(frame, task="regression").notes == ()
    assert len(read(frame, task="classification").classes) == 30


def test_categories_that_run_out_of_slots_are_named_with_a_mend_that_works(read):
    shops = np.r_[np.arange(100) % 4, 4 + np.arange(500) % 20]
    frame = columns().assign(a=[f"shop {n}" for n in shops])
    assert only_note(read(frame), r"line 118: .*4 categories in 100 rows.*spare_categories by 4")
    mended = read(frame, spare_categories=20)
    np.testing.assert_array_equal(mended.x[:, :-1], 2 * np.eye(25)[shops])
    assert mended.notes == ()


@pytest.mark.parametrize("labels", [["3.1", "3.10", "3.2"], ["A", "a", "b"]], ids=str)
def test_merged_spellings_are_named_and_can_be_kept_apart(read, labels):
    frame = columns().assign(y=labels * 200)
    merged = read(frame, task="classification")
    assert len(merged.classes) == 2
    assert only_note(merged, rf"'{labels[0]}' and '{labels[1]}'.*data\.exact_labels")
    exact = read(frame, task="classification", exact_labels=True)
    assert (list(exact.classes), exact.y[:3].tolist(), exact.notes) == (labels, [0, 1, 2], ())


@pytest.mark.parametrize(
    ("labels", "is_split"),
    [
        (["new york", "new-york"], True),
        (["Zürich", "Zurich"], True),
        (["yes", "true"], True),
        (["A+", "A-"], False),
        (["1.1.2", "11.2"], False),
        (["-1", "1"], False),
    ],
    ids=str,
)
def test_a_class_that_may_be_split_by_its_spelling_is_named(read, labels, is_split):
    data = read(columns().assign(y=labels * 300))
    assert len(data.classes) == 2
    assert ["different labels" in note for note in data.notes] == [True] * is_split


def test_true_and_false_beside_one_and_zero_are_two_classes(read):
    data = read(columns().assign(y=["True", "0", "1", "False"] * 150))
    assert (data.classes, data.y[:4].tolist()) == (("0", "1"), [1, 0, 1, 0])


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["pds", "realtime"])
@pytest.mark.parametrize(
    ("name", "settings", "faulty"),
    [
        ("bike.csv", {"target": "cnt", "time": "dteday"}, ""),
        ("pollution.csv", {"target": "pm25", "time": "date", "period": "quarter"}, ""),
        ("elec.csv", {"target": "class", "period": 2266}, ""),
        ("flights.csv", {"target": "cancelled", "time": "date"}, ""),
        ("houses.csv.gz", {"target": "price", "time": "date"}, ""),
        ("parking.csv.gz", {"target": "Occupancy", "time": "LastUpdated", "period": "week"}, ""),
        ("avocado.csv.gz", {"target": "volume", "time": "Date"}, ""),
        ("outdoor.csv.gz", {"target": "target", "task": "classification", "period": 200}, ""),
        ("hotel.csv.gz", {"target": "is_canceled", "time": "booked"}, "id known"),
        ("ozone.csv.gz", {"target": "ozone", "time": "date", "period": "year"}, "x56 x61 x66 x69"),
        (
            "traffic.csv.gz",
            {"target": "traffic_volume", "time": "date_time", "period": "quarter"},
            "temp rain_1h weather_description",
        ),
    ],
)
def test_a_public_stream_gets_notes_only_on_its_real_faults(name, settings, faulty, protocol):
    given = {"path": str(real_file(f"streams/{name}")), "period": "month", **settings}
    data = table(Request(protocol == "pds"), **given)
    named = {re.search("'(.*?)'", note)[1] for note in data.notes}
    assert named == set(faulty.split())
