"""The real loops through the real TPU compiler, for a v5e 2×2. Nothing is run."""

import os

import jax
import numpy as np
import pytest
from jax.experimental import topologies
from tiny import loop_of

from ocljax.config.methods import METHODS, protocols_of
from ocljax.data.dataset import Dataset
from ocljax.runner import run_spec
from ocljax.runner.layout import Layout
from ocljax.runner.programs import program_bytes
from ocljax.streams.split import split_rows

pytestmark = pytest.mark.tpu

V5E_BYTES = 16 * 2**30
ROWS = 2048


@pytest.fixture(scope="module")
def devices():
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1", TPU_ACCELERATOR_TYPE="v5litepod-4", TPU_WORKER_HOSTNAMES="localhost"
    )
    return tuple(topologies.get_topology_desc(platform="tpu", topology_name="v5e:2x2").devices)


@pytest.fixture(autouse=True)
def traced_for_a_tpu(monkeypatch):
    """Loops, precision and convolutions follow the backend, and this machine has no TPU."""
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")


def shaped(inputs, shape, dtype, classes):
    ids = np.arange(ROWS)
    dataset = Dataset(
        x=np.broadcast_to(np.zeros((), dtype), (ROWS, *shape)),
        y=0.0 * ids,
        split=split_rows(ids // 512, ids >= 0, ids % 8 == 0, 0.2, 0),
        classes=classes and tuple(map(str, range(classes))),
        inputs=inputs,
        fingerprint="zeros",
    )
    return {"source": lambda request: dataset}


def compile_loop(config, layout, runs):
    spec = run_spec(config)
    program = loop_of(spec, layout, runs).compile()
    names = f"{spec.config.model.name}, {spec.config.method.name}"
    print(f"\n{names}: {program_bytes(program) / 2**30:.2f} GiB a device")
    assert 0 < program_bytes(program) < V5E_BYTES
    return program.as_text()


@pytest.mark.parametrize(
    ("method", "protocol"),
    [(name, protocol) for name in METHODS for protocol in protocols_of(name)]
    + [("er-fifo-pl", "pds")],
)
def test_a_grid_of_each_method(devices, method, protocol):
    config = {"data": shaped("table", (41,), "float32", 4), "protocol": protocol, "method": method}
    text = compile_loop(config, Layout(devices, "runs", "vmap"), runs=8)
    assert "all-reduce" not in text


@pytest.mark.parametrize(
    ("model", "data", "batch_size", "method"),
    [
        ("distilbert", ("text", (300,), "int32", 2), 16, "er-fifo"),
        ("distilbert", ("text", (512,), "int32", 2), 8, "er-fifo"),
        ("densenet121", ("image", (224, 224, 3), "uint8", 62), 32, "er-fifo"),
        ("resnet18", ("image", (224, 224, 8), "float32", None), 64, "er-fifo-fm"),
        ("resnet50", ("image", (256, 256, 3), "uint8", 713), 128, "er"),
    ],
    ids=["civilcomments", "amazon", "fmow", "poverty", "cloc"],
)
def test_a_published_model_across_four_devices(devices, model, data, batch_size, method):
    settings = {"name": model, "weights": None}
    settings |= {"augment": "crop-flip"} if model == "resnet50" else {}
    config = {
        "data": shaped(*data),
        "protocol": "realtime" if method == "er" else "pds",
        "model": settings,
        "method": method,
        "batch_size": batch_size,
    }
    assert "all-reduce" in compile_loop(config, Layout(devices, "batch"), runs=1)
