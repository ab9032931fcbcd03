import hashlib
import io
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageCms

from data.layouts import SAMPLES, encode
from t2i_dist.data import images
from t2i_dist.data.decoding import BadImage, open_image
from t2i_dist.data.images import Frame

NOISE = np.random.default_rng(0).integers(0, 256, (8, 8, 3), dtype=np.uint8)


def conform(picture, sides, channels, **frame):
    return images.conform(picture, Frame(sides, channels, **frame)).pixels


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
        conform(claiming(side, side), (8, 8), 3)


@pytest.mark.filterwarnings("error")
def test_a_large_photo_opens_without_a_warning():
    with open_image(claiming(12_000, 9_000)) as image:
        assert image.size == (12_000, 9_000)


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


@pytest.mark.parametrize("format", ["PNG", "JPEG", "TIFF", "WEBP", "HEIF"])
def test_colour_profiles_are_converted_to_srgb(format):
    profile = imagecodecs.cms_profile("adobergb")
    wide = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    stored = ImageCms.profileToProfile(
        Image.new("RGB", (16, 16), (220, 70, 60)), ImageCms.createProfile("sRGB"), wide
    )
    assert stored.getpixel((0, 0))[0] < 200
    data = encode(stored, format, icc_profile=profile, quality=100)
    assert abs(conform(data, (8, 8), 3) - np.array([220, 70, 60])).max() <= 3


def test_a_grey_profile_is_applied_and_a_damaged_one_is_ignored():
    linear = imagecodecs.cms_profile("gray", gamma=1.0)
    assert (conform(encode(flat("L", 55), icc_profile=linear), (4, 4), 1) == 128).all()
    assert (conform(encode(flat("L", 55), icc_profile=b"nonsense"), (4, 4), 1) == 55).all()


@pytest.mark.parametrize(
    "pixels",
    [NOISE, NOISE.astype(np.uint16) * 257, np.dstack([NOISE, np.full((8, 8), 255, np.uint8)])],
    ids=["8-bit", "16-bit", "alpha"],
)
def test_jpeg_xl_is_read(pixels):
    assert np.array_equal(conform(imagecodecs.jpegxl_encode(pixels), (8, 8), 3), NOISE)


def test_grey_jpeg_xl_and_heic_are_read():
    grey = NOISE[..., :1].copy()
    assert np.array_equal(conform(imagecodecs.jpegxl_encode(grey[..., 0]), (8, 8), 1), grey)
    photo, exif = Image.new("RGB", (64, 32), "blue"), Image.Exif()
    photo.paste("red", (0, 0, 32, 32))
    exif[0x0112] = 6
    result = conform(encode(photo, "HEIF", exif=exif.tobytes()), (16, 8), 3).astype(int)
    assert abs(result[:6] - (255, 0, 0)).max() < 12
    assert abs(result[10:] - (0, 0, 255)).max() < 12


def figure(mode, behind):
    """A red head and blue feet, at the ends of a tall picture."""
    image = Image.new(mode, (20, 80), behind)
    image.paste("red", (0, 0, 20, 20))
    image.paste("blue", (0, 60, 20, 80))
    return encode(image)


@pytest.mark.parametrize(
    ("mode", "behind", "fit", "is_whole"),
    [
        ("RGBA", (0, 0, 0, 0), "auto", True),
        ("RGBA", (0, 0, 0, 0), "crop", False),
        ("RGBA", "green", "auto", False),
        ("RGB", "green", "auto", False),
        ("RGB", "green", "pad", True),
    ],
)
def test_cut_outs_are_padded_and_photos_are_cropped(mode, behind, fit, is_whole):
    result = conform(figure(mode, behind), (16, 16), 3, fit=fit, background=(0, 128, 0))
    ends = [[255, 0, 0], [0, 0, 255]] if is_whole else [[0, 128, 0]] * 2
    assert result[[0, -1], 8].tolist() == ends
    assert (result[:, :6] == (0, 128, 0)).all()


def test_only_a_cut_out_can_vanish():
    icon = Image.new("LA", (8, 8))
    icon.paste((255, 255), (2, 2, 6, 6))
    on_white, on_black = Frame((8, 8), 1), Frame((8, 8), 1, background=(0, 0, 0))
    assert images.conform(encode(icon), on_white).vanishes
    assert not images.conform(encode(icon), on_black).vanishes
    assert not images.conform(encode(flat("L", 255)), Frame((8, 16), 1, "pad")).vanishes


def digest(picture, side=8, **frame):
    return images.conform(picture, Frame((side, side), 3, **frame)).digest


def test_the_digest_is_of_the_content_alone(monkeypatch):
    pixels = SAMPLES[0].pixels
    image, expected = Image.fromarray(pixels), digest(SAMPLES[0].png)
    # If this changed between releases, users' pictures would move between splits.
    colours = hashlib.sha256(b"28 28 1 " + pixels.repeat(3).tobytes()).digest()
    assert expected == hashlib.sha256(colours).digest()[:16]
    forms = [pixels, encode(image, "BMP"), *(encode(image.convert(m)) for m in ("RGBA", "P"))]
    assert {digest(form, side) for form in forms for side in (8, 28)} == {expected}
    assert images.conform(pixels, Frame((28, 28), 1)).digest == expected
    assert digest(pixels, fit="pad", background=(0, 0, 0)) == expected
    cut_out = digest(figure("RGBA", (0, 0, 0, 0)))
    assert digest(figure("RGBA", (9, 9, 9, 0))) == cut_out != digest(figure("RGB", "black"))
    monkeypatch.setattr(images, "STRIP_PIXELS", 100)
    assert (digest(pixels), digest(figure("RGBA", (0, 0, 0, 0)))) == (expected, cut_out)


def test_a_photos_digest_ignores_its_metadata_and_the_size():
    photo, exif = Image.fromarray(NOISE).resize((900, 600)), Image.Exif()
    exif[0x010E] = "a description"
    plain, tagged = encode(photo, "JPEG"), encode(photo, "JPEG", exif=exif, comment="tagged")
    assert digest(plain) == digest(tagged) == digest(plain, 256)
    photo.paste("red", (880, 580, 900, 600))
    assert digest(encode(photo, "JPEG")) != digest(plain)


def test_strips_give_the_pixels_of_the_whole(monkeypatch):
    data = encode(Image.fromarray(NOISE).resize((301, 203)))
    whole = conform(data, (8, 8), 3)
    monkeypatch.setattr(images, "STRIP_PIXELS", 1000)
    assert np.array_equal(conform(data, (8, 8), 3), whole)


def test_a_huge_cut_out_is_never_copied_whole(monkeypatch):
    data = encode(Image.new("P", (4000, 3000)), transparency=0, compress_level=1)
    new, sizes = Image.Image._new, []

    def counted(image, core):
        sizes.append(core.size[0] * core.size[1])
        return new(image, core)

    monkeypatch.setattr(Image.Image, "_new", counted)
    conform(data, (64, 64), 3)
    assert 0 < max(sizes) <= images.STRIP_PIXELS
