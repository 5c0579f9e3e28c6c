"""The metrics by name, apart from their arithmetic, so that a report need not load JAX."""

CLASSIFICATION = ("accuracy", "balanced_accuracy", "macro_f1")
REGRESSION = ("pearson", "mae", "rmse")
LOWER_IS_BETTER = ("mae", "rmse")
