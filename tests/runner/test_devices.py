"""Several devices and several processes give the result of one."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from tiny import assert_close, config_for, finish, free_port, launch, write_config, write_table

import ocljax

GRID = {"optimizer.lr": [0.01, 0.05, 0.1], "seed": [0, 1]}


@pytest.fixture
def config(tmp_path):
    # Batch norm, and a batch that four devices do not divide.
    config = config_for(write_table(tmp_path / "t.csv"), task="regression") | {"batch_size": 10}
    config["model"]["batch_norm"] = True
    return write_config(tmp_path / "c.yaml", config | {"grid": GRID})


def pair(*command):
    hosts = ("--coordinator", f"127.0.0.1:{free_port()}", "--processes", 2, "--process-id")
    return [launch(*command, "--json", *hosts, number) for number in (0, 1)]


def result_of(processes):
    leader, other = map(finish, processes)
    assert other == ""
    return json.loads(leader)


def assert_same_runs(document, expected, devices):
    for run, alone in zip(document.get("runs", [document]), expected, strict=True):
        assert len(run["environment"]["devices"]) == devices
        assert_close(run, alone)
        np.testing.assert_allclose(run["curves"]["loss"], alone.curves["loss"], rtol=1e-3)


def test_a_grid_on_four_devices(config):
    process = launch("sweep", config, "--json", devices=4)
    assert_same_runs(json.loads(finish(process)), ocljax.sweep(config).runs, 4)


def test_programs_with_few_runs_get_devices_of_their_own(config):
    change = {"grid": {"batch_size": [8, 10], "seed": [0, 1]}}
    command = ("sweep", config, f"grid={json.dumps(change['grid'])}", "--json")
    planning, running = launch(*command, "--dry-run", devices=4), launch(*command, devices=4)
    assert json.loads(finish(planning))["device_share"] > 0.85
    out, err = running.communicate(timeout=600)
    assert "Devices: 4 × cpu." in err
    assert_same_runs(json.loads(out), ocljax.sweep(config, change).runs, 2)


@pytest.mark.slow
@pytest.mark.parametrize(("devices", "runs"), [(4, 1), (4, 5), (8, 3), (4, 8)])
def test_no_device_repeats_a_deep_models_work(tmp_path, devices, runs):
    frame = pd.DataFrame({"label": np.arange(60) % 2, "file": [f"{n}.png" for n in range(60)]})
    frame.to_csv(tmp_path / "t.csv", index=False)
    for name in frame["file"]:
        Image.new("RGB", (16, 16)).save(tmp_path / name)
    data = {"source": "images", "path": "t.csv", "image": "file", "period": 20}
    config = {"data": data, "model": "slim-resnet18", "batch_size": 8}
    grid = {"method.name": ["nbo", "er-fifo", "mir"], "seed": list(range(runs))}
    path = write_config(tmp_path / "c.yaml", config | {"grid": grid})
    planned = json.loads(finish(launch("sweep", path, "--dry-run", "--json", devices=devices)))
    assert planned["device_share"] == pytest.approx(1)


@pytest.mark.slow
@pytest.mark.parametrize("config", ["cloc-fast", "fmow-wpds"])
def test_a_published_grid_keeps_the_devices_on_distinct_work(config):
    settings = {"JAX_NUM_CPU_DEVICES": "8", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    settings["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, Path(__file__).with_name("device_work.py"), config]
    found = json.loads(subprocess.check_output(command, env=os.environ | settings))
    print(found)
    assert min(found[devices]["share"] for devices in "48") >= 0.85


@pytest.mark.slow
@pytest.mark.parametrize("method", ["polrs", "gss"])
def test_methods_that_rearrange_a_batch_give_one_devices_result(tmp_path, method):
    config = config_for(write_table(tmp_path / "t.csv"), "realtime", task="regression")
    file = write_config(tmp_path / "c.yaml", config | {"batch_size": 10, "method": method})
    process = launch("run", file, "compute.devices=4", "--json", devices=4)
    assert_close(json.loads(finish(process)), ocljax.run(file))


@pytest.mark.parametrize("streaming", ["false", pytest.param("true", marks=pytest.mark.slow)])
def test_a_data_parallel_run_on_four_devices(config, streaming):
    process = launch(
        "run", config, "compute.devices=4", f"compute.streaming={streaming}", "--json", devices=4
    )
    assert_same_runs(json.loads(finish(process)), [ocljax.run(config)], 4)


@pytest.mark.slow
def test_a_grid_in_two_processes(config, tmp_path, monkeypatch):
    monkeypatch.setenv("OCLJAX_CACHE_DIR", str(tmp_path / "cache"))
    document = result_of(pair("sweep", config, "--out", tmp_path / "out"))
    # On a second run, process 0 must not skip a compilation that the other takes part in.
    assert not list(tmp_path.glob("cache/programs/*-cache"))
    assert_same_runs(document, ocljax.sweep(config).runs, 2)
    assert ocljax.load_result(tmp_path / "out").to_dict() == document


@pytest.mark.slow
@pytest.mark.parametrize("streaming", ["false", "true"])
def test_a_data_parallel_run_in_two_processes(config, streaming):
    document = result_of(pair("run", config, f"compute.streaming={streaming}"))
    assert_same_runs(document, [ocljax.run(config)], 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "resumed_by", "hidden"),
    [(0, "two processes", [6]), (1, "four devices", [6]), (1, "two processes", [800, 800])],
)
def test_killing_one_process_ends_the_other_and_the_job_resumes(
    config, tmp_path, victim, resumed_by, hidden
):
    longer = {
        "method.epochs": 6,
        "compute.chunk_steps": 1,
        "compute.checkpoint_seconds": 0,
        "initial.epochs": 0,
        "model.hidden": hidden,
    }
    if len(hidden) > 1:  # Orbax writes these checkpoints.
        longer |= {"grid": {"seed": [0, 1]}, "method.epochs": 1, "optimizer.lr": 0.001}
    command = (
        "sweep",
        config,
        *(f"{key}={json.dumps(value)}" for key, value in longer.items()),
        "--out",
        tmp_path / "out",
    )
    processes = pair(*command)
    try:
        while not list(tmp_path.glob("out/checkpoints/*/*/manifest.json")):
            assert processes[0].poll() is None, processes[0].communicate()
            time.sleep(0.02)
        processes[victim].send_signal(signal.SIGKILL)
        processes[1 - victim].communicate(timeout=180)
        assert processes[1 - victim].returncode != 0
    finally:
        for process in processes:
            process.kill()
            process.wait()
    if resumed_by == "two processes":
        document, devices = result_of(pair(*command)), 2
    else:
        document, devices = json.loads(finish(launch(*command, "--json", devices=4))), 4
    assert_same_runs(document, ocljax.sweep(config, longer).runs, devices)
