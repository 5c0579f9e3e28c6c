"""Tables that are more than one plain file with a header, and times in several columns."""

import csv
import gzip
import io
import json
import re
import zipfile

import numpy as np
import pandas as pd
import pytest
from data_files import HEADER, clean_rows, read, write_csv
from sklearn.datasets import dump_svmlight_file

from ocljax.config.loading import read_config
from ocljax.core.errors import InputError
from ocljax.data import limits
from ocljax.data.read import reading
from ocljax.data.read.conventions import Conventions
from ocljax.data.read.once import reading_once
from ocljax.data.read.reading import read_frame
from ocljax.data.read.times import read_times

ROWS = clean_rows()


@pytest.fixture
def clean(tmp_path_factory):
    return read(write_csv(tmp_path_factory.mktemp("clean") / "t.csv", ROWS))


def cells(frame):
    return {name: frame.text(name).to_pylist() for name in frame.columns}


@pytest.mark.parametrize("seed", range(12))
def test_cells_and_lines_agree_with_pythons_reader(tmp_path, seed):
    random = np.random.default_rng(seed)
    words = ["a", "b, c", 'say "d"', "two\nlines", "", "é", "7.50"]
    rows = [[f"r{n}", *random.choice(words[: 7 if seed % 3 else 1], 2)] for n in range(300)]
    for blank in ([], ["", "", ""], ["x", "y", "z"]):
        rows.insert(int(random.integers(300)), blank)
    for row in random.integers(300, size=20 * (seed % 2)):
        del rows[row][2:]
    end = ["\n", "\r\n"][seed % 2]
    path = write_csv(tmp_path / "t.csv", rows, ["x", "y", "z"], lineterminator=end)
    reader, expected, line = csv.reader(io.StringIO(path.read_text("utf-8"))), {}, 1
    for row in reader:
        if any(row) and row[0] != "x":
            expected[line] = [*row, ""][:3]
        line = reader.line_num + 1
    frame = read_frame(path)
    assert frame.line.tolist() == list(expected)
    assert list(map(list, zip(*cells(frame).values(), strict=True))) == list(expected.values())


def test_a_stray_quotation_mark_deep_in_a_file_swallows_no_rows(tmp_path):
    lines = ["a,b", *(f"{n},x" for n in range(900))]
    lines[500], lines[600] = '1,"open', '2,"again" it is'
    (tmp_path / "t.csv").write_text("\n".join(lines))
    with pytest.raises(InputError, match=r"line 501.*quotation mark"):
        read_frame(tmp_path / "t.csv")


@pytest.mark.parametrize("word", ["°C", "é", "5 €", "½", "東京"])
def test_a_little_utf8_is_never_taken_for_another_encoding(tmp_path, word):
    (tmp_path / "t.csv").write_text(f"a|b\n1€|{word}\n", "utf-8")
    assert cells(read_frame(tmp_path / "t.csv")) == {"a": ["1€"], "b": [word]}


def test_one_column_of_text_is_not_split_at_its_spaces_or_commas(tmp_path):
    texts = ["the text and its topic"] * 30 + ["well, then"]
    (tmp_path / "t.csv").write_text("\n".join(["text", *texts]))
    for expected in ([], ["text", "topic"]):
        assert cells(read_frame(tmp_path / "t.csv", expected)) == {"text": texts}


def test_numpys_text_is_read_under_its_comment(tmp_path):
    np.savetxt(tmp_path / "t.txt", np.eye(2), "%g", header="a b")
    assert cells(read_frame(tmp_path / "t.txt", ["b"])) == {"a": ["1", "0"], "b": ["0", "1"]}


@pytest.mark.parametrize("columns", [range(5), [1, 4], [2, 3]], ids=["mixed", "words", "numbers"])
def test_a_first_row_of_data_is_never_the_header(tmp_path, columns):
    first, *rest = [[row[n] for n in columns] for row in ROWS]
    path = write_csv(tmp_path / "t.csv", rest, first)
    frame = read_frame(path)
    assert len(frame) == 60
    assert "data.columns" in frame.notes[0]
    with pytest.raises(InputError, match=r"line 1 looks like data.*data\.columns"):
        read(path)


