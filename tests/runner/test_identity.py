"""A run's id follows from what it computes, so a stored result is never a stale one."""

import dataclasses
import functools
import importlib
import json
import logging
import shutil
import subprocess
import sys
import threading
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import safetensors.numpy
from test_resume import STORED, in_small_chunks
from tiny import config_for, outcome, write_table

import ocljax
from ocljax.results.leaderboard import comparable
from ocljax.runner import features, initial_models, run_spec, sweep
from ocljax.runner.initial_models import InitialModels
from ocljax.storage import program_cache

CELL = """
import jax.numpy as jnp
import ocljax

def own():
    def update(learner, state, extra, batches, key):
        penalty = lambda params: {strength} * (params["Dense_0"]["kernel"] ** 2).sum()
        state, loss = learner.step(state, batches["new"], key, penalty=penalty)
        return state, extra, {{"loss": loss}}

    return ocljax.Method(update=update)
"""


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return config_for(
        write_table(tmp_path_factory.mktemp("ids") / "t.csv"), "realtime", "regression"
    ) | {
        "protocol": {"name": "realtime", "warmup": 40, "complexity": 1},
        "optimizer": {"name": "sgd", "lr": 0.01},
    }


def in_a_notebook(strength, **names):
    names["__name__"] = "__main__"
    exec(CELL.format(strength=strength), names)
    return names


def id_of(config, **changes):
    return run_spec(config | changes).id


def test_an_edited_function_is_another_run_and_an_unchanged_one_is_reused(config, tmp_path, caplog):
    first = ocljax.run(config | {"method": in_a_notebook(0.0)["own"]}, out=tmp_path)
    with pytest.raises(ocljax.InputError, match="differs in code"):
        ocljax.run(config | {"method": in_a_notebook(0.5)["own"]}, out=tmp_path)
    logging.getLogger("ocljax").addHandler(caplog.handler)
    assert ocljax.run(config | {"method": in_a_notebook(" 0.0")["own"]}, out=tmp_path) == first
    logging.getLogger("ocljax").removeHandler(caplog.handler)
    assert "Reusing 1 of 1 results" in caplog.text


def test_a_changed_global_counts_without_a_folder(config):
    names = in_a_notebook("STRENGTH", STRENGTH=0.0)
    before = ocljax.run(config | {"method": names["own"]})
    names["STRENGTH"] = 0.5
    after = ocljax.run(config | {"method": names["own"]})
    assert before.id != after.id
    assert outcome(before) != outcome(after)


def test_one_number_of_a_large_constant_counts(config):
    table = np.zeros(5000, np.float32)
    method = in_a_notebook(
        "jnp.asarray(TABLE)[state.params['Dense_0']['bias'].argmax()]", TABLE=table
    )["own"]
    before = id_of(config, method=method)
    table[2500] = 1
    assert id_of(config, method=method) != before


def test_a_changed_helper_module_counts(config, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "rule.py").write_text(
        "import penalties\n" + CELL.format(strength="penalties.size()")
    )
    (tmp_path / "penalties.py").write_text("def size(): return 0.1")
    before = id_of(config, method=f"{tmp_path}/rule.py:own")
    (tmp_path / "penalties.py").write_text("def size(): return 0.25")
    importlib.reload(importlib.import_module("penalties"))
    assert id_of(config, method=f"{tmp_path}/rule.py:own") != before


def test_closures_and_partials_in_a_grid_are_runs_of_their_own(config):
    def closure(strength):
        return lambda: ocljax.l2reg(lbd=strength)

    partials = [functools.partial(ocljax.l2reg, lbd=strength) for strength in (0.0, 0.1, 1.0)]
    grid = {"method": [*map(closure, (0.0, 0.1, 1.0))], "seed": [0, 1]}
    result = ocljax.sweep(config | {"grid": grid})
    assert len({run.metrics["avg_online"] for run in result.runs}) == 6
    board = ocljax.leaderboard(result.runs)
    assert [len(standing.runs) for standing in board] == [2, 2, 2]
    assert len({standing.label for standing in board}) == 3
    assert len(sweep.sweep_specs(config | {"grid": {"method": partials}}, None)[0]) == 3


@pytest.mark.parametrize("part", ["model", "loss", "optimizer", "metric"])
def test_every_part_that_can_be_a_function_is_known_by_content(config, part):
    import optax

    def made(value):
        return {
            "model": lambda outputs: ocljax.mlp(outputs, (value,)),
            "loss": lambda outputs, y: abs(outputs - y) ** value,
            "optimizer": {"name": lambda lr: optax.sgd(lr, 1 / value), "lr": 0.01},
            "metric": lambda actual, predicted: np.mean(abs(actual - predicted) ** value),
        }[part]

    ids = [id_of(config, **{part: made(value)}) for value in (2, 2, 3)]
    assert ids[0] == ids[1] != ids[2]


