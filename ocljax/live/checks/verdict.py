"""Runs all of an update's checks, on the batch and on the candidate trained on it."""

import contextlib
import functools
import itertools
from dataclasses import dataclass

import numpy as np

from ocljax.core.errors import InputError
from ocljax.live.checks import gate, label_checks
from ocljax.live.checks.alarms import input_alarms, target_alarms
from ocljax.live.checks.evidence import Evidence, Scorer
from ocljax.live.checks.reference import Reference
from ocljax.live.storage.batches import read_columns
from ocljax.live.storage.folder import StateFolder
from ocljax.live.storage.network import load_network
from ocljax.live.storage.records import Alarm, Check, Event, StoredBatch, Version
from ocljax.live.storage.retained import Retained
from ocljax.live.storage.served import read_keys
from ocljax.live.storage.settings import Settings, checked

DIVERGED = (
    "Training diverged. Check the batch for wild values, or try again with a lower optimizer.lr."
)

_LASTING = 2
"""How many batches in a row must be held back before the next can show that a change is lasting."""
_FEWEST_OF_THE_FIRST = 100


@dataclass(frozen=True)
class Trial:
    """Compares the serving model with the candidate trained on `batches`, on its version's rows.

    Attributes:
        candidate: None if its training diverged.
    """

    folder: StateFolder
    settings: Settings
    version: Version
    rows: Retained
    batches: list[int]
    reference: Reference
    serving: Scorer
    candidate: Scorer | None

    def judged(self, event: Event) -> Event:
        """Return `event` with the checks' results. If both fail, the batch takes the blame."""
        alarms = self._batch_alarms()
        if self.version.encoder.inputs.kind != "table" and self._whole.score is not None:
            # A new topic or camera that the model still copes with is drift, and is to be learned.
            drift = [alarm for alarm in alarms if self._is_drift(alarm) and not event.shift]
            alarms = [alarm for alarm in alarms if alarm not in drift]
            event = event.but(notes=(*event.notes, *(alarm.message for alarm in drift)))
        event = self._with_scores(event.but(alarms=tuple(alarms)))
        failed = [check for check in event.checks if not check.passed and check.name != "signal"]
        reasons = (
            *(alarm.message for alarm in event.alarms),
            *(gate.reason(check, event.metric or "") for check in failed),
            *map(gate.class_reason, event.lost_classes),
            *[DIVERGED] * event.diverged,
        )
        fault = "batch" if event.alarms else "candidate" if reasons else None
        return event.but(reasons=reasons, fault=fault)

    def is_an_improvement_on(self, older: Scorer) -> bool:
        """Whether the batch can be learned, and the candidate is no worse on it than `older`.

        Labels that stay scrambled, or training that stays broken, must not become the new normal.
        """
        if self.candidate is None:
            return False
        first = older.on(self.rows.dataset.split.train[0][-len(self._whole) :])
        pair = gate.Pair(older.on(self._new), self.candidate.on(self._new))
        checks = gate.score_check(
            "recent", 0, pair, pair.serving, self.settings.live.recent_tolerance
        )
        has_lost_signal = label_checks.has_signal(first) and not label_checks.has_signal(
            self._whole
        )
        return all(check.passed for check in checks) and not (has_lost_signal and len(self._whole))

    @functools.cached_property
    def earlier(self) -> Evidence:
        """The serving model on the held-out rows from before the batch."""
        return self.serving.on(*self._past)

    @functools.cached_property
    def _new(self) -> np.ndarray:
        """The batch's held-out rows."""
        return self.rows.labelled_by(self.batches, "heldout")

    @functools.cached_property
    def _whole(self) -> Evidence:
        return self.serving.on(self.rows.labelled_by(self.batches))

    @functools.cached_property
    def _heldout(self) -> list[np.ndarray]:
        """The held-out ids by period, without the batch's own.

        Period 0 may span years, so it is cut to about a batch's worth.
        """
        each = [np.setdiff1d(ids, self._new) for ids in self.rows.dataset.split.heldout]
        return [each[0][-max(len(self._new), _FEWEST_OF_THE_FIRST) :], *each[1:]]

    @property
    def _window(self) -> list[np.ndarray]:
        """The held-out ids, by period, that the candidate has not been trained on."""
        return self._window_before(len(self.version.periods))

    @property
    def _past(self) -> list[np.ndarray]:
        """The held-out ids, by period, that the serving model has not been trained on.

        That model is one period behind the candidate, unless the batch has only late labels.
        """
        if self.folder.state.batches[self.batches[0]].kind == "labels":
            return self._window
        return self._window_before(len(self.version.periods) - 1)

    def _window_before(self, period: int) -> list[np.ndarray]:
        return self._heldout[:period][-self.settings.config.protocol["window"] :]

    def _batch_alarms(self) -> list[Alarm]:
        """The alarms about the batch's inputs and targets, which need no model."""
        dataset, batch, alarms = self.rows.dataset, self.batches[0], []
        encoder = dataset.encoder or self.version.encoder
        if self.folder.state.batches[batch].kind == "rows":
            columns = read_columns(self.folder, batch, self.version.encoder)
            alarms = input_alarms(self.reference, columns, self.version.encoder)
        ids = self.rows.labelled_by(self.batches)
        if dataset.classes and self.version.labels:
            # One class's labels may arrive sooner than another's, so check the class shares only on
            # the labels that this update learns from.
            ids = np.append(dataset.split.train[-1], dataset.split.heldout[-1])
        alarms += target_alarms(self.reference, dataset.y[ids], encoder)
        return checked(alarms, self.settings.live, encoder)

    def _is_drift(self, alarm: Alarm) -> bool:
        return (
            alarm.kind in ("range", "categories") and alarm.column == self.version.encoder.names[0]
        )

    def _with_scores(self, event: Event) -> Event:
        if (candidate := self.candidate) is None:
            return event.but(diverged=True)
        protected, live = self.rows.dataset.split.regression_test, self.settings.live
        pairs = {
            "regression": self._pair(protected),
            "recent": self._pair(*self._window, self._new),
        }
        if not all(np.isfinite(pair.candidate.predicted).all() for pair in pairs.values()):
            return event.but(diverged=True)
        serving, new, (number, best) = event.version, candidate.on(self._new), self._best()
        to_best = gate.Pair(best.on(protected), pairs["regression"].candidate)
        signal = label_checks.signal_check(serving, self.earlier, self._whole, new)
        checks = (
            *gate.score_check(
                "regression", number, to_best, to_best.serving, live.regression_tolerance
            ),
            *gate.score_check(
                "recent",
                serving,
                pairs["recent"],
                self.earlier,
                live.recent_tolerance,
                self._pair(self._new),
            ),
            *signal,
        )
        return event.but(
            recent=pairs["recent"].candidate.score,
            regression=pairs["regression"].candidate.score,
            checks=checks,
            negative_flips={key: pair.flips() for key, pair in pairs.items() if len(pair.serving)},
            # A broken column explains by itself why the labels do not fit.
            alarms=event.alarms or tuple(self._label_alarms(signal, new)),
            lost_classes=tuple(self._lost_classes()),
        )

    def _label_alarms(self, signal: list[Check], new: Evidence) -> list[Alarm]:
        live, encoder = self.settings.live, self.version.encoder
        if not all(check.passed for check in signal):
            return [
                Alarm(kind="labels", column=encoder.target.name, message=label_checks.UNRELATED)
            ]
        past = list(map(self.serving.on, self._past))
        problem = label_checks.label_problem(
            past, self._last(), self._whole, new, self.reference.disorders, live.recent_tolerance
        )
        found = (
            [Alarm(kind="labels", column=encoder.target.name, message=problem)] if problem else []
        )
        return checked(found, live, encoder)

    def _last(self) -> Evidence:
        """The serving model on the latest earlier labelled rows, about as many as the batch has."""
        ids = np.setdiff1d(
            np.flatnonzero(~np.isnan(self.rows.dataset.y)), self.rows.labelled_by(self.batches)
        )
        return self.serving.on(ids[-max(len(self._whole), _FEWEST_OF_THE_FIRST) :])

    def _pair(self, *parts: np.ndarray) -> gate.Pair:
        assert self.candidate
        return gate.Pair(self.serving.on(*parts), self.candidate.on(*parts))

    def _best(self) -> tuple[int, Scorer]:
        """The version with the best regression-set score, or the serving one if that is damaged."""
        parent, dataset = self.folder.version(), self.rows.dataset
        with contextlib.suppress(InputError):
            version = self.folder.version(parent.best.version) if parent.best else parent
            if len(dataset.split.regression_test):
                network = load_network(self.folder, version, self.settings.config, dataset.x)
                return version.number, Scorer(network, dataset)
        return parent.number, self.serving

    def _lost_classes(self) -> list[gate.LostClass]:
        dataset, split = self.rows.dataset, self.rows.dataset.split
        if dataset.classes is None:
            return []
        parts = (self._new, *self._window[::-1], split.regression_test, *split.train[::-1])
        rows = gate.rows_of_each_class(dataset.y, *parts, split.regression_train)
        return gate.lost_classes(self._pair(rows), dataset.classes)


