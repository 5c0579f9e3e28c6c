"""OCL-PDS's log, a period at a time, and its six metrics."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ocljax.core.metrics import METRICS, Metric
from ocljax.core.stream import Stream
from ocljax.protocols.feedback import Feedback
from ocljax.protocols.metrics import Scored
from ocljax.protocols.recorder import Blind, Log, Recorder, Report, Scoring, Summary, beside


class PDSRecorder(Recorder):
    """Logs OCL-PDS runs. The log's position counts the periods that have been learned from."""

    def __init__(self, stream: Stream, scoring: Scoring, window: int, trains: bool) -> None:
        super().__init__(stream, scoring)
        self.window, self.trains, self.suffixes = window, trains, {"": self.metric}
        self.marks = np.arange(stream.periods + 1)
        if stream.task.is_regression:
            self.suffixes |= {f"_{name}": METRICS[name] for name in ("mae", "rmse")}

    def new_log(self, runs: int) -> Log:
        shape = (runs, self.stream.periods)
        curves = [name + s for name in ("online", "recent", "reg") for s in self.suffixes]
        kept = (
            {"predicted": self.blank_predictions(runs, len(self.ids))}
            if self.scoring.keeps_rows
            else {}
        )
        return {
            **super().new_log(runs),
            **kept,
            **{name: np.full(shape, np.nan) for name in curves},
            **{name: np.zeros(shape) for name in ("seconds", "period_updates", "period_loss")},
            "scored": np.zeros(runs, np.int64),
        }

    def moment(self, log: Log) -> tuple[int, ...]:
        return int(log["position"][0]), int(log["scored"][0])

    def progress(self, log: Log) -> tuple[int, int]:
        return int(log["position"][0]), self.stream.periods

    def position_at(self, share: float) -> int:
        return round(share * self.stream.periods)

    def is_waiting(self, log: Log, position: Mapping[str, np.ndarray]) -> bool:
        return position["period"] > log["position"][0] + 1

    def rows_to_score(self, log: Log) -> np.ndarray | None:
        done, scored = self.moment(log)
        return (
            np.concatenate(self._sets(done + 1)) if done == scored < self.stream.periods else None
        )

    def _sets(self, period: int) -> list[np.ndarray]:
        """The period's own rows, the regression set, and each held-out part of a full window."""
        stream, window = self.stream, range(period - self.window, period)
        recent = map(stream.heldout.rows, window if period >= self.window else ())
        return [stream.train.rows(period), stream.regression.rows(1), *recent]

    def record_scores(self, log: Log, predicted: np.ndarray) -> None:
        sets = self._sets(int(log["scored"][0]) + 1)
        parts = np.split(self.in_own_units(predicted), np.cumsum([*map(len, sets[:-1])]), 1)
        regression, *recent = map(self.beside_truth, sets[1:], parts[1:])
        self.record_online(log, parts[0])
        self._record_score(log, "reg", regression)
        for suffix, metric in self.suffixes.items() if recent else ():
            scores = np.stack([part.score(metric) for part in recent], -1)
            log["recent" + suffix][:, log["scored"][0]] = _mean(scores)
        log["scored"] += 1

    def record_online(self, log: Log, predicted: np.ndarray) -> None:
        """Score and log the predictions for the next period's rows."""
        period, offsets = int(log["scored"][0]) + 1, self.stream.train.offsets
        ids, first = self.stream.train.rows(period), offsets[period] - offsets[1]
        self.mark_if_not_finite(log, predicted[:, self.stream.store.known[ids]])
        self._record_score(log, "online", self.beside_truth(ids, predicted))
        if self.scoring.keeps_rows:
            log["predicted"][:, first : first + len(ids)] = predicted

    def online(self, log: Log) -> Scored:
        ids = self.stream.train.rows(1, int(log["scored"]) + 1)
        return self.predicted_rows(ids, log["predicted"][: len(ids)])

    def ends(self) -> np.ndarray:
        return self.stream.train.ids[np.maximum(self.stream.train.offsets[2:] - 1, 0)]

    def _record_score(self, log: Log, name: str, rows: Scored) -> None:
        for suffix, metric in self.suffixes.items():
            log[name + suffix][:, log["scored"][0]] = rows.score(metric)

    def record_chunk(self, log: Log, report: Report, seconds: float) -> None:
        done = int(log["position"][0])
        log["seconds"][:, done] += self.trains * seconds
        log["period_updates"][:, done] += report["updates"] - log["updates"]
        with np.errstate(invalid="ignore"):
            log["period_loss"][:, done] += report["loss_total"] - log["loss_total"]
        super().record_chunk(log, report, seconds)
        log["position"] += report["period"].min() > done + 1

    def latest(self, log: Log, run: int) -> dict[str, float]:
        newest = log["scored"][0] - 1
        scores = {name: log[name][run, newest] for name in ("online", "recent", "reg")}
        return scores | super().latest(log, run)

    def recent_score(self, log: Log, share: float) -> float:
        scored = self.position_at(share) + 1
        return float(_mean(log["online"][scored // 2 : scored]))

    def summarize(self, log: Log, feedback: Feedback) -> Summary:
        metrics: dict[str, Any] = {}
        curves: dict[str, Any] = {"period": np.arange(1, self.stream.periods + 1)}
        for suffix, metric in self.suffixes.items():
            worst = np.fmin.reduce if metric.higher_is_better else np.fmax.reduce
            for name in ("online", "recent", "reg"):
                curve = curves[name + suffix] = log[name + suffix]
                metrics[f"avg_{name}{suffix}"] = _mean(curve)
                if name != "online":
                    metrics[f"worst_{name}{suffix}"] = worst(curve)
            metrics.setdefault("avg_time", log["seconds"].mean())
        baselines, curves["blind"] = self.blind(feedback, self._blind_baseline)
        with np.errstate(invalid="ignore"):
            curves["loss"] = log["period_loss"] / log["period_updates"]
        curves["seconds"] = log["seconds"]
        curves |= beside(curves, self.diagnostics(log))
        counts = {
            "batches": int(log["scored"]),
            "trained_batches": int((log["period_updates"] > 0).sum()),
        }
        return Summary(metrics, baselines, counts, curves, self.explain_gaps(log))

    def _blind_baseline(self, feedback: Feedback) -> Blind:
        periods = [self.stream.train.rows(t) for t in range(1, self.stream.periods + 1)]

        def curve(guesses: np.ndarray, metric: Metric) -> np.ndarray:
            each = zip(periods, guesses, strict=True)
            truths = (
                self.beside_truth(ids, np.repeat([guess], len(ids), 0)) for ids, guess in each
            )
            return np.array([scored.score(metric) for scored in truths])

        baselines, guesses = self.best_blind(
            feedback.history,
            feedback.revealed_offsets[1 : len(periods) + 1],
            lambda guesses, metric: float(_mean(curve(guesses, metric))),
        )
        return baselines, curve(guesses, self.metric)

    def explain_gaps(self, log: Log) -> list[str]:
        periods, extent = self.stream.periods, self.stream.extent
        notes, undefined = [], {"online": np.isnan(log["online"]).sum()}
        if self.window > periods:
            notes.append(
                f"There is no recent score: protocol.window is {self.window}, and the stream has "
                f"only {periods} after period 0."
            )
        elif extent.longest_heldout == 0:
            notes.append("There is no recent score, as no rows are held out. Set data.holdout.")
        else:
            undefined["recent"] = np.isnan(log["recent"][self.window - 1 :]).sum()
        if extent.regression_test == 0:
            notes.append("There is no regression-set score, as data.regression_set holds no rows.")
        else:
            undefined["regression-set"] = np.isnan(log["reg"]).sum()
        return notes + [
            f"The {name} {self.metric} is undefined in {count} of {periods} periods (no targets, "
            "one class, or constant targets or predictions), which its average leaves out."
            for name, count in undefined.items()
            if count
        ]


def _mean(scores: np.ndarray) -> np.ndarray:
    """The mean over the last axis of the scores that are defined."""
    defined = scores == scores
    with np.errstate(invalid="ignore"):
        return scores.sum(-1, where=defined) / defined.sum(-1)
