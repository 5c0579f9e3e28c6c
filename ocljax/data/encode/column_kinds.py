"""Inferring what text columns hold: codes, or quantities with a decimal mark and a unit."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ocljax.data.read.conventions import Conventions, DecimalMark
from ocljax.data.read.frame import Frame, normalised
from ocljax.data.read.labels import Labels, number_of, read_labels
from ocljax.data.read.numbers import parse_number, texts_in

_SAMPLE, _ENOUGH_VOTES = 200, 1000
_DOTTED = re.compile(r"[0-9]+(\.[0-9]+){2,}")
_ADDRESS = re.compile(r"\.".join([r"(25[0-5]|(2[0-4]|1[0-9]|[1-9]?)[0-9])"] * 4))
_FEWEST_MEASURES, _MOST_UNITS, _NEARLY_ALL = 5, 3, 0.95
_MEASURE = r"^\s*[-+−]?[0-9][0-9.,]*[\s\pZ]*(?P<unit>[^0-9\s\pZ.,:+-][^0-9]{0,11}[23]?)$"
_MAY_BE_CODE = r"^\s*(0[0-9]+|[0-9]+(\.[0-9]+){2,})\s*$"
_PART_OF_A_TIME = re.compile(
    r"(^|[\W_])(year|yr|month|mnth|mon|mm|week|day|dd|hour|hr|hh|minute|min|second|sec|time)s?($|[\W_])"
)


def holds_codes(frame: Frame, name: str) -> bool:
    """Whether a column holds identifiers: zero-padded digits, IP addresses or version numbers."""
    cells = texts_in(frame, name)
    if not pc.any(pc.match_substring_regex(cells, _MAY_BE_CODE)).as_py():
        return False
    texts = pc.utf8_trim_whitespace(cells.drop_null()).unique().to_pylist()
    digits = [text for text in texts if text.isdigit()]
    padded = [len(text) for text in digits if text[0] == "0" and len(text) > 1]
    if padded and 2 * len(digits) > len(texts) and max(padded) >= np.median([*map(len, digits)]):
        return not _PART_OF_A_TIME.search(normalised(re.sub("(?<=[a-z])(?=[A-Z])", " ", name)))
    return _are_dotted_codes(texts)


def _are_dotted_codes(texts: Sequence[str]) -> bool:
    """Whether these distinct cells are IP addresses or versions, which can look like numbers."""
    dotted = [text for text in texts if _DOTTED.fullmatch(text)]
    codes = [text for text in dotted if _ADDRESS.fullmatch(text) or parse_number(text, ",") is None]
    return bool(codes) and len(codes) >= len(texts) / 10


def merged_labels(frame: Frame, name: str, conventions: Conventions, *, are_codes: bool) -> Labels:
    """Read labels, merging spellings of one number. If `are_codes`, leading zeros still count."""
    labels = read_labels(frame, name, conventions)
    # Sort the shortest spelling of each number last, so that the dict below keeps it.
    keys = sorted(labels.keys, key=lambda key: (-len(key), key))
    numbers = (None if are_codes and re.match("0[0-9]", key) else number_of(key) for key in keys)
    kept = {
        key if number is None else number: key for key, number in zip(keys, numbers, strict=True)
    }
    is_merged = len(kept) < len(keys) and not conventions.exact_labels
    return read_labels(frame, name, conventions, kept.values()) if is_merged else labels


def settle_decimal(frame: Frame, names: Sequence[str], conventions: Conventions) -> Conventions:
    """Find the decimal mark from the cells that can be read in only one way."""
    if conventions.decimal is not None:
        return conventions
    names = [
        name for name in names if not pa.types.is_primitive(frame.columns[frame.find(name)].type)
    ]
    votes, doubt = Counter[DecimalMark](), None
    # Semicolons between fields suggest a country where 1.234 is a whole number.
    doubtful = ".," if any(origin.separator == ";" for origin in frame.origins) else ","
    # The first rows nearly always settle it.
    for part, enough in ((frame.head(_SAMPLE), _ENOUGH_VOTES), (frame, 1)):
        for name in names:
            if votes.total() >= enough:
                break
            for text, (point, comma) in _read_both_ways(part, name, conventions).items():
                if (point is None) != (comma is None):
                    votes["." if comma is None else ","] += 1
                elif point != comma and any(mark in text for mark in doubtful):
                    doubt = doubt or (name, texts_in(part, name).index(text).as_py())
    if doubt and not votes:
        problem = "could have a decimal mark or a thousands separator, and no other number tells"
        raise frame.refuse(*doubt, f'{problem}. Set data.decimal to "." or ",".')
    return conventions.but(decimal="," if votes[","] > votes["."] else "." if votes else None)


def _read_both_ways(frame: Frame, name: str, conventions: Conventions) -> dict[str, list]:
    """Parse sample cells with each decimal mark. Return {} if the column is not numeric."""
    cells, gaps = texts_in(frame, name).drop_null(), conventions.missing_values()
    marked = cells.filter(pc.match_substring_regex(cells, r"^[^a-zA-Z]*[.,][0-9]"))
    if not len(marked):
        return {}
    unit = normalised((conventions.units or {}).get(normalised(name), ""))
    texts = dict.fromkeys([*cells[:_SAMPLE].to_pylist(), *marked.unique()[:_SAMPLE].to_pylist()])
    bare = {text: normalised(text).removesuffix(unit).strip() for text in texts}
    read = {t: [parse_number(b, mark) for mark in ".,"] for t, b in bare.items() if b not in gaps}
    are_most = 2 * sum(pair != [None, None] for pair in read.values()) > len(read)
    return read if are_most and not _are_dotted_codes([bare[text] for text in read]) else {}


def settle_units(frame: Frame, names: Sequence[str], conventions: Conventions) -> Conventions:
    """Return `conventions` with the unit of each column whose cells nearly all share one."""
    found = {}
    for name in names:
        cells = texts_in(frame, name).drop_null()
        ends_in_a_word = pc.any(pc.match_substring_regex(cells[:_SAMPLE], "[^0-9]$|[^0-9.,-][23]$"))
        if ends_in_a_word.as_py() and any(_units(cells[:_SAMPLE], conventions)):
            units = _units(cells, conventions)
            unit = max(units, key=units.__getitem__)
            is_one = unit and units[unit] >= _NEARLY_ALL * sum(units.values())
            if is_one and len(cells.unique()) >= _FEWEST_MEASURES:
                found[normalised(name)] = unit
    return conventions.but(units=found or None)


def _units(cells: pa.Array, conventions: Conventions) -> dict[str, int]:
    """Count the cells with each unit. The key "" counts cells that are not a number and a unit."""
    parts = pc.extract_regex(cells, _MEASURE)
    if parts.null_count == len(cells):
        return {}
    units = pc.utf8_lower(pc.utf8_trim_whitespace(parts.drop_null().field("unit"))).value_counts()
    counts = dict(zip(*(part.to_pylist() for part in units.flatten()), strict=True))
    others, gaps = cells.filter(parts.is_null()).value_counts(), conventions.missing_values()
    pairs = zip(*(part.to_pylist() for part in others.flatten()), strict=True)
    words = sum(count for text, count in pairs if normalised(text) not in gaps)
    # Currency and percent signs are not units: `parse_number` already reads them.
    return {"": words} | {u: n for u, n in counts.items() if parse_number(f"1{u}", ".") is None}


def unit_notes(frame: Frame, name: str, conventions: Conventions, if_meant: str) -> list[str]:
    """A note if a column of categories holds numbers of a few units, such as 19 kg and 42 lb."""
    cells = texts_in(frame.head(10 * _SAMPLE), name)
    units = _units(distinct := cells.drop_null().unique(), conventions)
    units.pop("", None)
    if len(units) > _MOST_UNITS or sum(units.values()) < max(_FEWEST_MEASURES, len(distinct) / 2):
        return []
    problem = (
        "looks like a number with a unit, but the column has several, and is taken as categories. "
        f"To read it as numbers, give every cell the same unit; otherwise {if_meant}."
    )
    row = pc.match_substring_regex(cells, _MEASURE).index(True).as_py()
    return [str(frame.refuse(name, row, problem))]
