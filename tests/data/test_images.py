import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from data.layouts import SAMPLES, encode
from t2i_dist.data.images import BadImage, conform, open_image

NOISE = np.random.default_rng(0).integers(0, 256, (8, 8, 3), dtype=np.uint8)


@pytest.mark.parametrize("channels", [1, 3])
def test_arrays_bytes_and_files_of_the_right_size_are_unchanged(tmp_path, channels):
    sample = SAMPLES[0]
    (tmp_path / "x.png").write_bytes(sample.png)
    for image in (sample.pixels, sample.png, tmp_path / "x.png"):
        result = conform(image, (28, 28), channels)
        assert result.dtype == np.uint8
        assert np.array_equal(result, np.dstack([sample.pixels] * channels))


def test_arrays_are_resized_like_files():
    assert np.array_equal(
        conform(SAMPLES[0].pixels, (32, 32), 3), conform(SAMPLES[0].png, (32, 32), 3)
    )


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, -1), (8, 1)])
def test_exif_orientation_is_applied(format, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encode(Image.fromarray(NOISE), format, exif=exif)
    assert np.array_equal(conform(data, (8, 8), 3), np.rot90(NOISE, turns))


def test_a_large_sideways_photo_comes_out_upright():
    photo, exif = Image.new("RGB", (1200, 800), "blue"), Image.Exif()
    photo.paste("red", (0, 0, 600, 800))
    exif[0x0112] = 6
    result = conform(encode(photo, "JPEG", exif=exif), (16, 16), 3).astype(int)
    assert abs(result[:6] - (255, 0, 0)).max() < 5
    assert abs(result[10:] - (0, 0, 255)).max() < 5


def palette():
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 10, 200, 30])
    return image


def flat(mode, colour):
    return Image.new(mode, (4, 4), colour)


@pytest.mark.parametrize(
    ("image", "options", "colour"),
    [
        (flat("RGBA", (9, 99, 9, 0)), {}, (255, 255, 255)),
        (flat("RGBA", (255, 0, 0, 128)), {}, (255, 127, 127)),
        (flat("LA", (0, 51)), {}, (204, 204, 204)),
        (flat("RGB", (1, 2, 3)), {"transparency": (1, 2, 3)}, (255, 255, 255)),
        (palette(), {}, (10, 200, 30)),
        (palette(), {"transparency": 1}, (255, 255, 255)),
        (flat("1", 1), {}, (255, 255, 255)),
        (flat("I;16", 100 * 257), {}, (100, 100, 100)),
        (flat("I;16", 300), {"transparency": 300}, (255, 255, 255)),
        (flat("I;16", 100 * 257), {"format": "PPM"}, (100, 100, 100)),
        (flat("F", 0.2), {"format": "TIFF"}, (51, 51, 51)),
        (flat("CMYK", (0, 255, 255, 0)), {"format": "JPEG"}, (255, 0, 0)),
        (flat("RGB", (1, 2, 3)), {"exif": b"Exif\0\0nonsense"}, (1, 2, 3)),
    ],
)
def test_every_mode_gives_its_visible_colour(image, options, colour):
    assert (conform(encode(image, **options), (4, 4), 3) == colour).all()


def test_colour_becomes_luma():
    assert (conform(encode(flat("RGB", "red")), (4, 4), 1) == 76).all()


@pytest.mark.parametrize("padding", [((3, 4), (0, 0), (0, 0)), ((0, 0), (5, 5), (0, 0))])
def test_the_centre_is_kept(padding):
    assert np.array_equal(
        conform(encode(Image.fromarray(np.pad(NOISE, padding))), (8, 8), 3), NOISE
    )


def test_fine_patterns_do_not_alias():
    board = (np.indices((100, 100)).sum(0) % 2 * 255).astype(np.uint8)
    assert abs(conform(board, (28, 28), 1) - 127.5).max() < 4


def claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + SAMPLES[0].png[24:29]
    return (
        SAMPLES[0].png[:12] + header + struct.pack(">I", zlib.crc32(header)) + SAMPLES[0].png[33:]
    )


@pytest.mark.parametrize("side", [13_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    with pytest.raises(BadImage, match="more than 160 million pixels"):
        open_image(claiming(side, side))


@pytest.mark.filterwarnings("error")
def test_a_large_photo_opens_without_a_warning():
    assert open_image(claiming(12_000, 9_000)).size == (12_000, 9_000)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (None, "image file is missing"),
        (b"", "image file is empty"),
        (b"<html>Not found</html>", "not an image in a supported format"),
        (encode(flat("RGB", "red"), "EPS"), "not an image in a supported format"),
        (SAMPLES[0].png[:400], "image is incomplete or damaged"),
        (encode(flat("F", 900.0), "TIFF"), "pixel values are neither 16-bit nor from 0 to 1"),
    ],
    ids=["missing", "empty", "html", "eps", "cut", "range"],
)
def test_bad_images_give_a_reason(tmp_path, data, reason):
    if data is not None:
        (tmp_path / "x.png").write_bytes(data)
    with pytest.raises(BadImage, match=f"^{reason}$"):
        conform(tmp_path / "x.png", (8, 8), 3)
