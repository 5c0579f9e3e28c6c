"""Small tables to read, and the way to the real data."""

import csv
import os
from pathlib import Path

import numpy as np
import pytest

from ocljax.data.request import Request, Tokenizer
from ocljax.data.sources.table import table

HEADER = ["date", "city", "temp", "visits", "label"]

LETTERS = Tokenizer(
    "letters",
    lambda texts: np.array([[*t.encode()[:12].ljust(12, b"\0")] for t in texts], np.int32),
)


def spelled(tokens):
    return [bytes(row.tolist()).rstrip(b"\0").decode() for row in np.asarray(tokens)]


def clean_rows():
    """Twenty days of each of three months."""
    random = np.random.default_rng(0)
    return [
        [
            f"2020-{1 + i // 20:02}-{1 + i % 20:02}",
            str(random.choice(["Zürich", "New York", "Oslo"])),
            f"{random.uniform(-5, 30):.2f}",
            str(random.integers(500, 5000)),
            str(random.choice(["high", "low"])),
        ]
        for i in range(60)
    ]


def write_csv(path, rows, header=HEADER, encoding="utf-8", above="", **dialect):
    with Path(path).open("w", newline="", encoding=encoding) as file:
        file.write(above)
        csv.writer(file, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return path


def read(path, request=None, **settings):
    settings = {"target": "label", "time": "date", "period": "month", **settings}
    return table(request or Request(), path=str(path), **settings)


def real_file(name):
    folder = os.environ.get("OCLJAX_TEST_DATA")
    if not folder or not (Path(folder) / name).exists():
        pytest.skip(f"needs {name} in the folder that OCLJAX_TEST_DATA names")
    return Path(folder) / name


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OCLJAX_CACHE_DIR", str(tmp_path / "cache"))
