"""`python -m benchmarks.mixture`: the default mixture beside each of its members, run alone.

No batch is skipped. The best member is chosen in hindsight.
"""

import argparse
import statistics

import ocljax
from benchmarks.recipe.in_ocljax import config_for
from benchmarks.recipe.streams import STREAMS, Stream
from ocljax.runner import run_spec


def compare(
    stream: Stream, protocol: str, model: str, seeds: list[int]
) -> tuple[float, float, float]:
    """The mean scores of the mixture and of its best member, and that member's multiple."""
    config = config_for(stream, protocol, model)
    config["protocol"] |= {"complexity": 1} if protocol == "realtime" else {}
    plain = run_spec(config).config.to_dict()
    mixture = {"method": {"name": "mixture", "base": plain["method"]}, "grid": {"seed": seeds}}
    mixed = ocljax.sweep(config | mixture).runs
    rates = {rate * plain["optimizer"]["lr"]: rate for rate in mixed[0].config["method"]["rates"]}
    alone = ocljax.sweep(config | {"grid": {"optimizer.lr": list(rates), "seed": seeds}}).runs
    best = ocljax.leaderboard(alone)[0].runs
    means = (statistics.mean(run.metrics["avg_online"] for run in runs) for runs in (mixed, best))
    return *means, rates[best[0].config["optimizer"]["lr"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", nargs="+", default=list(STREAMS), choices=list(STREAMS))
    parser.add_argument("--model", default="mlp", choices=("mlp", "tabular"))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    for stream in map(STREAMS.get, options.streams):
        for protocol in ("pds", "realtime"):
            mixed, best, rate = compare(stream, protocol, options.model, [*range(options.seeds)])
            lead = (1 - mixed / best) * (1 if stream.is_regression else -1)
            print(
                f"{stream.name}, {protocol}, {stream.metric}: the mixture {mixed:.5g}, the member "
                f"at ×{rate:g} {best:.5g}, a lead of {lead:+.1%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
