import csv
import json

import jax
import pytest
import yaml
from tiny import assert_close, assert_same, cli, config_for, write_config, write_table

import ocljax
from ocljax.results.tables import to_csv
from ocljax.runner import data, programs
from ocljax.runner.estimates import dry_run

GRID = {"optimizer.lr": [0.01, 0.05, 1e30], "seed": [0, 1]}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("sweep") / "t.csv")


@pytest.mark.parametrize(
    ("protocol", "mapping"),
    [("pds", "auto"), ("pds", "vmap"), ("realtime", "vmap"), ("realtime", "map")],
)
@pytest.mark.accelerator
def test_each_member_matches_its_run_alone_and_divergence_is_contained(table, protocol, mapping):
    trip_counts = {"protocol.alpha": [0.25, 1]} | (
        {"method.epochs": [1, 2]} if protocol == "pds" else {}
    )
    config = config_for(table, protocol, "regression") | {"grid": GRID | trip_counts}
    result = ocljax.sweep(config, {"compute.map": mapping})
    assert result.programs == 1
    for member in result.runs:
        assert (member.status == "diverged") == (member.config["optimizer"]["lr"] == 1e30)
        is_mapped = mapping != "auto" or jax.default_backend() != "cpu"
        assert (member.seconds["shared_by"] > 1) == bool(member.counts["flops"]) == is_mapped
        if member.status == "ok":
            alone = ocljax.run(member.config, {"compute.map": "auto"})
            (assert_close if is_mapped else assert_same)(member, alone)


def test_nothing_is_done_twice(table, monkeypatch):
    calls = []

    def counted(owner, name, describe):
        original = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *a, **k: calls.append(describe(*a)) or original(*a, **k)
        )

    counted(data, "assemble", lambda *_: "data")
    counted(programs.Programs, "init", lambda _, model, seeds: f"initial {seeds[0]}")
    counted(programs, "jit_over_runs", lambda function, *_: function.__name__)
    grid = GRID | {"method.name": ["l2reg", "nbo"], "method.lbd": [0.1, 1], "model.hidden": [[7]]}
    assert len(ocljax.sweep(config_for(table) | {"grid": grid}).runs) == 18
    once = ("data", "initial 0", "initial 1", "init", "predict")
    assert [calls.count(call) for call in once] == [1] * 5
    assert calls.count("advance") == 3  # For the initial model, and for each method.


def test_a_folder_holds_the_results_and_an_extended_grid_runs_only_what_is_new(table, tmp_path):
    config, finished = config_for(table) | {"grid": GRID}, []
    first = ocljax.sweep(config, out=tmp_path)
    second = ocljax.sweep(config, {"grid.seed": [0, 1, 2]}, out=tmp_path, callback=finished.append)
    new = {run.id for run in second.runs if run.config["seed"] == 2}
    assert {progress.id for progress in finished if progress.phase == "done"} == new
    assert [run for run in second.runs if run.id not in new] == first.runs
    assert ocljax.load_result(tmp_path) == second

    rows = list(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))
    assert [row["id"] for row in rows] == second.to_frame()["id"].tolist()
    means = {
        rate: sum(
            float(row["avg_online"] or 0) for row in rows if float(row["optimizer.lr"]) == rate
        )
        / 3
        for rate in GRID["optimizer.lr"]
    }
    assert ocljax.leaderboard(second.runs)[0].metrics["avg_online"].mean == pytest.approx(
        max(means.values())
    )
    assert yaml.safe_load((tmp_path / "best.yaml").read_text())["optimizer"]["lr"] == max(
        means, key=means.get
    )
    assert ocljax.run(tmp_path / "best.yaml").id in {run.id for run in second.runs}
    with pytest.raises(ocljax.InputError, match=r"differs in data\.holdout"):
        ocljax.sweep(config, {"data.holdout": 0.4}, out=tmp_path)


def test_a_folder_holds_every_sweep_on_its_data(table, tmp_path):
    path, out = write_config(tmp_path / "c.yaml", config_for(table)), tmp_path / "out"
    (out / "figures").mkdir(parents=True)
    for name in ("pds-heat-map-2.png", "pds-online-for-my-talk.png"):
        (out / "figures" / name).touch()
    first = ocljax.sweep(path, {"grid": GRID}, out=out)
    status, text, _ = cli("sweep", path, "method=fbo", "--out", out)
    assert status == 0
    assert "The folder holds 6 more" in text
    frozen, *earlier = ocljax.load_result(out).runs
    assert (frozen.name, earlier) == ("FBO", first.runs)
    assert len((out / "results.csv").read_text().splitlines()) == 1 + 7
    assert "7 runs of 4 settings" in (out / "report.html").read_text()
    assert not (out / "figures/pds-heat-map-2.png").exists()
    assert (out / "figures/pds-online-for-my-talk.png").exists()

    fresh = ocljax.sweep(out / "best-per-method.yaml")
    tuned = ocljax.leaderboard(first.runs)[0]
    assert {(run.name, run.config["seed"]) for run in fresh.runs} == {
        (name, seed) for name in ("FBO", tuned.name) for seed in range(2, 7)
    }
    assert tuned.runs[0].config | {"seed": 2} in [run.config for run in fresh.runs]


