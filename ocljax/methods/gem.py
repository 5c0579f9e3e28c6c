"""GEM-PDS: gradient episodic memory with two constraints, solved in closed form."""

from operator import itemgetter

import jax
import jax.numpy as jnp
import optax
from jax.lax import cond

from ocljax.core.draws import Epoch, Sample
from ocljax.core.learner import Learner, TrainState
from ocljax.core.method import Batches, Method, Updated
from ocljax.core.rows import PyTree
from ocljax.core.settings import Epochs, Size, checked
from ocljax.core.trees import dot, packed, unit

_COLLINEAR = 1e-6  # The squared sine below which two constraints count as lying on one line.


@jax.jit
def gem_project(g0: PyTree, g1: PyTree, g2: PyTree) -> PyTree:
    """The pytree g nearest to g0 with ⟨g, g1⟩ ≥ 0 and ⟨g, g2⟩ ≥ 0.

    >>> import jax.numpy as jnp
    >>> gem_project(jnp.array([-1.0, 1, 1]), jnp.array([1.0, 0, 0]), jnp.array([0.0, 1, 0]))
    Array([0., 1., 1.], dtype=float32)

    Args:
        g0: The gradient on new rows.
        g1: A gradient to agree with, in the same structure.
        g2: A second gradient to agree with.
    """
    g0, g1, g2 = jax.tree.map(lambda leaf: jnp.asarray(leaf) * 1.0, (g0, g1, g2))
    (g0, unpack), (g1, _), (g2, _) = map(packed, (g0, g1, g2))
    # The paper's formula overflows float32, and gives NaN for a zero or an opposite constraint.
    u1, u2 = unit(g1), unit(g2)
    a, d, c = dot(g0, u1), dot(g0, u2), dot(u1, u2)
    # v is the part of u2 at right angles to u1. When they are nearly collinear, rounding leaves
    # some of u1 in it, which a second pass removes.
    v = optax.tree.add_scale(u2, -c, u1)
    v = optax.tree.add_scale(v, -dot(v, u1), u1)
    vv, g0_v = dot(v, v), dot(g0, v)

    # Every case removes a multiple of u1 and a multiple of v; u2 is c·u1 + v.
    keep = jnp.zeros(2, a.dtype)
    off_u1, off_u2 = jnp.stack([a, 0 * a]), jnp.stack([d * c, d])

    def both_violated() -> jax.Array:
        return cond(
            vv < _COLLINEAR,
            lambda: jnp.where(a <= d, off_u1, off_u2),
            lambda: jnp.stack([a, g0_v / vv]),
        )

    def u1_is_not_enough() -> jax.Array:
        return cond((d < 0) & (a - d * c >= 0), lambda: off_u2, both_violated)

    def violated() -> jax.Array:
        return cond((a < 0) & (g0_v >= 0), lambda: off_u1, u1_is_not_enough)

    along_u1, along_v = cond((a >= 0) & (d >= 0), lambda: keep, violated)
    return unpack(optax.tree.add_scale(optax.tree.add_scale(g0, -along_u1, u1), -along_v, v))


@checked
def gem_pds(epochs: Epochs = 10, kr_size: Size = 4) -> Method:
    """Project each gradient so that it raises neither the recent nor the regression loss.

    >>> list(gem_pds(kr_size=2).draws)
    ['new', 'recent', 'regression']

    Args:
        epochs: Passes over each period's rows, under OCL-PDS.
        kr_size: How many batches of rows each constraint's gradient is computed on.
    """

    def update(
        learner: Learner, state: TrainState, extra: None, batches: Batches, key: jax.Array
    ) -> Updated:
        keys = jax.random.split(key, 3)
        loss, g0, stats = learner.gradient(state.weights, batches["new"], keys[0])
        # As a loop, so that XLA compiles one pass, and holds one batch's activations at a time.
        both = jax.tree.map(lambda *x: jnp.stack(x), batches["recent"], batches["regression"])
        stacked = jax.lax.map(lambda x: learner.gradient(state.weights, *x)[1], (both, keys[1:]))
        g1, g2 = (jax.tree.map(itemgetter(n), stacked) for n in (0, 1))
        state = learner.apply(state, gem_project(g0, g1, g2), stats, value=loss)
        return state, extra, {"loss": loss}

    draws = {
        "new": Epoch(),
        "recent": Sample("recent", kr_size),
        "regression": Sample("regression", kr_size),
    }
    return Method(update=update, draws=draws, epochs=epochs)
