"""Successive halving, and stopping one run from a callback."""

import json
import math
import os
import signal
import time

import numpy as np
import pytest
from tiny import assert_close, cli, config_for, outcome, write_config, write_table

import ocljax
from ocljax.runner import snapshots

RATES = [0, 0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 1e30]
SEARCH = {"name": "halving", "first": 0.2}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("search") / "t.csv")


def grid_for(table, protocol="pds"):
    """Eleven periods after the first, or 25 batches."""
    config = config_for(table, protocol, "regression") | {"metric": "mae"}
    config["data"] |= {"period": 20, "regression_set": None}
    config["protocol"] |= {"warmup": 40} if protocol == "realtime" else {}
    return config | {"grid": {"optimizer.lr": RATES, "seed": [0, 1]}, "search": SEARCH}


def stops(sweep):
    return [run.stopped_at for run in sweep.runs]


def test_each_decision_keeps_the_half_with_the_best_recent_scores(table):
    searched, whole = ocljax.sweep(grid_for(table)), ocljax.sweep(grid_for(table), {"search": None})
    curves = [run.curves["online"] or [math.inf] * 11 for run in whole.runs]
    errors, alive = np.array(curves).reshape(8, 2, 11).mean(1), list(range(8))
    expected = [None] * 8
    for learned in (2, 4, 9):
        recent = errors[:, (learned + 1) // 2 : learned + 1].mean(1)
        alive.sort(key=recent.__getitem__)
        while len(alive) > 8 / 2 ** (1 + (2, 4, 9).index(learned)):
            expected[alive.pop()] = learned / 11
    assert stops(searched)[:14:2] == stops(searched)[1:14:2] == expected[:7]
    assert [run.status for run in searched.runs[14:]] == ["diverged"] * 2


@pytest.mark.parametrize(
    ("protocol", "mapping"), [("pds", "auto"), ("realtime", "auto"), ("realtime", "vmap")]
)
def test_survivors_end_as_they_would_alone_and_lead_the_board(table, protocol, mapping):
    config = grid_for(table, protocol) | {"compute": {"map": mapping}}
    searched, whole = ocljax.sweep(config), ocljax.sweep(config, {"search": None})
    assert sum(run.status == "ok" for run in searched.runs) == 2
    for run, alone in zip(searched.runs, whole.runs, strict=True):
        if run.status == "ok":
            assert_close(run, alone)
            assert mapping != "auto" or outcome(run) == outcome(alone)
        elif run.status == "stopped" and alone.status == "ok":
            assert 0 < run.counts["updates"] < alone.counts["updates"]
            assert set(run.metrics.values()) == {None}
            seen = [score for score in run.curves["online"] if score is not None]
            assert 0 < len(seen) < len(alone.curves["online"])
            assert seen == pytest.approx(alone.curves["online"][: len(seen)], rel=1e-3)
    board = ocljax.leaderboard(searched.runs)
    lasted = [standing.stopped_at for standing in board[1:-1]]
    assert (board[0].runs[0].status, board[-1].diverged) == ("ok", 2)
    assert lasted == sorted(lasted, reverse=True)


def test_with_select_on_no_decision_sees_the_rest_of_the_stream(table, tmp_path):
    def upheaval(rows):
        for row in rows[140:]:
            row["amount"] = 100 - row["amount"]

    changed = write_table(tmp_path / "t.csv", upheaval)
    before, after = (ocljax.sweep(grid_for(file), {"select_on": 0.55}) for file in (table, changed))
    assert [run.search for run in before.runs] == [run.search for run in after.runs]
    assert max(filter(None, stops(before))) < 0.55


@pytest.mark.parametrize("earlier", [{}, {"search": None}], ids=["halved", "whole"])
def test_with_select_on_an_earlier_sweep_of_the_folder_has_no_say(tmp_path, earlier):
    def upheaval(rows):
        for row in rows[100:]:
            row["amount"] = 100 - row["amount"]

    config, blind = grid_for(write_table(tmp_path / "t.csv", upheaval)), {"select_on": 0.4}
    before, fresh = ocljax.sweep(config, earlier, out=tmp_path / "o"), ocljax.sweep(config, blind)
    for _ in range(2):
        again = ocljax.sweep(config, blind, out=tmp_path / "o")
        assert (stops(again), [*map(outcome, again.runs)]) == (
            stops(fresh),
            [*map(outcome, fresh.runs)],
        )
    for run in (run for run in before.runs if run.status == "ok"):
        assert outcome(json.loads((tmp_path / f"o/runs/{run.id}.json").read_text())) == outcome(run)


@pytest.mark.parametrize("after", [3, 40, 55])
def test_a_killed_search_makes_the_same_decisions(table, tmp_path, after):
    config, seen, rest = grid_for(table), [], []

    def kill(progress):
        seen.extend([progress] * (progress.phase == "stream"))
        if len(seen) == after and progress.phase == "stream":
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.2)

    with pytest.raises(KeyboardInterrupt):
        ocljax.sweep(config, out=tmp_path, callback=kill)
    resumed, whole = ocljax.sweep(config, out=tmp_path, callback=rest.append), ocljax.sweep(config)
    assert [*map(outcome, resumed.runs)] == [*map(outcome, whole.runs)]
    assert stops(resumed) == stops(whole)
    periods = [(p.id, p.done) for p in (*seen, *rest) if p.phase == "stream"]
    assert len(periods) == len(set(periods))
    assert not (tmp_path / "checkpoints").exists()


