"""Parsing cells as numbers, with either decimal mark and an optional unit."""

import contextlib
import re
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ocljax.data.read.conventions import Conventions
from ocljax.data.read.frame import MIXED, Frame, normalised

_WORDS = {"true": 1.0, "false": 0.0, "inf": np.inf, "infinity": np.inf}
_CURRENCIES = "$€£¥₹"


def _pattern(mark: str, thousands: str) -> str:
    lakhs = "(?:,[0-9]{2})*" * (mark == ".")
    grouped = rf"[1-9][0-9]{{0,2}}{lakhs}(?:[{thousands}][0-9]{{3}})+"
    return rf"(?:(?:[0-9]+|{grouped})(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:e[-+]?[0-9]+)?"


_THOUSANDS = {".": ", '’", ",": ". '’"}
_NUMBER = {mark: re.compile(_pattern(mark, others)) for mark, others in _THOUSANDS.items()}
_PLAIN = {mark: rf"^-?[0-9]+([{mark}][0-9]+)?([eE][-+]?[0-9]+)?$" for mark in _THOUSANDS}
_DURATION = re.compile(r"-?[0-9]+ days?,? \+?[0-9]+:[0-9:.]+|-?p[0-9]+dt[0-9hms.]+")


@dataclass(frozen=True)
class Numbers:
    """A column parsed as numbers: NaN where a cell is missing or `foreign` (non-numeric text)."""

    values: np.ndarray
    foreign: np.ndarray

    @property
    def are_most(self) -> bool:
        """Whether numbers outnumber the non-numeric cells, which then count as mistakes."""
        return bool((~np.isnan(self.values)).sum() > self.foreign.sum())


def is_text(cells: pa.Array) -> bool:
    return cells.type in (pa.string(), pa.large_string())


def texts_in(frame: Frame, name: str) -> pa.Array:
    """A column's cells that were stored as text, with null for the others."""
    if (cells := frame[name]).type == MIXED:
        return pc.if_else(cells.field("number").is_null(), cells.field("text"), None)
    return cells if is_text(cells) else pa.nulls(len(cells), pa.string())


def parse_number(folded: str, mark: str) -> float | None:
    """Parse normalised text with the decimal `mark`, or return None. Durations give seconds.

    >>> parse_number("(1.234,5)", ","), parse_number("12%", "."), parse_number("1,5", ".")
    (-1234.5, 0.12, None)
    """
    if _DURATION.fullmatch(folded):
        return pd.to_timedelta(
            folded.upper() if "p" in folded else folded, errors="coerce"
        ).total_seconds()
    text, sign = folded.replace("−", "-").strip(_CURRENCIES + " "), 1.0
    if text.startswith("(") and text.endswith(")"):
        text, sign = text[1:-1], -1.0
    elif text.startswith("-") or text.endswith("-"):
        text, sign = text[1:] if text[0] == "-" else text[:-1], -1.0
    else:
        text = text.removeprefix("+")
    divisor = 100 if text.endswith("%") else 1
    text = text.removesuffix("%").strip(_CURRENCIES + " ")
    if text in _WORDS:
        return sign * _WORDS[text]
    if not _NUMBER[mark].fullmatch(text):
        return None
    digits = text.translate(dict.fromkeys(map(ord, _THOUSANDS[mark]))).replace(",", ".")
    return sign * float(digits) / divisor


def scan_numbers(frame: Frame, name: str, conventions: Conventions) -> Numbers:
    """Parse a column as numbers, marking non-numeric cells where `read_numbers` would raise."""
    cells, types, foreign = frame[name], pa.types, np.zeros(len(frame), bool)
    listed = [parse_number(normalised(text), ".") for text in conventions.missing or ()]
    codes = np.array([*listed, *(conventions.codes or {}).get(normalised(name), ())], float)
    if types.is_duration(cells.type):
        tick = np.timedelta64(1, "s" if conventions.revised else cells.type.unit)
        values = cells.to_numpy(zero_copy_only=False) / tick
    elif types.is_integer(cells.type) or types.is_floating(cells.type):
        values = np.asarray(cells, float)
        if types.is_floating(cells.type) and conventions.revised:
            # Match codes rounded to float32 too: joining files may have widened such a column.
            rounded = codes.astype(cells.type.to_pandas_dtype()), codes[codes % 1 > 0].astype("f4")
            codes = np.concatenate([codes, *rounded])
    elif types.is_decimal(cells.type):  # Arrow's direct cast misses the nearest float.
        values = np.asarray(cells.cast(pa.string()).cast(pa.float64()))
    elif cells.type == MIXED:
        values, foreign = _parsed(frame, name, texts_in(frame, name), conventions)
        values = np.where(cells.field("number").is_valid(), cells.field("number"), values)
    else:
        values, foreign = _parsed(frame, name, cells, conventions)
    values = np.where(np.isin(values, codes), np.nan, values) if len(codes) else values
    return Numbers(values, foreign)


def _parsed(
    frame: Frame, name: str, cells: pa.Array, conventions: Conventions
) -> tuple[np.ndarray, np.ndarray]:
    mark, foreign = conventions.decimal or ".", np.zeros(len(cells), bool)
    if mark == "." and is_text(cells):
        with contextlib.suppress(pa.ArrowInvalid):
            if len(cells) > 10_000:
                cells[:100].cast(pa.float64())  # Arrow is slow to fail on many cells.
            return np.asarray(cells.cast(pa.float64())), foreign
    cells = frame.text(name, cells)
    if unit := (conventions.units or {}).get(normalised(name)):
        cells = pc.replace_substring_regex(cells, rf"(?i)([0-9]|nan)[\s\pZ]*\Q{unit}\E$", r"\1")
    plain = np.asarray(pc.match_substring_regex(cells, _PLAIN[mark]))
    values = np.full(len(cells), np.nan)
    values[plain] = pc.replace_substring(cells.filter(plain), ",", ".").cast(pa.float64())
    others, missing = cells.filter(~plain).dictionary_encode(), conventions.missing_values()
    texts, index = list(map(normalised, others.dictionary.to_pylist())), others.indices.to_numpy()
    parsed = np.array([parse_number(text, mark) for text in texts], float)
    values[~plain] = parsed[index]
    foreign[~plain] = (np.isnan(parsed) & np.array([t not in missing for t in texts], bool))[index]
    return values, foreign


def read_numbers(frame: Frame, name: str, conventions: Conventions, otherwise: str) -> np.ndarray:
    """Parse a numeric column, or raise. `otherwise` is advice in case it is not meant as one."""
    numbers = scan_numbers(frame, name, conventions)
    if numbers.foreign.any():
        row, mark = int(numbers.foreign.argmax()), conventions.decimal or "."
        if parse_number(normalised(frame.text(name)[row].as_py()), ".,"[mark == "."]) is not None:
            problem = f"is not a number with the decimal mark '{mark}'. Use one mark throughout"
            raise frame.refuse(name, row, f"{problem}, and name it with data.decimal.")
        unit = (conventions.units or {}).get(normalised(name))
        mend = f"Correct or empty the cell, or add it to data.missing. {otherwise}".strip()
        raise frame.refuse(name, row, f"is not a number{f' of {unit}' if unit else ''}. {mend}")
    if (huge := np.abs(numbers.values) > 1e38).any():
        problem = "is infinite or too large to compute with. Correct or empty the cell."
        raise frame.refuse(name, int(huge.argmax()), problem)
    return numbers.values
