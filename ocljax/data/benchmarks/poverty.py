"""Poverty-WPDS: a wealth index from eight-band satellite images, year by year."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from ocljax.data.benchmarks import loaders
from ocljax.data.benchmarks.catalogue import locate
from ocljax.data.benchmarks.metadata import read_columns
from ocljax.data.benchmarks.wpds import Design, Scale, build, draw
from ocljax.data.dataset import Dataset
from ocljax.data.images.survey import Decoding
from ocljax.data.request import Request
from ocljax.data.sources.flat_settings import flat_settings

_HELDOUT, _URBAN_TRAINING, _BANDS = 100, 1500, 8
_DESIGN = Design(
    sizes={"to 2011": 7129, "2012-13": 5005, "2014": 3494, "2015 on": 4041},
    schedule=[
        (6359, 0, 0, 0),
        (0, 800, 0, 0),
        *[(0, 720, 80, 0)] * 2,
        *[(0, 552, 248, 0)] * 2,
        *[(0, 328, 400, 72)] * 2,
        *[(0, 120, 400, 280)] * 2,
        (0, 0, 400, 400),
        (0, 0, 200, 600),
        *[(0, 0, 0, 800)] * 2,
    ],
    heldout=(_HELDOUT, _HELDOUT),
    reserved=(0, 0, 0, 0),
)


@flat_settings
def poverty(
    request: Request, /, *, path: str | None = None, scale: Scale = 1.0, decoding: Decoding
) -> Dataset:
    """Poverty-WPDS: 14 periods of satellite images. Urban places are the regression set."""
    index, notes = locate(path, "poverty")
    types = {"wealthpooled": pa.float64(), "year": pa.float64(), "urban": pa.bool_()}
    columns = read_columns(index, types)
    drawn = draw(_DESIGN, np.searchsorted([2011, 2013, 2014], columns["year"]))
    # Period 0 is not a slice like the others: its size follows from how many places are rural.
    first, heldout = np.split(drawn.pools[0], [-_HELDOUT])
    is_urban = columns["urban"].astype(bool)[first]
    drawn = replace(
        drawn, train=[[first[~is_urban]], *drawn.train[1:]], heldout=[[heldout], *drawn.heldout[1:]]
    )
    regression = first[is_urban][:_URBAN_TRAINING], first[is_urban][_URBAN_TRAINING:]
    pattern = "landsat_poverty_img_{}.npz"
    load = loaders.numbered_images(index.parent / "images", pattern, _BANDS, decoding)
    return build(
        request, drawn, regression, columns["wealthpooled"], None, load, scale, notes, index
    )
