"""`ocljax init`: store all of a config's data as period 0, and train version 0 on it."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from ocljax.config.models import framing_for
from ocljax.config.schema import Config
from ocljax.config.suitability import check_suits
from ocljax.core.errors import InputError
from ocljax.core.mixed_rows import without_columns
from ocljax.core.task import Task
from ocljax.data.dataset import Inputs
from ocljax.data.encode.features import Encoding
from ocljax.data.encode.fitting import Labelled, labelled
from ocljax.data.encode.images import Images
from ocljax.data.encode.roles import Roles
from ocljax.data.images.folders import folder_frame
from ocljax.data.read.frame import Frame
from ocljax.data.read.reading import is_table_file
from ocljax.data.split.arranging import moments_of
from ocljax.data.split.matching import matching_rows
from ocljax.data.split.periods import period_numbers
from ocljax.live.checks.evidence import Scorer
from ocljax.live.checks.reference import load_reference, save_reference
from ocljax.live.intake.rows import batch_weights, encoded, parts_of, read_ids, store_rows
from ocljax.live.storage.assets import store_settings
from ocljax.live.storage.batches import add_history, labels_of
from ocljax.live.storage.folder import StateFolder
from ocljax.live.storage.network import store_backbone
from ocljax.live.storage.records import Event, StoredBatch, Version
from ocljax.live.storage.retained import retained
from ocljax.live.storage.settings import Settings, checked
from ocljax.live.training import live_spec, train_first
from ocljax.runner import Callback


def make_first_version(
    folder: StateFolder, settings: Settings, callback: Callback | None, frame: Frame | None = None
) -> Event:
    """Train and commit version 0 on the config's data file, or on `frame` if it is given."""
    batch, version, notes = _store_first_batch(folder, settings, rows := _read(settings, frame))
    classes = version.encoder.target.classes
    task = Task(None if classes is None else len(classes))
    config = settings.config.completed(task, version.encoder)
    if version.encoder.basis:
        config, version = _with_history(folder, config, version, rows)
    settings = dataclasses.replace(settings, config=config)
    checked([], settings.live, version.encoder)
    store_settings(folder, settings)
    dataset = retained(folder, version, config, first=0).dataset
    trained = train_first(config, dataset, callback)
    if trained.diverged:
        raise InputError("The first model's training diverged. Lower initial.optimizer.lr.")
    scorer = Scorer(trained.network, dataset)
    recent, regression = map(scorer.on, (dataset.split.heldout[0], dataset.split.regression_test))
    if not len(regression):
        notes.append("There is no data.regression_set, so the gate watches only the recent rows.")
    if config.data["holdout"] == 0:
        notes.append("data.holdout is 0, so the gate has no recent rows to compare models on.")
    online = () if recent.score is None else (recent.score,)
    trained.save(folder, 0)
    save_reference(folder, version, load_reference(folder, version))
    folder.add_version(version.but(encoder=dataset.encoder, best=regression.mark(0), online=online))
    event = Event(
        action="init",
        status="promoted",
        version=0,
        batch=0,
        file=batch.file,
        rows=batch.rows,
        labelled=batch.labelled,
        metric=str(recent.metric),
        recent=recent.score,
        regression=regression.score,
        notes=(*trained.network.config.notes, *notes),
    )
    return folder.commit(event)


def _with_history(
    folder: StateFolder, config: Config, version: Version, rows: Labelled
) -> tuple[Config, Version]:
    """Store the first batch's label-history features, computed as for a backtest's period 0."""
    ages, moments = None, moments_of(rows.times, config.data["ties"])
    if period := config.data["period"]:
        # Rows that make a single period cannot be cut, and need no ages.
        with contextlib.suppress(InputError):
            numbers = period_numbers(len(rows.y), rows.times, period, 1, None, moments)
            ages = numbers[-1] - numbers
    dataset = retained(folder, version, config, first=0).dataset
    dataset = dataclasses.replace(dataset, ages=ages, moments=moments, is_complete=False)
    spec = live_spec(config, dataset)
    x: Any = spec.data.dataset.x
    add_history(folder, 0, x.right)
    encoder = version.encoder.but(history=spec.data.dataset.history)
    return dataclasses.replace(config, model=spec.config.model), version.but(encoder=encoder)


def _store_first_batch(
    folder: StateFolder, settings: Settings, rows: Labelled
) -> tuple[StoredBatch, Version, list[str]]:
    config = settings.config
    inputs: Inputs = "text" if rows.roles.text else "image" if rows.roles.image else "table"
    check_suits(config, inputs, rows.target.classes)
    skipped: list[str] = []
    if rows.roles.image is not None:
        # Drop unreadable images before the rows are split, as a backtest does.
        encoder, notes = rows.fit(size=config.data["size"], framing=framing_for(config.model))
        x, readable, encoder, skipped = encoded(rows.frame, encoder, config, Encoding())
        rows = rows.take(readable)
    wanted = config.data["regression_set"] or {}
    protected = matching_rows(rows.frame, wanted, rows.conventions)
    parts = parts_of(0, ~np.isnan(rows.y), protected, config)
    names = parts.to_numpy(zero_copy_only=False)
    if wanted and not (names == "regression_test").any():
        raise InputError("data.regression_set matches fewer than two labelled rows. Widen it.")
    fitting = np.flatnonzero(np.isin(names, ["train", "regression_train"]) & ~np.isnan(rows.y))
    how = rows.encoding(fitting)
    if rows.roles.image is None:
        encoder, notes = rows.fit(fitting, tabular=config.model.entry.recipe.encoding(config.model))
        x, _, encoder, _ = encoded(rows.frame, encoder, config, how)
    elif rows.features and isinstance(encoder.inputs, Images):
        encoder, notes = rows.fit_beside(encoder.inputs, fitting)
        x, encoder = encoder.mixed(x, rows.frame, how)
    if config.model.get("freeze"):
        store_backbone(folder, config.model, without_columns(x))
    ids = read_ids(folder, rows.frame, settings.live.id)
    labels = labels_of(rows.y, rows.target.classes)
    columns = {"id": ids, "part": parts, "label": labels, **batch_weights(rows.frame, encoder)}
    batch = store_rows(folder, config, rows.frame, encoder, x, columns)
    notes += skipped + how.all_notes()
    return batch, Version(number=0, parent=None, encoder=encoder, periods=(0,)), notes


def _read(settings: Settings, frame: Frame | None) -> Labelled:
    data, column = settings.config.data, settings.live.id
    names = [field.name for field in dataclasses.fields(Roles)]
    roles = Roles(**{name: data[name] for name in names if name in data.values})
    path, is_folder = Path(data["path"]), False
    if data.name == "images":
        is_folder = path.is_dir() and not (roles.image and any(map(is_table_file, path.iterdir())))
        task = roles.task or ("classification" if is_folder else None)
        roles = dataclasses.replace(roles, image=roles.image or "image", task=task)
    if frame is None:
        frame = (
            folder_frame(path, str(roles.image), roles.target) if is_folder else roles.read(path)
        )
    if column is not None:
        frame.find(column, "live.id")
    return labelled(
        frame,
        roles,
        apart=list(filter(None, [column, data.get("group"), settings.config.delay_column])),
    )
