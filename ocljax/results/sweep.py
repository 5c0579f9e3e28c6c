"""The result of a sweep, and loading results from an output folder."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ocljax.core.errors import InputError
from ocljax.results.display import html_table, text_table
from ocljax.results.leaderboard import comparable, leaderboard
from ocljax.results.result import FORMAT, TASK_METRICS, Result
from ocljax.storage.files import as_path, read_versioned

if TYPE_CHECKING:
    import pandas as pd


_MOST_SHOWN = 20
_SHOWN = ("online_first", "online_rest", "avg_online", "worst_recent", "worst_reg")


@dataclass(frozen=True, kw_only=True, repr=False)
class Sweep:
    """Every run of a grid, in the grid's order, or every run of a folder. `print` ranks them.

    Attributes:
        programs: The number of groups of runs, where a group shares its compiled programs.
        select_on: The leading share of the stream that ranks the runs, if not all of it.
    """

    format: int = FORMAT
    runs: list[Result]
    seconds: dict[str, float]
    programs: int
    select_on: float | None = None

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"runs": [run.to_dict() for run in self.runs]}

    def __repr__(self) -> str:
        return f"<Sweep of {len(self.runs):,} runs>"

    def __str__(self) -> str:
        return "\n\n".join(self._leaderboards(text_table))

    def _repr_html_(self) -> str:
        return "".join(self._leaderboards(html_table))

    def _leaderboards(self, table: Callable[..., str]) -> Iterator[str]:
        for runs in comparable(self.runs):
            board, by_task = leaderboard(runs, self.select_on), runs[0].by_task
            keys = [
                key
                for key in (TASK_METRICS if by_task else _SHOWN)
                if any(key in standing.metrics for standing in board)
            ]
            rows = [(s.label + s.remark, *map(s.metrics.get, keys)) for s in board[:_MOST_SHOWN]]
            more = [f"And {len(board) - len(rows):,} more settings."] * (len(board) > len(rows))
            metric = "accuracy" if by_task else runs[0].metric
            title = f"{metric}: the mean over seeds, with its standard deviation"
            yield table(title, ("", *keys), rows, more)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), allow_nan=False)

    def to_frame(self) -> "pd.DataFrame":
        """A row for each run, as in `results.csv`."""
        import pandas as pd

        return pd.DataFrame([run.to_row() for run in self.runs])


def joined(runs: Sequence[Result]) -> list[Result]:
    """Give runs on the same data the same `data.path`, so that a moved file still compares."""
    paths: dict[str, str] = {}

    def at_one_path(run: Result) -> Result:
        data = run.config["data"]
        if not data.get("path"):
            return run
        path = paths.setdefault(run.data["fingerprint"], data["path"])
        return replace(run, config=run.config | {"data": data | {"path": path}})

    return list(map(at_one_path, runs))


def load_result(location: str | os.PathLike[str]) -> Result | Sweep:
    """Open the output folder of a run or a sweep, or its `result.json`.

    >>> import ocljax, tempfile
    >>> folder = tempfile.TemporaryDirectory()
    >>> ran = ocljax.run("bike-realtime", out=folder.name)
    >>> load_result(folder.name).metrics == ran.metrics
    True
    >>> folder.cleanup()

    Args:
        location: A path or a URL.
    """
    path = as_path(location)
    file = path if path.suffix == ".json" and not path.is_dir() else path / "result.json"
    if not file.exists():
        raise InputError(
            f"There is no {file}. Give the --out folder of a run or a sweep that has finished."
        )
    document = read_versioned(file, FORMAT)
    if "runs" not in document:
        # In a sweep's folder, a run's saved files have its id as a prefix.
        prefix = f"{file.stem}." if file.stem == document.get("id") else ""
        return Result.from_dict(document).with_files(lambda name: file.parent / (prefix + name))

    def opened(run: dict[str, Any]) -> Result:
        return Result.from_dict(run).with_files(
            lambda name: file.parent / f"runs/{run['id']}.{name}"
        )

    document["runs"] = list(map(opened, document["runs"]))
    return Sweep(**document)
