"""`label_delay` and `reuse_heldout` under pds: which labels each period learns from."""

import jax
import numpy as np
import optax
import pandas as pd
import pytest

import ocljax

DAYS = pd.date_range("2024-01-01", periods=70).repeat(2)
FRAME = pd.DataFrame({"day": DAYS, "row": np.arange(140), "y": np.sin(np.arange(140))})
WEEK = FRAME.row // 14


def config_for(frame=FRAME, **protocol):
    data = {"source": frame, "target": "y", "time": "day", "period": "week", "holdout": 0}
    data |= {"features": ["row"]}
    return {"data": data, "protocol": {"alpha": 1, **protocol}, "model": "linear", "batch_size": 8}


def new_rows(config):
    """The ids that each period gives to a method as new."""
    seen = {}

    def record(position, ids):
        seen.setdefault(int(position) + 1, []).extend(ids[ids >= 0].tolist())

    def listening():
        def update(learner, state, extra, batches, key):
            jax.debug.callback(record, learner.clock.position, batches["new"].ids)
            return state, extra, {"loss": 0.0}

        return ocljax.Method(update=update, row_ids=True)

    ocljax.run(config | {"method": listening})
    return {period: sorted(ids) for period, ids in seen.items()}


def test_a_fixed_delay_also_keeps_the_latest_history_from_the_first_model():
    config = config_for(label_delay=2)
    config["data"] |= {"initial_periods": 4}
    assert new_rows(config) == {t: [*FRAME.row[t + 1 == WEEK]] for t in range(1, 7)}
    changed = FRAME.assign(y=FRAME.y.where(WEEK < 2, 9))
    first = [
        ocljax.run(config, {"data.source": frame, "save": "predictions"}).predictions.prediction[
            :14
        ]
        for frame in (FRAME, changed)
    ]
    pd.testing.assert_series_equal(*first)


def test_a_column_of_dates_is_that_delay_and_so_is_the_pure_layers():
    frame = FRAME.assign(known=FRAME.day + pd.to_timedelta(14 * (WEEK > 0), "D"))
    by_number, by_date = (ocljax.run(config_for(frame, label_delay=d)) for d in (2, "known"))
    curves = [run.curves["online_mae"] for run in (by_number, by_date, ocljax.run(config_for()))]
    assert curves[0] == curves[1] != curves[2]
    stream, key, model = ocljax.load_stream(config_for()), jax.random.key(0), ocljax.linear(1)
    protocol = ocljax.pds(
        model, ocljax.er_fifo(), optax.adam(1e-2), batch_size=8, alpha=1, label_delay=2
    )
    state = protocol.init(key, stream, ocljax.fit(key, stream, model, optax.adam(1e-2)))
    found = protocol.metrics(jax.jit(protocol.run)(state, stream)[1])["avg_online_mae"]
    assert float(found) == pytest.approx(by_number.metrics["avg_online_mae"], rel=1e-4)


class Listener:
    fits = []  # noqa: RUF012

    def fit(self, x, y):
        self.fits.append(sorted(y))
        self.columns = x.dtypes if hasattr(x, "dtypes") else None
        Listener.last = self

    def predict(self, x):
        return np.zeros(len(x))


def test_an_estimator_gets_exactly_the_labels_that_are_known():
    waits = np.random.default_rng(0).integers(30, size=140) * (FRAME.row > 3)
    frame = FRAME.assign(known=FRAME.day + pd.to_timedelta(waits, "D"), shop=[*"ab"] * 70)
    config = config_for(frame, label_delay="known")
    config["data"] |= {"features": ["row", "shop"]}
    Listener.fits.clear()
    ocljax.run(config | {"method": {"name": "retrain", "estimator": Listener, "frame": True}})
    assert Listener.fits == [sorted(frame.y[frame.known < DAYS[14 * t]]) for t in range(1, 10)]
    assert Listener.last.columns.iloc[0] == "category"
    assert {"weekday", "days"} < set(Listener.last.columns.index)


def test_early_labels_wait_for_half_of_their_period():
    waits = np.where(WEEK == 1, np.where(FRAME.row % 14 < 3, 7, 14), 0)
    frame = FRAME.assign(known=FRAME.day + pd.to_timedelta(waits, "D"))
    seen = new_rows(config_for(frame, label_delay="known"))
    assert (seen[2], seen[3]) == ([*range(28, 42)], [*range(14, 28), *range(42, 56)])


def test_reused_held_out_rows_come_once_their_window_has_passed():
    config = config_for(window=2)
    config["data"] |= {"holdout": 0.5}
    plain, reused = (
        new_rows(config),
        new_rows(config | {"protocol": config["protocol"] | {"reuse_heldout": True}}),
    )
    for period in range(3, 10):
        held = set(FRAME.row[period - 2 == WEEK]) - set(plain[period - 2])
        assert reused[period] == sorted({*plain[period], *held})


@pytest.mark.parametrize(
    ("known", "changes", "message"),
    [
        (FRAME.day.where(FRAME.row != 20), {}, "is no date, though the row has a label"),
        (3, {}, "same kind as data.time"),
        (FRAME.day, {"data.time": None, "data.period": 14}, "order of a data.time"),
        (FRAME.day + pd.Timedelta(days=9), {}, "No label is known by the end of period 0"),
    ],
)
def test_bad_dates_are_refused(known, changes, message):
    with pytest.raises(ocljax.InputError, match=message):
        ocljax.run(config_for(FRAME.assign(known=known), label_delay="known"), changes)
