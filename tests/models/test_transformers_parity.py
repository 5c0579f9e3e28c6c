"""Models from the hub against `transformers` and PEFT: within a relative error of 1e-4."""

import shutil
from unittest import mock

import jax
import numpy as np
import pandas as pd
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict
from PIL import Image
from sklearn.datasets import load_sample_images
from tiny_models import KEY, relative_error

import ocljax
from ocljax.models import hub
from ocljax.models.image import vision, vit
from ocljax.models.text.encoder import MINILM
from ocljax.runner import run_spec

pytestmark = pytest.mark.slow

TOLERANCE = 1e-4
SENTENCE = "The river rose overnight, and the bridge to the old town was closed. "
TEXTS = ["", "Fire!", SENTENCE, SENTENCE * 9, "Naïve 東京 🙂"]
ROBERTA, XLM_R = "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"
DISTILBERT, BERT = "distilbert/distilbert-base-uncased", "google-bert/bert-base-uncased"
VIT, DINOV2 = "google/vit-base-patch16-224", "facebook/dinov2-small"


def network_of(source):
    import transformers

    return transformers.AutoModel.from_pretrained(source).eval()


def text_features(network, source, ids):
    import torch
    import transformers

    ids = torch.tensor(ids).long()
    mask = ids != transformers.AutoTokenizer.from_pretrained(source).pad_token_id
    hidden = network(input_ids=ids, attention_mask=mask).last_hidden_state
    if source != MINILM:
        return hidden[:, 0]
    # As its model card has it.
    mean = (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    return torch.nn.functional.normalize(mean)


def image_features(network, source, images):
    import transformers

    processor = transformers.AutoImageProcessor.from_pretrained(source)
    given = processor(list(images), do_resize=False, do_center_crop=False, return_tensors="pt")
    return network(**given, interpolate_pos_encoding=True).last_hidden_state[:, 0]


def backward_along_a_direction(features):
    """Leaves PyTorch's gradient in its parameters."""
    direction = np.random.default_rng(0).normal(size=features.shape).astype(np.float32)
    (features * features.new_tensor(direction)).sum().backward()
    return direction


def features_and_gradient(model, weights, x, direction):
    def objective(params, weights):
        features = model.features(weights._replace(params=params), x)
        return (features * direction).sum(), features

    gradient, features = jax.jit(jax.grad(objective, has_aux=True))(weights.params, weights)
    return features, gradient["backbone"]


def assert_close(features, gradient, their_features, their_gradient):
    errors = (
        relative_error(features, their_features.detach().numpy()),
        relative_error(gradient, their_gradient),
    )
    print("relative errors of outputs and gradients:", errors)
    assert max(errors) < TOLERANCE


def assert_each_tensor_close(gradient, their_gradient):
    """Unless its true gradient is zero, as a key bias's is."""
    largest = max(map(np.linalg.norm, jax.tree.leaves(their_gradient)))
    for name, tensor in flatten_dict(their_gradient).items():
        scale = max(np.linalg.norm(tensor), 1e-2 * largest)
        assert np.linalg.norm(flatten_dict(gradient)[name] - tensor) < TOLERANCE * scale, name


def assert_parity(factory, source, x, their_features, folder):
    """In float32, rounding alone moves single tensors of ViT-Base's gradient by over 1e-4, in both
    libraries. So PyTorch runs it in float64, and so do we for the check of each tensor."""
    model, network = factory(2, source, precision="float32"), network_of(source)
    network = network.double() if source == VIT else network
    weights, expected = model.start(KEY, x), their_features(network, source, x)
    direction = backward_along_a_direction(expected)
    features, gradient = features_and_gradient(model, weights, x, direction)
    # Saved in place of the weights, PyTorch's gradient is read under our names.
    for parameter in network.parameters():
        parameter.data = parameter.data * 0 if parameter.grad is None else parameter.grad
    network.save_pretrained(folder, max_shard_size="60MB")
    del network
    theirs = factory(2, str(folder)).pretrained(weights).params["backbone"]
    shutil.rmtree(folder)
    assert_close(features, gradient, expected, theirs)
    if source == VIT:
        with jax.enable_x64(), mock.patch.object(vit, "compute_dtype", return_value=np.float64):
            wide = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), weights)
            _, gradient = features_and_gradient(factory(2, source), wide, x, direction)
            gradient = jax.tree.map(np.float32, gradient)
            print("in float64:", relative_error(gradient, theirs))
    assert_each_tensor_close(gradient, theirs)


def pictures(height, width):
    """Photographs, since rounding counts for more on pure noise."""
    return np.stack(
        [Image.fromarray(x).resize((width, height)) for x in load_sample_images().images]
    )


@pytest.mark.parametrize("source", [MINILM, BERT, ROBERTA, XLM_R, "openai-community/gpt2"])
def test_token_ids(source):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    expected = tokenizer(TEXTS, padding="max_length", truncation=True, max_length=40).input_ids
    np.testing.assert_array_equal(ocljax.tokenize(TEXTS, source, 40), expected)


