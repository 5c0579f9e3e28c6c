"""Planning a group's chunks on the host, once for all the runs that read the same rows."""

from typing import NamedTuple

import jax
import numpy as np

from ocljax.core.randomness import seed_of
from ocljax.core.rows import PyTree
from ocljax.core.stream import Stream
from ocljax.protocols.protocol import Position, Prepared, Protocol
from ocljax.runner.spec import RunSpec
from ocljax.storage.cache import MemoryCache

_KEPT_CHUNKS, _KEPT_SEEDS = 128, 2


class Rows(NamedTuple):
    """The inputs to a run's plan. `key` is equal for runs that read the same rows."""

    key: tuple
    protocol: Protocol
    prepared: Prepared


class Planner:
    """Plans and caches the chunks of one program on one stream, for `runs` concurrent runs."""

    def __init__(self, stream: Stream, runs: int) -> None:
        self._stream, self._rows = stream, MemoryCache(_KEPT_SEEDS)
        self._chunks = MemoryCache(_KEPT_CHUNKS + 2 * runs)

    def rows_of(self, spec: RunSpec) -> Rows:
        def prepare() -> Rows:
            prepared = (protocol := spec.protocol).prepare(seed_of(spec.config.seed), self._stream)
            return Rows(spec.rows_key, protocol, jax.tree.map(np.asarray, prepared))

        return self._rows.get(spec.rows_key, prepare)

    def plan(self, rows: Rows, position: Position, budget: int, room: int) -> PyTree:
        def plan() -> PyTree:
            chunk = rows.protocol.plan(
                position, rows.prepared, self._stream, np.int32(budget), room
            )
            return jax.tree.map(np.asarray, chunk)

        where = (position[name].tobytes() for name in sorted(position))
        return self._chunks.get((rows.key, budget, room, *where), plan)
