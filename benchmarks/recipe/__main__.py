"""`model: tabular` beside retrained LightGBM and river, as docs/tables.md reports it."""

import argparse
import statistics
from pathlib import Path

from rich.console import Console
from rich.table import Table

from benchmarks.recipe.compare import Entry, Peers, ours, seconds
from benchmarks.recipe.streams import STREAMS

_PARTS = ("tabular", "lightgbm", "river", "seconds")


def _cell(entry: Entry) -> str:
    """A median of times, or a mean of scores, with their standard deviation."""
    middle = (statistics.median if entry.table == "Seconds" else statistics.mean)(entry.values)
    spread = f" ± {statistics.stdev(entry.values):.2g}" if len(entry.values) > 1 else ""
    return f"{middle:.5g}{spread}" + (f" ({entry.variant})" if entry.variant else "")


def show(entries: list[Entry]) -> None:
    tables: dict[str, dict[str, dict[str, str]]] = {}
    for entry in entries:
        tables.setdefault(entry.table, {}).setdefault(entry.stream, {})[entry.column] = _cell(entry)
    for title, rows in tables.items():
        table = Table(title, *next(iter(rows.values())))
        for stream, cells in rows.items():
            table.add_row(stream, *cells.values())
        Console(width=130).print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", nargs="+", default=list(STREAMS), choices=list(STREAMS))
    parser.add_argument("--only", nargs="+", default=_PARTS, choices=_PARTS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--kept", type=Path, help="a file that keeps the peers' scores")
    options, entries = parser.parse_args(), []
    peers = Peers(options.kept)
    parts = {
        "tabular": lambda stream: ours(stream, options.seeds),
        "lightgbm": lambda stream: [peers.lightgbm(stream)[0]],
        "river": lambda stream: [peers.river(stream, options.seeds)],
        "seconds": lambda stream: seconds(stream, peers, options.rounds),
    }
    for part in options.only:
        for name in options.streams:
            for entry in parts[part](STREAMS[name]):
                print(f"{entry.table}. {entry.stream}. {entry.column}: {_cell(entry)}", flush=True)
                entries.append(entry)
    show(entries)


if __name__ == "__main__":
    main()