def test_columns_name_a_file_without_a_header(tmp_path, clean):
    path = write_csv(tmp_path / "t.csv", ROWS[1:], ROWS[0])
    data = read(path, columns=HEADER)
    assert (data.fingerprint, data.notes) == (clean.fingerprint, ())
    with_header = write_csv(tmp_path / "next.csv", [row[::-1] for row in ROWS], HEADER[::-1])
    assert cells(data.encoder.read(with_header)) == cells(data.encoder.read(path))
    with pytest.raises(InputError, match=r"has 5 columns, and data\.columns names 4"):
        read(path, columns=HEADER[1:])


@pytest.mark.parametrize(("names", "notes"), [(["0", "1", "2"], 0), (["2019", "2020", "2021"], 1)])
def test_numbers_that_count_up_are_names(tmp_path, names, notes):
    frame = read_frame(write_csv(tmp_path / "t.csv", [[1.5, 2, 7]] * 3, names))
    assert (list(frame.columns), len(frame.notes)) == (names, notes)


@pytest.mark.parametrize("has_header", [True, False])
def test_labels_in_a_file_of_their_own(tmp_path, clean, has_header):
    write_csv(tmp_path / "x.csv", [row[:4] for row in ROWS], HEADER[:4])
    labels = ["label"] * has_header + [row[4] for row in ROWS]
    (tmp_path / "y.csv").write_text("\n".join(labels))
    (tmp_path / "c.yaml").write_text("data: {path: ., labels: y.csv}")
    settings = read_config(tmp_path / "c.yaml")["data"]
    assert read(**settings).fingerprint == clean.fingerprint
    with pytest.raises(InputError, match=rf"y\.csv, line {labels.index('low') + 1}: .*'low'"):
        read(**settings, classes=["high"])
    (tmp_path / "y.csv").write_text("\n".join(labels[:-1]))
    with pytest.raises(InputError, match="59 labels for the 60 rows"):
        read(**settings)


def test_partition_folders_are_columns(tmp_path, clean):
    frame = pd.DataFrame(ROWS, columns=HEADER)
    frame.to_parquet(tmp_path / "run=1" / "t", partition_cols=["city", "date"])
    for path in ("t", "t/**/*.parquet"):
        assert read(tmp_path / "run=1" / path).fingerprint == clean.fingerprint
    assert "folder by folder" in read(tmp_path / "run=1/t", time=None, period=20).notes[0]
    one = next(tmp_path.glob("run=1/t/city=Oslo/*/*.parquet"))
    assert cells(clean.encoder.read(one))["city"] == ["Oslo"]


@pytest.mark.parametrize("width", [4, 5])
def test_short_rows_have_empty_last_cells(tmp_path, clean, width):
    rows = [
        row + ["checked"] * (n == 2) + [""] * (width == 5 and n > 20) for n, row in enumerate(ROWS)
    ]
    data = read(write_csv(tmp_path / "t.csv", rows, [*HEADER, "remark"]), features=HEADER[1:4])
    assert data.fingerprint == clean.fingerprint
    assert re.search(r"fewer fields.*line 2\)", data.notes[0])


@pytest.mark.parametrize("first", [0, 1], ids=["dates first", "words first"])
@pytest.mark.parametrize(
    "footer",
    [
        [["Source:", "depot survey"], ["Figures", "are provisional"]],
        [[], ["* Provisional figures, as of 2020-04-01"]],
        [["Sources: the depot", " the town", " the port", " the bank", " the mill", " others"]],
        [["Total", "", "1", "2"], [], ["Note: it rained"]],
    ],
)
@pytest.mark.parametrize("form", ["csv", "xlsx"])
def test_footnotes_are_left_out(tmp_path, clean, form, footer, first):
    order = [1, 0, 2, 3, 4] if first else range(5)
    rows = [[row[n] for n in order] for row in [HEADER, *ROWS]] + footer
    if form == "csv":
        write_csv(tmp_path / "t.csv", rows[1:], rows[0])
    else:
        pd.DataFrame(dict(enumerate(row)) for row in rows).to_excel(
            tmp_path / "t.xlsx", header=False, index=False
        )
    data = read(tmp_path / f"t.{form}")
    assert data.fingerprint == clean.fingerprint
    assert "footnotes" in data.notes[0]


