"""Downloading one large file, in a way that survives a broken connection."""

import hashlib
import http.client
import re
import urllib.error
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

from ocljax.core.errors import InputError

OnBytes: TypeAlias = Callable[[int, int | None], None]
"""Receives the bytes done so far, and the total if it is known."""

_BLOCK_BYTES, _TIMEOUT_SECONDS = 2**20, 60
_BY_HAND = "or get the archive another way and pass it with --archive"


class DownloadError(OSError):
    """The server or the network failed, through no fault of the user's."""


def download(url: str, target: Path, on_bytes: OnBytes) -> None:
    """Fetch `url` to `target`, going on from the `.part` file of an earlier attempt."""
    if not url.startswith(("https://", "http://")):
        raise InputError(f"'{url}' is not an http or https address. For a file, use --archive.")
    part = target.with_name(f"{target.name}.{hashlib.sha256(url.encode()).hexdigest()[:8]}.part")
    done = part.stat().st_size if part.exists() else 0
    request = urllib.request.Request(url, headers={"Range": f"bytes={done}-"} if done else {})
    try:
        with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as reply:
            _receive(reply, part, done, on_bytes)
    except urllib.error.HTTPError as error:
        error.close()
        if error.code == 416 and done:
            if error.headers.get("Content-Range") != f"bytes */{done}":
                part.unlink()
                return download(url, target, on_bytes)
        else:
            mend = "Try again later" if error.code >= 500 or error.code == 429 else "Check --url"
            raise DownloadError(
                f"{url} answered {error.code} {error.reason}. {mend}, {_BY_HAND}."
            ) from None
    except urllib.error.URLError as error:
        raise DownloadError(
            f"Cannot reach {url}: {error.reason}. Check the network, {_BY_HAND}."
        ) from None
    except (http.client.HTTPException, ConnectionError, TimeoutError):
        kept = part.stat().st_size if part.exists() else 0
        raise DownloadError(
            f"The reply from {url} was cut off after {kept:,} bytes. Run the same command again "
            "to go on from there."
        ) from None
    part.replace(target)


def _receive(reply: http.client.HTTPResponse, part: Path, done: int, on_bytes: OnBytes) -> None:
    if reply.status != 206:
        done = 0  # This server sends the whole file every time.
    elif not re.match(rf"bytes {done}-", reply.headers.get("Content-Range", "")):
        part.unlink(missing_ok=True)
        raise http.client.HTTPException
    total = None if reply.length is None else done + reply.length
    with part.open("ab" if done else "wb") as file:
        while block := reply.read1(_BLOCK_BYTES):
            done += file.write(block)
            on_bytes(done, total)
    if total is not None and done < total:
        raise http.client.HTTPException
