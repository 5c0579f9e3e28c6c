"""The image models and their layers, at tiny sizes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tiny_models as tiny
from tiny_models import KEY, relative_error

import ocljax
from ocljax.core.flops import count_flops
from ocljax.models.image import convolution
from ocljax.models.image.batch_norm import BatchNorm
from ocljax.models.image.densenet import densenet121
from ocljax.models.image.resnet import resnet18, resnet50, slim_resnet18
from ocljax.models.image.vision import IMAGENET_MEAN, IMAGENET_SD

RNG = np.random.default_rng(0)
X = RNG.integers(0, 256, (5, 19, 16, 3), np.uint8)
MASK = np.array([True, True, False, True, False])


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def with_gradients(function):
    """A function's value, and its gradient for a cotangent that differs everywhere."""

    def run(*args):
        value, pull_back = jax.vjp(function, *args)
        return value, *pull_back(jnp.sin(jnp.arange(value.size)).reshape(value.shape))

    return jax.jit(run)


def assert_each_close(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        assert relative_error(a, b) < 1e-5


@pytest.mark.parametrize(("size", "stride"), [(1, 1), (1, 2), (3, 1), (3, 2), (7, 2)])
@pytest.mark.parametrize(
    "shape", [(2, 9, 8, 3), (1, 2, 1, 3), (1, 5, 6, 9)], ids=["large maps", "small maps", "wide"]
)
def test_the_convolutions_agree(size, stride, shape):
    args = normal(*shape), normal(size, size, shape[-1], 4)
    ours = with_gradients(lambda x, k: convolution.matmul(x, k, stride))(*args)
    assert_each_close(ours, with_gradients(lambda x, k: convolution.native(x, k, stride))(*args))


@pytest.mark.parametrize("height", [7, 8])
def test_winograd_agrees_under_vmap_and_costs_the_same(monkeypatch, height):
    args = normal(2, 2, height, 6, 32), normal(2, 3, 3, 32, 8)
    direct = with_gradients(jax.vmap(lambda x, k: convolution.native(x, k, 1)))
    monkeypatch.setattr(convolution, "WINOGRAD_FROM", 0)
    ours = with_gradients(jax.vmap(lambda x, k: convolution.matmul(x, k, 1)))
    assert "platform_index" in str(jax.make_jaxpr(ours)(*args))
    assert_each_close(ours(*args), direct(*args))
    assert count_flops(ours, *args) == pytest.approx(count_flops(direct, *args), rel=0.01)


def test_batch_norm_is_the_formula_on_the_real_rows():
    x, layer = 3 + 2 * normal(5, 4, 3, 2), BatchNorm(train=True)
    variables, args = BatchNorm(train=False).init(KEY, x, MASK), (x, normal(2), normal(2))

    def ours(x, scale, bias):
        params = {"scale": scale, "bias": bias}
        return layer.apply({**variables, "params": params}, x, MASK, mutable="batch_stats")

    def formula(x, scale, bias):
        x = x[MASK]
        return (x - x.mean((0, 1, 2))) / jnp.sqrt(x.var((0, 1, 2)) + 1e-5) * scale + bias

    assert_each_close(
        with_gradients(lambda *args: ours(*args)[0][MASK])(*args), with_gradients(formula)(*args)
    )
    stats, real = jax.jit(ours)(*args)[1]["batch_stats"], x[MASK].reshape(-1, 2)
    np.testing.assert_allclose(stats["mean"], 0.1 * real.mean(0), rtol=1e-5)
    np.testing.assert_allclose(stats["var"], 0.9 + 0.1 * real.var(0, ddof=1), rtol=1e-5)


@pytest.fixture(scope="module", params=["resnet", "densenet"])
def network(request):
    factory = getattr(tiny, request.param)
    model = factory(3, convolution="matmul")
    return factory, tiny.noisy_weights(model, X), tiny.differentiated(model)


def test_native_with_remat_on_the_real_rows_alone_gives_the_same(network):
    factory, weights, run = network
    outputs, gradient, stats = run(weights, X, MASK, KEY)
    other = tiny.differentiated(factory(3, convolution="native", remat=True))
    assert_each_close((outputs[MASK], gradient, stats), other(weights, X[MASK], MASK[MASK], KEY))
    assert relative_error(stats, weights.stats) > 0.01


@pytest.mark.accelerator
def test_both_convolutions_are_differentiated_alike_in_eval_mode_too():
    matmul, plain = (tiny.densenet(3, convolution=kind) for kind in ("matmul", "native"))
    arguments = tiny.noisy_weights(plain, X), X, MASK, None
    assert_each_close(*(tiny.differentiated(model)(*arguments) for model in (matmul, plain)))


def test_padding_is_invisible(network):
    _, weights, run = network
    changed = np.where(MASK[:, None, None, None], X, 255 - X)
    jax.tree.map(np.testing.assert_array_equal, *(run(weights, x, MASK, KEY) for x in (X, changed)))
    outputs, gradient, stats = run(weights, X, MASK & False, KEY)
    assert not any(np.any(leaf) for leaf in [outputs, *jax.tree.leaves(gradient)])
    jax.tree.map(np.testing.assert_array_equal, stats, weights.stats)


@pytest.mark.accelerator
def test_bfloat16_is_close_and_gives_float32(network):
    factory, weights, run = network
    half = tiny.differentiated(factory(3, precision="bfloat16"))(weights, X, MASK, KEY)
    assert {leaf.dtype for leaf in jax.tree.leaves(half)} == {np.dtype("float32")}
    assert 1e-4 < relative_error(half[0], run(weights, X, MASK, KEY)[0]) < 0.05


def test_uint8_is_normalised_and_the_head_follows_the_features(network):
    factory, weights, _ = network
    model, everything = factory(3), MASK | True
    floats = np.float32((X / 255 - IMAGENET_MEAN) / IMAGENET_SD)
    head = ocljax.Weights(weights.params["head"], {})
    outputs, _ = model.head.apply(head, jax.jit(model.features)(weights, floats), everything, None)
    assert relative_error(outputs, jax.jit(model.apply)(weights, X, everything, None)[0]) < 1e-5


def test_augmentation_acts_in_training_and_eval_mode_takes_the_centre():
    x, mask = RNG.integers(0, 256, (8, 16, 16, 3), np.uint8), np.ones(8, bool)
    weights = tiny.noisy_weights(tiny.resnet(3), x)
    plain, flip, crop = (
        jax.jit(tiny.resnet(3, augment=name).apply) for name in ("none", "flip", "crop-flip")
    )
    centre = plain(weights, x[:, 1:15, 1:15], mask, None)
    assert relative_error(crop(weights, x, mask, None), centre) < 1e-5
    symmetric = np.maximum(x, x[:, :, ::-1])

    def follows_key(apply, x):
        return relative_error(*(apply(weights, x, mask, jax.random.key(n)) for n in (1, 2))) > 1e-4

    assert follows_key(flip, x)
    assert follows_key(crop, symmetric)
    assert not follows_key(flip, symmetric)


def test_random_kernels_are_he_normal_and_follow_the_key():
    init = jax.jit(tiny.resnet(3).init)
    first, second = (
        np.ravel(init(jax.random.key(n), normal(1, 8, 8, 64)).params["backbone"]["conv1"]["kernel"])
        for n in (0, 1)
    )
    assert first.std() == pytest.approx(np.sqrt(2 / (49 * 4)), rel=0.03)
    assert np.mean(abs(first) < first.std()) == pytest.approx(0.683, abs=0.02)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.03


@pytest.mark.parametrize(
    ("factory", "outputs", "count"),
    [
        (resnet18, 1000, 11_689_512),
        (resnet50, 1000, 25_557_032),
        (densenet121, 1000, 7_978_856),
        (slim_resnet18, 10, 1_094_750),
    ],
)
def test_the_architectures_have_their_published_sizes(factory, outputs, count):
    weights = jax.eval_shape(factory(outputs).init, KEY, np.zeros((1, 32, 32, 3), np.uint8))
    assert sum(leaf.size for leaf in jax.tree.leaves(weights.params)) == count


def test_measured_cost_is_the_same_for_both_convolutions():
    stream = ocljax.make_stream(X, np.arange(5) % 3, np.arange(5) // 3, classes=3)
    native, matmul = (
        ocljax.measure_cost(tiny.resnet(3, convolution=kind), ocljax.lwf(), optax.sgd(1), stream)
        for kind in ("native", "matmul")
    )
    assert native.ratio > 1.1
    assert matmul.ratio == pytest.approx(native.ratio, rel=0.02)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (normal(2, 5), "needs images"),
        (np.zeros((1, 32, 32, 4), np.uint8), "mean and sd"),
        (normal(1, 28, 28, 1), "at least 29 pixels"),
    ],
)
def test_other_inputs_are_refused(x, message):
    with pytest.raises(ocljax.InputError, match=message):
        jax.eval_shape(densenet121(2).init, KEY, x)
