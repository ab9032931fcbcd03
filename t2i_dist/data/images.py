"""The one path from a user's picture to the pixels that the model sees."""

import contextlib
import functools
import hashlib
import io
import math
import threading
from dataclasses import dataclass
from typing import Literal, NamedTuple

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, ImageCms
from PIL.JpegImagePlugin import JpegImageFile

from t2i_dist.data.decoding import BadImage, open_image
from t2i_dist.data.readers.source import Picture

type Fit = Literal["auto", "crop", "pad", "buckets"]
type Colour = tuple[int, int, int]

WHITE: Colour = (255, 255, 255)
# Cheap reductions stop at this multiple of the target, and leave the rest to the real filter.
REDUCING_GAP, MOST_REDUCED = 3, 64
STRIP_PIXELS = 1 << 20  # converted at a time, so a large image is never copied whole
HUGE_PIXELS = 1 << 25  # threads take turns to decode larger images
SMALL_JPEG_PIXELS = 128 * 128
MOST_UNCOMPRESSED = 3072  # bytes; compressing so few saves a tar a block or two, at 5× the time
ASPECT_RATIOS = (9 / 16, 3 / 4, 1, 4 / 3, 16 / 9)  # each bucket costs a compile and a CUDA graph
FAINTEST = 12  # of 255. A cut-out that is nowhere further from the background cannot be seen
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_one_huge_image = threading.Lock()


@dataclass(frozen=True)
class Frame:
    """What every image of a set is brought to. `auto` pads cut-outs, and crops the rest.

    `buckets` does so too, but to the nearest of several shapes of about the same area.
    """

    sides: tuple[int, int]  # height and width
    channels: int
    fit: Fit = "auto"
    background: Colour = WHITE
    hurried: bool = False  # JPEG's own scaling does all the reducing that it can

    @functools.cached_property
    def buckets(self) -> list[tuple[int, int]]:
        """Their sides are multiples of 16 where they can be, as autoencoders and patches like."""
        if self.fit != "buckets":
            return [self.sides]
        side = math.sqrt(math.prod(self.sides))
        step = min(16, 2 ** int(math.log2(side / 8)))

        def rounded(ratio: float) -> int:
            return step * round(side * math.sqrt(ratio) / step)

        return list(dict.fromkeys((rounded(1 / r), rounded(r)) for r in ASPECT_RATIOS))

    def bucket(self, height: float, width: float) -> tuple[int, int]:
        return min(self.buckets, key=lambda b: abs(math.log(b[1] / b[0] * height / width)))


class Conformed(NamedTuple):
    pixels: np.ndarray  # uint8 [H, W, C]
    digest: bytes  # of the picture's content, whatever its name, format, metadata and frame
    is_padded: bool = False
    vanishes: bool = False  # on the background


def conform(picture: Picture, frame: Frame) -> Conformed:
    """The picture upright, in sRGB, opaque and at the frame's size."""
    if isinstance(picture, np.ndarray) and [picture.shape[:2]] == frame.buckets:
        pixels = picture if picture.ndim == 3 else picture[..., None]
        if pixels.shape[2] == frame.channels:
            content = _Content(picture.shape[1::-1], 1)
            content.colour.update(pixels.tobytes() if frame.channels == 3 else _as_rgb(pixels))
            return Conformed(pixels, content.digest())
    with open_image(picture) as image:
        is_huge = image.width * image.height > HUGE_PIXELS
        with _one_huge_image if is_huge else contextlib.nullcontext():
            small, extent, content = _shrink(image, frame)
            profile = image.info.get("icc_profile")
            image.close()
        return _framed(small, extent, content, profile, frame)


def _as_rgb(grey: np.ndarray) -> bytearray:
    """Several times as fast as `repeat`, on a tiny image."""
    colour = bytearray(3 * grey.size)
    colour[0::3] = colour[1::3] = colour[2::3] = grey.tobytes()
    return colour


def encode_png(pixels: np.ndarray) -> bytes:
    """Contiguous uint8 [H, W, C]: quickly rather than small, and without holding the GIL."""
    if pixels.size <= MOST_UNCOMPRESSED:
        return bytes(imagecodecs.png_encode(pixels, level=0, filter=imagecodecs.PNG.FILTER.NONE))
    return bytes(imagecodecs.png_encode(pixels, level=1))


class _Content:
    """A hash of a picture's pixels at their own size, as 8-bit RGB with premultiplied alpha.

    Splits follow from it, so what is hashed must stay the same in every release.
    """

    def __init__(self, size: tuple[int, ...], orientation: int) -> None:
        self.orientation, self.is_transparent = orientation, False
        self.colour = hashlib.sha256(b"%d %d %d " % (*size, orientation))
        self.alpha = hashlib.sha256()

    def add(self, strip: Image.Image) -> None:
        if strip.mode == "RGBa":
            *colours, alpha = strip.split()
            opacities = alpha.tobytes()
            self.alpha.update(opacities)
            self.is_transparent |= bool(opacities.lstrip(b"\xff"))
            strip = Image.merge("RGB", colours)
        self.colour.update((strip if strip.mode == "RGB" else strip.convert("RGB")).tobytes())

    def add_coded(self, image: JpegImageFile) -> None:
        """A JPEG's compressed pixels, since decoding them at full size takes several times longer.

        Pillow has read up to them, and so past the metadata.
        """
        assert image.fp
        self.colour.update(
            repr(sorted((n, list(q)) for n, q in image.quantization.items())).encode()
        )
        self.colour.update(image.fp.read(1 << 14))
        while block := image.fp.read(1 << 16):
            self.colour.update(imagecodecs.deflate_crc32(block).to_bytes(4))

    def digest(self) -> bytes:
        alpha = self.alpha.digest() if self.is_transparent else b""
        return hashlib.sha256(self.colour.digest() + alpha).digest()[:16]


