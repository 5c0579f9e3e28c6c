"""A folder of images, with a subfolder for each class, as a manifest."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from ocljax.core.errors import InputError
from ocljax.data.images.decoding import SUFFIXES
from ocljax.data.read.frame import Frame, Origin
from ocljax.data.read.reading import natural_order


def folder_frame(root: Path, image: str, label: str) -> Frame:
    """Columns `image` and `label`, and two that may serve as the time: `name` and `modified`.

    An image directly in `root` has no label.
    """
    entries = [entry for entry in root.iterdir() if not entry.name.startswith(".")]
    paths = [
        path for entry in entries for path in (entry.rglob("*") if entry.is_dir() else [entry])
    ]
    files = [path.relative_to(root) for path in paths if path.suffix.lower() in SUFFIXES]
    files = [file for file in files if not any(part[0] == "." for part in file.parts)]
    files = [file for file in files if file.parts[0] != "__MACOSX"]
    if not files:
        raise InputError(f"The folder {root} holds no images. Check data.path.")
    files.sort(key=lambda file: (natural_order(Path(file.name)), file))
    # A broken symlink gets its own time here, and is reported later with other unreadable files.
    stamps = [(root / f).stat() if (root / f).exists() else (root / f).lstat() for f in files]
    columns = {
        image: pa.array([file.as_posix() for file in files]),
        label: pa.array([file.parts[0] if len(file.parts) > 1 else "" for file in files]),
        "name": pa.array(np.arange(len(files))),
        "modified": pa.array([stamp.st_mtime_ns // 1000 for stamp in stamps], pa.timestamp("us")),
    }
    origin = Origin(root, "a folder of images", unit="image")
    return Frame(columns, (origin,), np.zeros(len(files), np.int32), np.arange(1, len(files) + 1))
