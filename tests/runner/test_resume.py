"""Stopping loses nothing, whether by a signal, a damaged file or a full disk."""

import dataclasses
import errno
import json
import os
import random
import shutil
import signal
import time
from pathlib import Path

import fsspec
import jax
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from tiny import (
    assert_close,
    assert_same,
    cli,
    config_for,
    finish,
    launch,
    outcome,
    write_config,
    write_table,
)

import ocljax
from ocljax.runner.layout import too_big
from ocljax.runner.programs import Programs
from ocljax.storage import checkpoints
from ocljax.storage.files import as_path
from ocljax.storage.locks import locked

STORED = Path(__file__).parent / "stored"


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("resume") / "t.csv")


def in_small_chunks(table, protocol="pds"):
    return config_for(table, protocol) | {"compute": {"chunk_steps": 4}}


def interrupt(config, out, after, phase="stream", call=ocljax.run):
    """Send this process a SIGTERM after that many chunks. Returns the first position reported."""
    seen = []

    def count(progress):
        seen.extend([progress.done] * (progress.phase == phase))
        if progress.phase == phase and len(seen) == after:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.2)  # The handler runs in the main thread, which this may not be.

    with pytest.raises(KeyboardInterrupt):
        call(config, out=out, callback=count)
    return seen[0]


@pytest.mark.parametrize(
    ("protocol", "phase"), [("pds", "initial"), ("pds", "stream"), ("realtime", "stream")]
)
@pytest.mark.accelerator
def test_a_stopped_run_goes_on_from_where_it_was(table, tmp_path, protocol, phase):
    config, whole, rest = in_small_chunks(table, protocol), [], []
    expected = ocljax.run(config, callback=whole.append)
    interrupt(config, tmp_path, 2, phase)
    interrupt(config, tmp_path, 3, phase)
    assert_same(ocljax.run(config, out=tmp_path, callback=rest.append), expected)
    assert jax.default_backend() != "cpu" or rest[:-1] == whole[-len(rest) : -1]
    assert sum(p.phase == phase for p in whole) - sum(p.phase == phase for p in rest) == 5
    assert not (tmp_path / "checkpoints").exists()


def test_a_stopped_sweep_resumes_its_mapped_runs(table, tmp_path):
    config = in_small_chunks(table, "realtime") | {"grid": {"seed": [0, 1, 2]}}
    config["compute"]["map"] = "map"
    interrupt(config, tmp_path, 6, call=ocljax.sweep)
    assert list(tmp_path.glob("checkpoints/*/*/manifest.json"))
    resumed, whole = ocljax.sweep(config, out=tmp_path), ocljax.sweep(config)
    assert [*map(outcome, resumed.runs)] == [*map(outcome, whole.runs)]


def damage(checkpoint):
    file = checkpoint / "arrays.safetensors"
    file.write_bytes(file.read_bytes()[::-1])


def test_a_damaged_checkpoint_falls_back_to_the_one_before(table, tmp_path):
    config = in_small_chunks(table)
    for _ in range(3):
        interrupt(config, tmp_path / "a", 2)
    older, newer = sorted((tmp_path / "a").glob("checkpoints/*/*"))
    damage(newer)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    result = ocljax.run(config, out=tmp_path / "b")
    assert outcome(result) == outcome(ocljax.run(config))
    assert "went on from the checkpoint before it" in " ".join(result.notes)
    damage(older)
    with pytest.raises(ocljax.InputError, match="Every checkpoint"):
        ocljax.run(config, out=tmp_path / "a")


def test_a_full_disk_is_named_and_costs_no_checkpoint(table, tmp_path, monkeypatch):
    config = in_small_chunks(table)
    interrupt(config, tmp_path / "out", 2)

    def no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "write_json", no_space)
        file = write_config(tmp_path / "c.yaml", config)
        status, _, err = cli("run", file, "compute.checkpoint_seconds=0", "--out", tmp_path / "out")
    assert status == 1
    assert "No space left" in err
    assert [path.name for path in tmp_path.glob("out/checkpoints/*/*")] == ["1"]
    assert outcome(ocljax.run(config, out=tmp_path / "out")) == outcome(ocljax.run(config))


def test_another_jobs_folder_is_refused_and_left_alone(table, tmp_path):
    out, config = tmp_path / "out", config_for(table)
    first = ocljax.run(config, out=out)
    other_data = write_table(tmp_path / "t.csv", lambda rows: rows[-1].update(a=9))
    for change, why in (({"seed": 1}, "seed"), ({"data.path": str(other_data)}, "data.content")):
        with pytest.raises(ocljax.InputError, match=f"differs in {why}"):
            ocljax.run(config, change, out=out)
    with locked(out), pytest.raises(ocljax.InputError, match="Another job"):
        ocljax.run(config, out=out)
    assert ocljax.run(config_for(write_table(tmp_path / "moved.csv")), out=out) == first
    (out / "ocljax.json").unlink()
    with pytest.raises(ocljax.InputError, match="already holds"):
        ocljax.run(config, out=out)


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "result.json").write_text('{"format": 99}')
    with pytest.raises(ocljax.InputError, match="Upgrade"):
        ocljax.load_result(tmp_path)


