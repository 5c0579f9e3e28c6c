"""A folder of each format, as its release wrote it. Add the next; never rewrite one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from live_data import batch, typed_batch

from ocljax import InputError
from ocljax.live.live_model import LiveModel
from ocljax.live.storage.records import FORMAT
from ocljax.storage.arrays import filled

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


@pytest.mark.parametrize("change", [{"batch_norm": False}, {"hidden": [5]}, {"hidden": [4, 2]}])
def test_weights_are_refused_by_a_model_that_has_changed(tmp_path, change):
    state = shutil.copytree(GOLDEN / "format-1", tmp_path / "model") / "state.json"
    document = json.loads(state.read_text())
    document["config"]["model"] |= change
    state.write_text(json.dumps(document))
    with pytest.raises(InputError, match="do not fit this model"):
        LiveModel(state.parent).predict(GOLDEN / "format-1.csv")


def test_a_tensor_without_a_place_is_refused():
    tensors = {"kernel": np.ones(2), "bias": np.ones(2)}
    with pytest.raises(InputError, match="see 'bias'"):
        filled({"kernel": np.zeros(2)}, tensors)


def test_an_earlier_folder_goes_on_reading_cells_by_its_own_rules(tmp_path):
    """`updated` is what that release predicted after the same update."""
    model = LiveModel(shutil.copytree(GOLDEN / "format-2-typed", tmp_path / "model"))
    expected, rows = pd.read_csv(GOLDEN / "format-2-typed.csv"), typed_batch(2, 24)
    np.testing.assert_allclose(model.predict(rows)["prediction"], expected["prediction"], rtol=1e-5)
    assert model.update(typed_batch(1)).status == "duplicate"
    assert model.update(typed_batch(3)).status == "promoted"
    np.testing.assert_allclose(model.predict(rows)["prediction"], expected["updated"], rtol=1e-3)
