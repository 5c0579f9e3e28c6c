"""Rows that stay on the host give the results of rows on the device."""

import dataclasses

import jax
import numpy as np
import pytest
from tiny import assert_close, config_for, outcome, write_table

import ocljax
from ocljax.config.methods import METHODS, protocols_of
from ocljax.core.host_rows import Streamed
from ocljax.runner import run_spec

pytestmark = pytest.mark.accelerator

LATE = {"protocol.label_delay": 2, "protocol.alpha": 0.5, "protocol.complexity": 2.5}
QUICK = [("pds", "mir"), ("realtime", "polrs"), ("realtime", "gss"), ("pds", "nbo-pl")]
OTHERS = [(p, name) for name in METHODS for p in protocols_of(name) if (p, name) not in QUICK]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("streaming") / "table.csv")


def both(config, overrides):
    return [ocljax.sweep(config, overrides | {"compute.streaming": s}).runs for s in (False, True)]


@pytest.mark.parametrize(
    ("protocol", "method"), QUICK + [pytest.param(*p, marks=pytest.mark.slow) for p in OTHERS]
)
def test_every_method_gives_the_same_result(table, protocol, method):
    overrides = {"method": method, "compute.chunk_steps": 3} | (LATE if protocol != "pds" else {})
    (resident,), (streamed,) = both(config_for(table, protocol), overrides)
    assert_close(streamed, resident)
    if jax.default_backend() == "cpu":
        assert outcome(streamed)["metrics"] == outcome(resident)["metrics"]
    assert streamed.counts == resident.counts


@pytest.mark.parametrize("protocol", ["pds", "realtime"])
def test_mapped_runs_are_fed_their_own_rows_without_a_callback(table, protocol, monkeypatch):
    monkeypatch.setattr("jax._src.callback.emit_python_callback", None)
    monkeypatch.setattr("ocljax.runner.streaming._MOST_STEPS", 2)
    monkeypatch.setattr("ocljax.runner.placement.cores", lambda: 1)
    reads, read = [], Streamed.read
    monkeypatch.setattr(Streamed, "read", lambda self, ids: reads.append(ids) or read(self, ids))
    overrides = {"grid": {"seed": [0, 1]}, "compute.map": "vmap"}
    resident, streamed = both(config_for(table, protocol), overrides)
    for a, b in zip(resident, streamed, strict=True):
        scores = (np.array([*outcome(run)["metrics"].values()], float) for run in (a, b))
        np.testing.assert_allclose(*scores, 1e-6 if jax.default_backend() == "cpu" else 0.01)
    assert max(ids.shape[-1] for ids in reads) <= 64


def test_a_row_that_cannot_be_read_stops_a_streamed_run(table):
    dataset = run_spec(config_for(table)).data.dataset

    class Vanishing:
        shape, dtype = dataset.x.shape, dataset.x.dtype

        def __getitem__(self, ids):
            if ids.max() > 200:
                raise ocljax.InputError("row.png is gone")
            return dataset.x[ids]

    data = {"source": lambda request: dataclasses.replace(dataset, x=Vanishing())}
    with pytest.raises(ocljax.InputError, match="is gone"):
        ocljax.run(config_for(table) | {"data": data, "compute": {"streaming": True}})


def test_without_a_cpu_backend_only_a_method_that_calls_back_is_refused(table, monkeypatch):
    config = config_for(table, "realtime") | {"compute": {"streaming": True}}
    monkeypatch.setattr(type(jax.config), "values", jax.config.values | {"jax_platforms": "cuda"})
    assert ocljax.run(config, {"method": "er"}).status == "ok"
    with pytest.raises(ocljax.InputError, match="JAX_PLATFORMS=cuda,cpu"):
        ocljax.run(config, {"method": "gss"})
