"""The one path from a user's picture to the pixels that the model sees."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

MAX_PIXELS = 160_000_000
# Pillow knows more formats, but some of them (EPS) are decoded by running another program.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM")
TOO_LARGE = f"more than {MAX_PIXELS // 10**6} million pixels"
# Cheap reductions stop at this multiple of the target, and leave the rest to the real filter.
REDUCING_GAP = 3


class BadImage(Exception):
    """An image to skip. The message is the same for all images with one fault."""


def open_image(image: Path | bytes | np.ndarray) -> Image.Image:
    """Read only the header. A file stays open until the image is loaded or closed."""
    if isinstance(image, np.ndarray):
        return Image.fromarray(image)
    with _decoding():
        if not (len(image) if isinstance(image, bytes) else image.stat().st_size):
            raise BadImage("image file is empty")
        opened = Image.open(io.BytesIO(image) if isinstance(image, bytes) else image, "r", FORMATS)
    if opened.width * opened.height > MAX_PIXELS:
        opened.close()
        raise BadImage(TOO_LARGE)
    return opened


def conform(image: Path | bytes | np.ndarray, sides: tuple[int, int], channels: int) -> np.ndarray:
    """The upright, opaque centre of `image`, as uint8 [*sides, channels]."""
    height, width = sides
    if isinstance(image, np.ndarray) and image.shape == sides:
        return image[..., None].repeat(channels, axis=2)
    with open_image(image) as opened, _decoding():
        opened.draft(None, (REDUCING_GAP * max(sides),) * 2)
        opened.load()
        with contextlib.suppress(Exception):  # Damaged EXIF data leaves the pixels usable.
            ImageOps.exif_transpose(opened, in_place=True)
        flat = _on_white(_eight_bit(opened)).convert("L" if channels == 1 else "RGB")
    scale = min(flat.width / width, flat.height / height)
    across, down = round(scale * width), round(scale * height)
    left, top = (flat.width - across) // 2, (flat.height - down) // 2
    box = (left, top, left + across, top + down)
    resized = flat.resize((width, height), Image.Resampling.BICUBIC, box, REDUCING_GAP)
    return np.array(resized).reshape(height, width, channels)


def encode_png(pixels: np.ndarray) -> bytes:
    """Contiguous uint8 [H, W, C]: quickly rather than small, and without holding the GIL."""
    return bytes(imagecodecs.png_encode(pixels, level=1))


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scale deep grey images, which `convert` would clip to white."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    white = 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise BadImage("pixel values are neither 16-bit nor from 0 to 1")
    grey = np.rint(values * np.float32(255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


@contextlib.contextmanager
def _decoding() -> Iterator[None]:
    """Turn the many errors of Pillow's decoders into a few reasons, and mute its warnings."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (BadImage, MemoryError):
        raise
    except FileNotFoundError as error:
        raise BadImage("image file is missing") from error
    except PermissionError as error:
        raise BadImage("no permission to read the image") from error
    except Image.DecompressionBombError as error:
        raise BadImage(TOO_LARGE) from error
    except UnidentifiedImageError as error:
        raise BadImage("not an image in a supported format") from error
    except Exception as error:
        raise BadImage("image is incomplete or damaged") from error
