"""The host's side of a protocol, in NumPy: what to run and score next, the log, and its summary."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ocljax.core.metrics import METRICS, Metric
from ocljax.core.rows import PADDING, Array
from ocljax.core.stream import Stream
from ocljax.protocols.blind import HISTORIES, blind_guesses, blind_outputs
from ocljax.protocols.feedback import Feedback
from ocljax.protocols.metrics import Scored
from ocljax.protocols.scoring import UNREAD, in_own_units

Log: TypeAlias = dict[str, np.ndarray]
"""The host's half of a checkpoint: arrays of fixed shapes, with a leading axis of runs."""

Report: TypeAlias = dict[str, Array]
Blind: TypeAlias = tuple[dict[str, Any], np.ndarray]
"""The blind baseline's scores, and its curve."""

_MOST_BASELINES = 64


@dataclass(frozen=True)
class Summary:
    """The parts of a result that depend on the protocol."""

    metrics: dict[str, Any]
    baselines: dict[str, Any]
    counts: dict[str, int]
    curves: dict[str, Any]
    notes: list[str]


@dataclass(frozen=True)
class Scoring:
    """Settings for what a recorder scores and keeps.

    Attributes:
        places: Where held-out rows fall in the stream, if their ids do not say.
        keeps_outputs: Predictions come as logits, with classes on one more axis.
        keeps_rows: The log holds every online prediction, whatever the protocol.
        diagnostics: The names of the method's diagnostics, other than its loss.
        by_task: The periods are a scenario's tasks.
        written: The original targets, standardised, to score against if training uses altered ones.
    """

    metric: Metric
    places: np.ndarray | None = None
    keeps_outputs: bool = False
    keeps_rows: bool = False
    diagnostics: tuple[str, ...] = ()
    by_task: bool = False
    written: np.ndarray | None = None


