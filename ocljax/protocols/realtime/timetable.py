"""Which batches a slow method trains on, and which each of its models predicts."""

import functools
import math
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np


class Timetable(NamedTuple):
    """One entry per job. A job predicts some batches with the current model, and then trains.

    Attributes:
        batch: The batch that it trains on; negative while no labels have arrived yet.
        predicts_from: The first batch that it predicts. The next job's entry ends the range.
        steps: How many updates it makes, if its batch has labels.
    """

    batch: Any
    predicts_from: Any
    steps: Any


def job_numbers(batches: int, complexity: Fraction, delay: int) -> range:
    """The jobs that have a batch to predict. Negative ones only wait for the first labels."""
    return range(math.ceil((1 - delay) / complexity) - 1, math.ceil((batches - delay) / complexity))


@functools.lru_cache(maxsize=16)
def timetable(batches: int, complexity: Fraction, steps: Fraction, delay: int) -> Timetable:
    """Job j trains on batch ⌊j·C⌋, and its result first predicts batch ⌊(j+1)·C⌋ + delay."""
    numbers = job_numbers(batches, complexity, delay)
    # Use Python integers, which cannot overflow.
    jobs = np.arange(numbers.start, numbers.stop + 1).astype(object)
    trained = jobs * complexity.numerator // complexity.denominator
    updates = jobs * steps.numerator // steps.denominator
    return Timetable(
        batch=np.maximum(trained[:-1], -1).astype(np.int32),
        predicts_from=np.clip(trained + delay, 0, batches).astype(np.int32),
        steps=np.diff(updates).astype(np.int32),
    )
