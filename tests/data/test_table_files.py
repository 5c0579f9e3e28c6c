"""However a table was saved, it gives the clean file's stream, or an error that says why not."""

import bz2
import gzip
import json
import lzma
from datetime import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from data_files import HEADER, clean_rows, read, write_csv

from ocljax.core.errors import InputError
from ocljax.data import limits
from ocljax.data.read.conventions import Conventions
from ocljax.data.read.reading import read_frame
from ocljax.data.read.times import read_times


def changed(column, change):
    return [[change(c) if i == column else c for i, c in enumerate(row)] for row in clean_rows()]


def dated(layout):
    return changed(0, lambda text: datetime.fromisoformat(text).strftime(layout))


def in_new_york(text):
    return f"{text}T23:30:00-05:00"


def typed():
    return pd.DataFrame(clean_rows(), columns=HEADER).astype({"temp": float, "visits": int})


def in_parts(path):
    for number in range(12):
        write_csv(path.with_name(f"part-{number}.csv"), clean_rows()[5 * number : 5 * number + 5])
    return path.with_name("part-*.csv")


def gzipped(path):
    path.write_bytes(gzip.compress(write_csv(path, clean_rows()).read_bytes()))


def packed(compress):
    def save(path):
        path.write_bytes(compress(write_csv(path, clean_rows()).read_bytes()))

    return save


def aligned(path):
    lines = ["".join(f'"{cell}"'.rjust(14) for cell in row) + " \t" for row in [HEADER, *ROWS]]
    path.write_text("\n".join(lines), "utf-8")


def space_before_quotes(path):
    lines = [", ".join(f'"{cell}"' for cell in row) for row in [HEADER, *ROWS]]
    path.write_text("\n".join(lines), "utf-8")


