"""What each fast path of the image models gains on a CPU: a training step with it turned off."""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable
from unittest import mock

import jax
import numpy as np
import optax

import ocljax
from ocljax.models.image import batch_norm, convolution

STEPS = 2
MODELS = {"resnet18": (16, 224), "densenet121": (8, 224), "slim_resnet18": (32, 32)}


def _plain_batch_norm(x: jax.Array, mask: jax.Array, *own: jax.Array) -> batch_norm.Prepared:
    return batch_norm._scaled(batch_norm._standardise.fun(x, mask), *own)


WITHOUT = {
    "Winograd": (convolution, "WINOGRAD_FROM", 2**62),
    "batch norm's gradient": (batch_norm, "_normalise", _plain_batch_norm),
}


def compiled(name: str, without: str | None) -> Callable[[], float]:
    (rows, side), optimizer = MODELS[name], optax.sgd(0.01, 0.9)
    model, key = getattr(ocljax, name)(10, None), jax.random.key(0)
    x = np.random.default_rng(0).integers(0, 256, (STEPS, rows, side, side, 3), np.uint8)
    shapes = jax.eval_shape(model.init, key, x[0])
    weights = jax.tree.map(lambda leaf: np.full(leaf.shape, 0.01, leaf.dtype), shapes)

    def step(state: tuple, x: jax.Array) -> tuple[tuple, None]:
        def loss(params: dict) -> tuple[jax.Array, dict]:
            outputs, stats = model.apply(
                state[0]._replace(params=params), x, x[:, 0, 0, 0] >= 0, key
            )
            return jax.numpy.sin(outputs).mean(), stats

        grads, stats = jax.grad(loss, has_aux=True)(state[0].params)
        updates, opt_state = optimizer.update(grads, state[1])
        return (
            ocljax.Weights(optax.apply_updates(state[0].params, updates), stats),
            opt_state,
        ), None

    state = jax.device_put((weights, optimizer.init(weights.params)))
    jax.clear_caches()
    with mock.patch.object(*WITHOUT[without]) if without else contextlib.nullcontext():
        program = jax.jit(lambda *both: jax.lax.scan(step, *both)).lower(state, x).compile()

    def seconds() -> float:
        began = time.perf_counter()
        jax.block_until_ready(program(state, x))
        return (time.perf_counter() - began) / STEPS

    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=list(MODELS))
    parser.add_argument("without", nargs="*", help=f"by default all of: {', '.join(WITHOUT)}")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    steps = {name: compiled(options.model, name) for name in (None, *(options.without or WITHOUT))}
    rounds = [{name: run() for name, run in steps.items()} for _ in range(options.rounds + 1)][1:]
    usual = statistics.median(r[None] for r in rounds)
    print(f"{options.model}, JAX {jax.__version__}: {usual:.3f} s")
    for name in list(steps)[1:]:
        print(f"  without {name}: {statistics.median(r[name] / r[None] for r in rounds):.2f}×")


if __name__ == "__main__":
    main()
