"""What a live model serves with its gate and without, and which damaged batches it holds back.

`OCLJAX_TEST_DATA` names a folder whose `streams/` holds the files that docs/tables.md lists.
"""

import argparse
import itertools
import json
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import ocljax
from benchmarks.recipe.streams import STREAMS, Stream

Damage = Callable[[pd.DataFrame], pd.DataFrame]

# Two telling numeric features of each stream. Parking and avocado have only one.
KEYS = {
    "bike": ("hr", "temp"),
    "pollution": ("DEWP", "TEMP"),
    "elec": ("nswprice", "nswdemand"),
    "flights": ("humid", "sched_dep_time"),
    "houses": ("grade", "sqft_living"),
    "parking": ("Capacity", "Capacity"),
    "ozone": ("x55", "x40"),
    "traffic": ("clouds_all", "temp"),
    "avocado": ("price", "price"),
    "hotel": ("total_of_special_requests", "lead_time"),
}
_AFTER_A_CHANGE = 5


def periods_of(stream: Stream) -> list[pd.DataFrame]:
    rows = stream.rows()
    return [part.reset_index(drop=True) for _, part in rows.groupby(stream.periods(rows))]


def config_for(stream: Stream, model: str, seed: int) -> dict:
    config = stream.config() | {"model": model, "seed": seed}
    config["data"] |= {"seed": seed}
    return config


def started(config: dict, first: list[pd.DataFrame], at: Path, **live: object) -> ocljax.LiveModel:
    at.mkdir()
    pd.concat(first).to_csv(at / "first.csv", index=False)
    return ocljax.LiveModel.init(
        config | {"live": live}, at / "model", {"data.path": at / "first.csv"}
    )


def copied(model: ocljax.LiveModel) -> ocljax.LiveModel:
    """Links will do, since no stored file is ever changed in place."""
    shutil.rmtree(path := model.path.with_name("copy"), ignore_errors=True)
    return ocljax.LiveModel(shutil.copytree(model.path, path, copy_function=os.link))


def served(model: ocljax.LiveModel, rows: pd.DataFrame, stream: Stream) -> float:
    table = model.predict(rows)
    return stream.score(
        table.iloc[:, -1] if stream.metric == "roc_auc" else table.prediction, rows[stream.target]
    )


def damages(stream: Stream, random: np.random.Generator) -> Iterator[tuple[str, str, Damage]]:
    """Each kind's name, a strength, and the function that does it."""
    y, (key, other) = stream.target, KEYS[stream.name]

    def change(column: str, share: float, new: Callable[[pd.Series], object]) -> Damage:
        def damage(rows: pd.DataFrame) -> pd.DataFrame:
            hit = random.permutation(len(rows)) < round(share * len(rows))
            cells = rows[column].astype(float)
            cells[hit] = new(cells[hit])
            return rows.assign(**{column: cells})

        return damage

    def shuffled(cells: pd.Series) -> np.ndarray:
        return random.permutation(cells.to_numpy())

    for share in (0.3, 1):
        yield "feature empty", f"{share:.0%}", change(key, share, lambda _: np.nan)
        yield "feature stuck at 0", f"{share:.0%}", change(key, share, lambda _: 0)
        yield "feature shuffled", f"{share:.0%}", change(key, share, shuffled)
    for share in (0.03, 0.3):
        yield "feature -999", f"{share:.0%}", change(other, share, lambda _: -999)
    for factor in (0.01, 3, 100):
        scaled = change(other, 1, lambda cells, factor=factor: cells * factor)
        yield "feature's unit", f"×{factor}", scaled
        yield "feature's unit, no labels", f"×{factor}", lambda r, f=scaled: f(r).drop(columns=y)
    yield "features swapped", "two", lambda rows: rows.rename(columns={key: other, other: key})
    for share in (0.2, 0.5, 1):
        yield "targets shuffled", f"{share:.0%}", change(y, share, shuffled)
    for by in (3, 100):
        yield "targets slipped", f"{by} rows", lambda r, by=by: r.assign(**{y: np.roll(r[y], by)})
    for share in (0.2, 0.5, 1):
        yield "targets set to 0", f"{share:.0%}", change(y, share, lambda _: 0)
    if stream.metric == "mae":
        for share in (0.003, 0.03):
            yield "targets -9999", f"{share:.1%}", change(y, share, lambda _: -9999)
        for factor in (0.1, 0.5, 2, 1000):
            yield "targets' unit", f"×{factor}", change(y, 1, lambda cells, f=factor: cells * f)
    else:
        for share in (0.2, 0.5, 1):
            yield "classes swapped", f"{share:.0%}", change(y, share, lambda cells: 1 - cells)
        yield "a class unlabelled", "all", change(y, 1, lambda cells: cells.where(cells == 0))