def test_local_weights_count_by_their_bytes(tmp_path):
    from test_deep_runs import images

    config = {
        "data": images,
        "model": {"name": "slim-resnet18", "weights": str(tmp_path), "freeze": True},
    }
    ids = []
    for value in (0, 0, 1):
        safetensors.numpy.save_file({"w": np.full(3, value)}, tmp_path / "model.safetensors")
        ids.append(id_of(config))
    assert ids[0] == ids[1] != ids[2]


def test_a_folder_still_opens_when_an_upgrade_changes_the_trace(config, tmp_path, monkeypatch):
    first = ocljax.run(config | {"method": in_a_notebook(0.0)["own"]}, out=tmp_path)
    monkeypatch.setattr(sweep, "tracer", lambda: "a later version")
    upgraded = config | {"method": in_a_notebook("(jnp.ones(()) * 0)")["own"]}
    assert id_of(upgraded) != first.id
    for _ in range(2):
        assert ocljax.run(upgraded, out=tmp_path) == first
    assert json.loads((tmp_path / "ocljax.json").read_text())["runs"] == [first.id]
    with pytest.raises(ocljax.InputError, match="holds another run"):
        ocljax.run(config | {"method": in_a_notebook(0.5)["own"]}, out=tmp_path)


def test_metrics_that_agree_on_most_rows_are_runs_and_boards_of_their_own(config):
    def capped(most):
        return lambda actual, predicted: np.mean(abs(actual - predicted)) + (len(actual) < most)

    runs = ocljax.sweep(config | {"grid": {"metric": [capped(5), capped(50)]}}).runs
    assert len({run.id for run in runs}) == len(comparable(runs)) == 2


ESTIMATOR = """
import numpy as np
{top}

class Constant:
    def fit(self, x, y):
        return self

    def predict(self, x):
        {inner}
        return np.full(len(x), level())
"""


@pytest.mark.parametrize(
    ("top", "inner"),
    [
        ("from levels import level", ""),
        ("import levels", "level = levels.level"),
        ("", "from levels import level"),
    ],
)
def test_an_estimators_helper_module_counts(config, tmp_path, monkeypatch, top, inner):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "constant.py").write_text(ESTIMATOR.format(top=top, inner=inner))
    changes = {"method": {"name": "retrain", "estimator": "constant:Constant"}, "protocol": "pds"}
    ids = []
    for value in (1, 1, 2):
        (tmp_path / "levels.py").write_text(f"SIZE = {value}\ndef level(): return SIZE")
        for name in ("constant", "levels"):
            sys.modules.pop(name, None)
        ids.append(ocljax.run(config | changes).id)
    assert ids[0] == ids[1] != ids[2]


def test_code_that_cannot_be_looked_into_is_never_reused(config):
    lock = threading.Lock()

    def metric(actual, predicted):
        with lock:
            return np.mean(abs(actual - predicted))

    assert id_of(config, metric=metric) != id_of(config, metric=metric)


def test_an_id_is_the_same_in_another_process(config, tmp_path):
    (tmp_path / "own.py").write_text(
        "from sklearn.metrics import mean_absolute_error as error\nNAMES = {'a', 'b', 'c'}\n"
        "def metric(actual, predicted): return error(actual, predicted) + len(NAMES)"
    )
    config = config | {"metric": f"{tmp_path}/own.py:metric"}
    script = f"from ocljax.runner import run_spec; print(run_spec({config}).id)"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert printed.stdout.strip() == id_of(config)


def dated_table(path, classes=("no", "yes"), year=2023, sites="uv"):
    def change(rows):
        for n, row in enumerate(rows):
            day = np.datetime64(f"{year}-01-01") + np.timedelta64(n, "D")
            row.update(day=day, high=classes[int(row["high"])], site=sites[n % 2])

    config = config_for(write_table(path, change)) | {"slices": ["site"]}
    return config | {"data": config["data"] | {"time": "day"}}


@pytest.mark.parametrize("change", [{"classes": ("bad", "good")}, {"year": 2021}, {"sites": "vu"}])
def test_class_names_dates_and_slices_are_part_of_a_result(tmp_path, change):
    first = ocljax.run(dated_table(tmp_path / "t.csv"), out=tmp_path / "out")
    assert id_of(dated_table(tmp_path / "moved.csv")) == first.id
    changed = dated_table(tmp_path / "t.csv", **change)
    assert id_of(changed) != first.id
    with pytest.raises(ocljax.InputError, match="holds another run"):
        ocljax.run(changed, out=tmp_path / "out")


