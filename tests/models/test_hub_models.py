"""Encoders and vision transformers from a hub's files, at a tiny size."""

import json
import subprocess
import sys

import hub_models as files
import huggingface_hub.constants
import jax
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import tiny_models as tiny
from hub_models import TEXTS, write_json
from PIL import Image
from tiny_models import KEY, relative_error

import ocljax
from ocljax import InputError
from ocljax.runner import run_spec

IMAGES = np.random.default_rng(0).integers(0, 256, (3, 8, 8, 3), np.uint8)
POOLED = {
    "first": lambda states: states[0],
    "max": lambda states: states.max(0),
    "unit mean": lambda states: states.mean(0) / np.linalg.norm(states.mean(0)),
}


def loaded(model, x):
    return model.pretrained(tiny.noisy_weights(model, x))


def features(model, x):
    return jax.jit(model.features)(loaded(model, x), x)


@pytest.mark.accelerator
@pytest.mark.parametrize(
    ("family", "first_position", "pooled", "files_say"),
    [
        ("roberta", 2, "first", {}),
        ("xlm-roberta", 2, "max", {"pooling": {"pooling_mode": "max"}}),
        (
            "bert",
            0,
            "unit mean",
            {
                "pooling": {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True},
                "modules": ["Normalize"],
            },
        ),
    ],
)
def test_an_encoder_is_the_plain_computation(tmp_path, family, first_position, pooled, files_say):
    tensors = files.text_encoder(tmp_path, family, **files_say)
    ids = ocljax.tokenize(TEXTS, str(tmp_path), 300)
    assert ids[0].tolist() == [0, 4, 5, 2, *[1] * (6 - first_position)]
    states = (files.hidden_states(tensors, row[row != 1], first_position) for row in ids)
    expected = np.stack(list(map(POOLED[pooled], states)))
    model = ocljax.transformer(2, str(tmp_path), pack=family == "bert", precision="float32")
    assert relative_error(features(model, ids), expected) < 1e-5


def test_rows_that_only_fill_up_a_batch_leave_the_gradient_finite(tmp_path):
    files.text_encoder(tmp_path, modules=["Normalize"], pooling={"pooling_mode": "mean"})
    model, ids = (
        ocljax.transformer(2, str(tmp_path), pack=False),
        ocljax.tokenize(TEXTS, str(tmp_path), 8),
    )
    weights, mask = loaded(model, ids), np.arange(4) < 2
    _, gradient, _ = tiny.differentiated(model)(weights, ids * mask[:, None], mask, KEY)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))


@pytest.mark.accelerator
@pytest.mark.parametrize("family", ["vit", "dinov2"])
def test_a_vision_transformer_is_the_plain_computation(tmp_path, family):
    tensors = files.image_encoder(tmp_path, family)
    expected = np.stack([files.class_token(tensors, image, family) for image in IMAGES])
    model = ocljax.vit(2, str(tmp_path), precision="float32")
    assert relative_error(features(model, IMAGES), expected) < 1e-5


def test_positions_are_resized_for_other_images(tmp_path):
    """Where every patch has the same position vector, an image tiled twice over has each twice."""
    tensors = files.image_encoder(tmp_path, "vit")
    tensors["embeddings.position_embeddings"][0, 1:] = tensors["embeddings.cls_token"][0, 0]
    tiny.save(tensors, tmp_path)
    model, tall = ocljax.vit(2, str(tmp_path)), IMAGES.reshape(1, 24, 8, 3)[:, :16]
    wide = np.concatenate(np.split(tall, 2, 1), 2)
    with_margin = np.pad(wide, [(0, 0), (0, 3), (0, 1), (0, 0)])
    assert relative_error(features(model, tall), features(model, with_margin)) < 1e-5
    with pytest.raises(InputError, match="at least 4 pixels"):
        loaded(model, IMAGES[:, :3])


def test_a_distilbert_is_the_same_under_either_name(tmp_path):
    folder, ids = tiny.text_folder(tmp_path), tiny.texts([3, 7])
    old, new = ocljax.distilbert(2, folder), ocljax.transformer(2, folder)
    weights, arguments = tiny.noisy_weights(old, ids), (ids, ids[:, 0] > 0, KEY)
    assert str(jax.make_jaxpr(new.apply)(weights, *arguments)) == str(
        jax.make_jaxpr(old.apply)(weights, *arguments)
    )