def tried(model: ocljax.LiveModel, rows: pd.DataFrame, after: pd.DataFrame, stream: Stream) -> dict:
    """With the gate off, one training gives both its verdict and what promotion would do."""
    event = (copy := copied(model)).update(rows, {"live.gate": False})
    following = None if event.diverged else served(copy, after, stream)
    return {"held": bool(event.reasons), "reasons": event.reasons, "next": following}


def damaged(
    model: ocljax.LiveModel, rows: pd.DataFrame, after: pd.DataFrame, stream: Stream, seed: int
) -> Iterator[dict]:
    honest, bare = (
        tried(model, each, after, stream) for each in (rows, rows.drop(columns=stream.target))
    )
    for kind, strength, damage in damages(stream, np.random.default_rng(seed)):
        outcome = tried(model, batch := damage(rows), after, stream)
        # What the lack of labels costs is no part of the damage.
        usual = (honest if stream.target in batch else bare)["next"]
        loss = 1 if outcome["next"] is None else (outcome["next"] / usual - 1) * -stream.sign
        yield {
            "trial": "damaged",
            "kind": f"{kind}, {strength}",
            "harmful": bool(loss >= 0.1),
        } | outcome


def lasting(model: ocljax.LiveModel, periods: list[pd.DataFrame], stream: Stream) -> Iterator[dict]:
    """The target, or a feature, is 1.6 times as large from now on."""
    for column in [KEYS[stream.name][1], *[stream.target] * stream.is_regression]:
        copy = copied(model)
        events = [copy.update(rows.assign(**{column: 1.6 * rows[column]})) for rows in periods]
        runs = itertools.groupby(event.status == "held_back" for event in events)
        longest = max((len(list(run)) for is_held, run in runs if is_held), default=0)
        reasons = [event.reasons for event in events]
        yield {"trial": "lasting", "column": column, "in_a_row": longest, "reasons": reasons}


def trials(stream: Stream, config: dict, first: int, harm: bool, at: Path) -> Iterator[dict]:
    """The stream from `first` periods of history. With `harm`, copies get damage along the way."""
    periods, seed = periods_of(stream), config["seed"]
    model, ungated = started(config, periods[:first], at / "gated"), None
    harmed = np.random.default_rng(seed).integers(
        first, max(len(periods) - _AFTER_A_CHANGE, first) + 1
    )
    for number, rows in list(enumerate(periods))[first:]:
        if harm and number == harmed:
            yield from damaged(model, rows, periods[number + 1], stream, seed)
            yield from lasting(model, periods[number : number + _AFTER_A_CHANGE], stream)
        found = {"trial": "honest", "gated": served(model, rows, stream)}
        found["ungated"] = served(ungated, rows, stream) if ungated else found["gated"]
        if not stream.is_regression:
            hits = model.predict(rows).prediction.astype(float) == rows[stream.target]
            found |= {
                "accuracy": hits.mean(),
                "estimated": model.monitor(rows).to_dict()["estimated"],
            }
        event = model.update(rows)
        # Until the gate holds a batch back, the model without it is the same one.
        if event.status == "held_back" and not ungated:
            ungated = ocljax.LiveModel(shutil.copytree(model.path, at / "ungated"))
        if ungated:
            ungated.update(rows, {"live.gate": False})
        yield found | {
            "online": event.online[stream.metric],
            "held": event.status == "held_back",
            "reasons": event.reasons,
        }
    changes = {"data.initial_periods": first, "protocol": {"alpha": 1, "reuse_heldout": True}}
    yield {"trial": "backtest", "online": ocljax.run(config, changes).metrics["avg_online"]}


def summarise(found: pd.DataFrame) -> None:
    for (name, first), own in found.groupby(["stream", "first"], sort=False):
        honest, promised = own[own.trial == "honest"], own[own.trial == "backtest"].online.item()
        pairs = (honest.gated.mean(), honest.ungated.mean()), (honest.online.mean(), promised)
        to_ungated, to_backtest = (STREAMS[name].sign * (a / b - 1) for a, b in pairs)
        print(
            f"{name} from {first}: served {pairs[0][0]:.5g}, {to_ungated:+.1%} beside no gate and "
            f"{to_backtest:+.1%} beside the backtest; held {honest.held.sum()} of {len(honest)}"
        )
    if "harmful" in found:
        harmful = found[found.harmful.eq(True)]
        print(f"Harmful batches held: {harmful.held.sum()} of {len(harmful)}")
        print(
            *(f"  missed: {t.stream}, {t.kind}" for t in harmful.itertuples() if not t.held),
            sep="\n",
        )
        print("Most held in a row after a lasting change:", *found.in_a_row.dropna().astype(int))
    if "estimated" in found:
        rated = found.dropna(subset="estimated")
        estimated, accuracy = pd.DataFrame([*rated.estimated]), rated.accuracy.to_numpy()
        error, stale = (abs(estimated[name] - accuracy).mean() for name in ("score", "usual"))
        inside = ((estimated.low <= accuracy) & (accuracy <= estimated.high)).mean()
        print(
            f"Over {len(rated)} batches the estimate is off by {error:.4f}, and the held-out "
            f"accuracy by {stale:.4f}. {inside:.0%} are inside the interval."
        )


