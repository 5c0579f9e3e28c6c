"""Coordinating the processes of a multi-host job. With a single process, nothing is sent."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from ocljax.core.errors import InputError
from ocljax.core.rows import PyTree

T = TypeVar("T")

_HEARTBEAT_SECONDS = 30


def join_hosts(
    coordinator: str | None = None, processes: int | None = None, process_id: int | None = None
) -> None:
    """Join this process to the others of a job. Call it before any other use of JAX.

    With no arguments, JAX finds the others on a TPU pod or under Slurm or Open MPI.

    >>> join_hosts("first-host:8476", processes=2, process_id=0)  # doctest: +SKIP

    Args:
        coordinator: Process 0's `host:port`.
        processes: How many processes there are.
        process_id: This one's number, from 0.
    """
    if coordinator is None and processes is None and process_id is None:
        try:
            jax.distributed.initialize(heartbeat_timeout_seconds=_HEARTBEAT_SECONDS)
        except ValueError as error:
            raise InputError(
                f"No TPU pod or Slurm job was found ({error}) Give --coordinator, --processes "
                "and --process-id instead."
            ) from None
        return
    if not coordinator or processes is None or process_id not in range(processes):
        raise InputError(
            "Explicit hosts need --coordinator HOST:PORT, --processes N, and a --process-id from "
            "0 to N - 1."
        )
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
    )


def alone() -> bool:
    return jax.process_count() == 1


def is_leader() -> bool:
    """Whether this is the one process that reads and writes the output folder."""
    return jax.process_index() == 0


def largest(*values: float) -> list[float]:
    """Each value's maximum over the processes, so that all of them decide alike."""
    if alone():
        return list(values)
    return multihost_utils.process_allgather(np.array(values, np.float32)).max(0).tolist()


def share_arrays(tree: PyTree) -> PyTree:
    """Broadcast the leader's NumPy arrays. Other processes must pass arrays of the same shapes."""
    if alone():
        return tree

    def share(array: np.ndarray) -> np.ndarray:
        # Send raw bytes, since JAX would narrow float64 to float32.
        raw = np.frombuffer(array.tobytes(), np.uint8)
        shared = multihost_utils.broadcast_one_to_all(raw) if raw.size else raw
        return np.array(shared, np.uint8).view(array.dtype).reshape(array.shape)

    return jax.tree.map(share, tree)


def from_leader(function: Callable[[], T]) -> T:
    """Call `function` on the leader, and give everyone its JSON result or its `InputError`."""
    if alone():
        return function()
    outcome: dict[str, Any] = {}
    if is_leader():
        try:
            outcome = {"value": function()}
        except InputError as error:
            outcome = {"error": str(error)}
    text = np.frombuffer(json.dumps(outcome).encode(), np.uint8)
    size = int(share_arrays(np.array(text.size)))
    outcome = json.loads(share_arrays(np.resize(text, size)).tobytes())
    if "error" in outcome:
        raise InputError(outcome["error"])
    return outcome["value"]


def arrays_from_leader(
    function: Callable[[], tuple[dict[str, Any], T]],
) -> tuple[dict[str, Any], T]:
    """Like `from_leader`, for a function that returns named arrays as well as a JSON value."""
    if alone():
        return function()
    held: dict[str, Any] = {}

    def describe() -> Any:
        arrays, more = function()
        held.update(arrays)
        return {name: (x.shape, x.dtype.name) for name, x in arrays.items()}, more

    shapes, more = from_leader(describe)
    return share_arrays(held or {name: np.zeros(*shape) for name, shape in shapes.items()}), more
