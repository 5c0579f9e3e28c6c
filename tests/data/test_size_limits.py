"""A small file that declares a great size is refused before it takes the memory."""

import io
import zipfile

import numpy as np
import openpyxl
import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from ocljax.core.errors import InputError
from ocljax.data import limits
from ocljax.data.read.reading import read_frame

ROWS = 2_000_000
LONG = pa.DictionaryArray.from_arrays(np.zeros(2000, np.int8), ["x" * 100_000])
ODS = """<office:document-content xmlns:office="o" xmlns:table="t"><office:body><office:spreadsheet>
<table:table table:name="s"><table:table-row table:number-rows-repeated="1000000">
<table:table-cell table:number-columns-repeated="95" office:value-type="float" office:value="1"/>
</table:table-row></table:table></office:spreadsheet></office:body></office:document-content>"""


def stray_cell(path):
    book = openpyxl.Workbook()
    book.active.append(["a", "b"])
    book.active["CQ1048576"] = 1
    book.save(path)


def zipped(path, **files):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)


def wrong_shape(path):
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**13,)}
    np.lib.format.write_array_header_1_0(array := io.BytesIO(), header)
    zipped(path, **{"x.npy": array.getvalue()})


def arrow(write, cells, **options):
    return lambda path: write(pa.table({"a": cells}), path, **options)


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (arrow(parquet.write_table, LONG, store_schema=False, compression="zstd"), "the limit"),
        (arrow(parquet.write_table, pa.nulls(ROWS, pa.int64())), "the limit"),
        (arrow(feather.write_feather, np.zeros(ROWS), compression="lz4"), "the limit"),
        (arrow(feather.write_feather, np.zeros(ROWS), compression="zstd"), "the limit"),
        (arrow(feather.write_feather, pa.nulls(ROWS)), "the limit"),
        (arrow(feather.write_feather, LONG), "the limit"),
        (lambda path: path.write_text("1 1:1 19000:1\n" * 200), "the limit"),
        (stray_cell, "CQ1048576"),
        (lambda path: zipped(path, mimetype="", **{"content.xml": ODS}), "1,000,000 rows"),
        (wrong_shape, "damaged npz"),
    ],
)
def test_it_is_refused_before_it_is_read(tmp_path, monkeypatch, save, message):
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 10**6)
    save(tmp_path / "t")
    before, pool = pa.default_memory_pool(), pa.proxy_memory_pool(pa.default_memory_pool())
    pa.set_memory_pool(pool)
    POOLS.append(pool)
    try:
        with pytest.raises(InputError, match=message):
            read_frame(tmp_path / "t")
    finally:
        pa.set_memory_pool(before)
    assert pool.max_memory() < 10**7


POOLS = []  # A pool must outlive all that it has given out.
