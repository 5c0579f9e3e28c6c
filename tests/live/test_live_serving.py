"""Predicting from memory, and finding the versions again when `state.json` is lost."""

import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from live_data import batch, config, contents, copy_of_first_version, scrambled, written
from tiny import cli, write_config

from ocljax import InputError
from ocljax.live.live_model import LiveModel
from ocljax.live.storage import folder as state_folder

pytestmark = pytest.mark.xdist_group("live")

GOLDEN = Path(__file__).parent / "golden"


@pytest.fixture
def model(tmp_path):
    return copy_of_first_version(tmp_path / "model")


def test_dicts_and_frames_are_read_as_their_file_is(model, tmp_path):
    rows = batch(1, 5).assign(a=[0.5, np.nan, 1, 2, -1], shop=["east", None, *["North "] * 3])
    expected = model.predict(written(rows, tmp_path / "rows.csv"))
    records = rows.to_dict("records")
    records[0] |= {"a": np.float32(0.5), "b": str(records[0]["b"])}
    del records[1]["shop"]
    for source in (records, rows, rows.astype({"shop": "category"}), rows.convert_dtypes()):
        pd.testing.assert_frame_equal(model.predict(source), expected)
    pd.testing.assert_frame_equal(model.predict(records[0]), expected[:1])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "no rows"),
        ({}, "needs every feature"),
        ([1, 2], "list of dicts"),
        ({"a": [1, 2], "b": [1, 2], "shop": "east"}, "A dict is one row"),
        ({"a": 1, "shop": "east"}, "needs every feature"),
        ({"a": 1, "b": "much", "shop": "east"}, "row 1: column 'b' holds 'much'"),
    ],
)
def test_bad_rows_are_refused(model, source, message):
    with pytest.raises(InputError, match=message):
        model.predict(source)


def test_a_pinned_model_moves_only_when_asked(model):
    following, pinned, rows = LiveModel(model.path), LiveModel(model.path, pinned=True), batch(9)
    first = following.predict(rows)
    model.update(batch(1))
    assert following.predict(rows).attrs["version"] == 1
    pd.testing.assert_frame_equal(pinned.predict(rows), first)
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(pinned)).predict(rows), first)
    assert (pinned.version, pinned.refresh()) == (0, 1)
    pd.testing.assert_frame_equal(pinned.predict(rows), following.predict(rows))
    assert pickle.loads(pickle.dumps(following)).version == 1


def test_threads_get_whole_versions_while_those_change(model):
    rows = batch(9, 20)
    expected = [model.predict(rows)]
    model.update(batch(1))
    expected.append(model.predict(rows))
    with ThreadPoolExecutor(4) as pool:
        for version in (0, 1, 0):
            answers = pool.map(model.predict, rows.to_dict("records"))
            model.rollback(version)
            for row, answer in enumerate(answers):
                assert answer.iloc[0].equals(expected[answer.attrs["version"]].iloc[row])


def test_weights_predict_without_the_rest_and_say_so(model):
    (model.path / "versions/0/reference.json").unlink()
    assert model.monitor(batch(1).assign(a=None)).alarms
    shutil.rmtree(model.path / "batches")
    model.refresh()
    assert "were not checked" in model.predict(batch(1)).attrs["notes"][0]
    with pytest.raises(InputError, match="missing or damaged"):
        model.monitor(batch(1))


@pytest.mark.parametrize("damage", [None, b"", b"{}", b"\xff\x00", b'{"format": 2, "con'])
def test_the_copy_stands_in_for_a_damaged_state(model, damage):
    model.update(batch(1))
    expected, state = model.predict(batch(9)), model.path / "state.json"
    state.unlink() if damage is None else state.write_bytes(damage)
    again = LiveModel(model.path)
    pd.testing.assert_frame_equal(again.predict(batch(9)), expected)
    assert "its copy was read" in again.predict(batch(9)).attrs["notes"][0]
    assert again.rollback().version == json.loads(state.read_text())["serving"] == 0


