import numpy as np
import pytest

from t2i_dist.runtime import lettering


def pixels(caption):
    return np.asarray(lettering.draw(caption, 56))


@pytest.mark.parametrize(
    "letters", ["éñ", "Жя", "猫犬", "ねこ", "고양", "قط", "חת", "कम", "แม", "🐈🐕"]
)
def test_each_letter_has_a_glyph_of_its_own(letters):
    """A missing glyph would be the same box for both, or a long escape."""
    first, second = map(pixels, letters)
    assert not np.array_equal(first, second)
    assert all(0 < each.shape[1] <= 16 and each.min() < 128 for each in (first, second))


def test_what_no_font_has_is_spelled_out_and_marks_are_left_out():
    for odd, spelled in [("\x07", r"\x07"), ("\ud800", r"\ud800"), ("𪚥", r"\U0002a6a5")]:
        np.testing.assert_array_equal(pixels(f"é{odd}"), pixels(f"é{spelled}"))
    np.testing.assert_array_equal(pixels("❤\ufe0f e\u0301"), pixels("❤ é"))


@pytest.mark.parametrize("word", ["a cat ", "猫", "кот "])
def test_a_long_caption_fills_its_lines_and_no_more(word):
    height, width = pixels(word * 5000).shape
    assert 45 < height <= 57 and 120 < width <= 280
