"""What the table source makes of a file that it can read, and what its encoder does later."""

import json

import numpy as np
import pandas as pd
import pytest
from data_files import HEADER, LETTERS, clean_rows, own_cache, read, real_file, spelled, write_csv  # noqa: F401

from ocljax.core.errors import InputError
from ocljax.data.encode import encoder as encoder_module
from ocljax.data.encode import text as text_module
from ocljax.data.encode.encoder import Encoder
from ocljax.data.encode.features import SPARE_CATEGORIES
from ocljax.data.encode.fitting import labelled
from ocljax.data.encode.roles import Roles
from ocljax.data.read.times import Times
from ocljax.data.request import Request, Tokenizer
from ocljax.data.sources.table import table
from ocljax.data.split.periods import period_numbers


def test_features_agree_with_pandas(tmp_path):
    path = write_csv(tmp_path / "t.csv", clean_rows())
    data, frame = read(path), pd.read_csv(path)
    numbers, first = frame[["temp", "visits"]], data.split.initial
    expected = (numbers - numbers.iloc[first].mean()) / numbers.iloc[first].std(ddof=0)
    np.testing.assert_allclose(data.x[:, -2:], expected, rtol=1e-5)
    np.testing.assert_allclose(data.x[:, :3], pd.get_dummies(frame["city"]) * 3**0.5, rtol=1e-6)
    assert data.x.shape == (60, 3 + SPARE_CATEGORIES + 1 + 2)
    assert [len(ids) for ids in data.split.train + data.split.heldout] == [16] * 3 + [4] * 3


@pytest.mark.parametrize("target", ["label", "temp"])
def test_only_path_and_target_are_needed_and_the_resolved_settings_rerun(tmp_path, target):
    given = {"path": str(write_csv(tmp_path / "t.csv", clean_rows())), "target": target}
    data = table(Request(), **given)
    task = "regression" if target == "temp" else "classification"
    assert data.resolved == {"task": task, "period": 3, "holdout": 0.2}
    assert table(Request(), **given, **data.resolved).fingerprint == data.fingerprint


@pytest.mark.parametrize("protocol", ["pds", "realtime"])
def test_later_rows_change_nothing_earlier(tmp_path, protocol):
    request, rows = Request(protocol == "pds", 20 if protocol == "realtime" else None), clean_rows()
    before = read(write_csv(tmp_path / "a.csv", rows), request)
    rows[30:] = [[r[0], f"A town {i}", "", "1e9", r[4]] for i, r in enumerate(rows[30:])]
    after = read(write_csv(tmp_path / "b.csv", rows), request)
    np.testing.assert_array_equal(after.x[:30], before.x[:30])
    slots = after.x[30:, :-2].argmax(1).tolist()
    assert slots == [*range(3, 3 + SPARE_CATEGORIES), *[3 + SPARE_CATEGORIES] * 14]


@pytest.mark.parametrize("row", [2, 45])
def test_a_word_among_numbers_is_named(tmp_path, row):
    rows = clean_rows()
    rows[row][2] = "warm"
    path = write_csv(tmp_path / "t.csv", rows)
    with pytest.raises(InputError, match=rf"line {row + 2}: .*'temp'.*'warm'.*data\.categorical"):
        read(path)
    assert read(path, missing=["warm"], holdout=0).x.shape[1] == 22 + (row < 20)


def test_rows_without_a_time_or_a_target_are_counted(tmp_path):
    rows = clean_rows()
    rows[0][0], rows[30][4], rows[31][4], rows[32][4] = "NA", "", "NaN", "none"
    data = read(write_csv(tmp_path / "t.csv", rows))
    assert data.classes == ("high", "low", "none")
    assert np.flatnonzero(np.isnan(data.y)).tolist() == [29, 30]
    assert "1 of 60 rows have no time" in data.notes[0]
    assert "2 of 59 rows have no target" in data.notes[1]


def test_numbered_classes_are_one_class_however_they_are_written(tmp_path):
    labels = ["10", "2.0", "2", "None", "10.0", "-"] * 10
    rows = [[*row[:4], label] for row, label in zip(clean_rows(), labels, strict=True)]
    data = read(write_csv(tmp_path / "t.csv", rows))
    assert data.classes == ("2", "10")
    np.testing.assert_array_equal(data.y[:6], [1, 0, 0, np.nan, 1, np.nan])


def test_ids_and_copies_of_the_target_are_pointed_out(tmp_path):
    rows = [[*row, 100 + i, int(row[4] == "low")] for i, row in enumerate(clean_rows())]
    notes = read(write_csv(tmp_path / "t.csv", rows, [*HEADER, "n", "leak"]), holdout=0).notes
    assert [note.partition(".")[0].partition(":")[0] for note in notes] == [
        "Feature 'leak' looks like a copy of the target",
        "Feature 'n' looks like an id",
    ]


