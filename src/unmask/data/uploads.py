"""The types of image file in which rows are uploaded, and saved as evidence."""

import io
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from unmask.data.images import Bounds, channel_axis, decodes_to, levels, png
from unmask.data.npz import Array

ImageType = Literal["png", "jpeg"]


def jpeg(row: Array, bounds: Bounds) -> bytes:
    """The closest that a baseline JPEG file comes: about one value in eleven is off by one level.

    It keeps red, green and blue as they are. The usual conversion to YCbCr would put values off by up to four levels.
    """
    pixels, axis = levels(row, bounds), channel_axis(row.shape)
    pixels = pixels if axis is None else np.moveaxis(pixels, axis, 2)
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    image.save(file := io.BytesIO(), "JPEG", quality=100, subsampling=0, keep_rgb=True)
    return file.getvalue()


def jpeg_error(row: Array, bounds: Bounds) -> Array:
    """By how many levels each value of a row is off, once its JPEG file is decoded."""
    pixels = _decoded(jpeg(row, bounds))
    pixels = np.moveaxis(pixels, 2, 0) if pixels.ndim == 3 and channel_axis(row.shape) == 0 else pixels
    return np.asarray(pixels.reshape(row.shape).astype(np.float64) - levels(row, bounds))


def _is_jpeg_of(contents: bytes, row: Array, bounds: Bounds) -> bool:
    try:
        return np.array_equal(_decoded(contents), _decoded(jpeg(row, bounds)))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return False


def _decoded(contents: bytes) -> Array:
    with Image.open(io.BytesIO(contents), formats=["JPEG"]) as image:
        return np.asarray(image)


class FileType(NamedTuple):
    suffix: str
    media_type: str
    written: Callable[[Array, Bounds], bytes]
    holds: Callable[[bytes, Array, Bounds], bool]  # whether a file decodes as the one written for a row does


FILE_TYPES: dict[ImageType, FileType] = {
    "png": FileType(".png", "image/png", png, decodes_to),
    "jpeg": FileType(".jpg", "image/jpeg", jpeg, _is_jpeg_of),
}
