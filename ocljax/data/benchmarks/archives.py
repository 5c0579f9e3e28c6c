"""Unpacking an archive safely, so that nothing is written outside the target folder."""

import gzip
import shutil
import tarfile
import zipfile
import zlib
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO

from ocljax.core.errors import InputError


def unpack(archive: Path, folder: Path) -> None:
    """Write the plain files of a zip or a tar.gz into `folder`, checking their checksums."""
    with archive.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    try:
        if is_zip:
            _unzip(archive, folder)
        else:
            _untar(archive, folder)
    except (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(
            f"{archive} is damaged, or is not a tar.gz or zip archive ({error}). Download it again."
        ) from None


def _unzip(archive: Path, folder: Path) -> None:
    with zipfile.ZipFile(archive) as packed:
        for member in packed.infolist():
            if not member.is_dir():
                with packed.open(member) as content:
                    _write(archive, folder, member.filename, content)


def _untar(archive: Path, folder: Path) -> None:
    with gzip.open(archive) as stream:
        with tarfile.open(fileobj=stream, mode="r|") as packed:
            for member in packed:
                if not member.isdir():
                    content = packed.extractfile(member) if member.isfile() else None
                    _write(archive, folder, member.name, content)
        # gzip compares its checksum only at the very end, which tar stops short of.
        while stream.read(2**20):
            pass


def _write(archive: Path, folder: Path, name: str, content: IO[bytes] | None) -> None:
    """Write one archive member. Links are refused, so a name without `..` cannot escape."""
    path = PurePosixPath(name.replace("\\", "/"))
    if content is None or path.is_absolute() or ".." in path.parts or PureWindowsPath(name).drive:
        raise InputError(
            f"{archive} holds '{name}', which is a link or lies outside its folder. "
            "It is not the published archive: get it from another place."
        )
    (folder / path).parent.mkdir(parents=True, exist_ok=True)
    with (folder / path).open("wb") as file:
        shutil.copyfileobj(content, file)
