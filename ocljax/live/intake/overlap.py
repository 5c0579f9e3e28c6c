"""Finding a file's rows that are stored already, as most of a cumulative export's are.

Rows are matched by id where there is one. Otherwise a new row may equal an earlier one by
coincidence, so a stored batch counts as overlapping only if more rows match than chance explains.
"""

import contextlib
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ocljax.core.errors import InputError
from ocljax.live.storage.batches import labelled_rows
from ocljax.live.storage.folder import StateFolder
from ocljax.live.storage.records import Version
from ocljax.live.storage.served import Keys, read_keys

_AGREEING_LABELS, _FEWEST_IN_A_RUN, _FEWEST_DISTINCT = 0.95, 10, 100


@dataclass(frozen=True)
class Overlap:
    """A file's rows that are already stored.

    `stored` has each row's `place` in the file, and its stored `batch`, `row` and label (`held`).
    """

    stored: pd.DataFrame
    notes: list[str]


def overlap(folder: StateFolder, version: Version, keys: Keys, rows: pd.DataFrame) -> Overlap:
    """Find which of a file's rows are already stored. `rows` has the file's `id` and `label`."""
    left = rows.assign(key=keys.inputs, time=keys.times, place=np.arange(len(rows)))
    left, stored, found = left.astype({"label": object}), dict[int, Keys](), []
    for batch in (batch.number for batch in folder.state.batches if batch.kind == "rows"):
        # Skip a damaged batch: once it has left the training window, losing it must not be fatal.
        with contextlib.suppress(InputError):
            stored[batch] = read_keys(folder, batch, version.encoder)
    every_key = np.concatenate([keys.inputs[:0], *(each.inputs for each in stored.values())])
    counts = pd.Series(every_key).value_counts()
    for batch in sorted(stored, key=lambda batch: not version.has_learned(batch)):
        if not _may_overlap(stored[batch], keys):
            continue
        try:
            held = labelled_rows(folder, [batch], version.labels)
        except InputError:
            continue
        held = held.assign(key=stored[batch].inputs, time=stored[batch].times)
        pairs = _pairs(left, held, counts)
        # A quarantined batch may be sent again with corrections, so its rows count as duplicates
        # only if the whole batch comes unchanged among other rows.
        is_whole = len(pairs) == len(held) < len(left) and _are_unchanged(pairs).all()
        if version.has_learned(batch) or is_whole:
            found.append(pairs)
            left = left[~left["place"].isin(pairs["place"])]
    pairs = pd.concat(found) if found else pd.DataFrame(columns=["place", "batch", "row"])
    return Overlap(pairs, _notes(pairs, len(rows)))


def _may_overlap(stored: Keys, new: Keys) -> bool:
    if np.isnan(stored.times).any() or np.isnan(new.times).any():
        return bool(np.isin(stored.inputs, new.inputs).any())
    return stored.times.min() <= new.times.max() and new.times.min() <= stored.times.max()


def _pairs(new: pd.DataFrame, held: pd.DataFrame, counts: pd.Series) -> pd.DataFrame:
    """Match new rows to their duplicates in `held`. `counts` is how often each key is stored."""
    has_ids, has_times = (all(x[c].notna().any() for x in (new, held)) for c in ("id", "time"))
    held = held.rename(columns={"label": "held"}).assign(held_key=held["key"])
    same = ["time"] * has_times
    if has_ids:
        # An id may come again for another time, or where files number their rows from the start.
        on = ["id", *(same or ["key"])]
        by_id = new.dropna(subset="id").merge(
            held[[*on, "batch", "row", "held", "held_key"]], on=on
        )
        return by_id.drop_duplicates("place")
    alike = _matched(new, held, ["key", *same])
    pairs = _matched(new, held.assign(label=held["held"]), ["key", *same, "label"])
    rest = new[~new["place"].isin(pairs["place"])], held[~held["row"].isin(pairs["row"])]
    others = _matched(*rest, ["key", *same])
    pairs = pd.concat([pairs, others[others["label"].isna() | others["held"].isna()]])
    if not len(pairs) or len(pairs) < _AGREEING_LABELS * len(alike):
        return pairs[:0]
    is_dated = has_times and (pairs["time"].nunique() > 1 or len(pairs) == len(held))
    is_sure = is_dated or _holds_in_order(new, held) or _are_rare(pairs, len(new), counts)
    return pairs if is_sure else pairs[:0]


def _matched(new: pd.DataFrame, held: pd.DataFrame, on: list[str]) -> pd.DataFrame:
    """Join on `on`, one to one: a row that is stored twice matches at most two new ones."""
    new, held = (x.assign(nth=x.groupby(on, dropna=False).cumcount()) for x in (new, held))
    return new.merge(held[[*on, "nth", "batch", "row", "held", "held_key"]], on=[*on, "nth"])


def _holds_in_order(new: pd.DataFrame, held: pd.DataFrame) -> bool:
    rows, run = new["key"].to_numpy(), held["key"].to_numpy()
    is_telling = (run[1:] != run[:-1]).sum() >= _FEWEST_IN_A_RUN
    return is_telling and any(each.tobytes() in rows.tobytes() for each in (run, run[::-1]))


def _are_rare(pairs: pd.DataFrame, rows: int, counts: pd.Series) -> bool:
    """Whether far more rows match a unique stored row than the Good-Turing estimate expects."""
    found, twice = (pairs["key"].map(counts) == 1).sum(), (counts == 2).sum()
    if counts.max() == 1 and len(counts) >= _FEWEST_DISTINCT:
        return True
    expected = rows * (2 * twice + 1) / counts.sum()
    return found > expected + 5 * np.sqrt(expected) + 1


def _are_unchanged(pairs: pd.DataFrame) -> pd.Series:
    same_label = (pairs["label"] == pairs["held"]) | pairs["held"].isna()
    return same_label & (pairs["key"] == pairs["held_key"])


def _notes(pairs: pd.DataFrame, rows: int) -> list[str]:
    if not len(pairs):
        return []
    notes = [f"{len(pairs):,} of the {rows:,} rows are stored already, and are not taken again."]
    if changed := (pairs["key"] != pairs["held_key"]).sum():
        notes.append(
            f"{changed:,} of those have the id and time of a stored row, but other features. The "
            "stored ones stay. To replace them, roll back to before their batch and send it again."
        )
    return notes
