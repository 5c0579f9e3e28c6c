"""Predictions that a backtest does not give: per-series blind guesses, and the gated model's."""

import dataclasses
import itertools
from typing import Any

import numpy as np

from ocljax.data.dataset import Dataset
from ocljax.data.delays import own_periods
from ocljax.data.encode.features import Category, Features
from ocljax.data.encode.series import guesses
from ocljax.live.replay import replayed
from ocljax.live.storage.settings import read_settings
from ocljax.protocols.feedback import Feedback
from ocljax.protocols.metrics import Scored

_MOST_REPLAYED = 50


def guessed_rows(dataset: Dataset, feedback: Feedback, periods: list[Scored]) -> list[list[Scored]]:
    """For each blind guessing rule, its predictions by period, from the labels known by then."""
    inputs, frame = dataset.encoder and dataset.encoder.inputs, dataset.frame
    if not (isinstance(inputs, Features) and frame):
        return []
    columns = [frame.distinct(c.name)[1] for c in inputs.columns if isinstance(c, Category)]
    if not columns:
        return []
    counts = feedback.revealed_offsets[own_periods(dataset)]
    each = guesses(np.stack(columns, 1), dataset.y, dataset.task.classes, feedback.history, counts)
    return [[_with_outputs(rows, outputs[rows.ids]) for rows in periods] for outputs in each]


def gated_rows(
    raw: dict[str, Any], dataset: Dataset, periods: list[Scored]
) -> tuple[list[Scored], list[int]]:
    """Replay a live model. Returns its predictions by period, and the periods that it holds back.

    The backtest's predictions are kept until the first hold, and after the 50th period.
    """
    data = {key: value for key, value in raw["data"].items() if key != "content"}
    data |= {"source": "table", "path": "stream"} if data["source"] == "frame" else {}
    settings, own = read_settings(raw | {"data": data}), own_periods(dataset)
    served, held = list(periods), list[int]()
    for number, (table, event) in enumerate(
        itertools.islice(replayed(settings, dataset), _MOST_REPLAYED)
    ):
        if held:
            places = np.flatnonzero(own == number + 1).searchsorted(periods[number].ids)
            outputs = table.filter(
                like="probability_" if dataset.classes else "prediction"
            ).to_numpy(float)
            outputs = np.log(np.maximum(outputs, 1e-300)) if dataset.classes else outputs
            served[number] = _with_outputs(periods[number], outputs[places])
        held += [number] * (event.status == "held_back")
    return served, held


def _with_outputs(rows: Scored, outputs: np.ndarray) -> Scored:
    if rows.task.is_regression:
        return dataclasses.replace(rows, predicted=outputs[:, 0])
    return dataclasses.replace(rows, predicted=outputs.argmax(1), outputs=outputs)
