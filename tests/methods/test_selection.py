"""The random choices of the memories, and FixMatch's hooks."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ocljax
from ocljax.core.memory import Offer, evicted_slots
from ocljax.core.task import Task
from ocljax.testing import Bench


def rows(x, y=None):
    count = len(x)
    y = jnp.zeros(count, int) if y is None else y
    return ocljax.Batch(
        jnp.asarray(x), jnp.asarray(y), jnp.ones(count, bool), jnp.zeros(count, bool)
    )


def filled(rule, key, capacity, batch_size, batches):
    def offer_batch(memory, number):
        ids = number * batch_size + jnp.arange(batch_size)
        offer = Offer(None, None, rows(ids), {}, ids[0], capacity, jax.random.fold_in(key, number))
        slots = evicted_slots(rule, offer.arrivals, capacity, jax.random.key_data(offer.key))
        return offer.write(memory, slots, ids), None

    return jax.lax.scan(offer_batch, jnp.full(capacity, -1), jnp.arange(batches))[0]


def test_fifo_keeps_the_newest_rows_even_if_a_batch_is_larger_than_it():
    assert sorted(filled("fifo", jax.random.key(0), 5, 3, 4).tolist()) == [7, 8, 9, 10, 11]
    assert sorted(filled("fifo", jax.random.key(0), 2, 5, 2).tolist()) == [8, 9]


def test_a_reservoir_keeps_every_row_with_equal_probability():
    keys = jax.random.split(jax.random.key(0), 4000)
    kept = jax.jit(jax.vmap(lambda key: filled("reservoir", key, 5, 4, 5)))(keys)
    assert (np.diff(np.sort(kept), axis=1) > 0).all()
    np.testing.assert_allclose(np.bincount(kept.ravel()) / 4000, 5 / 20, atol=0.025)


def test_gss_replaces_redundant_rows_at_the_stated_rates():
    # One weight, at 0: a row's gradient is -2y, so the new row's cosine with the memory is -1.
    model = ocljax.Model(None, lambda weights, x, mask, key: (x @ weights.params, ()))
    learner = ocljax.Learner(model, Task(None), optax.sgd(1), None)
    weights, scores = ocljax.Weights(jnp.zeros((2, 1)), ()), jnp.array([-0.5, 0.0, 1.0])
    memory = {"memory": rows([[1.0, 0.0]], [1.0])}

    def slot(key, x):
        offer = Offer(learner, weights, rows(x[None], [1.0]), memory, jnp.int32(3), 3, key)
        return ocljax.gss().memory.place(scores, offer)[1][0]

    slots = jax.jit(jax.vmap(slot, (0, None)))
    keys = jax.random.split(jax.random.key(0), 4000)
    assert (slots(keys, jnp.array([0.6, 0.8])) == -1).all()
    # A cosine of -0.6 makes u_new 0.2. The slots' weights are 0 : 1 : 3, and u_old is 0.5 and 1.
    shares = np.bincount(slots(keys, jnp.array([-0.6, 0.8])) + 1, minlength=4)[1:] / 4000
    np.testing.assert_allclose(shares, [0, 0.25 * 0.5 / 0.7, 0.75 / 1.2], atol=0.025)


def test_fixmatch_labels_weak_views_and_trains_on_strong_ones():
    seen = []

    def fixmatch():
        def update(learner, state, extra, batches, key):
            jax.debug.callback(seen.append, batches["new"])
            return state, extra, {"loss": jnp.float32(0)}

        return ocljax.pseudo_label(
            ocljax.Method(update=update), 0, weak=lambda k, x: -x, strong=lambda k, x: x + 1000
        )

    bench = Bench(fixmatch, "pds", "regression")
    batch = jax.tree.map(lambda *parts: np.concatenate(parts), *seen)
    guessed, true = batch.x[batch.pseudo] - 1000, batch.x[batch.mask & ~batch.pseudo]
    assert (len(guessed), len(true)) == (12, 37)
    assert true.max() < 100
    on_weak_views = bench.model.apply(bench.weights, -guessed, None, None)[0][:, 0]
    np.testing.assert_allclose(batch.y[batch.pseudo], on_weak_views, atol=1e-3)
