"""Every OCL-PDS method trains full-size DistilBERT within 12 GB, and adapters need far less."""

import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np
import optax
import pytest
from real_text import comments

import ocljax
from ocljax.models.text.distilbert import distilbert
from ocljax.models.text.tokenizer import BASE, tokenize

pytestmark = pytest.mark.slow

LIMIT, ADAPTED_LIMIT = 12e9, 4e9
STEPS = 2
# FBO takes no steps, and FixMatch is for images.
METHODS = {
    **{
        name: getattr(ocljax, name)
        for name in ("nbo", "er_fifo", "er_fifo_rw", "mir", "maxloss", "gem_pds", "l2reg", "ewc")
    },
    "er_fifo_pl": lambda epochs: ocljax.pseudo_label(ocljax.er_fifo(epochs), 1),
}


def peak():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def apart(function, *arguments):
    """A process of its own has a peak of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()


def train(name, lora, ids, labels):
    """The updates made, whether they were finite, and the most bytes used or set aside."""
    rows = np.arange(len(ids))
    stream = ocljax.make_stream(
        ids, labels, rows // 96, classes=2, holdout=0.0, regression_set=rows < 64
    )
    model, key = distilbert(2, lora=lora), jax.random.key(0)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(1e-5))
    protocol = ocljax.pds(model, METHODS[name](STEPS), optimizer, batch_size=16)
    state = jax.jit(protocol.init)(key, stream, model.start(key, stream.example()))
    advance = jax.jit(protocol.advance, donate_argnums=0).lower(state, stream, 1).compile()
    while state.learning.updates < STEPS and state.period == 1:
        state = advance(state, stream, 1)
    # Longer texts would touch more of what is set aside, so that counts as well as what was used.
    spec = advance.memory_analysis()
    planned = spec.argument_size_in_bytes + spec.temp_size_in_bytes
    planned += spec.output_size_in_bytes - spec.alias_size_in_bytes
    return int(state.learning.updates), bool(state.learning.diverged_at < 0), peak(), planned


@pytest.mark.parametrize(("name", "lora"), [*((name, None) for name in METHODS), ("gem_pds", 8)])
def test_a_few_steps_fit(name, lora):
    table = comments().sample(128, random_state=0)
    ids = tokenize(table.comment_text.tolist(), BASE, 300)
    updates, finite, used, planned = apart(train, name, lora, ids, np.array(table.toxic))
    print(f"{name}: used {used / 1e9:.1f} GB, planned {planned / 1e9:.1f} GB")
    assert updates == STEPS
    assert finite
    assert max(used, planned) < (ADAPTED_LIMIT if lora else LIMIT)


def sweep_mapped(table, runs):
    config = {
        "data": {"source": table, "target": "toxic", "text": "comment_text", "period": 16},
        "model": {"name": "distilbert", "lora": 8, "max_tokens": 32, "pack": False},
        "protocol": {"name": "pds", "alpha": 1},
        "initial": {"epochs": 0},
        "method": "NBO-1",
        "compute": {"map": "vmap"},
        "grid": {"optimizer.lr": [1e-4 * (1 + run) for run in range(runs)]},
    }
    return [result.counts["updates"] for result in ocljax.sweep(config).runs], peak()


def test_eight_adapted_runs_mapped_together_take_under_twice_the_memory_of_one():
    table = comments().sample(48, random_state=0)
    (updates, one), (all_updates, eight) = (apart(sweep_mapped, table, runs) for runs in (1, 8))
    print(f"one run: {one / 1e9:.2f} GB, eight: {eight / 1e9:.2f} GB")
    assert all_updates == 8 * updates > [0]
    assert eight < 2 * one
