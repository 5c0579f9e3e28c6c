"""The class-incremental scenario: its split, and its matrix against a plain NumPy loop."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from tiny import cli, outcome, write_config

import ocljax
from ocljax.config.schema import validate
from ocljax.data.request import TaskRequest
from ocljax.data.sources.indexed import Choosing, Examples, from_examples
from ocljax.data.split.arranging import Cutting
from ocljax.runner import run_spec

SCENARIO = {"scenario": "class-incremental", "tasks": 3}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    rng, y = np.random.default_rng(0), np.arange(276) % 6
    frame = pd.DataFrame(2 * np.eye(6)[y] + rng.normal(size=(276, 6)), columns=[*"uvwxyz"])
    path = tmp_path_factory.mktemp("tasks") / "t.csv"
    frame.assign(kind=np.array([*"abcdef"])[y]).to_csv(path, index=False)
    return {
        "data": {"path": str(path), "target": "kind", **SCENARIO},
        "model": "linear",
        "optimizer": {"name": "sgd", "lr": 0.5, "momentum": 0},
        "batch_size": 8,
    }


def from_zero(outputs):
    def init(key, x):
        return ocljax.Weights(jnp.zeros((x.shape[1], outputs)), ())

    return ocljax.Model(init, lambda weights, x, mask, key: (x @ weights.params, ()))


def test_the_matrix_and_its_metrics_are_those_of_a_plain_loop(config):
    result = ocljax.run(config, {"model": from_zero, "method": "nbo", "save": "predictions"})
    data = run_spec(config).data.dataset
    x, y, stream = data.x[np.arange(276)], data.y.astype(int), np.concatenate(data.split.train)
    w, matrix = np.zeros((6, 6)), []
    for batch, first in enumerate(range(0, len(stream), 8), 1):
        ids = stream[first : first + 8]
        w -= 0.5 * x[ids].T @ (softmax(x[ids] @ w, 1) - np.eye(6)[y[ids]]) / len(ids)
        if batch in (9, 18, 28):  # The last that hold no row of the next task: 74 rows each.
            matrix.append([np.mean((x[t] @ w).argmax(1) == y[t]) for t in data.split.heldout[1:]])
    np.testing.assert_allclose(result.curves["matrix"], m := np.array(matrix))
    expected = {
        "final_accuracy": m[2].mean(),
        "forgetting": (m[:2, 0].max() - m[2, 0] + m[:2, 1].max() - m[2, 1]) / 2,
        "anytime_accuracy": (m[0, 0] + m[1, :2].mean() + m[2].mean()) / 3,
        "worst_case_accuracy": (m[:, 0].min() + m[1:, 1].min() + m[2, 2]) / 3,
    }
    assert {name: result.metrics[name] for name in expected} == pytest.approx(expected)
    classes = result.predictions.groupby("period").target.unique().map(sorted).tolist()
    assert classes == list(map(sorted, result.data["tasks"]))
    assert "matrix" not in result.to_frame()


def tasks_of(config, **changes):
    data = run_spec(config, {f"data.{key}": v for key, v in changes.items()}).data.dataset
    for task, train, test in zip(
        data.split.tasks, data.split.train[1:], data.split.heldout[1:], strict=True
    ):
        assert set(data.y[train]) == set(data.y[test]) == set(map(data.classes.index, task))
    used = np.concatenate([*data.split.train, *data.split.heldout])
    assert sorted(used) == list(range(len(data.y)))
    return ["".join(task) for task in data.split.tasks]


def test_classes_go_by_the_seed_or_as_listed(config):
    assert tasks_of(config) == tasks_of(config) != tasks_of(config, seed=1)
    assert tasks_of(config, classes=[*"fabcde"], tasks=4) == ["fa", "bc", "d", "e"]
    names = ["212+", "0-31", "110-211", "32-109"]
    bike = {"data": {"source": "bike", **SCENARIO}}
    assert tasks_of(bike, classes=names, tasks=4) == names


def test_a_seed_draws_its_class_order_and_data_seeds_are_repeats(config, tmp_path):
    grid = {"method.name": ["nbo", "er"], "seed": [0, 1, 2]}
    runs = ocljax.sweep(config | {"grid": grid}, out=tmp_path).runs
    orders = [str(run.data["tasks"]) for run in runs]
    assert orders[:3] == orders[3:]
    assert len(set(orders)) == 3
    best, other = ocljax.leaderboard(runs)
    found = ocljax.paired_difference(best, other)
    finals = np.reshape([run.metrics["final_accuracy"] for run in runs], (2, 3))
    assert (found.metric, found.pairs) == ("final_accuracy", 3)
    assert found.mean == pytest.approx(np.mean(finals[1] - finals[0]))
    fresh = ocljax.sweep(tmp_path / "best-per-method.yaml", {"grid.seed": [1]}).runs
    assert {run.id for run in fresh} == {runs[1].id, runs[4].id}

    repeats = ocljax.sweep(config | {"grid": {"data.seed": [0, 1, 2]}}).runs
    assert [len(standing.runs) for standing in ocljax.leaderboard(repeats)] == [3]
    listed = config | {"seed": 1, "data": config["data"] | {"classes": [*"abcdef"]}}
    assert validate(listed).data["seed"] == 0


def test_a_domain_incremental_matrix_is_that_of_a_plain_loop():
    rng, rows = np.random.default_rng(0), np.arange(320)
    y, site = rows % 2, rows // 2 % 4
    angle = site + np.pi * y
    x = np.c_[np.cos(angle), np.sin(angle)] + 0.5 * rng.normal(size=(320, 2))
    frame = pd.DataFrame(x, columns=[*"uv"]).assign(y=y, site=np.array([*"pqrs"])[site])
    data = {"source": frame, "target": "y", "scenario": "domain-incremental", "group": "site"}
    config = {
        "data": data | {"groups": [*"spq"]},
        "model": from_zero,
        "method": "nbo",
        "optimizer": {"name": "sgd", "lr": 0.5, "momentum": 0},
        "batch_size": 8,
    }
    result, data = ocljax.run(config), run_spec(config).data.dataset
    assert result.data["tasks"] == [["s"], ["p"], ["q"]]
    x, y, w, matrix = data.x[np.arange(240)], data.y.astype(int), np.zeros((2, 2)), []
    for name, train, test in zip("spq", data.split.train[1:], data.split.heldout[1:], strict=True):
        assert sorted(data.input_rows[[*train, *test]]) == list(frame.index[frame.site == name])
        assert np.bincount(y[test]).tolist() == [8, 8]
        for ids in train.reshape(-1, 8):
            w -= 0.5 * x[ids].T @ (softmax(x[ids] @ w, 1) - np.eye(2)[y[ids]]) / 8
        matrix.append([np.mean((x[t] @ w).argmax(1) == y[t]) for t in data.split.heldout[1:]])
    np.testing.assert_allclose(result.curves["matrix"], matrix)
    assert result.metrics["final_accuracy"] == pytest.approx(np.mean(matrix[-1]))
    assert result.metrics["forgetting"] > 0.1


def test_pixels_share_a_scale_that_test_rows_do_not_set():
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, 201, (60, 64)) * (np.arange(64) > 5)
    frame = pd.DataFrame(pixels, columns=[f"p{i:02}" for i in range(64)]).assign(y=[*"abc"] * 20)
    config = {"data": {"source": frame, "target": "y", **SCENARIO}}
    test = run_spec(config).data.dataset.split.heldout[1][0]
    frame.iloc[test, 0] = pixels[test, 0] = 255
    np.testing.assert_allclose(run_spec(config).data.dataset.x[np.arange(60)], pixels / 200, 1e-6)
    assert run_spec(config, {"data.scale": "each"}).data.dataset.x[np.arange(60)].min() < -1

    images = pixels.astype(np.uint8).reshape(60, 8, 8, 1)
    examples = Examples("made up", images.__getitem__, np.arange(60) % 3, (*"abc",), {})
    flat = from_examples(TaskRequest(False), examples, Choosing(flatten=True), Cutting())
    np.testing.assert_allclose(flat.x, pixels / 255, 1e-6)


def test_the_protocol_is_the_literatures_unless_it_is_given(config):
    def protocol(**more):
        found = validate(validate(config | more).to_dict()).protocol
        return found.name, found["complexity"], found["eviction"]

    assert protocol(method="mir") == ("realtime", 1, "reservoir")
    assert protocol(method="gss") == ("realtime", 1, None)
    assert protocol(protocol={"eviction": "fifo", "complexity": 2}) == ("realtime", 2, "fifo")


def test_a_sweep_ranks_by_final_accuracy_and_draws_the_matrix(config, tmp_path):
    grid = {"method.name": ["nbo", "er"], "seed": [0, 1]}
    path = write_config(tmp_path / "c.yaml", config | {"grid": grid})
    status, text, _ = cli("sweep", path, "--out", tmp_path / "out")
    assert status == 0
    assert "ER ranks first, with a final accuracy" in text
    assert (tmp_path / "out/figures/realtime-matrix-2.png").exists()
    best = ocljax.run(tmp_path / "out/best.yaml", {"compute.chunk_steps": 1})
    stored = ocljax.load_result(tmp_path / "out").runs[2]
    assert (best.id, outcome(best)) == (stored.id, outcome(stored))


@pytest.mark.parametrize(
    ("overrides", "mend"),
    [
        ("protocol=pds", "protocol.name=realtime"),
        ("protocol.warmup=20", "without protocol.warmup"),
        ("data.tasks=7", "only 6 classes"),
        ("data.holdout=0", "Raise data.holdout"),
        ("data.target=u", "needs classes"),
        ("data.scenario=null", "needs data.scenario"),
        ("data.scenario=domain-incremental", "data.group"),
        ("search=halving", "rewards forgetting"),
        ("method=iid-offline", "such as er"),
    ],
)
def test_refusals_name_the_mend(config, tmp_path, overrides, mend):
    status, _, error = cli("sweep", write_config(tmp_path / "c.yaml", config), overrides)
    assert status == 2
    assert mend in error


@pytest.mark.slow
def test_split_mnist_gives_the_scores_of_a_hand_written_loop(real_data):
    expected = {"NBO": 0.190, "ER": 0.745, "DER++": 0.781, "MIR": 0.804, "ER-ACE": 0.787}
    table = {"source": "table", "path": real_data / "mnist_5k.parquet", "target": "digit"}
    changes = {f"data.{key}": value for key, value in table.items()} | {"grid.seed": [*range(10)]}
    board = ocljax.leaderboard(ocljax.sweep("split-mnist", changes).runs)
    final = {standing.name: standing.metrics["final_accuracy"].mean for standing in board}
    assert final == pytest.approx(expected, abs=0.03)
    # That loop had three seeds, which fix its forgetting only to about 5 points, but not its order.
    board.sort(key=lambda standing: -standing.metrics["forgetting"].mean)
    assert [standing.name for standing in board] == list(expected)
