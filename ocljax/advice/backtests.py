"""Run specs for the two parts of a stream: early periods for tuning, later ones for evaluation."""

import dataclasses
import itertools

import numpy as np

from ocljax.config.schema import Config
from ocljax.data.delays import periods_due
from ocljax.runner import RunData, RunSpec
from ocljax.runner.data import DataCache
from ocljax.runner.spec import Resolver


class Backtests:
    """Builds run specs in which all models share the same periods, each in its own encoding."""

    def __init__(self) -> None:
        self._resolver, self._read = Resolver(), DataCache()
        self._made: dict[tuple[RunData, tuple[int, ...]], RunData] = {}

    def whole(self, config: Config) -> RunData:
        return self._read.get(config)

    def spec(self, config: Config, periods: range) -> RunSpec:
        """A run's spec: pretrained before `periods`, scored on them, and updated at each step."""
        # Raise `initial_periods`, so that the encoding is fitted as `init` would fit it. That would
        # redraw a schedule of groups, so there the periods are merged instead.
        merged = 0
        if (initial := config.data.get("initial_periods")) and not config.data.get("group"):
            merged = periods.start - 1
            longer = config.data.but(initial_periods=initial + merged)
            config = dataclasses.replace(config, data=longer)
        whole = self.whole(config)
        stop = min(periods.stop - merged, whole.host.periods + 1)
        edges = (0, *range(periods.start - merged, stop, periods.step), stop)
        data = self._regrouped(whole, edges)
        delay = config.protocol["label_delay"]
        if delay and not config.delay_column and periods.step > 1:
            # The delay counts the original periods.
            due = np.searchsorted(edges, periods_due(whole.dataset, delay), "right") - 1
            data = data.but(dataset=dataclasses.replace(data.dataset, due=due))
            config = dataclasses.replace(config, protocol=config.protocol.but(label_delay=0))
        return self._resolver.spec(config, data)

    def _regrouped(self, whole: RunData, edges: tuple[int, ...]) -> RunData:
        """Merge the periods between each pair of consecutive `edges` into one."""
        if (whole, edges) not in self._made:
            split = whole.dataset.split
            train, heldout = (
                [np.concatenate(parts[first:stop]) for first, stop in itertools.pairwise(edges)]
                for parts in (split.train, split.heldout)
            )
            split = dataclasses.replace(split, train=train, heldout=heldout, spare=None)
            dataset = dataclasses.replace(whole.dataset, split=split)
            self._made[whole, edges] = RunData(dataset, whole.frozen)
        return self._made[whole, edges]
