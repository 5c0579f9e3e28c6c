"""Getting a benchmark into its folder. The folder appears whole or not at all."""

import contextlib
import hashlib
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath, PurePosixPath
from typing import TypeVar

from ocljax.core.errors import InputError, unknown
from ocljax.data.benchmarks.archives import unpack
from ocljax.data.benchmarks.catalogue import RELEASES, Release, default_root
from ocljax.data.benchmarks.download import DownloadError, OnBytes, download
from ocljax.storage.locks import held

P = TypeVar("P", bound=PurePath)

_SIZE_TOLERANCE = 0.01


def fetch(
    name: str,
    root: Path | None = None,
    *,
    url: str | None = None,
    archive: Path | None = None,
    on_bytes: OnBytes = lambda done, total: None,
) -> Path:
    """Download and unpack a benchmark under `root`, unless it is there, and return its folder.

    Args:
        url: Another address for the same archive. For CLOC, another Hugging Face endpoint.
        archive: A local copy of the archive. For CLOC, the folder of its lists and zip files.
    """
    if name not in RELEASES:
        raise unknown("benchmark", name, RELEASES)
    release = RELEASES[name]
    folder = (root or default_root()).expanduser() / release.folder
    if archive is not None and not archive.exists():
        raise InputError(f"There is no {archive}. Check --archive.")
    with _locked(folder):
        if (folder / release.index).exists() and (folder / (release.marker or "")).exists():
            return folder
        if folder.exists() and any(folder.iterdir()):
            raise InputError(
                f"{folder} exists, but is not a complete copy. Remove it, or choose another --root."
            )
        downloaded = folder.with_name(f"{folder.name}.download")
        if name == "cloc":
            _install_cloc(archive or _snapshot(release, downloaded, url), release, folder)
            shutil.rmtree(downloaded, ignore_errors=True)
        elif archive is not None:
            _install(archive, release, folder)
        else:
            if not downloaded.exists():
                download(url or release.url, downloaded, on_bytes)
            try:
                _install(downloaded, release, folder)
            except InputError as error:
                # A wrong download must not stand in the way of the next attempt.
                downloaded.unlink()
                raise DownloadError(f"The download was discarded. {error}") from None
            downloaded.unlink()
    return folder


def _locked(folder: Path) -> contextlib.AbstractContextManager[None]:
    folder.parent.mkdir(parents=True, exist_ok=True)
    busy = f"Another process is fetching {folder}. Wait for it."
    return held(folder.with_name(f".{folder.name}.lock"), busy)


@contextlib.contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    staging = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir()
    try:
        yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _install(archive: Path, release: Release, folder: Path) -> None:
    _verify(archive, release)
    with _staged(folder) as staging:
        unpack(archive, staging)
        # A copy that was packed again may have the folder itself at its top.
        indexes = [*staging.glob(release.index), *staging.glob(f"*/{release.index}")]
        if not indexes:
            raise InputError(
                f"{archive} holds no {release.index}. Check that it is this benchmark."
            )
        if release.marker:
            (indexes[0].parent / release.marker).touch()
        indexes[0].parent.replace(folder)


def _verify(archive: Path, release: Release) -> None:
    size = archive.stat().st_size
    if abs(size - release.size) > (0 if release.sha256 else _SIZE_TOLERANCE * release.size):
        raise InputError(
            f"{archive} has {size:,} bytes, and the published archive has {release.size:,}. "
            "Download it again, or unpack it yourself and set data.path."
        )
    if release.sha256:
        with archive.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != release.sha256:
                raise InputError(f"{archive} has the wrong SHA-256 checksum. Download it again.")


def _snapshot(release: Release, folder: Path, endpoint: str | None) -> Path:
    """Download CLOC with Hugging Face's client, which resumes, shows progress and checks sizes."""
    from huggingface_hub import HfApi

    repository = release.url.partition("/datasets/")[2]
    # The user's token is for the hub, and not for whichever mirror is named.
    hub = HfApi(endpoint=endpoint, token=False if endpoint else None)
    try:
        names = hub.list_repo_files(repository, repo_type="dataset")
        if laid_out := _cloc_files(map(PurePosixPath, names), release):
            wanted = [f"{files[0].parent}/*" for files in laid_out]
            hub.snapshot_download(
                repository, repo_type="dataset", local_dir=folder, allow_patterns=wanted
            )
    except Exception as error:  # The client passes on the errors of its HTTP library.
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise DownloadError(
            f"Cannot download {repository}: {reason} Run the same command again to go on, or get "
            "its files another way and pass their folder with --archive."
        ) from None
    if not laid_out:
        raise DownloadError(
            f"{repository} does not hold {release.index} and data/*.zip, so nothing was "
            f"downloaded. Its {len(names):,} files begin: {', '.join(names[:8])}. Get them another "
            "way, lay them out so, and pass their folder with --archive."
        )
    return folder


def _cloc_files(files: Iterable[P], release: Release) -> tuple[list[P], list[P]] | None:
    """The index and the photos' archives, if the files are laid out as expected."""
    paths = sorted(files)
    lists = [path for path in paths if path.match(release.index)][:1]
    data = lists[0].parents[1] / "data" if lists else None
    zips = [path for path in paths if path.parent == data and path.suffix == ".zip"]
    return (lists, zips) if zips else None


def _install_cloc(source: Path, release: Release, folder: Path) -> None:
    found = [*source.glob(f"**/{release.index}"), *source.glob("**/data/*.zip")]
    if not (laid_out := _cloc_files(found, release)):
        raise InputError(f"{source} must hold {release.index} and data/*.zip. Get all the files.")
    lists, zips = laid_out
    with _staged(folder) as staging:
        shutil.copytree(lists[0].parent, staging / "order_files")
        for packed in zips:
            target = staging / "data" / packed.stem
            unpack(packed, target)
            # The lists expect data/X/..., whether or not X.zip has a folder X at its top.
            if [entry.name for entry in target.glob("*")] == [packed.stem]:
                outer = target.rename(staging / "outer")
                (outer / packed.stem).rename(target)
                outer.rmdir()
        staging.replace(folder)
