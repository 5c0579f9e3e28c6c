"""How a metric's values are written, and which way is better."""

import math
from dataclasses import dataclass

from ocljax.core.metrics import LOWER_IS_BETTER, METRICS

_NAMES = {
    "pearson": "Pearson r",
    "mae": "MAE",
    "rmse": "RMSE",
    "macro_f1": "macro-F1",
    "roc_auc": "ROC-AUC",
    "brier": "Brier score",
    "ece": "calibration error",
    "r2": "R²",
}
_SHARES = ("accuracy", "balanced_accuracy", "macro_f1")


@dataclass(frozen=True)
class Scale:
    """Formats a metric's values. An accuracy is a percentage, and a difference is in points.

    >>> Scale("accuracy").score(0.7612), Scale("accuracy").gap(-0.013), Scale("mae").score(51.237)
    ('76.1%', '1.3 points', '51.24')
    """

    metric: str
    higher_is_better: bool | None = None

    @property
    def name(self) -> str:
        return _NAMES.get(self.metric, self.metric.replace("_", " "))

    @property
    def title(self) -> str:
        return self.name + " (%)" * self.is_share

    @property
    def is_share(self) -> bool:
        return self.metric in _SHARES

    @property
    def factor(self) -> int:
        return 100 if self.is_share else 1

    @property
    def sign(self) -> int:
        """1 if a higher score is better, and -1 if a lower one is."""
        known = self.higher_is_better
        return 1 if (self.metric not in LOWER_IS_BETTER if known is None else known) else -1

    def number(self, value: float, like: float | None = None) -> str:
        """Format a value. In the target's units, its size or `like`'s sets the decimals."""
        if self.metric in METRICS and self.metric not in ("mae", "rmse"):
            return f"{100 * value:.1f}" if self.is_share else f"{value:.3f}"
        size = abs(like or value) or 1
        return f"{value:,.{max(3 - math.floor(math.log10(size)), 0)}f}"

    def score(self, value: float) -> str:
        return self.number(value) + "%" * self.is_share

    def gap(self, difference: float, like: float | None = None) -> str:
        text = self.number(abs(difference), like)
        if difference and not text.strip("0."):
            text = f"less than {text[:-1]}1"
        return text + " points" * self.is_share


def duration(seconds: float) -> str:
    """Format seconds with few decimals, as timings are noisy, and never with an exponent.

    >>> duration(0.020275), duration(95.61), duration(1458.19)
    ('0.0203', '95.6', '1,458')
    """
    digits = 2 - math.floor(math.log10(seconds or 100))
    return f"{seconds:,.{max(digits, 0)}f}"
