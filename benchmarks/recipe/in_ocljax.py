"""ocljax at its defaults, with every label revealed and no row held out."""

import pandas as pd
from sklearn.metrics import log_loss, roc_auc_score

import ocljax
from benchmarks.recipe.streams import BATCH, STREAMS, Stream
from ocljax.runner import run_spec


def config_for(stream: Stream, protocol: str) -> dict:
    config = stream.config() | {"model": "tabular", "protocol": {"name": protocol, "alpha": 1}}
    config["data"]["holdout"] = 0
    return config | ({"batch_size": BATCH} if protocol == "realtime" else {})


def run(stream: Stream, protocol: str, seed: int, **changes: object) -> ocljax.Result:
    return ocljax.run(config_for(stream, protocol), {"seed": seed, **changes})


def warmup(stream: Stream) -> int:
    """The leading rows that are not scored in real time."""
    return run_spec(config_for(stream, "realtime")).data.dataset.warmup


def history(stream: Stream, protocol: str) -> pd.DataFrame:
    """The columns that tell `tabular` of recent labels."""
    columns = pd.DataFrame(run_spec(config_for(stream, protocol)).data.dataset.x.right, dtype=float)
    return columns.loc[:, columns.std() > 0].add_prefix("history_")


def hotel_by_day(seed: int, **changes: object) -> dict[str, float]:
    """May and June 2016, in 61 batches of about 46 bookings."""
    rows = STREAMS["hotel"].rows().query("booked < '2016-07-01'")
    config = config_for(STREAMS["hotel"], "pds") | {"save": "predictions", "seed": seed}
    days = rows.booked[rows.booked < "2016-05-01"].nunique()
    config["data"] |= {"source": rows, "period": "day", "initial_periods": days}
    del config["data"]["path"]
    found = ocljax.run(config, changes).predictions
    pair = found.target, found.probability_1
    return {"AUC": roc_auc_score(*pair), "log loss": log_loss(*pair)}
