"""A tiny model, optimiser and stream that make a method's behaviour visible."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ocljax.core.errors import InputError
from ocljax.core.model import Model, Weights, mark_features
from ocljax.core.rows import PyTree
from ocljax.core.stream import Stream
from ocljax.streams.arrays import make_stream

FEATURES, HIDDEN, CLASSES, BATCH_SIZE = 2, 3, 3, 4
# After a fifth is held out these leave 21, 9 and 19 rows: twelve batches and one row over.
PERIOD_SIZES = (30, 26, 11, 24)


def probe_model(outputs: int) -> Model:
    """Dense, batch norm, tanh, dense. Its statistics count the training passes that were kept."""

    def init(key: jax.Array, x: PyTree) -> Weights:
        rng = np.random.default_rng(0)
        shapes = {
            "w1": (FEATURES, HIDDEN),
            "b1": (HIDDEN,),
            "w2": (HIDDEN, outputs),
            "b2": (outputs,),
        }
        params = {name: np.float32(rng.normal(0, 0.7, shape)) for name, shape in shapes.items()}
        stats = {"mean": np.zeros(HIDDEN), "var": np.ones(HIDDEN), "passes": np.zeros(())}
        return Weights(params, jax.tree.map(np.float32, stats))

    def apply(
        weights: Weights, x: jax.Array, mask: jax.Array, key: jax.Array | None
    ) -> tuple[jax.Array, PyTree]:
        params, stats = weights
        h = jnp.matmul(x, params["w1"], precision="highest")
        mean, var = stats["mean"], stats["var"]
        if key is not None:
            share = mask[:, None] / jnp.maximum(mask.sum(), 1)
            mean = (share * h).sum(0)
            var = (share * (h - mean) ** 2).sum(0)
            stats = {
                "mean": 0.9 * stats["mean"] + 0.1 * mean,
                "var": 0.9 * stats["var"] + 0.1 * var,
                "passes": stats["passes"] + 1,
            }
        h = mark_features(jnp.tanh((h - mean) / jnp.sqrt(var + 0.1) + params["b1"]))
        return jnp.matmul(h, params["w2"], precision="highest") + params["b2"], stats

    return Model(init, apply)


def probe_optimizer() -> optax.GradientTransformation:
    """SGD at rate 0.03 with momentum 0.9. Its state counts its steps."""
    return optax.sgd(optax.constant_schedule(0.03), momentum=0.9)


def probe_stream(task: str, repeats: int = 1) -> Stream:
    """A drifting stream on the host."""
    rng, period = np.random.default_rng(1), _periods(repeats)
    x = rng.normal(size=(len(period), FEATURES))
    signal = x[:, 0] * np.cos(period) + x[:, 1] * np.sin(period) + rng.normal(0, 0.3, len(x))
    is_regression = task == "regression"
    # The last class first appears in period 1.
    y = signal if is_regression else np.minimum(np.digitize(signal, [-0.4, 0.4]), period + 1)
    return _laid_out(x, y, period, None if is_regression else CLASSES)


def sample_of(stream: Stream, repeats: int = 1) -> Stream:
    """Labelled rows from all along a user's stream, in the probe's periods."""
    store, period = jax.device_get(stream.store), _periods(repeats)
    if not len(known := np.flatnonzero(store.known)):
        raise InputError("A method is checked on labelled rows, and this stream has none.")
    ids = known[np.linspace(0, len(known) - 1, len(period)).astype(int)]
    return _laid_out(
        jax.tree.map(lambda x: x[ids], store.x), store.y[ids], period, stream.task.classes
    )


def _periods(repeats: int) -> np.ndarray:
    sizes = [PERIOD_SIZES[0], *PERIOD_SIZES[1:] * repeats]
    return np.repeat(np.arange(len(sizes)), sizes)


def _laid_out(x: PyTree, y: np.ndarray, period: np.ndarray, classes: int | None) -> Stream:
    protected = np.arange(len(y)) % 3 == 0
    return jax.device_get(make_stream(x, y, period, classes=classes, regression_set=protected))
