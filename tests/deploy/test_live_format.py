"""A folder of each format, as its release wrote it. Never write one again: add the next beside it."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from live_data import batch

from ocljax.deploy.live_model import LiveModel
from ocljax.deploy.records import FORMAT

GOLDEN = Path(__file__).parent / "golden"


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_an_earlier_folder_predicts_the_same_and_goes_on_learning(tmp_path, number):
    model = LiveModel(shutil.copytree(GOLDEN / f"format-{number}", tmp_path / "model"))
    rows = GOLDEN / f"format-{number}.csv"
    predicted = model.predict(rows)
    expected = pd.read_csv(rows)[predicted.columns]
    pd.testing.assert_frame_equal(predicted, expected, check_dtype=False, atol=1e-5)
    assert [event.action for event in model.history()] == ["init", "update", "label", "update"]
    assert [waiting.number for waiting in model.quarantined()] == [3]
    assert model.update(batch(0, 120)).status == "duplicate"
    event = model.update(batch(4))
    assert (event.status, event.version) == ("promoted", 3)
    assert event.online["accuracy"] > 0.8
