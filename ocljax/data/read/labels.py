"""Cells as labels: the values of a category, a class or a group."""

import functools
import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from decimal import Decimal

import numpy as np

from ocljax.data.read.conventions import Conventions
from ocljax.data.read.frame import Frame, normalised
from ocljax.data.read.numbers import parse_number

_FRACTION = re.compile(r"-?[0-9]{1,30}[.,][0-9]{1,30}(e[-+]?[0-9]{1,2})?")
_NUMBER = re.compile(r"[-+]?([0-9]{1,30}[.,]?0*|[0-9]{0,30}\.[0-9]{1,30})(e[-+][0-9]{1,2}|e0+)?")
_TRUTHS = {"true": "1", "false": "0"}


def label_key(text: str, exact: bool | None = False) -> str:
    """Return a key shared by all spellings of a label. With `exact`, spellings stay distinct.

    >>> label_key(" New  York."), label_key("3.0"), label_key("0,50"), label_key("007")
    ('new york', '3', '0.5', '007')
    """
    if exact:
        return unicodedata.normalize("NFC", text.strip())
    key = normalised(text)
    # Spreadsheets and data frames turn 3 into 3.0, but 1,000 is no fraction.
    if _FRACTION.fullmatch(key) and not re.fullmatch(r"-?[1-9][0-9]*,[0-9]{3}", key):
        return f"{Decimal(key.replace(',', '.')).normalize():f}"
    return key[:-1] if key.endswith(".") and key[-2:-1].isalpha() else key


def number_of(key: str) -> Decimal | None:
    """Parse a label's key as an exact number, so that +1, 01 and 1.0 are equal. None if not one.

    >>> number_of("+01") == number_of("true") == 1, number_of("−1,000"), number_of("12e3")
    (True, Decimal('-1000'), None)
    """
    key = re.sub(r"(?<=[0-9]),(?=[0-9]{3}\b)", "", _TRUTHS.get(key, key).replace("−", "-"))
    return Decimal(key.replace(",", ".")) if _NUMBER.fullmatch(key) else None


@dataclass(frozen=True)
class Labels:
    """A column's labels in order of first appearance.

    Attributes:
        of_row: Each row's index into `keys`, or -1 if it has no label.
        spellings: For each key, how many rows spell it in each way.
    """

    keys: list[str]
    of_row: np.ndarray
    spellings: list[dict[str, int]]
    exact: bool | None

    @functools.cached_property
    def names(self) -> list[str]:
        """The commonest spelling of each key."""

        def commonest(key: str, spellings: dict[str, int]) -> str:
            own = {t: n for t, n in spellings.items() if label_key(t, self.exact) == key} or {
                key: 1
            }
            forms = (
                key if _FRACTION.fullmatch(t) else unicodedata.normalize("NFC", t) for t in own
            )
            return max(zip(own.values(), forms, strict=True))[1]

        return list(map(commonest, self.keys, self.spellings))

    @property
    def counts(self) -> np.ndarray:
        return np.bincount(self.of_row[self.of_row >= 0], minlength=len(self.keys))

    @property
    def order(self) -> list[int]:
        """Indices of the keys sorted: numbers by value, then words."""
        numbers = [parse_number(key, ".") for key in self.keys]
        return sorted(
            range(len(self.keys)), key=lambda i: (numbers[i] is None, numbers[i] or 0, self.keys[i])
        )

    def mapped(self, values: list[int], missing: int = -1) -> np.ndarray:
        """For each row, the entry of `values` for its key."""
        return np.array([*values, missing], int)[self.of_row]


def read_labels(
    frame: Frame,
    name: str,
    conventions: Conventions,
    known: Collection[str] = (),
    missing: frozenset[str] | None = None,
) -> Labels:
    """Read a column as labels, merging the different spellings of each.

    Args:
        known: The keys of a model's labels. A new label that is numerically equal to exactly one of
            them maps to it, as 501 does to 00501 and True to 1.
        missing: The normalised spellings of a missing label, in place of those of `conventions`.
    """
    # Where the file declares its classes, NA is one of them.
    if frame.is_nominal(name) and conventions.revised:
        missing = conventions.but(missing=conventions.missing or ()).missing_labels()
    missing = conventions.missing_labels() if missing is None else missing
    missing |= {f"{code:.15g}" for code in (conventions.codes or {}).get(normalised(name), ())}
    (texts, index), exact, known = frame.distinct(name), conventions.exact_labels, set(known)
    keys = [label_key(text, exact) for text in texts]
    twins: dict[Decimal | None, list[str]] = {}
    for key in () if exact or known.issuperset(keys) else known:
        twins.setdefault(number_of(key), []).append(key)
    twins.pop(None, None)
    spellings: dict[str, dict[str, int]] = {}
    for n, (text, count) in enumerate(zip(texts, np.bincount(index).tolist(), strict=True)):
        if keys[n] in known or not missing & {keys[n], normalised(text)}:
            if (
                keys[n] not in known
                and twins
                and len(same := twins.get(number_of(keys[n]), [])) == 1
            ):
                keys[n] = same[0]
            spellings.setdefault(keys[n], {})[text] = count

    position = {key: number for number, key in enumerate(spellings)}
    of_row = np.array([position.get(key, -1) for key in keys], int)[index]
    return Labels(list(position), of_row, list(spellings.values()), exact)


def missing_among(keys: list[str], conventions: Conventions) -> frozenset[str]:
    """Return the spellings of a missing label. A dash or "None" counts only among numbers."""
    loose = conventions.missing_values()
    others = [key for key in map(normalised, keys) if key not in loose]
    if others and all(parse_number(key, ".") is not None for key in others):
        return loose
    return conventions.missing_labels()
