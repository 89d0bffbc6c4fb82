"""Reads the image in a part of a message, and writes one as a part that JSON can hold."""

import base64
import hashlib
import io
import os
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from cachetools import LRUCache, cached

from mlx_spec.errors import ArgumentError, ImageError
from mlx_spec.images.decoding import MAX_FILE_BYTES, check_file_size, open_image, shown_pixels
from mlx_spec.user_input import user_path

if TYPE_CHECKING:
    from PIL.Image import Image

Part = Mapping[str, Any]

IMAGE_TYPES = ("image", "image_url", "input_image")
UNNAMED = "An image"
DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
OTHER_URL = re.compile(r"https?:/", re.IGNORECASE)  # A `Path` keeps only one of the two slashes.
URL_SAFE_DIGITS = str.maketrans("-_", "+/")
REMEMBERED_SIZES = 1024


@dataclass(frozen=True)
class InputImage:
    """An image that has been checked. It is decoded again when its pixels are needed.

    Attributes:
        source: Its file's content, or else its pixels.
        digest: The SHA-256 of all of that.
        size: Its width and height when it is upright.
    """

    source: "bytes | Image" = field(repr=False)
    digest: bytes
    size: tuple[int, int]

    def pixels(self) -> "Image":
        return _decoded(self.source, UNNAMED) if isinstance(self.source, bytes) else self.source

    def inline_part(self) -> dict[str, Any]:
        """Return the image as a part in OpenAI's format, which does not depend on any file."""
        data = self.source
        if not isinstance(data, bytes):
            file = io.BytesIO()
            data.save(file, "PNG", compress_level=1)
            data = file.getvalue()
            check_file_size(len(data), UNNAMED)
        media_type = open_image(data, UNNAMED).get_format_mimetype()  # type: ignore[attr-defined]
        return {
            "type": "image_url",
            "image_url": {"url": f"data:{media_type};base64,{base64.b64encode(data).decode()}"},
        }


def is_image_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in IMAGE_TYPES


def has_low_detail(part: Part) -> bool:
    """OpenAI's Chat Completions API has `detail` beside the URL, and its Responses API has it in the part itself."""
    url = part.get("image_url")
    return (url if isinstance(url, Mapping) and "detail" in url else part).get("detail") == "low"


def read_part(part: Part) -> InputImage:
    """Return the image of a part. Only one of the type "image" can name a file, and none is ever downloaded.

    Raises:
        ImageError: If the part's data is no image that can be used.
        ArgumentError: If its file cannot be read, or if it has no image at all.
    """
    if part["type"] != "image":
        url = part.get("image_url")
        return _read_data_url(url.get("url") if isinstance(url, Mapping) else url)
    given = next((part[key] for key in ("image", "path", "url") if part.get(key) is not None), None)
    if isinstance(given, str) and DATA_URL.match(given):
        return _read_data_url(given)
    if isinstance(given, str | os.PathLike):
        return read_image_file(given)
    if isinstance(given, bytes | bytearray | memoryview):
        return read_image(bytes(given))
    if not is_pillow_image(given):
        raise ArgumentError(
            'An image part needs a "path", or an "image" that is a Pillow image or the bytes of a file.'
        )
    pixels = shown_pixels(given, UNNAMED)  # type: ignore[arg-type]
    return InputImage(pixels, hashlib.sha256(repr(pixels.size).encode() + pixels.tobytes()).digest(), pixels.size)


def is_pillow_image(value: object) -> bool:
    from PIL.Image import Image

    return isinstance(value, Image)


def read_image_file(path: str | os.PathLike[str]) -> InputImage:
    if OTHER_URL.match(os.fspath(path)):
        raise _url_error()
    path = user_path(path)
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ArgumentError(f"Cannot read the image {str(path)[:1000]}: {error.strerror}. Check the path.") from error
    return read_image(data, str(path))


def read_image(data: bytes, name: str = UNNAMED) -> InputImage:
    """Return the image in a file's content. `name` stands for it in an error."""
    check_file_size(len(data), name)
    digest = hashlib.sha256(data).digest()
    return InputImage(data, digest, _checked_size(digest, data, name))


def _read_data_url(url: object) -> InputImage:
    header = DATA_URL.match(url) if isinstance(url, str) else None
    if header is None:
        raise _url_error()
    digits = header.string[header.end() :]
    check_file_size(len(digits) * 3 // 4 - 2, UNNAMED)
    try:
        data = base64.b64decode(digits.translate(URL_SAFE_DIGITS) + "==")  # Some clients leave out the padding.
    except ValueError:
        raise ImageError("An image's data is not valid Base64. Encode it again.") from None
    return read_image(data)


# Each turn of a conversation has all its images again.
@cached(LRUCache(REMEMBERED_SIZES), key=lambda digest, *_: digest, lock=threading.Lock())
def _checked_size(digest: bytes, data: bytes, name: str) -> tuple[int, int]:
    return _decoded(data, name).size


def _decoded(data: bytes, name: str) -> "Image":
    return shown_pixels(open_image(data, name), name)


def _url_error() -> ImageError:
    return ImageError("Images are not fetched from URLs. Send the image itself, as in data:image/png;base64,...")