def _orientation(image: Image.Image) -> int:
    with contextlib.suppress(Exception):  # Damaged EXIF data leaves the pixels usable.
        if (found := image.getexif().get(ExifTags.Base.Orientation)) in UPRIGHT:
            return int(found)
    return 1


def _shrink(image: Image.Image, frame: Frame) -> tuple[Image.Image, tuple[float, float], _Content]:
    """Decode, hash and reduce. The extent is the image's exact size in the reduced pixels."""
    least = REDUCING_GAP * max(frame.sides)
    is_coded = False
    if isinstance(image, JpegImageFile) and image.width * image.height > SMALL_JPEG_PIXELS:
        is_coded, content = True, _Content(image.size, _orientation(image))
        content.add_coded(image)
        needed = max(map(max, frame.buckets)) if frame.hurried else least
        image.draft(None, (needed, needed))
    image.load()  # TIFF and HEIC images turn upright as they load
    if not is_coded:
        content = _Content(image.size, _orientation(image))
    width, height = image.size
    factor = min(max(1, min(width, height) // least), MOST_REDUCED)
    rows = factor * max(1, STRIP_PIXELS // (width * factor))
    small = None
    for top in range(0, height, rows):
        strip = image if rows >= height else image.crop((0, top, width, min(top + rows, height)))
        strip = _plain(strip)
        if not is_coded:
            content.add(strip)
        small = small or Image.new(strip.mode, (-(-width // factor), -(-height // factor)))
        small.paste(strip.reduce(factor) if factor > 1 else strip, (0, top // factor))
    assert small
    return small, (width / factor, height / factor), content


def _plain(image: Image.Image) -> Image.Image:
    """In a mode that can be averaged: L, RGB, CMYK or, with transparency, premultiplied RGBa."""
    if image.mode.startswith(("I", "F")):
        image = _eight_bit(image)
    if image.has_transparency_data:
        return (image if image.mode == "RGBA" else image.convert("RGBA")).convert("RGBa")
    if image.mode in ("L", "RGB", "CMYK"):
        return image
    return image.convert("L" if image.mode == "1" else "RGB")


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scale deep grey images, which `convert` would clip to white."""
    values = np.asarray(image)
    white = 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise BadImage("pixel values are neither 16-bit nor from 0 to 1")
    grey = Image.fromarray(np.rint(values * np.float32(255 / white)).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def _framed(
    small: Image.Image,
    extent: tuple[float, float],
    content: _Content,
    profile: bytes | None,
    frame: Frame,
) -> Conformed:
    is_turned = content.orientation > 4
    sides = frame.bucket(*(extent if is_turned else extent[::-1]))
    height, width = sides[::-1] if is_turned else sides
    scales = extent[0] / width, extent[1] / height
    if frame.fit == "pad" or (frame.fit != "crop" and content.is_transparent):
        size = max(1, round(extent[0] / max(scales))), max(1, round(extent[1] / max(scales)))
        box = (0.0, 0.0, *extent)
    else:
        size = width, height
        across, down = min(scales) * width, min(scales) * height
        left, top = max(0, (extent[0] - across) // 2), max(0, (extent[1] - down) // 2)
        box = (left, top, min(left + across, extent[0]), min(top + down, extent[1]))
    image = small.resize(size, Image.Resampling.BICUBIC, box)
    if content.orientation in UPRIGHT:
        image = image.transpose(UPRIGHT[content.orientation])
    alpha = None
    if image.mode == "RGBa":
        image = image.convert("RGBA")
        image, alpha = image.convert("RGB"), image.getchannel("A")
    if isinstance(profile, bytes) and (transform := _to_srgb(profile, image.mode == "CMYK")):
        image = transform.apply(image.convert(transform.input_mode))
    mode, is_padded = "L" if frame.channels == 1 else "RGB", size != (width, height)
    vanishes = False
    if alpha or is_padded:
        empty = Image.new("RGB", sides[::-1], frame.background)
        canvas = empty.copy()
        corner = (canvas.width - image.width) // 2, (canvas.height - image.height) // 2
        canvas.paste(image.convert("RGB"), corner, alpha)
        image = canvas
        contrast = np.asarray(image.convert(mode), np.int16) - np.asarray(empty.convert(mode))
        vanishes = content.is_transparent and int(abs(contrast).max()) < FAINTEST
    pixels = np.array(image if image.mode == mode else image.convert(mode))
    return Conformed(pixels.reshape(*sides, -1), content.digest(), is_padded, vanishes)


@functools.lru_cache(maxsize=16)
def _to_srgb(profile: bytes, is_cmyk: bool) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that is damaged or is for other channels, which viewers ignore too."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        is_grey = source.profile.xcolor_space == "GRAY"
        mode = "CMYK" if is_cmyk else "L" if is_grey else "RGB"
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ValueError, ImageCms.PyCMSError):
        return None
