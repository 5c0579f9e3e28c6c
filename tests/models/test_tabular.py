"""The table recipe: what it can learn, and that it never sees a label before its time."""

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from sklearn.metrics import balanced_accuracy_score
from tiny import cli, config_for, outcome, write_config, write_table

import ocljax
from ocljax.config.methods import METHODS, protocols_of
from ocljax.core.randomness import seed_of
from ocljax.core.task import Task
from ocljax.runner import run_spec

SIZE, WARMUP = 10, 100


def wandering(rows=600):
    """`y` is each shop's own slow walk, so only recent labels tell of it."""
    rng = np.random.default_rng(0)
    shop = rng.integers(3, size=rows)
    walks = np.sin(np.arange(rows)[:, None] / [23, 31, 47] + [0, 2, 4])
    y = 50 + 10 * walks[np.arange(rows), shop] + rng.normal(size=rows)
    return pd.DataFrame({"a": rng.normal(size=rows), "shop": np.array([*"xyz"])[shop], "y": y})


def in_real_time(frame, **protocol):
    return {
        "data": {"source": frame, "target": "y"},
        "protocol": {"name": "realtime", "warmup": WARMUP, **protocol},
        "model": {"name": "tabular", "hidden": [16]},
        "batch_size": SIZE,
        "metric": "mae",
        "save": ["predictions"],
    }


def by_period(frame, period, **rest):
    data = {"source": frame, "target": "y", "period": period, "holdout": 0}
    model = {"name": "tabular", "hidden": [16]}
    return {"data": data, "protocol": {"name": "pds", "alpha": 1}, "model": model, **rest}


def predicted(config):
    return ocljax.run(config).predictions.set_index("row").prediction


def inputs(config):
    x = run_spec(config).data.dataset.x
    return x[np.arange(x.shape[0])]


def with_targets(frame, rows, value=500.0):
    return frame.assign(y=frame.y.mask(frame.index.isin(rows), value))


def test_recent_labels_follow_what_no_feature_tells():
    config = in_real_time(wandering(3000))
    result, deaf = ocljax.run(config), ocljax.run(config, {"model.history": False})
    assert result.metrics["avg_online"] < 0.5 * deaf.metrics["avg_online"]
    assert result.metrics["avg_online"] < 0.7 * result.baselines["blind"]


@pytest.mark.parametrize("delay", [0, 3])
def test_a_label_changes_no_prediction_before_it_arrives_and_the_next_one(delay):
    frame, first = wandering(), WARMUP + 20 * SIZE
    changed = with_targets(frame, range(first, len(frame)))
    before, after = (predicted(in_real_time(f, label_delay=delay)) for f in (frame, changed))
    assert before.index[before != after][0] == first + (delay + 1) * SIZE


def test_a_label_with_a_delay_of_its_own_is_no_input_until_then():
    row, waits = WARMUP + 20 * SIZE, np.arange(600) % 2 * 7
    frame = wandering().assign(wait=waits)
    before = inputs(in_real_time(frame, label_delay="wait"))
    for late in (row, row + 1):
        after = inputs(in_real_time(with_targets(frame, [late]), label_delay="wait"))
        assert (before != after).any(1).argmax() == row + (waits[late] + 1) * SIZE


def test_no_late_label_is_heard_early_up_to_the_streams_end():
    frame = wandering().assign(wait=2)
    by_column, by_number = (in_real_time(frame, label_delay=delay) for delay in ("wait", 2))
    for config in (by_column, by_number):
        config["data"] |= {"features": ["a", "shop"]}
    last_label = [run_spec(c).data.dataset.x.right[WARMUP:, -9] for c in (by_column, by_number)]
    np.testing.assert_array_equal(*last_label)
    blind = [ocljax.run(c, {"method": "fbo"}).curves["blind"] for c in (by_column, by_number)]
    assert blind[0] == blind[1]


