"""Prints how a packed DistilBERT's training pass on four devices compares with that on one."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
from tiny_models import KEY, differentiated, noisy_weights, relative_error, text_folder, texts

import ocljax
from ocljax.models.text import packing
from ocljax.runner.layout import Layout


def main(folder, rows):
    sizes = {"dim": 32, "hidden_dim": 128, "max_position_embeddings": 40}
    model = ocljax.distilbert(2, text_folder(folder, **sizes))
    lengths = np.random.default_rng(0).integers(1, 25, rows) * (np.arange(rows) != 3)
    x = texts(lengths, 40)
    weights = jax.tree.map(lambda leaf: leaf[None], noisy_weights(model, x))

    def measured(devices):
        layout = Layout(tuple(jax.devices()[:devices]), "batch")

        def step(_, weights, x):
            if layout.batch_sharding:
                x = jax.lax.with_sharding_constraint(x, layout.batch_sharding)
            return differentiated(model)(weights, x, lengths > 0, KEY)

        program = jax.jit(layout.over_runs(step)).lower((), weights, x).compile()
        return program.cost_analysis()["flops"], jax.device_get(program((), weights, x))

    (alone, expected), (each, found) = measured(1), measured(4)
    print(json.dumps({"share": each / alone, "error": relative_error(found, expected)}))


if __name__ == "__main__":
    packing.LARGE = int(sys.argv[3])
    main(Path(sys.argv[1]), int(sys.argv[2]))
