"""Several sweeps in one leaderboard, one report and one table for a paper."""

import dataclasses
import shutil
import subprocess

import pytest
from report_examples import diverged, realtime, run, seeds, sweep
from tiny import cli

import ocljax


def test_a_run_of_two_sweeps_counts_once():
    runs = seeds("NBO-10", 0.7, 0.8)
    under_other_ids = [dataclasses.replace(one, id=f"old {one.id}") for one in runs]
    (alone,) = ocljax.leaderboard(runs)
    assert ocljax.leaderboard(runs + runs) == ocljax.leaderboard(runs + under_other_ids) == [alone]
    stopped = dataclasses.replace(runs[0], status="stopped")
    assert ocljax.leaderboard([stopped, *runs]) == [alone]


def test_runs_on_a_file_that_has_changed_are_not_pooled():
    first = run()
    edited = dataclasses.replace(first, id="edited", data={"fingerprint": "g"})
    assert [s.label for s in ocljax.leaderboard([first, edited])] == [
        "NBO-10 data=f",
        "NBO-10 data=g",
    ]
    grown = run(seed=1, counts=first.counts | {"rows": 200})
    assert [len(s.runs) for s in ocljax.leaderboard([first, grown])] == [1, 1]


def test_a_sweep_prints_its_leaderboard():
    lines = str(sweep(*seeds("FBO", 0.5, 0.6), *seeds("NBO-10", 0.7, 0.8))).splitlines()
    assert [line.split()[:3] for line in lines[2:]] == [
        ["NBO-10", "0.75", "(0.07071)"],
        ["FBO", "0.55", "(0.07071)"],
    ]


@pytest.fixture(scope="module")
def paper(tmp_path_factory):
    def at(path):
        return {"config": {"data": {"source": "table", "path": path}}}

    root = tmp_path_factory.mktemp("paper")
    folders = {
        "a": [*seeds("NBO-10", 0.7, 0.8, **at("t.csv")), *seeds("NBO-5", 0.6, 0.7, **at("t.csv"))],
        "b": [
            *seeds("NBO-10", 0.7, 0.8, **at("moved.csv")),
            *seeds("my_rule-1", 0.6, 0.6, reg=(0.9, 0.9), **at("moved.csv")),
            *seeds("offline", 0.9, 0.9, oracle=True, **at("moved.csv")),
            diverged("MIR-1-4", **at("moved.csv")),
            realtime("ER--", 0.5),
        ],
    }
    for name, runs in folders.items():
        runs = [
            dataclasses.replace(one, config=one.config | {"method": {"name": one.name}})
            for one in runs
        ]
        (root / name).mkdir()
        (root / name / "result.json").write_text(sweep(*runs).to_json())
    assert cli("report", root / "a", root / "b", "--out", root / "paper")[0] == 0
    return root / "paper"


def test_a_papers_table_has_each_methods_best_setting_and_the_winner_in_bold(paper):
    rows = [line for line in (paper / "table.tex").read_text().splitlines() if " & " in line]
    assert [row.removesuffix(r" \\").split(" & ")[:2] for row in rows] == [
        ["method", "online"],
        ["NBO", r"\textbf{75.0 $\pm$ 7.1}"],
        [r"my\_rule", r"60.0 $\pm$ 0.0"],
        ["offline (oracle)", r"90.0 $\pm$ 0.0"],
        ["method", "online"],
        ["ER-{}-", r"\textbf{50.0}"],
    ]
    assert rows[2].endswith(r"\textbf{90.0 $\pm$ 0.0} \\")
    assert "9 runs of 5 settings" in (paper / "report.html").read_text()
    assert (paper / "figures/pds-online.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX, with booktabs")
def test_the_table_and_a_figure_compile(paper):
    (paper / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
        r"\input{table}\par\includegraphics{figures/pds-online.pdf}\end{document}"
    )
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=paper, capture_output=True)
    assert done.returncode == 0, done.stdout
