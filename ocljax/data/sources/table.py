"""A user's own table: numbers and categories, a column of text, or a column of image paths."""

from dataclasses import replace
from typing import Literal, TypeAlias

import numpy as np

from ocljax.core.host_rows import HostRows
from ocljax.core.mixed_rows import MixedRows
from ocljax.data.dataset import Dataset
from ocljax.data.encode.fitting import Labelled, labelled
from ocljax.data.encode.images import fit_images
from ocljax.data.encode.roles import Roles
from ocljax.data.encode.shared_scale import shared_scale
from ocljax.data.images.survey import Decoding, survey
from ocljax.data.read.frame import Frame
from ocljax.data.request import Request
from ocljax.data.selection import Selection
from ocljax.data.sources.flat_settings import flat_settings
from ocljax.data.split.arranging import Cutting, arrange
from ocljax.storage.cache import fingerprint_of

Scale: TypeAlias = Literal["each", "shared"] | None
_PIXELS = (
    "The columns look like pixels, so all are divided by their greatest value. With "
    "data.scale=each, each is standardised instead."
)


@flat_settings
def table(
    request: Request,
    /,
    *,
    path: str,
    roles: Roles,
    cutting: Cutting,
    decoding: Decoding,
    scale: Scale = None,
) -> Dataset:
    """Your own CSV, Parquet, Excel or other table: one file, a glob or a folder."""
    return from_frame(request, roles.read(path), roles, cutting, decoding, scale)


def from_frame(
    request: Request,
    frame: Frame,
    roles: Roles,
    cutting: Cutting,
    decoding: Decoding,
    scale: Scale = None,
) -> Dataset:
    rows = labelled(frame, roles, apart=list(filter(None, (cutting.group, request.delays))))
    if roles.image is not None:
        return _of_images(request, rows, roles.image, cutting, decoding)
    arranged = arrange(request, rows, cutting)
    encoder, notes = arranged.rows.fit(arranged.fitting_rows, tabular=request.tabular)
    if scale == "shared" or (scale is None and arranged.cut.is_unordered):
        fitting = arranged.rows.frame.take(arranged.fitting_rows)
        if shared := shared_scale(encoder, fitting, only_if_pixels=scale is None):
            # Notes on single columns do not apply to pixels, so drop them.
            encoder, notes = shared, notes if scale else [*arranged.rows.notes, _PIXELS]
    how = arranged.rows.encoding(arranged.fitting_rows)
    x, encoder = encoder.x(arranged.rows.frame, request.tokenizer, how)
    content = fingerprint_of(*_arrays(x))
    notes += how.all_notes()
    dataset = arranged.dataset(x, encoder.inputs.kind, content, notes, task=rows.target.task)
    return replace(dataset, encoder=encoder, wild_values=tuple(how.wild_values[:3]))


def _of_images(
    request: Request, rows: Labelled, column: str, cutting: Cutting, decoding: Decoding
) -> Dataset:
    images = fit_images(rows.frame, column, decoding.size, request.framing)
    found = survey(images.encode(rows.frame), decoding)
    kept = np.flatnonzero(found.readable)
    arranged = arrange(request, rows.take(kept), cutting)
    ids = kept[arranged.order]
    encoder, notes = arranged.rows.fit_beside(images, arranged.fitting_rows)
    how = arranged.rows.encoding(arranged.fitting_rows)
    x, encoder = encoder.mixed(Selection(found.rows, ids), arranged.rows.frame, how)
    columns = _arrays(x.columns) if isinstance(x, MixedRows) else ()
    dataset = arranged.dataset(
        x,
        "image",
        fingerprint_of(found.fingerprint, ids, *columns),
        notes + found.notes + how.all_notes(),
        task=rows.target.task,
        size=[images.pixels.height, images.pixels.width],
    )
    return replace(
        dataset, content=found.content, encoder=encoder, wild_values=tuple(how.wild_values[:3])
    )


def _arrays(x: HostRows) -> tuple[np.ndarray, ...]:
    """Return the arrays that determine `x`, for fingerprinting."""
    if isinstance(x, MixedRows):
        return *_arrays(x.rows), *_arrays(x.columns)
    return x.arrays if hasattr(x, "arrays") else (np.asarray(x),)
