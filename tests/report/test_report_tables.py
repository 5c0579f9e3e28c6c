from report_examples import diverged, realtime, run, seeds, sweep

from ocljax.report.comparison import comparisons
from ocljax.report.published import published_table
from ocljax.report.table import Cell, Table, results_table


def texts(table):
    return [dict(zip(table.columns, (c.text for c in row), strict=True)) for row in table.rows]


def test_rows_are_means_over_seeds_best_first_without_empty_columns():
    runs = diverged("EWC-1"), *seeds("FBO", 0.5, 0.5), *seeds("NBO-10", 0.7, 0.8)
    rows = texts(results_table(comparisons(sweep(*runs))[0]))
    assert [(row["method"], row["online"]) for row in rows] == [
        ("NBO-10", "75.0 ± 7.1"),
        ("FBO", "50.0 ± 0.0"),
        ("EWC-1 (1 of 1 diverged)", "–"),
    ]
    assert "complexity" not in rows[0]


def test_markdown_keeps_names_as_text():
    table = Table(["method", "online"], [[Cell("a|b\n<i>*c*"), Cell("1.0")]], "")
    assert table.to_markdown().splitlines() == [
        "| method | online |",
        "| :-- | --: |",
        r"| a\|b \<i\>\*c\* | 1.0 |",
    ]


def test_latex_keeps_names_as_text():
    table = Table(["method", "online"], [[Cell(r"[ER-- \input{x} 5% & $_"), Cell("1 ± 2")]], "")
    expected = r"{[}ER-{}- \textbackslash{}input\{x\} 5\% \& \$\_ & 1 $\pm$ 2 \\"
    assert expected in table.to_latex().splitlines()


def test_a_published_row_stands_under_ours():
    ours = run("L2Reg-10-1", (0.87, 0.87), source="civilcomments")
    rows = texts(published_table(comparisons(ours)[0]))
    assert [(row["method"], row["source"], row["online"]) for row in rows[:2]] == [
        ("L2Reg-10-1", "ours", "87.0"),
        ("L2Reg-10-1.0", "published", "88.3 ± 0.4"),
    ]
    assert all(row["source"] == "published" and row["online"] != "–" for row in rows[2:])


def test_ewc_on_poverty_matches_without_its_last_setting():
    ours = run("EWC-100-0.1-4", source="poverty", metric="pearson")
    rows = texts(published_table(comparisons(ours)[0]))
    assert [row["online"] for row in rows[:2]] == ["0.800", "0.726 ± 0.009"]


def test_nothing_is_published_for_other_data_metrics_or_protocols():
    in_real_time = realtime("ER", 0.5)
    in_real_time.config["data"]["source"] = "fmow"
    for result in (run(), run(source="fmow", metric="macro_f1"), in_real_time):
        assert published_table(comparisons(result)[0]) is None
