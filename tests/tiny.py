"""A small drifting table, configs for it, and ways to call the command line."""

import contextlib
import dataclasses
import io
import os
import socket
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import yaml

from ocljax.cli.main import main
from ocljax.runner.programs import jit_over_runs

COMMAND = [sys.executable, "-m", "ocljax"]


def write_table(path, change=None):
    """240 rows in which the boundary turns. `change(rows)` may edit them first."""
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 240)).round(3)
    amount = (50 + 10 * (a * np.cos(np.arange(240) / 80) + b * np.sin(np.arange(240) / 80))).round(
        2
    )
    rows = [
        {"a": a[i], "b": b[i], "shop": "xyz"[i % 3], "amount": amount[i], "high": amount[i] > 50}
        for i in range(240)
    ]
    if change:
        change(rows)
    lines = [rows[0].keys(), *(row.values() for row in rows)]
    path.write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
    return path


def config_for(table, protocol="pds", task="classification"):
    return {
        "data": {
            "path": str(table),
            "task": task,
            "target": "high" if task == "classification" else "amount",
            "features": ["a", "b", "shop"],
            "period": 60,
            "regression_set": {"shop": ["x"]},
        },
        "protocol": {"name": "pds", "window": 2} if protocol == "pds" else {"name": protocol},
        "model": {"name": "mlp", "hidden": [6]},
        "initial": {"epochs": 5, "batch_size": 8, "optimizer": {"name": "adam", "lr": 0.03}},
        "method": {"name": "er-fifo", "epochs": 2} if protocol == "pds" else {"name": "er"},
        "optimizer": {"name": "sgd", "lr": 0.05},
        "batch_size": 8,
    }


def write_config(path, config):
    path.write_text(yaml.safe_dump(config))
    return str(path)


def outcome(result):
    """All of a result that the seed decides."""
    result = result if isinstance(result, dict) else result.to_dict()
    timeless = {part: dict(result[part]) for part in ("metrics", "curves", "counts", "baselines")}
    for part, key in (("metrics", "avg_time"), ("curves", "seconds"), ("counts", "flops")):
        timeless[part].pop(key, None)
    return timeless


def assert_close(a, b):
    """What holds across devices: the same work, and metrics within 0.01."""
    a, b = outcome(a), outcome(b)
    assert (a["counts"], a["baselines"]) == (b["counts"], b["baselines"])
    metrics = [np.array(list(side["metrics"].values()), float) for side in (a, b)]
    np.testing.assert_allclose(*metrics, atol=0.01)


def assert_same(a, b):
    """The same bits on a CPU. An accelerator need not add in the same order twice."""
    assert_close(a, b)
    assert jax.default_backend() != "cpu" or outcome(a) == outcome(b)


def cli(*arguments):
    """Exit status, stdout and stderr of the command, in this process."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["ocljax", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as leaving:
            return leaving.code, out.getvalue(), err.getvalue()


def launch(*arguments, devices=1):
    env = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*COMMAND, *map(str, arguments)], env=env, **pipes)


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def finish(process):
    try:
        out, err = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return out


def loop_of(spec, layout, runs):
    """The training loop of that many runs, lowered."""
    store = dataclasses.replace(spec.functions.stream.store, batch_sharding=layout.batch_sharding)
    stream = dataclasses.replace(spec.functions.stream, store=store)
    fixed = spec.traced, None
    fixed, states = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct((runs, *leaf.shape), leaf.dtype),
        (jax.eval_shape(lambda fixed: fixed, fixed), spec.functions.state),
    )
    advance = layout.over_runs(
        lambda fixed, state, shared: spec.functions.advance(fixed, state, *shared)
    )
    arguments = (fixed, states, (stream, (spec.functions.blank_chunk(spec.data), None)))
    return jit_over_runs(advance, layout, donate=True).lower(*arguments)
