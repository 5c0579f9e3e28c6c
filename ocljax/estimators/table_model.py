"""A model that learns in real time, with the encoding of a table's cells into its inputs."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ocljax.config.schema import Config
from ocljax.config.suitability import check_suits
from ocljax.core.errors import InputError
from ocljax.core.losses import check_counts
from ocljax.core.task import Task
from ocljax.core.trees import by_name
from ocljax.data.encode.basis import TabularRows
from ocljax.data.encode.encoder import Encoder
from ocljax.data.encode.features import Encoding
from ocljax.data.encode.fitting import labelled
from ocljax.data.encode.label_history import Facts, fit_history
from ocljax.data.encode.roles import Roles
from ocljax.data.encode.weights import relative
from ocljax.data.encode.wild import bounded_targets
from ocljax.data.read.frame import Frame
from ocljax.data.split.arranging import moments_of
from ocljax.estimators.learning import Learned, Learning, Rows
from ocljax.models.table.tabular import regrown
from ocljax.protocols.scoring import unscaled
from ocljax.storage.arrays import Arrays, under
from ocljax.streams.arrays import scaling_of

TARGET = "ocljax target"
_KEPT_TARGETS, _TRIMMED_AT = 1000, 256


class Targets(NamedTuple):
    """Statistics for scaling labels and weights, and for detecting outlying targets.

    Attributes:
        first: Some of the warm-up's targets, including the smallest and the largest.
        beyond: Later targets that lay outside the range of `first`.
    """

    scaling: np.ndarray
    mean_weight: np.ndarray
    first: np.ndarray
    beyond: np.ndarray


@dataclass(frozen=True)
class TableModel:
    """An encoder and its model. Training returns a new instance, so a failure changes nothing."""

    learning: Learning
    encoder: Encoder
    targets: Targets
    past: Facts | None
    learned: Learned

    @classmethod
    def fitted(
        cls,
        config: Config,
        frame: Frame,
        y: np.ndarray,
        weights: np.ndarray,
        names: tuple[str, ...] | None,
        is_warmup: bool,
    ) -> "TableModel":
        """Fit the encoder on these rows and, if `is_warmup`, train the initial model on them.

        Args:
            y: Class numbers, or targets. NaN where there is none.
            names: The classes.
        """
        known = {f.name for f in dataclasses.fields(Roles)}.intersection(config.data.values)
        roles = Roles(**{name: config.data[name] for name in known})
        if names:
            roles = dataclasses.replace(roles, classes=list(range(len(names))))
        order = pa.array(np.arange(len(y)))
        cells = frame.adding({TARGET: pa.array(y, from_pandas=True), "ocljax row": order})
        rows = labelled(cells, roles, apart=["ocljax row"])
        weights = weights[np.asarray(rows.frame["ocljax row"])]
        first = np.flatnonzero(~np.isnan(rows.y) & (weights > 0) & is_warmup)
        if is_warmup and not len(first):
            raise InputError("No row has a label and a weight above 0, so nothing can be learned.")
        tabular = config.model.entry.recipe.encoding(config.model)
        encoder = rows.fit(first if is_warmup else None, tabular=tabular)[0]
        # Without a warm-up one row gives the shapes, and nothing is learned from it yet.
        shown = rows.frame.take(first) if is_warmup else rows.frame.head(1)
        x: Any
        x, encoder = encoder.x(shown, how=Encoding(learn=is_warmup))
        check_suits(config, "table", names)
        task, taught = _task(config, names), rows.y[first]
        if encoder.target.is_bounded:
            taught = bounded_targets(taught, np.arange(len(first)), first[:0])
        scaling = scaling_of(_suited(taught, task), task)
        standard, past = (taught - scaling[0]) / scaling[1], None
        inputs = x[np.arange(len(first))]
        if tabular:
            past = Facts.of(x.take(np.arange(len(first))), standard)
            counts = first.searchsorted(first // config.batch_size * config.batch_size)
            if (moments := moments_of(rows.times, config.data["ties"])) is not None:
                counts = np.minimum(counts, moments[first].searchsorted(moments[first]))
            wanted = {"reads_labels": config.model["history"], "in_real_time": True}
            history = fit_history(past, counts, task=task, scaling=scaling, **wanted)
            inputs = np.concatenate([inputs, history.columns(past, past, counts)], 1)
            encoder, past = encoder.but(history=history), history.trimmed(past)
        learning = _learning(config, encoder, names)
        fitting = first if is_warmup else np.arange(len(weights))
        mean_weight = weights[fitting].mean()
        warmup = Rows(inputs, standard.astype(np.float32), relative(weights, fitting)[first])
        ends = np.append(taught[:_KEPT_TARGETS], np.sort(taught)[[0, -1]] if len(first) else [])
        targets = Targets(np.array(scaling), np.array(mean_weight), ends, ends[:0])
        return cls(learning, encoder, targets, past, learning.start(warmup))

    def outputs(self, frame: Frame) -> np.ndarray:
        """Logits, or a column of values in the target's own units."""
        x, _ = self.encoder.x(frame, how=Encoding(learn=False, is_live=True))
        outputs, task = self.learning.outputs(self.learned, self._inputs(x)), self.learning.task
        if not task.is_regression:
            return outputs.astype(float)
        return unscaled(task.value(outputs).astype(float), *self.targets.scaling)[:, None]

    def after(self, frame: Frame, y: np.ndarray, weights: np.ndarray) -> "TableModel":
        """Return the model trained on these rows, with the inputs that they were predicted from."""
        x, encoder = self.encoder.x(frame, how=Encoding(is_live=True))
        learning, learned, past = self.learning, self.learned, self.past
        old, new = (each.code_counts or () for each in (self.encoder, encoder))
        if old != new:
            learning = _learning(learning.config, encoder, learning.names)
            learned = learned._replace(state=regrown(learned.state, old, new))
        if learning.task.is_regression:
            y = encoder.y(frame.adding({TARGET: pa.array(y)})) if encoder.conventions.codes else y
        weights = np.where(np.isnan(y), 0, weights / self.targets.mean_weight)
        y, targets = self._taught(np.where(weights > 0, y, np.nan))
        rows = Rows(self._inputs(x), np.nan_to_num(y), weights)
        if self.past and encoder.history and isinstance(x, TabularRows):
            past = self.past.join(Facts.of(x, y).take(weights > 0))
            if len(past.y) // _TRIMMED_AT > len(self.past.y) // _TRIMMED_AT:
                past = encoder.history.trimmed(past)
        return TableModel(learning, encoder, targets, past, learning.after(learned, rows))

    def arrays(self) -> Arrays:
        return by_name({"targets": self.targets, "past": self.past, "learned": self.learned})

    @classmethod
    def restored(
        cls, config: Config, encoder: Encoder, names: tuple[str, ...] | None, arrays: Arrays
    ) -> "TableModel":
        past, own = under("past/", arrays), under("learned/", arrays)
        counts = int(own["jobs"]), int(own["offered"])
        learned = Learned(under("state/", own), Rows(**under("store/", own)), *counts)
        parts = Targets(**under("targets/", arrays)), Facts(**past) if past else None, learned
        return cls(_learning(config, encoder, names), encoder, *parts)

    def _inputs(self, x: Any) -> np.ndarray:
        inputs = x[np.arange(x.shape[0])]
        if not (self.past and (history := self.encoder.history)):
            return inputs
        return np.concatenate([inputs, history.columns(Facts.of(x), self.past)], 1)

    def _taught(self, y: np.ndarray) -> tuple[np.ndarray, Targets]:
        """Clip outlying targets and standardise them. Also returns the updated `Targets`."""
        targets, y = self.targets, _suited(y, self.learning.task)
        if self.encoder.target.is_bounded:
            first, earlier = targets.first, np.append(targets.first, targets.beyond)
            if (is_beyond := (y < first.min()) | (y > first.max())).any():
                every = np.append(earlier, y)
                ids = np.split(np.arange(len(every)), [len(first)])
                beyond = np.append(targets.beyond, y[is_beyond])[-_KEPT_TARGETS:]
                y, targets = (
                    bounded_targets(every, *ids)[len(earlier) :],
                    targets._replace(beyond=beyond),
                )
        return (y - targets.scaling[0]) / targets.scaling[1], targets


def _suited(y: np.ndarray, task: Task) -> np.ndarray:
    if task.in_logs:
        check_counts(y)
    return y


def _task(config: Config, names: tuple[str, ...] | None) -> Task:
    return Task(None if names is None else len(names), in_logs=config.in_logs)


def _learning(config: Config, encoder: Encoder, names: tuple[str, ...] | None) -> Learning:
    config = config.completed(task := _task(config, names), encoder)
    layout = encoder.history.layout if encoder.history else {}
    return Learning(dataclasses.replace(config, model=config.model.but(**layout)), task, names)