def with_late_labels(model_name: str, seed: int, at: Path) -> None:
    """Hotel bookings, with outcomes on their real dates, beside LightGBM on the same labels."""
    import lightgbm

    stream, scores = STREAMS["hotel"], []
    rows = stream.rows()
    own, x, y = stream.periods(rows), stream.features(rows, calendar=False), rows[stream.target]
    starts = rows.groupby(own)[stream.time].min()[1:]
    due = np.maximum(own, starts.searchsorted(rows.known, "right"))
    known = rows.assign(**{stream.target: y.where(due < stream.initial)})
    model = started(
        config_for(stream, model_name, seed), [known[own < stream.initial]], at / "late", id="id"
    )
    for period in range(stream.initial, own.max() + 1):
        now, past = own == period, due < period
        trees = lightgbm.train(
            {"objective": "binary", "verbosity": -1}, lightgbm.Dataset(x[past], y[past])
        )
        chances = model.predict(rows[now]).iloc[:, -1], trees.predict(x[now])
        scores.append(
            [*(stream.score(p, y[now]) for p in chances), chances[0].mean(), y[now].mean()]
        )
        model.update(rows[now].drop(columns=stream.target))
        model.label(rows[due == period][["id", stream.target]])
    ours, theirs, chance, share = np.mean(scores, 0)
    held = sum(event.status == "held_back" for event in model.history())
    print(f"Served AUC {ours:.3f}, and LightGBM's {theirs:.3f}. {held} files were held back.")
    print(f"The mean probability is {chance:.2f}, and the true share {share:.2f}.")


def time_predictions(model_name: str, at: Path) -> None:
    periods = periods_of(STREAMS["bike"])
    model = started(config_for(STREAMS["bike"], model_name, 0), periods[:12], at / "timed")
    many = pd.concat(periods).sample(100_000, replace=True, random_state=0)
    many.to_csv(at / "many.csv", index=False)
    sources = {
        "100,000 rows, CSV": (at / "many.csv", 5),
        "100,000 rows, data frame": (many, 5),
        "one row, data frame": (many[:1], 100),
        "one row, dict": (many[:1].to_dict("records")[0], 100),
    }
    for name, (source, repeats) in sources.items():
        seconds = [_seconds(model.predict, source) for _ in range(repeats + 1)]
        print(f"{name}: {1000 * statistics.median(seconds[1:]):.2f} ms", flush=True)


def time_updates(model_name: str, at: Path) -> None:
    stream = STREAMS["pollution"]
    first, *batches = (rows for _, rows in stream.rows().groupby(lambda row: row // 400))
    model = started(config_for(stream, model_name, 0), [first], at / "updated", gate=False)
    seconds = [_seconds(model.update, rows) for rows in batches]
    for last in (10, 50, 100):
        print(f"Updates {last - 9} to {last}: {statistics.median(seconds[last - 10 : last]):.2f} s")


def _seconds(function: Callable, argument: object) -> float:
    start = time.perf_counter()
    function(argument)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", default="served", choices=("served", "late", "speed"))
    parser.add_argument("--model", default="tabular")
    parser.add_argument("--streams", nargs="+", default=list(KEYS), choices=list(KEYS))
    parser.add_argument(
        "--harm",
        nargs="*",
        default=["one", "half"],
        choices=("one", "half"),
        help="the starts that get damage",
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="a JSON Lines file for every trial")
    options, found = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as at:
        if options.part == "late":
            return with_late_labels(options.model, options.seed, Path(at))
        if options.part == "speed":
            time_updates(options.model, Path(at))
            return time_predictions(options.model, Path(at))
    for stream, start in itertools.product(map(STREAMS.get, options.streams), ("one", "half")):
        first = 1 if start == "one" else len(periods_of(stream)) // 2
        config = config_for(stream, options.model, options.seed)
        with tempfile.TemporaryDirectory() as at:
            each = trials(stream, config, first, start in options.harm, Path(at))
            found += [{"stream": stream.name, "first": first} | trial for trial in each]
        if options.out:
            options.out.write_text("".join(json.dumps(trial) + "\n" for trial in found))
    summarise(pd.DataFrame(found))


if __name__ == "__main__":
    main()
