"""Users' own Linen and NNX modules."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax import nnx

import ocljax
from ocljax.models.adapt import as_model
from ocljax.models.nnx import from_nnx

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32)
MASK = np.arange(6) < 4


class Net(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.BatchNorm(3, momentum=0.5, rngs=rngs)
        # More than ten, so that an order by name would differ from the order by number.
        self.side = nnx.List([nnx.Linear(3, 16, rngs=rngs) for _ in range(11)])
        self.dropout = nnx.Dropout(0.3, rngs=rngs)
        self.out = nnx.Linear(16, 2, rngs=rngs)

    def __call__(self, x, mask):
        x = self.norm(x, mask=mask[:, None])
        x = sum(layer(x) / (1 + number) for number, layer in enumerate(self.side))
        return self.out(self.dropout(nnx.relu(x)))


@pytest.fixture(scope="module")
def started():
    model = from_nnx(Net)
    return jax.jit(model.apply), model.start(KEY, X)


def test_eval_mode_is_the_modules_own_and_changes_nothing(started):
    apply, weights = started
    module = jax.jit(lambda: nnx.split(Net(nnx.Rngs(KEY))))()
    module = nnx.merge(*module)
    module.eval()
    outputs, stats = apply(weights, X, MASK, None)
    np.testing.assert_allclose(outputs, module(X, MASK), atol=1e-5)
    jax.tree.map(np.testing.assert_array_equal, stats, weights.stats)


def test_training_updates_statistics_from_the_real_rows(started):
    apply, weights = started
    _, stats = apply(weights, X, MASK, KEY)
    assert jax.tree.structure(stats) == jax.tree.structure(weights.stats)
    np.testing.assert_allclose(stats["norm"]["mean"], X[:4].mean(0) / 2, atol=1e-6)


def test_dropout_follows_the_key(started):
    apply, weights = started
    first, again, other = (apply(weights, X, MASK, jax.random.key(n))[0] for n in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert not np.allclose(first, other)


FLAGS = {"train": True, "training": True, "is_training": True, "deterministic": False}


def told_by(flag, how):
    """A module that adds 1 in training mode, and is in eval mode unless it is told."""
    idle = not FLAGS[flag]
    signature = f", {flag}={idle}" if "argument" in how else ""
    told = flag if "argument" in how else f"self.{flag}"
    if how == "linen argument and field":
        signature, told = f", {flag}=None", f"nn.merge_param('', self.{flag}, {flag})"
    if "linen" in how:
        head = (
            f"class Own(nn.Module):\n {f'{flag}: bool = {idle}' * ('field' in how)}\n @nn.compact"
        )
        layer = "nn.Dense(2)"
    else:
        head = "class Own(nnx.Module):\n def __init__(self):\n"
        head += f"  self.layer, self.{flag} = nnx.Linear(3, 2, rngs=nnx.Rngs(0)), {idle}"
        layer = "self.layer"
    call = f"\n def __call__(self, x{signature}):\n  return {layer}(x) + ({told} != {idle})"
    exec(head + call, names := {"nn": nn, "nnx": nnx, "__name__": __name__})
    return as_model(names["Own"]())


@pytest.mark.parametrize("flag", list(FLAGS)[1:])
@pytest.mark.parametrize(
    "how",
    ["linen argument", "linen field", "linen argument and field", "nnx argument", "nnx field"],
)
def test_a_module_is_told_its_mode_by_any_usual_name(flag, how):
    model = told_by(flag, how)
    weights = model.start(KEY, X)
    training, scoring = (model.apply(weights, X, MASK, key)[0] for key in (KEY, None))
    np.testing.assert_allclose(training - scoring, 1, atol=1e-5)


def test_an_instance_starts_from_its_own_weights():
    module = nnx.Linear(3, 2, rngs=nnx.Rngs(7))
    model = as_model(module)
    outputs, _ = model.apply(model.start(KEY, X), X, MASK, KEY)
    np.testing.assert_allclose(outputs, module(X), atol=1e-6)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Dense(2),
        lambda: ocljax.linear(2),
        lambda: nnx.Sequential(
            nnx.Linear(3, 2, rngs=nnx.Rngs(0)), nnx.Dropout(0.1, rngs=nnx.Rngs(1))
        ),
    ],
    ids=["linen", "model", "nnx"],
)
def test_each_kind_learns(make):
    x = np.random.default_rng(1).normal(size=(200, 3)).astype(np.float32)
    y = (x[:, 0] > 0).astype(int)
    stream = ocljax.make_stream(x, y, np.arange(200) // 100, classes=2)
    model = as_model(make())
    weights = ocljax.fit(KEY, stream, model, optax.sgd(0.5), epochs=20)
    assert (model.apply(weights, x, np.ones(200, bool), None)[0].argmax(1) == y).mean() > 0.9


@pytest.mark.parametrize(("thing", "named"), [(Net, "the class Net"), (3, "int")])
def test_anything_else_is_refused(thing, named):
    with pytest.raises(ocljax.InputError, match=named):
        as_model(thing)
