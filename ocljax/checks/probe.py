"""Training on some rows and scoring on others, with the noise of each score."""

from statistics import NormalDist

import numpy as np

from ocljax.core.errors import InputError
from ocljax.runner import Runner, RunSpec, make_spec
from ocljax.storage.arrays import Arrays

_SCORED_ROWS = 5000
_VALIDATION_SHARE = 0.2
_RESAMPLES = 200
_CLEAR_GAP = 0.02
"""The smallest gap that matters: absolute for a score, and relative for an error metric."""


class Probe:
    """Trains the config's first model on any rows, and scores it on others. It compiles once."""

    def __init__(self, spec: RunSpec) -> None:
        assert spec.config.metric
        self.metric, self.sign = spec.config.metric, spec.config.metric.sign
        extent = spec.data.host.extent
        self.capacity = max(extent.initial, extent.longest_period, _SCORED_ROWS)
        self._spec, self._runner, self._known = spec, Runner(), ~np.isnan(spec.data.dataset.y)
        self._random = np.random.default_rng(spec.config.seed)

    def sample(self, ids: np.ndarray, most: int | None = None) -> np.ndarray:
        """Labelled rows among `ids`, in random order."""
        return self._random.permutation(ids[self._known[ids]])[:most]

    def gap(self, rows: np.ndarray, test: np.ndarray) -> dict[str, float]:
        """Train on most of `rows`, and compare the score on the rest with that on `test`."""
        rows = self.sample(rows)
        aside = min(round(_VALIDATION_SHARE * len(rows)), _SCORED_ROWS)
        weights = self.train(rows[aside:])
        (near, near_error), (far, far_error) = (
            self.score(weights, s) for s in (rows[:aside], test)
        )
        error = float(np.hypot(near_error, far_error))
        return {"validation": near, "test": far, "gap": self.sign * (near - far), "error": error}

    def train(self, ids: np.ndarray) -> Arrays:
        data = self._spec.data.training_on(self.sample(ids, self.capacity))
        (trained,) = self._runner.train([make_spec(self._spec.config, data).initial], states=True)
        if not trained.is_sound:
            raise InputError("Training diverged during a check. Lower initial.optimizer.lr.")
        return trained.served

    def score(self, weights: Arrays, ids: np.ndarray) -> tuple[float, float]:
        """The score, and its standard error by the bootstrap."""
        ids = self.sample(ids, _SCORED_ROWS)
        if len(ids) < 2:
            return np.nan, np.nan
        found = self._runner.predict(self._spec, weights, ids)
        # A few rows that are all right would otherwise seem to have no error at all.
        least = 0.0 if self.sign < 0 else 1 / len(ids)
        error = found.standard_error(self.metric, self._random, _RESAMPLES)
        return float(found.score(self.metric)), float(np.maximum(error, least))

    def is_clear(self, gap: float, error: float, reference: float, comparisons: int) -> bool:
        """Whether a gap is large enough to matter, and significant among `comparisons` tests."""
        least = _CLEAR_GAP * (abs(reference) if self.sign < 0 else 1)
        return gap > max(least, errors_by_chance(comparisons) * error)


def errors_by_chance(comparisons: int) -> float:
    return NormalDist().inv_cdf(1 - 0.025 / comparisons)
