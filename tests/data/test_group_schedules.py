"""The ε-KL divergence, and streams that follow a schedule of groups."""

import itertools

import numpy as np
import pytest
from data_files import write_csv

from ocljax.core.errors import InputError
from ocljax.data.request import Request
from ocljax.data.sources.table import table
from ocljax.streams.divergence import epsilon_kl, shift_schedule


def steps(weights):
    return [epsilon_kl([a, 1 - a], [b, 1 - b]) for a, b in itertools.pairwise(weights)]


def test_the_published_divergences_and_schedule():
    weights = [1, 0.90, 0.69, 0.41, 0.15, 0]
    assert shift_schedule(rho=0.17, eps=0.02) == weights
    assert steps(weights) == pytest.approx([0.1661, 0.1674, 0.1663, 0.1595, 0.1625], abs=5e-5)
    assert epsilon_kl([1, 0], [0, 1]) == pytest.approx(4.912, abs=5e-4)


def test_it_is_the_kl_divergence_where_no_weight_is_below_epsilon():
    stats = pytest.importorskip("scipy.stats")
    p, q = [0.2, 0.3, 0.5], [0.6, 0.1, 0.3]
    assert epsilon_kl(p, q) == pytest.approx(stats.entropy(q, p))


@pytest.mark.parametrize("rho", [0.02, 0.3, 1, 10])
def test_any_generated_schedule_stays_under_its_bound(rho):
    weights = shift_schedule(rho)
    assert (weights[0], weights[-1]) == (1, 0)
    assert max(steps(weights)) < rho


@pytest.mark.parametrize("q", [[1], [-1, 2], [0, 0], [np.nan, 1], "ab"])
def test_weights_that_are_no_mix_are_refused(q):
    with pytest.raises(InputError, match="group"):
        epsilon_kl([0.5, 0.5], q)


@pytest.fixture
def cut(tmp_path):
    sites = ["north"] * 500 + ["south"] * 300 + ["east"] * 200
    rows = [[site, i, i] for i, site in enumerate(sites)]
    path = str(write_csv(tmp_path / "t.csv", rows, ["site", "x", "y"]))

    def cut(request=None, **settings):
        return table(request or Request(), path=path, target="y", group="site", **settings)

    return cut


def mixes(data, *parts):
    """The target is the row's place in the file, which tells its site."""
    site = np.searchsorted([500, 800], data.y, side="right")
    periods = map(np.concatenate, zip(*parts, strict=True))
    return [np.bincount(site[ids], minlength=3).tolist() for ids in periods]


def test_a_generated_schedule_hands_over_from_group_to_group(cut):
    data = cut(period=50)
    found = mixes(data, data.split.train, data.split.heldout)
    assert data.groups.names == ("north", "south", "east")
    assert (len(found), found[:2], found[5:7]) == (
        11,
        [[50, 0, 0], [45, 5, 0]],
        [[0, 50, 0], [0, 45, 5]],
    )
    assert (len(np.unique(data.y)), data.x.shape[1]) == (1000, 1)
    assert cut(**data.resolved).fingerprint == data.fingerprint


def test_by_default_periods_are_as_long_as_the_groups_allow(cut):
    longest = cut().resolved["period"]
    with pytest.raises(InputError, match=f"group 'south', which has 300.*period to {longest}"):
        cut(period=longest + 1)


def test_the_oracle_gets_other_rows_in_each_periods_mix(cut):
    schedule = [[100, 0], [30, 30], [0, 400]]
    data = cut(
        Request(oracle=True), groups=["north", ["south", "east"]], schedule=schedule, holdout=0
    )
    groups = data.groups.of_row
    assert [np.bincount(groups[ids], minlength=2).tolist() for ids in data.split.train] == schedule
    spare = [np.bincount(groups[ids], minlength=2).tolist() for ids in data.split.spare]
    assert spare == [[0, 0], [50, 50], [0, 100]]
    assert not any(set(a) & set(b) for a, b in zip(data.split.spare, data.split.train, strict=True))
    assert "in period 2, it has 100: 62%" in data.notes[-1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"schedule": [[1, 0], [0, 1]]}, "list of 3 numbers"),
        ({"schedule": [[0.5, 0, 0], [0, 1, 0]]}, "sum to 1"),
        ({"groups": ["north", "soth"]}, "Did you mean 'south'"),
        ({"rho": 1e-6}, "Raise rho"),
        ({"period": "month"}, "number of rows"),
    ],
)
def test_a_wrong_schedule_is_explained(cut, settings, message):
    with pytest.raises(InputError, match=message):
        cut(**settings)
