"""A caption as an image, in any script, whatever fonts the machine has.

ASCII is drawn in Pillow's own font, and all else in the packaged Unifont.
"""

import io
import lzma
import math
import re
import textwrap
import unicodedata
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import cast

from PIL import Image, ImageDraw, ImageFont
from PIL.ImageFont import FreeTypeFont

FONTS = Path(__file__).parents[1] / "fonts"
LINE_CHARACTERS = 34  # of the narrow kind; Chinese and emoji take two places each
ASCII_SIZE, ASCII_LINE_HEIGHT = 12, 14
UNIFONT_SIZE = 16  # at which its pixels are whole
NO_GLYPH = "\U0010ffff"
# Joiners, direction marks and variation selectors. Persian needs U+200C, which therefore stays.
INVISIBLE = re.compile("[\xad\u200b\u200d-\u200f\u202a-\u202e\u2060-\u2069\ufe00-\ufe0f\ufeff]")


@cache
def _unifont(upper: bool) -> FreeTypeFont:
    """One file holds the characters up to U+FFFF, and the `upper` one those beyond."""
    packed = FONTS / f"unifont{'_upper' * upper}.otf.xz"
    return ImageFont.truetype(io.BytesIO(lzma.decompress(packed.read_bytes())), UNIFONT_SIZE)


def _font_for(character: str) -> FreeTypeFont:
    return _unifont(ord(character) > 0xFFFF)


@cache
def _drawable(character: str) -> str:
    """The character, or its escape if the font would show a box."""
    if character.isascii() and character.isprintable():
        return character
    if unicodedata.category(character) not in ("Cc", "Cn", "Co", "Cs"):
        own, box = (bytes(_font_for(character).getmask(text)) for text in (character, NO_GLYPH))
        if own != box:
            return character
    return ascii(character)[1:-1]


def _wrapped(caption: str, most_lines: int) -> list[str]:
    start = INVISIBLE.sub("", " ".join(caption.split()))[: 2 * LINE_CHARACTERS * most_lines]
    text = "".join(map(_drawable, unicodedata.normalize("NFC", start)))
    wide = sum(unicodedata.east_asian_width(character) in "WF" for character in text)
    width = round(LINE_CHARACTERS / (1 + wide / max(1, len(text))))
    # textwrap's own limit would drop a whole last line that has no space, as Chinese has none.
    lines = textwrap.wrap(text, width)
    if len(lines) > most_lines:
        lines[most_lines - 1 :] = [lines[most_lines - 1][: width - 3] + "..."]
    return lines


def draw(caption: str, most_height: int) -> Image.Image:
    """Black on white, and wrapped. What does not fit in that many pixels is cut."""
    plain = cast(FreeTypeFont, ImageFont.load_default(ASCII_SIZE)) if caption.isascii() else None
    line_height = ASCII_LINE_HEIGHT if plain else UNIFONT_SIZE
    lines = [
        [(font, "".join(run)) for font, run in groupby(line, lambda c: plain or _font_for(c))]
        for line in _wrapped(caption, max(1, most_height // line_height))
    ]
    widths = (sum(font.getlength(run) for font, run in line) for line in lines)
    image = Image.new("L", (math.ceil(max(widths, default=0)), len(lines) * line_height + 1), 255)
    pen = ImageDraw.Draw(image)
    for number, line in enumerate(lines):
        left = 0.0
        for font, run in line:
            pen.text((left, number * line_height), run, 0, font)
            left += font.getlength(run)
    return image
