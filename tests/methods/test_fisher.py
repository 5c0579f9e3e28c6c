import jax
import numpy as np
import optax
import pytest
from scipy.special import softmax

import ocljax
from ocljax.core.task import Task


@pytest.mark.parametrize("chunk", [None, 1, 4, 11, 50])
def test_fisher_diagonal_is_logistic_regressions_closed_form(chunk):
    rng = np.random.default_rng(0)
    x, y, mask = np.float32(rng.normal(size=(11, 5))), rng.integers(3, size=11), np.arange(11) != 6
    w, b = np.float32(rng.normal(size=(5, 3))), np.float32(rng.normal(size=3))
    weights = ocljax.Weights({"Dense_0": {"kernel": w, "bias": b}}, {})
    learner = ocljax.Learner(ocljax.linear(3), Task(3), optax.sgd(1), np.ones(3, bool))
    batch = ocljax.Batch(x, y, mask, np.zeros(11, bool))

    fisher = jax.jit(lambda: ocljax.fisher_diagonal(learner, weights, batch, chunk))()["Dense_0"]

    residual = (softmax(x @ w + b, axis=1) - np.eye(3)[y])[mask]
    np.testing.assert_allclose(fisher["kernel"], (x[mask] ** 2).T @ residual**2 / 10, rtol=1e-4)
    np.testing.assert_allclose(fisher["bias"], (residual**2).mean(0), rtol=1e-4)


def test_memory_stays_bounded_for_66_million_parameters():
    model = ocljax.linear(1000)
    batch = ocljax.Batch(
        np.zeros((64, 66_000), "float32"), np.zeros(64, int), *np.ones((2, 64), bool)
    )
    weights = jax.eval_shape(model.init, jax.random.key(0), batch.x)
    learner = ocljax.Learner(model, Task(1000), optax.sgd(1), np.ones(1000, bool))
    program = jax.jit(lambda w, b: ocljax.fisher_diagonal(learner, w, b)).lower(weights, batch)
    # All 64 gradients at once would take 17 GB.
    assert program.compile().memory_analysis().temp_size_in_bytes < 3e9
