"""Logs scores to TensorBoard as runs progress."""

import contextlib
import os
import re
import struct
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from ocljax.core.errors import InputError
from ocljax.runner import Callback, Progress
from ocljax.storage.files import AnyPath, as_path, write_whole

_UPLOAD_SECONDS = 60


@contextlib.contextmanager
def tensorboard_logger(folder: str | os.PathLike[str]) -> Iterator[Callback]:
    """A callback that logs each run to `folder/NAME-ID`, with tags such as `stream/online`.

    >>> import ocljax, tempfile
    >>> with tempfile.TemporaryDirectory() as logs, tensorboard_logger(logs) as log:
    ...     ocljax.run("bike-realtime", callback=log).status
    'ok'

    Args:
        folder: A path or a URL.
    """
    try:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import masked_crc32c
    except ImportError:
        raise InputError(
            "Logging for TensorBoard needs tensorboardX. Run: pip install tensorboardX"
        ) from None
    root, files = as_path(folder), dict[str, _EventFile]()

    def record(event: Event) -> bytes:
        body = event.SerializeToString()
        parts = struct.pack("<Q", len(body)), body
        return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)

    def log(progress: Progress) -> None:
        if not progress.metrics:
            return
        if progress.id not in files:
            name = re.sub(r"[^\w+-]+", "_", f"{progress.name[:80]}-{progress.id[:16]}")
            files[progress.id] = _EventFile(root / name)
            version = Event(wall_time=time.time(), file_version="brain.Event:2")
            files[progress.id].append(record(version))
        event = Event(wall_time=time.time(), step=progress.done)
        for metric, value in progress.metrics.items():
            event.summary.value.add(tag=f"{progress.phase}/{metric}", simple_value=value)
        files[progress.id].append(record(event))

    try:
        yield log
    finally:
        for file in files.values():
            file.upload()


class _EventFile:
    """A TensorBoard event file that is open only during a write.

    A `SummaryWriter` would hold a thread and three file descriptors for each of the hundreds of
    runs that advance together.
    """

    def __init__(self, folder: AnyPath) -> None:
        self.path = folder / f"events.out.tfevents.{int(time.time())}.{uuid.uuid4().hex[:8]}"
        self._content, self._uploaded_at = bytearray(), time.monotonic()

    def append(self, record: bytes) -> None:
        if isinstance(self.path, Path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab") as file:
                file.write(record)
            return
        # An object in a bucket cannot be appended to, so keep its content and upload it again.
        self._content += record
        if time.monotonic() - self._uploaded_at > _UPLOAD_SECONDS:
            self.upload()

    def upload(self) -> None:
        if self._content:
            write_whole(self.path, bytes(self._content))
        self._uploaded_at = time.monotonic()
