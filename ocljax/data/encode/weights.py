"""A column of row weights."""

import numpy as np

from ocljax.core.errors import InputError
from ocljax.data.read.conventions import Conventions
from ocljax.data.read.frame import Frame
from ocljax.data.read.numbers import read_numbers


def read_weights(
    frame: Frame, column: str, conventions: Conventions, needed: np.ndarray | bool = True
) -> np.ndarray:
    """Read the sample weights. A row outside the `needed` mask may be blank, and then gets 0."""
    weights = read_numbers(frame, name := frame.find(column, "data.weight"), conventions, "")
    if (wrong := (weights < 0) | (np.isnan(weights) & needed)).any():
        problem = "is no weight, which is a number from 0. Correct it, or remove data.weight."
        raise frame.refuse(name, int(wrong.argmax()), problem)
    return np.nan_to_num(weights)


def relative(weights: np.ndarray, fitting: np.ndarray) -> np.ndarray:
    """Scale weights to a mean of 1 on the `fitting` rows, so that their unit has no effect."""
    if not (mean := weights[fitting].mean()) > 0:
        raise InputError(
            "data.weight is 0 in all the rows that the first model is trained on. Check the "
            "column, or raise data.initial_periods or protocol.warmup."
        )
    return (weights / mean).astype(np.float32)
