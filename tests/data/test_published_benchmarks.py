"""The published benchmarks, on made-up folders, against a plain restatement of their recipe."""

import benchmark_folders as folders
import numpy as np
import pandas as pd
import pytest
from data_files import LETTERS, own_cache, real_file, spelled  # noqa: F401

from ocljax.core.errors import InputError
from ocljax.data.benchmarks.amazon import amazon
from ocljax.data.benchmarks.civilcomments import civilcomments
from ocljax.data.benchmarks.cloc import cloc
from ocljax.data.benchmarks.fmow import fmow
from ocljax.data.benchmarks.poverty import poverty
from ocljax.data.request import Request
from ocljax.streams.divergence import epsilon_kl

TEXT = Request(tokenizer=LETTERS, oracle=True)
SCHEDULES = {
    "civilcomments": "50000,0,0,0 9000,1000,0,0*2 7500,2500,0,0*2 6000,4000,0,0*2 4000,6000,0,0 "
    "4000,3000,3000,0*2 4000,0,6000,0*2 4000,0,3000,3000*2 4000,0,0,6000*2",
    "amazon": "0,50000 500,4500*2 1550,3450*3 2950,2050*4 4250,750*4 5000,0*4",
    "fmow": "120000,0,0,0,0 0,10000,0,0,0 0,9000,1000,0,0 0,6900,3100,0,0*2 0,4100,5900,0,0*2 "
    "0,1500,8500,0,0 0,0,10000,0,0 0,0,9000,1000,0 0,0,6900,3100,0*2 0,0,4100,5900,0*2 "
    "0,0,1500,8500,0*2 0,0,0,10000,0 0,0,0,9000,1000 0,0,0,6900,3100*2 0,0,0,4100,5900*2 "
    "0,0,0,1500,8500*2 0,0,0,0,10000",
    "poverty": "6359,0,0,0 0,800,0,0 0,720,80,0*2 0,552,248,0*2 0,328,400,72*2 0,120,400,280*2 "
    "0,0,400,400 0,0,200,600 0,0,0,800*2",
}
TOTALS = {
    "civilcomments": [131000, 27000, 24000, 18000],
    "amazon": [54450, 80550],
    "fmow": [120000, 42500, 71500, 80000, 46000],
    "poverty": [6359, 4240, 2856, 3304],
}


def schedule_of(name):
    entries = (entry.partition("*") for entry in SCHEDULES[name].split())
    schedule = [list(map(int, mix.split(","))) for mix, _, k in entries for _ in range(int(k or 1))]
    assert np.sum(schedule, axis=0).tolist() == TOTALS[name]
    return schedule


def compare(name, data, row_of, truth, heldout):
    """Check what all four share. Returns period 0's rows, the regression set and the pools."""
    schedule, split, group = schedule_of(name), data.split, truth["group"]
    random = np.random.RandomState(42)
    pools = [random.permutation(np.flatnonzero(group == g)) for g in range(len(schedule[0]))]
    assert len(split.train) == len(schedule)
    used = list(schedule[0])
    for t, mix in enumerate(schedule[1:], start=1):
        expected = set()
        for g, count in enumerate(mix):
            expected |= set(pools[g][used[g] : used[g] + count])
            used[g] += count
        assert set(row_of[split.train[t]]) == expected
        found = np.bincount(group[row_of[split.heldout[t]]], minlength=len(mix))
        assert found.sum() == heldout[1]
        assert np.abs(found - np.array(mix) * heldout[1] / sum(mix)).max() < 1
        assert not set(split.spare[t]) & {*split.train[t], *split.regression_test}
    assert len(split.heldout[0]) == heldout[0]
    parts = [*split.train, *split.heldout, split.regression_train, split.regression_test]
    rows = row_of[np.concatenate(parts)]
    assert len(set(rows)) == len(rows)
    np.testing.assert_allclose(data.y, truth["y"][row_of])
    np.testing.assert_array_equal(data.groups.of_row, group[row_of])
    assert not [note for note in data.notes if "published one has" in note]
    return *(set(row_of[ids]) for ids in (parts[0], *parts[-2:])), pools


def rows_of_texts(data):
    return np.array([int(text.split()[0]) for text in spelled(data.x)])


def rows_of_images(data):
    return np.array([int(name.split("_")[-1].split(".")[0]) for name in data.x.names.to_pylist()])


def protected(truth, *slices):
    return {row for rows in slices for row in rows if truth["protected"][row]}


