"""`ocljax demo`."""

from typing import TYPE_CHECKING, Annotated

import typer

from ocljax.cli.terminal import progress_bars, show

if TYPE_CHECKING:
    from ocljax.results.sweep import Sweep

_FOLDER = "ocljax-demo"
_PDS = {"grid.method.name": ["fbo", "nbo", "er-fifo"], "grid.seed": [0]}
_REALTIME = {"grid.method.name": ["er", "mir"], "grid.seed": [0]}


def demo(
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="The folder for the results and the report.")
    ] = None,
) -> None:
    """Compare a few methods on the bundled bike rentals, and say what the result means."""
    from ocljax.report.html import write_report
    from ocljax.report.text import leaderboard_table
    from ocljax.results.leaderboard import leaderboard
    from ocljax.runner.sweep import sweep

    folder = out or _FOLDER
    show(
        "A year of hourly bike rentals, in four classes of demand. A model is trained on the first",
        "ten weeks, then meets each new fortnight and gets half of its labels. The regression set",
        "is winter rush hours, on which it must not get worse.\n",
    )
    with progress_bars() as callback:
        periods = sweep("bike-pds", _PDS, out=folder, callback=callback)
    show(leaderboard_table(leaderboard(periods.runs)), "", *_explain_periods(periods), "")

    show("Now in real time: ten hours arrive at once, and a slow method must skip some of them.\n")
    with progress_bars() as callback:
        batches = sweep("bike-realtime", _REALTIME, out=f"{folder}/realtime", callback=callback)
    show(leaderboard_table(leaderboard(batches.runs)), "", *_explain_batches(batches), "")
    show(f"The figures are in {write_report(folder, periods)}.")
    show("Next: `ocljax list`, or `ocljax run bike-pds method.name=gem-pds`.")


def _explain_periods(result: "Sweep") -> list[str]:
    frozen, naive, replay = result.runs
    curve = frozen.curves["online"]
    return [
        f"Never updating ({frozen.name}) starts at {curve[0]:.0%} accuracy and falls as low as "
        f"{min(curve):.0%}.",
        f"Fine-tuning on new data ({naive.name}) averages {naive.metrics['avg_online']:.0%}, but "
        f"forgets: rush hours drop to {naive.metrics['worst_reg']:.0%}.",
        f"Replay ({replay.name}) averages {replay.metrics['avg_online']:.0%}, and keeps rush hours "
        f"at {replay.metrics['worst_reg']:.0%} or better.",
        f"Guessing from recent labels, without a model, gets {frozen.baselines['blind']:.0%}.",
    ]


def _explain_batches(result: "Sweep") -> list[str]:
    return [
        f"{run.name} has time to train on {run.counts['trained_batches']} of "
        f"{run.counts['batches']} batches, and gets {run.metrics['avg_online']:.0%} right."
        for run in result.runs
    ]