@pytest.mark.parametrize("protocol", ["pds", "realtime"])
def test_folders_of_format_1_still_open(table, tmp_path, protocol):
    """The archive is what that format's first version wrote. Migrate it; never write it anew."""
    shutil.unpack_archive(STORED / "format-1.zip", tmp_path)
    stored, reported = ocljax.load_result(tmp_path / f"{protocol}-finished"), []
    reused = ocljax.run(in_small_chunks(table, protocol), out=tmp_path / f"{protocol}-finished")
    # Its config gains the settings that are newer than it.
    assert dataclasses.replace(reused, config=stored.config) == stored
    assert reused.config["optimizer"] == stored.config["optimizer"] | {"warmup": 0}
    resumed = ocljax.run(
        in_small_chunks(table, protocol),
        out=tmp_path / f"{protocol}-stopped",
        callback=reported.append,
    )
    assert reported[0].phase == "stream"
    assert reported[0].done > (4 if protocol == "realtime" else 0)
    assert resumed.metrics["avg_online"] == pytest.approx(stored.metrics["avg_online"], abs=0.01)


def test_an_extended_sweep_ranks_old_and_new_results_together(table, tmp_path):
    config = config_for(table) | {"grid": {"seed": [0]}}
    (first,) = ocljax.sweep(config, out=tmp_path).runs
    document = first.to_dict()
    del document["config"]["data"]["wild"]  # As a version without these settings wrote it.
    del document["config"]["initial"]["optimizer"]["warmup"]
    (tmp_path / f"runs/{first.id}.json").write_text(json.dumps(document))
    extended = ocljax.sweep(config, {"grid.seed": [0, 1]}, out=tmp_path)
    assert [len(standing.runs) for standing in ocljax.leaderboard(extended.runs)] == [2]


def mapped_sweep(table):
    config = in_small_chunks(table) | {"grid": {"seed": [0, 1, 2]}}
    config |= {"model": {"name": ocljax.mlp, "hidden": [6]}, "method": "ER-FIFO-PL-1-2"}
    return config | {"compute": {"chunk_steps": 4, "map": "vmap"}}


@pytest.mark.parametrize("archive", ["format-1-mapped", "format-2", "format-3"])
@pytest.mark.accelerator
def test_stored_checkpoints_resume_in_other_company(table, tmp_path, archive):
    """Each archive is a stopped sweep, as the first version of its format wrote it."""
    shutil.unpack_archive(STORED / f"{archive}.zip", tmp_path)
    config, reported = mapped_sweep(table), []
    other = {"grid.seed": [1, 5], "compute.map": "auto"}
    resumed = ocljax.sweep(config, other, out=tmp_path, callback=reported.append)
    first = {progress.id: progress.done for progress in reversed(reported)}
    assert first[resumed.runs[0].id] > first[resumed.runs[1].id] == 0
    everyone = ocljax.sweep(config, out=tmp_path)
    for run, whole in zip(everyone.runs, ocljax.sweep(config).runs, strict=True):
        assert_close(run, whole)
    assert not (tmp_path / "checkpoints").exists()


def test_mapped_runs_resume_in_smaller_sets_where_they_no_longer_fit(table, tmp_path, monkeypatch):
    config = in_small_chunks(table, "realtime") | {"grid": {"seed": list(range(8))}}
    config["compute"]["map"] = "map"
    interrupt(config, tmp_path, 9, call=ocljax.sweep)
    whole, advance = ocljax.sweep(config), Programs.advance

    def cramped(self, fixed, state, chunks):
        if len(state["job"]) > 2:
            raise too_big(2e9, 10**9)
        return advance(self, fixed, state, chunks)

    monkeypatch.setattr(Programs, "advance", cramped)
    resumed = ocljax.sweep(config, out=tmp_path)
    assert max(run.seconds["shared_by"] for run in resumed.runs) == 2
    for run, expected in zip(resumed.runs, whole.runs, strict=True):
        assert_close(run, expected)


@pytest.mark.parametrize("fitting", [2, 0])
def test_runs_that_exhaust_a_device_on_their_way_are_halved_or_refused(table, monkeypatch, fitting):
    config = in_small_chunks(table, "realtime") | {"grid": {"seed": list(range(8))}}
    config["compute"]["map"] = "map"
    whole, advance = ocljax.sweep(config), Programs.advance

    def cramped(self, fixed, state, chunks):
        if len(state["job"]) > fitting and state["job"][0] > 4:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 GiB.")
        return advance(self, fixed, state, chunks)

    monkeypatch.setattr(Programs, "advance", cramped)
    if not fitting:
        with pytest.raises(ocljax.InputError, match="needs more memory"):
            ocljax.sweep(config)
        return
    for run, expected in zip(ocljax.sweep(config).runs, whole.runs, strict=True):
        assert run.seconds["shared_by"] == 2
        assert_close(run, expected)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_without_flock_a_killed_jobs_hold_runs_out_and_is_named(tmp_path, monkeypatch, code):
    def missing(*_):
        raise OSError(code, "No locks")

    monkeypatch.setattr("fcntl.flock", missing)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    with locked(tmp_path):
        left = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for path, content in left.items():
        path.write_bytes(content)
    with pytest.raises(ocljax.InputError, match=r"delete .*\.lease"), locked(tmp_path):
        pass
    later = time.time() + 61
    monkeypatch.setattr("time.time", lambda: later)
    with locked(tmp_path):
        assert (tmp_path / ".lease").read_bytes() != left[tmp_path / ".lease"]


