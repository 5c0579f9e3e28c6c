"""One job at a time in a folder."""

import contextlib
import errno
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from ocljax.core.errors import InputError
from ocljax.storage.files import AnyPath

_LEASE_SECONDS = 60
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextlib.contextmanager
def locked(folder: AnyPath) -> Iterator[None]:
    """Lock `folder` against other jobs, creating it if need be."""
    busy = f"Another job is writing to {folder}. Wait for it, or choose another folder."
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(held(folder / ".lock", busy))
        except OSError as error:
            raise InputError(
                f"Cannot write to the folder {folder}: {error.strerror or error}. Choose another."
            ) from None
        yield


@contextlib.contextmanager
def held(lock: AnyPath, busy: str) -> Iterator[None]:
    """Hold a lock that is freed even if the process dies. If it is taken, raise `busy`."""
    with contextlib.ExitStack() as stack:
        try:
            is_local = isinstance(lock, Path)
            # filelock's own fallback is a file that a killed job would leave there for ever.
            own = filelock.FileLock(lock, timeout=0, fallback_to_soft=False) if is_local else None
            stack.enter_context(own or _leased(lock, busy))
        except filelock.Timeout:
            raise InputError(busy) from None
        except OSError as error:
            if not is_local or error.errno not in _NO_LOCKS:
                raise
            stack.enter_context(_leased(lock, busy))
        yield


@contextlib.contextmanager
def _leased(lock: AnyPath, busy: str) -> Iterator[None]:
    """Lock with a lease file where file locks are unsupported. It expires if the job dies."""
    lease = lock.parent / lock.name.replace(".lock", ".lease")
    holder, released = uuid.uuid4().hex, threading.Event()

    def renew() -> None:
        lease.write_text(f"{holder} {time.time() + _LEASE_SECONDS}")

    def refuse_if_held() -> None:
        other, _, until = lease.read_text().partition(" ") if lease.exists() else (holder, "", "")
        if other != holder and float(until or 0) > time.time():
            raise InputError(
                f"{busy} If it has died, its hold ends within {_LEASE_SECONDS} seconds, or when "
                f"you delete {lease}."
            )

    def keep_renewing() -> None:
        while not released.wait(_LEASE_SECONDS / 3):
            with contextlib.suppress(OSError):
                renew()

    refuse_if_held()
    renew()
    time.sleep(1)  # Of two jobs that start together, the one whose write came last goes on.
    refuse_if_held()
    renewer = threading.Thread(target=keep_renewing, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join()
        with contextlib.suppress(OSError):  # A lease that cannot be removed expires by itself.
            lease.unlink(missing_ok=True)
