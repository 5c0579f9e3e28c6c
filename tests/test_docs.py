"""The manual's examples run, and its links lead somewhere."""

import doctest
import inspect
import json
import re
import shlex
from pathlib import Path

import jax
import numpy as np
import pytest
from tiny import cli

import ocljax
import ocljax.testing

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def run_commands(page):
    outputs = []
    for line in "".join(blocks(page, "sh")).splitlines():
        status, out, err = cli(*shlex.split(line)[1:])
        assert status == 0, err
        outputs.append(out)
    return outputs


def run_python(page):
    names = {}
    exec("\n".join(blocks(page, "python")), names)
    return names


def test_writing_a_method(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = blocks("writing-a-method.md", "python")[0]
    assert len(source.splitlines()) < 30
    Path("dark.py").write_text(source)
    ran, cost = run_commands("writing-a-method.md")
    assert "The model beats the blind baseline" in ran
    assert "measured complexity   1.6" in cost
    names = run_python("writing-a-method.md")
    assert len(names["others"]) == 3
    bundled = ocljax.testing.Bench(ocljax.der_pp, epochs=1).trace.served
    jax.tree.map(np.testing.assert_array_equal, names["bench"].trace.served, bundled)
    for name, protocol in (
        ("prototypes", "pds"),
        ("reconstructing", "pds"),
        ("hardest", "realtime"),
    ):
        ocljax.testing.GUARANTEES["padding_is_invisible"](
            ocljax.testing.Bench(names[name], protocol)
        )


def test_grids(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rates.yaml").write_text(blocks("grids.md", "yaml")[0])
    Path("trees.yaml").write_text(blocks("grids.md", "yaml")[-1])
    planned, first, extended, _, final, trees = run_commands("grids.md")
    assert "Retrain DecisionTreeClassifier method.window=4" in trees
    assert "12 runs, 2 programs" in planned
    assert "ranks first on the first 30%" in first
    assert "18 runs" in extended
    assert "Finished 10 runs" in final


def test_the_class_incremental_scenario():
    assert "ER ranks first, with a final accuracy" in run_commands("class-incremental.md")[0]


def test_asking_and_telling():
    study = run_python("grids.md")["study"]
    assert len(study.trials) == 8
    assert study.best_value > 0.7


@pytest.mark.slow
def test_logging_to_mlflow(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    names = {}
    exec(blocks("reports.md", "python")[-1], names)
    client, logged = names["mlflow"].MlflowClient(), names["logged"].info.run_id
    online = client.get_metric_history(logged, "stream/online")
    assert len({point.step for point in online}) == len(online) > 1
    assert client.get_run(logged).data.metrics["done/avg_online"] > 0.7


def test_the_tour():
    cells = json.loads((ROOT / "docs/tour.ipynb").read_text())["cells"]
    names = {}
    exec("\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"), names)
    assert len(names["axes"].lines) == 3
    assert names["lead"].low > 0


PUBLIC = {
    name: getattr(module, name) for module in (ocljax, ocljax.testing) for name in module.__all__
}


def test_the_reference_has_every_public_name():
    named = set(re.findall(r"`(\w+)`", (ROOT / "docs/reference.md").read_text()))
    assert set(PUBLIC) - named == set()


@pytest.mark.parametrize("name", [n for n, f in PUBLIC.items() if inspect.isfunction(f)])
def test_a_public_function_has_its_arguments_and_an_example(name):
    text = inspect.getdoc(PUBLIC[name])
    assert ">>> " in text
    assert [p for p in inspect.signature(PUBLIC[name]).parameters if f"    {p}: " not in text] == []


def test_reference():
    assert list(run_python("reference.md")["curves"]) == ["batch", "online", "windowed", "blind"]


def test_the_readme_maps_an_experiment():
    low, best, high = run_python("../README.md")["accuracies"]
    assert best > max(low, high, 0.74)


def test_the_stream_as_a_function(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "encountered in log" in run_python("functions.md")["message"]


def test_an_estimator_in_rivers_evaluation(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_python("tables.md")["accuracy"].get() > 0.9


def test_your_own_module():
    model, key, x = run_python("models.md")["model"], jax.random.key(0), np.ones((3, 8), "float32")
    outputs, _ = model.apply(model.start(key, x), x, np.ones(3, bool), key)
    assert outputs.shape == (3, 4)


def test_the_divergence_example():
    example = next(block for block in blocks("benchmarks.md", "python") if ">>>" in block)
    test = doctest.DocTestParser().get_doctest(example, {"ocljax": ocljax}, "example", None, 0)
    assert doctest.DocTestRunner().run(test) == (0, 2)


PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_only_public_names_are_shown(page):
    names = set(re.findall(r"(?<![\w/-])ocljax\.(?!json\b)([A-Za-z]\w*)", page.read_text()))
    assert names <= {*ocljax.__all__, "testing"}


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
