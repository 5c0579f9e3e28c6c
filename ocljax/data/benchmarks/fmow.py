"""FMoW-WPDS: land use in satellite images, year by year."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from ocljax.core.errors import InputError
from ocljax.data.benchmarks import loaders
from ocljax.data.benchmarks.catalogue import locate
from ocljax.data.benchmarks.metadata import read_columns
from ocljax.data.benchmarks.wpds import Design, Scale, build, draw
from ocljax.data.dataset import Dataset
from ocljax.data.images.survey import Decoding
from ocljax.data.request import Request
from ocljax.data.sources.flat_settings import flat_settings

_TEST_POOL = 10_000
_REGIONS = ("Asia", "Americas")
_DESIGN = Design(
    sizes={"to 2013": 132_948, "2014": 54_575, "2015": 87_358, "2016": 140_459, "2017": 54_746},
    schedule=[
        (120000, 0, 0, 0, 0),
        (0, 10000, 0, 0, 0),
        (0, 9000, 1000, 0, 0),
        *[(0, 6900, 3100, 0, 0)] * 2,
        *[(0, 4100, 5900, 0, 0)] * 2,
        (0, 1500, 8500, 0, 0),
        (0, 0, 10000, 0, 0),
        (0, 0, 9000, 1000, 0),
        *[(0, 0, 6900, 3100, 0)] * 2,
        *[(0, 0, 4100, 5900, 0)] * 2,
        *[(0, 0, 1500, 8500, 0)] * 2,
        (0, 0, 0, 10000, 0),
        (0, 0, 0, 9000, 1000),
        *[(0, 0, 0, 6900, 3100)] * 2,
        *[(0, 0, 0, 4100, 5900)] * 2,
        *[(0, 0, 0, 1500, 8500)] * 2,
        (0, 0, 0, 0, 10000),
    ],
    heldout=(1000, 1000),
    reserved=(_TEST_POOL, 0, 0, 0, 0),
)


@flat_settings
def fmow(
    request: Request, /, *, path: str | None = None, scale: Scale = 1.0, decoding: Decoding
) -> Dataset:
    """FMoW-WPDS: 25 periods of satellite images. Asia and the Americas are the regression set."""
    index, notes = locate(path, "fmow")
    names = ("split", "category", "country_code", "timestamp")
    columns = read_columns(index, dict.fromkeys(names, pa.string()))
    countries = read_columns(
        index.parent / "country_code_mapping.csv", {"alpha-3": pa.string(), "region": pa.string()}
    )
    kept, years = columns["split"] != "seq", columns["timestamp"].astype("U4")
    if not np.char.isdecimal(years[kept]).all():
        raise InputError(
            f"{index} has a timestamp that is not ISO 8601. Fetch the benchmark again."
        )
    group = np.full(len(kept), -1)
    group[kept] = np.clip(years[kept].astype(int) - 2013, 0, 4)
    drawn = draw(_DESIGN, group)
    codes = countries["alpha-3"][np.isin(countries["region"], _REGIONS)]
    protected = np.isin(columns["country_code"].astype(str), codes.astype(str))
    first, test = drawn.train[0][0], drawn.pools[0][-_TEST_POOL:]
    drawn = replace(drawn, train=[[first[~protected[first]]], *drawn.train[1:]])
    regression = first[protected[first]], test[protected[test]]
    category = columns["category"].astype(str)
    classes = np.unique(category[kept])
    y = np.searchsorted(classes, category)
    load = loaders.numbered_images(index.parent / "images", "rgb_img_{}.png", None, decoding)
    data = build(request, drawn, regression, y, tuple(classes.tolist()), load, scale, notes, index)
    # The first 19 characters are the time to the second, without the zone's Z.
    return replace(data, times=columns["timestamp"][data.input_rows].astype("U19").astype("M8[us]"))
