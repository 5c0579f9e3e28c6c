"""`jax.grad` through a whole stream, against float64 finite differences."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ocljax
from ocljax.config.methods import method_entry
from ocljax.core.loops import fori_loop
from ocljax.models.image.resnet import ResNet
from ocljax.models.image.vision import image_factory
from ocljax.testing.probe import probe_stream

KEY = jax.random.key(0)


class Smooth(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.outputs)(jnp.tanh(nn.Dense(4)(x)))


def assert_matches_differences(loss, parts, step=1e-6):
    """Along one random direction for each part."""
    rng = np.random.default_rng(0)
    parts = jax.tree.map(lambda x: jnp.asarray(x, float), parts)
    grads, loss = jax.jit(jax.grad(loss))(parts), jax.jit(loss)
    for name, part in parts.items():
        way = jax.tree.map(lambda x: rng.normal(size=x.shape), part)
        up, down = (loss(parts | {name: optax.tree.add_scale(part, h, way)}) for h in (step, -step))
        slope = float(optax.tree.vdot(grads[name], way))
        assert abs(slope) > 1e-6, name
        assert slope == pytest.approx(float(up - down) / 2 / step, rel=1e-3), name


def slow(*parts):
    return pytest.param(*parts, marks=pytest.mark.slow)


METHODS = {
    "der++": lambda x: ocljax.der_pp(epochs=2, alpha=x),
    "l2reg": lambda x: ocljax.l2reg(30, x),
    "ewc": lambda x: ocljax.ewc(2, x, fisher_power=1.0),
    "lwf": lambda x: ocljax.lwf(2, alpha=x),
    "ema": lambda x: ocljax.ema(ocljax.gem_pds(2), x),
    "mixture": lambda x: ocljax.mixture(ocljax.er(2), (0.5, 2), x),
    "pseudo-labels": lambda x: ocljax.pseudo_label(ocljax.l2reg(2, x), 1),
}


@pytest.mark.parametrize(
    ("make", "name", "task"),
    [
        (ocljax.pds, "l2reg", "regression"),
        (ocljax.realtime, "der++", "classification"),
        slow(ocljax.pds, "pseudo-labels", "regression"),
        *(slow(ocljax.pds, name, "classification") for name in ("der++", "ewc", "mixture")),
        *(slow(ocljax.realtime, name, "regression") for name in ("lwf", "ema", "mixture")),
    ],
)
def test_a_gradient_through_a_stream(make, name, task):
    stream = probe_stream(task, repeats=3)
    model = ocljax.from_linen(Smooth(stream.task.outputs))

    def online_loss(parts):
        optimizer = optax.sgd(parts["rate"], parts["momentum"])
        protocol = make(model, METHODS[name](parts["setting"]), optimizer, batch_size=2, alpha=0.75)
        state = protocol.init(KEY, stream, ocljax.Weights(parts["weights"], {}))
        return protocol.metrics(protocol.run(state, stream)[1])["online_loss"]

    weights = model.start(KEY, stream.example()).params
    with jax.enable_x64():
        parts = {"rate": 0.01, "momentum": 0.5, "setting": 0.3, "weights": weights}
        # Pseudo-labels are kept in float32, which too small a step would not move.
        assert_matches_differences(online_loss, parts, 1e-4 if name == "pseudo-labels" else 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["mir", "a-gem", "rwalk", "polrs", "gss", "iwms", "er-ace", "slda"]
)
def test_other_methods_have_a_gradient(name):
    stream, model = probe_stream("classification"), ocljax.from_linen(Smooth(3))

    def online_loss(parts):
        protocol = ocljax.realtime(
            model, method_entry(name).factory(), optax.sgd(0.1), batch_size=4, memory=12
        )
        state = protocol.init(KEY, stream, ocljax.Weights(parts["weights"], {}))
        history = protocol.run(state, stream)[1]
        return history.loss[6:].sum()  # By then SLDA has seen every class.

    weights = model.start(KEY, stream.example()).params
    with jax.enable_x64():
        # Features are kept in float32.
        assert_matches_differences(
            online_loss, {"weights": weights}, 1e-3 if name == "slda" else 1e-6
        )


@pytest.mark.slow
def test_mapped_gradients_through_fit_and_adam_are_the_single_ones():
    stream, model = probe_stream("classification"), ocljax.mlp(3, (5,))

    def online_loss(rate, key):
        adam = optax.adam(rate, eps_root=1e-12)
        protocol = ocljax.realtime(model, ocljax.er(), adam, batch_size=4)
        state = protocol.init(key, stream, ocljax.fit(key, stream, model, adam, epochs=2))
        return protocol.metrics(protocol.run(state, stream)[1])["online_loss"]

    rates, keys = jnp.array([0.01, 0.03]), jax.random.split(KEY)
    mapped = jax.jit(jax.vmap(jax.grad(online_loss)))(rates, keys)
    np.testing.assert_allclose(mapped[1], jax.jit(jax.jacfwd(online_loss))(rates[1], keys[1]), 1e-3)


def test_a_gradient_keeps_about_the_square_root_of_the_turns():
    def kept_bytes(turns):
        def end(x):
            return fori_loop(turns, lambda i, x: jnp.sin(x), x, turns).sum()

        compiled = jax.jit(jax.grad(end)).lower(jnp.ones(1000)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert kept_bytes(4000) < 3 * np.sqrt(4000) * 4 * 1000


def test_a_model_without_a_second_derivative_is_refused():
    stream = ocljax.make_stream(np.zeros((8, 8, 8, 3)), np.zeros(8), np.arange(8) // 4, classes=2)
    backbone = partial(ResNet, depths=(1,), width=2)
    model = image_factory("tiny", "", backbone, "conv1.weight", None)(2)

    def trained(rate):
        return optax.tree.sum(ocljax.fit(KEY, stream, model, optax.sgd(rate)).params)

    with pytest.raises(ocljax.InputError, match="no rule for its own gradient"):
        jax.eval_shape(jax.grad(trained), 0.1)


def test_traced_epochs_can_be_mapped_but_not_differentiated():
    stream, model = probe_stream("classification"), ocljax.linear(3)

    def online_loss(rate, epochs):
        protocol = ocljax.pds(model, ocljax.nbo(epochs), optax.sgd(rate))
        state = protocol.init(KEY, stream, model.start(KEY, stream.example()))
        return protocol.metrics(protocol.run(state, stream)[1])["online_loss"]

    assert jax.eval_shape(jax.vmap(online_loss, (None, 0)), 0.1, jnp.arange(2)).shape == (2,)
    with pytest.raises(ocljax.InputError, match="traced number of epochs"):
        jax.eval_shape(jax.grad(online_loss), 0.1, 2)
