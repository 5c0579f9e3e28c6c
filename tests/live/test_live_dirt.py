"""Dirty values, ids and spellings in the files that a live model is given."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from live_data import batch, config, copy_of_first_version, written
from tiny import cli

from ocljax import InputError
from ocljax.live.live_model import LiveModel


def started(tmp_path, rows, **data):
    settings = config(written(rows, tmp_path / "first.csv"))
    settings["data"] |= data
    return LiveModel.init(settings, tmp_path / "model")


def test_a_wild_cell_is_predicted_as_an_empty_one_whatever_its_neighbours(tmp_path):
    model, rows = copy_of_first_version(tmp_path / "model", "size"), batch(1, 3)
    wild = model.predict(rows.assign(a=[9, 900, 0]))
    pd.testing.assert_frame_equal(wild, model.predict(rows.assign(a=[9, np.nan, 0])))
    assert "row 2: column 'a' holds '900'" in wild.attrs["notes"][0]


def test_a_wild_target_in_a_batch_is_named(tmp_path):
    model, rows = copy_of_first_version(tmp_path / "model", "size"), batch(1)
    rows.loc[40, "size"] = -9999
    assert "row 41: column 'size' holds '-9999'" in model.update(rows).notes[0]


def test_ids_are_compared_exactly(tmp_path):
    model = copy_of_first_version(tmp_path / "model")
    ids = ["kq0", "Kq0", "3.1", "3.10", "7", "007", "17"]
    rows = batch(1, 7).assign(id=ids)
    assert model.update(rows.drop(columns="kind"), {"live.gate": False}).status == "promoted"
    labels = pd.DataFrame({"id": ["Kq0", "KQ0", "3.10", "007", "17.0"], "kind": "small"})
    assert "1 labels match no row" in model.label(labels).notes[0]
    assert pd.read_parquet(model.path / "batches/2/rows.parquet").row.tolist() == [1, 3, 5, 6]


def test_a_folder_of_format_1_keeps_its_folded_ids(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "golden" / "format-1", tmp_path / "model")
    model, rows = LiveModel(folder), batch(4)
    model.update(rows.drop(columns="kind"), {"live.gate": False})
    assert model.label(rows.assign(id=rows.id.str.upper())).labelled == len(rows)
    assert json.loads((folder / "state.json").read_text())["folds_ids"]
    before, after = (
        json.loads((folder / f"versions/{n}/version.json").read_text()) for n in (2, 3)
    )
    assert after["encoder"] == before["encoder"]
    with pytest.raises(InputError, match="only in spelling"):
        model.update(batch(5, 2).assign(id=["kq0", "Kq0"]))


@pytest.mark.parametrize("kinds", [(int, bool), (bool, int)], ids=["1 then True", "True then 1"])
def test_true_and_false_are_one_and_zero(tmp_path, kinds):
    first, later = (
        batch(n).assign(kind=lambda rows: rows.kind == "small").astype({"kind": kind})
        for n, kind in enumerate(kinds)
    )
    event = started(tmp_path, first).update(written(later, tmp_path / "next.csv"))
    assert event.online["accuracy"] > 0.85


def test_later_files_are_read_with_the_first_ones_settings(tmp_path):
    def spread(number):
        rows = batch(number).replace({"kind": {"=large": "S", "small": "s"}})
        return rows.assign(year=rows.day.dt.year, month=rows.day.dt.month, day=rows.day.dt.day)

    settings = {"time": ["year", "month", "day"], "exact_labels": True, "missing": {"a": [-7]}}
    model, rows = started(tmp_path, spread(0), **settings), spread(1)
    assert model.update(rows[::-1]).online["accuracy"] > 0.85
    assert pd.read_parquet(model.path / "batches/1/rows.parquet").id.tolist() == list(rows.id)
    coded, empty = (model.predict(rows.assign(a=value)) for value in (-7, np.nan))
    pd.testing.assert_frame_equal(coded, empty)
    assert set(coded.prediction) == {"S", "s"}


@pytest.mark.parametrize("form", ["csv", "xlsx", "json"])
def test_a_row_of_empty_cells_gets_its_prediction(tmp_path, form):
    model, rows = copy_of_first_version(tmp_path / "model"), batch(1, 6)[["a", "b", "shop"]]
    rows.loc[[0, 3]] = None
    path = tmp_path / f"rows.{form}"
    if form == "json":
        rows.to_json(path, orient="records")
    else:
        getattr(rows, "to_csv" if form == "csv" else "to_excel")(path, index=False)
    if form == "csv":
        path.write_text(path.read_text().replace("\n", "\n\n", 2))  # Blank lines are no rows.
    pd.testing.assert_frame_equal(model.predict(path), model.predict(rows))


@pytest.mark.parametrize("empty", ['""', ""])
def test_an_empty_cell_of_a_single_column_is_a_row(tmp_path, empty):
    settings = config(written(batch(0), tmp_path / "first.csv"))
    model = LiveModel.init(settings, tmp_path / "model", {"data.features": ["a"]})
    (tmp_path / "rows.csv").write_text(f"a\n2\n{empty}\n-2\n")
    expected = model.predict(pd.DataFrame({"a": [2, None, -2]}))
    pd.testing.assert_frame_equal(model.predict(tmp_path / "rows.csv"), expected)


@pytest.mark.parametrize("kind", [int, bool, float])
def test_predictions_have_the_labels_own_type(tmp_path, kind):
    first, later = (batch(n).assign(kind=lambda f: (f["size"] > 105).astype(kind)) for n in (0, 1))
    model = LiveModel.init(config(written(first, tmp_path / "first.csv")), tmp_path / "model")
    predicted = model.predict(later)["prediction"]
    assert (predicted == later["kind"]).mean() > 0.9
    assert predicted.dtype == (bool if kind is bool else int)


def test_a_file_of_predictions_spells_the_classes_as_the_data_does(tmp_path):
    rows = batch(0).assign(kind=lambda f: np.where(f["size"] > 105, "TRUE", "FALSE"))
    model = started(tmp_path, rows)
    _, out, _ = cli("predict", "--state", model.path, tmp_path / "first.csv")
    predicted = pd.read_csv(io.StringIO(out), dtype=str)["prediction"]
    assert (predicted == rows["kind"]).mean() > 0.9


def test_a_batch_size_far_beyond_the_data_takes_no_memory(tmp_path):
    model, huge = copy_of_first_version(tmp_path / "model"), {"batch_size": 10**9}
    pd.testing.assert_frame_equal(model.predict(batch(1), huge), model.predict(batch(1)), atol=1e-5)
    with pytest.raises(InputError, match="batch_size is 1,000,000,000, and the data has 400 rows"):
        model.update(batch(1), huge)
