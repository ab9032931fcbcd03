"""Captioned grids of images."""

import io
import textwrap
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

SMALLEST_CELL = 56
GAP = 4
LINE_HEIGHT = 14
LINE_CHARACTERS = 34

Row = tuple[str, Sequence[np.ndarray] | np.ndarray]
"""A caption, and its uint8 [H, W, C] images."""


def to_pil(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def grid(rows: Sequence[Row]) -> Image.Image:
    """Each row's images to the right of its caption. Small images are enlarged, unsmoothed."""
    sides = np.max([images[0].shape[:2] for _, images in rows], 0).tolist()
    zoom = -(-SMALLEST_CELL // sides[0])
    cell, cell_width = (zoom * side for side in sides)
    font = ImageFont.load_default(12)
    captions = [
        textwrap.wrap(caption, LINE_CHARACTERS, max_lines=cell // LINE_HEIGHT, placeholder="...")
        for caption, _ in rows
    ]
    widths = (font.getlength(line) for lines in captions for line in lines)
    margin = int(max(widths, default=0)) + 4 * GAP
    pitch, across = cell + GAP, cell_width + GAP
    columns = max(len(images) for _, images in rows)
    sheet = Image.new("RGB", (margin + columns * across, GAP + len(rows) * pitch), "white")
    pen = ImageDraw.Draw(sheet)
    for number, (lines, (_, images)) in enumerate(zip(captions, rows, strict=True)):
        top = GAP + number * pitch
        for place, line in enumerate(lines):
            height = top + (cell - len(lines) * LINE_HEIGHT) // 2 + place * LINE_HEIGHT
            pen.text((2 * GAP, height), line, "black", font)
        for column, pixels in enumerate(images):
            enlarged = to_pil(pixels.repeat(zoom, 0).repeat(zoom, 1))
            sheet.paste(enlarged, (margin + column * across, top))
    return sheet
