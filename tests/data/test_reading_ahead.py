"""Rows that stay on the host are read once."""

import os
import threading
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from data_files import own_cache  # noqa: F401

from ocljax.core.host_rows import Streamed
from ocljax.data.images import survey
from ocljax.data.images.decoding import Pixels
from ocljax.data.images.files import ImageFiles


class Counted:
    shape, dtype = (10**6, 1), np.dtype(np.int32)

    def __init__(self):
        self.read, self.threads = [], set()

    def __getitem__(self, ids):
        self.read += ids.tolist()
        self.threads.add(threading.current_thread())
        return ids[:, None]


@pytest.fixture
def streamed(monkeypatch):
    """With the room that large images get."""
    monkeypatch.setattr("ocljax.core.host_rows._KEPT_BYTES", 0)
    return lambda: Streamed(Counted())


def test_large_steps_are_read_once(streamed):
    rows, steps = streamed(), np.arange(6 * 1500).reshape(6, 1500)
    for number in range(-1, len(steps)):
        if number + 1 < len(steps):
            rows.start_reading(steps[number + 1])
        if number >= 0:
            np.testing.assert_array_equal(rows.take(steps[number])[:, 0], steps[number])
    assert sorted(rows.rows.read) == steps.ravel().tolist()


def test_rows_that_are_never_taken_do_not_pile_up(streamed):
    rows = streamed()
    for ids in np.arange(4000).reshape(40, 100):
        rows.start_reading(ids)
    rows.take(np.array([0, 3999])).block_until_ready()
    assert (rows.rows.read.count(0), rows.rows.read.count(3999)) == (2, 1)


def test_the_readers_are_as_many_as_the_cores_that_may_be_used(streamed, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    rows = streamed()
    rows.take(np.arange(2000)).block_until_ready()
    assert len(rows.rows.threads) == 1


@pytest.mark.parametrize(("free", "is_kept"), [(10**6, True), (10**3, False)])
def test_large_arrays_of_bands_are_unpacked_once_if_the_disk_has_room(
    tmp_path, monkeypatch, free, is_kept
):
    monkeypatch.setattr(survey, "_CACHED_BYTES", 0)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=free))
    np.savez_compressed(tmp_path / "0.npz", x=np.ones((8, 9, 9)))
    files = ImageFiles(tmp_path, pa.array(["0.npz"]), Pixels.of_size(9, 8))
    assert isinstance(survey.survey(files, survey.Decoding()).rows, np.memmap) == is_kept
