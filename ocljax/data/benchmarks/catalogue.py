"""Where each benchmark is published, and where its folder is on this machine."""

from dataclasses import dataclass
from pathlib import Path

from ocljax.core.cache_folder import cache_folder
from ocljax.core.errors import InputError


@dataclass(frozen=True)
class Release:
    """One published copy of a benchmark.

    Attributes:
        index: The metadata file whose presence identifies the benchmark's folder.
        marker: The file that says that unpacking finished.
        size: The archive's bytes. Without a checksum it is only approximate: WILDS's server packs
            the archive for each request.
    """

    folder: str
    index: str
    url: str
    size: int = 0
    sha256: str | None = None
    marker: str | None = None


def _wilds(name: str, version: str, index: str, bundle: str, size: int) -> Release:
    url = f"https://worksheets.codalab.org/rest/bundles/{bundle}/contents/blob/"
    return Release(f"{name}_v{version}", index, url, size, marker=f"RELEASE_v{version}.txt")


RELEASES = {
    "civilcomments": _wilds(
        "civilcomments",
        "1.0",
        "all_data_with_identities.csv",
        "0x8cd3de0634154aeaad2ee6eb96723c6e",
        90_644_480,
    ),
    "civilcomments-jigsaw": Release(
        "civil_comments_v1.2",
        "civil_comments.csv",
        "https://storage.googleapis.com/jigsaw-unintended-bias-in-toxicity-classification/civil_comments_v1.2.zip",
        448_174_578,
        "89a60573acbbfaf189b2c77278115eefcbc1654dbd8235dd8fbecc1b83f1585c",
    ),
    "amazon": _wilds(
        "amazon", "2.1", "reviews.csv", "0xe3ed909786d34ee79d430d065582aa29", 1_989_805_589
    ),
    "fmow": _wilds(
        "fmow", "1.1", "rgb_metadata.csv", "0xaec91eb7c9d548ebb15e1b5e60f966ab", 53_893_324_800
    ),
    "poverty": _wilds(
        "poverty", "1.1", "dhs_metadata.csv", "0xfc0aa86ad9af4eb08c42dfc40eacf094", 13_091_823_616
    ),
    "cloc": Release(
        "CLOC", "order_files/train_labels.hdf5", "https://huggingface.co/datasets/hammh0a/CLOC"
    ),
}


def default_root() -> Path:
    return cache_folder("datasets")


def locate(path: str | None, *names: str) -> tuple[Path, list[str]]:
    """Find the first of the named releases in or just below `path`. Return its index and notes."""
    root = default_root() if path is None else Path(path).expanduser()
    for release in (RELEASES[name] for name in names):
        for folder in (root, root / release.folder):
            if (folder / release.index).is_file():
                if release.marker is None or (folder / release.marker).exists():
                    return folder / release.index, []
                return folder / release.index, [
                    f"{folder} has no {release.marker}, so it may be incomplete or another version."
                ]
    if root.is_file():
        raise InputError(
            f"{root} is a file, and data.path must be a folder. If it is the archive, unpack it "
            f"with `ocljax data fetch {names[0]} --archive {root}`."
        )
    raise InputError(
        f"There is no {RELEASES[names[0]].index} in {root}. Set data.path to the folder that holds "
        f"it, or download it with `ocljax data fetch {names[0]}`."
    )
