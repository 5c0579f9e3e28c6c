"""Every registered method, under every protocol and task that it accepts."""

import copy
import functools
import math
from fractions import Fraction

import jax
import numpy as np
import optax
import pytest
from numpy_rules import RULES, Net, flatten, rows_of
from scipy.special import log_softmax

import ocljax
from ocljax.config.methods import METHODS, method_entry, protocols_of
from ocljax.testing import GUARANTEES, Bench, check_strength

# Short enough for everything to happen within the probe's dozen batches.
SMALL = {
    "epochs": 1,
    "epochs_v": 2,
    "epochs_r": 1,
    "kr_size": 2,
    "warmup": 0.2,
    "teacher_every": 3,
    "score_every": 2,
    "anchor_every": 4,
    "intervals": 3,
    "memory_batches": 2,
    "max_steps": 12,
    "base": ocljax.er(epochs=1),
    "decay": 0.8,
    "every": None,
    "rates": (0.3, 1.0, 3.0),
}
OTHER = dict.fromkeys(SMALL, 3) | {
    "warmup": 0.6,
    "teacher_every": 2,
    "intervals": 2,
    "memory_batches": 1,
    "lbd": 0.5,
    "alpha": 3.0,
    "temperature": 0.5,
    "fisher_rate": 0.2,
    "fisher_every": 3,
    "fisher_power": 1.0,
    "normalize": False,
    "steps": Fraction(3, 2),
    "threshold": 0.5,
    "beta": 2.0,
    "shrinkage": 0.3,
    "decay": 0.3,
    "shrink": 0.5,
    "noise": 0.7,
    "every": 3,
    "recency": True,
    "cover": 4,
    "pace": "1/2",
    "rates": (2.0, 0.1, 1.0),
    "sharpness": 1.0,
}
# The oracle is no update rule, and has tests of its own. One wrapped method has state.
NAMES = [*(name for name in METHODS if name != "iid-offline"), "er-fifo-rw-pl", "lwf-pl"]


def small_settings(name):
    return {key: SMALL.get(key, s.default) for key, s in method_entry(name).settings.items()}


def case(*parts):
    name, protocol = parts[:2]
    return pytest.param(*parts, marks=pytest.mark.xdist_group(f"{name}-{protocol}"))


PAIRS = [(name, protocol) for name in NAMES for protocol in protocols_of(name)]
CASES = [
    case(name, protocol, task)
    for name, protocol in PAIRS
    for task in ("classification", "regression")
    if task == "classification" or name not in ("er-ace", "ncm", "slda", "iwms")
]


@functools.cache
def bench_for(name, protocol, task):
    return Bench(method_entry(name).factory, protocol, task, **small_settings(name))


@pytest.mark.parametrize("guarantee", GUARANTEES)
@pytest.mark.parametrize(("name", "protocol", "task"), CASES)
def test_guarantee(name, protocol, task, guarantee):
    GUARANTEES[guarantee](bench_for(name, protocol, task))


@pytest.mark.parametrize(("name", "protocol"), [case(*pair) for pair in PAIRS])
def test_no_product_is_left_for_a_gpu_to_round(name, protocol):
    bench = bench_for(name, protocol, "classification")
    functions, stream = bench.build(bench.method), jax.device_put(bench.stream)
    state = jax.eval_shape(functions.init, jax.random.key(0), stream, bench.weights)
    text = str(jax.make_jaxpr(lambda state: functions.step(state, stream))(state))
    assert text.count("dot_general[") == text.count("precision=(Precision.HIGHEST") > 0


@jax.jit
def uniforms_of(key):
    return jax.random.uniform(jax.random.split(jax.random.wrap_key_data(key))[1], (4,))


