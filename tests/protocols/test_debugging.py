"""JAX's debugging flags, in the pure layer and through a config."""

import traceback

import jax
import jax.numpy as jnp
import optax
import pytest
from tiny import config_for, outcome, write_table

import ocljax

KEY, MODEL = jax.random.key(0), ocljax.mlp(2, (6,))


@pytest.fixture(params=[pytest.param("pds", marks=pytest.mark.slow), "realtime"])
def config(request, tmp_path):
    config = config_for(write_table(tmp_path / "t.csv"), request.param)
    return config | {"batch_size": 40, "initial": {"epochs": 1, "batch_size": 40}}


def by_hand(config, factory):
    stream = ocljax.load_stream(config)
    make = getattr(ocljax, config["protocol"]["name"])
    protocol = make(MODEL, factory(), optax.sgd(0.05), batch_size=40)
    state = protocol.init(KEY, stream, MODEL.start(KEY, stream.example()))
    return protocol.metrics(jax.jit(protocol.run)(state, stream)[1])


def by_config(config, factory):
    return ocljax.run(config | {"method": {"name": factory}})


def stopping():
    def update(learner, state, extra, batches, key):
        state, loss = learner.step(state, batches["new"], key)
        breakpoint(loss)
        return state, extra, {"loss": loss}

    return ocljax.Method(update=update)


def test_without_jit_a_breakpoint_sees_numbers_and_the_result_is_the_same(config, monkeypatch):
    monkeypatch.setattr("sys.breakpointhook", lambda loss: None)
    result, seen = by_config(config, stopping), []
    monkeypatch.setattr("sys.breakpointhook", lambda loss: seen.append(float(loss)))
    with jax.disable_jit():
        eager = by_config(config, stopping)
        assert outcome(eager)["metrics"] == pytest.approx(outcome(result)["metrics"])
        assert len(seen) == result.counts["updates"]
        by_hand(config, stopping)
    assert len(seen) == 2 * result.counts["updates"]
    assert min(seen) > 0


@pytest.mark.filterwarnings("error:overflow")
def test_without_jit_an_update_may_branch_on_a_number(config):
    def branching():
        def update(learner, state, extra, batches, key):
            stepped, loss = learner.step(state, batches["new"], key)
            return stepped if float(loss) < 10 else state, extra, {"loss": loss}

        return ocljax.Method(update=update)

    with jax.disable_jit():
        assert by_config(config, branching).counts["updates"] > 0


def careless():
    def update(learner, state, extra, batches, key):
        state, loss = learner.step(state, batches["new"], key)
        root = jnp.sqrt(1.5 - learner.clock.updates)
        return state, extra, {"loss": loss + 0 * root}

    return ocljax.Method(update=update)


@pytest.mark.parametrize("run", [by_hand, by_config])
def test_a_nan_is_traced_to_its_line(config, run):
    config["protocol"] |= {"alpha": 1}
    with jax.debug_nans(True), pytest.raises(FloatingPointError) as caught:
        run(config, careless)
    lines = [frame.line for frame in traceback.extract_tb(caught.tb)]
    assert "root = jnp.sqrt(1.5 - learner.clock.updates)" in lines


def test_a_sound_run_raises_no_alarm_and_an_early_nan_is_not_blamed_on_the_rate(config):
    with jax.debug_nans(True):
        assert ocljax.run(config).status == "ok"
        assert by_hand(config, ocljax.er)["avg_online"] > 0
    note = by_config(config, careless).notes[-1]
    assert "JAX_DEBUG_NANS" in note
    assert "optimizer.lr" not in note
