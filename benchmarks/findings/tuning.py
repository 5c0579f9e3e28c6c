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
    for run in (standing.runs[0] for standing in ocljax.leaderboard(trials.runs)):
        chosen = {key: run.config[key] for key in ("method", "protocol", "optimizer")}
        best.setdefault(_variant(run), chosen)
    in_order = [best[variant] for variant in dict.fromkeys(map(_variant, trials.runs))]
    final = {"runs": [*in_order, *study.untuned], "grid": {"seed": list(range(study.seeds))}}
    return pd.DataFrame(map(_row, ocljax.sweep(study.config | final, out=out / "final").runs))


def _variant(run: ocljax.Result) -> tuple[str, str, str, bool]:
    method, slow = run.config["method"], run.config["protocol"].get("complexity") in (1, "1")
    epochs = method.get("epochs", method.get("epochs_r"))
    # Epochs differ between streams, so the label leaves them out.
    label = "".join(run.name.rsplit(f"-{epochs}", 1))
    label += f"-{method['decay']}" if "decay" in method else ""
    return label, method["name"], str(method.get("steps", 1)), slow


def _row(run: ocljax.Result) -> dict:
    variant = dict(zip(("label", "method", "steps", "slow"), _variant(run), strict=True))
    setting = {"rate": run.config["optimizer"]["lr"], "seed": run.config["seed"]}
    setting |= {"complexity": run.complexity and run.complexity["exact"]}
    return variant | setting | run.metrics | {"blind": run.baselines["blind"]}
