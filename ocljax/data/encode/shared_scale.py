"""One shared scale for a table of pixels, since standardising blows up rarely lit columns."""

import numpy as np

from ocljax.data.encode.encoder import Encoder
from ocljax.data.encode.features import Features, Number
from ocljax.data.read.frame import Frame
from ocljax.data.read.numbers import scan_numbers

_FEWEST_PIXELS = 64


def shared_scale(encoder: Encoder, frame: Frame, only_if_pixels: bool) -> Encoder | None:
    """Return an encoder that divides all numbers by the largest absolute value in `frame`.

    Return None if there is no nonzero number, or `only_if_pixels` and they do not look like pixels.
    """
    if not isinstance(features := encoder.inputs, Features):
        return None
    numbers = [column for column in features.columns if isinstance(column, Number)]
    values = (scan_numbers(frame, column.name, encoder.conventions).values for column in numbers)
    sizes = [np.fmax.reduce(abs(column), initial=0) for column in values]
    top = float(max(sizes, default=0))
    are_pixels = len(numbers) >= _FEWEST_PIXELS and np.median(sizes) >= top / 2
    if not top or (only_if_pixels and not are_pixels):
        return None
    plain = {"mean": 0.0, "scale": top, "reach": None}
    plain |= dict.fromkeys(("was_constant", "codes", "is_unsigned"))
    columns = (c.but(**plain) if isinstance(c, Number) else c for c in features.columns)
    return encoder.but(inputs=features.but(columns=tuple(columns)))
