import json
import subprocess
import sys

import pytest
from tiny import cli, config_for, write_config, write_table

import ocljax
from ocljax.runner import programs


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_config(tmp_path / "c.yaml", config_for(write_table(tmp_path / "t.csv")))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("data.path=gone.csv", "gone.csv"),
        ("data.target=hihg", "high"),
        ("protocl.alpha=1", "Did you mean 'protocol'"),
        ("protocol.alpha=1.5", "less than or equal to 1"),
        ("protocol.alpha=.nan", "protocol.alpha"),
        ("data.period=1000", "period"),
        (
            "data.task=regression data.target=shop data.features=[a] data.regression_set=null",
            "shop",
        ),
        ("method.name=mir method.kr_size=0", "method.kr_size is 0"),
        ("method.name=ewc method.lbd=-1", "method.lbd is -1"),
        ("method.name=nbo method.lbd=1", "method.epochs"),
        ("method=NBO-1-2", "NBO-epochs"),
        ("method.name=er-fifo-fm", "er-fifo-pl"),
        ("method.name=fbo-pl", "nbo-pl"),
        ("method.name=gss", "storage is unlimited"),
        ("method.name=polrs", "protocol.name=realtime"),
        ("method.name=nowhere:thing", "no module 'nowhere'"),
        ("method.name=er-ace data.task=regression data.target=amount", "a regression has none"),
        (
            "method.name=nbo-pl method.threshold=0.9 data.task=regression data.target=amount",
            "threshold",
        ),
        ("protocol.name=realtime", "er-fifo cannot run under realtime"),
        ("protocol.name=realtime method.name=nbo-pl", "no periods"),
        ("protocol.name=realtime method.name=iid-offline", "new model"),
        ("protocol.name=realtime method.name=er protocol.complexity=0", "greater than 0"),
        ("protocol.name=realtime method.name=er protocol.speed=-1", "greater than 0"),
        ("protocol.name=realtime method.name=er protocol.label_delay=-1", "label_delay"),
        ("protocol.name=realtime method.name=er protocol.warmup=240", "leaves none"),
        ("model.name=slim-resnet18", "mlp or linear"),
        ("model.hidden=[0]", "model.hidden"),
        ("metric=mae", "accuracy"),
        ("batch_size=true", "integer"),
        ("batch_size=1000000000", "Lower batch_size"),
        ("compute.devices=64", "compute.devices"),
        ("seed.x=1", "seed"),
        ("seed", "KEY=VALUE"),
        ("--out t.csv", "Cannot write"),
        ("--out ftp://x", "gs://"),
        ("--processes 2", "--coordinator"),
    ],
)
def test_bad_input_exits_2_with_one_message_before_compiling(config, monkeypatch, arguments, words):
    monkeypatch.delattr(programs.Programs, "_call")
    status, out, err = cli("run", config, *arguments.split())
    assert (status, out, err.count("\n")) == (2, "", 1), err
    assert words in err


def test_a_misspelt_config_name_gets_a_suggestion():
    assert "Did you mean 'bike-pds'" in cli("run", "bike-pd")[2]


def test_json_is_one_strict_document_and_is_what_is_stored(config, tmp_path):
    status, out, err = cli("run", config, "protocol.window=9", "--json", "--out", "out")
    result = json.loads(out, parse_constant=pytest.fail)
    assert (status, result["format"], result["name"]) == (0, 1, "ER-FIFO-2")
    assert result["metrics"]["avg_recent"] is None
    assert "protocol.window is 9" in err
    assert json.loads((tmp_path / "out/result.json").read_text()) == result
    assert ocljax.load_result("out").to_dict() == result

    status, out, _ = cli("run", config, "protocol.window=9", "--out", "out")
    assert f"{result['metrics']['avg_online']:.3f}" in out
    assert "The model beats the blind baseline" in out


def test_the_summary_says_when_the_blind_baseline_wins(tmp_path):
    def in_long_runs(rows):
        for number, row in enumerate(rows):
            row["high"] = number // 80 % 2

    table = write_table(tmp_path / "t.csv", in_long_runs)
    config = write_config(tmp_path / "c.yaml", config_for(table, "realtime"))
    assert "does not beat the blind baseline" in cli("run", config, "method.name=fbo")[1]


def test_a_users_method_and_model_run_from_beside_the_config(config, tmp_path, monkeypatch):
    source = """
import flax.linen as nn
import ocljax

def chatty(rounds: int = 1):
    print("not JSON")
    return ocljax.nbo(epochs=rounds)

def single(outputs):
    return nn.Dense(outputs)
"""
    (tmp_path / "mine.py").write_text(source)
    mine = {"method": {"name": "mine:chatty", "rounds": 3}, "model": "mine:single"}
    config = write_config(tmp_path / "c.yaml", config_for(tmp_path / "t.csv") | mine)
    monkeypatch.chdir("/")
    result = json.loads(cli("run", config, "--json", "--out", tmp_path / "out")[1])
    assert result["counts"]["updates"] == 3 * 3 * 3

    (tmp_path / "mine.py").write_text(source.replace("=rounds", "=2 * rounds"))
    status, _, err = cli("run", config, "--out", tmp_path / "out")
    assert status == 2
    assert "differs in code" in err


def test_cost_shows_the_measured_figure_beside_the_published_one():
    found = json.loads(cli("cost", "bike-realtime", "method.name=lwf", "--json")[1])
    assert found["published"] == pytest.approx(4 / 3)
    assert found["complexity"] == pytest.approx(found["flops"] / found["er_flops"])
    assert "published complexity  5/2" in cli("cost", "bike-realtime", "method.name=mir")[1]


def test_list_shows_which_protocols_each_method_runs_under():
    lines = [line.split() for line in cli("list")[1].splitlines() if line]
    rows = {words[0]: " ".join(words[1:]) for words in reversed(lines)}
    assert rows["gem-pds"].startswith("pds, realtime ")
    assert rows["gss"].startswith("realtime ")
    assert rows["er-fifo"].startswith("pds ")
    assert {"mlp", "distilbert", "table", "bike-pds"} <= rows.keys()


def test_help_does_not_load_jax():
    script = "import sys, ocljax.cli.main; print({'jax', 'pandas', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_every_public_name_exists():
    assert {"run", "sweep", "gem_project", "epsilon_kl", "shift_schedule"} <= set(ocljax.__all__)
    assert all(getattr(ocljax, name) is not None for name in ocljax.__all__)
