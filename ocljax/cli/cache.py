"""`ocljax cache`."""

import contextlib
from typing import Annotated

import typer

from ocljax.cli import options
from ocljax.cli.terminal import show, show_json

_KINDS = {
    "programs": "traced and compiled programs",
    "initial": "large initial models",
    "features": "frozen backbones' features",
    "models": "pretrained models' settings and tokenizers",
    "tokens": "tokenised texts",
    "images": "decoded images",
    "image-checks": "which images could be read, and their digests",
    "image-damage": "which images failed in training",
    "image-lists": "which images exist",
    "paused": "large runs that wait in a search",
}


def cache(
    clear: Annotated[
        bool, typer.Option("--clear", help="Delete it. Downloaded data sets are kept.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Show the cache of files that can be made again, or clear it."""
    from ocljax.core.cache_folder import cache_folder
    from ocljax.report.text import add_row, plain_table
    from ocljax.storage.files import remove_tree
    from ocljax.storage.program_cache import size_limit

    def size(kind: str) -> int:
        total = 0
        for file in cache_folder(kind).rglob("*"):
            with contextlib.suppress(FileNotFoundError):  # Another job may be at work.
                total += file.stat().st_size * file.is_file()
        return total

    limit, before = size_limit(), sum(map(size, _KINDS))
    for kind in _KINDS if clear else ():
        remove_tree(cache_folder(kind))
    kinds = _KINDS | {"datasets": "downloaded benchmarks, which --clear keeps"}
    sizes, folder = {kind: size(kind) for kind in kinds}, str(cache_folder(""))
    if as_json:
        return show_json({"format": 1, "folder": folder, "bytes": sizes, "program_limit": limit})
    table = plain_table("kind", "", "MB", numbers_from=2)
    for kind in filter(sizes.get, kinds):
        add_row(table, kind, kinds[kind], f"{sizes[kind] / 1e6:,.1f}")
    if clear:
        show(f"Cleared {(before - sum(sizes[kind] for kind in _KINDS)) / 1e6:,.1f} MB.")
    show(f"The cache is in {folder}.", table if table.rows else "It is empty.")
    show(f"Programs may take {limit / 1e9:g} GB, which OCLJAX_CACHE_GB changes.")