class Recorder:
    """Updates the log of runs that advance in lockstep. All per-run state is in the log."""

    def __init__(self, stream: Stream, scoring: Scoring) -> None:
        self.stream, self.scoring, self.metric = stream, scoring, scoring.metric
        self.ids = stream.train.rows(1, stream.train.count)
        self.marks = np.zeros(1, int)  # The positions between which diagnostics are averaged.
        self._dates: list[str] | None = None
        self._baselines: dict[int, Blind] = {}

    def new_log(self, runs: int) -> Log:
        return {
            "position": np.zeros(runs, np.int64),
            "updates": np.zeros(runs, np.int64),
            "diverged_at": np.full(runs, -1, np.int64),
            "loss_total": np.zeros(runs),
            "loss": np.full(runs, np.nan),
            "run_seconds": np.zeros(runs),
            **{f"{key}_at_marks": np.zeros((runs, len(self.marks))) for key in self._marked},
        }

    @property
    def _marked(self) -> list[str]:
        totals = [f"{name}_total" for name in self.scoring.diagnostics]
        return totals and ["updates", *totals]

    def blank_predictions(self, runs: int, rows: int) -> np.ndarray:
        if self.scoring.keeps_outputs:
            return np.zeros((runs, rows, self.stream.task.outputs), np.float32)
        return np.zeros((runs, rows), float if self.stream.task.is_regression else np.int32)

    def diagnostics(self, log: Log) -> dict[str, np.ndarray]:
        """Each diagnostic's mean over the updates between consecutive `marks`."""
        with np.errstate(all="ignore"):
            sums = {key: np.diff(log[f"{key}_at_marks"]) for key in self._marked}
            return {
                name: np.where(sums["updates"] > 0, sums[f"{name}_total"] / sums["updates"], np.nan)
                for name in self.scoring.diagnostics
            }

    def moment(self, log: Log) -> tuple[int, ...]:
        """A key for how far the log has got. Runs with equal keys can advance in lockstep."""
        return (int(log["position"][0]),)

    def progress(self, log: Log) -> tuple[int, int]:
        """The work done so far and the total work, in the protocol's own unit."""
        raise NotImplementedError

    def position_at(self, share: float) -> int:
        """The position once this share of the stream has gone by."""
        raise NotImplementedError

    def has_reached(self, log: Log, share: float) -> bool:
        return log["position"][0] >= self.position_at(share)

    def is_waiting(self, log: Log, position: Mapping[str, np.ndarray]) -> bool:
        """Whether a run at this position is ahead of the others, and must take no step."""
        return False

    def rows_to_score(self, log: Log) -> np.ndarray | None:
        """The rows that the serving weights must predict before training goes on."""
        return None

    def record_scores(self, log: Log, predicted: np.ndarray) -> None:
        """Log the predictions for the rows that `rows_to_score` gave."""

    def chunk_budget(self, log: Log, budget: int, share: float, is_watched: bool) -> int:
        """The next chunk's steps: `budget`, or fewer to stop at `share`, or to score or report."""
        return budget

    def record_chunk(self, log: Log, report: Report, seconds: float) -> None:
        """Log a report from `Protocol.run_chunk`. `seconds` is each run's share of its time."""
        for key in self._marked:
            next_mark = self.marks.searchsorted(log["position"][0], "right")
            log[f"{key}_at_marks"][:, next_mark:] = report[key][:, None]
        with np.errstate(all="ignore"):
            gained = report["loss_total"] - log["loss_total"]
            log["loss"][:] = gained / (report["updates"] - log["updates"])
        log["loss_total"][:], log["updates"][:] = report["loss_total"], report["updates"]
        np.copyto(log["diverged_at"], report["diverged_at"], where=log["diverged_at"] < 0)

    def latest(self, log: Log, run: int) -> dict[str, float]:
        """The newest scores, for trackers."""
        means = {
            name: each[run][each[run] == each[run]] for name, each in self.diagnostics(log).items()
        }
        return {name: own[-1] for name, own in means.items() if len(own)} | {
            "loss": log["loss"][run]
        }

    def online(self, log: Log) -> Scored:
        """One run's online predictions so far, if its log keeps them."""
        raise NotImplementedError

    def ends(self) -> np.ndarray:
        """For each point of the curves, the id of the last row that it covers."""
        raise NotImplementedError

    def recent_score(self, log: Log, share: float) -> float:
        """One run's online score over the later half of the stream's leading `share`."""
        raise NotImplementedError

    def cut(self, curves: dict[str, Any], log: Log) -> dict[str, Any]:
        """Trim a stopped run's curves to the part of the stream that it reached."""
        return curves

    def dates(self, times: np.ndarray | None) -> list[str] | None:
        """When each point of the curves ends, if the rows have dates and come in their order."""
        if self._dates is None and times is not None:
            ends = times[self.ends()].astype("datetime64[s]")
            in_turn = times[self.ids]
            in_order = (in_turn[1:] >= in_turn[:-1]).all() and ends[0] < ends[-1]
            self._dates = np.datetime_as_string(ends).tolist() if in_order else []
        return self._dates or None

    def summarize(self, log: Log, feedback: Feedback) -> Summary:
        """Compute one run's `Summary` from its log, which has no leading axis of runs."""
        raise NotImplementedError

    def in_own_units(self, values: np.ndarray) -> np.ndarray:
        """Undo target scaling, in the host's float64 so that a large mean does not hide errors."""
        return in_own_units(self.stream, values)

    def beside_truth(self, ids: np.ndarray, predicted: np.ndarray) -> Scored:
        """Pair predictions with their targets.

        `predicted` is in the target's own units, and may have a leading axis of runs.
        """
        store, written = self.stream.store, self.scoring.written
        actual = self.in_own_units((store.y if written is None else written)[ids])
        weight = None if store.weight is None else store.weight[ids].astype(float)
        mask = store.known[ids] & (ids >= 0)
        truth = Scored(ids, None, actual, mask, self.stream.task, weight=weight)
        return self.with_predictions(truth, predicted)

    def with_predictions(self, truth: Scored, predicted: np.ndarray) -> Scored:
        outputs, mask = None, truth.mask & self._were_read(predicted)
        if self.scoring.keeps_outputs:
            outputs, predicted = predicted, predicted.argmax(-1).astype(np.int32)
        elif not self.stream.task.is_regression:
            predicted = np.maximum(predicted, 0)
        actual = np.broadcast_to(truth.actual, mask.shape)
        weight = None if truth.weight is None else np.broadcast_to(truth.weight, mask.shape)
        return Scored(truth.ids, predicted, actual, mask, truth.task, outputs, weight=weight)

    def predicted_rows(self, ids: np.ndarray, predicted: np.ndarray) -> Scored:
        """One run's predictions beside the truth, without the rows that could not be read."""
        rows, were_read = self.beside_truth(ids, predicted), self._were_read(predicted)
        return rows if were_read.all() else rows.take(were_read)

    def _were_read(self, predicted: np.ndarray) -> np.ndarray:
        if self.scoring.keeps_outputs:
            return predicted[..., 0] != UNREAD
        is_regression = self.stream.task.is_regression
        return predicted != (self.in_own_units(UNREAD) if is_regression else PADDING)

    def mark_if_not_finite(self, log: Log, predicted: np.ndarray) -> None:
        """Mark runs with non-finite predictions as diverged: finite weights can still overflow."""
        if predicted.dtype.kind == "f":
            broken = ~np.isfinite(predicted).reshape(len(predicted), -1).all(1) & (
                log["diverged_at"] < 0
            )
            log["diverged_at"][broken] = log["updates"][broken]

    def blind(self, feedback: Feedback, compute: Callable[[Feedback], Blind]) -> Blind:
        """The blind baseline, cached so that runs with the same revealed labels share it."""
        key = hash((feedback.history.tobytes(), feedback.revealed_offsets.tobytes()))
        if key not in self._baselines:
            if len(self._baselines) >= _MOST_BASELINES:
                self._baselines.clear()
            self._baselines[key] = compute(feedback)
        return self._baselines[key]

    def best_blind(
        self,
        history: np.ndarray,
        available: np.ndarray,
        score: Callable[[np.ndarray, Metric], float],
    ) -> tuple[dict[str, Any], np.ndarray]:
        """Pick the blind baseline's best history length. Returns `baselines` and its guesses.

        Args:
            history: The ids of the revealed rows, in time order.
            available: For each guess, how many of those had been revealed.
            score: `(guesses, metric) -> number`.
        """
        task, labels = self.stream.task, self.stream.store.y[history]
        guess = blind_outputs if self.metric.needs_probabilities else blind_guesses
        guesses = {k: self.in_own_units(guess(task, labels, available, k)) for k in HISTORIES}
        if self.scoring.keeps_outputs and not self.metric.needs_probabilities:
            guesses = {
                k: np.eye(task.outputs, dtype=bool)[classes] for k, classes in guesses.items()
            }
        judge = METRICS["mae"] if task.is_regression else self.metric
        scores = {k: score(guess, judge) for k, guess in guesses.items()}
        k = max(scores, key=lambda k: judge.sign * scores[k])
        baselines = {"blind": score(guesses[k], self.metric), "blind_k": k}
        return baselines | ({"blind_mae": scores[k]} if task.is_regression else {}), guesses[k]


def beside(curves: dict[str, Any], diagnostics: dict[str, Any]) -> dict[str, Any]:
    """The diagnostics, with `method_` prefixed to any name that `curves` already uses."""
    return {f"method_{name}" if name in curves else name: x for name, x in diagnostics.items()}
