"""The real loops through XLA's GPU compiler, for one H100 and for four. Nothing is run."""

import functools
import re
from pathlib import Path

import hlo
import jax
import pytest
from jax.experimental import topologies
from loops import EVERY_METHOD, PUBLISHED, published, shaped, small
from tiny import loop_of

from ocljax.runner import run_spec
from ocljax.runner.layout import Layout
from ocljax.runner.programs import program_bytes

pytestmark = pytest.mark.gpu

H100_BYTES = 79 * 2**30
STRIDE = 16
BARE_SCAN_KERNELS = 26


@functools.cache
def h100s(count):
    target = (Path(__file__).parent / "h100.txtpb").read_text()
    found = topologies.get_topology_desc(
        platform="cuda", target_config=target, topology=f"1x1x{count}"
    )
    return tuple(found.devices)


@pytest.fixture(autouse=True)
def traced_for_a_gpu(monkeypatch):
    """Loops, precision and convolutions follow the backend, and this machine may have no GPU."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


def compiled(name, config, layout, runs, stride=STRIDE):
    program = loop_of(run_spec(config), layout, runs).compile()
    step, size = hlo.step_of(text := program.as_text(), stride), program_bytes(program)
    print(
        f"\n{name}, {runs} runs on {len(layout.devices)}: {step.kernels} kernels a step, "
        f"{step.waits + (not step.is_static)} waits a step, {size / 2**20:,.0f} MiB a device"
    )
    assert 0 < size < H100_BYTES
    return step, text


def test_er_takes_no_more_kernels_than_a_bare_scan():
    config = small("er", "realtime") | {"batch_size": 10, "optimizer": "sgd"}
    step, _ = compiled("er by SGD", config, Layout(h100s(1), "runs", "vmap"), runs=256)
    assert step.kernels <= BARE_SCAN_KERNELS


@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.parametrize(("method", "protocol"), EVERY_METHOD)
def test_a_grid_neither_waits_for_the_host_nor_exchanges(method, protocol, devices):
    layout = Layout(h100s(devices), "runs", "vmap")
    if (method, protocol) == ("fbo", "pds"):  # It takes no step, so it has no loop.
        text = loop_of(run_spec(small(method, protocol)), layout, 64).compile().as_text()
    else:
        step, text = compiled(f"{method}, {protocol}", small(method, protocol), layout, runs=64)
        assert (step.waits, step.is_static) == (0, True)
    assert not hlo.exchanges(text)


@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model(name, devices):
    _, text = compiled(name, published(name), Layout(h100s(devices), "batch"), 1, stride=None)
    assert hlo.exchanges(text) == (devices > 1)


def test_mapped_resnets_would_become_grouped_convolutions_and_so_take_turns():
    config = {"data": shaped("image", (32, 32, 3), "uint8", 10), "model": "slim-resnet18"}
    _, text = compiled("slim-resnet18", config, Layout(h100s(1), "runs", "vmap"), 4, stride=None)
    assert re.search(r"(feature|batch)_group_count=4", text)
    assert not run_spec(config).functions.mappable
