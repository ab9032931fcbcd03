"""The picture that img2img starts from, read as `prepare` would read it."""

import io
from numbers import Real
from os import PathLike
from pathlib import Path

import torch
from PIL import Image, ImageOps

from t2i_dist.data.batch import to_signed
from t2i_dist.data.decoding import BadImage
from t2i_dist.data.images import Frame, conform
from t2i_dist.errors import UserError
from t2i_dist.methods.base import Source

STRENGTH = 0.6


def _as_file(image: Image.Image) -> bytes:
    """TIFF holds every mode, and the colour profile."""
    upright, buffer = ImageOps.exif_transpose(image), io.BytesIO()
    if upright.has_transparency_data:
        upright = upright.convert("RGBA")
    upright.save(buffer, "TIFF", compression="raw", icc_profile=image.info.get("icc_profile"))
    return buffer.getvalue()


def read(
    image: object,
    strength: float | None,
    sides: tuple[int, int],
    channels: int,
    device: torch.device,
) -> Source:
    """A photograph is cropped to the `sides`, and a cut-out is padded with white."""
    strength = STRENGTH if strength is None else strength
    if not isinstance(strength, Real) or not 0 <= strength <= 1:
        raise UserError(f"The strength must be from 0 to 1, such as {STRENGTH}, not {strength!r}.")
    picture: bytes | Path
    if isinstance(image, Image.Image):
        picture = _as_file(image)
    elif not isinstance(image, str | PathLike):
        raise UserError(f"The image must be a file or a PIL image, not a {type(image).__name__}.")
    elif not (picture := Path(image)).is_file():
        raise UserError(f"{image} is not a file. Name the picture to vary.")
    try:
        pixels = conform(picture, Frame(sides, channels)).pixels
    except BadImage as error:
        raise UserError(f"{image} cannot be varied: {error}.") from None
    return Source(to_signed(torch.from_numpy(pixels)[None].to(device)), float(strength))
