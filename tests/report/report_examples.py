"""Results made by hand, so that a test states every number that it depends on."""

import statistics

from ocljax.results.result import Result
from ocljax.results.sweep import Sweep


def run(
    name="NBO-10",
    online=(0.8, 0.8),
    *,
    method=None,
    seed=0,
    reg=(0.7, 0.6),
    blind=0.3,
    metric="accuracy",
    source="bike",
    lr=0.01,
    metrics=None,
    config=None,
    **fields,
):
    worst = max if metric in ("mae", "rmse") else min
    periods = len(online)
    scores = [score for score in online if score is not None]
    document = {
        "id": f"{name}-{seed}-{lr}",
        "name": name,
        "status": "ok",
        "diverged_at": None,
        "oracle": False,
        "config": {
            "data": {"source": source},
            "protocol": {"name": "pds"},
            "model": {"name": "mlp"},
            "initial": {"epochs": 1},
            "method": method or {"name": name.rstrip("-0123456789").lower()},
            "optimizer": {"lr": lr},
            "batch_size": 32,
            "seed": seed,
        }
        | (config or {}),
        "metric": metric,
        "metrics": {
            "avg_online": statistics.fmean(scores) if scores else None,
            "worst_recent": worst(scores, default=None),
            "worst_reg": worst(reg) if reg else None,
            "avg_time": 0.5,
        }
        | (metrics or {}),
        "baselines": {"blind": blind, "blind_k": 1},
        "counts": {"rows": 100, "batches": periods, "trained_batches": periods, "updates": 1200},
        "seconds": {"shared_by": 1},
        "curves": {
            "period": list(range(1, periods + 1)),
            "online": list(online),
            "recent": [None, *online[1:]],
            "reg": list(reg or [None] * periods),
            "blind": [blind] * periods,
        },
        "complexity": None,
        "data": {"fingerprint": "f", "classes": ["a", "b"]},
        "environment": {},
        "notes": [],
    }
    return Result(**document | fields)


def seeds(name, *scores, **options):
    return [run(name, (score, score), seed=seed, **options) for seed, score in enumerate(scores)]


def diverged(name="NBO-10", **options):
    sound = run(name, **options).to_dict()
    return Result(
        **sound
        | {
            "status": "diverged",
            "diverged_at": 3,
            "metrics": dict.fromkeys(sound["metrics"]),
            "curves": {curve: [] for curve in sound["curves"]},
            "notes": ["The run diverged after 3 updates."],
        }
    )


def realtime(name, score, complexity=1, batch_size=10):
    return run(
        name,
        (score, score),
        config={"protocol": {"name": "realtime"}, "batch_size": batch_size},
        metrics={"worst_recent": None, "worst_reg": None, "avg_time": None},
        curves={"batch": [30, 60], "online": [score, score], "backward_transfer": [score] * 4},
        counts={"rows": 600, "batches": 60, "trained_batches": 60 // complexity, "updates": 60},
        complexity={"value": float(complexity), "exact": str(complexity), "published": None},
    )


def sweep(*runs, select_on=None):
    return Sweep(runs=list(runs), seconds={}, programs=1, select_on=select_on)
