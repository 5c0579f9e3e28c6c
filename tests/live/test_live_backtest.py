"""With the gate off, a live model is the backtest."""

import numpy as np
import optax
import pandas as pd
import pytest
import safetensors.numpy
from live_data import batch, config, weights, written

import ocljax
from ocljax.live.live_model import LiveModel
from ocljax.runner import WEIGHTS, Runner, make_result, run_spec
from ocljax.storage.arrays import under

pytestmark = pytest.mark.xdist_group("live")

_DEEPER = {"model": {"name": "mlp", "hidden": [8], "batch_norm": True, "dropout": 0.1}}


def averaged():
    """A method that serves other weights than it trains."""

    def update(learner, state, average, batches, key):
        state, loss = learner.step(state, batches["new"], key)
        return state, optax.incremental_update(state.weights, average, 0.1), {"loss": loss}

    return ocljax.Method(
        init=lambda learner, state: state.weights, update=update, serve=lambda state, mean: mean
    )


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("target", "overrides"),
    [
        ("kind", {}),
        ("size", {"method": {"name": "ewc", "epochs": 1, "lbd": 1.0, "fisher_every": 4}}),
        slow("kind", {"method": "ER-FIFO-RW-PL-1-2", **_DEEPER}),
        slow("kind", {"method": "GEM-PDS-1-2", "optimizer.schedule": "linear"}),
        slow("kind", {"method": {"name": "rwalk", "epochs": 2}}),
        slow("kind", {"method": {"name": "lwf", "epochs": 2}, **_DEEPER}),
        slow("kind", {"method": {"name": "er-ace", "epochs": 2}, "data.seed": 3, "seed": 5}),
        slow("size", {"method": "MIR-1-2", "compute.streaming": True}),
        slow("kind", {"method": "fbo"}),
        slow("size", {"method": averaged}),
        ("kind", {"method": "slda"}),
        ("size", {"method": {"name": "mixture", "base": "ER-FIFO-1", "rates": [1, 9]}}),
        ("kind", {"method": "DER++-1", "protocol.memory": 50}),
        slow("size", {"method": "DER++-1"}),
        ("kind", {"method": "IWMS-1-2", **_DEEPER}),
        slow("kind", {"method": {"name": "ema", "base": "ncm"}}),
        slow("kind", {"method": {"name": "shrink-perturb", "base": "A-GEM-1"}}),
        slow("kind", {"method": "gss", "protocol.memory": 64}),
    ],
)
def test_weights_and_online_scores_match(tmp_path, target, overrides):
    batches = [batch(number) for number in range(5)]
    batches[0].loc[::9, target] = None
    batches[2].loc[::2, target] = None
    batches[3] = batches[3].replace({"shop": {"south": "west"}})
    whole = written(pd.concat(batches), tmp_path / "all.csv")
    (final,) = Runner().train(
        [run_spec(config(whole, target), overrides | {"protocol.reuse_heldout": True})], states=True
    )
    backtest = make_result(final)

    first = config(written(batches[0], tmp_path / "first.csv"), target)
    model = LiveModel.init(first, tmp_path / "model", overrides | {"live.gate": False})
    events = [model.update(written(rows, tmp_path / "next.csv")) for rows in batches[1:]]

    online = [event.online[backtest.metric] for event in events]
    np.testing.assert_allclose(online, backtest.curves["online"], rtol=1e-6)
    stored = safetensors.numpy.load(weights(model))
    stored |= safetensors.numpy.load_file(model.path / "versions/4/method.safetensors")
    for name, expected in under(WEIGHTS, final.snapshot.state).items():
        trained = stored.get(f"trained/{name}", stored[name])
        np.testing.assert_allclose(trained, expected, atol=1e-6, err_msg=name)
