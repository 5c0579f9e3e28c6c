"""The loops that a small model gets on a GPU or a TPU, run and lowered here."""

import re

import jax
import numpy as np
import optax
import pytest

import ocljax

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(330, 3)).astype(np.float32)
STREAM = ocljax.make_stream(X, X[:, 0] > X[:, 1], period=np.arange(330) // 110, classes=2)
MODEL, SGD = ocljax.mlp(2, hidden=(4,)), optax.sgd(0.05, 0.9)
LATE = {"label_delay": 2, "alpha": 0.5, "complexity": "5/2"}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def on(backend, monkeypatch, function):
    """Traced as for that backend."""
    with monkeypatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: backend)
        return jax.jit(lambda: function()).trace()


def assert_forms_match(monkeypatch, function):
    plain, fixed = (on(b, monkeypatch, function).lower().compile()() for b in ("cpu", "gpu"))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-6), plain, fixed)


def in_real_time(method, **settings):
    protocol = ocljax.realtime(MODEL, method, SGD, batch_size=2, memory=16, **settings)
    state = protocol.init(KEY, STREAM, MODEL.init(KEY, STREAM.example()))

    def function():
        chunk = protocol.plan_traced(state, STREAM, 70, 128)
        after, report = protocol.run_chunk(state, STREAM, chunk)
        is_real = chunk.jobs.each.arrivals.each.rows.x[:70] >= 0
        return after.job, after.learning, after.memory, report["predicted"][:70] * is_real

    return function


@pytest.mark.accelerator
@pytest.mark.parametrize(
    ("method", "settings"),
    [
        (ocljax.er(steps="4/3"), LATE),
        (ocljax.polrs(), {"complexity": 3}),
        slow(ocljax.er(), {}),
        slow(ocljax.fbo(), {}),
        slow(ocljax.mir(), LATE),
        slow(ocljax.gss(), LATE),
        slow(ocljax.lwf(), {}),
    ],
)
def test_real_time_matches_the_cpus_form(monkeypatch, method, settings):
    assert_forms_match(monkeypatch, in_real_time(method, **settings))


def part_of_a_period():
    protocol = ocljax.pds(MODEL, ocljax.er_fifo(2), optax.adam(0.01), batch_size=8)
    state = protocol.init(KEY, STREAM, MODEL.init(KEY, STREAM.example()))._replace(cursor=3)
    return lambda: protocol.advance(state, STREAM, 19).learning


@pytest.mark.accelerator
def test_a_period_that_is_cut_short_matches_the_cpus_form(monkeypatch):
    assert_forms_match(monkeypatch, part_of_a_period())


@pytest.mark.parametrize(("backend", "platform"), [("gpu", "cuda"), ("tpu", "tpu")])
@pytest.mark.parametrize("loop", [part_of_a_period, lambda: in_real_time(ocljax.mir(), **LATE)])
def test_the_loops_are_exported_without_a_call_to_the_host(monkeypatch, loop, backend, platform):
    function = loop()
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    exported = jax.export.export(
        jax.jit(lambda: jax.tree.leaves(function())), platforms=[platform]
    )()
    assert "stablehlo.while" in exported.mlir_module()
    assert "callback" not in exported.mlir_module()


@pytest.mark.parametrize("settings", [{}, LATE])
def test_only_the_loop_over_chunks_depends_on_the_data(monkeypatch, settings):
    def open_loops(backend):
        traced = on(backend, monkeypatch, in_real_time(ocljax.er(), **settings))
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        assert "callback" not in text
        conditions = re.findall(r"\n( +)cond \{(.*?)\} do \{", text, re.DOTALL)
        return [len(depth) for depth, test in conditions if "stablehlo.constant" not in test]

    assert len(open_loops("gpu")) == 1
