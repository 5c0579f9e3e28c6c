import dataclasses

import jax
import numpy as np
import optax
import pytest
from tiny import config_for, outcome, write_table

import ocljax
from ocljax.data.dataset import Dataset
from ocljax.runner.spec import run_spec
from ocljax.streams.split import split_rows


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("run") / "t.csv")


def first_input(outputs):
    """Predicts class 1 where the first input is above 0, or that input itself."""

    def apply(weights, x, mask, key):
        return x[:, :1] * (np.float32([0, 1]) if outputs == 2 else 1) + 0 * weights.params, ()

    return ocljax.Model(lambda key, x: ocljax.Weights(jax.numpy.zeros(()), ()), apply)


def rows_of(config):
    dataset = run_spec(config).data.dataset
    return dataset.x[np.arange(240)][:, 0], dataset.y, dataset.split


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_the_six_metrics_are_as_defined(table, task):
    config = config_for(table, task=task) | {"model": first_input, "method": "fbo"}
    result, (x, y, split) = ocljax.run(config), rows_of(config)

    def score(ids):
        if task == "regression":
            return np.corrcoef(x[ids], y[ids])[0, 1]
        return np.mean((x[ids] > 0) == y[ids])

    online = [score(split.train[t]) for t in (1, 2, 3)]
    recent = [(score(split.heldout[t - 2]) + score(split.heldout[t - 1])) / 2 for t in (2, 3)]
    expected = {
        "avg_online": np.mean(online),
        "avg_recent": np.mean(recent),
        "worst_recent": min(recent),
        "avg_reg": score(split.regression_test),
        "worst_reg": score(split.regression_test),
    }
    if task == "regression":
        errors = abs(x * y[split.initial].std() + y[split.initial].mean() - y)
        expected["avg_online_mae"] = np.mean([errors[ids].mean() for ids in split.train[1:]])
        held = [errors[ids].mean() for ids in split.heldout]
        expected["worst_recent_mae"] = max(np.mean(held[:2]), np.mean(held[1:3]))
        assert result.baselines["blind"] is None
        assert result.baselines["blind_mae"] > 0
    assert {name: result.metrics[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert result.curves["online"] == pytest.approx(online, rel=1e-5)
    assert (
        result.counts.items()
        >= {"rows": 240, "batches": 3, "trained_batches": 0, "updates": 0}.items()
    )


def test_real_time_metrics_are_as_defined(table):
    config = config_for(table, "realtime") | {"model": first_input}
    config["data"]["holdout"], config["protocol"]["complexity"] = 0.25, "5/2"
    result, (x, y, split) = ocljax.run(config), rows_of(config)
    right, stream, heldout = (x > 0) == y, split.train[1], split.heldout[1]
    assert result.metrics["avg_online"] == pytest.approx(right[stream].mean())
    assert result.curves["online"] == pytest.approx(
        [right[stream[: 8 * n]].mean() for n in range(1, 24)]
    )
    assert result.curves["backward_transfer"] == pytest.approx(
        np.cumsum(right[heldout[::-1]]) / np.arange(1, 61)
    )
    for third, batch in ((1, 7), (2, 15)):
        later = heldout[heldout > stream[8 * batch - 1]]
        assert result.metrics[f"forward_transfer_{third}_3"] == pytest.approx(right[later].mean())
    assert result.counts.items() >= {"batches": 23, "trained_batches": 10, "updates": 10}.items()

    def blind(k):
        guesses = [
            y[stream[max(i // 8 * 8 - k, 0) : i // 8 * 8]].mean() > 0.5 if i >= 8 else 0
            for i in range(180)
        ]
        return np.mean(guesses == y[stream])

    assert result.baselines["blind"] == pytest.approx(max(map(blind, (1, 10, 100, 1000))))


def test_a_config_gives_what_the_functions_beneath_it_give(table):
    config = config_for(table)
    dataset = run_spec(config).data.dataset
    ids, key, model = np.arange(240), jax.random.key(0), ocljax.mlp(2, (6,))
    stream = ocljax.make_stream(
        dataset.x[ids], dataset.y, ids // 60, classes=2, regression_set=ids % 3 == 0
    )
    weights = ocljax.fit(key, stream, model, optax.adam(0.03), epochs=5, batch_size=8)
    protocol = ocljax.pds(model, ocljax.er_fifo(2), optax.sgd(0.05, 0.9), batch_size=8, window=2)
    state = jax.jit(protocol.init)(key, stream, weights)
    _, scores = jax.lax.scan(lambda state, _: protocol.step(state, stream), state, length=3)
    assert ocljax.run(config).curves["online"] == pytest.approx(scores.online.score().tolist())


@pytest.mark.parametrize("protocol", ["pds", "realtime"])
def test_the_seed_decides_and_the_resolved_config_reruns(table, protocol):
    result = ocljax.run(config_for(table, protocol))
    assert outcome(ocljax.run(result.config)) == outcome(result)
    assert ocljax.run(result.config).id == result.id
    assert outcome(ocljax.run(result.config, {"seed": 1})) != outcome(result)
    in_steps = outcome(ocljax.run(result.config, {"compute.chunk_steps": 1}))
    assert in_steps["metrics"] == outcome(result)["metrics"]


def test_later_rows_reach_neither_the_scaling_nor_the_vocabulary(table, tmp_path):
    def upheaval(rows):
        for row in rows[180:]:
            row.update(a=row["a"] * 1000, b="", shop="new", amount=-row["amount"] * 50)

    changed = write_table(tmp_path / "t.csv", upheaval)
    before, after = (
        ocljax.run(config_for(file, task="regression"), {"optimizer.clip": 1}).curves
        for file in (table, changed)
    )
    assert before["online_mae"][:2] == after["online_mae"][:2]
    assert before["reg_mae"] == after["reg_mae"]
    assert before["online_mae"][2] != after["online_mae"][2]


def test_a_constant_target_gives_an_explained_null(tmp_path):
    table = write_table(tmp_path / "t.csv", lambda rows: [row.update(amount=7) for row in rows])
    result = ocljax.run(config_for(table, task="regression"))
    assert (result.status, result.metrics["avg_online"]) == ("ok", None)
    assert result.metrics["avg_online_mae"] < 2
    assert any("pearson is undefined" in note for note in result.notes)


@pytest.mark.parametrize("rate", ["optimizer.lr", "initial.optimizer.lr"])
def test_divergence_is_reported_with_its_step(table, rate):
    result = ocljax.run(config_for(table, task="regression"), {rate: 1e30})
    assert result.status == "diverged"
    assert (result.diverged_at > 0) == (rate == "optimizer.lr")
    assert set(result.metrics.values()) == {None}
    assert f"Lower {rate}" in result.notes[-1]


def test_complexity_is_published_measured_or_given(table):
    def complexity(**overrides):
        config = config_for(table, "realtime") | {"model": {"hidden": [256, 256]}, "batch_size": 64}
        return str(
            run_spec(
                config, {k.replace("_", ".", 1): v for k, v in overrides.items()}
            ).traced.protocol["complexity"]
        )

    assert complexity(method_name="mir") == "5/2"
    assert complexity(method_name="polrs", protocol_complexity="measured") == "7/2"
    assert complexity(method_name="nbo") == "1/2"
    assert complexity(method_steps="4/3") == "4/3"
    assert complexity(method_steps=3, protocol_complexity=1) == "1"


def recorder(outputs):
    """Predicts 1 for a row that it was trained on, and else 0. Its inputs are one-hot ids."""

    def apply(weights, x, mask, key):
        seen = weights.stats
        trained = seen if key is None else jax.numpy.maximum(seen, x.max(0))
        others = (seen.sum() if key is None else 0) + 0 * weights.params
        return (1000 * x @ seen + others)[:, None], trained

    zeros = jax.numpy.zeros
    return ocljax.Model(lambda key, x: ocljax.Weights(zeros(()), zeros(x.shape[1])), apply)


@pytest.mark.parametrize("has_spare_rows", [False, True])
def test_the_oracle_trains_on_the_right_rows_and_never_on_those_it_scores(has_spare_rows):
    ids = np.arange(18)
    split = split_rows(ids // 6, ids >= 0, ids < 0, 0, 0)
    if has_spare_rows:
        split = dataclasses.replace(split, spare=[ids[:0], ids[:3], ids[:5]])
    dataset = Dataset(np.eye(18, dtype="float32"), 0.0 * ids, split, None, "table", "ids")
    result = ocljax.run(
        {
            "data": {"source": lambda request: dataset},
            "model": recorder,
            "method": {"name": "iid-offline", "folds": 3},
            "initial": {"epochs": 2, "batch_size": 4},
        }
    )
    # Every target is 0, so the error is the number of rows trained on, plus 1000 for a leak.
    rows = [3, 5] if has_spare_rows else [6 + 4, 12 + 4]
    assert result.curves["online_mae"] == rows
    assert result.counts["updates"] == 2 * (1 + 2 if has_spare_rows else 3 * (3 + 4))
    assert result.oracle
    assert result.metrics["avg_reg"] is None


def test_scoring_costs_only_the_rows_that_a_period_has():
    sizes, seen = [10, 9000, *[10] * 5], []
    period = np.repeat(np.arange(len(sizes)), sizes)
    split = split_rows(period, period >= 0, period < 0, 0, 0)
    x = np.float32(np.cos(np.arange(len(period))))[:, None]
    dataset = Dataset(x, 1.0 * (x[:, 0] > 0), split, ("no", "yes"), "table", "uneven")

    def counted(outputs):
        def apply(weights, x, mask, key):
            jax.debug.callback(lambda: seen.append(len(x)))
            return first_input(outputs).apply(weights, x, mask, key)

        return dataclasses.replace(first_input(outputs), apply=apply)

    config = {"data": lambda request: dataset, "model": counted, "method": "fbo", "batch_size": 8}
    assert ocljax.run(config, {"initial.epochs": 0}).curves["online"] == [1] * 6
    assert 9050 <= sum(seen) < 9050 + 6 * 32


@pytest.mark.parametrize("protocol", ["pds", "realtime"])
def test_a_large_offset_of_the_target_changes_no_error(table, tmp_path, protocol):
    def offset(rows):
        for row in rows:
            row["amount"] = round(row["amount"] + 1.7e9, 2)

    plain, shifted = (
        ocljax.run(config_for(file, protocol, "regression"), {"optimizer.lr": 0.01})
        for file in (table, write_table(tmp_path / "t.csv", offset))
    )
    for name in ("avg_online", "avg_online_mae", "avg_online_rmse"):
        assert shifted.metrics[name] == pytest.approx(plain.metrics[name], rel=1e-3)
    assert shifted.baselines["blind_mae"] == pytest.approx(plain.baselines["blind_mae"], rel=1e-3)


def test_a_run_that_diverges_on_a_wild_target_does_not_blame_the_rate(tmp_path):
    table = write_table(
        tmp_path / "t.csv", lambda rows: [r.update(amount=1e28 * r["amount"]) for r in rows[70:]]
    )
    result = ocljax.run(config_for(table, task="regression"))
    assert result.status == "diverged"
    assert "line 72" in result.notes[-1].lower()
    assert "optimizer.lr" not in " ".join(result.notes)


@pytest.mark.parametrize(
    ("protocol", "changes"),
    [
        ("pds", {}),
        ("pds", {"method": "ewc", "class_weight": "balanced"}),
        ("realtime", {}),
        ("realtime", {"method": "polrs"}),
        ("realtime", {"method": "ncm"}),
    ],
    ids=str,
)
def test_64_bit_mode_gives_the_same_score_under_another_id(table, protocol, changes):
    usual = ocljax.run(config_for(table, protocol), changes)
    jax.config.update("jax_enable_x64", True)
    try:
        wide = ocljax.run(config_for(table, protocol), changes)
    finally:
        jax.config.update("jax_enable_x64", False)
    assert wide.metrics["avg_online"] == pytest.approx(usual.metrics["avg_online"], abs=0.01)
    assert wide.id != usual.id
