"""A sweep's winners, as configs that are ready to run."""

from collections.abc import Iterator
from typing import Any

from ocljax.results.leaderboard import Standing, champions, comparable, leaderboard, seeds_of
from ocljax.results.sweep import Sweep

_FRESH_SEEDS = 5


def winning_configs(sweep: Sweep) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield file names and configs: each leaderboard's best run, then each method's best."""
    boards = [leaderboard(runs, sweep.select_on) for runs in comparable(sweep.runs)]
    for number, (best, *_) in enumerate(boards, 1):
        if best.metrics:
            yield f"best{f'-{number}' * (number > 1)}.yaml", best.runs[0].config
    configs = [_without_seeds(best) for board in boards for best in champions(board)]
    if configs:
        shared = {k: v for k, v in configs[0].items() if all(c.get(k) == v for c in configs)}
        runs = [{k: v for k, v in config.items() if k not in shared} for config in configs]
        first = 1 + max(run.config["seed"] for run in sweep.runs)
        grid = {"seed": list(range(first, first + _FRESH_SEEDS))}
        yield "best-per-method.yaml", shared | {"runs": runs, "grid": grid}


def _without_seeds(standing: Standing) -> dict[str, Any]:
    """Return the setting's config without `seed`.

    `data.seed` is dropped too if it only followed `seed`, as a scenario's class order does.
    """
    config = {key: value for key, value in standing.runs[0].config.items() if key != "seed"}
    if all(seed == data_seed for seed, data_seed in map(seeds_of, standing.runs)):
        is_usual = standing.runs[0].by_task or not config["data"].get("seed")
        config["data"] = {k: v for k, v in config["data"].items() if k != "seed" or not is_usual}
    return config