def test_minilm_reads_and_embeds_as_sentence_transformers_does():
    from sentence_transformers import SentenceTransformer

    theirs, texts = SentenceTransformer(MINILM, device="cpu"), [*TEXTS, SENTENCE * 30]
    ids, model = ocljax.tokenize(texts, MINILM, 300), ocljax.transformer(2, precision="float32")
    np.testing.assert_array_equal(ids, theirs.preprocess(texts)["input_ids"])
    features = jax.jit(model.features)(model.start(KEY, ids), ids)
    assert relative_error(features, theirs.encode(texts)) < TOLERANCE


@pytest.mark.parametrize("source", [VIT, DINOV2])
def test_pixels(source, tmp_path):
    import transformers

    paths = [tmp_path / f"{n}.jpg" for n in range(4)]
    for path, size in zip(paths, [(427, 640), (900, 301), (32, 32), (224, 224)], strict=True):
        Image.fromarray(pictures(*size)[0]).save(path)
    rows = pd.DataFrame({"image": map(str, paths), "label": [*"abab"]})
    data = {"source": rows, "image": "image", "target": "label", "period": 2, "holdout": 0}
    x = run_spec({"data": data, "model": {"name": "vit", "weights": source}}).data.dataset.x
    config = vit.vit_config(source, hub.MAIN)
    ours = (x[np.arange(4)] / 255 - config.image_mean) / config.image_std
    processor = transformers.AutoImageProcessor.from_pretrained(source, backend="pil")
    theirs = processor(list(map(Image.open, paths)))["pixel_values"]
    np.testing.assert_allclose(ours, np.moveaxis(theirs, 1, -1), atol=1e-6)


@pytest.mark.parametrize(
    ("source", "names"), [(BERT, ["vocab.txt"]), (ROBERTA, ["vocab.json", "merges.txt"])]
)
def test_vocabulary_files_stand_for_a_whole_tokenizer(source, names, tmp_path):
    for name in ("config.json", *names):
        shutil.copy(hub.resolve(source, name), tmp_path / name)
    expected = ocljax.tokenize(TEXTS, source, 40)
    np.testing.assert_array_equal(ocljax.tokenize(TEXTS, str(tmp_path), 40), expected)


@pytest.mark.parametrize("source", [MINILM, BERT, ROBERTA])
def test_text_encoder(source, tmp_path):
    ids = ocljax.tokenize(TEXTS, source, 32)
    assert_parity(ocljax.transformer, source, ids, text_features, tmp_path)


def test_xlm_roberta_outputs():
    ids, model = ocljax.tokenize(TEXTS, XLM_R, 32), ocljax.transformer(2, XLM_R)
    shapes = jax.eval_shape(model.init, KEY, ids)
    weights = model.pretrained(shapes._replace(params={"backbone": shapes.params["backbone"]}))
    features = np.asarray(jax.jit(model.features)(weights, ids))
    del weights
    expected = text_features(network_of(XLM_R), XLM_R, ids)
    assert relative_error(features, expected.detach().numpy()) < TOLERANCE


@pytest.mark.parametrize(("source", "size"), [(VIT, (224, 224)), (DINOV2, (64, 100))])
def test_vision_transformer(source, size, tmp_path):
    assert_parity(
        ocljax.vit, source, pictures(*size)[: 1 + (source != VIT)], image_features, tmp_path
    )


def test_microsofts_resnet50():
    import torch

    source, x = "microsoft/resnet-50", pictures(64, 72)
    model = ocljax.resnet50(2, source, precision="float32")
    features = jax.jit(model.features)(model.start(KEY, x), x)
    normalised = np.float32((x / 255 - vision.IMAGENET_MEAN) / vision.IMAGENET_SD)
    expected = network_of(source)(torch.tensor(normalised).permute(0, 3, 1, 2)).pooler_output
    assert relative_error(features, expected.flatten(1).detach().numpy()) < TOLERANCE


@pytest.mark.parametrize("source", [DISTILBERT, MINILM, DINOV2])
def test_lora_is_pefts(source):
    import peft
    import torch

    factory, x, their_features = ocljax.vit, pictures(56, 56), image_features
    if source != DINOV2:
        factory, their_features = ocljax.transformer, text_features
        x = ocljax.tokenize(TEXTS, source, 32)
    targets = r".*\.(q_lin|v_lin|query|value|q_proj|v_proj)"
    network = peft.get_peft_model(
        network_of(source), peft.LoraConfig(r=4, lora_alpha=4, target_modules=targets)
    ).eval()
    model, rng = factory(2, source, lora=4, precision="float32"), np.random.default_rng(0)
    weights = model.start(KEY, x)
    ours = flatten_dict(weights.params["backbone"])
    # Both are in order of layer, then of query and value, then of A and B.
    names = sorted(ours, key=lambda name: (int(name[0].rpartition(".")[2]), name))
    theirs = dict(zip(names, (p for p in network.parameters() if p.requires_grad), strict=True))
    for name, parameter in theirs.items():
        ours[name] = np.float32(rng.normal(0, 0.03, ours[name].shape))
        parameter.data = torch.tensor(ours[name].T)
    weights = weights._replace(params=weights.params | {"backbone": unflatten_dict(ours)})
    expected = their_features(network, source, x)
    direction = backward_along_a_direction(expected)
    features, gradient = features_and_gradient(model, weights, x, direction)
    their_gradient = unflatten_dict({name: p.grad.numpy().T for name, p in theirs.items()})
    assert_close(features, gradient, expected, their_gradient)
    assert_each_tensor_close(gradient, their_gradient)