def test_slices_can_be_added_to_a_folder_and_left_out_again(tmp_path):
    config = dated_table(tmp_path / "t.csv")
    plain = ocljax.run(config, {"slices": None}, out=tmp_path / "out")
    sliced = ocljax.run(config, out=tmp_path / "out")
    assert (outcome(sliced), list(sliced.slices["site"])) == (outcome(plain), ["u", "v"])
    assert ocljax.run(config, {"slices": None}, out=tmp_path / "out") == sliced


def test_a_folder_of_version_0_1_is_not_taken_for_other_class_names(tmp_path):
    def renamed(rows):
        for row in rows:
            row["high"] = "yes" if row["high"] else "no"

    shutil.unpack_archive(STORED / "format-1.zip", tmp_path)
    config = in_small_chunks(write_table(tmp_path / "t.csv", renamed), "pds")
    with pytest.raises(ocljax.InputError, match="holds another run"):
        ocljax.run(config, out=tmp_path / "pds-finished")


def test_every_image_of_another_librarys_data_set_counts():
    class Pictures(SimpleNamespace):
        def __getitem__(self, index):
            return (self.x[index],)

    def id_with(changed):
        x = np.zeros((400, 4, 4, 3), np.uint8)
        x[changed] = 9
        facts = {"y_size": 1, "y_array": np.arange(400) % 2, "n_classes": 2, "metadata_map": None}
        facts |= {"metadata_fields": [], "metadata_array": np.zeros((400, 0)), "split_dict": {}}
        source = ocljax.from_wilds(Pictures(dataset_name="p", split_array=[0] * 400, x=x, **facts))
        spec = run_spec(
            {"data": {"source": source}, "model": lambda outputs: ocljax.linear(outputs)}
        )
        return spec.id, spec.start_id

    assert id_with([]) == id_with([])
    assert not set(id_with([])) & set(id_with([1]))


def test_an_image_counts_though_none_is_decoded_ahead(tmp_path):
    from PIL import Image

    (tmp_path / "list.csv").write_text(
        "image,label\n" + "".join(f"{n}.png,{n % 2}\n" for n in range(8))
    )
    data = {"source": "images", "path": str(tmp_path / "list.csv"), "period": 4, "verify": "exists"}
    ids = []
    for grey in (0, 0, 9):
        for number in range(8):
            Image.new("RGB", (4, 4), (grey * (number == 5),) * 3).save(tmp_path / f"{number}.png")
        ids.append(id_of({"data": data, "model": lambda outputs: ocljax.linear(outputs)}))
    assert ids[0] == ids[1] != ids[2]


@pytest.mark.parametrize("change", ["source", "commit", "precision"])
def test_cached_features_and_initial_models_follow_all_that_made_them(
    tmp_path, monkeypatch, change
):
    from test_deep_runs import images

    monkeypatch.setenv("OCLJAX_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(initial_models, "_LARGE_BYTES", 0)
    spec = run_spec({"data": images, "model": {"name": "slim-resnet18", "freeze": True}})
    blank = np.zeros((len(spec.data.dataset.y), 1))
    monkeypatch.setattr(features, "compute_features", lambda *_: [blank])

    def fill():
        features.cached_features(spec.config.model, spec.data.dataset, print)
        InitialModels().put(spec, {"w": blank})
        return [len(list((tmp_path / kind).iterdir())) for kind in ("features", "initial")]

    assert fill() == fill() == [1, 1]
    if change == "source":
        monkeypatch.setattr(program_cache, "_code_identity", lambda *_: "an edited ocljax")
    for module in (features, initial_models) if change == "commit" else ():
        monkeypatch.setattr(module, "commit_of", lambda model: "a later commit")
    with jax.default_matmul_precision("bfloat16" if change == "precision" else None):
        assert fill() == [2, 2]


def test_a_method_that_asks_for_other_rows_is_another_run(config):
    def method_with(**changes):
        return lambda: dataclasses.replace(ocljax.er(), **changes)

    draws = {"new": ocljax.Epoch(), "replay": ocljax.Sample("recent")}
    variants = [{}, {"epochs": 3}, {"draws": draws}, {"memory": "reservoir"}]
    ids = {id_of(config | {"method": method_with(**changes)}) for changes in variants}
    assert len(ids) == len(variants)
