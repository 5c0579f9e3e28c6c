"""The location of the on-disk caches."""

import os
from pathlib import Path

import platformdirs


def cache_folder(kind: str) -> Path:
    """Where one kind of cached file goes. `OCLJAX_CACHE_DIR` moves all of them."""
    root = os.environ.get("OCLJAX_CACHE_DIR") or platformdirs.user_cache_dir("ocljax")
    return Path(root).expanduser() / kind