def test_shards_and_the_older_names_of_norms_load(tmp_path):
    tensors, ids = files.text_encoder(tmp_path, "bert"), np.ones((1, 4), np.int32)
    model = ocljax.transformer(2, str(tmp_path))
    whole = loaded(model, ids)
    (tmp_path / "model.safetensors").unlink()
    tensors = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in tensors.items()
    }
    shard_of = {name: f"part-{number % 2}.safetensors" for number, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        part = {name: tensor for name, tensor in tensors.items() if shard_of[name] == shard}
        safetensors.numpy.save_file(part, tmp_path / shard)
    write_json(tmp_path / "model.safetensors.index.json", {"weight_map": shard_of})
    jax.tree.map(np.testing.assert_array_equal, loaded(model, ids), whole)
    (tmp_path / "part-1.safetensors").unlink()
    with pytest.raises(InputError, match=r"part-1\.safetensors"):
        loaded(model, ids)


def test_a_resnet_loads_under_the_names_of_transformers(tmp_path):
    x, names = np.zeros((1, 16, 16, 3), np.float32), {"conv": "convolution", "bn": "normalization"}
    saved = tiny.noisy_weights(tiny.resnet(3), x, seed=1)

    def theirs(name):
        *block, layer, leaf = (
            name.replace("downsample.0", "conv0").replace("downsample.1", "bn0").split(".")
        )
        part = f"layer.{int(layer[-1]) - 1}" if layer[-1] != "0" else "shortcut"
        place = f"encoder.stages.{int(block[0][-1]) - 1}.layers.0.{part}" if block else ""
        return f"resnet.{place or 'embedder.embedder'}.{names[layer[:-1]]}.{leaf}"

    folder = tiny.save({theirs(n): t for n, t in tiny.tensors_of(saved).items()}, tmp_path)
    found = tiny.tensors_of(loaded(tiny.resnet(3, folder), x))
    jax.tree.map(np.testing.assert_array_equal, found, tiny.tensors_of(saved))
    write_json(tmp_path / "config.json", {"downsample_in_bottleneck": True})
    with pytest.raises(InputError, match="downsample_in_bottleneck"):
        loaded(tiny.resnet(3, folder), x)


@pytest.mark.parametrize(
    ("factory", "config", "message"),
    [
        ("transformer", {"model_type": "mpnet"}, "'mpnet'.*bert, distilbert, roberta, xlm-roberta"),
        ("vit", {"model_type": "resnet"}, "'resnet'.*vit takes dinov2, vit; resnet18 or resnet50"),
        ("transformer", {"auto_map": {"AutoModel": "own.Model"}}, "never runs"),
        ("transformer", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("transformer", {"hidden_act": "gelu_new"}, "hidden_act"),
        ("transformer", {"is_decoder": True}, "is_decoder"),
        ("vit", {"model_type": "dinov2", "use_swiglu_ffn": True}, "use_swiglu_ffn"),
        ("distilbert", {}, "see transformer"),
    ],
)
def test_another_architecture_is_refused_by_name(tmp_path, factory, config, message):
    write_json(tmp_path / "config.json", {"model_type": "bert"} | config)
    with pytest.raises(InputError, match=message):
        getattr(ocljax, factory)(2, str(tmp_path))


@pytest.mark.parametrize(
    ("modules", "pooling", "message"),
    [
        (["Dense"], {"pooling_mode": "mean"}, "a Dense module"),
        (
            [],
            {"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True},
            "cls_token and max",
        ),
    ],
)
def test_other_sentence_modules_need_a_pooling(tmp_path, modules, pooling, message):
    files.text_encoder(tmp_path, modules=modules, pooling=pooling)
    with pytest.raises(InputError, match=f"{message}.*model.pooling"):
        ocljax.transformer(2, str(tmp_path))
    assert ocljax.transformer(2, str(tmp_path), pooling="mean").pretrained


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "vit", "dinov2"])
def test_a_config_alone_gives_the_base_size_with_random_weights(tmp_path, family):
    write_json(tmp_path / "config.json", {"model_type": family})
    is_image = family in ("vit", "dinov2")
    factory = ocljax.vit if is_image else ocljax.transformer
    x = np.zeros((1, 32, 32, 3), np.uint8) if is_image else np.ones((1, 4), np.int32)
    model = factory(2, str(tmp_path), pretrained=False)
    backbone = jax.eval_shape(model.start, KEY, x).params["backbone"]
    layers = [part for name, part in backbone.items() if ".layer." in name]
    assert sum(leaf.size for leaf in jax.tree.leaves(layers)) // 10**6 == 85


def test_pickled_weights_are_not_read(tmp_path):
    files.image_encoder(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"only pickled.*safetensors\.torch\.save_file"):
        loaded(ocljax.vit(2, str(tmp_path)), IMAGES)


def test_a_tokenizer_alone_and_a_bare_vocabulary_are_read(tmp_path):
    files.text_encoder(tmp_path)
    (tmp_path / "config.json").unlink()
    write_json(tmp_path / "tokenizer_config.json", {"pad_token": "<unk>"})
    assert ocljax.tokenize(["fire"], str(tmp_path), 5).tolist() == [[0, 6, 2, 3, 3]]
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "vocab.txt").write_text("\n".join(tiny.WORDS))
    write_json(tmp_path / "tokenizer_config.json", {"do_lower_case": False})
    assert ocljax.tokenize(["The floods"], str(tmp_path), 6).tolist() == [[2, 1, 6, 8, 3, 0]]


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("tokenizer_config.json", {}, [2, 5, 9, 7, 3, 0]),
        ("tokenizer_config.json", {"do_lower_case": False}, [2, 1, 1, 7, 3, 0]),
        ("tokenizer_config.json", {"strip_accents": False}, [2, 5, 1, 7, 3, 0]),
        ("tokenizer_config.json", {"model_max_length": 4, "truncation_side": "left"}, [2, 9, 7, 3]),
        ("sentence_bert_config.json", {"max_seq_length": 4}, [2, 5, 9, 3]),
    ],
)
def test_a_tokenizers_settings_hold_over_its_whole_file(tmp_path, name, settings, expected):
    from tokenizers import BertWordPieceTokenizer

    folder = tiny.text_folder(tmp_path)
    BertWordPieceTokenizer(f"{folder}/vocab.txt").save(f"{folder}/tokenizer.json")
    write_json(tmp_path / name, settings)
    assert ocljax.tokenize(["The café fire"], folder, 6).tolist() == [expected]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("vit", {"size": 8}),
        ("dinov2", {"size": {"shortest_edge": 11}, "crop_size": 8, "resample": 3}),
    ],
)
def test_photos_are_framed_as_the_models_processor_frames_them(tmp_path, family, settings):
    from transformers import AutoImageProcessor

    files.image_encoder(folder := tmp_path / "model", family)
    write_json(folder / "preprocessor_config.json", settings)
    rng, paths = np.random.default_rng(0), [tmp_path / f"{n}.jpg" for n in range(4)]
    for path, shape in zip(paths, [(70, 41), (33, 90), (5, 5), (64, 64)], strict=True):
        Image.fromarray(rng.integers(0, 256, (*shape, 3), np.uint8)).save(path)
    rows = pd.DataFrame({"image": map(str, paths), "label": [*"abab"]})
    data = {"source": rows, "image": "image", "target": "label", "period": 2, "holdout": 0}
    x = run_spec({"data": data, "model": {"name": "vit", "weights": str(folder)}}).data.dataset.x
    processor = AutoImageProcessor.from_pretrained(folder, backend="pil")
    theirs = processor(list(map(Image.open, paths)), do_rescale=False, do_normalize=False)
    np.testing.assert_array_equal(x[np.arange(4)], np.moveaxis(theirs["pixel_values"], 1, -1))


