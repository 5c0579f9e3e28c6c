"""A column means the same in every format, and a typed one never passes through text."""

import json
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from ocljax.config.schema import validate
from ocljax.core.errors import InputError
from ocljax.data.request import Request

ROWS = 120
CATEGORIES = ("address", "city", "shop", "version", "zip")
NUMBERS = ("count", "flag", "level", "price", "ratio", "wait", "weight")


def read(source, **settings):
    given = {"path": str(source)} if hasattr(source, "suffix") else {"source": source}
    data = {**given, "target": "y", "period": 40, "holdout": 0, **settings}
    return validate({"data": data}).data.build(Request())


def kinds(data):
    return {column.name: column.kind for column in data.encoder.inputs.columns}


def random_table(seed):
    """And each column of numbers as it is meant."""
    random = np.random.default_rng(seed)

    def among(*values):
        return random.permuted(np.resize(values, ROWS).reshape(3, -1), axis=1).ravel()

    numbers = {
        "count": random.integers(-5000, 5000, ROWS).astype(float),
        "flag": among(0.0, 1.0),
        "level": np.where(among(*range(10)) == 0, np.nan, random.integers(-80, 80, ROWS) / 8),
        "price": random.integers(1, 10**6, ROWS) / 100,
        "ratio": np.where(among(*range(8)) == 0, np.nan, random.uniform(1, 9, ROWS).round(3)),
        "wait": random.integers(1, 10**6, ROWS).astype(float),
        "weight": random.uniform(1, 90, ROWS).round(1),
    }
    days = pd.date_range("2023-01-01", periods=3, freq="MS", tz="Europe/Berlin").repeat(40)
    table = pd.DataFrame(
        {
            "at": days + pd.to_timedelta(np.arange(ROWS), "min"),
            "address": among("10.179.141.165", "10.231.198.138", "192.168.100.101"),
            "city": among("Zürich", 'New "York", NY', "two\nlines", None),
            "shop": pd.Categorical(among(100, 117, 129)),
            "version": among("1.2", "1.9.1", "2.0.13"),
            "zip": among("00501", "02134", "94105"),
            "count": numbers["count"].astype(int),
            "flag": numbers["flag"] > 0,
            "level": np.nan_to_num(numbers["level"], nan=-99.9).astype(np.float32),
            "price": [Decimal(f"{price:.2f}") for price in numbers["price"]],
            "ratio": numbers["ratio"],
            "wait": pd.to_timedelta(numbers["wait"], "s").as_unit(random.choice(["s", "ms", "ns"])),
            "weight": [f"{weight} kg" for weight in numbers["weight"]],
            "y": among(-1, 1),
        }
    )
    return table, numbers


def plain(table):
    """For the formats that have neither zones, durations, decimals nor float32."""
    level = table["level"].astype(str).astype(float)
    texts = {name: table[name].astype(str) for name in ("at", "wait")}
    return table.assign(level=level, price=table["price"].astype(float), **texts)


def as_arff(table, path):
    def cell(value):
        return "?" if pd.isna(value) else json.dumps(value, ensure_ascii=False)

    table = plain(table).astype({"flag": int})
    types = {name: "real" if table[name].dtype.kind in "if" else "string" for name in table}
    types |= {"shop": "{100,117,129}", "y": "{-1,1}"}
    head = "".join(f"@attribute {name} {kind}\n" for name, kind in types.items())
    rows = "".join(",".join(map(cell, row)) + " % it's, a row\n" for row in table.to_numpy(object))
    path.write_text(f"@relation r\n{head}@data\n{rows}", "utf-8")


def as_npz(table, path):
    texts = {n: table[n].fillna("").to_numpy(str) for n in ("address", "city", "version", "zip")}
    others = {"at": table["at"].astype(str), "weight": table["weight"]}
    arrays = {name: np.asarray(table[name]) for name in table} | texts
    arrays |= {name: cells.to_numpy(str) for name, cells in others.items()}
    np.savez(path, **arrays | {"price": arrays["price"].astype(float)})


def as_german(table, path):
    table = plain(table).assign(weight=table["weight"].str.replace(".", ","))
    table.to_csv(path, sep=";", decimal=",", index=False, encoding="cp1252")


def in_parts(table, path):
    path.mkdir()
    table[:50].to_parquet(path / "1.parquet")
    table[50:].assign(wait=table["wait"].dt.as_unit("us")).to_parquet(
        path / "2.parquet", index=False
    )


def as_views(table, path):
    cells = pa.array(table["city"]).dictionary_encode()
    views = pa.DictionaryArray.from_arrays(cells.indices, cells.dictionary.cast(pa.string_view()))
    feather.write_feather(pa.table(table.drop(columns="city")).append_column("city", views), path)


