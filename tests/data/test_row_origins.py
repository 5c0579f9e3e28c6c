"""Each row of a data set can be traced to the user's input."""

import numpy as np
import pandas as pd
import pytest

from ocljax import InputError
from ocljax.data.request import Request
from ocljax.data.sources.bike import bike
from ocljax.data.sources.table import table

DAYS = np.random.default_rng(0).permutation(120)
RIDES = pd.DataFrame(
    {
        "date": pd.Timestamp("2024-01-01") + pd.to_timedelta(DAYS, "D"),
        "depot": np.array(["north", "south", None])[DAYS % 3],
        "rain": DAYS % 7,
        "y": DAYS + 0.5,
    }
)


@pytest.mark.parametrize("settings", [{}, {"shuffle": True}, {"group": "depot", "period": 8}])
def test_rows_keep_their_position_time_and_cells(tmp_path, settings):
    rides = RIDES.assign(date=RIDES["date"].mask(DAYS == 7))
    rides[:50].to_csv(tmp_path / "1.csv", index=False)
    rides[50:].to_csv(tmp_path / "2.csv", index=False)
    data = table(Request(), path=str(tmp_path), target="y", time="date", **settings)
    rows = rides.iloc[data.input_rows]
    assert 40 < len(rows) < 120
    assert (rows["y"] == data.y).all()
    assert (rows["date"] == data.times).all()
    assert data.column("depot").tolist() == rows["depot"].fillna("").tolist()
    with pytest.raises(InputError, match="depot"):
        data.column("depto")


def test_numbers_are_dates_only_when_cut_by_the_calendar(tmp_path):
    RIDES.assign(date=RIDES["date"].dt.strftime("%Y%m%d")).to_csv(tmp_path / "1.csv", index=False)
    settings = {"path": str(tmp_path), "target": "y", "time": "date"}
    assert table(Request(), **settings).times is None
    assert (table(Request(), **settings, period="month").times == np.sort(RIDES["date"])).all()


def test_the_bundled_stream_has_times_and_columns():
    data = bike(Request())
    assert [str(time)[:13] for time in data.times[[0, -1]]] == ["2011-01-01T00", "2011-12-31T23"]
    weekdays = (pd.DatetimeIndex(data.times).day_of_week + 1) % 7
    assert data.column("weekday").tolist() == list(map(str, weekdays))
    with pytest.raises(InputError, match="weekday"):
        data.column("weakday")