def test_a_later_process_does_not_import_transformers(tmp_path):
    ocljax.tokenize(["fire"], folder := tiny.text_folder(tmp_path), 4)
    ocljax.transformer(2, folder)
    program = f"import sys, ocljax; ocljax.tokenize(['a'], {folder!r}, 4); "
    program += f"ocljax.transformer(2, {folder!r}); assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_variant_from_timm_with_the_same_tensors_is_refused(tmp_path):
    x = np.zeros((1, 16, 16, 3), np.float32)
    folder = tiny.save(tiny.tensors_of(tiny.noisy_weights(tiny.resnet(3), x)), tmp_path)
    write_json(tmp_path / "config.json", {"architecture": "resnetblur18"})
    with pytest.raises(InputError, match="architecture resnetblur18"):
        loaded(tiny.resnet(3, folder), x)


def test_a_revision_chooses_the_commit_and_a_result_records_it(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository, commits = tmp_path / "models--owner--tiny", {"main": "a" * 40, "old": "b" * 40}
    (repository / "refs").mkdir(parents=True)
    for (branch, commit), family in zip(commits.items(), ("vit", "dinov2"), strict=True):
        (repository / "refs" / branch).write_text(commit)
        files.image_encoder(repository / "snapshots" / commit, family)
    for number in range(12):
        Image.fromarray(IMAGES[number % 2]).save(tmp_path / f"{number}.png")
    rows = pd.DataFrame({"image": [f"{n}.png" for n in range(12)], "label": ["a", "b"] * 6})
    rows.to_csv(tmp_path / "rows.csv", index=False)
    config = {
        "data": {"source": "images", "path": tmp_path / "rows.csv", "period": 6},
        "model": {"name": "vit", "weights": "owner/tiny", "revision": "old", "freeze": True},
        "method": "fbo",
    }
    result = ocljax.run(config)
    assert json.loads(json.dumps(result.to_dict()))["environment"]["revision"] == commits["old"]
    assert run_spec(config, {"model.revision": "main"}).content != run_spec(config).content
    with pytest.raises(InputError, match="could not be downloaded"):
        ocljax.run(config, {"model.revision": "absent"})