def assert_follows_numpy(name, bench, trace, settings):
    seen = np.flatnonzero(bench.stream.initial_classes)
    rule = RULES[name.removesuffix("-pl")](Net(bench.weights), seen, 13, **settings)
    rule.in_real_time = not bench.by_period
    scores, stored, virtual = np.zeros(10), 0, None
    store, first = bench.stream.store, bench.stream.train.rows(0)
    initial = np.concatenate([first, bench.stream.regression.rows(0)])
    rule.rows = store.x[initial].astype(float), store.y[initial]
    for event in trace.events:
        draws = {draw: rows_of(batch) for draw, batch in event.batches.items()}
        if event.kind == "begin":
            if bench.by_period:
                rule.begin()
            virtual = copy.copy(rule.net)
        elif event.kind == "virtual":
            virtual.step(draws["new"])
        elif event.kind == "observe":
            rule.observe(**draws)
        elif event.kind == "payload":
            rule.store(**draws)
        elif event.kind == "place":
            rows, whole = rule.similarities(**draws)
            slots = event.extra[1] if stored >= 10 else range(stored, 10)
            assert whole < 0 or (event.extra[1] == -1).all()
            for slot, score in zip(slots, rows, strict=False):
                scores[slot] = score if slot >= 0 else scores[slot]
            stored += len(rows)
            np.testing.assert_allclose(event.extra[0], scores, atol=1e-3)
        else:
            for batch in event.batches.values():
                guessed = virtual.outputs(batch.x[batch.pseudo]) if batch.pseudo.any() else None
                if guessed is not None:
                    labels = guessed[:, 0] if virtual.width == 1 else guessed.argmax(1)
                    np.testing.assert_allclose(batch.y[batch.pseudo], labels, atol=1e-4)
            if name == "iwms":
                rule.uniforms = np.array(uniforms_of(event.key))
            rule.update(event.position, **draws)
            rule.updates += 1
            np.testing.assert_allclose(flatten(event.after.params), rule.net.theta, atol=1e-4)
    params, stats = trace.served
    stats = stats.get("model", stats)
    served = flatten(params), stats["mean"], stats["var"]
    np.testing.assert_allclose(np.concatenate(served), np.concatenate(rule.served()), atol=1e-4)
    assert stats["passes"] == len(trace.updates) * (name not in ("ncm", "slda")) or name == "ema"
    if bench.method.predict:
        method = method_entry(name).factory(**settings)
        apply = method.predictor(bench.model, bench.stream.task).apply
        outputs = jax.jit(apply)(trace.served, store.x, store.known, None)[0]
        scores = outputs, rule.scores(store.x)
        if not bench.stream.task.is_regression:
            scores = (log_softmax(each, 1) for each in scores)
        np.testing.assert_allclose(*scores, atol=1e-4)


@pytest.mark.parametrize(("name", "protocol", "task"), CASES)
def test_it_is_the_stated_rule(name, protocol, task):
    bench = bench_for(name, protocol, task)
    assert bool(bench.trace.updates) == (name != "fbo")
    assert_follows_numpy(name, bench, bench.trace, small_settings(name))


def settings_to_vary():
    """Each setting once, in real time if it has a meaning there."""
    for name in NAMES:
        for key, setting in method_entry(name).settings.items():
            if name != "lwf-pl" and key != "base":
                protocols = [p for p in protocols_of(name) if setting.applies_under(p)]
                yield case(name, protocols[-1], key)


@pytest.mark.parametrize(("name", "protocol", "setting"), list(settings_to_vary()))
def test_every_setting_does_what_it_says(name, protocol, setting):
    bench = bench_for(name, protocol, "classification")
    other = bench.run(settings={setting: OTHER[setting]})
    states = [
        (t.served, t.state.memory, t.state.learning.totals, t.predicted)
        for t in (bench.trace, other)
    ]
    assert not all(map(np.allclose, *map(jax.tree.leaves, states)))
    assert_follows_numpy(name, bench, other, small_settings(name) | {setting: OTHER[setting]})


STRENGTHS = {
    "l2reg": ("lbd", "nbo"),
    "ewc": ("lbd", "nbo"),
    "lwf": ("alpha", "er"),
    "rwalk": ("lbd", "er"),
    "ema": ("decay", "er"),
}


@pytest.mark.parametrize(("name", "protocol"), [case(*p) for p in PAIRS if p[0] in STRENGTHS])
def test_strength_zero_is_the_base_method(name, protocol):
    setting, base = STRENGTHS[name]
    bench, base = (bench_for(method, protocol, "classification") for method in (name, base))
    check_strength(bench, setting, base)


@pytest.mark.parametrize(("name", "protocol"), [case(*p) for p in PAIRS if p[1] == "pds"])
def test_updates_a_period_are_the_published_counts(name, protocol):
    # Period 0 has 16 rows and the regression set 5. Of 21, 9 and 19 rows, these are revealed:
    new, recent = (16, 7, 14), (16, 16 + 16, 16 + 7)
    rows = {
        "fbo": (0, 0, 0),
        "er-fifo": np.add(new, recent) + 5,
        "er-fifo-rw": np.multiply(new, 3),
        "er-history": np.minimum(np.cumsum(new) + 16 + 5, 12 * 4),
        "er-fifo-rw-pl": (63, 27, 57),
        "lwf-pl": (21, 9, 19),
    }.get(name, new)
    made = [event.position for event in bench_for(name, protocol, "classification").trace.updates]
    assert np.bincount(made, minlength=3).tolist() == [math.ceil(n / 4) for n in rows]


