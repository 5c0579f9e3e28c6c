"""Small synthetic batches, and live models that tests share."""

import functools
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from ocljax.live.live_model import LiveModel

ROWS = 200
_SHARED = tempfile.TemporaryDirectory()


def batch(number, rows=ROWS):
    """`size` is a noisy sum of the features, and `kind` says whether it is large."""
    rng = np.random.default_rng(number)
    a, b = rng.normal(size=(2, rows)).round(3)
    shop = rng.choice(["north", "south", "east"], rows)
    size = 100 + 20 * (a - b + (shop == "east")) + rng.normal(0, 2, rows)
    return pd.DataFrame(
        {
            "id": [f"r{number}-{row}" for row in range(rows)],
            "day": pd.Timestamp("2024-01-01")
            + pd.to_timedelta(number * ROWS + np.arange(rows), "D"),
            "a": a,
            "b": b,
            "shop": shop,
            "size": size.round(2),
            "kind": np.where(size > 105, "=large", "small"),
        }
    )


def sales(number):
    """Four weeks of a panel. Each shop has its own level, and new customers keep coming."""
    rng, week = np.random.default_rng(number), np.arange(4).repeat(25) + 4 * number
    shop = np.tile(np.arange(25), 4)
    level = np.exp(shop / 5 + np.sin(week / 20 + shop) / 2)
    return pd.DataFrame(
        {
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(7 * week, "D"),
            "shop": [f"s{n}" for n in shop],
            "customer": [f"c{n}" for n in rng.integers(70, size=100) + 70 * max(number - 4, 0)],
            "share": rng.choice([1, 3], 100),
            "sold": rng.poisson(20 * level),
        }
    )


def scrambled(rows, column="kind"):
    return rows.assign(**{column: np.random.default_rng(0).permutation(rows[column])})


def written(rows, path):
    rows.to_csv(path, index=False)
    return str(path)


def config(path, target="kind"):
    return {
        "data": {
            "path": str(path),
            "target": target,
            "time": "day",
            "period": ROWS,
            "holdout": 0.25,
            "features": ["a", "b", "shop"],
            "regression_set": {"shop": "north"},
        },
        "protocol": {"name": "pds", "alpha": 1.0, "window": 2},
        "model": {"name": "linear"},
        "initial": {"epochs": 20, "optimizer": {"name": "adam", "lr": 0.03}},
        "method": {"name": "er-fifo", "epochs": 4},
        "live": {"id": "id"},
    }


@functools.cache
def _first_version(target):
    folder = Path(_SHARED.name)
    data = Path(written(batch(0), folder / "first.csv"))
    model = LiveModel.init(config(data, target), folder / target)
    data.unlink()
    return model.path


def copy_of_first_version(folder, target="kind"):
    """Every such model has been moved, and has lost its original data."""
    return LiveModel(shutil.copytree(_first_version(target), folder))


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def weights(model):
    return (model.path / f"versions/{model.version}/weights.safetensors").read_bytes()


def strict_json(text):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def typed_batch(number, rows=120):
    """With each kind of cell that formats 1 and 2 read in another way than later ones."""
    frame, rng = batch(number, rows), np.random.default_rng(number)
    hours = pd.to_timedelta(rng.integers(24, size=rows), "h")
    return frame.assign(
        day=(frame["day"] + hours).dt.tz_localize("Asia/Tokyo"),
        a=frame["a"].mask(frame.index % 9 == 0, -9.9).astype(np.float32),
        b=frame["b"].mask(frame.index == 5, 40),
        zip=rng.choice(["00501", "02134", "94105"], rows),
        weight=[f"{n} kg" for n in rng.integers(8, size=rows)],
        wait=pd.to_timedelta(rng.integers(9999, size=rows), "s").as_unit("ms"),
        region=pd.Categorical(rng.choice(["NA", "EU", "US", "AS", "AF", "+1", "1"], rows)),
        store=pd.Categorical(rng.integers(100, 104, rows)),
        size=frame["size"].mask(frame.index == 7, 5000),
    )
