"""Text, images and a user's own code, in a folder that has lost everything outside it."""

import json
import shutil

import jax
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from live_data import batch, config, contents, weights, written
from PIL import Image

from ocljax import InputError
from ocljax.live.live_model import LiveModel
from ocljax.models.pretrained import torch_axes, torch_name
from ocljax.models.text.distilbert import distilbert

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "flood", "fire"]
OWN_MODEL = """
import flax.linen as nn

class Colour(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.outputs)(x.mean((1, 2)) / 255)
"""


def moved_away_from(sources, model):
    shutil.rmtree(sources)
    assert not any(str(sources).encode() in file for file in contents(model.path).values())
    return LiveModel(model.path.rename(model.path.with_name("moved")))


def text_weights(folder):
    sizes = {"max_position_embeddings": 8, "n_layers": 1, "n_heads": 2, "dim": 16, "hidden_dim": 16}
    (folder / "config.json").write_text(json.dumps(sizes | {"vocab_size": len(WORDS)}))
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    like = jax.eval_shape(distilbert(2, str(folder)).init, jax.random.key(0), np.ones((1, 8), int))
    rng, tensors = np.random.default_rng(0), {}
    for path, leaf in jax.tree.leaves_with_path(like.params["backbone"]):
        values = np.float32(rng.normal(path[-1].key == "scale", 0.3, leaf.shape))
        tensors[torch_name(path)] = values.transpose(torch_axes(path, leaf.ndim)).copy()
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return str(folder)


def reports(seed):
    topic = np.random.default_rng(seed).choice(["flood", "fire"], 40)
    return pd.DataFrame({"text": [f"the {word} {word}" for word in topic], "topic": topic})


@pytest.mark.parametrize("freeze", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_text(tmp_path, freeze):
    sources = tmp_path / "sources"
    sources.mkdir()
    settings = {
        "data": {"path": written(reports(0), sources / "a.csv"), "target": "topic", "text": "text"},
        "model": {"name": "distilbert", "weights": text_weights(sources), "freeze": freeze},
        "initial": {"epochs": 60, "optimizer": {"name": "adam", "lr": 0.01}},
        "method": {"name": "nbo", "epochs": 1},
    }
    model = moved_away_from(sources, LiveModel.init(settings, tmp_path / "model"))
    first, rows = weights(model), reports(1)
    assert list(model.predict(rows[["text"]]).prediction) == list(rows.topic)
    assert not model.monitor(rows[["text"]]).alarms
    assert [alarm.column for alarm in model.monitor(rows.assign(text="")).alarms] == ["text"]
    assert model.update(rows.assign(text="")).alarms[0].kind == "missing"
    event = model.update(rows)
    assert (event.status, event.online["accuracy"]) == ("promoted", 1)
    assert weights(model) != first


def pictures(folder, seed, side=8):
    rng = np.random.default_rng(seed)
    for channel, name in enumerate(["red", "green"]):
        (folder / name).mkdir(parents=True)
        for number in range(10):
            pixels = rng.integers(0, 60, (side, side, 3), np.uint8)
            pixels[..., channel] += 180
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
    return folder


def test_images_with_a_users_own_model(tmp_path):
    sources = tmp_path / "sources"
    first = pictures(sources / "first", 0)
    (sources / "colour.py").write_text(OWN_MODEL)
    settings = {
        "data": {"source": "images", "path": str(first)},
        "model": {"name": f"{sources}/colour.py:Colour"},
        "initial": {"epochs": 40, "optimizer": {"name": "adam", "lr": 0.1}},
    }
    model = moved_away_from(sources, LiveModel.init(settings, tmp_path / "model"))
    later = pictures(tmp_path / "later", 1, side=12)
    predicted = model.predict(later)
    assert list(predicted.prediction) == [name.partition("/")[0] for name in predicted.image]
    assert len(predicted) == 20

    answer = model.predict_json('{"Image": "red/1.png"}', images=later)
    assert answer["rows"][0]["prediction"] == "red"
    outside = pictures(tmp_path / "outside", 1) / "red/1.png"
    for path in (outside, "../outside/red/1.png"):
        with pytest.raises(InputError, match="outside the folder"):
            model.predict_json(json.dumps({"IMAGE": str(path)}), images=later)
    with pytest.raises(InputError, match="folder that holds them"):
        model.predict_json(json.dumps({"image": str(outside)}))

    dark = pictures(tmp_path / "dark", 3)
    assert not model.monitor(dark).alarms
    for file in dark.glob("*/*.png"):
        Image.fromarray(np.asarray(Image.open(file)) // 4).save(file)
    assert "brightness of column 'image'" in model.monitor(dark).alarms[0].message

    (later / "red" / "0.png").write_text("not a picture")
    with pytest.raises(InputError, match="skip_unreadable"):
        model.update(later)
    assert model.predict(later, {"data.skip_unreadable": True}).prediction.isna().sum() == 1
    event = model.update(later, {"data.skip_unreadable": True})
    assert (event.status, event.rows, event.online["accuracy"]) == ("promoted", 19, 1)
    # The same names with other pixels are another batch.
    assert model.update(pictures(tmp_path / "last", 2), {"live.gate": False}).status == "promoted"
    assert model.update(tmp_path / "last").status == "duplicate"


@pytest.mark.slow
@pytest.mark.parametrize(("freeze", "method"), [(True, "ewc"), (False, "nbo")])
def test_a_bundled_image_model_gains_a_class(tmp_path, freeze, method):
    settings = {
        "data": {"source": "images", "path": str(pictures(tmp_path / "first", 0))},
        "model": {"name": "slim-resnet18", "freeze": freeze},
        "initial": {"epochs": 1, "batch_size": 4},
        "method": {"name": method, "epochs": 1},
        "batch_size": 4,
        "live": {"gate": False, "new_classes": True},
    }
    model = moved_away_from(tmp_path / "first", LiveModel.init(settings, tmp_path / "model"))
    later = pictures(tmp_path / "later", 1)
    (later / "red").rename(later / "crimson")
    assert model.update(later).status == "promoted"
    np.testing.assert_allclose(model.predict(later).filter(like="prob").sum(axis=1), 1, atol=1e-5)
    assert "probability_crimson" in model.predict(later)


def test_a_factory_that_no_later_job_could_import_is_refused(tmp_path):
    def local_method():
        from ocljax import nbo

        return nbo(1)

    settings = config(written(batch(0), tmp_path / "first.csv")) | {"method": local_method}
    with pytest.raises(InputError, match="could not import"):
        LiveModel.init(settings, tmp_path / "model")
