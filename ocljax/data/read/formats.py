"""One file as a frame: unpacked, decoded, and read as the format that its content shows."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import charset_normalizer
import pyarrow as pa
from python_calamine import CalamineError

from ocljax.core.errors import InputError
from ocljax.data import limits
from ocljax.data.read import typed
from ocljax.data.read.conventions import Conventions
from ocljax.data.read.delimited import delimited_sheet
from ocljax.data.read.frame import Frame
from ocljax.data.read.grid import read_grid
from ocljax.data.read.workbook import workbook_sheet

_SIGNS = {
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh[1-9]1AY",
    "xz": rb"\xfd7zXZ",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "zip or spreadsheet": rb"PK\x03\x04",
    "spreadsheet": rb"\xd0\xcf\x11\xe0",
    "Parquet": rb"(?s)PAR1.{0,200}\0",
    "Feather": rb"ARROW1\0|\xff\xff\xff\xff",
}
_UNPACKERS: dict[str | None, Callable[[Any], Any]] = {
    "gzip": gzip.open,
    "bzip2": bz2.open,
    "xz": lzma.open,
    "zstd": lambda file: pa.CompressedInputStream(file, "zstd"),
}
_BINARY = {"Parquet": typed.read_parquet, "Feather": typed.read_feather, "npz": typed.read_npz}
_JSON = re.compile(rb'\s*(\{|\[\s*\{|(#|//|```).*\n[\s[]*\{\s*")')
_ARFF = re.compile(rb"(\s*%.*\n)*+\s*(?i:@relation)\s")
_LIBSVM = re.compile(rb"(\s*(#.*|[-+.0-9]+ *)\n)*+[-+.,e0-9]+([ \t]+\w+:[-+.eE0-9]+)+\s*(#|\n|$)")
_NO_TABLE = re.compile(rb"(?s)\s*<[?!h]|.{0,512}(?:[\x01-\x06]|\0{8})")
_DAMAGE = (EOFError, OSError, ValueError, RuntimeError, MemoryError, zlib.error, lzma.LZMAError)
_WIDE = ["utf_16", "utf_32", "utf_16_le", "utf_16_be"]
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
READABLE = "CSV, Parquet, JSON, Feather or a workbook"


def read_file(
    path: Path, expected: Sequence[str], conventions: Conventions, keeps_empty: bool
) -> Frame:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check data.path.") from None
    kind, notes = _kind(content), list[str]()
    try:
        if kind in _UNPACKERS:
            packed = io.BytesIO(content)
            kind = _kind(content := _unpacked(_UNPACKERS[kind](packed), packed.tell, path))
        if kind == "zip or spreadsheet":
            content, kind = _unzipped(content, path)
        if kind in _BINARY:
            return _BINARY[kind](content, path)
        if kind == "spreadsheet":
            sheet = workbook_sheet(content, path, expected, conventions.sheet, notes)
            return read_grid(sheet, path, expected, conventions, keeps_empty).noting(*notes)
        if kind:
            raise InputError(f"{path} holds a {kind} file inside another. Unpack it first.")
        content, encoding = _as_utf8(content, path, conventions.encoding, notes)
        if _JSON.match(content):
            return typed.read_json(content, path).noting(*notes)
        if _ARFF.match(content):
            return typed.read_arff(content, path).noting(*notes)
        if _LIBSVM.match(content):
            return typed.read_libsvm(content, path, expected)
        sheet = delimited_sheet(content, path, encoding, expected)
        return read_grid(sheet, path, expected, conventions, keeps_empty).noting(*notes)
    except InputError:
        raise
    except (*_DAMAGE, zipfile.BadZipFile, pa.ArrowException, CalamineError) as error:
        raise InputError(
            f"{path} is a damaged {kind or 'text'} file ({error}). Copy or export it again."
        ) from None


def _kind(content: bytes) -> str | None:
    """Identify a binary format by its magic bytes, or return None for text."""
    return next((kind for kind, sign in _SIGNS.items() if re.match(sign, content)), None)


def _unpacked(stream: Any, consumed: Callable[[], int], path: Path) -> bytes:
    content = io.BytesIO()
    while block := stream.read(2**24):
        content.write(block)
        limits.check_growth(path, consumed(), content.tell())
    return content.getvalue()


def _unzipped(content: bytes, path: Path) -> tuple[bytes, str | None]:
    """Return a zip's content and format: itself if a workbook or `.npz`, else its one table."""
    archive = zipfile.ZipFile(io.BytesIO(content))
    limits.check_growth(path, len(content), sum(entry.file_size for entry in archive.infolist()))
    names = [name for name in archive.namelist() if not re.search(r"/$|(^|/)\.[^./]", name)]
    if {"[Content_Types].xml", "mimetype"}.intersection(names):
        return content, "spreadsheet"
    if names and all(name.endswith(".npy") for name in names):
        return content, "npz"
    tables = [name for name in names if not re.search(r"(?i)readme|licen[cs]e|\.names$", name)]
    if len(tables) != 1:
        raise InputError(
            f"{path} is a zip archive of {len(names)} files ({', '.join(names[:5])}), not of one "
            "table. Unpack it, and name the table with data.path."
        )
    content = _unpacked(archive.open(tables[0]), lambda: path.stat().st_size, path)
    return content, _kind(content)


def _as_utf8(content: bytes, path: Path, given: str | None, notes: list[str]) -> tuple[bytes, str]:
    """Return the content as UTF-8 with LF line ends and no BOM, and its original encoding."""
    # Limit the candidates, or charset_normalizer mistakes some UTF-8 for Windows-1252, and some
    # Windows-1252 for UTF-16.
    is_wide = content.startswith(_WIDE_MARKS) or 4 * content[:4096].count(0) > len(content[:4096])
    text, encoding = None, given
    with contextlib.suppress(ValueError, LookupError):
        if not given or content.startswith((codecs.BOM_UTF8, *_WIDE_MARKS)):
            matches = charset_normalizer.from_bytes(
                content,
                cp_isolation=_WIDE if is_wide else ["utf_8", "cp1252"],
                threshold=1e9,  # A table is not prose, so no amount of "chaos" rules one out.
                preemptive_behaviour=False,
            )
            encoding = min((match.encoding for match in matches), key="utf_8".__ne__)
        text = content if encoding == "utf_8" else content.decode(str(encoding)).encode()
    if text is None or _NO_TABLE.match(text):
        raise InputError(
            f"{path} is not text in {given or 'UTF-8, UTF-16 or Windows-1252'}, or holds no table. "
            f"Name its encoding with data.encoding, such as cp1251; or save it as {READABLE}."
        )
    if encoding == "cp1252" and not given:
        notes.append(
            f"{path.name} is not UTF-8, and is read as Windows-1252. "
            "If its letters come out wrong, set data.encoding."
        )
    text = text.removeprefix(codecs.BOM_UTF8)
    text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in text else text
    return text, str(encoding).replace("_", "-").replace("cp125", "windows-125")
