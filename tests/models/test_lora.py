"""Low-rank adapters: what they compute, and what is left out of a run's state."""

import shutil
from pathlib import Path

import hub_models as files
import jax
import numpy as np
import pandas as pd
import pytest
import tiny_models as tiny
from PIL import Image
from tiny_models import KEY, relative_error

import ocljax
from ocljax.runner import run_spec

TRAINING = {"optimizer": {"name": "adam", "lr": 0.02}, "batch_size": 4}


def reports(seed, rows=40):
    topic = np.random.default_rng(seed).choice(["flood", "fire"], rows)
    return pd.DataFrame({"text": [f"the {word} {word}" for word in topic], "topic": topic})


@pytest.fixture
def config(tmp_path):
    files.text_encoder(tmp_path / "sources", pooling={"pooling_mode": "mean"})
    reports(0).to_csv(path := tmp_path / "sources" / "rows.csv", index=False)
    model = {"name": "transformer", "weights": str(path.parent), "lora": 2, "pack": False}
    return TRAINING | {
        "data": {"path": str(path), "target": "topic", "text": "text", "period": 20},
        "model": model,
        "initial": TRAINING | {"epochs": 20},
        "method": {"name": "nbo", "epochs": 1},
    }


def test_adapters_add_their_product_to_the_queries_and_values(tmp_path):
    tensors = files.text_encoder(tmp_path)
    model = ocljax.transformer(2, str(tmp_path), lora=3)
    ids = ocljax.tokenize(files.TEXTS, str(tmp_path), 8)

    def error(weights):
        expected = [files.hidden_states(tensors, row[row != 1], 2)[0] for row in ids]
        return relative_error(features(weights, ids), np.stack(expected))

    features = jax.jit(model.features)
    assert error(model.start(KEY, ids)) < 1e-5
    weights = model.pretrained(tiny.noisy_weights(model, ids))
    for number in range(files.LAYERS):
        adapters = weights.params["backbone"][f"transformer.layer.{number}"]["attention"]
        for name in ("query", "value"):
            a, b = adapters.pop(f"{name[0]}_lin").values()
            tensors[f"encoder.layer.{number}.attention.self.{name}.weight"] += (a @ b).T
        assert not adapters
    assert error(model.pretrained(tiny.noisy_weights(model, ids))) < 1e-5


@pytest.mark.parametrize(
    "changes", [{"method": "ewc"}, {"method": "lwf", "protocol": "realtime"}], ids=str
)
def test_no_state_holds_the_frozen_weights(config, changes):
    spec = run_spec(config | changes)
    inside = [name for name in spec.functions.state if "backbone" in name]
    assert {name.rpartition("/")[2] for name in inside} == {"lora_a", "lora_b"}
    assert spec.functions.cost.ratio > 1


def test_a_grid_shares_them_and_gives_what_the_whole_model_predicts(config):
    grid = {"grid": {"optimizer.lr": [0, 0.02]}, "compute": {"map": "vmap"}}
    still, moved = ocljax.sweep(config | grid | {"save": ["weights", "predictions"]}).runs
    assert still.metrics["avg_online"] == moved.metrics["avg_online"] == 1
    assert relative_error(moved.weights.params, still.weights.params) > 0

    folder, rows = config["model"]["weights"], still.predictions
    ids = ocljax.tokenize(list(reports(0).text[rows.row]), folder, 300)
    model = ocljax.transformer(2, folder, lora=2, pack=False)

    def probabilities():
        weights = model.pretrained(tiny.noisy_weights(model, ids))
        weights = weights._replace(params=still.weights.params)
        return jax.nn.softmax(jax.jit(model.apply)(weights, ids, np.ones(len(ids), bool), None)[0])

    np.testing.assert_allclose(probabilities(), rows.filter(like="prob"), rtol=1e-3, atol=1e-7)

    # The same programs, given other weights in the same place.
    tensors = files.text_encoder(path := Path(folder), pooling={"pooling_mode": "mean"})
    tiny.save({name: -tensor for name, tensor in tensors.items()}, path)
    still, _ = ocljax.sweep(config | grid | {"save": ["weights", "predictions"]}).runs
    np.testing.assert_allclose(
        probabilities(), still.predictions.filter(like="prob"), rtol=1e-3, atol=1e-7
    )


@pytest.mark.accelerator
def test_a_live_model_keeps_them_once(config, tmp_path):
    del config["data"]["period"]
    model = ocljax.LiveModel.init(config, tmp_path / "live")
    shutil.rmtree(tmp_path / "sources")
    rows = reports(1)
    assert list(model.predict(rows[["text"]]).prediction) == list(rows.topic)
    assert not model.monitor(rows[["text"]]).alarms
    assert [alarm.column for alarm in model.monitor(rows.assign(text="")).alarms] == ["text"]
    assert model.update(rows).status == "promoted"
    holding = [f for f in model.path.rglob("*.safetensors") if b"embeddings" in f.read_bytes()]
    assert holding == [model.path / "model/text/model.safetensors"]


@pytest.mark.slow
@pytest.mark.parametrize("setting", [{"lora": 2}, {"freeze": True}, {}], ids=str)
def test_a_live_vision_transformer(tmp_path, setting):
    files.image_encoder(tmp_path / "sources")
    rng = np.random.default_rng(0)
    for batch, channel, number in np.ndindex(2, 2, 10):
        (folder := tmp_path / f"batch{batch}" / f"colour{channel}").mkdir(
            parents=True, exist_ok=True
        )
        pixels = rng.integers(0, 60, (12, 12, 3), np.uint8) + np.uint8(180 * np.eye(3)[channel])
        Image.fromarray(pixels).save(folder / f"{number}.png")
    config = {
        "data": {"source": "images", "path": str(tmp_path / "batch0")},
        "model": {"name": "vit", "weights": str(tmp_path / "sources")} | setting,
        "initial": TRAINING | {"epochs": 20},
    }
    model = ocljax.LiveModel.init(config, tmp_path / "live")
    shutil.rmtree(tmp_path / "sources")
    event = model.update(tmp_path / "batch1")
    assert (event.status, event.online["accuracy"]) == ("promoted", 1)


def test_freezing_and_adapting_exclude_each_other(config):
    with pytest.raises(ocljax.InputError, match=r"model\.freeze.*model\.lora"):
        run_spec(config, {"model.freeze": True})
