"""The results table, and its forms in Markdown and LaTeX."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from ocljax.report.comparison import Comparison, over_seeds
from ocljax.report.scale import Scale, duration
from ocljax.results.leaderboard import Spread, Standing, champions

SCORES = {
    "online_first": "first part",
    "online_rest": "the rest",
    "avg_online": "online",
    "avg_recent": "recent",
    "worst_recent": "worst recent",
    "avg_reg": "reg. set",
    "worst_reg": "worst reg. set",
    "final_reg": "final reg. set",
    "backward_transfer": "backward",
    "forward_transfer": "forward",
}
TASK_SCORES = {
    "final_accuracy": "final",
    "forgetting": "forgetting",
    "anytime_accuracy": "anytime",
    "worst_case_accuracy": "worst case",
}
_IN_A_PAPER = {*TASK_SCORES, *SCORES} - {"avg_recent", "avg_reg", "final_reg"}
_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    # After a row's `\\`, a bare `[` or `*` would be read as its option.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "–": "--",
    }
)


class Cell(NamedTuple):
    """A cell with a `value` sorts by it, and one without by its text."""

    text: str
    value: float | None = None
    is_bold: bool = False


MISSING = Cell("–")


@dataclass(frozen=True)
class Table:
    """The first `names` columns are text, and the rest are numbers."""

    columns: list[str]
    rows: list[list[Cell]]
    caption: str
    names: int = 1

    def to_markdown(self) -> str:
        head, *body = (
            [re.sub(r"[\\`*_\[\]<>|$&~]", r"\\\g<0>", text) for text in row] for row in self._text()
        )
        rule = [":--"] * self.names + ["--:"] * (len(head) - self.names)
        return "".join(f"| {' | '.join(row)} |\n" for row in (head, rule, *body))

    def to_latex(self) -> str:
        """A `tabular` for the booktabs package."""

        def escaped(text: str, is_bold: bool) -> str:
            # Two hyphens, as in ER--, would be set as one dash.
            text = "-{}-".join(part.translate(_LATEX) for part in text.split("--"))
            return rf"\textbf{{{text}}}" if is_bold else text

        marks = [[False] * len(self.columns), *([c.is_bold for c in row] for row in self.rows)]
        head, *body = (
            " & ".join(map(escaped, row, bold)) + r" \\"
            for row, bold in zip(self._text(), marks, strict=True)
        )
        alignment = "l" * self.names + "r" * (len(self.columns) - self.names)
        top = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", head, r"\midrule"]
        return "\n".join([*top, *body, r"\bottomrule", r"\end{tabular}", ""])

    def _text(self) -> list[list[str]]:
        rows = [self.columns, *([cell.text for cell in row] for row in self.rows)]
        return [[" ".join(text.split()) for text in row] for row in rows]


def score_cell(scale: Scale, spread: Spread | None) -> Cell:
    if spread is None:
        return MISSING
    sd = "" if spread.sd is None else f" ± {scale.number(spread.sd, spread.mean)}"
    return Cell(scale.number(spread.mean) + sd, spread.mean)


def seconds_cell(spread: Spread | None) -> Cell:
    return Cell(duration(spread.mean), spread.mean) if spread else MISSING


def results_table(comparison: Comparison) -> Table:
    """A row for each setting, best first, less the columns that would be empty."""
    rows = [_row(comparison.scale, standing) for standing in comparison.standings]
    columns = [name for name in rows[0] if any(row[name] is not MISSING for row in rows)]
    scale = comparison.scale
    caption = f"Scores are {scale.title}; {'higher' if scale.sign > 0 else 'lower'} is better."
    caption += " Forgetting is in points, and lower is better." * comparison.by_task
    if any(len(standing.runs) > 1 for standing in comparison.standings):
        caption += " Each is a mean ± one sd over seeds."
    if len(comparison.ranked) > 1 and not (comparison.select_on or comparison.by_task):
        caption += (
            " Choosing on the whole stream flatters the winner; select_on=0.3 chooses on its start."
        )
    return Table(columns, [[row[name] for name in columns] for row in rows], caption)


def paper_table(comparison: Comparison, title: str) -> str:
    """LaTeX for each method's best setting. The best score of a column is bold, oracles aside."""
    scale, best = comparison.scale, champions(comparison.standings)
    rows = [[Cell(standing.method + standing.remark)] for standing in best]
    columns = ["method"]
    for key, name in (TASK_SCORES if comparison.by_task else SCORES).items():
        scores = [standing.metrics.get(key) for standing in best]
        if any(scores) and key in _IN_A_PAPER:
            sign = -1 if key == "forgetting" else scale.sign
            rivals = [
                sign * x.mean for x, s in zip(scores, best, strict=True) if x and not s.oracle
            ]
            columns.append(name)
            for row, score, standing in zip(rows, scores, best, strict=True):
                wins = (
                    score is not None and not standing.oracle and sign * score.mean == max(rivals)
                )
                row.append(score_cell(scale, score)._replace(is_bold=wins))
    comments = [title, f"Scores are {scale.title}: the mean over seeds, and one sd."]
    comments += [f"{s.method}: {s.label}, {len(s.runs)} seeds" for s in best]
    preface = "".join(f"% {' '.join(comment.split())}\n" for comment in comments)
    return preface + Table(columns, rows, title).to_latex()


def _row(scale: Scale, standing: Standing) -> dict[str, Cell]:
    seeds, row = len(standing.runs), {"method": Cell(standing.label + standing.remark)}
    scores = TASK_SCORES if standing.runs[0].by_task else SCORES
    row |= {title: score_cell(scale, standing.metrics.get(key)) for key, title in scores.items()}
    for error in (Scale("mae"), Scale("rmse")):
        if error.metric != scale.metric:
            spread = standing.metrics.get(f"avg_online_{error.metric}")
            row[f"online {error.name}"] = score_cell(error, spread)
    pace = standing.runs[0].complexity
    row["complexity"] = Cell(pace["exact"], pace["value"]) if pace else MISSING
    row["seconds a period"] = seconds_cell(standing.metrics.get("avg_time"))
    return row | {
        "batches trained on": _count_cell(standing, "trained_batches") if pace else MISSING,
        "updates": _count_cell(standing, "updates"),
        "FLOPs": _count_cell(standing, "flops", ".1e"),
        "seeds": Cell(str(seeds), seeds),
    }


def _count_cell(standing: Standing, name: str, form: str = ",.0f") -> Cell:
    count = over_seeds(standing, lambda run: run.counts.get(name))
    return Cell(format(count.mean, form), count.mean) if count else MISSING
