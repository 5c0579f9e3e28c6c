"""Choosing each variant's rate on one seed, and scoring it on others."""

from pathlib import Path

import pandas as pd

import ocljax
from benchmarks.findings.studies import Study

TUNING_SEED = 100


def tuned_runs(study: Study, out: Path) -> pd.DataFrame:
    """A row for each variant and seed. Runs that `out` already holds are not repeated."""
    grid = {"optimizer.lr": list(study.rates), "seed": [TUNING_SEED]}
    trials = ocljax.sweep(study.config | {"runs": study.variants, "grid": grid}, out=out / "tuning")
    best: dict[tuple, dict] = {}
    for standing in ocljax.leaderboard(trials.runs):
        config = standing.runs[0].config
        chosen = {key: config[key] for key in ("method", "protocol", "optimizer")}
        best.setdefault(_variant(standing.runs[0]), chosen)
    final = {"runs": list(best.values()), "grid": {"seed": list(range(study.seeds))}}
    return pd.DataFrame(map(_row, ocljax.sweep(study.config | final, out=out / "final").runs))


def _variant(run: ocljax.Result) -> tuple[str, str, str, bool]:
    method, slow = run.config["method"], run.config["protocol"].get("complexity") in (1, "1")
    return run.name, method["name"], str(method.get("steps", 1)), slow


def _row(run: ocljax.Result) -> dict:
    variant = dict(zip(("name", "method", "steps", "slow"), _variant(run), strict=True))
    setting = {"rate": run.config["optimizer"]["lr"], "seed": run.config["seed"]}
    return variant | setting | run.metrics | {"blind": run.baselines["blind"]}
