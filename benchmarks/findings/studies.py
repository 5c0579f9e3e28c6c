"""The streams, and the methods that each study compares on them."""

from dataclasses import dataclass
from pathlib import Path

from ocljax.runner import run_spec

STREAMS = ("bike", "bike-2y", "tweets", "eurosat")
RIVALS = {
    "lwf": "4/3",
    "rwalk": "2",
    "mir": "5/2",
    "polrs": "3",
    "gss": "6",
}
# These cost more than ER, and so skip batches in a fast stream.
DEARER = ("der++", "a-gem", "iwms")
# The published intervals of 1,000 updates are longer than these streams.
INTERVALS = {"lwf": {"teacher_every": 100}, "rwalk": {"anchor_every": 100}}


@dataclass(frozen=True)
class Study:
    """Every variant is tried at every rate. A variant is a set of overrides of `config`.

    Attributes:
        untuned: Variants that run at the optimiser's default rate.
    """

    config: dict
    variants: list[dict]
    rates: tuple[float, ...]
    seeds: int = 5
    untuned: tuple[dict, ...] = ()


def stream(name: str, folder: Path) -> dict:
    """The config without a protocol or a method."""
    adam = {"name": "adam", "lr": 1e-3, "schedule": "constant"}
    shared = {"initial": {"epochs": 30, "batch_size": 32, "optimizer": adam}, "optimizer": adam}
    shared |= {"batch_size": 32}
    if name == "bike":
        return shared | {"data": {"source": "bike"}}
    if name == "bike-2y":
        categories = ["hr", "weekday", "weathersit"]
        numbers = ["workingday", "holiday", "temp", "atemp", "hum", "windspeed"]
        data = {"path": folder / "bike_2011_2012.csv", "target": "cnt", "task": "regression"}
        data |= {"time": "dteday", "ties": "ordered", "period": "month", "initial_periods": 2}
        data |= {"features": categories + numbers, "categorical": categories}
        data |= {"regression_set": {"hr": [7, 8, 17, 18], "workingday": [1]}}
        return shared | {"data": data}
    if name == "tweets":
        data = {"path": folder / "crisis_tweets.csv", "target": "kind", "text": "text"}
        data |= {"time": "time", "ties": "ordered", "period": 1000, "initial_periods": 3}
        data |= {"regression_set": {"event": ["2012_Italy_earthquakes"]}}
        model = {"name": "distilbert", "freeze": True, "max_tokens": 64}
        return shared | {"data": data, "model": model, "initial": shared["initial"] | {"epochs": 5}}
    data = {"source": "images", "path": folder / "eurosat" / "manifest.csv", "image": "path"}
    data |= {"time": "order", "period": 500, "initial_periods": 2}
    data |= {"regression_set": {"order": {"max": 30}}}
    return shared | {"data": data, "model": {"name": "resnet18", "freeze": True}}


def adam_rates(name: str) -> tuple[float, ...]:
    """DistilBERT's wide head does best at lower rates than the other models."""
    return (1e-5, 3e-5, 1e-4, 3e-4, 1e-3) if name == "tweets" else (1e-4, 3e-4, 1e-3, 3e-3, 1e-2)


def methods(name: str, folder: Path) -> Study:
    """Findings 1 to 3."""
    epochs, alpha = (3, 0.2) if name == "tweets" else (10, 0.5)
    plain = ("nbo", "er-fifo", "er-fifo-rw", "mir", "maxloss", "gem-pds")
    chosen = [{"name": method} for method in plain]
    chosen += [{"name": "l2reg", "lbd": lbd} for lbd in (0.01, 0.1)]
    every = 10 if name == "tweets" else 1
    chosen += [{"name": "ewc", "lbd": lbd, "fisher_every": every} for lbd in (0.01, 0.1)]
    variants = [{"method": "fbo"}, *({"method": one | {"epochs": epochs}} for one in chosen)]
    config = stream(name, folder) | {"protocol": {"name": "pds", "alpha": alpha}}
    return Study(config, variants, adam_rates(name))


def unlabelled(name: str, folder: Path) -> Study:
    """Findings 4 and 5, with few labels."""
    epochs = 3 if name == "tweets" else 10
    chosen = ["FBO", f"NBO-{epochs}", *(f"NBO-PL-{virtual}-{epochs}" for virtual in (0, 1, 10))]
    config = stream(name, folder) | {"protocol": {"name": "pds", "alpha": 0.1}}
    return Study(config, [{"method": one} for one in chosen], adam_rates(name))