def test_a_json_array_may_stand_alone_or_in_an_object(tmp_path, clean):
    records = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
    for document in (records, {"count": 60, "tags": ["a"], "rows": records}):
        (tmp_path / "t.json").write_text(json.dumps(document, indent=1))
        assert read(tmp_path / "t.json").fingerprint == clean.fingerprint


def test_sparks_folders_are_read_or_refused_by_name(tmp_path, clean):
    frame = pd.DataFrame(ROWS, columns=HEADER)
    # It leaves out a key without a value, and writes a file for an empty part.
    for number, part in enumerate((frame[:40], frame[40:].assign(remark="late"))):
        part.to_json(tmp_path / f"part-{number}.json", orient="records", lines=True)
    for name in ("_SUCCESS", ".part-0.json.crc", "part-2.json"):
        (tmp_path / name).touch()
    assert read(tmp_path).fingerprint == clean.fingerprint
    (tmp_path / "orc").mkdir()
    (tmp_path / "orc/part-0.orc").write_bytes(b"ORC\0")
    with pytest.raises(InputError, match="holds ORC files"):
        read(tmp_path / "orc")
    (tmp_path / "_delta_log").mkdir()
    for path in (tmp_path, tmp_path / "*.json"):
        with pytest.raises(InputError, match="Delta Lake"):
            read(path)


def test_an_archive_beside_its_tables_is_not_read_twice(tmp_path, clean):
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        archive.write(write_csv(tmp_path / "t.csv", ROWS), "t.csv")
        archive.writestr("README.txt", "Visits")
    assert read(tmp_path).fingerprint == read(tmp_path / "t.zip").fingerprint == clean.fingerprint
    with zipfile.ZipFile(tmp_path / "t.zip", "a") as archive:
        archive.writestr("more.csv", "a\n1\n")
    with pytest.raises(InputError, match=r"3 files.*more\.csv"):
        read(tmp_path / "t.zip")


def test_the_sheet_with_the_columns_is_read(tmp_path, clean):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        pd.DataFrame({"about": ["visits"], "by": ["day"]}).to_excel(book, sheet_name="Notes")
        for name, rows in {"All": ROWS, "Half": ROWS[:30]}.items():
            frame = pd.DataFrame(rows, columns=HEADER).astype({"temp": float})
            frame.to_excel(book, sheet_name=name, index=False, startrow=2, startcol=1)
    data = read(tmp_path / "t.xlsx", decimal=",")
    assert data.fingerprint == clean.fingerprint
    assert "sheet 'All'" in data.notes[0]
    assert read_frame(tmp_path / "t.xlsx", (), Conventions(sheet="Half")).line[
        [0, -1]
    ].tolist() == [4, 33]


def test_arff_names_its_columns_and_says_which_are_categories(tmp_path):
    head = "% Pumps\n@RELATION p\n@attribute 'the site' {'a, b',c}\n@attribute gear {1,2}\n"
    head += "@attribute flow real\n@attribute label {0,1}\n@DATA\n% rows\n"
    (tmp_path / "t.arff").write_text(head + "'a, b',1,0.5,0\nc,2,?,1,\n?,1,3,1\n" * 9)
    frame = read_frame(tmp_path / "t.arff")
    assert cells(frame)["the site"][:3] == ["a, b", "c", ""]
    assert (len(frame), frame.line[0]) == (27, 9)
    encoder = read(tmp_path / "t.arff", time=None, period=9).encoder
    kinds = {column.name: column.kind for column in encoder.inputs.columns}
    assert kinds == {"flow": "number", "gear": "category", "the site": "category"}


@pytest.mark.parametrize("form", ["libsvm", "npz"])
def test_arrays_come_back_as_they_were_saved(tmp_path, form):
    random = np.random.default_rng(0)
    x, y = (
        (random.normal(size=(30, 4)) * (random.random((30, 4)) < 0.5)).round(3),
        np.arange(30) % 3,
    )
    with (tmp_path / "t").open("wb") as file:
        dump_svmlight_file(x, y, file) if form == "libsvm" else np.savez(file, label=y, x=x)
    frame = read_frame(tmp_path / "t")
    assert list(frame.columns) == ["label", "x_0", "x_1", "x_2", "x_3"]
    np.testing.assert_allclose(np.transpose(list(frame.columns.values())), np.c_[y, x])


