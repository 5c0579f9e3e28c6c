"""Warnings about labels that may have been wrongly merged, or wrongly kept apart."""

import re
import unicodedata

from ocljax.data.read.frame import shown
from ocljax.data.read.labels import Labels
from ocljax.data.read.numbers import parse_number

_MOST_LABELS = 2000
_WHOLE = re.compile(r"[-+−]?(0|[1-9][0-9]*)([.,]0*)?")
_TRUTHS = {"true": "1", "yes": "1", "false": "0", "no": "0"}


def category_notes(name: str, labels: Labels) -> list[str]:
    """Spellings that were taken for one label, and labels that may be spellings of one."""
    if len(labels.keys) > _MOST_LABELS:
        return []
    notes = []
    if merged := [list(spellings) for spellings in labels.spellings if _differ(spellings)]:
        notes.append(
            f"In column '{name}', {_listed(merged)} are taken for one label. If they differ, set "
            "data.exact_labels to true."
        )
    alike: dict[str, dict[str, str]] = {}
    for key, spelling in zip(labels.keys, labels.names, strict=True):
        alike.setdefault(_loose(key), {}).setdefault(key, spelling)
    if split := [list(group.values()) for group in alike.values() if len(group) > 1]:
        notes.append(
            f"In column '{name}', {_listed(split)} are taken for different labels. If they are "
            "one, spell them alike in the file."
        )
    return notes


def _differ(spellings: dict[str, int]) -> bool:
    """Whether merged spellings merit a note. 3, 3.0 and +3, or Unicode variants, do not."""
    forms = {unicodedata.normalize("NFC", text) for text in spellings}
    return len(forms) > 1 and not all(map(_WHOLE.fullmatch, forms))


def _loose(key: str) -> str:
    """Return a key that ignores accents, quotes, word separators and number formatting.

    >>> _loose("'zürich-nord'"), _loose("+01"), _loose("a+")
    ('zurichnord', '1.0', 'a+')
    """
    key = _TRUTHS.get(key, key).strip("'\"")
    if re.fullmatch(r"[-+.e0-9]{1,15}", key) and (number := parse_number(key, ".")) is not None:
        return repr(number)
    plain = re.sub("[\u0300-\u036f\u200b-\u200d]", "", unicodedata.normalize("NFD", key))
    return re.sub(r"(?<=[^\W\d_])[-_ .'’]+(?=\w)|(?<=\w)[-_ .]+(?=[^\W\d_])", "", plain)


def _listed(groups: list[list[str]]) -> str:
    others = f" (one of {len(groups):,} such sets)" if len(groups) > 1 else ""
    return " and ".join(map(shown, groups[0][:3])) + others
