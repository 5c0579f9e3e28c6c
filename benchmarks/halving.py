"""A search by halving beside the exhaustive one, on public streams.

`OCLJAX_TEST_DATA` names a folder whose `streams/` holds the files that docs/tables.md lists.
"""

import itertools
import os
from pathlib import Path

import pandas as pd
from rich.console import Console
from rich.table import Table

import ocljax
from benchmarks.recipe.streams import FIRST_FOUR, STREAMS

GRID = {
    "optimizer.lr": [float(f"{3e-5 * 1000 ** (i / 11):.3g}") for i in range(12)],
    "optimizer.weight_decay": [0, 0.03, 0.3],
    "optimizer.b1": [0, 0.6, 0.9],
}


def config_for(stream: str, protocol: str) -> dict:
    config = STREAMS[stream].config() | {"optimizer": "adamw", "grid": GRID}
    config["data"]["ties"] = "ordered"
    if protocol == "pds":
        return config | {"method": "ER-FIFO-2"}
    return config | {"protocol": "realtime", "method": "er", "batch_size": 10}


def _both_ways(name: str, config: dict) -> dict:
    """The warm-up compiles. Then each search runs once, whole."""
    ocljax.sweep(config, {"grid": {"seed": [0, 1]}})
    both = [ocljax.sweep(config, {"search": search}) for search in (None, "halving")]
    updates = [sum(run.counts["updates"] for run in sweep.runs) for sweep in both]
    best = [ocljax.leaderboard(sweep.runs)[0].metrics["avg_online"].mean for sweep in both]
    return {
        "stream": f"{name}, {config['metric']}",
        "settings": len(both[0].runs),
        "× fewer updates": updates[0] / updates[1],
        "exhaustive s": both[0].seconds["total"],
        "halving s": both[1].seconds["total"],
        "best": best[0],
        "found": best[1],
    }


def compare() -> list[dict]:
    pairs = itertools.product(FIRST_FOUR, ("realtime", "pds"))
    return _shown([_both_ways(", ".join(pair), config_for(*pair)) for pair in pairs])


def compare_on_text() -> list[dict]:
    """DistilBERT's adapters, on every 40th tweet of docs/findings.md."""
    tweets = pd.read_csv(Path(os.environ["OCLJAX_TEST_DATA"]) / "crisis_tweets.csv")[::40]
    config = {
        "data": {
            "source": tweets,
            "target": "kind",
            "text": "text",
            "time": "time",
            "ties": "ordered",
        },
        "model": {"name": "distilbert", "lora": 8, "max_tokens": 24},
        "protocol": "realtime",
        "method": "nbo",
        "metric": "accuracy",
        "batch_size": 8,
        "grid": {"optimizer.lr": [1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2]},
    }
    return _shown([_both_ways("tweets, realtime", config)])


def _shown(rows: list[dict]) -> list[dict]:
    shown = Table(*rows[0])
    for row in rows:
        shown.add_row(*(f"{v:.4g}" if isinstance(v, float) else str(v) for v in row.values()))
    Console(width=130).print(shown)
    return rows
