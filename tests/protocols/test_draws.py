from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import chisquare

from ocljax import Epoch, InputError, Sample
from ocljax.core.pools import Span, pick
from ocljax.core.randomness import fold, shuffled
from ocljax.core.stream import Parts
from ocljax.protocols.feedback import reveal, share_of

SEED = jnp.uint32(7)


def picks(draw, steps, **sizes):
    pools = {name: (Span(None, 0, size),) for name, size in sizes.items()}
    return np.array(
        jax.jit(jax.vmap(lambda step: pick(draw, pools, 4, SEED, step)))(np.arange(steps))
    )


def test_a_shuffle_is_a_permutation_at_every_size():
    for size in [*range(1, 40), 255, 256, 257, 1000]:
        order = np.array(shuffled(fold(SEED, size), jnp.arange(1000), size))[:size]
        assert sorted(order) == list(range(size))


def test_all_orders_are_equally_likely():
    orders = shuffled(
        fold(SEED, jnp.arange(24_000))[:, None], jnp.tile(jnp.arange(5), (24_000, 1)), 5
    )
    _, counts = np.unique(orders, axis=0, return_counts=True)
    assert len(counts) == 120
    assert chisquare(counts).pvalue > 0.001


def test_an_epoch_takes_each_row_once_and_the_next_has_another_order():
    first, second = picks(Epoch("labelled"), 8, new=6, recent=4, regression=3).reshape(2, -1)
    for epoch in (first, second):
        assert sorted(epoch[:13]) == list(range(13))
        assert (epoch[13:] == -1).all()
    assert (first != second).any()


def test_a_balanced_epoch_weighs_the_non_empty_pools_equally():
    draw = Epoch("labelled", balanced=True)
    rows = picks(draw, 3000, new=4, recent=40, regression=2).ravel()
    expected = np.repeat([1 / 4, 1 / 40, 1 / 2], [4, 40, 2]) * len(rows) / 3
    assert chisquare(np.bincount(rows), expected).pvalue > 0.001
    rows = picks(draw, 3000, new=4, recent=0, regression=2).ravel()
    assert chisquare(np.bincount(rows), np.repeat([1500, 3000], [4, 2])).pvalue > 0.001


@pytest.mark.parametrize("replace", [True, False])
def test_a_sample_is_uniform_over_the_union(replace):
    rows = picks(Sample("retention", 2, replace), 2000, recent=9, regression=4)
    assert chisquare(np.bincount(rows.ravel(), minlength=13)).pvalue > 0.001
    assert all(len(set(step)) == 8 for step in rows) != replace
    assert (picks(Sample("recent", 1, replace), 2, recent=0) == -1).all()


def test_an_unknown_pool_is_refused():
    with pytest.raises(InputError, match="Did you mean 'retention'"):
        Sample("retension")


@pytest.mark.parametrize("alpha", ["0", "0.005", "0.07", "0.35", "0.5", "0.999999", "1"])
def test_exactly_the_rounded_share_is_revealed(alpha):
    counts = np.array([*range(400), 16_777_217, 38_000_001, 2_000_000_001], np.int32)
    expected = [round(Fraction(alpha) * int(count)) for count in counts]
    assert share_of(jnp.asarray(counts), float(alpha)).tolist() == expected


def test_labels_are_revealed_at_random_among_the_rows_that_have_one():
    groups = Parts(jnp.array([*range(14), -1]), jnp.array([0, 4, 4, 14]))
    known = np.arange(14) % 7 != 6
    feedback = jax.vmap(lambda seed: reveal(groups, known, 0.5, seed))(fold(SEED, jnp.arange(2000)))
    assert (feedback.revealed_offsets == np.array([0, 2, 2, 6])).all()
    assert (np.sort(feedback.ids[:, :14]) == np.arange(14)).all()
    np.testing.assert_allclose(
        np.bincount(feedback.ids[:, :6].ravel(), minlength=14) / 2000, known / 2, atol=0.04
    )
