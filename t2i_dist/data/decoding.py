"""From a user's image file to a Pillow image, or to the reason why it cannot be used."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import IO

import imagecodecs
import numpy as np
import pillow_heif
from PIL import Image, ImageFile, UnidentifiedImageError

from t2i_dist.data.readers.files import size_of
from t2i_dist.data.readers.source import MISSING, Picture

MAX_PIXELS, MAX_SIDE = 160_000_000, 65_535
# Pillow knows more formats, but some of them (EPS) are decoded by running another program.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "JXL", "BMP", "GIF", "TIFF", "PPM")
TOO_LARGE = f"more than {MAX_PIXELS // 10**6} million pixels, or {MAX_SIDE:,} a side"


class BadImage(Exception):
    """An image to skip. The message is the same for all images with one fault."""


class _JpegXl(ImageFile.ImageFile):
    """A Pillow plugin for JPEG XL, which imagecodecs decodes."""

    format = "JXL"

    def _open(self) -> None:
        assert self.fp
        self._encoded: bytes | None = self.fp.read()
        info = imagecodecs.jpegxl_info(self._encoded)
        shape = info["shape"][info["frames"] > 1 :]
        is_grey = info["colorspace"] == imagecodecs.JPEGXL.COLOR_SPACE.GRAY
        has_alpha = info["extrachannels"][:1] == (imagecodecs.JPEGXL.CHANNEL.ALPHA,)
        self._size, self._mode = (shape[1], shape[0]), ("L" if is_grey else "RGB") + "A" * has_alpha
        self.info["icc_profile"] = info["iccprofile"]

    def load(self) -> "Image.core.PixelAccess | None":
        if self._encoded is not None:
            pixels = np.atleast_3d(imagecodecs.jpegxl_decode(self._encoded, index=0))
            pixels, self._encoded = pixels[..., : len(self.mode)], None
            if pixels.dtype == np.uint16:
                pixels = pixels // 257
            elif pixels.dtype != np.uint8:
                pixels = np.rint(pixels.clip(0, 1) * 255)
            bytes_ = np.ascontiguousarray(pixels, np.uint8)
            self.im = Image.fromarray(bytes_[..., 0] if self.mode == "L" else bytes_).im
        return Image.Image.load(self)


Image.register_open("JXL", _JpegXl, lambda start: bool(imagecodecs.jpegxl_check(start)))
pillow_heif.register_heif_opener(thumbnails=False)


@contextlib.contextmanager
def open_image(picture: Picture) -> Iterator[Image.Image]:
    """Read only the header. Whatever fails while the image is open becomes a `BadImage`."""
    if isinstance(picture, np.ndarray):
        yield Image.fromarray(picture)
        return
    with _explained(), _stream(picture) as stream, Image.open(stream, "r", FORMATS) as image:
        if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
            raise BadImage(TOO_LARGE)
        yield image


def _stream(picture: Picture) -> IO[bytes]:
    assert not isinstance(picture, np.ndarray)
    if not (len(picture) if isinstance(picture, bytes) else size_of(picture)):
        raise BadImage("image file is empty")
    return io.BytesIO(picture) if isinstance(picture, bytes) else picture.open("rb")


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    """Turn the many errors of Pillow's decoders into a few reasons, and mute its warnings."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (BadImage, MemoryError):
        raise
    except FileNotFoundError as error:
        raise BadImage(MISSING) from error
    except PermissionError as error:
        raise BadImage("no permission to read the image") from error
    except Image.DecompressionBombError as error:
        raise BadImage(TOO_LARGE) from error
    except UnidentifiedImageError as error:
        raise BadImage("not an image in a supported format") from error
    except Exception as error:
        raise BadImage("image is incomplete or damaged") from error