@pytest.mark.slow
@pytest.mark.parametrize("jigsaw", [False, True])
def test_civilcomments(tmp_path, jigsaw):
    folder, truth = folders.civilcomments(tmp_path, jigsaw)
    data = civilcomments(TEXT, path=str(folder))
    first, train, test, pools = compare(
        "civilcomments", data, rows_of_texts(data), truth, (5000, 1000)
    )
    assert first == set(pools[0][:50_000])
    assert train == protected(truth, *(pool[-7000:-1000] for pool in pools))
    assert test == protected(truth, *(pool[-1000:] for pool in pools))


@pytest.mark.slow
def test_amazon(tmp_path):
    _, truth = folders.amazon(tmp_path)
    data = amazon(TEXT, path=str(tmp_path))
    first, train, test, pools = compare("amazon", data, rows_of_texts(data), truth, (1000, 1000))
    assert first == set(pools[1][:50_000])
    assert (train, test) == (
        protected(truth, pools[1][-4000:-1000]),
        protected(truth, pools[1][-1000:]),
    )
    assert len(data.split.spare[17]) == 130_000 + len(train)


@pytest.mark.slow
def test_fmow(tmp_path):
    _, truth = folders.fmow(tmp_path)
    data = fmow(Request(oracle=True), path=str(tmp_path))
    first, train, test, pools = compare("fmow", data, rows_of_images(data), truth, (1000, 1000))
    assert (first | train, train) == (set(pools[0][:120_000]), protected(truth, pools[0][:120_000]))
    assert test == protected(truth, pools[0][-10_000:])
    assert (len(data.classes), data.x[np.arange(2)].shape) == (62, (2, 224, 224, 3))


def check_poverty(root, truth):
    data = poverty(Request(oracle=True), path=str(root), verify="exists")
    first, train, test, pools = compare("poverty", data, rows_of_images(data), truth, (100, 100))
    urban = [row for row in pools[0][:-100] if truth["protected"][row]]
    assert (train, test) == (set(urban[:1500]), set(urban[1500:]))
    assert first == set(pools[0][:-100]) - set(urban)
    assert (data.classes, data.x[np.arange(2)].shape) == (None, (2, 224, 224, 8))
    return [len(pool) for pool in pools], len(first) + len(train)


def test_poverty(tmp_path):
    folder, truth = folders.poverty(tmp_path)
    check_poverty(tmp_path, truth)
    index = pd.read_csv(folder / "dhs_metadata.csv")
    index[:-1].to_csv(folder / "dhs_metadata.csv")
    assert "the published one has" in poverty(Request(), path=str(folder), verify="none").notes[0]
    index[:9000].to_csv(folder / "dhs_metadata.csv")
    with pytest.raises(InputError, match="The schedule needs"):
        poverty(Request(), path=str(folder))


@pytest.mark.slow
def test_the_real_survey_clusters_give_povertys_published_sizes(tmp_path):
    real = pd.read_csv(real_file("poverty_clusters.csv"))
    clusters = (
        real["year"].to_numpy(),
        real["urban_rural"].to_numpy() == 1,
        real["wealthpooled"].to_numpy(),
    )
    sizes, initial = check_poverty(tmp_path, folders.poverty(tmp_path, clusters)[1])
    assert sizes == [7129, 5005, 3494, 4041]
    assert abs(initial - 6359) < 20


def test_only_amazons_schedule_is_progressive():
    largest = {
        name: max(map(epsilon_kl, schedule_of(name), schedule_of(name)[1:])) for name in SCHEDULES
    }
    assert [name for name, divergence in largest.items() if divergence < 0.17] == ["amazon"]


def test_a_missing_benchmark_says_how_to_get_it():
    with pytest.raises(InputError, match="ocljax data fetch fmow"):
        fmow(Request())


@pytest.mark.parametrize("verify", ["decode", "exists"])
def test_cloc_counts_its_missing_photos_and_places_its_test_rows(tmp_path, verify):
    folders.cloc(tmp_path, missing={3, 61})
    data = cloc(Request(by_period=False), path=str(tmp_path), size=8, verify=verify)
    stream, test = data.split.train[1], data.split.heldout[1]
    assert data.x[stream][:, 0, 0, 0].tolist() == [n for n in range(60) if n != 3]
    assert not data.x[np.arange(70)][[3, 61]].any()
    np.testing.assert_array_equal(data.y[test], data.x[test][:, 0, 0, 0] % 7)
    np.testing.assert_allclose(data.split.heldout_position, np.delete(np.arange(10) / 10 + 0.05, 1))
    assert (len(data.classes), "2 of 70 images" in data.notes[0]) == (713, True)


def test_clocs_first_rows_keep_the_same_share_of_its_test_rows(tmp_path):
    folders.cloc(tmp_path)
    split = cloc(Request(), path=str(tmp_path), rows=30, period=12, size=8).split
    assert [len(ids) for ids in split.train + split.heldout] == [12, 12, 6, 2, 2, 1]
