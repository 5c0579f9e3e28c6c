"""Summaries of how a file and its stream were interpreted, as plain values for printing."""

import contextlib
from typing import Any

import numpy as np

from ocljax.core.errors import InputError
from ocljax.core.mixed_rows import without_columns
from ocljax.data.dataset import Dataset
from ocljax.data.encode.column_kinds import holds_codes, settle_decimal, settle_units
from ocljax.data.encode.encoder import Encoder
from ocljax.data.encode.features import Features
from ocljax.data.read.conventions import Conventions
from ocljax.data.read.frame import Frame, normalised, shown
from ocljax.data.read.labels import read_labels
from ocljax.data.read.numbers import scan_numbers
from ocljax.data.read.times import read_times, time_columns

_WORDS_IN_TEXT, _SAMPLE, _MOST_LABELS = 4, 1000, 20_000


def describe_file(
    frame: Frame, conventions: Conventions, encoder: Encoder | None
) -> dict[str, Any]:
    """Summarise each column's content and, given an `encoder`, how the column is used."""
    notes = list(frame.notes)
    uses = _uses(encoder) if encoder else {}
    if not encoder:
        conventions = settle_units(frame, list(frame.columns), conventions)
    try:
        conventions = settle_decimal(frame, list(frame.columns), conventions)
    except InputError as doubt:
        notes += [] if encoder else [str(doubt)]
    columns = []
    for name in frame.columns:
        column = {"name": name, "use": uses.get(normalised(name), "unused" if encoder else None)}
        try:
            column |= _content(frame, name, conventions, column["use"])
        except InputError as problem:
            column |= {"holds": "unclear", "missing": None, "values": str(problem)}
        columns.append(column)
    return {
        "files": [{"path": str(origin.path), "format": origin.format} for origin in frame.origins],
        "rows": len(frame),
        "decimal": conventions.decimal,
        "date_order": conventions.date_order,
        "columns": columns,
        "notes": notes,
    }


def _uses(encoder: Encoder) -> dict[str, str]:
    uses = dict.fromkeys(encoder.inputs.names, str(encoder.inputs.kind))
    if isinstance(features := encoder.beside or encoder.inputs, Features):
        uses |= {column.name: f"feature: {column.kind}" for column in features.columns}
    for name in time_columns(encoder.time):
        uses.setdefault(name, "time")
    return {normalised(name): use for name, use in (uses | {encoder.target.name: "target"}).items()}


def _content(frame: Frame, name: str, conventions: Conventions, use: str | None) -> dict[str, Any]:
    """Summarise a column's type, missing cells and values.

    The type is guessed from the first cells, to avoid making a label of every number or date.
    """
    filled = np.flatnonzero(np.asarray(frame[name].is_valid()))
    sample = frame.take(filled[:_SAMPLE])
    are_codes = use != "feature: number" and (frame.is_nominal(name) or holds_codes(sample, name))
    first = scan_numbers(sample, name, conventions)
    if not are_codes and (first.are_most or not first.foreign.any()):
        numbers = scan_numbers(frame, name, conventions)
        if numbers.are_most:
            values = f"{np.nanmin(numbers.values):g} to {np.nanmax(numbers.values):g}"
            values += f" {(conventions.units or {}).get(normalised(name), '')}".rstrip()
            if numbers.foreign.any():
                values += f"; {numbers.foreign.sum():,} not numbers, "
                values += f"the first at {frame.place(int(numbers.foreign.argmax()))}"
            missing = np.isnan(numbers.values) & ~numbers.foreign
            return {"holds": "numbers", "missing": int(missing.sum()), "values": values}
    if not are_codes and _has_dates(sample.take(np.flatnonzero(first.foreign)[:5]), name):
        times = read_times(frame, name, conventions).clock.astype("datetime64[s]")
        values = f"{np.nanmin(times)} to {np.nanmax(times)}"
        return {"holds": "dates", "missing": int(np.isnan(times).sum()), "values": values}
    # Reading labels does work for each distinct cell, so use the sample if there are too many.
    shown_rows = frame if len(frame.text(name).unique()) <= _MOST_LABELS else sample
    labels = read_labels(shown_rows, name, conventions)
    missing_count = (
        int((labels.of_row < 0).sum()) if shown_rows is frame else len(frame) - len(filled)
    )
    if not labels.keys:
        return {"holds": "nothing", "missing": missing_count, "values": ""}
    count = f"{len(labels.keys):,}" if shown_rows is frame else f"over {_MOST_LABELS:,}"
    words = np.mean([len(key.split()) for key in labels.keys[:1000]])
    commonest = [shown(labels.names[i]) for i in np.argsort(-labels.counts, kind="stable")[:3]]
    is_text = words > _WORDS_IN_TEXT and len(labels.keys) > len(shown_rows) / 2
    return {
        "holds": "text" if is_text else "categories",
        "missing": missing_count,
        "values": f"{count} distinct: {', '.join(commonest[: 1 if is_text else 3])}",
    }


def _has_dates(sample: Frame, name: str) -> bool:
    for order in ("dmy", "mdy", "ymd") if len(sample) else ():
        with contextlib.suppress(InputError):
            times = read_times(sample, name, Conventions().but(date_order=order))[0]
            return times.dtype.kind == "M" and not np.isnan(times).all()
    return False


def describe_stream(dataset: Dataset) -> dict[str, Any]:
    split, known = dataset.split, dataset.y[~np.isnan(dataset.y)]
    classes = None
    if dataset.classes is not None:
        counts = np.bincount(known.astype(int), minlength=len(dataset.classes))
        classes = dict(zip(dataset.classes, counts.tolist(), strict=True))
    return {
        "inputs": dataset.inputs,
        "shape": list(without_columns(dataset.x).shape),
        "classes": classes,
        "periods": [len(ids) for ids in split.train],
        "heldout": [len(ids) for ids in split.heldout],
        "regression_set": [len(split.regression_train), len(split.regression_test)],
        "groups": list(dataset.groups.names) if dataset.groups else None,
        "resolved": dataset.resolved,
        "fingerprint": dataset.fingerprint,
        "notes": list(dataset.notes),
    }