SAVED = {
    "t.csv": lambda table, path: table.to_csv(path, index=False),
    "t.tsv.gz": lambda table, path: table.to_csv(path, sep="\t", index=False),
    "german.csv": as_german,
    "t.jsonl": lambda table, path: plain(table).to_json(path, orient="records", lines=True),
    "t.json": lambda table, path: plain(table).to_json(path, orient="records", indent=1),
    "t.xlsx": lambda table, path: plain(table).to_excel(path, index=False),
    "t.arff": as_arff,
    "t.npz": as_npz,
    "t.parquet": lambda table, path: table.to_parquet(path),
    "arrow.parquet": lambda t, path: parquet.write_table(
        pa.table(t).replace_schema_metadata(), path
    ),
    "t.feather": lambda table, path: table.to_feather(path),
    "views.feather": as_views,
    "parts.d": in_parts,
    "pandas": lambda table, path: table,
    "arrow": lambda table, path: pa.table(table),
    "polars": lambda t, path: pl.from_pandas(t.astype({"shop": str}).astype({"shop": "category"})),
}
WITHOUT_CATEGORIES = (".csv", ".gz", ".jsonl", ".json", ".xlsx", ".npz")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("form", SAVED)
def test_one_table_is_one_data_set_in_every_format(tmp_path, form, seed):
    table, numbers = random_table(seed)
    given = SAVED[form](table, tmp_path / form)
    listed = {"categorical": ["shop"]} if form.endswith(WITHOUT_CATEGORIES) else {}
    source = tmp_path / form if given is None else given
    data = read(source, time="at", period="month", missing=[-99.9], **listed)
    assert kinds(data) == dict.fromkeys(CATEGORIES, "category") | dict.fromkeys(NUMBERS, "number")
    start = 0
    for column in data.encoder.inputs.columns:
        cells, start = data.x[:, start : start + column.width], start + column.width
        if column.kind == "number":
            meant = numbers[column.name]
            assert column.mean == pytest.approx(np.nanmean(meant[:40]), rel=1e-12)
            expected = np.nan_to_num((meant - column.mean) / np.nanstd(meant[:40]))
            np.testing.assert_allclose(cells[:, 0], expected, rtol=1e-5, atol=1e-6)
        else:
            own = table[column.name]
            expected = pd.get_dummies(own.astype(str).str.lower().where(own.notna())).to_numpy()
            np.testing.assert_array_equal(cells[:, : expected.shape[1]] > 0, expected)
    assert [len(ids) for ids in data.split.train] == [40, 40, 40]
    np.testing.assert_array_equal(data.times, table["at"].dt.tz_localize(None))
    assert [data.labels[int(number)] for number in data.y] == table["y"].tolist()
    assert [note for note in data.notes if "Windows-1252" not in note] == []


def small(**columns):
    return pd.DataFrame({"x": np.linspace(0, 1, ROWS) ** 2, "y": [0, 1] * 60} | columns)


def saved(tmp_path, table, name="t.csv", **options):
    table.to_csv(tmp_path / name, index=False, **options)
    return tmp_path / name


@pytest.mark.parametrize("form", ["t.parquet", "t.feather", "pandas"])
@pytest.mark.parametrize("unit", ["M", "Q", "W", "D"])
def test_pandas_periods_are_times(tmp_path, form, unit):
    table = small(t=pd.period_range("2020-01-06", periods=ROWS, freq=unit))
    given = SAVED[form](table, tmp_path / form)
    data = read(tmp_path / form if given is None else given, time="t", period="quarter")
    np.testing.assert_array_equal(data.times, table["t"].dt.start_time)


@pytest.mark.parametrize("kind", [np.float16, np.float32])
def test_a_code_matches_in_the_columns_own_precision(kind):
    table = small(a=np.resize([-9.9, 1, 2, 3], ROWS).astype(kind))
    expected = read(small(a=np.resize([np.nan, 1, 2, 3], ROWS))).fingerprint
    for missing in ([-9.9], {"a": [-9.9]}):
        assert read(table, missing=missing).fingerprint == expected


def test_long_decimals_stay_apart_and_short_ones_match_their_code():
    ids = [Decimal(10**20 + n % 3) for n in range(ROWS)]
    assert len(read(small(y=ids), task="classification").classes) == 3
    cents = [Decimal(n) / 100 for n in range(ROWS)]
    for code in (0.07, 0.35, 0.57):
        assert np.isnan(read(small(y=cents), missing=[code]).y).sum() == 1


@pytest.mark.parametrize("form", ["t.xlsx", "t.jsonl", "pandas", "joined"])
def test_a_stored_number_is_never_parsed(tmp_path, form):
    a = [round(1 + n / 15 + 0.001, 3) for n in range(ROWS)]
    table = small(a=[*a[:-1], "n/a"], b=[f"{n % 9},5" for n in range(ROWS)])
    source = tmp_path / form
    if form == "joined":
        source.mkdir()
        table[:100].astype({"a": float}).to_parquet(source / "1.parquet")
        table[100:].assign(a="2,5").to_csv(source / "2.csv", index=False)
    else:
        writers = {"t.xlsx": lambda: table.to_excel(source, index=False), "pandas": lambda: table}
        written = writers.get(form, lambda: table.to_json(source, orient="records", lines=True))()
        source = source if written is None else written
    means = [column.mean for column in read(source, features=["a", "b"]).encoder.inputs.columns]
    assert means == pytest.approx([np.mean(a[:40]), np.mean(np.arange(40) % 9 + 0.5)])


