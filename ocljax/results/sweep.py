"""What a sweep gives, and opening an output folder."""

import json
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ocljax.core.errors import InputError
from ocljax.results.display import html_table
from ocljax.results.leaderboard import comparable, leaderboard
from ocljax.results.result import FORMAT, TASK_METRICS, Result
from ocljax.storage.files import as_path, read_versioned

if TYPE_CHECKING:
    import pandas as pd


_MOST_SHOWN = 20


@dataclass(frozen=True, kw_only=True, repr=False)
class Sweep:
    """Every run of a grid, in the grid's order.

    Attributes:
        programs: How many groups of runs there were that each share their compiled programs.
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

    def _repr_html_(self) -> str:
        tables = []
        for runs in comparable(self.runs):
            board, keys = (
                leaderboard(runs, self.select_on),
                TASK_METRICS if runs[0].by_task else ("avg_online", "worst_recent", "worst_reg"),
            )
            rows = [(s.label + s.remark, *map(s.metrics.get, keys)) for s in board[:_MOST_SHOWN]]
            more = [f"And {len(board) - len(rows):,} more settings."] * (len(board) > len(rows))
            title = f"{runs[0].metric}: the mean over seeds, with its standard deviation"
            tables.append(html_table(title, ("", *keys), rows, more))
        return "".join(tables)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), allow_nan=False)

    def to_frame(self) -> "pd.DataFrame":
        """A row for each run, as in `results.csv`."""
        import pandas as pd

        return pd.DataFrame([run.to_row() for run in self.runs])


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
        # One of a sweep's own files names those beside it by its id.
        prefix = f"{file.stem}." if file.stem == document.get("id") else ""
        return Result.from_dict(document).with_files(lambda name: file.parent / (prefix + name))

    def opened(run: dict[str, Any]) -> Result:
        return Result.from_dict(run).with_files(
            lambda name: file.parent / f"runs/{run['id']}.{name}"
        )

    document["runs"] = list(map(opened, document["runs"]))
    return Sweep(**document)
