"""The scores of the predictions that were really served, by the labels that are known now."""

import contextlib
import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ocljax.config.schema import Config
from ocljax.core.errors import InputError
from ocljax.core.metrics import Metric
from ocljax.core.task import Task
from ocljax.data.encode.encoder import Encoder
from ocljax.data.encode.series import guesses
from ocljax.live.checks.evidence import Evidence, evidence_of, gate_metric
from ocljax.live.serving.movement import moved_columns
from ocljax.live.storage.assets import stored_settings
from ocljax.live.storage.batches import labelled_rows, read_columns, targets_of, weights_of
from ocljax.live.storage.folder import StateFolder
from ocljax.live.storage.records import Event
from ocljax.live.storage.retained import Retained, retained
from ocljax.live.storage.served import Served, outputs_of, read_keys, read_served


def served_evidence(folder: StateFolder, config: Config, rows: Retained, labels: int) -> Evidence:
    """The served predictions for the rows labelled by batch `labels`. Batch 0's rows have none."""
    dataset, ids = rows.dataset, rows.labelled_by([labels])
    assert dataset.encoder
    outputs, found = [np.zeros((0, dataset.task.outputs))], [ids[:0]]
    for batch, own in rows.rows.iloc[ids].groupby("batch"):
        if served := read_served(folder, config, batch):
            outputs.append(_in_order(folder, served, dataset.encoder)[own["row"]])
            found.append(own.index.to_numpy())
    metric, ids = gate_metric(config, dataset), np.concatenate(found)
    return evidence_of(
        np.concatenate(outputs), ids, dataset.y, dataset.weights, dataset.task, metric
    )


def _in_order(folder: StateFolder, served: Served, encoder: Encoder) -> np.ndarray:
    """The served outputs in the encoder's class order, with -inf for classes added since."""
    if (classes := encoder.target.classes) is None:
        return served.outputs
    own = pd.Index(folder.version(served.version).encoder.target.classes)
    return np.pad(served.outputs, ((0, 0), (0, 1)), constant_values=-np.inf)[
        :, own.get_indexer(classes)
    ]


@dataclass(frozen=True)
class Record:
    """Every stored row with its label, and the outputs that were served for each batch."""

    folder: StateFolder
    config: Config
    encoder: Encoder
    metric: Metric
    rows: pd.DataFrame
    y: np.ndarray
    served: dict[int, np.ndarray]

    @classmethod
    def of(cls, folder: StateFolder) -> "Record":
        config, version = stored_settings(folder).config, folder.version()
        found = {}
        for batch in (batch.number for batch in folder.state.batches[1:] if batch.kind == "rows"):
            with contextlib.suppress(InputError):  # A damaged batch just gets no score.
                if len(labelled_rows(folder, [batch], ())) and (
                    own := read_served(folder, config, batch)
                ):
                    found[batch] = own
        rows = labelled_rows(folder, [0, *found], version.labels)
        y, encoder = targets_of(rows["label"].to_numpy(), version.encoder)
        metric = gate_metric(config, retained(folder, folder.version(0), config).dataset)
        served = {batch: _in_order(folder, own, encoder) for batch, own in found.items()}
        return cls(folder, config, encoder, metric, rows, y, served)

    def ids(self, batch: int) -> slice:
        return slice(*self.rows["batch"].searchsorted([batch, batch + 1]))

    def evidence(self, batch: int, outputs: np.ndarray) -> Evidence:
        own, classes = self.ids(batch), self.encoder.target.classes
        known, task = (
            np.flatnonzero(~np.isnan(self.y[own])),
            Task(None if classes is None else len(classes)),
        )
        truth = own.start + known, self.y, weights_of(self.rows)
        return evidence_of(outputs[known], *truth, task, self.metric)


def scored_history(folder: StateFolder) -> list[Event]:
    """The history, with the scores of the served predictions added to each update."""
    events = folder.history()
    # The history must stay readable when batches are damaged.
    with contextlib.suppress(InputError):
        record = Record.of(folder) if len(folder.state.batches) > 1 else None
        for number, event in enumerate(events):
            if record and event.action == "update" and event.batch in record.served:
                found = record.evidence(event.batch, record.served[event.batch])
                events[number] = event.but(served=found.scores(), served_rows=len(found))
    return events


def over_time(folder: StateFolder) -> dict[str, Any]:
    """For a report: each batch's `date` and scores, and the columns that have `moved` most."""
    record, first = Record.of(folder), folder.version(0)
    guessed = _guessing_scores(record)

    def of_batch(batch: int) -> dict[str, Any]:
        frozen = _in_order(folder, outputs_of(folder, first, record.config, batch), record.encoder)
        dates = read_keys(folder, batch, record.encoder).dates
        return {
            "batch": batch,
            "date": None if np.isnan(dates).any() else str(np.datetime64(int(dates.max()), "s")),
            "served": record.evidence(batch, record.served[batch]).score,
            "frozen": record.evidence(batch, frozen).score,
            "guessing": guessed[batch],
        }

    moved = []
    if record.served:
        ends = (0, max(record.served))
        first_y, last_y = (record.y[record.ids(batch)] for batch in ends)
        before, now = (read_columns(folder, batch, record.encoder) for batch in ends)
        moved = moved_columns(before, now, first_y, last_y, record.encoder)
    return {
        "batches": list(map(of_batch, record.served)),
        "moved": list(map(dataclasses.asdict, moved)),
    }


def _guessing_scores(record: Record) -> dict[int, float | None]:
    """Each batch's score under the best blind baseline, which guesses from earlier labels."""
    rows, names = record.rows, record.encoder.target.classes
    classes = None if names is None else len(names)
    source = rows["source"].to_numpy()
    labelled = np.flatnonzero(~np.isnan(record.y))
    labelled = labelled[np.argsort(source[labelled], kind="stable")]
    counts = source[labelled].searchsorted(rows["batch"].to_numpy())
    each = [
        {batch: record.evidence(batch, outputs[record.ids(batch)]).score for batch in record.served}
        for outputs in guesses(_codes(record), record.y, classes, labelled, counts)
    ]
    return max(each, key=lambda scores: record.metric.sign * sum(filter(None, scores.values())))


def _codes(record: Record) -> np.ndarray:
    """The integer codes of a table's categorical columns, shaped `[rows, columns]`."""
    cells: dict[str, list[np.ndarray]] = {}
    for batch in (0, *record.served) if record.encoder.inputs.kind == "table" else ():
        for name, column in read_columns(record.folder, batch, record.encoder).items():
            if column.keys is not None:
                places = np.nan_to_num(column.values, nan=-1).astype(int)
                cells.setdefault(name, []).append(np.array([*column.keys, ""], object)[places])
    codes = [pd.factorize(np.concatenate(parts))[0] for parts in cells.values()]
    return np.array(codes, int).reshape(len(codes), len(record.y)).T
