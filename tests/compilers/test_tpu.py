"""The real loops through the real TPU compiler, for a v5e 2×2. Nothing is run."""

import os

import jax
import pytest
from jax.experimental import topologies
from loops import EVERY_METHOD, PUBLISHED, published, small
from tiny import loop_of

from ocljax.runner import run_spec
from ocljax.runner.layout import Layout
from ocljax.runner.programs import program_bytes

pytestmark = pytest.mark.tpu

V5E_BYTES = 16 * 2**30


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


def compile_loop(config, layout, runs):
    spec = run_spec(config)
    program = loop_of(spec, layout, runs).compile()
    names = f"{spec.config.model.name}, {spec.config.method.name}"
    print(f"\n{names}: {program_bytes(program) / 2**30:.2f} GiB a device")
    assert 0 < program_bytes(program) < V5E_BYTES
    return program.as_text()


@pytest.mark.parametrize(("method", "protocol"), EVERY_METHOD)
def test_a_grid_of_each_method(devices, method, protocol):
    text = compile_loop(small(method, protocol), Layout(devices, "runs", "vmap"), runs=8)
    assert "all-reduce" not in text


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model_across_four_devices(devices, name):
    assert "all-reduce" in compile_loop(published(name), Layout(devices, "batch"), runs=1)
