"""Captioned grids of images."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

from t2i_dist.runtime import lettering

SMALLEST_CELL = 56
GAP = 4
GUTTER = 8  # grey, so that a caption is not read with the picture to its left

Row = tuple[str, Sequence[np.ndarray] | np.ndarray]
"""A caption, and its uint8 [H, W, C] images."""


def to_pil(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def grid(rows: Sequence[Row], title: str = "", least_height: int = 0) -> Image.Image:
    """Each row's images to the right of its caption. Small images are enlarged, unsmoothed.

    Grids have rows of one height if they are given their tallest image's as `least_height`.
    """
    shapes = [image.shape[:2] for _, images in rows for image in images]
    sides = np.max([*shapes, (least_height, 0)], 0).tolist()
    zoom = -(-SMALLEST_CELL // sides[0])
    cell, cell_width = (zoom * side for side in sides)
    captions, heading = (
        [lettering.draw(caption, cell) for caption, _ in rows],
        lettering.draw(title, 0),
    )
    margin = max(caption.width for caption in captions) + 4 * GAP
    pitch, across, start = cell + GAP, cell_width + GAP, GAP + (heading.height + GAP) * bool(title)
    width = max(margin + across * max(len(images) for _, images in rows), heading.width + 4 * GAP)
    sheet = Image.new("RGB", (width, start + len(rows) * pitch), "white")
    sheet.paste(heading, (2 * GAP, GAP))
    for number, (caption, (_, images)) in enumerate(zip(captions, rows, strict=True)):
        top = start + number * pitch
        sheet.paste(caption, (2 * GAP, top + (cell + 1 - caption.height) // 2))
        for column, pixels in enumerate(images):
            enlarged = to_pil(pixels.repeat(zoom, 0).repeat(zoom, 1))
            sheet.paste(enlarged, (margin + column * across, top))
    return sheet


def beside(grids: Sequence[Image.Image]) -> Image.Image:
    lefts = np.cumsum([0, *(each.width + GUTTER for each in grids)]).tolist()
    size = lefts.pop() - GUTTER, max(each.height for each in grids)
    sheet = Image.new("RGB", size, "lightgrey")
    for left, each in zip(lefts, grids, strict=True):
        sheet.paste(each, (left, 0))
    return sheet