def test_nothing_in_an_npz_is_unpickled(tmp_path):
    np.savez(tmp_path / "t.npz", x=np.array([{}], object))
    with pytest.raises(InputError, match="allow_pickle"):
        read_frame(tmp_path / "t.npz")


@pytest.mark.parametrize("form", ["gzip", "zip"])
def test_a_file_that_unpacks_beyond_the_limit_is_refused(tmp_path, monkeypatch, form):
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 10**6)
    content = b"0,0\n" * 10**6
    if form == "gzip":
        # Joined copies are one valid file, here of 10 GB.
        (tmp_path / "t").write_bytes(gzip.compress(content) * 2500)
    else:
        with zipfile.ZipFile(tmp_path / "t", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("t.csv", content)
    with pytest.raises(InputError, match="over 1 MB and over 100 times its size"):
        read_frame(tmp_path / "t")


def test_a_sweep_reads_its_file_once(tmp_path, monkeypatch):
    path, reads, real = write_csv(tmp_path / "t.csv", ROWS), [], reading.read_file
    monkeypatch.setattr(reading, "read_file", lambda *given: reads.append(1) or real(*given))
    with reading_once():
        together = [read(path, seed=seed).fingerprint for seed in range(3)]
    assert len(reads) == 1
    assert together == [read(path, seed=seed).fingerprint for seed in range(3)]
    assert len(reads) == 4


MOMENTS = pd.date_range("2020-12-30", periods=200, freq="37min")


@pytest.mark.parametrize(
    "layouts",
    [
        ["%d/%m/%Y", "%H.%M.%S"],
        ["%Y-%m-%d", "%I:%M %p"],
        ["%Y-%m-%d", "%H", "%M"],
        ["%Y%m%d", "%H:%M"],
        ["%Y", "%m", "%d", "%H", "%M"],
        ["%Y%m", "%d", "%H:%M:%S"],
    ],
    ids=" ".join,
)
def test_a_time_in_several_columns(tmp_path, layouts):
    names = list("abcde")[: len(layouts)]
    rows = [[moment.strftime(layout) for layout in layouts] for moment in MOMENTS]
    frame = read_frame(write_csv(tmp_path / "t.csv", rows, names))
    np.testing.assert_array_equal(read_times(frame, names, Conventions()).values, MOMENTS)


@pytest.mark.parametrize(
    ("time", "period", "message"),
    [
        (["year", "day", "month"], "day", "'day' is out of place"),
        (["day", "month", "year"], "day", "neither a year nor a date"),
        (["year", "month", "n"], "day", "line 3.*'30', which cannot be the day"),
        (["at", "n"], "day", "has a time of day already"),
        ("year", "quarter", "only the year"),
        (["year", "month"], "week", "only the month"),
        (["year", "month", "day"], "hour", "only the day"),
    ],
)
def test_parts_that_make_no_time_or_too_coarse_a_one_are_refused(tmp_path, time, period, message):
    rows = [[2020 + n, 1 + n, 5, 29 + n, f"2020-01-0{n + 1} 10:00", n] for n in range(2)]
    path = write_csv(tmp_path / "t.csv", rows, ["year", "month", "day", "n", "at", "label"])
    with pytest.raises(InputError, match=message):
        read(path, time=time, period=period)


@pytest.mark.parametrize(
    ("spell", "note"),
    [
        (lambda n: f"0{1 + n % 3}.0{1 + n // 20}.2020", "day first.*data.date_order"),
        (lambda n: f"{n % 9 + 1} {['Jan', 'Feb', 'Mar'][n // 20]} 2020 9:00 CST", "CST.*UTC-6"),
        (lambda n: 20_000 + n % 50, "20000 is 1954-10-03"),
    ],
    ids=["points", "zone", "days"],
)
def test_what_is_assumed_about_a_time_is_said(tmp_path, spell, note):
    rows = [[spell(n), *row[1:]] for n, row in enumerate(ROWS)]
    (said,) = read(write_csv(tmp_path / "t.csv", rows)).notes
    assert re.search(note, said)
