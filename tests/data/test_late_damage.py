"""A photo that exists, and turns out to be damaged only when it is trained on."""

import numpy as np
import pandas as pd
import pytest
from data_files import own_cache  # noqa: F401
from PIL import Image

import ocljax
from ocljax.core.host_rows import Streamed, are_sound
from ocljax.data.images.decoding import Pixels, UnreadableError
from ocljax.runner import run_spec

DAMAGED = 21


def flat(outputs):
    dense = ocljax.linear(outputs)
    return ocljax.Model(dense.init, lambda w, x, *rest: dense.apply(w, x / 255, *rest))


def config_in(folder, label, rows=32, damaged=DAMAGED):
    folder.mkdir()
    ids = np.arange(rows)
    for number in ids:
        Image.new("RGB", (4, 4), (100 * (number % 2) + number % 32,) * 3).save(
            folder / f"{number}.png"
        )
    (folder / f"{damaged}.png").write_bytes(b"<html>This photo is gone</html>")
    listed = {"image": [f"{n}.png" for n in ids], "label": np.where(ids == damaged, label, ids % 2)}
    pd.DataFrame(listed).to_csv(folder / "list.csv", index=False)
    data = {"source": "images", "path": str(folder / "list.csv"), "period": 16, "holdout": 0}
    return {
        "data": data | {"verify": "exists", "skip_unreadable": True},
        "protocol": {"alpha": 1},
        "model": flat,
        "initial": {"epochs": 0},
        "method": "NBO-2",
        "batch_size": 4,
        "compute": {"streaming": True},
    }


@pytest.mark.parametrize(
    "overrides",
    [
        {"protocol": {"name": "realtime"}, "method": "er", "metric": "macro_f1"},
        pytest.param({"save": ["predictions"]}, marks=pytest.mark.slow),
        pytest.param({"data.task": "regression", "metric": "mae"}, marks=pytest.mark.slow),
    ],
)
def test_its_label_changes_neither_training_nor_a_score(tmp_path, overrides):
    first, second = (ocljax.run(config_in(tmp_path / str(n), n), overrides) for n in (0, 1))
    assert first.status == "ok"
    assert 0 < first.metrics["avg_online"] < 9
    assert first.metrics["avg_online"] == second.metrics["avg_online"]
    assert first.curves.get("loss") == second.curves.get("loss")
    assert any(note.startswith("1 image(s)") and "21.png" in note for note in first.notes)
    if "save" in overrides:
        assert set(range(16, 32)) - set(first.predictions["row"]) == {DAMAGED}


def test_advice_keeps_the_later_rows_in_their_own_periods(tmp_path):
    config = config_in(tmp_path / "photos", 0, rows=192, damaged=100)
    config["data"] |= {"task": "regression"}
    advice = ocljax.advise(config | {"runs": [{"optimizer.lr": 0.01}]})
    changes = {"data.initial_periods": 5, "method": "fbo", "metric": "mae"}
    seeds = [ocljax.run(config, changes | {"seed": seed}).curves["online"] for seed in advice.seeds]
    np.testing.assert_allclose(advice.options["frozen"].curve, np.mean(seeds, 0), rtol=1e-5)


@pytest.mark.parametrize("failures", [1, 2])
def test_a_sound_photo_is_skipped_only_if_it_fails_twice_and_is_then_named(
    tmp_path, monkeypatch, failures
):
    config, decode = config_in(tmp_path / "photos", 0), Pixels.decode
    dataset = run_spec(config).data.dataset
    errors = [UnreadableError("cannot be decoded (Stale file handle)")] * failures

    def flaky(*arguments):
        if errors:
            raise errors.pop()
        return decode(*arguments)

    monkeypatch.setattr(Pixels, "decode", flaky)
    is_skipped = not are_sound(Streamed(dataset.x).take(np.array([3]))).item()
    errors.clear()
    is_named = any("3.png cannot be decoded (Stale" in note for note in dataset.all_notes())
    assert is_skipped == is_named == (failures == 2)


def test_it_is_refused_unless_it_may_be_skipped(tmp_path):
    config, ids = config_in(tmp_path / "photos", 0), np.array([0, DAMAGED])
    rows = Streamed(run_spec(config).data.dataset.x)
    assert (are_sound(rows.take(ids)).tolist(), rows.error) == ([True, False], None)
    rows = Streamed(run_spec(config, {"data.skip_unreadable": False}).data.dataset.x)
    rows.take(ids).block_until_ready()
    assert "21.png is not an image" in str(rows.error)
