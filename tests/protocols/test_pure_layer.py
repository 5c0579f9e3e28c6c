"""`run`, `metrics`, `resume` and `predict`, against the runner, NumPy and an unbroken run."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from scipy.special import log_softmax
from sklearn.metrics import roc_auc_score
from tiny import config_for, write_table

import ocljax
from ocljax.config.methods import METHODS, protocols_of
from ocljax.runner import run_spec

KEY, MODEL = jax.random.key(0), ocljax.mlp(2, (6,))
RNG = np.random.default_rng(0)
X = RNG.normal(size=(400, 2))
Y = X[:, 0] * np.cos(np.arange(400) / 150) + X[:, 1] * np.sin(np.arange(400) / 150) > 0


def stream_of(rows, period=40, holdout=0.2):
    ids = np.arange(rows)
    options = {"classes": 2, "holdout": holdout, "regression_set": ids % 3 == 0}
    return ocljax.make_stream(X[:rows], Y[:rows], ids // period, **options)


STREAM = stream_of(200)
WEIGHTS = MODEL.start(KEY, STREAM.example())


def whole(protocol, stream=STREAM, weights=WEIGHTS):
    return jax.jit(lambda stream: protocol.run(protocol.init(KEY, stream, weights), stream))(stream)


def assert_same(a, b, atol=1e-5):
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=atol), a, b)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("pure") / "t.csv")


def assert_gives_the_result(config):
    """Builds by hand what the config describes."""
    result, stream = ocljax.run(config), ocljax.load_stream(config)
    of_the_data = ("name", "warmup", "reuse_heldout")
    settings = {k: v for k, v in result.config["protocol"].items() if k not in of_the_data}
    make = getattr(ocljax, config["protocol"]["name"])
    settings |= {"complexity": result.complexity["exact"]} if result.complexity else {}
    objective = {key: config[key] for key in ("loss", "class_weight") if key in config}
    model, method = ocljax.mlp(stream.task.outputs, (6,)), run_spec(config).config.method.build()
    protocol = make(model, method, optax.sgd(0.05, 0.9), batch_size=8, **settings, **objective)
    weights = model.start(KEY, stream.example())
    if stream.extent.initial:
        adam = optax.adam(0.03)
        weights = ocljax.fit(KEY, stream, model, adam, epochs=5, batch_size=8, **objective)
    found = protocol.metrics(whole(protocol, stream, weights)[1], config.get("metric"))
    assert np.isfinite(found.pop("online_loss"))
    wanted = {
        name: value
        for name, value in result.metrics.items()
        if value is not None and name.startswith(("avg", "worst")) and name != "avg_time"
    }
    assert {name: float(x) for name, x in found.items()} == pytest.approx(wanted, rel=1e-4)


QUICK = {("der++", "pds"), ("slda", "realtime")}
EVERY_METHOD = [
    pytest.param(name, protocol, marks=() if (name, protocol) in QUICK else pytest.mark.slow)
    for name in (*(name for name in METHODS if name != "iid-offline"), "er-fifo-pl")
    for protocol in protocols_of(name)
]


@pytest.mark.parametrize(("name", "protocol"), EVERY_METHOD)
def test_metrics_of_a_run_are_the_results(table, name, protocol):
    assert_gives_the_result(config_for(table, protocol) | {"method": {"name": name}})


@pytest.mark.parametrize(
    ("protocol", "task", "objective"),
    [
        ("pds", "regression", {"loss": {"name": "huber", "delta": 0.2}, "metric": "mae"}),
        ("realtime", "regression", {"loss": "huber"}),
        ("pds", "classification", {"class_weight": {True: 4}, "metric": "roc_auc"}),
        ("realtime", "classification", {"class_weight": "balanced"}),
    ],
)
def test_a_loss_and_class_weights_are_a_configs(table, protocol, task, objective):
    config = config_for(table, protocol, task) | objective
    if protocol == "realtime":
        config["protocol"] |= {"warmup": 40, "label_delay": 1, "complexity": "3/2"}
    assert_gives_the_result(config)


def test_real_time_metrics_are_over_rows_and_run_is_a_scan_of_step():
    protocol = ocljax.realtime(MODEL, ocljax.er(), optax.sgd(0.3), batch_size=1, complexity="4/3")
    state, history = whole(protocol)
    assert protocol.length(STREAM) > 64
    first = protocol.init(KEY, STREAM, WEIGHTS)
    scanned = jax.lax.scan(lambda s, _: protocol.step(s, STREAM), first, length=len(history.ids))
    assert_same((state, history), scanned)

    rows = jax.device_get(history).flattened()
    rows = rows.take(rows.mask)
    assert rows.ids.tolist() == STREAM.train.rows(1, 5).tolist()
    assert (rows.period == rows.ids // 40).all()
    metrics = protocol.metrics(history)
    assert metrics["avg_online"] == pytest.approx(np.mean(rows.predicted == Y[rows.ids]))
    losses = -log_softmax(rows.outputs, 1)[np.arange(len(rows.ids)), Y[rows.ids] * 1]
    assert metrics["online_loss"] == pytest.approx(losses.mean(), rel=1e-5)
    auc = roc_auc_score(Y[rows.ids], rows.outputs[:, 1] - rows.outputs[:, 0])
    assert protocol.metrics(history, "roc_auc")["avg_online"] == pytest.approx(auc)
    with pytest.raises(ocljax.InputError, match="these predictions are traced"):
        jax.jit(lambda history: protocol.metrics(history, "roc_auc"))(history)


@pytest.mark.slow
@pytest.mark.parametrize("make", [ocljax.pds, ocljax.realtime])
def test_a_run_in_parts_is_the_whole_and_steps_past_the_end_count_for_nothing(make):
    protocol = make(MODEL, ocljax.er(2), optax.sgd(0.3), batch_size=8)
    state, history = whole(protocol)
    part, first = protocol.run(protocol.init(KEY, STREAM, WEIGHTS), STREAM, 3)
    for run in (protocol.run, jax.jit(protocol.run)):
        ended, rest = run(part, STREAM)
        joined = jax.tree.map(lambda *parts: jnp.concatenate(parts), first, rest)
        assert_same((ended, protocol.metrics(joined)), (state, protocol.metrics(history)))
    assert len(jax.tree.leaves(protocol.run(state, STREAM)[1])[0]) == 0
    with pytest.raises(ocljax.InputError, match="steps is traced"):
        jax.jit(protocol.run)(part, STREAM, 3)


def nan_at(count):
    def update(learner, state, extra, batches, key):
        state, loss = learner.step(state, batches["new"], key)
        return state, extra, {"loss": jnp.where(learner.clock.updates == count, jnp.nan, loss)}

    return ocljax.Method(update=update)


@pytest.mark.parametrize("make", [ocljax.pds, ocljax.realtime])
def test_a_run_that_diverged_has_no_scores(make):
    protocol = make(MODEL, nan_at(5), optax.sgd(0.1), batch_size=8)
    run = jax.jit(lambda weights: protocol.run(protocol.init(KEY, STREAM, weights), STREAM)[1])
    history, broken = run(WEIGHTS), run(jax.tree.map(lambda x: x * np.nan, WEIGHTS))
    for each in (history, broken):
        assert np.isnan(list(protocol.metrics(each).values())).all()
    assert np.isnan(getattr(broken, "online", broken).score()).all()
    # Under pds a period takes two steps.
    flags = getattr(history, "online", history).diverged.any(1)
    assert flags.tolist().index(True) == (2 if make is ocljax.pds else 5)


RESUMED = {
    "a cut batch": (ocljax.realtime, ocljax.er(), {"batch_size": 7}),
    "a cut job": (ocljax.realtime, ocljax.der_pp(), {"complexity": "7/2", "label_delay": 2}),
    "whole jobs": (ocljax.realtime, ocljax.gss(2), {"batch_size": 8, "alpha": 0.5, "memory": 150}),
    "periods": (ocljax.pds, ocljax.pseudo_label(ocljax.der_pp(epochs=1), 1), {"memory": 200}),
}


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=() if c == "a cut job" else pytest.mark.slow) for c in RESUMED]
)
def test_a_resumed_run_ends_as_an_unbroken_one(case, tmp_path):
    (make, method, settings), longer = RESUMED[case], stream_of(400)
    protocol = make(MODEL, method, optax.sgd(0.1, 0.9), **settings)
    state, first = whole(protocol)
    with pytest.raises(ocljax.InputError, match=r"protocol\.resume"):
        protocol.step(state, longer)

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        state = checkpointer.restore(tmp_path / "state", protocol.init(KEY, STREAM, WEIGHTS))
    state, rest = jax.jit(protocol.run)(protocol.resume(state, longer), longer)
    unbroken, history = whole(protocol, longer)
    assert_same((state.learning, state.memory), (unbroken.learning, unbroken.memory))

    def predictions(*histories):
        each = [getattr(history, "online", history) for history in histories]
        return [np.concatenate([getattr(h, k)[h.mask] for h in each]) for k in ("ids", "outputs")]

    assert_same(predictions(first, rest), predictions(history))


def test_resume_refuses_other_rows():
    protocol = ocljax.pds(MODEL, ocljax.nbo(1), optax.sgd(0.1))
    short, longer = stream_of(190, holdout=0), stream_of(400, holdout=0)
    state = protocol.init(KEY, short, WEIGHTS)
    run = jax.jit(protocol.run, static_argnums=2)
    ended, before_the_cut_period = run(state, short)[0], run(state, short, 3)[0]
    assert protocol.resume(before_the_cut_period, longer).period == 4
    store = dataclasses.replace(longer.store, x=longer.store.x.at[77, 1].add(1))
    edited = dataclasses.replace(longer, store=store)
    for given in ((ended, longer), (before_the_cut_period, edited)):
        with pytest.raises(ocljax.InputError, match="does not begin with the rows"):
            protocol.resume(*given)
    assert jax.jit(protocol.resume)(ended, longer).learning.diverged_at >= 0
    with pytest.raises(ocljax.InputError, match="at least as many rows"):
        protocol.resume(ended, stream_of(120))
    scheduled = ocljax.realtime(MODEL, ocljax.er(), optax.sgd(0.1), schedule=lambda at: 1 - at)
    with pytest.raises(ocljax.InputError, match="A schedule spans the stream"):
        scheduled.resume(scheduled.init(KEY, short, WEIGHTS), longer)


@pytest.mark.parametrize("method", [ocljax.ncm(), ocljax.ema(ocljax.er(), 0.9)])
def test_predict_gives_what_the_next_step_scores(method):
    protocol = ocljax.realtime(MODEL, method, optax.sgd(0.3))
    state, _ = protocol.run(protocol.init(KEY, STREAM, WEIGHTS), STREAM, 5)
    scored = protocol.step(state, STREAM)[1]
    assert_same(protocol.predict(state, X[scored.ids].tolist()), scored.outputs)


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        ({"loss": "hubre"}, "huber"),
        ({"loss": "absolute"}, "is for a regression"),
        ({"class_weight": {2: 1}}, "class in class_weight"),
        ({"class_weight": {1: -1}}, "greater than or equal to 0"),
    ],
)
def test_a_wrong_objective_is_refused(objective, message):
    with pytest.raises(ocljax.InputError, match=message):
        ocljax.pds(MODEL, ocljax.er(), optax.sgd(1), **objective).init(KEY, STREAM, WEIGHTS)
