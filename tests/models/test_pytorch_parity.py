"""Full-size models against PyTorch: logits and gradients within a relative error of 1e-4.

The image models' gradients are compared in float64. In float32, rounding can move a value across a
ReLU or change a pool's winner, and the gradient then jumps, so that agreement depends on the
input. Logits are compared in both types.
"""

import copy
import functools

import jax
import numpy as np
import optax
import pytest
import tiny_models as tiny
from real_text import comments
from tiny_models import KEY, relative_error

from ocljax.models import hub
from ocljax.models.image import convolution, vision
from ocljax.models.image.densenet import densenet121
from ocljax.models.image.resnet import resnet18, resnet50
from ocljax.models.text.distilbert import distilbert
from ocljax.models.text.tokenizer import BASE, tokenize

pytestmark = pytest.mark.slow

TOLERANCE = 1e-4
IMAGE_MODELS = {
    "resnet18": (resnet18, "timm/resnet18.a1_in1k"),
    "resnet50": (resnet50, "timm/resnet50.a1_in1k"),
    "densenet121": (densenet121, "timm/densenet121.tv_in1k"),
}


def ours(model, weights, x, labels, key):
    """The logits, the gradients and the statistics, under PyTorch's names."""

    def loss(params):
        logits, stats = model.apply(weights._replace(params=params), x, labels >= 0, key)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses.mean(), (logits, stats)

    gradient, (logits, stats) = jax.jit(jax.grad(loss, has_aux=True))(weights.params)
    named = tiny.in_torch_layout(gradient["backbone"]) | tiny.in_torch_layout(gradient["head"])
    return logits, named, tiny.in_torch_layout(stats.get("batch_stats", {}).get("backbone"))


def theirs(network, logits, labels):
    import torch

    network.zero_grad()
    torch.nn.functional.cross_entropy(logits, torch.tensor(labels)).backward()
    gradient = {
        name.removeprefix("distilbert.").replace("fc.", "classifier."): p.grad.numpy().copy()
        for name, p in network.named_parameters()
    }
    stats = {n: b.numpy().copy() for n, b in network.named_buffers() if ".running_" in n}
    return logits.detach().numpy(), gradient, stats


def copy_head(weights, layers):
    """Give PyTorch's head our random one."""
    import torch

    for name, tensor in tiny.in_torch_layout(weights.params["head"]).items():
        layer, part = name.split(".")
        getattr(layers[layer], part).data.copy_(torch.tensor(tensor))


def assert_parity(got, expected):
    errors = [relative_error(a, b) for a, b in zip(got, expected, strict=True) if len(b)]
    print("relative errors of logits, gradients and statistics:", errors)
    assert max(errors) < TOLERANCE
    # Each tensor too, unless its true gradient is zero, as a key bias's is.
    largest = max(map(np.linalg.norm, expected[1].values()))
    for name, tensor in expected[1].items():
        scale = max(np.linalg.norm(tensor), 1e-3 * largest)
        assert np.linalg.norm(got[1][name] - tensor) < TOLERANCE * scale, name


def test_token_ids_are_those_of_transformers():
    import transformers

    texts = [*comments().comment_text, "", " ", "naïve 東京 🙂 [SEP]", "word " * 400]
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    expected = tokenizer(texts, padding="max_length", truncation=True, max_length=300).input_ids
    np.testing.assert_array_equal(tokenize(texts, BASE, 300), expected)


@pytest.mark.parametrize("pack", [True, False])
def test_distilbert(pack):
    import torch
    import transformers

    sentence = "The river rose overnight, and the bridge to the old town was closed. "
    texts = ["", "Fire!", sentence, sentence * 2, sentence * 9, "Roads are open again."]
    ids, labels = tokenize(texts, BASE, 48), np.arange(6) % 3
    model = distilbert(3, pack=pack, dropout=False, precision="float32")
    weights = model.start(KEY, ids)
    network = transformers.AutoModelForSequenceClassification.from_pretrained(BASE, num_labels=3)
    copy_head(weights, dict(network.named_children()))
    logits = network.eval()(torch.tensor(ids).long(), attention_mask=torch.tensor(ids != 0)).logits
    assert_parity(ours(model, weights, ids, labels, KEY), theirs(network, logits, labels))


@pytest.fixture(scope="module")
def image_reference():
    """`(name, train) -> (our weights, images, labels, PyTorch's float32 and float64 results)`."""
    import safetensors.torch
    import torch
    import torchvision

    x = np.random.default_rng(0).normal(size=(4, 64, 72, 3)).astype(np.float32)
    labels = np.arange(4)

    @functools.cache
    def started(name):
        factory, source = IMAGE_MODELS[name]
        return source, factory(1000, source).start(KEY, x)

    @functools.cache
    def reference(name, train):
        source, weights = started(name)
        network = torchvision.models.get_model(name).train(train)
        network.load_state_dict(safetensors.torch.load_file(hub.resolve(source)))
        copy_head(weights, {"classifier": getattr(network, "fc", None) or network.classifier})
        images = torch.tensor(x).permute(0, 3, 1, 2).contiguous()
        twin = copy.deepcopy(network).double()
        single = theirs(network, network(images), labels)
        double = theirs(twin, twin(images.double()), labels)
        return weights, x, labels, single, double

    return reference


@pytest.mark.parametrize("kind", ["matmul", "native"])
@pytest.mark.parametrize("train", [False, True], ids=["eval", "train"])
@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_image_model(image_reference, monkeypatch, name, train, kind):
    # Low enough that these small images take every form of both passes.
    monkeypatch.setattr(convolution, "WINOGRAD_FROM", 2**19)
    weights, x, labels, single, double = image_reference(name, train)
    build = functools.partial(IMAGE_MODELS[name][0], 1000, None, convolution=kind)
    key = KEY if train else None
    logits, _ = jax.jit(build(precision="float32").apply)(weights, x, labels >= 0, key)
    assert relative_error(logits, single[0]) < TOLERANCE

    monkeypatch.setattr(vision, "compute_dtype", lambda precision: np.dtype("float64"))
    with jax.enable_x64():
        weights, x = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), (weights, x))
        assert_parity(ours(build(), weights, x, labels, key), double)
