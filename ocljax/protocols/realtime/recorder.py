"""The real-time log, a chunk of jobs at a time, and its metrics."""

from typing import Any

import jax
import numpy as np

from ocljax.core.metrics import METRICS, Metric
from ocljax.core.rows import ceil_div
from ocljax.core.stream import Stream
from ocljax.protocols.feedback import Feedback, arrivals
from ocljax.protocols.metrics import Scored, matrix_metrics, window_scores
from ocljax.protocols.realtime.timetable import Timetable
from ocljax.protocols.recorder import Blind, Log, Recorder, Report, Scoring, Summary, beside

_CURVE_POINTS, _REPORTS = 200, 10
_PDS_METRICS = ("avg_online", "avg_recent", "worst_recent", "avg_reg", "worst_reg", "avg_time")


class RealtimeRecorder(Recorder):
    """Logs real-time runs. The log's position counts jobs, and it keeps every prediction.

    Attributes:
        looks: For each transfer or regression-set score, the job before which it is taken and the
            ids of the rows that it scores.
        task_ends: In a scenario, the index of the first job after each task.
    """

    def __init__(
        self,
        stream: Stream,
        scoring: Scoring,
        table: Timetable,
        batch_size: int,
        label_delay: int,
    ) -> None:
        super().__init__(stream, scoring)
        self.table, self.batch_size, self.label_delay = table, batch_size, label_delay
        self.jobs, self.batches = len(table.batch), ceil_div(len(self.ids), batch_size)
        self.looks = self._looks(scoring.places)
        # A batch that holds rows of two tasks belongs to the later one.
        firsts = stream.train.offsets[2:-1] // batch_size
        self.task_ends = np.array([*map(self._job_for, firsts), self.jobs] * scoring.by_task, int)
        self._tests = stream.heldout.rows(1, stream.heldout.count)
        blank = self.blank_predictions(1, len(self.ids))[0]
        self._truth = _in_windows(self.beside_truth(self.ids, blank), batch_size)
        windows, width = self._truth.mask.shape
        self._ends = np.minimum(np.arange(1, windows + 1) * (width // batch_size), self.batches)
        self._stretch = ceil_div(windows, _REPORTS)
        stops = np.append(self._ends[self._stretch - 1 : -1 : self._stretch], self.batches)
        self.marks = np.append(0, table.predicts_from.searchsorted(stops))

    def _job_for(self, batch: int) -> int:
        """The index of the job that predicts this batch."""
        return int(np.searchsorted(self.table.predicts_from, batch, side="right")) - 1

    def _looks(self, places: np.ndarray | None) -> dict[str, tuple[int, np.ndarray]]:
        # A scenario's held-out rows are used for its accuracy matrix instead.
        ids = self.stream.heldout.rows(1, 1 if self.scoring.by_task else self.stream.heldout.count)
        follows: Any = np.searchsorted(self.ids, ids) if places is None else places * len(self.ids)
        order = np.argsort(follows, kind="stable")
        ids, follows = ids[order], follows[order]
        looks = {"backward_transfer": (self.jobs, ids[::-1])}
        for third in (1, 2):
            batch = self.batches * third // 3
            later = ids[follows >= batch * self.batch_size]
            looks[f"forward_transfer_{third}_3"] = (self._job_for(batch), later)
        return looks | {"final_reg": (self.jobs, self.stream.regression.rows(1))}

    def new_log(self, runs: int) -> Log:
        sizes = {"predicted": len(self.ids)} | {n: len(ids) for n, (_, ids) in self.looks.items()}
        arrays = {name: self.blank_predictions(runs, size) for name, size in sizes.items()}
        if tasks := len(self.task_ends):
            arrays["matrix"] = np.full((runs, tasks, tasks), np.nan)
        return super().new_log(runs) | arrays | {"chunk_start": np.zeros(runs, np.int64)}

    def progress(self, log: Log) -> tuple[int, int]:
        return int(self.table.predicts_from[log["position"][0]]), self.batches

    def position_at(self, share: float) -> int:
        return int(self.table.predicts_from.searchsorted(round(share * self.batches)))

    def _due(self, log: Log) -> dict[str, np.ndarray]:
        now = log["position"][0]
        return {name: ids for name, (job, ids) in self.looks.items() if job == now and len(ids)}

    def rows_to_score(self, log: Log) -> np.ndarray | None:
        if log["position"][0] in self.task_ends:
            return self._tests
        return np.concatenate(list(due.values())) if (due := self._due(log)) else None

    def record_scores(self, log: Log, predicted: np.ndarray) -> None:
        if (ended := self.task_ends == log["position"][0]).any():
            self.mark_if_not_finite(log, predicted)
            starts = self.stream.heldout.offsets[2:-1]
            each = map(
                self.beside_truth, np.split(self._tests, starts), np.split(predicted, starts, 1)
            )
            log["matrix"][:, ended] = np.stack([t.score("accuracy") for t in each], -1)[:, None]
        for name, ids in self._due(log).items():
            log[name][:] = self.in_own_units(predicted[:, : len(ids)])
            predicted = predicted[:, len(ids) :]

    def chunk_budget(self, log: Log, budget: int, share: float, is_watched: bool) -> int:
        job = int(log["position"][0])
        pauses = [at for at, ids in self.looks.values() if at > job and len(ids)]
        pauses += self.task_ends[self.task_ends > job].tolist()
        if is_watched or self.scoring.diagnostics:
            pauses.append(int(self.marks[self.marks > job][0]))
        return min(job + budget, self.position_at(share), *pauses) - job

    def record_chunk(self, log: Log, report: Report, seconds: float) -> None:
        super().record_chunk(log, report, seconds)
        log["chunk_start"][:], log["position"][:] = log["position"], report["job"]
        rows, first = self._last_chunk(log), log["chunk_start"][0]
        # Each job's predictions are padded to the most batches that any job predicts.
        counts = np.diff(self.table.predicts_from[first : log["position"][0] + 1])
        jobs, batches = (np.arange(report["predicted"].shape[2]) < counts[:, None]).nonzero()
        predicted = report["predicted"][:, jobs, batches]
        predicted = predicted.reshape(len(predicted), -1, *predicted.shape[3:])
        predicted = self.in_own_units(predicted[:, : len(self.ids[rows])])
        log["predicted"][:, rows] = predicted
        self.mark_if_not_finite(log, predicted)

    def _last_chunk(self, log: Log) -> slice:
        first, stop = (self.table.predicts_from[log[key][0]] for key in ("chunk_start", "position"))
        return slice(int(first) * self.batch_size, int(stop) * self.batch_size)

    def latest(self, log: Log, run: int) -> dict[str, float]:
        rows = self._last_chunk(log)
        online = self.beside_truth(self.ids[rows], log["predicted"][run, rows])
        return {"online": online.score(self.metric)} | super().latest(log, run)

    def recent_score(self, log: Log, share: float) -> float:
        seen = round(share * self.batches) * self.batch_size
        rows = slice(seen // 2, seen)
        return float(self.beside_truth(self.ids[rows], log["predicted"][rows]).score(self.metric))

    def cut(self, curves: dict[str, Any], log: Log) -> dict[str, Any]:
        reached = curves["batch"] <= self.table.predicts_from[log["position"]]
        online = {name: np.where(reached, curves[name], np.nan) for name in ("online", "windowed")}
        return {
            name: [] if name in self.looks else curve for name, curve in curves.items()
        } | online

    def online(self, log: Log) -> Scored:
        rows = slice(self.table.predicts_from[log["position"]] * self.batch_size)
        return self.predicted_rows(self.ids[rows], log["predicted"][rows])

    def ends(self) -> np.ndarray:
        return self.ids[np.minimum(self._ends * self.batch_size, len(self.ids)) - 1]

    def _windows(self, predicted: np.ndarray) -> Scored:
        """Pair the whole stream's predictions with their targets, in one window per curve point."""
        return self.with_predictions(self._truth, _wrapped(predicted, self._truth.mask.shape))

    def summarize(self, log: Log, feedback: Feedback) -> Summary:
        windows = self._windows(log["predicted"])
        each, running = window_scores(windows, self.metric)
        metrics: dict[str, Any] = dict.fromkeys(_PDS_METRICS) | {"avg_online": running[-1]}
        for metric in ("mae", "rmse") if self.stream.task.is_regression else ():
            metrics[f"avg_online_{metric}"] = window_scores(windows, METRICS[metric])[1][-1]
        curves = {"batch": self._ends, "online": running, "windowed": each}
        for name, (_, ids) in self.looks.items():
            metrics[name] = np.nan
            if len(ids):
                looked = _in_windows(self.beside_truth(ids, log[name]), 1)
                curve = window_scores(looked, self.metric)[1]
                metrics[name] = curve[-1]
                curves |= {} if name == "final_reg" else {name: curve}
        metrics["forward_transfer"] = sum(metrics[f"forward_transfer_{i}_3"] for i in (1, 2)) / 2
        if self.scoring.by_task:
            metrics, curves["matrix"] = metrics | matrix_metrics(log["matrix"]), log["matrix"]
        baselines, curves["blind"] = self.blind(feedback, self._blind_baseline)
        means = self.diagnostics(log).items()
        curves |= beside(curves, {name: x.repeat(self._stretch)[: len(each)] for name, x in means})
        batch, steps = self.table.batch[: log["position"]], self.table.steps[: log["position"]]
        trained = (batch >= 0) & (steps > 0) & (np.diff(feedback.revealed_offsets)[batch] > 0)
        counts = {
            "batches": int(self.table.predicts_from[log["position"]]),
            "trained_batches": int(trained.sum()),
        }
        return Summary(metrics, baselines, counts, curves, self._explain_gaps(metrics, feedback))

    def _blind_baseline(self, feedback: Feedback) -> Blind:
        """The blind baseline. It costs no time, so it uses every batch whose labels have come."""
        warmup = self.stream.train.rows(0)
        arrived = np.maximum(np.arange(self.batches) - self.label_delay, 0)

        def curve(guesses: np.ndarray, metric: Metric) -> np.ndarray:
            predicted = np.repeat(guesses, min(self.batch_size, len(self.ids)), 0)[: len(self.ids)]
            return window_scores(self._windows(predicted), metric)[1]

        labelled, offsets = arrivals(feedback, self.stream, self.batch_size)
        baselines, guesses = self.best_blind(
            np.concatenate([warmup, labelled]),
            len(warmup) + offsets[arrived],
            lambda guesses, metric: float(curve(guesses, metric)[-1]),
        )
        return baselines, curve(guesses, self.metric)

    def _explain_gaps(self, metrics: dict[str, Any], feedback: Feedback) -> list[str]:
        notes = []
        if np.isnan(metrics["avg_online"]):
            notes.append(
                f"The online {self.metric} is undefined: there are no targets, or the targets or "
                "the predictions are constant."
            )
        if feedback.revealed_offsets[-1] == 0:
            notes.append("No label was revealed: protocol.alpha times batch_size rounds to 0.")
        return notes


def _in_windows(rows: Scored, unit: int) -> Scored:
    """Reshape `rows` into at most `_CURVE_POINTS` windows, each a multiple of `unit` rows."""
    width = ceil_div(len(rows.ids), unit * _CURVE_POINTS) * unit
    shape = (ceil_div(len(rows.ids), width), width)
    return jax.tree.map(lambda values: _wrapped(values, shape), rows)


def _wrapped(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    padded = np.zeros((shape[0] * shape[1], *values.shape[1:]), values.dtype)
    padded[: len(values)] = values
    return padded.reshape(*shape, *values.shape[1:])