@pytest.mark.parametrize(("name", "protocol"), [case(*pair) for pair in PAIRS])
def test_each_draw_comes_from_its_pool(name, protocol):
    bench = bench_for(name, protocol, "classification")
    stream, feedback = bench.stream, bench.trace.state.feedback
    revealed = np.split(feedback.ids, feedback.revealed_offsets[1:])
    periods = np.split(stream.train.ids, stream.train.offsets[1:])
    trained = []
    for event in bench.trace.updates:
        t = event.position + (protocol == "pds")
        pools = {
            "new": periods[t] if name.endswith("-pl") else revealed[t],
            "recent": np.concatenate(revealed[max(t - 2, 0) : t]) if protocol == "pds" else trained,
            "past": np.concatenate(revealed[:t]) if protocol == "pds" else trained,
            # In real time, labels are one batch late.
            "newest": periods[t] if protocol == "pds" else stream.train.rows(1, 4)[4 * t + 4 :][:4],
            "regression": stream.regression.ids[: stream.regression.offsets[1]],
        }
        for draw_name, draw in bench.method.draws.items():
            ids, batch = event.ids(draw_name), event.batches[draw_name]
            assert set(ids) <= {row for part in draw.parts for row in pools[part]}
            true = batch.mask & ~batch.pseudo & (draw.pool != "newest")
            assert draw.pool != "newest" or not batch.y.any()
            assert (batch.y[true] == stream.store.y[batch.ids[true]]).all()
            assert set(batch.ids[true]) <= {*np.concatenate(revealed[:-1]), *pools["regression"]}
            if not getattr(draw, "replace", True):
                assert len(set(ids)) == len(ids)
        trained = [*trained, *revealed[t]]


def test_the_suite_catches_a_method_that_reads_padding():
    def careless():
        def update(learner, state, extra, batches, key):
            batch = batches["new"]

            def unmasked(outputs):
                return learner.task.loss(outputs, batch.y).mean()

            state, loss = learner.step(state, batch, key, loss=unmasked)
            return state, extra, {"loss": loss}

        return ocljax.Method(update=update)

    with pytest.raises(AssertionError, match="Padding reached"):
        GUARANTEES["padding_is_invisible"](Bench(careless))


def test_the_suite_catches_a_virtual_step_that_is_kept():
    def leaky():
        def update(learner, state, extra, batches, key):
            virtual, _ = learner.step(state, batches["new"], key)
            state = state._replace(opt_state=virtual.opt_state)
            state, loss = learner.step(state, batches["new"], key)
            return state, extra, {"loss": loss}

        return ocljax.Method(update=update)

    with pytest.raises(AssertionError, match="2 optimiser steps"):
        GUARANTEES["looking_changes_nothing"](Bench(leaky))


def test_the_suite_catches_a_virtual_step_whose_statistics_are_kept():
    def leaky():
        def update(learner, state, extra, batches, key):
            virtual, _ = learner.step(state, batches["new"], key)
            weights = state.weights._replace(stats=virtual.weights.stats)
            state, loss = learner.step(state._replace(weights=weights), batches["new"], key)
            return state, extra, {"loss": loss}

        return ocljax.Method(update=update)

    with pytest.raises(AssertionError, match="statistics of a step whose weights it dropped"):
        GUARANTEES["looking_changes_nothing"](Bench(leaky))


def two_steps(learner, state, extra, batches, key):
    state, _ = learner.step(state, batches["new"], key)
    state, loss = learner.step(state, batches["new"], key)
    return state, extra, {"loss": loss}


def two_passes(learner, state, extra, batches, key):
    _, first, stats = learner.gradient(state.weights, batches["new"], key)
    loss, second, stats = learner.gradient(state.weights._replace(stats=stats), batches["new"], key)
    return learner.apply(state, optax.tree.add(first, second), stats), extra, {"loss": loss}


def no_pass(learner, state, extra, batches, key):
    gradient = learner.eval_gradient(state.weights, batches["new"])
    return learner.apply(state, gradient, state.weights.stats), extra, {"loss": 0.0}


@pytest.mark.parametrize("update", [two_steps, two_passes, no_pass])
def test_the_suite_accepts_any_number_of_real_passes(update):
    GUARANTEES["looking_changes_nothing"](Bench(lambda: ocljax.Method(update=update)))
