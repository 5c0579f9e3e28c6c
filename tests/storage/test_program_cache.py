"""What is traced and compiled once, and what must never be served from a cache."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from tiny import assert_close, cli, config_for, outcome, write_config, write_table

import ocljax
from ocljax.runner import data
from ocljax.runner.runner import Runner
from ocljax.runner.spec import run_spec
from ocljax.storage import program_cache

SCRIPT = """
import json, sys, jax.monitoring, ocljax
from ocljax.core.learner import Learner

counts, apply = {"traced": 0, "compiled": 0}, Learner.apply

def traced(*arguments, **options):
    counts["traced"] += 1
    return apply(*arguments, **options)

def compiled(event, **_):
    counts["compiled"] += event.endswith("cache_misses")

Learner.apply = traced
jax.monitoring.register_event_listener(compiled)
print(json.dumps({**ocljax.run(sys.argv[1]).to_dict(), **counts}))
"""


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("cache") / "t.csv")


def test_new_processes_reuse_programs_until_ocljax_itself_is_edited(table, tmp_path):
    package = tmp_path / "ocljax"
    shutil.copytree(Path(ocljax.__file__).parent, package)

    def run(config):
        command = [sys.executable, "-c", SCRIPT, write_config(tmp_path / "c.yaml", config)]
        environment = os.environ | {"OCLJAX_CACHE_DIR": "cache", "PYTHONPATH": str(tmp_path)}
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, check=True
        )
        assert b"Warning" not in done.stderr
        return json.loads(done.stdout)

    config = config_for(table, "realtime")
    first = run(config)
    assert min(first["traced"], first["compiled"]) > 0

    longer = write_table(tmp_path / "t.csv", lambda rows: rows.extend(rows[:77]))
    grown = run(config_for(longer, "realtime"))
    assert (grown["traced"], grown["compiled"], grown["counts"]["rows"]) == (0, 0, 317)

    for entry in (tmp_path / "cache/programs").glob("[!.]*"):
        entry.write_bytes(entry.read_bytes()[:-9])
    assert outcome(run(config)) == outcome(first)
    assert run(config)["compiled"] == 0

    method = package / "methods/er.py"
    method.write_text(method.read_text().replace('.join(batches["replay"])', ""))
    assert run(config)["curves"]["online"] != first["curves"]["online"]


@pytest.mark.parametrize(
    ("protocol", "method"),
    [("pds", "er-fifo-pl"), ("pds", "iid-offline"), ("realtime", "polrs"), ("realtime", "gss")],
)
def test_results_do_not_depend_on_the_padding(table, monkeypatch, protocol, method):
    config, outcomes = config_for(table, protocol, "regression"), []
    for room in (lambda count, _=0: count, lambda count, _=0: 3 * count + 5):
        monkeypatch.setattr(data, "bucket", room)
        outcomes.append(outcome(ocljax.run(config, {"method.name": method, "optimizer.lr": 0.01})))
    assert outcomes[0] == outcomes[1]
    assert outcomes[0]["metrics"]["avg_online"] is not None


def test_another_period_length_needs_no_new_program(table):
    ocljax.run(config_for(table))
    before = len(ocljax.runner.programs._resident._entries)
    assert ocljax.run(config_for(table), {"data.period": 25}).counts["batches"] > 3
    assert len(ocljax.runner.programs._resident._entries) == before


@pytest.mark.parametrize(("protocol", "length"), [("pds", 3), ("realtime", 30)])
def test_a_method_can_use_the_streams_length_as_a_python_number(table, protocol, length):
    def counting():
        def update(learner, state, extra, batches, key):
            lengths.append(len(range(learner.clock.length)))
            return state, extra, {"loss": jnp.float32(0)}

        return ocljax.Method(update=update)

    lengths = []
    assert ocljax.run(config_for(table, protocol) | {"method": counting}).status == "ok"
    assert lengths[-1] == length


def test_the_programs_used_longest_ago_go_first(tmp_path, monkeypatch):
    monkeypatch.setenv("OCLJAX_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("OCLJAX_CACHE_GB", "2.5e-6")
    (tmp_path / "programs/autotuning").mkdir(parents=True)
    os.utime(tmp_path / "programs/autotuning", (1, 1))
    for name, used in {"a": 30, "autotuning/b": 10, "c": 40, "d": 20}.items():
        (tmp_path / "programs" / name).write_bytes(bytes(1000))
        os.utime(tmp_path / "programs" / name, (used, 1))
    program_cache.trim()
    assert sorted(path.name for path in tmp_path.rglob("?")) == ["a", "c"]


def test_the_cache_command_shows_and_clears_all_but_downloads(tmp_path, monkeypatch):
    monkeypatch.setenv("OCLJAX_CACHE_DIR", str(tmp_path))
    for name in ("programs/a", "initial/b/c", "datasets/d", "not-ours/e"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_bytes(bytes(200_000))
    assert "0.2" in cli("cache")[1]
    sizes = json.loads(cli("cache", "--json")[1])["bytes"]
    assert [sizes[kind] for kind in ("programs", "initial", "features")] == [200_000, 200_000, 0]
    assert "Cleared 0.4 MB" in cli("cache", "--clear")[1]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["datasets", "not-ours"]
    monkeypatch.setenv("OCLJAX_CACHE_GB", "lots")
    assert cli("cache")[0] == 2


@pytest.mark.parametrize("protocol", ["pds", "realtime"])
def test_optimised_programs_give_what_the_tests_unoptimised_ones_do(table, tmp_path, protocol):
    # XLA reads its flags once, so only a new process can compile as a user's does.
    ours = ("JAX_DISABLE_MOST_OPTIMIZATIONS", "XLA_FLAGS")
    environment = {name: value for name, value in os.environ.items() if name not in ours}
    config = config_for(table, protocol)
    command = [sys.executable, "-c", SCRIPT, write_config(tmp_path / "c.yaml", config)]
    assert_close(json.loads(subprocess.check_output(command, env=environment)), ocljax.run(config))


@pytest.mark.parametrize("protocol", ["pds", "realtime"])
def test_a_users_loop_is_not_traced_again_to_compile_it(table, protocol):
    traces = []

    def counted():
        def update(learner, state, extra, batches, key):
            traces.append(None)
            state, loss = learner.step(state, batches["new"], key)
            return state, extra, {"loss": loss}

        return ocljax.Method(update=update, draws={"new": ocljax.Epoch()})

    spec = run_spec(config_for(table, protocol) | {"method": {"name": counted}})
    assert spec.id
    seen = len(traces)
    (trained,) = Runner().train([spec])
    assert trained.is_sound
    assert len(traces) == seen > 0


@pytest.mark.parametrize("protocol", ["pds", "realtime"])
def test_a_runs_bits_do_not_depend_on_the_other_methods_in_its_job(table, protocol):
    config, flag = config_for(table, protocol, "regression"), "jax_disable_most_optimizations"
    before = jax.config.values[flag]
    jax.config.update(flag, False)
    try:
        alone = ocljax.run(config)
        together = ocljax.sweep(config, {"grid": {"method": [config["method"], "fbo"]}})
    finally:
        jax.config.update(flag, before)
    assert outcome(together.runs[0]) == outcome(alone)


def test_bundled_data_needs_no_table_library():
    script = (
        "import sys, ocljax.runner.sweep; ocljax.runner.sweep.sweep_specs('bike-realtime', {}); "
        "print({'pandas', 'pyarrow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
