"""An image as people have it gives the pixels of the clean one, and one that cannot be used is refused by its cause."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile

from mlx_spec.errors import ArgumentError, ImageError
from mlx_spec.images import decoding
from mlx_spec.images.decoding import is_image_file
from mlx_spec.images.parts import read_part
from tests.support.images import data_url, encoded

ROWS, COLUMNS = np.mgrid[:48, :64]
PIXELS = np.stack([4 * COLUMNS, 5 * ROWS, 255 - 2 * (ROWS + COLUMNS)], axis=-1).astype(np.uint8)
CLEAN = Image.fromarray(PIXELS)
GRAY = PIXELS[..., 0]
ORIENTATION = 0x0112
# How a camera stores the picture, for each value of that tag.
STORED = {
    1: PIXELS,
    2: PIXELS[:, ::-1],
    3: PIXELS[::-1, ::-1],
    4: PIXELS[::-1],
    5: PIXELS.swapaxes(0, 1),
    6: np.rot90(PIXELS),
    7: PIXELS[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(PIXELS, -1),
}
pillow_heif.register_heif_opener()


def assert_shows(image, expected=PIXELS, mean_error=0):
    read = read_part({"type": "image", "image": image})
    for each in (read, read_part(read.inline_part())):
        assert each.pixels().mode == "RGB"
        assert each.size == each.pixels().size == expected.shape[1::-1]
        assert np.abs(np.asarray(each.pixels(), int) - expected.reshape(*expected.shape[:2], -1)).mean() <= mean_error


@pytest.mark.parametrize(
    ("file_format", "mean_error"),
    [("PNG", 0), ("BMP", 0), ("TIFF", 0), ("JPEG", 3), ("WEBP", 3), ("GIF", 5), ("HEIF", 3), ("AVIF", 3)],
)
def test_each_format_is_known_by_its_content(file_format, mean_error, tmp_path):
    data = encoded(CLEAN, file_format)
    assert is_image_file(data[: decoding.SIGNATURE_BYTES])
    (tmp_path / "photo.jpg").write_bytes(data)
    assert_shows(tmp_path / "photo.jpg", mean_error=mean_error)


@pytest.mark.parametrize("text", ["BMW makes cars.", "GIF89a is a format.", "RIFF is a container", "II* is two"])
def test_no_text_is_taken_for_an_image(text):
    assert not is_image_file(text.encode())


@pytest.mark.parametrize(
    ("file_format", "mean_error"), [("PNG", 0), ("TIFF", 0), ("JPEG", 3), ("WEBP", 3), ("HEIF", 3)]
)
def test_an_image_is_turned_upright_once(file_format, mean_error):
    for orientation, stored in STORED.items():
        exif = Image.Exif()
        exif[ORIENTATION] = orientation
        data = encoded(Image.fromarray(stored), file_format, exif=exif.tobytes())
        assert_shows(data, mean_error=mean_error)
        assert_shows(Image.open(io.BytesIO(data)), mean_error=mean_error)


def test_transparency_of_every_kind_is_white():
    is_hidden = COLUMNS == 3
    alpha = np.where(is_hidden, 0, 255).astype(np.uint8)
    gray = np.where(is_hidden, 255, GRAY)
    color = np.where(is_hidden[..., None], 255, PIXELS)
    assert_shows(encoded(Image.fromarray(np.dstack([PIXELS, alpha]))), color)
    assert_shows(encoded(Image.fromarray(np.dstack([PIXELS, alpha])), "WEBP", lossless=True), color)
    assert_shows(encoded(Image.fromarray(np.dstack([GRAY, alpha]))), gray)
    assert_shows(encoded(Image.fromarray(GRAY), transparency=12), gray)
    assert_shows(encoded(Image.fromarray(GRAY.astype(np.uint16) * 257), transparency=12 * 257), gray)
    for file_format in ("PNG", "GIF"):
        assert_shows(encoded(Image.fromarray(GRAY).convert("P"), file_format, transparency=12), gray)
    assert_shows(Image.new("RGBA", (2, 2), (0, 0, 0, 51)), np.full((2, 2), 204))


def test_wide_samples_are_scaled_and_not_clipped():
    wide = GRAY.astype(np.uint16) * 257
    assert_shows(encoded(Image.fromarray(wide)), GRAY)
    for samples in (wide, wide.astype(">u2"), wide.astype(np.int32), GRAY.astype(np.int32), GRAY / np.float32(255)):
        assert_shows(encoded(Image.fromarray(samples), "TIFF"), GRAY)


def test_cmyk_has_its_colors_also_with_a_profile_that_does_not_fit():
    assert_shows(encoded(CLEAN.convert("CMYK"), "JPEG", quality=95), mean_error=2)
    assert_shows(encoded(CLEAN.convert("CMYK"), "JPEG", quality=95, icc_profile=b"no profile"), mean_error=2)


def test_an_animation_gives_its_first_frame():
    frames = {"save_all": True, "append_images": [Image.new("L", CLEAN.size)]}
    assert_shows(encoded(Image.fromarray(GRAY), "GIF", **frames), GRAY)


def test_a_pillow_image_may_change_after_it_was_given():
    image = CLEAN.copy()
    read = read_part({"type": "image", "image": image})
    image.paste("black", (0, 0, 9, 9))
    assert read.pixels().tobytes() == CLEAN.tobytes()


def test_inline_data_as_clients_write_it():
    url = data_url(encoded(CLEAN))
    head, digits = url.split(",")
    wrapped = "\n".join(digits[start : start + 76] for start in range(0, len(digits), 76))
    for text in (digits, wrapped, digits.rstrip("="), digits.replace("+", "-").replace("/", "_")):
        for value in (f"{head},{text}", {"url": f"{head},{text}", "detail": "high"}):
            assert read_part({"type": "image_url", "image_url": value}).pixels().tobytes() == CLEAN.tobytes()


def png_header(width, height):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT" + zlib.compress(bytes(99)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "side", [8945, 10_000, 60_000]
)  # Pillow passes the first, warns of the second, and then raises.
def test_too_many_pixels_are_refused_before_any_is_decoded(side, monkeypatch):
    loaded = []
    monkeypatch.setattr(ImageFile.ImageFile, "load", loaded.append)
    with pytest.raises(ImageError, match="over the limit of 80 million pixels"):
        read_part({"type": "image", "image": png_header(side, side)})
    assert loaded == []


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ({"image": encoded(CLEAN)[:-60]}, "damaged or incomplete"),
        ({"image": encoded(CLEAN, "JPEG")[:40]}, "damaged or incomplete"),
        ({"image": encoded(CLEAN, "EPS")}, "not a JPEG, PNG"),
        ({"image": b""}, "not a JPEG, PNG"),
        ({"image": Image.new("RGB", (0, 3))}, "has no pixels"),
        ({"image": "data:image/png;base64,é"}, "not valid Base64"),
        ({"image": PIXELS}, 'needs a "path"'),
        ({}, 'needs a "path"'),
        ({"path": "missing.png"}, r"Cannot read the image missing\.png: No such file"),
        ({"path": "/dev/zero"}, "over the limit of 64 MB"),
        ({"url": "https://example.invalid/a.png"}, "not fetched from URLs"),
        ({"type": "image_url", "image_url": {"url": __file__}}, "not fetched from URLs"),
    ],
)
def test_a_bad_image_is_refused_by_its_cause(part, cause):
    with pytest.raises(ArgumentError, match=cause):
        read_part({"type": "image", **part})


@given(st.sampled_from(["PNG", "JPEG", "GIF", "WEBP", "BMP"]), st.integers(0, 150), st.binary(min_size=1, max_size=2))
def test_a_damaged_file_gives_pixels_or_our_error(file_format, start, noise):
    data = encoded(CLEAN, file_format)
    try:
        image = read_part({"type": "image", "image": data[:start] + noise + data[start + len(noise) :]})
    except ImageError as error:
        assert str(error).startswith("An image is") or "no pixels" in str(error)
    else:
        assert image.pixels().mode == "RGB"