def lasting_batches(folder: StateFolder, event: Event) -> list[StoredBatch]:
    """The batches held back just before this event's for a similar reason, if enough were held."""
    assert event.batch is not None
    stored, version = folder.state.batches, folder.version()
    kind, latest = stored[event.batch].kind, dict[int, Event]()
    for earlier in itertools.takewhile(
        lambda e: e.action != "rollback", folder.state.history[::-1]
    ):
        if earlier.batch is None or stored[earlier.batch].kind != kind:
            continue
        if earlier.status == "promoted" or len(latest) == _LASTING:
            break
        later = [event.batch, *latest]
        is_replaced = earlier.batch in later or (
            kind == "rows" and any(_covers(folder, batch, earlier.batch) for batch in later)
        )
        if not (is_replaced or version.has_learned(earlier.batch)):
            latest[earlier.batch] = earlier
    if len(latest) < _LASTING or event.diverged:
        return []

    def is_alike(other: Event) -> bool:
        blamed = [{alarm.column for alarm in each.alarms} for each in (event, other)]
        return not other.diverged and (not all(blamed) or bool(blamed[0] & blamed[1]))

    return [stored[batch] for batch, other in reversed(latest.items()) if is_alike(other)]


def _covers(folder: StateFolder, batch: int, earlier: int) -> bool:
    """Whether a batch corrects an earlier one: they share most of their times or inputs."""
    new, old = (read_keys(folder, each, folder.version().encoder) for each in (batch, earlier))
    if np.isnan(new.times).any() or np.isnan(old.times).any():
        return len(new.inputs) == len(old.inputs) and (new.inputs == old.inputs).mean() > 0.5
    return np.isin(old.times, new.times).mean() > 0.5