ROWS = clean_rows()
SAVED = {
    "tabs": lambda p: write_csv(p, ROWS, delimiter="\t"),
    "decimal comma": lambda p: write_csv(
        p, changed(2, lambda t: t.replace(".", ",")), delimiter=";"
    ),
    "thousands": lambda p: write_csv(p, changed(3, lambda t: f"{int(t):,}")),
    "brackets": lambda p: write_csv(p, changed(2, lambda t: f"({t[1:]})" if t[0] == "-" else t)),
    "bom": lambda p: write_csv(p, ROWS, encoding="utf-8-sig"),
    "utf-16": lambda p: write_csv(p, ROWS, encoding="utf-16", delimiter="\t"),
    "utf-16 unmarked": lambda p: write_csv(p, ROWS, encoding="utf-16-le"),
    "windows": lambda p: write_csv(p, ROWS, encoding="cp1252", lineterminator="\r\n"),
    "title": lambda p: write_csv(p, ROWS, above="Visits, by day\nlabel,export 7\n\n"),
    "blank rows": lambda p: write_csv(p, [*ROWS[:9], [], ["  "], [""] * 5, *ROWS[9:]]),
    "header case": lambda p: write_csv(p, ROWS, [f" {name.upper()} " for name in HEADER]),
    "label case": lambda p: write_csv(p, [[*ROWS[0][:4], f" {ROWS[0][4].upper()} "], *ROWS[1:]]),
    "row names": lambda p: write_csv(p, [[i, *r] for i, r in enumerate(ROWS)], ["", *HEADER]),
    "write.table": lambda p: write_csv(p, [[i, *r] for i, r in enumerate(ROWS)]),
    "totals": lambda p: write_csv(p, [*ROWS, ["Total", "", "1", "2", ""]]),
    "columns reversed": lambda p: write_csv(p, [r[::-1] for r in ROWS], HEADER[::-1]),
    "unsorted": lambda p: write_csv(p, ROWS[1::2] + ROWS[::2]),
    "day first": lambda p: write_csv(p, dated("%d/%m/%Y")),
    "month first": lambda p: write_csv(p, dated("%m/%d/%y %I:%M %p")),
    "month name": lambda p: write_csv(p, dated("%a, %d %b %Y")),
    "digits": lambda p: write_csv(p, dated("%Y%m%d")),
    "time zone": lambda p: write_csv(p, changed(0, in_new_york)),
    "unix": lambda p: write_csv(p, changed(0, lambda t: pd.Timestamp(t).value // 10**6)),
    "parquet": lambda p: (
        typed().astype({"date": "datetime64[ns]", "city": "category"}).to_parquet(p)
    ),
    "json lines": lambda p: typed().to_json(p, orient="records", lines=True),
    "gzip": gzipped,
    "glob": in_parts,
    "bzip2": packed(bz2.compress),
    "xz": packed(lzma.compress),
    "zstd": packed(lambda content: pa.compress(content, "zstd", asbytes=True)),
    "zip": lambda p: typed().to_csv(p, index=False, compression="zip"),
    "excel": lambda p: (
        typed().astype({"date": "datetime64[ns]"}).to_excel(p.with_suffix(".xlsx"), index=False)
        or p.with_suffix(".xlsx")
    ),
    "feather": lambda p: typed().astype({"city": "category"}).to_feather(p),
    "spaces": lambda p: write_csv(p, ROWS, delimiter=" "),
    "aligned": aligned,
    "space before quotes": space_before_quotes,
    "trailing separator": lambda p: write_csv(p, [[*row, ""] for row in ROWS]),
    "joined end to end": lambda p: write_csv(p, [*ROWS[:9], HEADER, *ROWS[9:]]),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_form_gives_the_clean_result(tmp_path, form):
    clean = read(write_csv(tmp_path / "clean.csv", ROWS))
    other = read(SAVED[form](tmp_path / "saved") or tmp_path / "saved")
    np.testing.assert_array_equal(other.x, clean.x)
    np.testing.assert_array_equal(other.y, clean.y)
    assert other.classes == clean.classes == ("high", "low")
    assert [ids.tolist() for ids in other.split.train] == [i.tolist() for i in clean.split.train]


def test_an_ambiguous_date_names_the_setting_that_decides_it(tmp_path):
    rows = [[f"{1 + i % 3:02}/{1 + i // 20:02}/2020", *row[1:]] for i, row in enumerate(ROWS)]
    path = write_csv(tmp_path / "t.csv", rows)
    with pytest.raises(InputError, match=r"line 3.*'02/01/2020'.*data\.date_order to dmy or mdy"):
        read(path)
    labels = np.array([row[4] == "low" for row in rows])
    assert read(path, date_order="dmy").y[:20].sum() == labels[:20].sum()
    np.testing.assert_array_equal(read(path, date_order="mdy").y[:20], labels[::3])


def test_an_ambiguous_number_names_the_setting_that_decides_it(tmp_path):
    rows = [[row[0], f"1.{100 + i}", row[4]] for i, row in enumerate(ROWS)]
    path = write_csv(tmp_path / "t.csv", rows, ["date", "n", "label"], delimiter=";")
    with pytest.raises(InputError, match=r"data\.decimal"):
        read(path)
    means = [read(path, decimal=mark, holdout=0).encoder.inputs.columns[0].mean for mark in ".,"]
    assert means == pytest.approx([1.1095, 1109.5])


@pytest.mark.parametrize(
    "text",
    [
        "2024-01-31T14:30:00Z",
        "2024-01-31 15:30:00.000+01:00",
        "31.01.2024 14:30",
        "2024/01/31 14:30",
        "Jan 31, 2024 9:30 AM EST",
        "Wed Jan 31 14:30:00 +0000 2024",
        "Wed Jan 31 2024 16:30:00 GMT+0200 (Eastern European Time)",
    ],
)
def test_spellings_of_one_moment(tmp_path, text):
    frame = read_frame(write_csv(tmp_path / "t.csv", [[text], ["2024-01-31 14:30"]], ["at"]))
    assert (read_times(frame, "at", Conventions())[0] == np.datetime64("2024-01-31T14:30")).all()


def test_equal_times_keep_the_files_order_even_if_it_runs_backwards(tmp_path):
    rows = changed(0, lambda text: text[:8] + "01")
    forward = read(write_csv(tmp_path / "a.csv", rows))
    np.testing.assert_array_equal(forward.y, [row[4] == "low" for row in rows])
    np.testing.assert_array_equal(read(write_csv(tmp_path / "b.csv", rows[::-1])).x, forward.x)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"date,label\n", "no rows"),
        (b"date,label,Label\n1,a,b\n", "two columns named"),
        (b"date,x,label\n1,2,a\n2,3,a,b\n3,4,b\n", "line 3: the row has more fields"),
        (b'date,x,label\n1,2,a\n2,3,"b\n3,4,a\n', "line 3.*quotation mark"),
        (b"date,x,lable\n1,2,a\n", "data.target.*Did you mean 'lable'"),
        (b"date,x,label\n2020-01-01,2,a\nsoon,3,b\n", "line 3.*'soon'.*not a date"),
        (b"date,x,label\n12:30,2,a\n12:31,3,b\n", "not a date"),
        (b"date,x,label\n1,2,a\n2,3,b\n", "not dates"),
        (b'{"date": 1}\n{"date": \n', "line 2.*not a JSON object"),
        (b'// rows\n{"date": 1}\n', "line 1.*not a JSON object"),
        (b"PK\x03\x04", "spreadsheet"),
        (b"\x93NUMPY\x01\0", "holds no table"),
        (b"<?xml version='1.0'?><rows/>", "holds no table"),
        (b"t.csv".ljust(257, b"\0") + b"ustar\0", "holds no table"),
        (b"@relation r\n@attribute a real\n@data\n1,2\n", "not valid ARFF.*line 4"),
        (b"1 1:2 2:3\n0 1:2 oops\n", "line 2.*libsvm"),
        ("date,label\n1,、\n".encode("shift_jis"), "not text in UTF-8.*data.encoding"),
        (bz2.compress(b"date,label\n1,a\n")[:-9], "damaged bzip2"),
        (lzma.compress(b"date,label\n1,a\n")[:-9], "damaged xz"),
        (gzip.compress(gzip.compress(b"date,label\n1,a\n")), "inside another"),
        (b"PAR1\0\0 cut short", "damaged Parquet"),
        (gzip.compress(b"date,label\n1,a\n")[:-9], "damaged gzip"),
        (b",".join(b"c%d" % i for i in range(limits.COLUMNS + 1)), "the limit is 20,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_refused_with_its_cause(tmp_path, content, message):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "t.csv")


def test_json_lines_may_mix_types_and_omit_keys(tmp_path):
    records = [{"a": 1, "b": "x"}, {"a": "2.5"}, {"A": None, "b": True}]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, records)))
    frame = read_frame(tmp_path / "t.jsonl")
    assert frame.text("a").to_pylist() == ["1", "2.5", ""]
    assert frame.text("b").to_pylist() == ["x", "", "true"]
