"""What a method may ask for: payloads, row ids, a bounded memory, pending rows and `begin`."""

import ast
import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ocljax
from ocljax import Epoch, InputError, Method, Sample
from ocljax.testing import Bench


@pytest.mark.parametrize("name", ["a_gem", "class_means", "der", "ema", "iwms", "shrink_perturb"])
def test_a_method_needs_only_public_names(name):
    source = (Path(ocljax.__file__).parent / "methods" / f"{name}.py").read_text()
    imports = [node for node in ast.parse(source).body if isinstance(node, ast.ImportFrom)]
    used = {a.name for node in imports if node.module.startswith("ocljax") for a in node.names}
    assert {"Method"} <= used <= {*ocljax.__all__}


def stamping():
    """Stores each row's id and the number of updates so far, and counts its periods."""

    def update(learner, state, extra, batches, key):
        return state, extra + jnp.array([1, 0]), {"loss": 0.0}

    return Method(
        init=lambda learner, state: jnp.zeros(2, int),
        update=update,
        begin=lambda learner, state, extra: extra + jnp.array([0, 1]),
        payload=lambda learner, state, extra, batch: {
            "id": batch.ids,
            "when": jnp.full(len(batch.mask), extra[0]),
        },
        draws={"new": Epoch(), "replay": Sample("retention", 8), "pending": Sample("pending", 2)},
    )


@pytest.fixture(scope="module", params=["pds", "realtime"])
def stamped(request):
    return Bench(stamping, request.param)


def test_a_payload_and_an_id_come_back_with_their_row(stamped):
    stored, replayed = {}, set()
    for event in stamped.trace.events:
        if event.kind == "payload":
            stored |= dict.fromkeys(event.ids("stored"), event.extra["when"][0])
        elif event.kind == "update":
            batch, ids = event.batches["replay"], event.ids("replay")
            assert batch.ids[batch.mask].tolist() == batch.payload["id"][batch.mask].tolist() == ids
            assert batch.payload["when"][batch.mask].tolist() == [stored[row] for row in ids]
            assert not event.batches["new"].payload["id"].any()
            assert (event.batches["new"].ids[~event.batches["new"].mask] == -1).all()
            replayed |= {stored[row] for row in ids}
    assert len(replayed) > 2


def test_begin_is_called_once_a_period_under_both_protocols(stamped):
    begun = [event.position for event in stamped.trace.events if event.kind == "begin"]
    # In real time, batches 0, 1, 3, 4, 6, 7, 9 and 10 are trained on. The periods start in
    # batches 0, 5 and 7.
    assert begun == ([0, 1, 2] if stamped.by_period else [0, 6, 7])
    assert stamped.trace.state.learning.extra[1] == 3


def test_pending_rows_have_arrived_and_show_no_label(stamped):
    rows = stamped.stream.train.rows(1, 4)
    for event in stamped.trace.updates:
        late = [] if stamped.by_period else rows[4 * event.position + 4 :][:4]
        assert set(event.ids("pending")) <= set(late)
        assert bool(event.ids("pending")) == bool(len(late))
        assert not event.batches["pending"].y.any()


def watch(protocol, draws, delays=None, memory_rule="fifo", **settings):
    """The ids in each draw of each update, on 12 rows. Under pds a period has 4."""
    seen, ids = [], np.arange(12)

    def update(learner, state, extra, batches, key):
        jax.debug.callback(lambda b: seen.append(jax.device_get(b)), batches, ordered=True)
        return state, extra, {"loss": 0.0}

    method = Method(update=update, draws={"new": Epoch(), **draws}, memory=memory_rule)
    period = ids // 4 if protocol is ocljax.pds else 0 * ids + 1
    stream = ocljax.make_stream(ids[:, None] * 1.0, ids, period, classes=None, holdout=0)
    stream = stream if delays is None else stream.delayed(delays)
    model = ocljax.Model(None, lambda weights, x, mask, key: (x, ()))
    built = protocol(model, method, optax.sgd(1), alpha=1.0, **settings)
    state, step = (
        built.init(jax.random.key(0), stream, ocljax.Weights(0.0, ())),
        jax.jit(built.step),
    )
    for _ in range(built.length(stream)):
        state, _ = step(state, stream)
    jax.effects_barrier()
    return {n: [sorted(b[n].x[b[n].mask, 0].astype(int)) for b in seen] for n in method.draws}


def keep_the_first(state, offer):
    return state, jnp.full(len(offer.batch.mask), -1)


@pytest.mark.parametrize(
    ("rule", "held"),
    [("fifo", [[1, 2, 3], [5, 6, 7]]), (ocljax.MemoryRule(place=keep_the_first), [[0, 1, 2]] * 2)],
)
def test_a_bounded_memory_under_pds(rule, held):
    draws = {"memory": Sample("recent", replace=False)}
    assert watch(ocljax.pds, draws, memory_rule=rule, batch_size=4, memory=3)["memory"] == held


def test_each_label_arrives_after_its_own_delay():
    # Rows 0 and 3 are both due with batch 3, as are its own two, which then wait their turn.
    delays = [3, 0, 0, 1.5, 99, 0, 0, 0, 1, 0, 0, 1]
    draws = {"pending": Sample("pending", 4, replace=False)}
    seen = watch(ocljax.realtime, draws, delays, batch_size=2)
    assert seen["new"] == [[1], [2], [5], [0, 3], [6, 7], [8, 9]]
    assert seen["pending"] == [[0], [0, 3], [0, 3, 4], [4], [4, 8], [4, 11]]


def reading(name):
    def update(learner, state, extra, batches, key):
        return state, extra, {"loss": name(batches)}

    return lambda: Method(update=update)


def but(**fields):
    return lambda: dataclasses.replace(ocljax.nbo(epochs=1), **fields)


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (reading(lambda batches: batches["replay"]), "The draw 'replay' is not declared"),
        (reading(lambda batches: batches["new"].ids), r"row_ids=True"),
        (but(memory="resevoir"), "resevoir.*reservoir"),
        (but(draws={"new": Epoch(), "replay": "retention"}), "not an Epoch or a Sample"),
        (but(payload=lambda *_: jnp.zeros(())), "one entry for each of the batch's 4 rows"),
        (but(predict=lambda *_: jnp.zeros(4)), "must give 3 outputs for each of 4 rows"),
        (but(memory=ocljax.MemoryRule(place=lambda state, offer: (state, 0))), "one whole number"),
    ],
)
def test_a_mistake_is_explained(factory, message):
    with pytest.raises(InputError, match=message):
        Bench(factory, "realtime")


def test_a_hook_that_would_never_be_called_is_refused():
    with pytest.raises(InputError, match="follows the score of each stream batch"):
        Bench(ocljax.polrs, "pds")
    with pytest.raises(InputError, match="never call its trainer's payload"):
        ocljax.Labeller(ocljax.der_pp(), lambda *_: None)