def fixmatch(name: str, folder: Path) -> Study:
    """Finding 4's second half. Augmented views need the whole network to be trained."""
    config = stream(name, folder) | {"protocol": {"name": "pds", "alpha": 0.1, "window": 1}}
    config["data"] |= {"period": 1000, "initial_periods": 1, "regression_set": None}
    config |= {"model": "resnet18", "initial": config["initial"] | {"epochs": 3}}
    chosen = ["FBO", "NBO-5", "NBO-PL-5-1", "NBO-FM-5-1"]
    return Study(config, [{"method": one} for one in chosen], (1e-4, 3e-4, 1e-3), seeds=3)


def realtime(name: str, folder: Path) -> Study:
    """ER with each rival's steps, and the rivals, on a fast stream and on a slow one."""
    config = stream(name, folder) | {"protocol": {"name": "realtime", "memory": 1000}}
    config |= {"optimizer": {"name": "sgd", "momentum": 0.9, "weight_decay": 1e-4}}
    config |= {"batch_size": 32 if name == "tweets" else 10}
    if "regression_set" in config["data"]:
        config["data"] |= {"regression_set": None}
    chosen = [{"name": rival, **INTERVALS.get(rival, {})} for rival in RIVALS]
    chosen += [{"name": "er", "steps": steps} for steps in RIVALS.values()]
    variants = [{"method": "er"}] + [{"method": "er-ace"}] * (name != "bike-2y")
    variants += [
        {"method": one, "protocol.complexity": complexity}
        for one in chosen
        for complexity in ("published", 1)
    ]
    return Study(config, variants, (3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1))


def further(name: str, folder: Path) -> Study:
    """The same question for the later methods, whose complexity is measured on each model."""
    if name == "mnist":
        data = {"path": folder / "mnist_5k.parquet", "target": "digit", "task": "classification"}
        config = {"data": data | {"scenario": "class-incremental", "classes": list(range(10))}}
        config |= {"model": {"name": "mlp", "hidden": [400, 400]}, "batch_size": 10}
        config |= {"protocol": {"name": "realtime", "memory": 500}}
        config |= {"optimizer": {"name": "sgd", "momentum": 0}}
        rates = (0.01, 0.03, 0.1, 0.3)
    else:
        earlier = realtime(name.removesuffix("-late"), folder)
        config, rates = earlier.config, earlier.rates
        config["protocol"] |= {"label_delay": 50 * name.endswith("-late")}
    chosen = [{"name": method} for method in ("er", *DEARER, "ncm", "slda")]
    chosen += [{"name": "ema", "base": "er", "decay": decay} for decay in (0.9, 0.99)]
    chosen += [{"name": "shrink-perturb", "base": "er"}]
    if name == "bike-2y":
        chosen = [one for one in chosen if one["name"] not in ("iwms", "ncm", "slda")]
    dearer = [one for one in chosen if one["name"] in DEARER]
    costs = {str(run_spec(config, {"method": one}).functions.cost.complexity) for one in dearer}
    slow = [*dearer, *({"name": "er", "steps": steps} for steps in sorted(costs))]
    variants = [{"method": one, "protocol.complexity": "measured"} for one in chosen]
    variants += [{"method": one, "protocol.complexity": 1} for one in slow]
    for variant in variants:
        # With its own reservoir, DER++ would lose on a drifting stream for that reason alone.
        if variant["method"]["name"] == "der++" and name != "mnist":
            variant["protocol.eviction"] = "fifo"
    return Study(config, variants, rates)


def mixture(name: str, folder: Path) -> Study:
    """An untuned mixture beside tuned ER and PoLRS, with nothing skipped and at equal compute."""
    earlier, mixed = further(name, folder), {"name": "mixture", "base": "er"}
    cost = str(run_spec(earlier.config, {"method": mixed}).functions.cost.complexity)

    def at_both_speeds(*methods: dict | str) -> list[dict]:
        return [
            {"method": one, "protocol.complexity": c} for c in ("measured", 1) for one in methods
        ]

    variants = at_both_speeds("er", "polrs", {"name": "er", "steps": cost})
    return Study(earlier.config, variants, earlier.rates, untuned=(*at_both_speeds(mixed),))


STUDIES = {
    "methods": (methods, STREAMS),
    "unlabelled": (unlabelled, STREAMS),
    "fixmatch": (fixmatch, ("eurosat",)),
    "realtime": (realtime, STREAMS),
    "further": (further, ("bike", "bike-late", "bike-2y", "mnist")),
    "mixture": (mixture, ("bike", "bike-late", "bike-2y")),
}
