import collections

import jax
import numpy as np
import pytest
from scipy.stats import pearsonr
from sklearn import metrics

from ocljax import InputError, Scored
from ocljax.core.metrics import METRICS
from ocljax.core.task import Task
from ocljax.protocols.blind import blind_guesses
from ocljax.protocols.metrics import window_scores

PEERS = {
    "accuracy": metrics.accuracy_score,
    "balanced_accuracy": metrics.balanced_accuracy_score,
    "macro_f1": lambda y, p: metrics.f1_score(y, p, average="macro"),
    "pearson": lambda y, p: pearsonr(np.float64(y), np.float64(p)).statistic,
    "mae": metrics.mean_absolute_error,
    "rmse": metrics.root_mean_squared_error,
}


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@pytest.mark.parametrize("metric", PEERS)
def test_scores_match_scikit_learn_and_scipy(metric):
    rng = np.random.default_rng(0)
    if metric in ("pearson", "mae", "rmse"):
        task, actual = Task(None), np.float32(1e4 + rng.normal(size=(3, 40)))
        predicted = np.float32(actual + rng.normal(size=(3, 40)))
    else:
        task, actual, predicted = (
            Task(6),
            rng.integers(4, size=(3, 40)),
            rng.integers(5, size=(3, 40)),
        )
    mask = rng.random((3, 40)) < 0.8
    scored, peer = Scored(mask * 1, predicted, actual, mask, task), PEERS[metric]

    each = [peer(y[m], p[m]) for y, p, m in zip(actual, predicted, mask, strict=True)]
    np.testing.assert_allclose(scored.score(metric), each, rtol=1e-6)
    np.testing.assert_allclose(jax.jit(lambda s: s.score(metric))(scored), each, rtol=1e-5)
    so_far = [peer(actual[:n][mask[:n]], predicted[:n][mask[:n]]) for n in (1, 2, 3)]
    np.testing.assert_allclose(window_scores(scored, METRICS[metric])[1], so_far, rtol=1e-6)


def test_an_undefined_score_is_nan_and_a_wrong_metric_is_refused():
    varied, constant, mask = np.float32([1, 2, 4]), np.float32([0.1] * 3), np.ones(3, bool)
    assert np.isnan(Scored(mask, constant, varied, mask, Task(None)).score())
    assert np.isnan(Scored(mask, varied, constant, mask, Task(None)).score())
    assert np.isnan(Scored(mask, varied, varied, ~mask, Task(None)).score("mae"))
    with pytest.raises(InputError, match="pearson, mae, rmse"):
        Scored(mask, varied, varied, mask, Task(None)).score("accuracy")


@pytest.mark.parametrize("k", [1, 3, 1000])
def test_blind_guesses_match_a_plain_loop(k):
    labels, available = np.random.default_rng(0).integers(4, size=50), np.arange(51)
    windows = [labels[max(n - k, 0) : n].tolist() or [0] for n in available]
    commonest = [max(sorted(w), key=collections.Counter(w).get) for w in windows]
    assert blind_guesses(Task(4), labels, available, k).tolist() == commonest
    np.testing.assert_allclose(
        blind_guesses(Task(None), labels, available, k), [*map(np.mean, windows)]
    )
