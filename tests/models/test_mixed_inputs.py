"""A text or an image with a table's other columns. The label needs both."""

import hub_models as files
import jax
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import ocljax
from ocljax import InputError
from ocljax.core.mixed_rows import MixedRows, unmixed
from ocljax.runner import run_spec

TRAINING = {"optimizer": {"name": "adam", "lr": 0.02}, "batch_size": 8}
MODELS = [
    ("text", {"freeze": True}),
    pytest.param("text", {"lora": 2}, marks=pytest.mark.slow),
    pytest.param("image", {"freeze": True}, marks=pytest.mark.slow),
    pytest.param("image", {}, marks=pytest.mark.slow),
]


def tickets(folder, seed, rows=80):
    """`length` is also the name of a measure that the live checks take of a text."""
    rng = np.random.default_rng(seed)
    topic, queue = rng.choice(["flood", "fire"], rows), rng.choice(["north", "south"], rows)
    return pd.DataFrame(
        {
            "text": [f"the {word} {word}" for word in topic],
            "image": [str(folder / f"{word}.png") for word in topic],
            "queue": queue,
            "length": rng.normal(100, 10, rows).round(1),
            "label": np.char.add(topic, queue),
        }
    )


def config_for(folder, kind, setting):
    (files.text_encoder if kind == "text" else files.image_encoder)(folder / "weights")
    for name, colour in (("flood", "blue"), ("fire", "red")):
        Image.new("RGB", (8, 8), colour).save(folder / f"{name}.png")
    tickets(folder, 0).to_csv(path := folder / "rows.csv", index=False)
    model = {"name": "transformer", "pack": False, "pooling": "mean"}
    model = model if kind == "text" else {"name": "vit"}
    return TRAINING | {
        "data": {"path": str(path), "target": "label", kind: kind, "features": ["queue", "length"]},
        "model": model | {"weights": str(folder / "weights")} | setting,
        "initial": TRAINING | {"epochs": 60},
        "method": "fbo",
    }


@pytest.mark.accelerator
@pytest.mark.parametrize(
    ("shape", "dtype"), [((5,), np.int32), ((4, 3, 3), np.uint8), ((2, 2, 8), np.float32)]
)
@pytest.mark.parametrize("width", [1, 9, 17])
def test_both_parts_come_back_exactly(shape, dtype, width):
    rng = np.random.default_rng(0)
    rows, columns = rng.integers(0, 256, (4, *shape)).astype(dtype), rng.normal(size=(4, width))
    mixed, ids = MixedRows(rows, np.float32(columns)), np.array([3, 0])
    assert mixed[ids].shape[1:] == mixed.shape[1:] == mixed[ids[:0]].shape[1:]
    first, second = jax.jit(unmixed, static_argnums=1)(mixed[ids], width)
    np.testing.assert_array_equal(first, rows[ids])
    np.testing.assert_array_equal(second, np.float32(columns)[ids])


@pytest.mark.parametrize(("kind", "setting"), MODELS, ids=str)
def test_a_run_learns_from_both(tmp_path, kind, setting):
    config = config_for(tmp_path, kind, setting)
    result = ocljax.run(config, {"data.period": 40})
    assert result.metrics["avg_online"] == 1
    assert run_spec(result.config).id == result.id


def test_a_model_is_given_the_pair(tmp_path):
    def own(outputs):
        def apply(weights, x, mask, key):
            tokens, columns = x
            seen.append((tokens.shape[1:], tokens.dtype, columns.shape[1:], columns.dtype))
            return columns[:, :outputs] * weights.params, ()

        return ocljax.Model(lambda key, x: ocljax.Weights(np.float32(1), ()), apply)

    config, seen = config_for(tmp_path, "text", {}), []
    config["model"] = {"name": own, "tokenizer": str(tmp_path / "weights"), "max_tokens": 6}
    assert ocljax.cost(config, {"data.period": 40, "data.spare_categories": 1, "method": "nbo"})
    # A number, two categories, the spare slot and one for all others.
    assert set(seen) == {((6,), np.dtype("int32"), (5,), np.dtype("float32"))}


@pytest.mark.parametrize(("kind", "setting"), MODELS, ids=str)
def test_a_live_model_reads_and_checks_both(tmp_path, kind, setting):
    config = config_for(tmp_path, kind, setting) | {"method": {"name": "nbo", "epochs": 1}}
    model, rows = ocljax.LiveModel.init(config, tmp_path / "live"), tickets(tmp_path, 1)
    assert list(model.predict(rows.drop(columns="label")).prediction) == list(rows.label)
    assert not model.monitor(rows).alarms
    broken = rows.assign(length=rows.length + 100)
    assert [alarm.column for alarm in model.monitor(broken).alarms] == ["length"]
    assert model.update(broken).status == "held_back"
    event = model.update(rows)
    assert (event.status, event.online["accuracy"]) == ("promoted", 1)
    with pytest.raises(InputError, match="queue"):
        model.predict(rows.drop(columns="queue"))


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("text", {"data.features": ["text", "queue"]}, "Remove it from the features"),
        ("text", {"data.features": ["label"]}, "The target 'label' is among"),
        ("text", {"data.image": "image"}, "one of data.text and data.image"),
        ("image", {"method": "er-fifo-fm"}, "images alone"),
    ],
)
def test_what_cannot_be_combined_is_refused(tmp_path, kind, changes, message):
    with pytest.raises(InputError, match=message):
        run_spec(config_for(tmp_path, kind, {}), changes | {"data.period": 40})