def test_a_compiler_that_runs_out_of_memory_gives_the_refusal(table, monkeypatch):
    def exhausted(*_, **__):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in space hbm.")

    monkeypatch.setattr(jax.stages.Lowered, "compile", exhausted)
    with pytest.raises(ocljax.InputError, match=r"needs more memory.*Lower batch_size"):
        ocljax.run(config_for(table), {"model.hidden": [13, 5]})


def test_stray_files_are_passed_over_and_kept(table, tmp_path):
    config = in_small_chunks(table)
    interrupt(config, tmp_path, 3)
    (own,) = (path for path in (tmp_path / "checkpoints").iterdir())
    for stray in (own.parent / ".DS_Store", own.parent / "7", own / "Thumbs.db", own / "9"):
        stray.write_text("")
    reported = []
    resumed = ocljax.run(config, out=tmp_path, callback=reported.append)
    assert outcome(resumed) == outcome(ocljax.run(config))
    assert reported[0].phase == "stream"
    assert sorted(path.name for path in own.parent.iterdir()) == [".DS_Store", "7"]


@pytest.mark.parametrize("damaged", ["", "{", '{"format": 1}'])
def test_a_damaged_marker_is_made_again_from_the_folder(table, tmp_path, damaged):
    config, marker = in_small_chunks(table), tmp_path / "ocljax.json"
    interrupt(config, tmp_path, 3)
    for _ in ("stopped", "finished"):
        marker.write_text(damaged)
        with pytest.raises(ocljax.InputError, match="holds none of this run's"):
            ocljax.run(config, {"seed": 1}, out=tmp_path)
        result = ocljax.run(config, out=tmp_path)
        assert json.loads(marker.read_text())["runs"] == [result.id]


def test_a_deep_model_resumes_from_orbax(table, tmp_path):
    config = in_small_chunks(table) | {"model": {"name": "mlp", "hidden": [800, 800]}}
    config["initial"] |= {"epochs": 0}
    interrupt(config, tmp_path, 3)
    (manifest,) = tmp_path.glob("checkpoints/*/*/manifest.json")
    assert json.loads(manifest.read_text())["format"] == 3
    assert_same(ocljax.run(config, out=tmp_path), ocljax.run(config))


def test_a_bucket_holds_checkpoints_and_results(table, monkeypatch):
    class Bucket(MemoryFileSystem):
        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("gs://"))

        def listdir(self, path, **options):
            return self.ls(path, **options)

    monkeypatch.setenv("EPATH_USE_TF", "0")
    monkeypatch.setattr(fsspec, "filesystem", lambda name, **_: Bucket())
    config, out = in_small_chunks(table), "gs://bucket/run"
    interrupt(config, out, 8)
    with locked(as_path(out)), pytest.raises(ocljax.InputError, match="Another job"):
        ocljax.run(config, out=out)
    reported = []
    assert outcome(ocljax.run(config, out=out, callback=reported.append)) == outcome(
        ocljax.run(config)
    )
    assert reported[0].phase == "stream"
    assert json.loads(Bucket().cat("/bucket/run/result.json"))["status"] == "ok"


@pytest.mark.slow
@pytest.mark.parametrize("config", ["bike-pds", "bike-realtime"])
def test_ten_kills_change_no_bit(config, tmp_path):
    # Heavy enough that each life gets through only a part of the stream.
    work = (
        ["method=MIR-PL-2-6", "model.hidden=[512,512]"]
        if config == "bike-pds"
        else ["method=gss", "protocol.complexity=1", "model.hidden=[1024,1024]"]
    )
    command = [
        "run",
        config,
        *work,
        "compute.checkpoint_seconds=0",
        "compute.chunk_steps=10",
        "--json",
    ]
    expected, moments = json.loads(finish(launch(*command))), random.Random(0)

    def checkpoints():
        return set(tmp_path.glob("checkpoints/*/*/manifest.json"))

    for _ in range(10):
        before, process = checkpoints(), launch(*command, "--out", tmp_path)
        while checkpoints() <= before and process.poll() is None:
            time.sleep(0.02)
        time.sleep(moments.uniform(0, 0.5))
        process.kill()
        assert process.wait() == -signal.SIGKILL, process.communicate()
    assert outcome(json.loads(finish(launch(*command, "--out", tmp_path)))) == outcome(expected)
