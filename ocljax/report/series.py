"""Which settings the figures name, and the colour that each keeps from one figure to the next."""

from dataclasses import dataclass

from ocljax.report.comparison import Comparison, compromise, is_frozen
from ocljax.results.leaderboard import Standing, champions

# Okabe and Ito's colours, which colour-blind readers can tell apart, with a darker yellow.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c7a00", "#6a3d9a")
_MARKERS = "os^Dv+x<"
_FEWEST = 3


@dataclass(frozen=True)
class Series:
    standing: Standing
    label: str
    colour: str
    marker: str
    dashes: str = "-"


def series_of(comparison: Comparison) -> list[Series]:
    """The settings to plot: each learner, or each method's best if too many; FBO; the oracle."""
    learners = [standing for standing in comparison.ranked if not is_frozen(standing)]
    if len(learners) > len(_COLOURS):
        wanted = [compromise(comparison), *champions(learners)]
        first = [s for s in learners if any(s is one for one in wanted)][: len(_COLOURS)]
        others = [s for s in learners[:_FEWEST] if not any(s is one for one in first)]
        chosen = {id(s) for s in first + others[: max(_FEWEST - len(first), 0)]}
        learners = [standing for standing in learners if id(standing) in chosen]
    series = [
        Series(standing, standing.label, colour, marker)
        for standing, colour, marker in zip(learners, _COLOURS, _MARKERS, strict=False)
    ]
    if frozen := comparison.frozen:
        series.append(Series(frozen, f"{frozen.label} (frozen)", "#222222", "h", "--"))
    if oracle := comparison.oracle:
        series.append(Series(oracle, f"{oracle.label} (oracle)", "#777777", "*", "-."))
    return series
