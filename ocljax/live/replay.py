"""A stream's later periods sent to a real live model, one by one, to see what its gate would do."""

import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from ocljax.data.dataset import Dataset
from ocljax.data.delays import own_periods, periods_due
from ocljax.data.read.frame import Frame
from ocljax.live.first_version import make_first_version
from ocljax.live.live_model import LiveModel
from ocljax.live.storage.folder import creating
from ocljax.live.storage.records import Event
from ocljax.live.storage.settings import Settings

_ID = "ocljax row"


def replayed(settings: Settings, dataset: Dataset) -> Iterator[tuple[pd.DataFrame, Event]]:
    """Yield the served predictions and the update's event for each period after period 0.

    Each update gets the period's rows, and any earlier rows whose labels have just arrived.
    """
    assert dataset.frame
    assert dataset.encoder
    own, due = own_periods(dataset), periods_due(dataset, settings.config.protocol["label_delay"])
    frame = dataset.frame.adding({_ID: pa.array(np.arange(len(own)))})
    target = frame.find(dataset.encoder.target.name)

    def known_in(period: int) -> Frame:
        rows = np.flatnonzero((own == period) | (due == period))
        places = pa.array(np.arange(len(rows)), mask=due[rows] > period)
        return (part := frame.take(rows)).adding({target: part[target].take(places)})

    # Fix the formats and classes from the whole file, since a single period may be ambiguous.
    known = {name: getattr(dataset.encoder.conventions, name) for name in ("decimal", "date_order")}
    data = settings.config.data.but(**known, classes=dataset.classes and list(dataset.classes))
    config = dataclasses.replace(settings.config, data=data)
    with tempfile.TemporaryDirectory() as path:
        with creating(Path(path)) as folder:
            settings = Settings(config, dataclasses.replace(settings.live, id=_ID))
            make_first_version(folder, settings, None, known_in(0))
        model = LiveModel(path)
        for period in range(1, len(dataset.split.train)):
            yield (
                model.predict(frame.take(np.flatnonzero(own == period))),
                model.update(known_in(period)),
            )