def test_a_declared_na_is_a_label(tmp_path):
    regions = ["NA", "EU", None] * 40
    head = "@relation r\n@attribute x real % 'kg'\n@attribute y {NA,EU}\n@data\n"
    (tmp_path / "t.arff").write_text(
        head + "".join(f"{n},{r or '?'}\n" for n, r in enumerate(regions))
    )
    for source in (small(y=pd.Categorical(regions)), tmp_path / "t.arff"):
        data = read(source)
        assert data.classes == ("EU", "NA")
        np.testing.assert_array_equal(data.y[:3], [1, 0, np.nan])


@pytest.mark.parametrize(
    "other",
    [
        ["10.179.141.165", "192.168.100.101", "10.1.2.3"],
        ["1.100.200", "1.2.3", "1.10"],
        ["flat 2, 3rd floor", "1,5", "the yard", "a shed"],
    ],
    ids=["addresses", "versions", "words"],
)
def test_a_column_that_is_no_number_has_no_say_in_the_decimal_mark(tmp_path, other):
    y = 1.001 + np.arange(ROWS) / 16
    table = small(x=np.arange(ROWS) % 7, other=np.resize(other, ROWS), y=[f"{v:.3f}" for v in y])
    data = read(saved(tmp_path, table))
    np.testing.assert_allclose(data.y, y, atol=1e-3)
    assert kinds(data)["other"] == "category"


def test_zero_padded_cells_are_codes_unless_they_are_times_or_listed(tmp_path):
    padded = [f"{n % 24:02}" for n in range(ROWS)]
    path = saved(
        tmp_path, small(branch=padded, depHour=padded, y=[f"{n % 30:03}" for n in range(ROWS)])
    )
    data = read(path)
    assert (kinds(data)["branch"], kinds(data)["depHour"]) == ("category", "number")
    assert data.labels[:2] == ["000", "001"]
    assert kinds(read(path, numeric=["branch"]))["branch"] == "number"


def test_a_code_without_its_zeros_is_the_one_known_code_that_fits(tmp_path):
    encoder = read(saved(tmp_path, small(zip=["00501", "007", "07"] * 40))).encoder
    later = small(zip=["501", "00501", "7", "007"] * 30)
    x = encoder.x(encoder.read(saved(tmp_path, later, "later.csv")))[0][:4, 1:].argmax(1)
    assert x.tolist() == [0, 0, 3, 1]


@pytest.mark.parametrize(
    ("spellings", "labels"),
    [
        (["+1", "-1", "1", "−1", "1.0", "-1.", "01", "-1e+00"], [1, -1]),
        (["0", "2", "-0", "+2", "-0.0", "2,0"], [0, 2]),
        (["True", "0", "1", "false"], [1, 0]),
        (["TRUE", "FALSE"], [True, False]),
        (["1000", "5", "1,000", "05"], [1000, 5]),
    ],
    ids=str,
)
def test_labels_that_are_one_number_are_one_class(tmp_path, spellings, labels):
    data = read(saved(tmp_path, small(y=np.resize(spellings, ROWS))), task="classification")
    found = [data.labels[int(number)] for number in data.y]
    assert (found, type(found[0])) == (labels * 60, type(labels[0]))


def test_text_in_a_typed_source_stays_text():
    assert read(small(y=["0", "1"] * 60)).labels == ["0", "1"]


def test_one_fraction_among_classes_is_refused_by_its_line(tmp_path):
    path = saved(tmp_path, small(y=[*np.arange(ROWS - 1) % 4, 1.5]))
    with pytest.raises(InputError, match=r"line 121: .*'1\.5'.*4 different whole.*data\.task"):
        read(path)
    assert read(path, task="regression").classes is None


@pytest.mark.parametrize("unit", [" kg", "°C", "\u00a0m²", " km/h"])
@pytest.mark.parametrize("name", ["x", "y"])
def test_one_unit_in_every_cell_is_read(tmp_path, name, unit):
    clean = small(y=np.arange(ROWS) * 1.25 - 9).round(3)
    table = clean.assign(**{name: [f"{value}{unit}" for value in clean[name]]})
    data = read(saved(tmp_path, table))
    assert (data.fingerprint, data.notes) == (read(clean).fingerprint, ())
    table.loc[99, name] = "500 g"
    with pytest.raises(InputError, match=r"line 101: .*'500 g', which is not a number of"):
        read(saved(tmp_path, table))


def test_several_units_or_a_few_labels_stay_categories(tmp_path):
    mixed = [f"{n} {['kg', 'lb'][n % 2]}" for n in range(ROWS)]
    data = read(
        saved(tmp_path, small(mixed=mixed, term=["36 months", "60 months", "1 months"] * 40))
    )
    assert (kinds(data)["mixed"], kinds(data)["term"]) == ("category", "category")
    assert any("the column has several" in note for note in data.notes)


def test_a_column_that_repeats_later_is_no_id():
    products = [f"P{n % 45}" for n in range(ROWS)]
    assert not any("an id" in note for note in read(small(product=products)).notes)