def test_a_folder_reuses_stopped_runs_only_while_they_lose(table, tmp_path):
    config, reported = grid_for(table), []
    first = ocljax.sweep(config, out=tmp_path)
    assert ocljax.load_result(tmp_path) == first
    assert ocljax.sweep(config, out=tmp_path, callback=reported.append).runs == first.runs
    assert reported == []
    for change in ({"search.keep": 0.75}, {"search": None}):
        again = ocljax.sweep(config, change, out=tmp_path)
        assert sum(r.status == "stopped" for r in again.runs) < 12
    whole = ocljax.sweep(config, {"search": None})
    assert [*map(outcome, again.runs)] == [*map(outcome, whole.runs)]


def test_states_that_do_not_fit_in_memory_wait_on_disk(table, tmp_path, monkeypatch):
    expected = ocljax.sweep(grid_for(table))
    monkeypatch.setattr(snapshots, "_PAUSED_BYTES", 0)
    monkeypatch.setenv("OCLJAX_CACHE_DIR", str(tmp_path))
    assert [*map(outcome, ocljax.sweep(grid_for(table)).runs)] == [*map(outcome, expected.runs)]
    assert list((tmp_path / "paused").rglob("*.safetensors")) == []


def test_the_command_and_the_report_say_who_was_stopped(table, tmp_path):
    config = grid_for(table) | {"runs": [{}, {"method": "fbo", "optimizer.lr": 0}]}
    status, out, _ = cli(
        "sweep", write_config(tmp_path / "c.yaml", config), "--out", tmp_path / "o"
    )
    assert status == 0
    for text in (out, (tmp_path / "o/report.html").read_text()):
        assert "(stopped at 18%)" in text
        assert "6 of 9 settings were stopped early" in text
    runs = json.loads((tmp_path / "o/result.json").read_text())["runs"]
    assert {run["status"] for run in runs if run["name"] == "FBO"} == {"ok"}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("search.keep=1", "search.keep is 1, but it should be less than 1"),
        ("search.keep=-0.5", "greater than 0"),
        ("search.first=2", "search.first"),
        ("search.kept=0.5", "Did you mean 'search.keep'"),
        ("search=hyperband", "Unknown search"),
        ("data.period=80", "too short to halve"),
        ("select_on=0.1", "select_on leaves 1"),
    ],
)
def test_a_search_that_cannot_be_made_is_refused(table, tmp_path, change, reason):
    config = write_config(tmp_path / "c.yaml", grid_for(table) | {"search": "halving"})
    status, _, err = cli("sweep", config, change)
    assert status == 2
    assert reason in err


@pytest.mark.parametrize("mapping", ["auto", "vmap"])
def test_a_callback_stops_one_run_and_the_others_go_on(table, mapping):
    config = grid_for(table) | {"search": None, "grid": {"seed": [0, 1, 2]}}
    whole = ocljax.sweep(config, {"compute.map": mapping})

    def stop(progress):
        if progress.id == whole.runs[0].id and progress.done >= 3:
            raise ocljax.StopRun

    first, *others = ocljax.sweep(config, {"compute.map": mapping}, callback=stop).runs
    assert (first.status, first.stopped_at, first.counts["batches"]) == ("stopped", 3 / 11, 3)
    assert first.counts["updates"] < whole.runs[0].counts["updates"] / 3
    assert [*map(outcome, others)] == [*map(outcome, whole.runs[1:])]
