"""A URL in a bucket, with the methods of a local path.

It calls fsspec directly, because `etils.epath` changes its back end when TensorFlow is installed,
and raises errors that are not `OSError`s.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, Any

from ocljax.core.errors import InputError

_PACKAGES = {"gs": "gcsfs", "s3": "s3fs", "az": "adlfs"}


class BucketError(OSError):
    """The storage service failed or refused a request. The file itself may be intact."""


@dataclass(frozen=True, order=True)
class BucketPath:
    """A path in a bucket, where a folder exists only while it contains a file."""

    url: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "url", self.url.rstrip("/"))

    def __fspath__(self) -> str:
        return self.url

    __str__ = __fspath__

    def __truediv__(self, name: str) -> "BucketPath":
        return BucketPath(f"{self.url}/{name}")

    @property
    def parent(self) -> "BucketPath":
        return BucketPath(self.url.rpartition("/")[0])

    @property
    def name(self) -> str:
        return PurePosixPath(self.url).name

    @property
    def stem(self) -> str:
        return PurePosixPath(self.url).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.url).suffix

    def exists(self) -> bool:
        return self._kind() is not None

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def iterdir(self) -> list["BucketPath"]:
        with self._service() as service:
            listed, own = service.ls(self.url, detail=False), self.url.partition("://")[2]
        # Skip the path itself, which is listed for a file or for a folder made in a web console.
        return [self / PurePosixPath(name).name for name in listed if name.strip("/") != own]

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """Do nothing: a bucket needs no folders, and fsspec's `mkdir` would try to create it."""

    @contextlib.contextmanager
    def open(self, mode: str = "r") -> Iterator[IO[Any]]:
        with self._service() as service, service.open(self.url, mode) as file:
            yield file

    def read_bytes(self) -> bytes:
        with self._service() as service:
            return service.cat_file(self.url)

    def read_text(self, encoding: str = "utf-8") -> str:
        return self.read_bytes().decode(encoding)

    def write_bytes(self, content: bytes) -> None:
        with self.open("wb") as file:
            file.write(content)

    def write_text(self, text: str) -> None:
        self.write_bytes(text.encode())

    def unlink(self, missing_ok: bool = False) -> None:
        ignored = [FileNotFoundError] if missing_ok else []
        with contextlib.suppress(*ignored), self._service() as service:
            service.rm_file(self.url)

    def rmtree(self) -> None:
        with contextlib.suppress(FileNotFoundError), self._service() as service:
            service.rm(self.url, recursive=True)

    def _kind(self) -> str | None:
        # fsspec's `exists` and `isdir` can mistake a failed request for a missing file.
        with contextlib.suppress(FileNotFoundError), self._service() as service:
            return service.info(self.url)["type"]
        return None

    @contextlib.contextmanager
    def _service(self) -> Iterator[Any]:
        import fsspec

        scheme = self.url.partition(":")[0]
        # A zonal Google bucket leaves an object open for appending, unless it is told not to.
        options = {"finalize_on_close": True} if scheme == "gs" else {}
        try:
            # A cached listing would hide another job's lease file.
            yield fsspec.filesystem(scheme, use_listings_cache=False, **options)
        except ImportError:
            raise InputError(
                f"{scheme}:// needs another package. Run: pip install {_PACKAGES[scheme]}"
            ) from None
        except (FileNotFoundError, InputError):
            raise
        except Exception as error:  # Each service has errors of its own, such as gcsfs's HttpError.
            raise BucketError(f"{self.url}: {error}") from error