@pytest.mark.parametrize(
    ("unit", "frequency"),
    [("hour", "h"), ("day", "D"), ("week", "W"), ("month", "M"), ("quarter", "Q"), ("year", "Y")],
)
def test_calendar_periods_agree_with_pandas(unit, frequency):
    seconds = np.sort(np.random.default_rng(0).integers(-(10**8), 10**8, 300))
    times = seconds.astype("datetime64[s]")
    expected = pd.factorize(pd.DatetimeIndex(times).to_period(frequency))[0]
    np.testing.assert_array_equal(
        period_numbers(300, Times(times, times), unit, 2), np.maximum(expected - 1, 0)
    )


def test_the_regression_set_is_period_zeros_matching_rows(tmp_path):
    rows = clean_rows()
    wanted = {"City": ["oslo", "Zürich"], "temp": {"min": 5}}
    split = read(write_csv(tmp_path / "t.csv", rows), regression_set=wanted).split
    expected = [i for i, r in enumerate(rows[:20]) if r[1] != "New York" and float(r[2]) >= 5]
    assert sorted([*split.regression_train, *split.regression_test]) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task": "regression"}, "is not a number.*data.task"),
        ({"period": "year"}, "at least two periods"),
        ({"time": None}, "needs dates"),
        ({"features": ["temp", "label"]}, "among data.features"),
        ({"features": ["tmp"]}, "Did you mean 'temp'"),
        ({"regression_set": {"city": "Rome"}}, "matches fewer than two"),
        ({"text": "city"}, "model.name=distilbert"),
        ({"classes": ["high"]}, "'low', which is not one of the classes"),
    ],
)
def test_a_wrong_setting_is_explained(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        read(write_csv(tmp_path / "t.csv", clean_rows()), **settings)


def test_text_stays_text_and_many_texts_are_tokenised_once(tmp_path, monkeypatch):
    texts = ["NA", "", 'a, "b"\nc'] * 20
    rows = [[row[0], text, *row[2:]] for row, text in zip(clean_rows(), texts, strict=True)]
    path, counts = write_csv(tmp_path / "t.csv", rows), []
    counting = Tokenizer("letters", lambda t: counts.append(len(t)) or LETTERS.encode(t))
    monkeypatch.setattr(text_module, "_TEXTS_AT_ONCE", 25)
    for _ in range(2):
        assert spelled(read(path, Request(tokenizer=counting), text="city").x) == texts
    assert [count for count in counts if count > 1] == [25, 25, 10]


def test_a_large_table_is_made_one_hot_as_it_is_read(tmp_path, monkeypatch):
    path = write_csv(tmp_path / "t.csv", clean_rows())
    dense = read(path).x
    monkeypatch.setattr(encoder_module, "_DENSE_BYTES", 0)
    lazy = read(path).x
    assert not isinstance(lazy, np.ndarray)
    np.testing.assert_array_equal(lazy[np.array([7, 3])], dense[[7, 3]])


def test_pieces_are_encoded_as_the_whole_is(tmp_path):
    """The pieces alone are ambiguous, lack the target, and have their columns in another order."""
    rows = [
        [
            f"{r[0][8:]}/{r[0][5:7]}/2020",
            f"town {i // 2}",
            r[2].replace(".", ","),
            f"1.{i:03}",
            r[4],
        ]
        for i, r in enumerate(clean_rows())
    ]
    whole = read(write_csv(tmp_path / "whole.csv", rows, delimiter=";"), holdout=0)
    roles = Roles(target="label", time="date")
    first = roles.read(write_csv(tmp_path / "first.csv", rows[:20], delimiter=";"))
    encoder, _ = labelled(first, roles).fit()
    for start, stop in [(20, 21), (21, 30), (30, 60)]:
        piece = [row[3::-1] for row in rows[start:stop]][::-1]
        encoder = Encoder.from_dict(json.loads(json.dumps(encoder.to_dict())))
        frame = encoder.read(write_csv(tmp_path / "next.csv", piece, HEADER[3::-1], delimiter=";"))
        frame, encoder = encoder.in_time_order(frame)
        x, encoder = encoder.x(frame)
        np.testing.assert_array_equal(x, whole.x[start:stop])
        assert np.isnan(encoder.y(frame)).all()


def test_a_later_file_may_bring_a_class_but_not_lack_a_feature(tmp_path):
    encoder = read(write_csv(tmp_path / "t.csv", clean_rows())).encoder
    frame = encoder.read(write_csv(tmp_path / "new.csv", [[*clean_rows()[0][:4], "Mid"]]))
    assert encoder.target.new_classes(frame, encoder.conventions) == ["Mid"]
    assert encoder.with_classes(["Mid"]).y(frame).tolist() == [2]
    with pytest.raises(InputError, match=r"needs every feature.*'temp'"):
        encoder.read(write_csv(tmp_path / "less.csv", [["Oslo", "3"]], ["city", "visits"]))
    with pytest.raises(InputError, match="another version"):
        Encoder.from_dict(encoder.to_dict() | {"format": 2})


@pytest.mark.slow
def test_the_two_years_of_bike_rentals():
    path = real_file("bike_2011_2012.csv")
    data = read(path, target="cnt", time="dteday")
    np.testing.assert_array_equal(data.y, pd.read_csv(path)["cnt"])
    assert len(data.split.train) == 24
    assert "'instant' looks like an id" in data.notes[0]
    assert "'casual' and 'registered'" in data.notes[1]
