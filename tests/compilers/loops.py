"""The training loops that are put through the accelerators' compilers. Nothing is run."""

import numpy as np

from ocljax.config.methods import METHODS, protocols_of
from ocljax.data.dataset import Dataset
from ocljax.streams.split import split_rows

ROWS = 2048

EVERY_METHOD = [(name, protocol) for name in METHODS for protocol in protocols_of(name)]
EVERY_METHOD += [("er-fifo-pl", "pds")]

PUBLISHED = {
    "civilcomments": ("distilbert", ("text", (300,), "int32", 2), 16, "er-fifo"),
    "amazon": ("distilbert", ("text", (512,), "int32", 2), 8, "er-fifo"),
    "fmow": ("densenet121", ("image", (224, 224, 3), "uint8", 62), 32, "er-fifo"),
    "poverty": ("resnet18", ("image", (224, 224, 8), "float32", None), 64, "er-fifo-fm"),
    "cloc": ("resnet50", ("image", (256, 256, 3), "uint8", 713), 128, "er"),
}


def shaped(inputs, shape, dtype, classes):
    ids = np.arange(ROWS)
    dataset = Dataset(
        x=np.broadcast_to(np.zeros((), dtype), (ROWS, *shape)),
        y=0.0 * ids,
        split=split_rows(ids // 512, ids >= 0, ids % 8 == 0, 0.2, 0),
        classes=classes and tuple(map(str, range(classes))),
        inputs=inputs,
        fingerprint="zeros",
    )
    return {"source": lambda request: dataset}


def small(method, protocol):
    return {"data": shaped("table", (41,), "float32", 4), "protocol": protocol, "method": method}


def published(name):
    model, data, batch_size, method = PUBLISHED[name]
    settings = {"name": model, "weights": None}
    settings |= {"augment": "crop-flip"} if model == "resnet50" else {}
    protocol = "realtime" if method == "er" else "pds"
    config = {"data": shaped(*data), "protocol": protocol, "model": settings, "method": method}
    return config | {"batch_size": batch_size}
