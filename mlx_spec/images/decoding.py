"""Turns an image's file into the pixels that a viewer would show: upright, in 8-bit RGB, and on white.

The command reads its attachments with this module, so Pillow is imported only when there is an image.
"""

import io
import re
import threading
import warnings
from functools import cache
from typing import TYPE_CHECKING

from mlx_spec.errors import ImageError, first_line

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 80 * 10**6
MAX_FILE_BYTES = 64 * 10**6
# Pillow knows many more formats, and starts another program for some.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "HEIF", "AVIF", "TIFF", "BMP")
# The files of those formats begin with one of these, and no text does.
SIGNATURES = re.compile(
    rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|GIF8[79]a.{0,6}[\0-\x08]|....ftyp(he[iv]|m[is]f|avi)|II\*\0|MM\0\*|BM....\0\0",
    re.DOTALL,
)
SIGNATURE_BYTES = 16
WHITE_IN_16_BITS = 2**16 - 1

_warnings_lock = threading.Lock()  # Python's filters of warnings are global.


def is_image_file(start: bytes) -> bool:
    """Return whether a file is an image, given at least its first `SIGNATURE_BYTES`. Its name does not matter."""
    return SIGNATURES.match(start) is not None


def check_file_size(size: int, name: str) -> None:
    if size > MAX_FILE_BYTES:
        raise ImageError(f"{name} is over the limit of {MAX_FILE_BYTES // 10**6} MB. Give a smaller copy of it.")


def open_image(data: bytes, name: str) -> "Image":
    """Return an image whose header has been read, and whose pixels have not. `name` stands for it in an error."""
    from PIL import Image

    _register_heif()
    try:
        with _warnings_lock, warnings.catch_warnings(action="ignore"):  # Pillow's own limit is above ours.
            return Image.open(io.BytesIO(data), formats=FORMATS)
    except Image.DecompressionBombError:
        raise _too_large_error(name) from None
    except Exception as error:  # Each decoder has its own kinds of errors.
        if is_image_file(data):
            raise _damaged_error(name, "its header cannot be read") from error
        raise ImageError(f"{name} is not a JPEG, PNG, WebP, GIF, HEIC, AVIF, TIFF or BMP image. Convert it.") from error


def shown_pixels(image: "Image", name: str) -> "Image":
    """Return a new image with what `image` shows. Of an animation, that is the present frame."""
    from PIL import Image, ImageOps

    if image.width * image.height > MAX_PIXELS:
        raise _too_large_error(name)
    if not image.width or not image.height:
        raise ImageError(f"{name} has no pixels. Give another image.")
    try:
        image = _in_8_bits(ImageOps.exif_transpose(image))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = _in_rgb(image)
    except Exception as error:  # Each decoder has its own kinds of errors.
        raise _damaged_error(name, first_line(error)) from error
    image.info.clear()
    return image


def _in_8_bits(image: "Image") -> "Image":
    """Scale a gray image that has wider samples. Pillow would clip them, and turn nearly all of it white."""
    if not image.mode.startswith(("I", "F")):
        return image
    import numpy as np
    from PIL import Image

    samples = np.nan_to_num(np.asarray(image, np.float32))
    white = WHITE_IN_16_BITS
    if not image.mode.startswith("I;16"):  # These modes have no fixed range.
        white = next((limit for limit in (1, 255) if samples.max() <= limit), WHITE_IN_16_BITS)
    if "transparency" in image.info:
        samples[samples == image.info["transparency"]] = white
    return Image.fromarray(np.rint(np.clip(samples * (255 / white), 0, 255)).astype(np.uint8))


def _in_rgb(image: "Image") -> "Image":
    """Convert an image. The colors of a printer's inks depend much on the profile, so that is used if there is one."""
    if image.mode != "CMYK" or not image.info.get("icc_profile"):
        return image if image.mode == "RGB" else image.convert("RGB")
    from PIL import ImageCms

    try:
        profile = io.BytesIO(image.info["icc_profile"])
        return ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    except ImageCms.PyCMSError:  # Some programs leave an RGB profile in the file when they convert it.
        return image.convert("RGB")


@cache
def _register_heif() -> None:
    from pillow_heif import register_heif_opener

    register_heif_opener()


def _too_large_error(name: str) -> ImageError:
    return ImageError(f"{name} is over the limit of {MAX_PIXELS // 10**6} million pixels. Give a smaller copy of it.")


def _damaged_error(name: str, reason: str) -> ImageError:
    return ImageError(f"{name} is damaged or incomplete: {reason}. Give another copy of it.")