@pytest.mark.parametrize("seed", [0, 1])
def test_hidden_labels_reach_no_input_and_no_prediction(seed):
    frame, settings = wandering(), {"alpha": 0.3, "label_delay": 3}
    spec = run_spec(in_real_time(frame, **settings), {"seed": seed})
    seeded = seed_of(seed)
    shown = spec.protocol.prepare(seeded, spec.data.padded)["feedback"].history
    hidden = np.setdiff1d(np.arange(WARMUP, len(frame)), shown)
    assert len(hidden) == 350
    same, other = (with_targets(frame, rows) for rows in (hidden, shown[:1]))
    ran = [predicted(in_real_time(f, **settings) | {"seed": seed}) for f in (frame, same, other)]
    assert ran[0].equals(ran[1])
    assert not ran[0].equals(ran[2])


def test_the_history_is_the_mean_of_the_last_labels_that_have_arrived():
    frame = wandering().assign(y=lambda rows: rows.y > 50)
    config = in_real_time(frame, label_delay=2, warmup=0) | {"metric": "accuracy"}
    history = run_spec(config).data.dataset.x.right[:, -5:]
    signs = 2.0 * frame.y - 1
    for row in (0, 29, 30, 137, 599):
        arrived = signs[: max(row // SIZE - 2, 0) * SIZE]
        own = arrived[frame.shop[: len(arrived)] == frame.shop[row]]
        means = [arrived.tail(n).mean() for n in (1, 10, 100)] + [
            own.tail(n).mean() for n in (1, 10)
        ]
        np.testing.assert_allclose(history[row], np.nan_to_num(means), atol=1e-6)


def test_held_out_rows_hear_the_labels_of_their_time_and_give_none():
    config = in_real_time(wandering())
    config["data"]["holdout"] = 0.2
    heldout = np.concatenate(run_spec(config).data.dataset.split.heldout)
    changed = config | {"data": config["data"] | {"source": with_targets(wandering(), heldout)}}
    np.testing.assert_array_equal(inputs(config), inputs(changed))
    scores = ocljax.run(config).metrics
    assert scores["backward_transfer"] < 1.2 * scores["avg_online"]


def test_later_rows_change_no_earlier_input():
    frame = wandering().assign(at=pd.date_range("2024-01-01", periods=600, freq="h"))
    changed = frame.copy()
    changed.loc[400:, ["a", "shop", "y"]] = [1e3, "new", 0.0]
    configs = [in_real_time(rows) for rows in (frame, changed)]
    before, after = (inputs(c | {"data": c["data"] | {"time": "at"}}) for c in configs)
    np.testing.assert_array_equal(before[:400], after[:400])


def test_by_period_no_label_is_an_input_unless_there_are_series():
    frame = wandering()
    changed = with_targets(frame, range(200, 600))
    np.testing.assert_array_equal(inputs(by_period(frame, 200)), inputs(by_period(changed, 200)))


def test_it_reads_the_calendar_and_thousands_of_categories():
    rng, rows = np.random.default_rng(0), 24_000
    at, item = pd.date_range("2024-01-01", periods=rows, freq="h"), rng.integers(2000, size=rows)
    y = rng.normal(size=2000)[item] + 2 * (at.day_of_week > 4) + 2 * (abs(at.hour - 12) < 5)
    frame = pd.DataFrame({"at": at, "item": [f"i{n}" for n in item], "y": y})
    config = by_period(frame, 12_000, metric="mae")
    config["data"]["time"] = "at"
    # Without the items the error is 0.8, and without the calendar more.
    assert ocljax.run(config).metrics["avg_online"] < 0.35


def rare(rows=9000):
    """About 2% are positive. The best balanced accuracy is Φ(1) = 0.84."""
    rng = np.random.default_rng(0)
    y = rng.random(rows) < 0.02
    return pd.DataFrame({"a": rng.normal(size=rows) + 2 * y, "b": rng.normal(size=rows), "y": y})


def test_a_rare_class_is_learned_and_the_threshold_suits_the_metric():
    def decisions(metric):
        rows = ocljax.run(by_period(rare(), 1500, metric=metric, save="predictions")).predictions
        return rows.target.cat.codes, rows.prediction.cat.codes

    actual, balanced = decisions("balanced_accuracy")
    assert balanced_accuracy_score(actual, balanced) > 0.79
    # F1 is best served by calling about as many positive as there are, and not a sixth of all.
    assert 0.005 < decisions("macro_f1")[1].mean() < 0.06 < balanced.mean()


def test_accuracy_on_a_rare_class_gets_a_warning():
    def warned(metric):
        notes = run_spec(by_period(rare(), 1500, metric=metric)).config.notes
        return any("balanced_accuracy" in note and "98" in note for note in notes)

    assert warned("accuracy")
    assert not warned("balanced_accuracy")


def test_the_steps_grow_with_the_period_and_not_with_the_history():
    frame = wandering(3000).assign(day=np.repeat([1, 2, 3, 4], [960, 96, 1920, 24]))
    frame["day"] = pd.to_datetime(frame.day, unit="D")
    config = by_period(frame, "day", metric="mae", method={"epochs": 2, "max_steps": 4})
    config["data"]["time"] = "day"
    # A third of the large period's 60 batches, and twice the small one's single batch.
    assert ocljax.run(config).counts["updates"] == 2 * (4 + 20 + 2)


def panel(weeks=40):
    """Each shop's sales of each item have a level of their own, which wanders by 8% a week."""
    rng = np.random.default_rng(0)
    rows = pd.MultiIndex.from_product([range(weeks), [*"uvwxy"], [*"abcd"]]).to_frame(
        index=False, name=["week", "shop", "item"]
    )
    levels = np.exp(rng.normal(5, 2, 20) + rng.normal(0, 0.08, (weeks, 20)).cumsum(0)).ravel()
    offer, colour = rng.integers(2, size=len(rows)), rng.choice([*"rgb"], len(rows))
    return rows.assign(offer=offer, colour=colour, y=levels * (1 + offer / 4))


def of_panel(frame, **protocol):
    config = by_period(frame, 40, metric="mae", save="predictions")
    config["data"] |= {"time": "week", "initial_periods": 8}
    config["protocol"] |= protocol
    return config


def test_a_panels_series_are_found_and_their_own_labels_lead_the_forecast():
    config = of_panel(panel())
    assert run_spec(config).data.dataset.history.series == (1, 2)  # Of colour, item and shop.
    ours, deaf = (ocljax.run(config, {"model.history": wanted}) for wanted in (True, False))
    assert ours.metrics["avg_online"] < 0.7 * deaf.metrics["avg_online"]


@pytest.mark.parametrize("delay", [0, 2])
def test_by_period_a_row_hears_only_of_revealed_labels_from_earlier_periods(delay):
    frame, settings = panel(), {"alpha": 0.5, "label_delay": delay}
    spec = run_spec(of_panel(frame, **settings))
    shown = spec.protocol.prepare(seed_of(0), spec.data.padded)["feedback"].history
    hidden = np.setdiff1d(np.arange(320, 800), shown)
    before, unheard, heard = (
        inputs(of_panel(with_targets(frame, rows), **settings))
        for rows in ([], hidden, range(480, 800))
    )
    np.testing.assert_array_equal(before, unheard)
    assert (before != heard).any(1).argmax() // 40 == 480 // 40 + 1 + delay


def test_categories_that_keep_arriving_get_embeddings_of_their_own():
    rng = np.random.default_rng(0)
    user = np.arange(6000) // 20 + rng.integers(60, size=6000)
    y = rng.normal(size=700)[user]
    frame = pd.DataFrame({"user": [f"u{n}" for n in user], "y": y})
    config = by_period(frame, 300, metric="mae")
    config["model"] |= {"history": False, "members": 1}
    grown, fixed = (ocljax.run(config, {"data.spare_categories": n}) for n in (None, 16))
    assert np.mean(grown.curves["online"][-5:]) < 0.5 * np.mean(fixed.curves["online"][-5:])


def test_many_classes_that_come_in_runs_are_learned_in_real_time():
    rng = np.random.default_rng(0)
    y = rng.integers(30, size=120).repeat(SIZE)
    x = rng.normal(size=(30, 6))[y] + 0.2 * rng.normal(size=(len(y), 6))
    frame = pd.DataFrame(x).add_prefix("x").assign(y=[f"c{n}" for n in y])
    config = in_real_time(frame, warmup=0) | {"metric": "accuracy"}
    # No model can know the first run of each class.
    best = 1 - len(set(y)) / 120
    assert ocljax.run(config).metrics["avg_online"] > best - 0.05


@pytest.mark.parametrize(
    "config", [in_real_time, lambda rows: by_period(rows, 100, save="predictions")]
)
def test_no_forecast_is_negative_until_a_label_has_been(config):
    frame = wandering().assign(y=lambda rows: 7.3 * np.maximum(rows.a - 0.8, 0))
    frame.loc[400:, "y"] -= 5
    found = predicted(config(frame))
    assert found.loc[:409].min() == 0 > found.loc[500:].mean()


def test_each_member_is_trained_on_its_own_loss():
    model, x = ocljax.tabular(1, hidden=(), members=2), np.float32([[1.0], [2.0]])
    weights = model.start(key := jax.random.key(0), x)
    learner = ocljax.Learner(model, Task(None), optax.sgd(1), None)
    batch = ocljax.Batch(x, np.float32([3, 5]), np.ones(2, bool), np.zeros(2, bool))
    grads = learner.gradient(weights, batch, key)[1]
    for name, own in weights.params.items():
        errors = x @ own["kernel"] + own["bias"] - batch.y[:, None]
        np.testing.assert_allclose(grads[name]["bias"], errors.mean(0), rtol=1e-5)


def test_given_settings_win_and_a_result_reruns_as_it_is(tmp_path):
    config = config_for(write_table(tmp_path / "t.csv"), task="regression")
    result = ocljax.run(config | {"model": "tabular", "loss": "absolute", "metric": "mae"})
    assert (result.config["loss"]["name"], result.name) == ("absolute", "ER-FIFO-2")
    again = ocljax.run(result.config)
    assert (again.id, outcome(again)) == (result.id, outcome(result))


def test_a_table_without_a_model_is_told_of_it(tmp_path):
    config = config_for(write_table(tmp_path / "t.csv"))
    assert not any("tabular" in note for note in run_spec(config).config.notes)
    del config["model"]
    spec = run_spec(config)
    assert spec.config.model.name == "mlp"
    assert any("model=tabular" in note for note in spec.config.notes)


def test_a_regression_has_no_threshold(tmp_path):
    config = config_for(write_table(tmp_path / "t.csv"), task="regression") | {"model": "tabular"}
    path = write_config(tmp_path / "c.yaml", config)
    status, _, error = cli("run", path, "model.threshold=macro_f1")
    assert status == 2
    assert "model.threshold needs classes" in error


def test_a_threshold_is_no_part_of_a_methods_cost():
    config = in_real_time(rare(600)) | {"metric": "macro_f1"}
    assert run_spec(config, {"protocol.complexity": "measured"}).slowness == 1


def test_arrays_are_encoded_like_a_table():
    frame = wandering()[["a", "y"]]
    stream = ocljax.make_stream(
        frame[["a"]], frame.y, period=frame.index // 200, classes=None, holdout=0
    )
    table = by_period(frame, 200)
    np.testing.assert_allclose(
        inputs(table | {"data": {"source": stream}}), inputs(table), atol=1e-5
    )


def test_between_tasks_no_label_is_an_input():
    frame = wandering().assign(y=lambda rows: rows.index % 4)
    data = {"source": frame, "target": "y", "scenario": "class-incremental", "tasks": 2}
    models = ({"name": "tabular", "history": history} for history in (True, False))
    np.testing.assert_array_equal(*(inputs({"data": data, "model": model}) for model in models))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "protocol"), [(n, p) for n in (*METHODS, "er-history-pl") for p in protocols_of(n)]
)
def test_every_method_learns_with_it(name, protocol):
    frame = wandering(1000)
    frame["y"] = frame.a + (frame.shop == "x") > 1
    config = by_period(frame, 250, method=name, metric="balanced_accuracy")
    if protocol == "realtime":
        config["protocol"] = {"name": protocol, "warmup": 250}
    result = ocljax.run(config, {"protocol.alpha": 0.5})
    assert result.status == "ok"
    assert result.metrics["avg_online"] > 0.8