def test_selection_can_use_the_first_part_alone(table):
    run = ocljax.run(config_for(table)).to_dict()

    def with_curve(rate, curve):
        config = run["config"] | {"optimizer": {"lr": rate}}
        scores = {"metrics": {"avg_online": sum(curve) / 4}, "curves": {"online": curve}}
        return ocljax.Result(**run | scores | {"config": config})

    runs = [with_curve(1, [0.9, 0.5, 0.4, 0.3]), with_curve(2, [0.6, 0.9, 0.9, 0.9])]
    assert ocljax.leaderboard(runs)[0].label == "ER-FIFO-2 optimizer.lr=2"
    best = ocljax.leaderboard(runs, select_on=0.25)[0]
    assert best.settings == {"optimizer.lr": 1}
    assert best.metrics["online_rest"].mean == pytest.approx(0.4)


def test_a_dry_run_foretells_the_updates_without_compiling(table, tmp_path, monkeypatch):
    runs = [{"method": name} for name in ("ER-FIFO-2", "ER-FIFO-RW-PL-1-3", "iid-offline")]
    runs.append({"protocol": {"name": "realtime"}, "method": {"name": "er", "steps": "5/2"}})
    config = config_for(table) | {"runs": runs}
    made = [run.counts["updates"] for run in ocljax.sweep(config).runs]
    monkeypatch.delattr(programs.Programs, "_call")
    planned = dry_run(config)
    assert [run["updates"] for run in planned["runs"]] == made
    assert min(run["flops"] for run in planned["runs"]) > 0
    assert (
        "4 runs, 4 programs"
        in cli("sweep", write_config(tmp_path / "c.yaml", config), "--dry-run")[1]
    )


def test_a_grid_that_does_not_fit_is_split(table):
    config = config_for(table) | {"grid": {"seed": list(range(12))}, "compute": {"map": "vmap"}}
    roomy, tight = (dry_run(config, {"compute.memory_gb": gb})["programs"][0] for gb in (1, 6e-5))
    assert roomy["at_once"] == 12
    assert 1 <= tight["at_once"] < 12


def test_the_command_prints_a_leaderboard_and_writes_a_report(table, tmp_path):
    config = write_config(tmp_path / "c.yaml", config_for(table) | {"grid": GRID})
    status, out, _ = cli("sweep", config, "--out", tmp_path / "out")
    assert status == 0
    assert "(2 of 2 diverged)" in out
    assert (tmp_path / "out/report.html").exists()
    document = json.loads(cli("sweep", config, "--out", tmp_path / "out", "--json")[1])
    assert (document["format"], len(document["runs"])) == (1, 6)


def test_text_that_looks_like_a_formula_stays_text():
    assert to_csv([{"=a": "=1+1", "b": "-3"}, {"b": -2.5}]) == "'=a,b\n'=1+1,-3\n,-2.5\n"


def test_runs_are_ranked_only_against_those_of_their_own_data_and_metric(table, tmp_path):
    runs = [{"metric": "mae"}, {"metric": "pearson"}, {"metric": "mae", "data.period": 80}]
    config = config_for(table, task="regression") | {"runs": runs}
    result = ocljax.sweep(config, {"grid": {"optimizer.lr": [0, 0.01]}}, out=tmp_path)
    ranked = [standing.runs[0] for standing in ocljax.leaderboard(result.runs)]
    for number, (name, best) in enumerate([("best", min), ("best-2", max), ("best-3", min)]):
        own = result.runs[2 * number : 2 * number + 2]
        winner = best(own, key=lambda run: run.metrics["avg_online"])
        assert ranked[2 * number] == winner
        assert yaml.safe_load((tmp_path / f"{name}.yaml").read_text()) == winner.config
    ocljax.sweep(config, {"grid": {"optimizer.lr": [0]}, "runs": runs[:1]}, out=tmp_path)
    assert len(ocljax.load_result(tmp_path).runs) == 6
    assert yaml.safe_load((tmp_path / "best-3.yaml").read_text()) == winner.config
