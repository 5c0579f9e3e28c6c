"""Carrying out runs.

A run goes through `sweep`, `spec`, `runner`, `loop`, `programs` and `functions`, in that order, to
its protocol. `Runner.train` is the one way to train.
"""

from ocljax.runner.data import RunData
from ocljax.runner.functions import WEIGHTS
from ocljax.runner.loop import TrainedRun
from ocljax.runner.programs import unoptimised
from ocljax.runner.progress import Callback, Progress
from ocljax.runner.record import make_result
from ocljax.runner.runner import Runner
from ocljax.runner.snapshots import Snapshot
from ocljax.runner.spec import RunSpec, make_spec, run_spec

__all__ = [
    "WEIGHTS",
    "Callback",
    "Progress",
    "RunData",
    "RunSpec",
    "Runner",
    "Snapshot",
    "TrainedRun",
    "make_result",
    "make_spec",
    "run_spec",
    "unoptimised",
]
