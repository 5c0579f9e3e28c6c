import dataclasses
from fractions import Fraction

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ocljax
from ocljax.core.flops import count_flops

STREAM = ocljax.make_stream(np.zeros((4, 16, 16, 3)), np.zeros(4), np.arange(4), classes=10)


class Deep(nn.Module):
    @nn.compact
    def __call__(self, x):
        for stride in (1, 1, 1, 2, 1, 1):
            x = nn.relu(nn.Conv(64, (3, 3), stride)(x))
        return nn.Dense(10)(x.mean((1, 2)))


def cost(method):
    return ocljax.measure_cost(ocljax.from_linen(Deep()), method, optax.sgd(0.1, 0.9), STREAM)


@pytest.mark.parametrize(
    ("method", "passes"),
    [
        (ocljax.er_ace(), 6),
        (ocljax.lwf(), 8),
        (ocljax.rwalk(), 12),
        (ocljax.polrs(), 18 + 3),
        (ocljax.mixture(ocljax.er(), (1, 2, 3)), 18 + 3 + 2),
        (ocljax.mir(kr_size=5), 19),
        (ocljax.gss(), 39),
        (ocljax.er(steps="5/2"), 15),
        (ocljax.maxloss(), 3 + 4 + 6),
        (ocljax.gem_pds(), 3 + 12 + 12),
        (ocljax.ewc(), 3 + 12),
        (ocljax.ewc(fisher_every=4), 3 + 12 / 4),
        (ocljax.der_pp(), 9 + 1),
        (ocljax.a_gem(kr_size=2), 3 + 6),
        (ocljax.iwms(kr_size=2), 6 + 2),
        (ocljax.ncm(), 1),
        (ocljax.ema(ocljax.er()), 6),
    ],
)
def test_measured_complexity_is_the_count_of_passes(method, passes):
    assert cost(method).ratio == pytest.approx(passes / 6, rel=0.1)


def test_a_trifle_skips_nothing():
    measured = cost(ocljax.er_ace())
    assert measured.ratio > 1
    assert measured.complexity == Fraction(1)


def test_the_count_agrees_with_xla_where_there_is_no_loop():
    def gradient(w, x):
        return jax.grad(lambda w: jnp.tanh(jnp.tanh(x @ w) @ w).sum())(w)

    w, x = np.ones((256, 256), "float32"), np.ones((32, 256), "float32")
    by_xla = jax.jit(gradient).lower(w, x).cost_analysis()["flops"]
    assert count_flops(gradient, w, x) == pytest.approx(by_xla, rel=0.01)


def test_loops_count_every_turn_and_branches_their_dearest():
    w, product = np.ones((8, 8), "float32"), 2 * 8**3
    assert count_flops(lambda w: jax.lax.fori_loop(0, 7, lambda _, a: a @ w, w), w) == 7 * product
    assert count_flops(lambda w, p: jax.lax.cond(p, lambda: w @ w, lambda: w), w, True) == product
    with pytest.raises(ocljax.InputError, match="while loop"):
        count_flops(lambda w, n: jax.lax.fori_loop(0, n, lambda _, a: a @ w, w), w, 3)


def test_a_users_method_is_measured():
    def twice(learner, state, extra, batches, key):
        return ocljax.er().update(
            learner, *ocljax.er().update(learner, state, extra, batches, key)[:2], batches, key
        )

    assert cost(dataclasses.replace(ocljax.er(), update=twice)).complexity == 2
