"""One image, or one array of bands, as pixels of a fixed shape."""

import io
import threading
import zipfile
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps

from ocljax.data import limits
from ocljax.data.read.conventions import Added, Record
from ocljax.data.request import Framing

# Not EPS, which Pillow would hand to a PostScript interpreter.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF")
_ARRAYS = (".npy", ".npz")
SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"}
SUFFIXES |= {".jp2", ".avif", *_ARRAYS}
# NumPy reads a header with Python's parser, which in 3.11 can fail if two threads use it at once.
_parsing = threading.Lock()


class UnreadableError(Exception):
    """An image cannot be read. The message completes the sentence "the file ..."."""


class Pixels(Record):
    """The shape of every row: uint8 RGB, or float32 if there is a number of `bands`."""

    height: int
    width: int
    bands: int | None = None
    framing: Added[Framing] = None

    @classmethod
    def of_size(cls, size: int | list[int], bands: int | None = None) -> "Pixels":
        height, width = (size, size) if isinstance(size, int) else size
        return cls(height=height, width=width, bands=bands)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.bands or 3

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32 if self.bands else np.uint8)

    def decode(self, path: Path, content: IO[bytes] | None = None) -> np.ndarray:
        return self.fitted(load(path, content, None if self.framing else (self.width, self.height)))

    def fitted(self, picture: Image.Image | np.ndarray) -> np.ndarray:
        """Scale a picture to cover the frame, and keep its centre."""
        bands = picture.shape[-1] if isinstance(picture, np.ndarray) else None
        if bands != self.bands:
            raise UnreadableError(f"is {_kind(bands)}, unlike the first one: {_kind(self.bands)}")
        if isinstance(picture, Image.Image):
            return self._framed(picture, self.framing) if self.framing else self._cover(picture)
        if picture.shape == self.shape:
            return picture
        planes = np.moveaxis(picture, -1, 0)
        return np.stack([self._cover(Image.fromarray(plane)) for plane in planes], axis=-1)

    def _framed(self, image: Image.Image, framing: Framing) -> np.ndarray:
        """Resize and centre-crop `image`, rounding sizes as `transformers` does."""
        frame = self.width, self.height
        width, height = (round(framing.zoom * side) for side in frame)
        if not framing.stretches:
            short = round(framing.zoom * max(frame))
            width, height = (short * side // min(image.size) for side in image.size)
        if width * height > limits.IMAGE_PIXELS:
            raise UnreadableError("is too long and thin to be scaled")
        left, top = (width - self.width) // 2, (height - self.height) // 2
        image = image.resize((width, height), Image.Resampling(framing.resample))
        return np.asarray(image.crop((left, top, left + self.width, top + self.height)))

    def _cover(self, image: Image.Image) -> np.ndarray:
        if image.size != (self.width, self.height):
            image = ImageOps.fit(image, (self.width, self.height), Image.Resampling.BILINEAR)
        return np.asarray(image)


def _kind(bands: int | None) -> str:
    return f"an array of {bands} bands" if bands else "an RGB image"


def pixels_like(
    picture: Image.Image | np.ndarray, size: int | list[int] | None, framing: Framing | None = None
) -> Pixels:
    """Choose the decoded shape of all images, from one example.

    Without a `size` or a `framing`, it is the picture's own, or 224 × 224 if a side is longer.
    """
    if framing and isinstance(picture, Image.Image):
        return Pixels.of_size(size or list(framing.size)).but(framing=framing)
    if isinstance(picture, Image.Image):
        (width, height), bands = picture.size, None
    else:
        height, width, bands = picture.shape
    return Pixels.of_size(size or (224 if max(height, width) > 224 else [height, width]), bands)


def load(
    path: Path, content: IO[bytes] | None = None, at_least: tuple[int, int] | None = None
) -> Image.Image | np.ndarray:
    """Load an upright RGB image, or a float32 array with its bands on the last axis."""
    try:
        if path.suffix.lower() in _ARRAYS:
            return from_array(_load_array(content or path))
        Image.init()
        formats = [name for name in _FORMATS if name in Image.OPEN]
        with Image.open(content or path, formats=formats) as image:
            if image.width * image.height > limits.IMAGE_PIXELS:
                raise Image.DecompressionBombError
            if at_least:
                # A JPEG can be decoded at a fraction of its size, which is much faster.
                image.draft("RGB", (max(at_least),) * 2)
            return as_rgb(ImageOps.exif_transpose(image))
    except (UnreadableError, SystemError):
        raise
    except FileNotFoundError:
        raise UnreadableError("is missing") from None
    except Image.DecompressionBombError:
        raise UnreadableError(f"is over the limit of {limits.IMAGE_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise UnreadableError("is not an image") from None
    except Exception as error:  # Decoders fail on damaged files in many ways.
        raise UnreadableError(f"cannot be decoded ({error})") from None


def as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit grey at 255, leaving it almost all white.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "F":
        raise UnreadableError("holds floating-point pixels, which are read only from .npy files")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def from_array(array: np.ndarray) -> Image.Image | np.ndarray:
    """Convert an array to an RGB image if it has 1 or 3 uint8 bands, else to float32 bands.

    The band axis is the shorter of the first and last axes, and is moved last.
    """
    if array.ndim not in (2, 3) or array.dtype.kind not in "biuf" or not array.size:
        raise UnreadableError(f"holds {array.dtype} of shape {array.shape}, which is no image")
    if array.ndim == 2:
        array = array[..., None]
    elif array.shape[0] < array.shape[-1]:
        array = np.moveaxis(array, 0, -1)
    if array.dtype == np.uint8 and array.shape[-1] in (1, 3):
        return Image.fromarray(np.broadcast_to(array, (*array.shape[:2], 3)))
    array = array.astype(np.float32)
    if not np.isfinite(array).all():
        raise UnreadableError("holds NaN or infinite values")
    return array


def _load_array(source: Path | IO[bytes]) -> np.ndarray:
    content = source.read_bytes() if isinstance(source, Path) else source.read()
    if content.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            names = archive.namelist()
            if "x.npy" not in names and len(names) != 1:
                raise UnreadableError("holds several arrays, and none is named x")
            content = archive.read("x.npy" if "x.npy" in names else names[0])
    with _parsing:
        return np.load(io.BytesIO(content), allow_pickle=False)
