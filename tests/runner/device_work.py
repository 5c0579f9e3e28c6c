"""Prints how much of the devices' arithmetic a bundled grid needs, by XLA's own count.

The grid is as it is bundled. Its data is 16×16 noise, and its model is two convolutions.
"""

import importlib
import itertools
import json
import re
import sys

import flax.linen as nn
import numpy as np
from tiny import loop_of

from ocljax.config.loading import read_config
from ocljax.data.dataset import Dataset
from ocljax.runner.layout import Layout
from ocljax.runner.placement import schedule
from ocljax.runner.sweep import sweep_specs
from ocljax.streams.split import split_rows

IDS = np.arange(2048)


class Small(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Conv(32, (3, 3))(x / 255))
        return nn.Dense(self.outputs)(nn.relu(nn.Conv(32, (3, 3))(x)).mean((1, 2)))


def noise(request):
    return Dataset(
        x=np.zeros((len(IDS), 16, 16, 3), np.uint8),
        y=IDS % 4.0,
        split=split_rows(IDS // 512, IDS >= 0, IDS % 8 == 0, 0.2, 0),
        classes=tuple("abcd"),
        inputs="image",
        fingerprint="noise",
    )


def flops(spec, layout):
    return loop_of(spec, layout, 1).compile().cost_analysis()["flops"]


def share(config, devices, alone):
    config = config | {"data": {"source": noise}, "model": Small, "compute": {"devices": devices}}
    specs, needed, spent, divided = sweep_specs(config, {})[0], 0, 0, {}
    for group, placement in itertools.chain(*itertools.chain(*schedule(specs, len(specs)))):
        spec, layout = group[0], placement.layout
        assert len(layout.devices) == devices
        if layout.spread == "runs":
            own = len(group) / (-(-len(group) // placement.size) * placement.size)
        else:
            # A method's numbers do not change how its batches are divided.
            kind = re.sub(r"-[\d.]+|,? ?seed.*", "", spec.name)
            if kind not in alone:
                alone[kind] = flops(spec, Layout(layout.devices[:1], "runs")), spec
            if kind not in divided:
                divided[kind] = alone[kind][0] / flops(alone[kind][1], layout) / devices
            own = divided[kind]
        work = sum(p.functions.training_flops(p.protocol.updates(p.data.host)) for p in group)
        needed, spent = needed + work, spent + work / min(own, 1)
    return {"share": needed / spent, "divided": divided}


if __name__ == "__main__":
    # XLA counts a loop's body once, so PoLRS must loop over its models on one device too.
    importlib.import_module("ocljax.methods.polrs").batch_devices = lambda: 2
    config, alone = read_config(sys.argv[1]), {}
    print(json.dumps({devices: share(config, devices, alone) for devices in (4, 8)}))