def test_a_job_that_fails_between_its_two_writes_leaves_a_true_copy(model, monkeypatch):
    before, write = contents(model.path), state_folder.write_whole

    def full_disk(path, content):
        if path.name == "state.json":
            raise OSError("No space left on device")
        write(path, content)

    monkeypatch.setattr(state_folder, "write_whole", full_disk)
    with pytest.raises(OSError, match="No space"):
        model.update(batch(1))
    assert contents(model.path) == before


@pytest.mark.parametrize("copy", ["lost", "stale"])
def test_recover_finds_every_version_and_batch(model, tmp_path, copy):
    old = (model.path / "state.copy.json").read_bytes()
    for rows in (batch(1), scrambled(batch(2))):
        model.update(rows)
    expected = model.predict(batch(9))
    (model.path / "state.json").unlink()
    (model.path / "state.copy.json").write_bytes(old if copy == "stale" else b"")
    with pytest.raises(InputError, match="ocljax recover"):
        model.update(batch(3))
    with pytest.raises(InputError, match="already holds"):
        LiveModel.init(config(written(batch(0), tmp_path / "first.csv")), model.path)
    assert cli("recover", "--state", model.path)[0] == 0
    pd.testing.assert_frame_equal(model.predict(batch(9)), expected)
    assert [waiting.number for waiting in model.quarantined()] == [2]
    assert [model.update(batch(n)).status for n in (1, 3)] == ["duplicate", "promoted"]
    assert "is sound" in LiveModel.recover(model.path)[0]
    assert cli("history", "--state", model.path)[0] == 0


def test_a_folder_of_format_1_is_recovered_with_its_config(tmp_path):
    state = shutil.copytree(GOLDEN / "format-1", tmp_path / "model") / "state.json"
    text, expected = state.read_text(), LiveModel(state.parent).predict(GOLDEN / "format-1.csv")
    state.write_text(text[: len(text) // 2])
    settings = json.loads(text)["config"]
    with pytest.raises(InputError, match="lost its config"):
        LiveModel.recover(state.parent)
    with pytest.raises(InputError, match="do not fit"):
        LiveModel.recover(state.parent, settings | {"model": "linear"})
    given = write_config(tmp_path / "config.yaml", settings)
    assert cli("recover", "--state", state.parent, given)[0] == 0
    model = LiveModel(state.parent)
    pd.testing.assert_frame_equal(model.predict(GOLDEN / "format-1.csv"), expected)
    assert [event.action for event in model.history()] == ["init", "update", "label"]
    assert (json.loads(state.read_text())["folds_ids"], model.rollback().version) == (True, 1)


@pytest.mark.parametrize("body", ['"{}"', '["{}"]', "{}", "", "null", "[[1]]"])
def test_a_request_is_never_taken_for_a_path(model, tmp_path, body):
    path = written(batch(1), tmp_path / "rows.csv")
    with pytest.raises(InputError, match=r"A request is a row|not JSON"):
        model.predict_json(body.replace("{}", path))


def test_pruning_keeps_what_serves_and_what_the_next_step_needs(model, tmp_path):
    for number in (1, 2, 3):
        model.update(batch(number))
    model.update(batch(4).drop(columns="kind"))
    twin, history = LiveModel(shutil.copytree(model.path, tmp_path / "twin")), model.history()
    status, out, _ = cli("prune", "--state", model.path, "--keep", 1, "--json")
    pruned = json.loads(out)["pruned"]
    assert status == 0
    assert set() < set(pruned) <= {1, 2}
    assert not (model.path / f"versions/{pruned[0]}/weights.safetensors").exists()
    assert (model.history(), model.prune(1)) == (history, [])
    with pytest.raises(InputError, match="pruned"):
        model.rollback(pruned[0])
    assert model.label(batch(4)).status == twin.label(batch(4)).status == "promoted"
    pd.testing.assert_frame_equal(model.predict(batch(9)), twin.predict(batch(9)))
