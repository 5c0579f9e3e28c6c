"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest
from tiny import cli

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
    Path("averaging.py").write_text(blocks("writing-a-method.md", "python")[0])
    ran, cost = run_commands("writing-a-method.md")
    assert "The model beats the blind baseline" in ran
    assert "measured complexity   3." in cost
    assert len(run_python("writing-a-method.md")["others"]) == 3


def test_grids(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rates.yaml").write_text(blocks("grids.md", "yaml")[0])
    planned, first, extended, _ = run_commands("grids.md")
    assert "12 runs, 2 programs" in planned
    assert "ranks first on the first 30%" in first
    assert "18 runs" in extended


def test_reference():
    assert list(run_python("reference.md")["curves"]) == ["batch", "online", "windowed", "blind"]


@pytest.mark.parametrize(
    "page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
