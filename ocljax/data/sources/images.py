"""A user's own images: a manifest of paths, or a folder for each class."""

from dataclasses import replace
from pathlib import Path

from ocljax.data.dataset import Dataset
from ocljax.data.encode.roles import ImageRoles, Roles
from ocljax.data.images.folders import folder_frame
from ocljax.data.images.survey import Decoding
from ocljax.data.read.reading import is_table_file
from ocljax.data.request import Request
from ocljax.data.sources.flat_settings import flat_settings
from ocljax.data.sources.table import from_frame
from ocljax.data.split.arranging import Cutting


@flat_settings
def images(
    request: Request, /, *, path: str, named: ImageRoles, cutting: Cutting, decoding: Decoding
) -> Dataset:
    """Your own images: a manifest with a column of paths, or a folder for each class."""
    column, folder = named.image or "image", Path(path).expanduser()
    roles = replace(Roles(**vars(named)), image=column)
    if not folder.is_dir() or (named.image and any(map(is_table_file, folder.iterdir()))):
        return from_frame(request, roles.read(path), roles, cutting, decoding)
    frame = folder_frame(folder, column, roles.target)
    # Folders name classes, even where their names are numbers.
    roles = replace(roles, task=roles.task or "classification")
    if roles.time is None and cutting.group is None and cutting.shuffle is None:
        cutting = replace(cutting, shuffle=True)
        frame = frame.noting(
            "Folders give the images no order, so they are shuffled and the stream has no shift. "
            "Set data.time to name or modified, or list them in a manifest with a time column."
        )
    return from_frame(request, frame, roles, cutting, decoding)
